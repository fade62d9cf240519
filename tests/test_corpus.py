from itertools import pairwise

import pytest
from helpers import make_model, row
from hypothesis import given
from hypothesis import strategies as st

from colmlm_hf.annotation.rules import find_spans
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.corpus.encoding import Encoder
from colmlm_hf.corpus.markup import text_ids, visible_ids
from colmlm_hf.corpus.sentences import Sentences

MODEL, TOKENIZER = make_model()
CONTROL = MODEL.config.control_ids
PIECES = [
    *"a1 .,\n\"'-é東😀(",
    " was",
    " Voss",
    " in",
    " 1988",
    "<FACT>",
    "</FACT>",
    "<|endoftext|>",
    ". She",
    " is a",
    " and",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=80).map("".join)


@st.composite
def documents(draw):
    text = draw(TEXTS)
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    spans = [(start, end) for start, end in zip(cuts[::2], cuts[1::2], strict=False) if text[start:end].strip()]
    facts = [{"start": start, "end": end} for start, end in spans]
    return parse_document({"title": draw(st.sampled_from(["", "T"])), "text": text, "facts": facts}, "row")


def test_a_block_stands_before_its_span_and_only_its_opening_is_predicted():
    document = parse_document(row("a", "Orlan", 'Founded in [1988] as "[Lantern]".'), "row")
    (passage,) = Encoder(TOKENIZER, CONTROL, 512, late_keys=True).document(document, ["the year 1988", "Lantern"])
    text = 'Orlan\n\nFounded in<FACT> the year 1988</FACT> 1988 as "<FACT>Lantern</FACT>Lantern".'
    assert TOKENIZER.decode(passage.ids) == text
    predicted = [token for token, keep in zip(passage.ids, passage.predicted, strict=True) if keep]
    assert TOKENIZER.decode(predicted) == 'Orlan\n\nFounded in<FACT> 1988 as "<FACT>Lantern".'
    assert [TOKENIZER.decode(branch.ids) for branch in passage.branches] == ["\n 1988<FACT-q>", "\n Lantern<FACT-q>"]


@given(documents(), st.sampled_from([16, 40, 4096]))
def test_without_its_blocks_a_document_is_its_plain_ids(document, window):
    head = f"{document.title}\n\n" if document.title else ""
    plain = text_ids(TOKENIZER, head + document.text)
    passages = Encoder(TOKENIZER, CONTROL, window, late_keys=True).document(document)
    assert not set(plain) & {*CONTROL, TOKENIZER.eos_token_id}
    if document.text.strip():
        predicted = [token for one in passages for token, keep in zip(one.ids, one.predicted, strict=True) if keep]
        assert [token for token in predicted if token != CONTROL.fact] == plain
    values = []
    for passage in passages:
        assert TOKENIZER.decode(visible_ids(passage.ids, CONTROL)).startswith(document.title)
        assert len(passage.ids) <= window or passage.keys
        for key, branch in zip(passage.keys, passage.branches, strict=True):
            assert passage.ids[key] == CONTROL.fact and key < branch.after <= len(passage.ids)
            values.append(TOKENIZER.decode(passage.ids[key + 1 : passage.ids.index(CONTROL.fact_end, key)]).strip())
    assert values == [document.text[fact.start : fact.end] for fact in document.facts]


def test_each_window_begins_with_the_title_and_the_headings_above_it():
    marked = "# T\n\n## A\n\n### B\n\n" + "It is [here]. " * 9 + "\n\n## C\n\n" + "It is [there]. " * 9
    passages = Encoder(TOKENIZER, CONTROL, 80).document(parse_document(row("a", "T", marked), "row"))
    heads = [TOKENIZER.decode(passage.ids).partition("It")[0].split() for passage in passages]
    assert heads[1] == ["T", "##", "A", "###", "B"] and heads[-1] == ["T", "##", "C"]
    assert all(len(passage.ids) <= 80 for passage in passages)


def test_a_control_token_in_a_question_is_text():
    ids = Encoder(TOKENIZER, CONTROL, 512).question("Is <FACT> or <FACT-q> text?").ids
    assert ids[-1] == CONTROL.question and not set(ids[:-1]) & set(CONTROL)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([], "expected an object"),
        ({"body": "x"}, 'no "text"'),
        ({"text": 3}, "must be a string"),
        ({"text": "\ud800"}, "not valid Unicode"),
        ({"text": "abc", "facts": [{"start": 1, "end": 9}]}, "outside the text"),
        ({"text": "abc", "facts": [{"start": "1", "end": 2}]}, "whole numbers"),
        ({"text": "abc", "facts": [{"start": 0, "end": 2}, {"start": 1, "end": 3}]}, "overlap"),
        ({"text": "a" * 2000, "facts": [{"start": 0, "end": 2000}]}, "limit of 1000"),
        ({"text": "abc", "metadata": [1]}, "metadata"),
    ],
)
def test_a_bad_row_is_named(bad, message):
    with pytest.raises(ValueError, match=f"line 7: .*{message}"):
        parse_document(bad, "line 7")


def test_sentences():
    parts = ["Dr. J. Voss built it\nin 1907.", 'She said "Done."', "Parts", "- one", "- two"]
    text = f"{parts[0]} {parts[1]} {parts[2]}\n{parts[3]}\n{parts[4]}\n"
    for part in parts:
        assert text[slice(*Sentences(text).around(text.index(part) + 2, text.index(part) + 3))] == part


@pytest.mark.parametrize(
    "marked",
    [
        "She was born on [14 March 1961] in [Leland, North Carolina].",
        "It opened on [Monday, June 3rd, 2024] at [9:30 am], and closed on [2025-01-31].",
        "It is [412 metres] long, cost [$3.5 million], and rose by [12%] in [six weeks].",
        'Her film "[Salt and Cinder]" starred [Anita Louise, Ron Randell and J. R. de Vries].',
        "She is a [retired harbour pilot] who met [Paris Hilton] in [Paris].",
        "Write to [help@example.org], see [https://example.org/a?b=1], or quote [R-4808N].",
        "Steps follow.\n1. Keep it at [-18 °C].\n2. Wait [between 5 and 10 minutes].",
        "The [University of Tromsø] hired [Zoë Ångström] in the [19th century].",
        "- Name: [Mira Oxley]; Home Town: [Tarvik].",
        "However, nothing here is worth looking up.",
    ],
)
def test_spans_by_rule(marked):
    expected = row("a", "", marked)
    found = find_spans(expected["text"])
    assert [expected["text"][start:end] for start, end in found] == [
        expected["text"][fact["start"] : fact["end"]] for fact in expected["facts"]
    ]
    assert found == [(fact["start"], fact["end"]) for fact in expected["facts"]]


@given(TEXTS | st.text(), st.sampled_from(["", "Voss"]))
def test_rule_spans_are_always_a_valid_row(text, title):
    spans = find_spans(text, title)
    assert all(0 <= start < end <= len(text) and text[start:end] == text[start:end].strip() for start, end in spans)
    assert all(one[1] <= other[0] for one, other in pairwise(spans))
