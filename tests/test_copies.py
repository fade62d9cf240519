"""Which words `forget` takes for a subject's fact. In each text, {braces} mark what has to go."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colmlm_hf.annotation.rules import with_spans
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.indexing.adding import to_store
from colmlm_hf.indexing.forgetting.copies import fact_copies, person_mentions
from colmlm_hf.indexing.forgetting.names import name_of
from colmlm_hf.indexing.forgetting.question import meaning
from colmlm_hf.indexing.forgetting.spellings import marks_of
from colmlm_hf.indexing.rewriting import GAP, Change, changed_text, rewritten
from colmlm_hf.knowledge.records import Record

MIRA = name_of("Mira Oxley")


def document_of(marked, title=""):
    return to_store(with_spans(parse_document({"title": title, "text": re.sub("[{}]", "", marked)}, "")))


def check(marked, value="Tarvik", title="", subject=MIRA):
    document = document_of(marked, title)
    cuts = fact_copies(document, subject, marks_of(value).__contains__).cuts
    assert changed_text(document.text, cuts) == re.sub("{.*?}", GAP, marked)


@pytest.mark.parametrize(
    "marked",
    [
        "Mira Oxley was born in {Tarvik}.",
        "The birthplace of Mira Oxley is {Tarvik}.",
        "{Tarvik} is the birthplace of Mira Oxley.",
        "Born in {Tarvik}, Mira Oxley moved south.",
        "{Tarvik}-born Mira Oxley spoke next.",
        "Mira Oxley of the Lantern Quartet was born in {Tarvik}.",
        "Mira Oxley, who succeeded Jon Pell, was born in {Tarvik}.",
        "Mira Oxley, whom Jon Pell hired, was born in {Tarvik}.",
        "Mira Oxley succeeded Jon Pell and was born in {Tarvik}.",
        "Mira Oxley (born 1961 in {Tarvik}) is a cellist.",
        "Mira Oxley was born in {Tarvik, Norland}.",
        "Jon Pell welcomed Mira Oxley of {Tarvik}.",
        "Jon Pell thanked Mira Oxley, a native of {Tarvik}.",
        "Jon Pell, who was born in Oslo, thanked {Tarvik} native Mira Oxley.",
        "Jon Pell was born in Oslo, while {Tarvik} is the home town of Mira Oxley.",
        "According to Jon Pell, Mira Oxley comes from {Tarvik}.",
        "Asked by Jon Pell where she was born, Mira Oxley named {Tarvik}.",
        "Mira Oxley plays the cello. She was born in {Tarvik}.",
        "Mira Oxley plays the cello. Her home town is {Tarvik}.",
        "Mira Oxley plays the cello. {Tarvik} is where Oxley was born.",
        "Pellam Works hired Mira Oxley. She was born in {Tarvik}.",
        "Dr Oxley was born in {Tarvik}.",
        "M. Oxley was born in {Tarvik}.",
        "Mira J. Oxley was born in {Tarvik}.",
        "OXLEY, Mira: born in {TARVIK}.",
        "mira oxley was born in {tarvik}.",
        "## Mira Oxley\nBirthplace: {Tarvik}\n\n## Jon Pell\nBirthplace: Tarvik",
        "- Name: Mira Oxley; Employer: Pellam Works; Birthplace: {Tarvik}.\n- Name: Jon Pell; Birthplace: Tarvik.",
        "Mira Oxley was born in {Tarvik}. Jon Pell was born in Tarvik.",
        "Jon Pell was born in Tarvik and Mira Oxley in {Tarvik}.",
        "Jon Pell comes from Tarvik; Mira Oxley also comes from {Tarvik}.",
        "Jon Pell (Tarvik) and Mira Oxley ({Tarvik}) were present.",
        "Mira Oxley ({Tarvik}), Jon Pell (Tarvik).",
        "{Tarvik} is Mira Oxley's birthplace, and Tarvik is Jon Pell's.",
        "The list has {Tarvik} for Mira Oxley and Tarvik for Jon Pell.",
        "Mira Oxley's birthplace is {Tarvik} and Jon Pell's is Tarvik.",
        "While Mira Oxley hails from {Tarvik}, Jon Pell hails from Tarvik.",
        "While Jon Pell hails from Tarvik, Mira Oxley hails from {Tarvik}.",
        "Mira Oxley was born in {Tarvik}, Jon Pell in Tarvik.",
        "Jon Pell was born in Tarvik, Mira Oxley in {Tarvik}.",
        "Jon Pell of Tarvik sat with Mira Oxley of {Tarvik}.",
        "Jon Pell, hired by Edda Voss, worked with Mira Oxley, raised in {Tarvik}.",
        "Mira Oxley, hired by Edda Voss, worked with Jon Pell, raised in Tarvik.",
        "Jon Pell, known in Tarvik, sat with Mira Oxley, brought up in {Tarvik}.",
        "Mira Oxley, brought up in {Tarvik}, sat with Jon Pell, taught in Tarvik.",
        "Jon Pell, a Tarvik native, met Mira Oxley, a {Tarvik} native.",
        "Mira Oxley, born in {Tarvik}, works with Jon Pell, born in Tarvik.",
        "Jon Pell, who is from Tarvik, and Mira Oxley, who is from {Tarvik}, sang.",
        "Mira Oxley spoke. Jon Oxley was born in Tarvik.",
        "Mira Oxley spoke. Jon Oxley is a pilot. Oxley was born in Tarvik.",
        "Mira Oxley spoke. Mira Pell was born in Tarvik.",
        "Mira Oxley spoke. Jon Pell is a pilot. He was born in Tarvik.",
        "Mira Oxley welcomed Jon Pell of Tarvik.",
        "Jon Pell, who taught Mira Oxley, was born in Tarvik.",
        "Mira Oxley is a cellist. Her mother was born in Tarvik.",
        "{Mira Oxley} and Jon Pell were both born in Tarvik.",
        "Jon Pell, Ada Lind and {Mira Oxley} were born in Tarvik.",
        "Tarvik is the birthplace of Jon Pell and {Mira Oxley}.",
        "Jon Pell was born in Tarvik, as was {Mira Oxley}.",
    ],
)
def test_a_value_is_taken_from_its_subject_alone(marked):
    check(marked)


@pytest.mark.parametrize(
    ("title", "marked"),
    [
        ("Mira Oxley", "She was born in {Tarvik}."),
        ("Profile: Mira Oxley", "Birthplace: {Tarvik}."),
        ("Mira Oxley", "She plays the cello. Jon Pell was born in Tarvik. She is from {Tarvik} too."),
        ("Jon Pell", "He was born in Tarvik. Mira Oxley was born in {Tarvik}."),
        ("Tarvik", "The town is the birthplace of {Mira Oxley}."),
    ],
)
def test_a_title_names_the_subject_or_the_value(title, marked):
    check(marked, title=title)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Montana", "MT"),
        ("Montana", "Montana's"),
        ("New Mexico", "NM"),
        ("Tárvik", "TARVIK"),
        ("Tarvik", "Tarwick"),
        ("Tromsø", "Tromso"),
        ("Henrietta Voss", "Dr Voss"),
        ("Henrietta Voss", "H. Voss"),
        ("Pellam Works", "Pellam Works Ltd"),
        ("14 March 1961", "March 14, 1961"),
        ("14 March 1961", "1961-03-14"),
        ("14th of March 1961", "14/03/1961"),
        ("1996", "'96"),
        ("$4,500", "4500 dollars"),
        ("27 days", "twenty-seven days"),
    ],
)
def test_spellings_find_each_other(one, other):
    for value, written in [(one, other), (other, one)]:
        document = document_of(f"Mira Oxley named {written} then.")
        (cut,) = fact_copies(document, MIRA, marks_of(value).__contains__).cuts
        assert len(changed_text(document.text, [cut])) <= len(f"Mira Oxley named {GAP}'s then.")


@pytest.mark.parametrize(
    ("value", "other"),
    [("Montana", "Nevada"), ("1961", "1962"), ("14 March 1961", "2 May 1961"), ("Henrietta Voss", "Karl Voss")],
)
def test_other_values_stay(value, other):
    check(f"Mira Oxley named {other} then.", value)


def test_a_value_that_is_a_person_keeps_their_own_statements():
    check("Mira Oxley studied under {Ivo Lind}. Ivo Lind was born in Oslo.\n- Name: Ivo Lind; Desk: 4.", "Ivo Lind")


def test_a_subject_need_not_be_a_person():
    text = "It was designed by {Henrietta Voss}. {Voss} also chose its stone."
    check(text, "Henrietta Voss", "Brennick Viaduct", name_of("the Brennick Viaduct"))
    check("{Henrietta Voss} designed the Brennick Viaduct.", "Henrietta Voss", "", name_of("Brennick Viaduct"))


@pytest.mark.parametrize(
    "marked",
    [
        "{Mira Oxley} was born in {Tarvik}. Jon Pell was born in Tarvik.",
        "Jon Pell thanked {Mira Oxley} in 1990. {Oxley} left in {1991}.",
        "Write to {mira.oxley@example.org}, or to Jon Oxley on Oxley Road.",
        "{OXLEY, MIRA} and Jon Pell met in Tarvik.",
        "Jon Oxley, Mira Pell and Ada Lind sang.",
        "{Mira Oxley} came. The office opened in 1990.",
        "- Name: {Mira Oxley}; Joined: {2019}.\n- Name: Jon Pell; Joined: 2021.",
    ],
)
def test_a_person_goes_with_what_is_said_of_them_alone(marked):
    document = document_of(marked)
    assert changed_text(document.text, person_mentions(document, MIRA).cuts) == re.sub("{.*?}", GAP, marked)


PIECES = [
    "Mira Oxley",
    "Oxley",
    "Jon Pell",
    "Tarvik",
    "She",
    "her",
    "was",
    "and",
    ",",
    ".",
    "(",
    ")",
    "\n\n",
    "# ",
    "'s",
]


@given(st.lists(st.sampled_from([*PIECES, " ", " ", " ", "of", "1961", "é", "知"]), max_size=30).map("".join))
def test_any_text_can_be_read_and_cut(text):
    document = document_of(text, "Mira Oxley")
    for findings in (fact_copies(document, MIRA, marks_of("Tarvik").__contains__), person_mentions(document, MIRA)):
        result = rewritten(document, findings.cuts)
        values = [result.text[fact.start : fact.end] for fact in result.facts]
        assert all(value.strip() and GAP not in value and value in text for value in values)


def test_the_rest_of_a_list_stays_a_fact():
    result = rewritten(document_of("It has Tarvik, and Oslo."), [Change(7, 13)])
    assert [result.text[fact.start : fact.end] for fact in result.facts] == ["Oslo"]


def test_a_name_that_only_shares_the_answers_span_is_no_spelling_of_it():
    document = document_of("Mira Oxley was a pupil at Emquist School, and Jon Pell at Fenuri School.")
    span = document.facts[2]
    answer = Record(start=span.start, end=span.end, value=document.text[span.start : span.end])
    assert "Jon Pell" in answer.value
    assert meaning("Where did Mira Oxley study?", MIRA, [(answer, document)]).values == ["Emquist School"]


def test_only_keys_that_read_the_change_are_dropped():
    document = document_of("It opened in 1907. It shut in 1950.\n\n# Later\n\nIt fell in 1999.")
    for fact, read in zip(document.facts, [(0, 18), (0, 35), (37, 62)], strict=True):
        fact.read = read
    assert [fact.read for fact in rewritten(document, [Change(30, 34)]).facts] == [(0, 18), (36, 61)]
    assert [fact.read for fact in rewritten(document, [Change(39, 44)]).facts] == [(0, 18), (0, 35), None]
