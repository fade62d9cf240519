import json
import random

import numpy as np
import pytest
import torch
from helpers import DOCUMENTS, ROOT, about, as_json, make_plain, make_tokenizer, row, write_lines
from training_helpers import CORPUS, QUIET, make_trainer

from colmlm_hf import CoLMLMForCausalLM, CoLMLMTrainer, CoLMLMTrainingArguments, KnowledgeBase
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.modeling import adapters
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.training import pretrain
from colmlm_hf.training.calibration import threshold_for
from colmlm_hf.training.subjects import hold_out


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


def train_adapter(tmp_path, name, *flags, tied=True):
    """Run the starter's recipe on a small backbone."""
    for part in make_plain(tie_word_embeddings=tied):
        part.save_pretrained(tmp_path / "plain")
    rows = [row(f"d{n}", f"Town {n}", f"It opened in [{1900 + n}], with [{n + 2} rooms].") for n in range(40)]
    held_out = [{**one, "metadata": {"unanswerable": [f"Who built {one['title']}?"]}} for one in rows[:4]]
    flags = ["--dataset", write_lines(tmp_path / "corpus.jsonl", rows[4:]), "--output_dir", tmp_path / name, *flags]
    flags += ["--calibration_dataset", write_lines(tmp_path / "held.jsonl", held_out), "--calibration_spans", "rules"]
    flags += ["--model_name_or_path", tmp_path / "plain", "--max_steps", 3, "--max_length", 128]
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
        assert as_json(answering.ask(["Who?"], kb.folder)) == about(old.ask(["Who?"], kb))
    assert "another version of the starter" in warnings_logged[0]
    with pytest.raises(ValueError, match="another model"):
        load_model(tmp_path / "new")[0].ask(["Who?"], kb)


def test_held_out_documents_share_no_subject_with_training():
    documents = [parse_document(row(str(n), f"Title {n % 10}", "[x]"), "row") for n in range(40)]
    training, held = hold_out(documents, 3, seed=0)
    assert (len(training), len(held)) == (28, 12)
    assert not {one.title for one in training} & {one.title for one in held}


def test_the_threshold_carries_over_to_a_larger_base():
    scores = np.random.default_rng(0).normal(size=(5000, 1000))
    threshold = threshold_for(scores[:, :100].max(1), facts=100, abstention=0.85, base_size=1000)
    assert (scores.max(1) < threshold).mean() == pytest.approx(0.85, abs=0.04)
