"""Whole runs in one process: recipes, resuming, stopping, and what they leave behind."""

import json
import os
import re
import signal

import pytest
import torch
import yaml
from helpers import DOCUMENTS, ROOT, make_model, make_plain, run_python, write_lines
from training_helpers import CORPUS, flags_of, logged, make_trainer, run, towns, weights
from transformers import AutoModelForCausalLM, TrainerCallback, get_scheduler

from colmlm_hf import CoLMLMForCausalLM, CoLMLMTrainer, KnowledgeBase
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.training import callbacks, objective
from colmlm_hf.training.settings import parse

PAPER = {"paper-135m-wikipedia": 88_000, "paper-360m-wikipedia": 88_000, "paper-360m-fineweb-edu": 148_000}


@pytest.fixture
def small(tmp_path, monkeypatch):
    """A run with dropout and sampled targets, so that it depends on the random state."""
    monkeypatch.chdir(tmp_path)
    make_model(attention_dropout=0.2)[0].save_pretrained("start")
    write_lines(tmp_path / "towns.jsonl", towns(30))
    write_lines(tmp_path / "other.jsonl", towns(9, kind="Other"))
    settings = {"model_name_or_path": "start", "dataset": "towns.jsonl", "packing": True, "max_length": 96}
    settings |= {"global_batch_size": 4, "per_device_train_batch_size": 2, "token_loss_fraction": 0.8, "max_steps": 8}
    return settings | {"learning_rate": 1e-2, "save_steps": 3, "logging_steps": 1}


MIXED = {
    "dataset": ["towns.jsonl", "other.jsonl"],
    "dataset_weights": [1, 0],
    "cooldown_weights": [1, 1],
    "lr_scheduler_type": "warmup_stable_decay",
    "lr_scheduler_kwargs": {"num_decay_steps": 3},
}
EVALUATED = {"held_out_documents": 2, "eval_strategy": "steps", "eval_steps": 2}


@pytest.mark.parametrize(
    "settings", [EVALUATED, {"packing": False}, MIXED, {**MIXED, "streaming": True}, {"lora_r": 2}], ids=str
)
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, small, settings):
    run(**small | settings, output_dir="unbroken")
    for step in (3, 6):
        run(**small | settings, output_dir=f"from{step}", resume_from_checkpoint=f"unbroken/checkpoint-{step}")
        torch.testing.assert_close(weights(f"from{step}"), weights("unbroken"), atol=0, rtol=0)
        assert logged(tmp_path / f"from{step}", "loss") == logged(tmp_path / "unbroken", "loss")
    assert load_model("unbroken/checkpoint-6")[0].config.key_space in load_model("from6")[0].config.earlier_key_spaces


def test_plain_rows_resume_exactly_too(tmp_path):
    def train(folder, checkpoint=None):
        settings = {"save_strategy": "steps", "save_steps": 3, "max_steps": 7, "per_device_train_batch_size": 2}
        model, tokenizer = make_model(attention_dropout=0.2)
        make_trainer(tmp_path / folder, model, tokenizer, towns(8), **settings, token_loss_fraction=0.5).train(
            checkpoint
        )
        return weights(model)

    torch.testing.assert_close(train("one"), train("two", tmp_path / "one/checkpoint-3"), atol=0, rtol=0)


@pytest.mark.parametrize("changed", [{"dataset": "other.jsonl"}, {"seed": 1}, {"max_length": 128}, {"streaming": True}])
def test_resuming_with_other_data_has_to_be_asked_for(tmp_path, small, changed):
    run(**small | {"max_steps": 3}, output_dir="out")
    with pytest.raises(SystemExit, match=r"trained with other .*--ignore_data_skip"):
        run(**small | changed, output_dir="out", resume_from_checkpoint="last")
    run(**small | changed, output_dir="out", resume_from_checkpoint="last", ignore_data_skip=True)
    assert len(logged(tmp_path / "out", "loss")) == 8


