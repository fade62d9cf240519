import json
import random
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import DOCUMENTS, ROOT, make_model, make_plain, make_tokenizer, rounded, row, write_lines
from torch.nn.functional import cross_entropy, normalize

from colmlm_hf import CoLMLMCollator, CoLMLMForCausalLM, CoLMLMTrainer, CoLMLMTrainingArguments, KnowledgeBase
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.modeling import adapters
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.training import pretrain
from colmlm_hf.training.calibration import threshold_for

QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
# One plain step in the corpus's order, so that the change of each weight is minus its gradient.
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
ONE_STEP["train_sampling_strategy"] = "sequential"
CORPUS = [*DOCUMENTS, row("bare", "Bare", "No fact stands in this one.")]


def make_trainer(folder, model, tokenizer, rows, **settings):
    args = CoLMLMTrainingArguments(output_dir=str(folder), **{**QUIET, **settings})
    return CoLMLMTrainer(model, args, train_dataset=rows, processing_class=tokenizer)


def naive_step(model, tokenizer, groups):
    """The paper's loss from one sequence at a time: token loss over all groups, InfoNCE within each."""
    fact, fact_end, _ = model.config.control_ids
    token_losses, contrastive = [], 0
    for group in groups:
        keys, queries = [], []
        for one in group:
            text = one["text"]
            for span in reversed(one["facts"]):
                value = text[span["start"] - 1 : span["end"]]
                text = f"{text[: span['start'] - 1]}<FACT>{value}</FACT>{text[span['start'] - 1 :]}"
            text = f"{one['title']}\n\n{text}" if one["title"] else text
            ids = torch.tensor(tokenizer(text + tokenizer.eos_token).input_ids)
            output = model(ids[None])
            after_opening = (ids == fact).cumsum(0) > (ids == fact_end).cumsum(0)
            token_losses.append(cross_entropy(output.logits[0, :-1], ids[1:], reduction="none")[~after_opening[:-1]])
            keys += output.last_hidden_state[0, ids == fact]
            for span in one["facts"]:
                queries.append(
                    model(**tokenizer(span["question"] + "<FACT-q>", return_tensors="pt")).last_hidden_state[0, -1]
                )
        if keys:
            scores = normalize(torch.stack(keys)) @ normalize(torch.stack(queries)).T / 0.07
            contrastive -= (scores.log_softmax(0).diag().mean() + scores.log_softmax(1).diag().mean()) / 2
    (torch.cat(token_losses).mean() + 0.25 * contrastive / len(groups)).backward()
    return {name: (weight - weight.grad).detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (2, 2), (1, 4)])
def test_a_step_equals_the_papers_loss_written_out(tmp_path, model, tokenizer, batch, accumulation):
    expected = naive_step(*make_model(), [CORPUS[first : first + batch] for first in range(0, 4, batch)])
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    make_trainer(tmp_path, model, tokenizer, CORPUS, **ONE_STEP, **settings).train()
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=2e-4, rtol=1e-3)


def test_a_streamed_corpus_takes_the_same_step(tmp_path, model, tokenizer):
    from datasets import Dataset

    stream = Dataset.from_list(CORPUS).to_iterable_dataset()
    make_trainer(tmp_path, model, tokenizer, stream, **ONE_STEP, per_device_train_batch_size=4).train()
    torch.testing.assert_close(
        dict(model.named_parameters()), naive_step(*make_model(), [CORPUS]), atol=2e-4, rtol=1e-3
    )


def test_the_best_checkpoint_does_not_pass_for_the_last(tmp_path, model, tokenizer):
    steps = {"max_steps": 2, "save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    args = CoLMLMTrainingArguments(str(tmp_path / "run"), **{**QUIET, **steps}, load_best_model_at_end=True)
    CoLMLMTrainer(model, args, train_dataset=CORPUS, eval_dataset=CORPUS, processing_class=tokenizer).train()
    assert model.config.key_space != load_model(tmp_path / "run/checkpoint-2")[0].config.key_space


def test_prompt_tuning_is_refused(tmp_path, model, tokenizer):
    from peft import PromptTuningConfig, get_peft_model

    shape = {"token_dim": 32, "num_layers": 2, "num_attention_heads": 4}
    wrapped = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, **shape))
    with pytest.raises(ValueError, match="Prompt-learning"):
        make_trainer(tmp_path, wrapped, tokenizer, CORPUS)


