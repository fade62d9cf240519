import json
from pathlib import Path
from statistics import fmean

import pytest
from evaluation_helpers import examples_of
from helpers import make_plain, write_lines

from colmlm_hf.evaluation.options import Options
from colmlm_hf.modeling.loading import load_model


def test_likelihoods_equal_those_of_lm_evals_own_model(evaluating):
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM

    from colmlm_hf.evaluation.nlu import SETS, Nlu, harness_task

    (result,) = evaluating("nlu", "--limit", 3, "--seeds", "0,1", model="plain").rows
    backbone, tokenizer = make_plain(max_position_embeddings=1024)
    theirs, ours = HFLM(backbone, tokenizer=tokenizer), examples_of(result)
    for name, (data, exemplars) in Nlu("nlu", Options(data="data", limit=3, seeds=(0, 1)))._sets.items():
        assert exemplars[0] != exemplars[1] and not any(one in data.examples for one in exemplars[1])
        task = harness_task(name, exemplars[1], data.examples)
        samples = evaluator.evaluate(theirs, {"tasks": {name: task}}, bootstrap_iters=0)["samples"][name]
        own = [one for one in ours if (one["set"], one["seed"]) == (name, 1)]
        for one, sample in zip(own, samples, strict=True):
            assert one["log_likelihoods"] == pytest.approx([pair[0] for pair in sample["filtered_resps"]], rel=1e-4)
            assert one["acc_norm"] == sample["acc_norm"]
        assert result["metrics"][name] == pytest.approx(fmean(one["acc_norm"] for one in ours if one["set"] == name))
    assert result["metrics"]["average"] == pytest.approx(fmean(result["metrics"][name] for name in SETS))


def test_a_converted_model_scores_like_its_backbone(evaluating):
    for part in load_model("plain", convert=True):
        part.save_pretrained("converted")
    plain, converted = (
        examples_of(evaluating("nlu", "--seeds", 0, model=name, data="data/nlu/piqa.jsonl").rows[0])
        for name in ("plain", "converted")
    )
    assert converted[0]["log_likelihoods"] == pytest.approx(plain[0]["log_likelihoods"], rel=1e-5)


def test_a_label_that_is_no_choice_stops_the_run(evaluating):
    path = Path("data/nlu/piqa.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for label in (7, -1):  # the latter is how unlabelled test splits come
        done = evaluating("nlu", "--seeds", 0, data=write_lines(path, [{**one, "label": label} for one in rows]))
        assert done.status and "piqa" in done.err and not Path("runs").exists()
