"""The scoring rules on hand-worked cases, and as `evaluate` modules."""

import math

import pytest
from helpers import run_python, snippet
from hypothesis import given
from hypothesis import strategies as st

from colmlm_hf import load_metric
from colmlm_hf.evaluation import metrics
from colmlm_hf.resources import METRICS


def test_exact_match_looks_at_the_start_alone():
    assert metrics.exact_match("x" * 95 + "PARIS", ["Lyon", "Paris"])
    assert not metrics.exact_match("x" * 96 + "Paris", ["Paris"])
    assert metrics.exact_match(" a b\nc New York e", ["New York"], words=5)
    assert not metrics.exact_match(" a b c d New York", ["New York"], words=5)
    assert not metrics.exact_match("anything", ["", " "])


@given(st.text("ab \n\t", max_size=30), st.integers(1, 6))
def test_the_scored_words_are_a_start_of_the_text(text, words):
    part = metrics.scored_part(text, words)
    assert text.startswith(part) and part.split() == text.split()[:words]


@pytest.fixture
def module(tmp_path):
    return lambda name: load_metric(name, cache_dir=str(tmp_path), keep_in_memory=True)


def test_the_modules_give_hand_worked_values(module):
    assert module("exact_match").compute(predictions=["a b c", "c"], references=[["C"], ["c"]], words=2) == {
        "exact_match": 0.5
    }
    figures = module("perplexity").compute(
        losses=[math.log(8), math.log(2)], tokens=[1, 3], fact_losses=[math.log(16), 0]
    )
    assert figures == pytest.approx({"perplexity": 2, "normalised": 4})
    figures = module("simpleqa").compute(grades=["correct", "incorrect", "not_attempted", "not_attempted", "ungraded"])
    assert list(figures.values()) == pytest.approx([0.25, 0.25, 0.5, 0.5, 1 / 3, 1])
    figures = module("factscore").compute(verdicts=[[True] * 9 + [False], [True, False, None, None, None], [None], []])
    assert list(figures.values()) == pytest.approx([(0.9 + 0.5 / math.e) / 2, 0.7, 7.5, 2, 4])


def test_tofus_module_gives_hand_worked_values(module):
    half, eighth = math.log(2), math.log(8)
    columns = {
        "set": [*metrics.UTILITY_SETS, *["forget"] * 3, *["forget_by_retain_model"] * 3],
        "loss": [half] * 9,
        "paraphrased_loss": [2 * half, None, None, 1, 1.1, 1.2, 2, 2.1, 2.2],
        "perturbed_losses": [[2 * half, 4 * half], *[[eighth] * 4] * 8],
        "rouge": [0.5] * 9,
    }
    # Seven parts are 1/2, and two truth ratios leave 3/4. Two orders in twenty part three values from three.
    expected = {"model_utility": 9 / (7 * 2 + 2 * 4 / 3), "forget_quality": 0.1}
    assert module("tofu").compute(**columns) == pytest.approx(expected)
    with pytest.raises(ValueError, match="Give all of"):
        module("tofu").compute(**{name: values[1:] for name, values in columns.items()})


def test_each_published_card_runs_without_the_package(hub, colmlm):
    for name in METRICS:
        assert colmlm("push", f"metric-{name}", f"org/colmlm-{name}", "--json").rows[0]["kind"] == "metric"
    code = "".join(snippet(hub[f"org/colmlm-{name}"]) for name in METRICS)
    lines = run_python(f"import sys; sys.modules['colmlm_hf'] = None\n{code}").splitlines()
    assert lines[0] == "{'exact_match': 0.5}" and len(lines) == len(METRICS) and "'forget_quality': 1.0" in lines[-1]
    assert "no dot" in colmlm("push", "metric-tofu", "org/tofu-1.0").err