def test_two_ranks_through_accelerate_launch_take_the_same_step(tmp_path, model, tokenizer):
    model.save_pretrained(tmp_path / "start")
    rows = [*CORPUS, *DOCUMENTS[:2]]
    recipe = {**QUIET, **ONE_STEP, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    recipe.update(dataset=str(write_lines(tmp_path / "corpus.jsonl", rows)), model_name_or_path=str(tmp_path / "start"))
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    script = [ROOT / "training/pretrain.py", "--config", tmp_path / "recipe.yaml", "--output_dir", tmp_path / "out"]
    done = subprocess.run([sys.executable, *launch.split(), *script], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    expected = naive_step(model, tokenizer, [[one] for one in rows])
    torch.testing.assert_close(dict(load_model(tmp_path / "out")[0].named_parameters()), expected, atol=2e-4, rtol=1e-3)


def test_a_tiny_model_learns_to_retrieve_and_copy_and_follows_an_edit(tmp_path):
    names = ["Ada", "Bo", "Cyr", "Dee", "Eli", "Fay", "Gus", "Hal"]
    towns = ["Oslo", "Lima", "Rome", "Kiev", "Bern", "Doha", "Suva", "Riga", "Baku", "Male"]
    verbs = {"lives": "live", "works": "work"}

    def person(name, verb, town):
        one = row(f"{name} {verb}", "", f"{name} {verb} in [{town}].")
        one["facts"][0]["question"] = f"Where does {name} {verbs[verb]}?"
        return one

    # The town is drawn anew in every row, so it cannot be memorised and has to be copied from the block.
    rng = random.Random(0)
    subjects = [(name, verb) for name in names for verb in verbs]
    rows = [person(*subject, rng.choice(towns)) for _ in range(250) for subject in subjects]
    tokenizer = make_tokenizer([f"{one['text']} {one['facts'][0]['question']}" for one in rows])
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    model, tokenizer = CoLMLMForCausalLM.from_architecture("tiny", tokenizer, **shape)
    settings = {"per_device_train_batch_size": 16, "num_train_epochs": 1, "learning_rate": 5e-3, "warmup_steps": 10}
    make_trainer(tmp_path / "run", model, tokenizer, rows, train_sampling_strategy="sequential", **settings).train()

    truth = {subject: rng.choice(towns[:-1]) for subject in subjects}
    kb = KnowledgeBase.create(tmp_path / "kb", model, tokenizer)
    kb.add_documents(person(*subject, town) for subject, town in truth.items())

    def generate():
        inputs = tokenizer([f"{name} {verb} in" for name, verb in subjects], return_tensors="pt", padding=True)
        out = model.generate(**inputs, knowledge_base=kb, max_new_tokens=4, return_dict_in_generate=True)
        return tokenizer.batch_decode(out.sequences, skip_special_tokens=True), out.lookups

    texts, lookups = generate()
    assert texts == [f"{name} {verb} in {town}." for (name, verb), town in truth.items()]
    assert [(one.document_id, one.used, one.position) for (one,) in lookups] == [
        (" ".join(s), True, 0) for s in subjects
    ]
    answers = model.ask([f"Where does {name} {verbs[verb]}?" for name, verb in subjects], kb)
    assert [answer["answer"] for answer in answers] == list(truth.values())

    kb.edit(lookups[0][0].fact_id, "Male")
    after, lookups = generate()
    assert after == ["Ada lives in Male.", *texts[1:]]
    assert lookups[0][0].edited


def test_training_renews_the_key_space(tmp_path, model, tokenizer, kb):
    trainer = make_trainer(tmp_path / "run", model, tokenizer, CORPUS, max_steps=1, activation_checkpointing=True)
    trainer.train()
    assert trainer.evaluate(CORPUS)["eval_loss"] > 0
    with pytest.raises(ValueError, match="trained or changed"):
        model.ask("Who?", kb)
    assert model.ask("Who?", KnowledgeBase.from_pretrained(kb.folder, allow_stale_keys=True)).lookups


def test_the_collator_samples_ordinary_tokens_and_keeps_every_fact(tmp_path, model, tokenizer):
    rows = [{**DOCUMENTS[1], "facts": [{**fact, "answer": "zzz"} for fact in DOCUMENTS[1]["facts"]]}]
    args = CoLMLMTrainingArguments(str(tmp_path), token_loss_fraction=0.0, max_question_length=4, **QUIET)
    batch = CoLMLMCollator(tokenizer, model.config, args)(rows)
    assert batch["labels"][batch["labels"] != -100].tolist() == [model.config.fact_token_id] * 2
    assert "<FACT> zzz</FACT> Henrietta" in tokenizer.decode(batch["input_ids"][0])
    assert batch["position_ids"].flatten()[batch["queries"]].tolist() == [3, 3]


def train_adapter(tmp_path, name, *flags, tied=True):
    """Run the starter's recipe on a small backbone."""
    for part in make_plain(tie_word_embeddings=tied):
        part.save_pretrained(tmp_path / "plain")
    rows = [row(f"d{n}", f"Town {n}", f"It opened in [{1900 + n}], with [{n + 2} rooms].") for n in range(12)]
    flags = ["--dataset", write_lines(tmp_path / "corpus.jsonl", rows), "--output_dir", tmp_path / name, *flags]
    flags += ["--model_name_or_path", tmp_path / "plain", "--max_steps", 3, "--calibration_documents", 4]
    pretrain.main(["--config", str(ROOT / "training/recipes/starter.yaml"), *map(str, flags)])
    return tmp_path / name


@pytest.mark.parametrize("tied", [True, False])
def test_a_merged_adapter_equals_the_trained_model(tmp_path, monkeypatch, tied):
    for part in make_plain(tie_word_embeddings=tied):
        part.save_pretrained(tmp_path / "plain")
    monkeypatch.chdir(tmp_path)
    model, tokenizer = load_model("plain", convert=True)
    inputs = tokenizer("It costs<FACT> 3</FACT> 3<FACT-q>", return_tensors="pt")
    before = model(**inputs).logits
    wrapped = adapters.add_lora(model, 4, 8, "all-linear")
    trainer = make_trainer(tmp_path / "run", wrapped, tokenizer, CORPUS, max_steps=3, learning_rate=1e-2)
    trainer.train()
    trainer.save_model()
    monkeypatch.chdir(tmp_path / "run")
    merged = CoLMLMForCausalLM.from_pretrained(".")
    torch.testing.assert_close(merged(**inputs).logits, wrapped(**inputs).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(merged(**inputs).logits, before, atol=1e-2)
    assert not list((tmp_path / "run").glob("*.bin"))

    kb = KnowledgeBase.create(tmp_path / "kb", wrapped, tokenizer)
    kb.add_documents(DOCUMENTS)
    options = {"knowledge_base": kb, "lookup": "force", "retrieval_threshold": -1, "max_new_tokens": 5}
    assert torch.equal(wrapped.generate(**inputs, **options), merged.generate(**inputs, **options))
    assert kb.load_model()[0].config.key_space == merged.config.key_space


def test_a_base_keeps_its_starter_and_a_newer_one_answers_through_it(tmp_path, monkeypatch, warnings_logged):
    from colmlm_hf.indexing import creating
    from colmlm_hf.modeling import loading

    def install(folder):
        for module in (creating, loading):
            monkeypatch.setattr(module, "STARTER", folder)
        return loading.load_starter()

    old, tokenizer = install(train_adapter(tmp_path, "old"))
    calibration = json.loads((tmp_path / "old/calibration_results.json").read_text())
    assert old.config.retrieval_threshold == calibration["threshold"] != 0.7
    kb = KnowledgeBase.create(tmp_path / "kb", old, tokenizer)
    kb.add_documents(DOCUMENTS)
    (tmp_path / "old").rename(tmp_path / "gone")

    new, _ = install(train_adapter(tmp_path, "new", "--seed", 1))
    for answering in (new, kb.load_model()[0]):
        assert rounded(answering.ask(["Who?"], kb.folder)) == rounded(old.ask(["Who?"], kb))
    assert "another version of the starter" in warnings_logged[0]
    with pytest.raises(ValueError, match="another model"):
        load_model(tmp_path / "new")[0].ask(["Who?"], kb)


def test_the_paper_preset_turns_every_addition_off(tmp_path):
    recipe = str(ROOT / "training/recipes/starter.yaml")
    run, args = pretrain.parse(["--config", recipe, "--preset", "paper", "--output_dir", str(tmp_path)])
    assert (run.key_recipe, run.calibration_documents) == ("paper", 0)
    assert (args.contrastive_weight, args.late_key_weight, args.paraphrase_probability) == (0.25, 0, 1)
    assert args.token_loss_fraction == 1


def test_held_out_documents_share_no_subject_with_training():
    documents = [parse_document(row(str(n), f"Title {n % 10}", "[x]"), "row") for n in range(40)]
    training, held = pretrain.hold_out(documents, 3, seed=0)
    assert (len(training), len(held)) == (28, 12)
    assert not {one.title for one in training} & {one.title for one in held}


def test_the_threshold_carries_over_to_a_larger_base():
    scores = np.random.default_rng(0).normal(size=(5000, 1000))
    threshold = threshold_for(scores[:, :100].max(1), facts=100, abstention=0.85, base_size=1000)
    assert (scores.max(1) < threshold).mean() == pytest.approx(0.85, abs=0.04)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"text": "A", "facts": [{"start": 0, "end": 1}]}], [], 'no "question"'),
        ([{"text": "A"}], [], "has no facts"),
        (DOCUMENTS, ["--no_such_key", "1"], "no_such_key"),
        (DOCUMENTS, ["--config", "absent.yaml"], "absent.yaml"),
        (DOCUMENTS, ["--key_recipe", "starter"], "late_key_weight"),
        (DOCUMENTS, ["--lora_r", "4"], "LoRA needs"),
        (DOCUMENTS, ["--output_dir", str(ROOT / "docs")], "is not empty"),
    ],
)
def test_a_bad_run_stops_with_a_message(tmp_path, rows, flags, message):
    corpus = str(write_lines(tmp_path / "corpus.jsonl", rows))
    with pytest.raises(SystemExit, match=message):
        pretrain.main(["--dataset", corpus, "--architecture", "tiny", "--output_dir", str(tmp_path / "out"), *flags])
