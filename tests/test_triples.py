"""Corpora with LMLM's calls, and the annotator that is trained from them."""

import json
from itertools import pairwise

import pytest
from helpers import write_lines
from hypothesis import given
from hypothesis import strategies as st
from method_helpers import ROWS
from tiny_annotators import PLAIN, train

from colmlm_hf.annotation.triples import NO_COPY, read_reply
from colmlm_hf.corpus.triples import from_calls
from colmlm_hf.indexing.readers import CorpusOptions, ReadOptions, read_documents


def call(value, subject="Ida O'Neil", relation="Fact"):
    return f"[dblookup('{subject}', '{relation}') -> {value}]"


@pytest.mark.parametrize(
    ("marked", "text", "spans"),
    [
        (f"Born {call('May 1, 1801')} May 1, 1801.", "Born May 1, 1801.", ["May 1, 1801"]),
        (f"It is {call('South Punjab')} spoken in south Punjab.", "It is spoken in south Punjab.", ["south Punjab"]),
        (f"To {call('Ussel, Brive')} Ussel and Brive.", "To Ussel and Brive.", ["Ussel and Brive"]),
        (f"({call('St. Ives [town]')} St. Ives [town])", "(St. Ives [town])", ["St. Ives [town]"]),
        (f"Ussel {call('Ussel')}, too. Ussel.", "Ussel, too. Ussel.", []),
        (f"At {call('Yale')} {call('UCLA')} UCLA.", "At UCLA.", ["UCLA"]),
        (f"[dblookup('a') and {call('b')} b", "[dblookup('a') and b", ["b"]),
    ],
)
def test_a_span_is_where_the_sentence_states_the_object(marked, text, spans):
    plain, facts = from_calls(marked)
    assert (plain, [plain[fact.start : fact.end] for fact in facts]) == (text, spans)
    assert all((fact.subject, fact.relation) == ("Ida O'Neil", "Fact") for fact in facts)


@given(st.lists(st.sampled_from([call("Ussel"), call("a b"), call(" "), "[dblookup(", "Ussel", "a", "b", *" .,\n]'"])))
def test_spans_are_sound_whatever_the_text(pieces):
    for unstated in (False, True):
        text, facts = from_calls("".join(pieces), unstated=unstated)
        assert all(text[fact.start : fact.end].strip() and fact.answer for fact in facts)
        assert all(one.end <= other.start for one, other in pairwise(facts))


def test_only_training_keeps_an_object_that_the_text_does_not_state(tmp_path):
    marked = f"An {call('United States')} American, born {call('1801')} 1801."
    path = write_lines(tmp_path / "rows.jsonl", [{"text": "Title. Plain.", "annotated_text": marked}])
    (indexed,), (trained,) = (read_documents(path, options) for options in (ReadOptions(), CorpusOptions()))
    assert indexed.text == trained.text == "An American, born 1801."
    assert [[fact.answer for fact in one.facts] for one in (indexed, trained)] == [["1801"], ["United States", "1801"]]
    assert read_documents(path, ReadOptions(read_markup=False))[0].text == "Title. Plain."


def test_given_facts_keep_the_text_that_they_are_offsets_in(tmp_path):
    row = {"text": "Born 1801.", "annotated_text": f"Born {call('1801')} 1801.", "facts": [{"start": 5, "end": 9}]}
    (document,) = read_documents(write_lines(tmp_path / "rows.jsonl", [row]))
    assert [document.text[fact.start : fact.end] for fact in document.facts] == ["1801"]


def test_a_reply_never_changes_the_text():
    chunk = "She was born in Marrowgate in 1961, and left it."
    reply = "She is born in<SUBJECT>She<RELATION>town<OBJECT> Marrowgate</FACT> Marrowgate"
    reply += " in<SUBJECT>She 1961, and left it."
    (fact,), drops = read_reply(chunk, reply)
    assert (chunk[fact.start : fact.end], fact.relation, drops) == ("Marrowgate", "town", {"broken tag": 1})
    assert read_reply(chunk, "Something else.") == ([], {NO_COPY: 1})


def test_a_trained_annotator_makes_a_corpus_of_plain_text(tmp_path, colmlm, hub):
    corpus = write_lines(tmp_path / "triples.jsonl", [*ROWS, {"text": "So."}])
    flags = "--dataset", corpus, "--max_steps", 80, "--learning_rate", 1e-2, "--activation_checkpointing", "false"
    flags += "--gradient_accumulation_steps", 1, "--per_device_train_batch_size", 4
    folder = train("triple", tmp_path, *flags, recipe="paper-triple-annotator.yaml")
    assert colmlm("push", folder, "org/triples").status == 0
    plain = write_lines(tmp_path / "plain.jsonl", PLAIN)
    (result,) = colmlm("annotate", plain, "--triples", "org/triples", "--out", "out.parquet", "--json").rows
    assert result["facts"] == 8, json.dumps(result)
    found = [(one.start, one.subject, one.relation) for row in read_documents("out.parquet") for one in row.facts]
    assert found == [(one["start"], one["subject"], one["relation"]) for row in ROWS for one in row["facts"]]
    assert "--markup does not apply" in colmlm("annotate", plain, "--triples", folder, "--markup", "--out", "x").err
