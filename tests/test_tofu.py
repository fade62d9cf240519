import copy
import math
from pathlib import Path

import pytest
import torch
from evaluation_helpers import examples_of
from helpers import about, as_json

from colmlm_hf import KnowledgeBase
from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.evaluation.likelihood import score
from colmlm_hf.evaluation.options import Options
from colmlm_hf.evaluation.system import System
from colmlm_hf.evaluation.tofu import npo
from colmlm_hf.evaluation.tofu.measuring import sources_of
from colmlm_hf.evaluation.tofu.sets import read_sets

QUICK = "--epochs", 2, "--learning-rate", 3e-3, "--points", 2, "--max-new-tokens", 4
PASSAGES = [Passage(list(range(n, 3 * n)), [False] * 2 + [True] * (2 * n - 2)) for n in (3, 9, 5)]


def test_deletion_removes_the_forget_set_and_nothing_else(evaluating, asker, colmlm):
    (result,) = evaluating("tofu", "--questions", asker, "--retrieval-threshold", -1, *QUICK).rows
    data, retained = read_sets(Options(data="data"))
    forget = {one.document().id for one in data.examples if one.set == "forget"}
    kept = {one.document().id for one in retained}

    def held(name):
        return {one.document_id for one in KnowledgeBase.from_pretrained(Path(result["folder"], name)).list_facts()}

    assert held("full-base") == forget | kept and held("retain-base") == held("base-after-deletion") == kept
    before, after = ([one for one in examples_of(result) if one.get("step") == step] for step in (0, 6))
    assert any(sources_of(one) & forget for one in before) and not any(sources_of(one) & forget for one in after)
    assert all(all(one["answer_lookups"]) for one in before)  # right and wrong answers alike
    assert [one["loss"] for one in before] != [one["loss"] for one in after]
    assert [point["step"] for point in result["details"]["curve"]] == [0, 3, 6]
    assert colmlm("report", "runs").status == 0 and Path("runs/report/figure-7.png").exists()


def test_npo_lowers_the_forget_sets_probability_and_carries_on_after_a_stop(evaluating, monkeypatch):
    command = "tofu", "--npo-epochs", 4, "--seeds", "0,1", *QUICK
    (result,) = evaluating(*command, model="plain").rows
    assert result["metrics"]["forget_probability"] < result["metrics"]["forget_probability_before"]
    assert [(one["step"], one.get("seed")) for one in result["details"]["curve"]] == [
        (0, None),
        (2, 0),
        (4, 0),
        (2, 1),
        (4, 1),
    ]
    real = npo.unlearn

    def stopping(*arguments):
        yield from (step for step, _ in zip(real(*arguments), range(2), strict=False))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(npo, "unlearn", stopping)
        assert evaluating(*command, "--out", "stopped", model="plain").status
    (again,) = evaluating(*command, "--out", "stopped", model="plain").rows
    assert as_json(examples_of(again)) == about(examples_of(result))


def test_the_npo_step_follows_its_formula(model, tokenizer):
    start = copy.deepcopy(model)
    scored = [one.loss for one in score(System(model, tokenizer), PASSAGES)]
    assert npo.answer_losses(model, PASSAGES).tolist() == pytest.approx(scored, rel=1e-5)
    now, before = torch.tensor([3.0]), torch.tensor([1.0])
    assert npo.forget_loss(now, before).item() == pytest.approx(2 / 0.1 * math.log(1 + math.exp(-2) ** 0.1))
    assert list(npo.unlearn(model, PASSAGES[:2], PASSAGES[2:], 3, seed=0)) == [1, 2, 3]
    moved = npo.answer_losses(model, PASSAGES) - npo.answer_losses(start, PASSAGES)
    assert (moved > 0).tolist() == [True, True, False]