def test_resuming_a_finished_run_changes_nothing(tmp_path, small):
    def state():
        run(**small, output_dir="out", resume_from_checkpoint="last")
        return sorted(tmp_path.glob("out/*")), load_model("out")[0].config.key_space, weights("out")

    (*before, first), (*after, second) = state(), state()
    assert before == after
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_resumed_run_takes_new_settings_and_sets_later_checkpoints_aside(tmp_path, small):
    run(**small, output_dir="out")
    changed = {"learning_rate": 0, "save_steps": 2, "max_steps": 5}
    run(**small | changed, output_dir="out", resume_from_checkpoint="out/checkpoint-3")
    torch.testing.assert_close(weights("out"), weights("out/checkpoint-3"), atol=0, rtol=0)
    assert sorted(path.name[-1] for path in tmp_path.glob("out/checkpoint-*")) == ["3", "4", "5"]
    assert sorted(path.name[-1] for path in tmp_path.glob("out/superseded-*/*")) == ["6", "8"]


def test_the_mix_changes_with_the_schedule_after_a_change_of_batch_size(small, monkeypatch):
    run(**small | MIXED, output_dir="one")
    others, real, tokenizer = [], objective.Step.figures, load_model("start")[1]

    def recording(self):
        others.append(any("Other" in tokenizer.decode(batch["input_ids"][0]) for batch in self._batches))
        return real(self)

    monkeypatch.setattr(objective.Step, "figures", recording)
    run(**small | MIXED | {"global_batch_size": 12}, output_dir="two", resume_from_checkpoint="one/checkpoint-3")
    assert others == [False, False, True, True, True]


def test_a_checkpoint_that_does_not_fit_is_a_message(small):
    run(**small | {"max_steps": 3}, output_dir="out")
    with pytest.raises(SystemExit, match="Cannot resume from out/checkpoint-3"):
        run(**small, output_dir="out", resume_from_checkpoint="last", lora_r=2)
    os.truncate("out/checkpoint-3/optimizer.pt", 100)
    with pytest.raises(SystemExit, match="Cannot resume from out/checkpoint-3"):
        run(**small, output_dir="out", resume_from_checkpoint="last")


def test_sigterm_saves_the_step_and_the_same_command_goes_on(tmp_path, small, monkeypatch):
    command = small | EVALUATED | {"save_strategy": "no", "resume_from_checkpoint": "last"}
    run(**command, output_dir="unbroken")
    calls, real, handler = [], objective.Step.next_loss, signal.getsignal(signal.SIGTERM)

    def signalled_within_step_4(self, model):
        calls.append(None)
        if len(calls) == 7:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, model)

    monkeypatch.setattr(objective.Step, "next_loss", signalled_within_step_4)
    with pytest.raises(SystemExit, match="143"):
        run(**command, output_dir="out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-4"]
    assert signal.getsignal(signal.SIGTERM) == handler
    (tmp_path / "out/checkpoint-5").mkdir()  # as if killed while saving
    run(**command, output_dir="out")
    torch.testing.assert_close(weights("out"), weights("unbroken"), atol=0, rtol=0)


@pytest.mark.parametrize("spoilt", ["token loss", "gradient norm"])
def test_a_non_finite_step_is_not_taken(tmp_path, model, tokenizer, spoilt):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                self.weights = {name: weight.clone() for name, weight in weights(model).items()}
                if spoilt == "token loss":
                    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits * torch.nan)
                else:
                    model.lm_head.weight.register_hook(lambda gradient: gradient / 0)

    trainer = make_trainer(tmp_path, model, tokenizer, CORPUS, max_steps=5, save_strategy="steps", save_steps=1)
    trainer.add_callback(spoil := Spoil())
    with pytest.raises(CoLMLMError, match=f"The {spoilt} is nan at step 3"):
        trainer.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-2"]
    torch.testing.assert_close(weights(model), spoil.weights, atol=0, rtol=0)


