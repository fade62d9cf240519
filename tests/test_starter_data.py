"""The starter's corpus, and the spans between an annotator's."""

import json
import random
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, row, write_lines
from hypothesis import given
from hypothesis import strategies as st

from colmlm_hf.annotation.gaps import fill_gaps
from colmlm_hf.annotation.mending import mend
from colmlm_hf.annotation.rules import find_spans
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.indexing.readers import read_documents
from colmlm_hf.training.starter_data import build
from colmlm_hf.training.starter_data.prompts import start_of
from colmlm_hf.training.starter_data.sources import as_indexed


def test_gaps_are_phrases_and_not_headings_or_lone_verbs():
    text = "## Known faults\n\nThe import failed on 3 May because of duplicate staff numbers, and was repeated."
    values = [text[start:end] for start, end in fill_gaps(text, find_spans(text))]
    assert "3 May" in values and "duplicate staff numbers" in values
    assert not any("faults" in value or value == "repeated" for value in values)


@pytest.mark.parametrize(
    ("marked", "values"),
    [
        ("We meet on [Monday] evenings.", ["Monday evenings"]),
        ("Ask [Sefa] [Leota] for [photo]\n[identification].", ["Sefa Leota", "photo\nidentification"]),
        ("It became Little [Rock University] on [4] [October 2011].", ["Little Rock University", "4 October 2011"]),
        ("[Sunil Warrack] runs tests. Over [€750] needs a form.", ["Sunil Warrack", "€750"]),
        ("It is a [1996] [American] [crime film].", ["1996", "American", "crime film"]),
        ("## [Care]\n[Oil] it.", ["Care", "Oil"]),
    ],
)
def test_mending_makes_phrases_whole_and_leaves_verbs_out(marked, values):
    record = row("a", "", marked)
    spans = mend(record["text"], [(fact["start"], fact["end"]) for fact in record["facts"]])
    assert [record["text"][start:end] for start, end in spans] == values


@given(st.lists(st.sampled_from(["the", "of", "Mill", "1822", "wet", "é", " ", " ", "\n", "# ", "- ", ".", "-", "'s"])))
def test_gaps_keep_the_given_spans_and_never_overlap(parts):
    text = "".join(parts)
    spans = fill_gaps(text, mended := mend(text, find_spans(text)))
    assert all(any(first <= start and end <= last for first, last in mended) for start, end in find_spans(text))
    assert set(mended) <= set(spans) and all(one[1] <= other[0] for one, other in pairwise(spans))
    assert all(text[start:end] == text[start:end].strip() != "" for start, end in spans)


@pytest.mark.parametrize(
    ("question", "start"),
    [
        ("What is the capital of Peru?", "The capital of Peru is"),
        ("When was the abbey built?", "The abbey was built in"),
        ("What are young eels called?", "Young eels are called"),
        ("The mill stands at…", "The mill stands at"),
        ("What is the abbey next to?", None),
        ("Why did it close?", None),
    ],
)
def test_a_question_becomes_a_start_only_where_that_is_safe(question, start):
    assert start_of(question) == start


def test_facts_follow_a_table_into_the_readers_rows():
    document = parse_document(row("a", "", "| Site | Beds |\n|---|---|\n| [Harlow] | [12] |\n| Kew | [30] |"), "row")
    read = as_indexed(document, random.Random(0))
    assert "|" not in read.text and [read.text[fact.start : fact.end] for fact in read.facts] == ["Harlow", "12", "30"]


def test_the_corpus_keeps_groups_and_articles_on_one_side(tmp_path):
    seed = [row(f"seed-{n}", f"Town {n}", f"It opened in [{1700 + n}].") for n in range(160)]
    seed.append(row("seed-web", "", "A quoted page."))
    text = "The abbey was built by Edda Voss in {}."
    squad = [
        {"title": f"Abbey_{n // 2}", "context": text.format(1100 + n), "question": f"When was abbey {n} built?"}
        | {"answers": {"text": [str(1100 + n)], "answer_start": [len(text) - 3]}}
        for n in range(60)
    ]
    pq.write_table(pa.Table.from_pylist(squad), tmp_path / "squad.parquet")
    web = [{"id": "1", "text": "A quoted page. And more of it."}, {"id": "2", "text": "An unseen page of text."}]
    flags = {"seed-corpus": write_lines(tmp_path / "seed.jsonl", seed), "squad": tmp_path / "squad.parquet"}
    flags |= {"web": write_lines(tmp_path / "web.jsonl", web), "invented": ROOT / "training/data", "out": tmp_path}
    build.main([f"--{name}={value}" for name, value in flags.items()])

    training, held_out = (read_documents(str(tmp_path / f"{name}.jsonl")) for name in ("train", "held_out"))
    rows = [json.loads(line) for path in flags["invented"].rglob("*.jsonl") for line in path.read_bytes().splitlines()]
    groups = {one["id"]: one["metadata"]["group"] for one in rows}
    trained, held = ({groups.get(one.id, one.title) for one in part if one.title} for part in (training, held_out))
    assert not trained & held and any(name.startswith("Abbey ") for name in held)
    assert [one.text for one in training if one.id.startswith("web")] == ["A quoted page. And more of"]
