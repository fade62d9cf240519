"""The bundled starter, as a new user meets it. How well it answers is a benchmark, not a test."""

import re
from itertools import pairwise

import pytest
import torch
from helpers import ROOT
from safetensors.torch import load_file

from colmlm_hf import QuestionGenerator, SpanAnnotator, load_starter
from colmlm_hf.corpus.documents import Document
from colmlm_hf.indexing.spanning import SpanFinder
from colmlm_hf.resources import STARTER


@pytest.mark.starter
def test_the_demo_cites_and_follows_an_edit_and_an_erasure(colmlm):
    rows = colmlm("demo", "--json", "--dtype", "float32").rows
    asked = [row for row in rows if row["step"] == "ask"]
    off, before, after = (row for row in rows if row["step"] == "generate")
    (edit,) = [row for row in rows if row["step"] == "edit"]
    assert [row["answer"] for row in asked] == ["Henrietta Voss", "1988", "27 days", None]
    assert (rows[-1]["step"], rows[-1]["deleted"], rows[-1]["still_answered"]) == ("forget", 1, False)
    assert all(row["answer"] in row["lookups"][0]["sentence"] for row in asked[:3])
    assert "Marrowgate" in before["text"] and "Marrowgate" not in off["text"] + after["text"]
    assert edit["value"] in after["text"] and after["lookups"][0]["edited"] and after["lookups"][0]["used"]


@pytest.mark.starter
def test_the_readmes_example_prints_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print.*# (.*)", code, re.MULTILINE) != []


@pytest.mark.starter
@pytest.mark.parametrize(("has_bf16", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_the_starter_takes_bf16_only_on_a_cpu_that_has_it(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    model, _ = load_starter(dtype="auto")
    assert model.dtype == dtype and model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.starter
def test_the_bundled_annotators_make_a_corpus():
    text = "The Harlow Mill was built by Edda Voss in 1822."
    batch = {"title": ["Harlow Mill"], "text": [text]}
    (facts,) = QuestionGenerator()({**batch, **SpanAnnotator()(batch)})["facts"]
    assert [(text[one["start"] : one["end"]], one["question"].split()[0]) for one in facts] == [
        ("Edda Voss", "Who"),
        ("1822", "When"),
    ]


@pytest.mark.starter
def test_index_finds_plain_phrases_and_what_the_rules_find(model):
    text = "The mill closed because of a shortage of grain. Write to mill@example.org for a visit."
    (document,) = SpanFinder()("starter", [Document("", "Harlow Mill", text)], lambda: model)
    values = [text[fact.start : fact.end] for fact in document.facts]
    assert "mill@example.org" in values and any("shortage of grain" in value for value in values)
    assert all(one.end <= other.start for one, other in pairwise(document.facts))


def test_the_adapters_are_small_and_in_fp16():
    for path in STARTER.parent.glob("*/*.safetensors"):
        assert path.stat().st_size <= 12_000_000
        assert {tensor.dtype for tensor in load_file(path).values()} == {torch.float16}
    assert (STARTER / "adapter_model.safetensors").is_file()