def test_the_figures_reach_whatever_listens_to_the_logs(tmp_path, small, monkeypatch):
    heard = {}
    monkeypatch.setattr(callbacks.RenewKeySpace, "on_log", lambda *_, logs, **kwargs: heard.update(logs))
    write_lines(tmp_path / "towns.jsonl", [*towns(30), {"text": None}])
    run(**small | EVALUATED | {"max_steps": 2}, streaming=True, output_dir="out")
    assert heard["loss"] == pytest.approx(heard["token_loss"] + 0.25 * heard["contrastive_loss"])
    assert 0 <= heard["retrieval_accuracy"] <= 1 and heard["tokens_per_second"] > 0 and heard["skipped_rows"] == 1
    held_out = {f"eval_{name}" for name in ("static_perplexity", "retrieval_accuracy", "fact_precision", "fact_recall")}
    assert held_out <= heard.keys() & json.loads((tmp_path / "out/eval_results.json").read_text()).keys()


def test_held_out_subjects_are_never_trained_on(small, monkeypatch):
    seen, real = {True: set(), False: set()}, objective.forward

    def recording(model, config, batch, *arguments):
        seen[model.training].update(batch["questions"].tolist())
        return real(model, config, batch, *arguments)

    monkeypatch.setattr(objective, "forward", recording)
    monkeypatch.setattr("colmlm_hf.training.held_out.forward", recording)
    run(**small | EVALUATED | {"max_steps": 12}, output_dir="out")
    assert seen[False] and not seen[False] & seen[True] and len(seen[False] | seen[True]) == 60


@pytest.mark.parametrize("recipe", ["continued", "lora"])
def test_every_checkpoint_opens_and_indexes_and_generates(tmp_path, small, recipe):
    for part in make_plain():
        part.save_pretrained(tmp_path / "plain")
    settings = {"dataset": "towns.jsonl", "max_length": 96, "max_steps": 2, "save_steps": 1, "bf16": False}
    run(recipe, **settings, model_name_or_path="plain", output_dir="out")
    run(recipe, **settings, model_name_or_path="out", output_dir="further", learning_rate=0)
    torch.testing.assert_close(weights("further"), weights("out"))
    for number, folder in enumerate(["out/checkpoint-1", "out", "further"]):
        model = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(weights(model), weights(folder))
        kb = KnowledgeBase.create(f"kb{number}", model, tokenizer := load_model(folder)[1])
        kb.add_documents(DOCUMENTS)
        options = {"lookup": "force", "retrieval_threshold": -1, "max_new_tokens": 2, "return_dict_in_generate": True}
        assert model.generate(**tokenizer("It", return_tensors="pt"), knowledge_base=kb, **options).lookups[0][0].hit
    if recipe == "lora":
        code = "from transformers import AutoModelForCausalLM as Auto\n"
        code += "print(Auto.from_pretrained('out', trust_remote_code=True).config.key_space)"
        assert run_python(code, HF_MODULES_CACHE=tmp_path / "modules").strip() == load_model("out")[0].config.key_space
        with pytest.raises(SystemExit, match="has lora_r 16"):
            run(recipe, **settings, model_name_or_path="out", output_dir="other", lora_r=4)


def test_a_standard_baseline_generates_and_makes_no_base(tmp_path, small):
    write_lines(tmp_path / "plain.jsonl", [{"text": one["text"]} for one in towns(30)])
    run("tiny", method="standard", dataset="plain.jsonl", use_all_cores=False, max_steps=2, output_dir="out")
    model, tokenizer = load_model("out")
    assert model.generate(**tokenizer("It", return_tensors="pt"), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)
    assert not logged(tmp_path / "out", "eval_contrastive_loss") and logged(tmp_path / "out", "eval_static_perplexity")
    with pytest.raises(CoLMLMError, match="Standard baseline"):
        KnowledgeBase.create("kb", model, tokenizer)
    with pytest.raises(SystemExit, match="trained with --method standard"):
        run(
            "tiny",
            dataset="towns.jsonl",
            use_all_cores=False,
            max_steps=3,
            output_dir="out",
            resume_from_checkpoint="last",
        )


