"""Patterns for the spans that a regular expression can find: quotations, identifiers, dates and numbers."""

import re

_MONTH = (
    r"(?:January|February|March|April|May|June|July|August|September|October|November|December"
    r"|(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b\.?)"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?(?!\d)"
_DAYS = rf"{_DAY}(?:\s?[-–]\s?{_DAY})?"
_YEAR = r"\d{3,4}(?:\s(?:BCE?|AD|CE)\b)?"
_WEEKDAY = r"(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day,?\s)?"
_DATE = (
    rf"{_WEEKDAY}(?:{_DAYS}\s(?:of\s)?{_MONTH}(?:,?\s{_YEAR})?|{_MONTH}\s{_DAYS}(?:,?\s{_YEAR})?)"
    rf"|(?:(?:early|late|mid)[\s-])?{_MONTH},?\s(?:of\s)?{_YEAR}"
    r"|(?:early|late|mid)[\s-]\d{4}s?|\d{4}-\d\d-\d\d|\d{1,2}[./]\d{1,2}[./]\d{2,4}"
)
_CLOCK = r"\d{1,2}(?::\d\d){1,2}(?:\s?[ap]\.?m\b)?|\d{1,2}\s?[ap]\.?m\b"
_TIME = rf"(?:{_CLOCK})(?:\s?(?:[-–]|to)\s?(?:{_CLOCK}))?(?:\s(?:UTC|GMT|[A-Z]{{1,2}}[SDE]?T)\b)?"

_UNITS = "two|three|four|five|six|seven|eight|nine"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_CARDINAL = (
    rf"(?:one|two|three)[-\s](?:third|quarter|fifth)s?|(?:{_TENS})(?:-(?:one|{_UNITS}))?|{_UNITS}|ten|eleven|twelve"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teen|dozen|twice|half"
)
_FIRST_NINE = "first|second|third|fourth|fifth|sixth|seventh|eighth|ninth"
# "First" alone is left out: it is common, and seldom what anybody asks.
_ORDINAL = (
    rf"(?:{_TENS})-(?:{_FIRST_NINE})|(?!first)(?:{_FIRST_NINE})|tenth|eleventh|twelfth"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teenth|twentieth|thirtieth|\d+(?:st|nd|rd|th)"
)
_SCALE = r"(?:\s(?:hundred|thousand|million|billion|trillion)\b)*"
_DIGITS = r"\d+(?:[.,]\d+|[ \u00a0\u202f]\d{3}(?!\d))*"
_AMOUNT = rf"(?:(?:US|[AC])?[$€£¥₹]\s?|(?:USD|EUR|GBP|CHF)\s)?(?:(?<![^\s(])[-−])?{_DIGITS}"
_MEASURE = (
    r"\s?(?:%|°\s?[CF]?)|[\s-]?(?:(?:square|cubic|nautical|metric|sq|working|business|calendar)\s)?"
    r"(?:per\s?cent|degrees?(?:\s(?:Celsius|Fahrenheit))?|(?:kilo|centi|milli)?(?:met(?:re|er)|gram|lit(?:re|er))s?"
    r"|miles?|feet|foot|inch(?:es)?|yards?|acres?|hectares?|tonnes?|tons?|pounds?|ounces?|gallons?|knots?"
    r"|(?:milli)?seconds?|minutes?|hours?|days?|weeks?|months?|years?|decades?|centuries|dollars?|euros?|cents?"
    r"|(?:kilo|mega|giga)?(?:watt|byte|volt)s?|[kcm]?m[²³23]?(?:/[hs])?|[km]?g|m[lis]|ft|lbs?|oz|ha|mph|rpm|psi|bar"
    r"|[kMGT]i?[Bb](?:ps)?|[kMG]?(?:Wh?|Hz)|k?V|bn|BCE?|AD|CE|USD|EUR|GBP|CHF)(?!\w)"
)
_ABOUT = r"(?:(?:about|around|approximately|roughly|nearly|almost|over|more than|less than|at least|up to)\s)?"
_NUMBER = (
    rf"{_ABOUT}(?:(?:between|from)\s{_AMOUNT}\s(?:and|to)\s{_AMOUNT}|{_AMOUNT}(?:(?:\s?[-–—]\s?|[/:]|\sto\s){_AMOUNT})?s?"
    rf"|(?i:{_CARDINAL})|one(?=\s(?:hundred|thousand|million|billion)|{_MEASURE})){_SCALE}(?:{_MEASURE})?"
)
_RANK = rf"(?:(?:early|late|mid)[\s-])?(?:{_ORDINAL})(?:[\s-](?:century(?:\sBCE?)?|largest|oldest|highest|longest))?"

QUOTED = re.compile(r'"([^"]{1,200})"|“([^“”]{1,200})”|«([^«»]{1,200})»|`([^`\n]{1,200})`')
IDENTIFIER = re.compile(
    r"""https?://[^\s<>"]*[^\s<>".,;:!?)\]]|(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"""
    r"|(?<![\w+])(?:\+\d[\d ()-]{6,18}\d|\d{3}-\d{3}-\d{4}|v\d+(?:\.\d+)+)(?!\w)"
)
DATE = re.compile(rf"(?<!\w)(?:{_DATE}|{_TIME})(?!\w)")
NUMBER = re.compile(rf"(?<!\w)(?:{_RANK}|{_NUMBER})(?!\w)")