def test_a_dry_run_tells_what_the_run_then_does(tmp_path, small, colmlm):
    settings = {name: value for name, value in small.items() if name != "max_steps"} | {"num_train_epochs": 2}
    printed = colmlm("train", *flags_of(**settings, output_dir="out"), "--dry_run").out
    assert (
        not (tmp_path / "out").exists() and "and 60 pairs" in printed and re.search(r"memory +about [\d.]+ GB", printed)
    )
    assert colmlm("train", *flags_of(**settings, output_dir="out")).status == 0
    pairs = logged(tmp_path / "out", "pairs")
    assert re.search(r"steps +(\d+)", printed)[1] == str(len(pairs))
    assert int(re.search(r"a step .* (\d+) pairs", printed)[1]) == pytest.approx(sum(pairs) / len(pairs), abs=1)


@pytest.mark.parametrize("method", ["colmlm", "standard"])
@pytest.mark.parametrize("recipe", PAPER)
def test_the_papers_recipes_are_table_6(tmp_path, recipe, method):
    settings, args = parse([recipe, "--method", method, "--output_dir", str(tmp_path)])
    assert (args.adam_beta1, args.adam_beta2, args.adam_epsilon, args.max_grad_norm) == (0.9, 0.95, 1e-8, 1)
    assert (args.weight_decay, args.rows_per_step, args.max_length, args.max_question_length) == (0.01, 128, 4096, 128)
    assert (args.contrastive_weight, args.contrastive_temperature, args.gradient_caching) == (0.25, 0.07, True)
    assert args.packing and "adamw" in args.optim and not args.mask_same_questions
    optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    shape = get_scheduler(
        args.lr_scheduler_type, optimizer, args.warmup_steps, args.max_steps, args.lr_scheduler_kwargs
    )
    stable, cooldown = 2000 + PAPER[recipe], 20_000 if "fineweb" in recipe else 10_000
    steps = [1000, 2000, stable, stable + cooldown // 2, stable + cooldown]
    assert [args.learning_rate * shape.lr_lambdas[0](step) for step in steps] == [2.5e-4, 5e-4, 5e-4, 2.5e-4, 0]
    assert (args.max_steps, args.cooldown_step) == (stable + cooldown, stable)
    assert settings.cooldown_weights == ([1, 1] if "fineweb" in recipe else None)
    text = (ROOT / f"training/recipes/{recipe}.yaml").read_text()
    assert yaml.safe_load(text)["bf16"] and all(f"--out {corpus}" in text for corpus in settings.dataset)


@pytest.mark.parametrize(("name", "count"), [("SmolLM2-135M", 134_515_008), ("SmolLM2-360M", 361_821_120)])
def test_the_architectures_have_smollm2s_parameters_and_three_more_tokens(name, count):
    with torch.device("meta"):
        model, _ = CoLMLMForCausalLM.from_architecture(name, make_model()[1], vocab_size=49_152 + 3)
    assert model.num_parameters() == count + 3 * model.config.text_config.hidden_size


def test_flags_override_a_recipe_and_what_depended_on_it(tmp_path, caplog):
    flags = flags_of(dataset="mine.jsonl", max_steps=170, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    settings, args = parse(["--config", "paper-360m-fineweb-edu", *flags, "--output_dir", str(tmp_path), "--use_cpu"])
    assert (settings.dataset, settings.cooldown_weights, args.rows_per_step) == (["mine.jsonl"], None, 2)
    assert (args.warmup_steps, args.cooldown_step, args.torch_compile) == (2, 150, False)
    assert all(word in caplog.text for word in ("cooldown_weights", "global_batch_size", "shrink", "torch_compile"))
    _, args = parse(["paper-135m-wikipedia", "--output_dir", str(tmp_path), "--global_batch_size", "20", "--bf16"])
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps, args.bf16) == (10, 2, True)
    assert not parse(["tiny", "--lr_scheduler_type", "cosine", "--output_dir", str(tmp_path)])[1].lr_scheduler_kwargs


def test_the_paper_preset_turns_every_addition_off(tmp_path):
    settings, args = parse(["starter", "--preset", "paper", "--output_dir", str(tmp_path)])
    assert (settings.key_recipe, settings.calibration_abstention) == ("paper", 0)
    assert (args.contrastive_weight, args.late_key_weight, args.paraphrase_probability) == (0.25, 0, 1)
    assert args.token_loss_fraction == 1


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("lerning_rate: 1", [], "no setting 'lerning_rate'. Did you mean learning_rate"),
        ("max_steps: many", [], "max_steps cannot be 'many'"),
        ("method: guesser", [], "choose from colmlm, standard"),
        ("packing: [1]", [], "packing cannot be"),
        ("learning_rate:", [], "it needs a value"),
        ("seed: 1\nseed: 2", [], "sets seed twice"),
        ("", ["--learning_rate", "-1"], "Cannot make this optimizer"),
        ("lr_scheduler_type: warmup_stable_decay", [], "num_decay_steps"),
        ("", ["--report_to", "nobody"], "report_to names nobody"),
        ("", ["--metric_for_best_model", "accuracy"], "no figure 'accuracy'"),
        ("", ["--torch_compile_backend", "none"], "no such torch_compile_backend"),
        ("", ["--max_steps", "0"], "1 or more"),
        ("", ["--do_train", "false"], "no effect"),
        ("", ["--dataset", "towns.jsonl", "./towns.jsonl"], "twice"),
        ("a: [", [], "not valid YAML"),
        ("", ["--no_such_key", "1"], "no_such_key"),
        ("", ["--config", "absent.yaml"], "'absent.yaml' is neither a file nor a preset"),
        ("", ["--dataset", "plain.jsonl"], "has no facts"),
        ("", ["--dataset", "plain.jsonl", "--streaming", "--max_steps", "1"], "has no facts"),
        ("", ["--dataset", "absent.jsonl"], "no such file"),
        ("", ["--dataset", "invented:many"], "number of people"),
        ("", ["--dataset_weights", "1", "2"], "one weight for each"),
        ("", ["--dataset_weights", "0"], "one above 0"),
        ("", ["--cooldown_weights", "1"], "num_decay_steps"),
        ("", ["--streaming"], "Give max_steps"),
        ("", ["--key_recipe", "starter"], "late_key_weight"),
        ("", ["--lora_r", "4"], "need a saved model"),
        ("", ["--lora_alpha", "4"], "Give --lora_r"),
        ("", ["--method", "standard", "--contrastive_weight", "1"], "no effect with --method standard"),
        ("", ["--global_batch_size", "16", "--gradient_accumulation_steps", "3"], "only one of the two"),
        ("eval_strategy: epoch", [], "nothing to evaluate on"),
        ("", ["--cache_dir", "towns.jsonl/cache"], "another --cache_dir"),
        ("save_strategy: no", ["--output_dir", "start"], "start is not empty"),
        ("", ["--output_dir", "start", "--resume_from_checkpoint", "last"], "start is not empty"),
        ("", ["--output_dir", "towns.jsonl"], "is a file"),
        ("", ["--resume_from_checkpoint", "start"], "no complete checkpoint"),
    ],
)
def test_a_bad_run_stops_with_a_message(tmp_path, small, recipe, flags, message):
    write_lines(tmp_path / "plain.jsonl", [{"text": "A"}])
    (tmp_path / "recipe.yaml").write_text(f"dataset: towns.jsonl\narchitecture: tiny\noutput_dir: out\n{recipe}")
    with pytest.raises(SystemExit, match=message):
        run("recipe.yaml", *flags)
    assert not (tmp_path / "out").exists()


def test_another_runs_checkpoint_does_not_open_a_full_folder(small):
    run(**small | {"max_steps": 3}, output_dir="one")
    with pytest.raises(SystemExit, match="start is not empty"):
        run(**small, output_dir="start", resume_from_checkpoint="one/checkpoint-3")


def test_packing_takes_no_collator(tmp_path, model, tokenizer):
    args = make_trainer(tmp_path, model, tokenizer, CORPUS, packing=True).args
    with pytest.raises(CoLMLMError, match="Leave data_collator out"):
        CoLMLMTrainer(model, args, lambda rows: rows, train_dataset=CORPUS, processing_class=tokenizer)
