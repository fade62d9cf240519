"""Asker, Rel-LMLM and cross-attention, each trained until it knows three documents."""

import json
import math
import shutil

import pytest
import torch
from evaluation_helpers import examples_of, marking, write_benchmarks
from helpers import about, as_json, make_model, row, run_python, write_lines
from method_helpers import RIVALS, ROWS, STARTS, naive_fused, naive_written, save_text_encoder
from peft import LoraConfig, get_peft_model
from scripted_server import ScriptedServer
from training_helpers import make_trainer, run, weights

from colmlm_hf import CoLMLMCollator, KnowledgeBase, QuestionGenerator
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.perplexity import document_losses
from colmlm_hf.evaluation.system import System
from colmlm_hf.generation.rows import Row
from colmlm_hf.indexing.spanning import record
from colmlm_hf.knowledge.records import Record
from colmlm_hf.modeling.attention import grouped_attention
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.modeling.lookups import method_of
from colmlm_hf.training import pretrain
from colmlm_hf.training.objective import forward
from colmlm_hf.training.settings import parse

WRITING = RIVALS[:2]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    encoder = save_text_encoder(folder / "encoder")
    write_lines(folder / "corpus.jsonl", ROWS)
    for method in RIVALS:
        model, tokenizer = make_model(initializer_range=0.05)
        settings = {"max_steps": 120, "learning_rate": 1e-2, "paraphrase_probability": 0, "max_question_length": 24}
        trainer = make_trainer(folder / method, model, tokenizer, ROWS, method=method, text_encoder=encoder, **settings)
        trainer.train()
        trainer.save_model()
        KnowledgeBase.create(folder / f"{method}-kb", model, tokenizer).add_documents(ROWS, spans="rules")
    return folder


@pytest.fixture
def system(work, tmp_path, method):
    model, tokenizer = load_model(work / method)
    return model, tokenizer, KnowledgeBase.from_pretrained(shutil.copytree(work / f"{method}-kb", tmp_path / "own"))


def generated(model, tokenizer, kb, prompts, **options):
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    out = model.generate(**inputs, knowledge_base=kb, max_new_tokens=12, return_dict_in_generate=True, **options)
    padding = model.config.question_token_id
    return [[token for token in row if token != padding] for row in out.sequences_with_facts.tolist()], out.lookups


@pytest.mark.parametrize("threshold", [0.7, 2])
@pytest.mark.parametrize("method", RIVALS)
def test_a_batch_equals_its_rows_and_cached_equals_recomputed(system, method, threshold):
    streams, lookups = generated(*system, STARTS, retrieval_threshold=threshold)
    assert any(lookup.used for own in lookups for lookup in own) == (threshold < 1)
    naive = naive_written if method in WRITING else naive_fused
    assert streams == [naive(*system, prompt, 12, threshold) for prompt in STARTS]
    alone = [generated(*system, [prompt], retrieval_threshold=threshold) for prompt in STARTS]
    uncached = generated(*system, STARTS, retrieval_threshold=threshold, use_cache=False)
    for others, theirs in (uncached, ([one[0][0] for one in alone], [one[1][0] for one in alone])):
        assert others == streams
        assert as_json(theirs) == about(lookups)


STRANGER = """
import json, sys
sys.modules["colmlm_hf"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer

for folder in sys.argv[2:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    inputs = AutoTokenizer.from_pretrained(folder)(sys.argv[1], return_tensors="pt")
    out = model.generate(**inputs, knowledge_base=f"{folder}-kb", max_new_tokens=12, return_dict_in_generate=True)
    print(json.dumps([out.sequences_with_facts.tolist(), out.lookups]))
"""


def test_saved_models_generate_the_same_without_the_package(work, tmp_path):
    printed = run_python(STRANGER, STARTS[0], *(work / method for method in RIVALS), HF_MODULES_CACHE=tmp_path)
    for method, line in zip(RIVALS, printed.splitlines(), strict=True):
        ours = generated(*load_model(work / method), work / f"{method}-kb", STARTS[:1])
        assert ours[1][0][0].value == "Marrowgate"
        assert as_json(json.loads(line)) == about(ours)


@pytest.mark.parametrize("method", RIVALS)
def test_lookups_follow_an_edit_and_a_deletion(system, method):
    model, tokenizer, kb = system
    (first, *_), *_ = generated(*system, STARTS[:1])[1]
    assert first.used
    assert first.get("query") == {"asker": "Where was she born?", "relational": "orlan town"}.get(method)
    assert ("attention" in first) == (method == "cross-attention")
    kb.edit(first.fact_id, "Henrietta Voss")
    question = "orlan town" if method == "relational" else "Where was she born?"
    answer = model.ask(question, kb)
    assert (answer.answer, answer.lookups[0].edited) == ("Henrietta Voss", True)
    assert generated(*system, STARTS[:1])[1][0][0].value == "Henrietta Voss"
    kb.delete(first.fact_id)
    assert first.fact_id not in [lookup.fact_id for lookup in generated(*system, STARTS[:1])[1][0]]
    assert kb.rekey(model, tokenizer).verify().ok


@pytest.mark.parametrize("method", ["asker"])
def test_stored_questions_lose_what_is_erased_and_follow_their_source(system, method):
    model, _, kb = system
    facts = [{"start": 10, "end": 19, "question": "Who rang?"}, {"start": 23, "end": 27}]
    row = {"id": "bell", "text": "They said Ida Quill in 1907.", "facts": facts}
    for question in ("When?", "When did Quill ring?"):
        facts[1]["question"] = question
        assert kb.add_documents([row], spans="rules").added_documents == 1
        assert model.ask(question, kb, 0.999).answer == "1907"
    kb.delete(kb.list_facts("bell")[0].fact_id)
    assert kb.audit("Quill") == kb.audit("did Quill ring") == []
    assert model.ask("When did […] ring?", kb, 0.999).answer == "1907"


@pytest.mark.parametrize("method", ["asker"])
def test_a_correction_keeps_its_question_and_others_keep_what_the_text_still_says(system, method):
    model, _, kb = system
    marked = row("ida", "", "[Ida Quill] went to [the University of Oslo]. Ida Quill left in [1907].")
    questions = "Who went?", "Which university was it?", "When did Ida Quill leave?"
    facts = [{**fact, "question": one} for fact, one in zip(marked["facts"], questions, strict=True)]
    kb.add_documents([{**marked, "facts": facts}], spans="rules")
    name, university, _ = kb.list_facts("ida")
    kb.edit(university.fact_id, "Yale")
    kb.delete(name.fact_id)
    assert [one.answer for one in model.ask(questions[1:], kb, 0.999)] == ["Yale", "1907"]


@pytest.mark.parametrize("method", ["asker"])
def test_rekeying_drops_another_methods_queries_and_writes_askers(system, method, work, asker, monkeypatch, caplog):
    model, tokenizer, kb = system
    relational = load_model(work / "relational")
    kb.rekey(*relational)
    assert "no question or triple" in caplog.text and not kb.audit("Who designed it?")
    monkeypatch.setattr("colmlm_hf.indexing.spanning.QuestionGenerator", lambda **_: QuestionGenerator(asker))
    record(kb._store, "starter")
    assert model.ask("Who designed it?", kb.rekey(model, tokenizer), 0.999).answer == "Henrietta Voss"


@pytest.mark.parametrize("method", ["relational"])
def test_a_fact_with_no_query_is_found_by_its_sentence(system, method, caplog):
    model, _, kb = system
    kb.add_documents([{"id": "bell", "text": "The bell rang in 1907."}], spans="rules")
    assert "have no question or triple" in caplog.text
    assert model.ask("The bell rang in .", kb).answer == "1907"


@pytest.mark.parametrize("method", RIVALS)
def test_a_base_of_another_method_is_refused_by_name(system, method, work, model):
    with pytest.raises(CoLMLMError, match=f"for the method {method}, and this model's is colmlm"):
        model.ask("Who?", system[2])
    other = RIVALS[RIVALS.index(method) - 1]
    with pytest.raises(CoLMLMError, match=f"for the method {other}, and this model's is {method}"):
        generated(*system[:2], work / f"{other}-kb", STARTS)


@pytest.mark.parametrize("method", ["asker"])
def test_written_keys_outlast_training_but_not_another_encoder(system, method, tmp_path):
    model, tokenizer, kb = system
    make_trainer(tmp_path, model, tokenizer, ROWS, method=method, max_steps=1).train()
    assert model.ask("Who designed it?", kb).answer == "Henrietta Voss"
    other = save_text_encoder(tmp_path / "other", seed=1)
    make_trainer(tmp_path, model, tokenizer, ROWS, method=method, max_steps=1, text_encoder=other).train()
    with pytest.raises(CoLMLMError, match="another text encoder"):
        model.ask("Who?", kb)


@pytest.mark.parametrize("method", ["cross-attention"])
def test_further_training_does_not_lose_the_methods_layers(system, method, tmp_path):
    model, tokenizer, _ = system
    with pytest.raises(CoLMLMError, match="method is cross-attention"):
        make_trainer(tmp_path, model, tokenizer, ROWS)
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    make_trainer(tmp_path / "own-lora", adapted, tokenizer, ROWS, method=method).save_model()
    torch.testing.assert_close(load_model(tmp_path / "own-lora")[0].fusion.state_dict(), model.fusion.state_dict())


@pytest.mark.parametrize("method", ["cross-attention"])
def test_a_fact_that_is_attended_to_again_later_is_cited_again(system, method):
    model, _, kb = system
    row, (fact,) = Row([5], model.config.control_ids, 99), kb.search("Who?", 1)
    for attended in (True, True, False, True):
        if attended:
            row.record(Record(fact, hit=True), [])
        row.append(5, [], False)
    assert len(method_of(model, kb, 0.7).citations(row)) == 2


@pytest.mark.parametrize("fault", ["unclosed", "stray token", "empty"])
@pytest.mark.parametrize("method", WRITING)
def test_a_bad_query_is_a_miss_and_decoding_goes_on(system, method, fault):
    model, tokenizer, _ = system
    closing = model.config.query_token_ids[-1]
    token = {"unclosed": tokenizer("a").input_ids[0], "stray token": model.config.fact_end_token_id, "empty": closing}
    if fault == "unclosed":
        model.config.query_length = 1
    else:
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(token[fault]), 99))
    streams, lookups = generated(*system, STARTS, lookup="force")
    assert {(lookup.hit, lookup.query) for own in lookups for lookup in own} == {(False, None)}
    assert streams == generated(*system, STARTS, lookup="off")[0]


@pytest.mark.parametrize(
    ("method", "taught"),
    [
        ("asker", "<QUESTION>What is the cost?</QUESTION> $64, and"),
        ("relational", "<SUBJECT>kettle<RELATION>costs<OBJECT> $64, and"),
    ],
)
def test_the_query_is_taught_and_the_value_is_not(system, method, taught, tmp_path):
    model, tokenizer, _ = system
    batch = make_trainer(tmp_path, model, tokenizer, ROWS, method=method).data_collator(ROWS[2:])
    assert taught.replace(" $64", " $64</FACT> $64") in tokenizer.decode(batch["input_ids"][0])
    assert taught in tokenizer.decode(batch["labels"][batch["labels"] >= 0])


@pytest.mark.parametrize("method", ["cross-attention"])
def test_no_logits_depend_on_later_tokens_in_training(system, method, tmp_path):
    model, tokenizer, _ = system
    args = make_trainer(tmp_path, model, tokenizer, ROWS, method=method).args
    batch = CoLMLMCollator(tokenizer, model.config, args)(ROWS)
    documents = int(batch["labels"][0].ge(0).nonzero().max()) + 1

    def logits(ids, **changes):
        with grouped_attention(model.config), torch.no_grad():
            changed = {**batch, "input_ids": ids, **changes}
            return forward(model, model.config, changed, lambda head, states, targets: head(states), ids)[0][0]

    ids = batch["input_ids"]
    whole = logits(ids)
    assert not torch.allclose(whole, logits(ids, texts=batch["texts"][::-1]), atol=0.1)
    for first in range(1, documents, 3):
        later = ids.clone()
        later[0, first:documents] = (ids[0, first:documents] + 1) % 200
        changed = logits(later)
        torch.testing.assert_close(changed[:first], whole[:first])
        assert not torch.allclose(changed[first], whole[first])


@pytest.mark.parametrize("method", ["cross-attention"])
def test_a_batch_with_no_fact_still_reaches_every_weight(system, method, tmp_path):
    """Or its rank would wait for ever for the others."""
    model, tokenizer, _ = system
    trainer = make_trainer(tmp_path, model, tokenizer, ROWS, method=method)
    trainer.compute_loss(model, trainer.data_collator([{"text": "So.", "facts": []}])).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("method", RIVALS)
def test_perplexity_with_lookups_is_that_of_decoding(system, method):
    model, tokenizer, kb = system
    reader = System(model, tokenizer).with_base(kb)
    documents = [parse_document(row, "row") for row in ROWS]
    together = document_losses(reader, documents)
    assert as_json(together) == about([document_losses(reader, [one])[0] for one in documents])
    losses, text = together[0]["losses"], f"Tessa Orlan\n\n{ROWS[0]['text']}"
    ids, opening = [*tokenizer(text).input_ids, tokenizer.eos_token_id], model.config.control_ids.fact
    options = {"max_new_tokens": 60, "return_dict_in_generate": True, "output_logits": True}
    if method not in WRITING:  # at this size it misspells long values
        options["prefix_allowed_tokens_fn"] = lambda _, before: [ids[len(before)], opening]
    out = model.generate(torch.tensor([ids[:1]]), knowledge_base=kb, **options)
    assert out.sequences.tolist() == [ids]
    decoded = torch.nn.functional.cross_entropy(torch.cat(out.logits), out.sequences[0, 1:], reduction="sum")
    assert losses["dynamic_thresholded"] == pytest.approx(float(decoded), abs=1e-3)
    assert ("static" in losses) == (losses["dynamic_normalised"] > losses["dynamic"]) == (method in WRITING)


@pytest.mark.parametrize("method", RIVALS)
def test_the_commands_take_each_method(work, method, colmlm, hub, tmp_path):
    model, corpus = work / method, work / "corpus.jsonl"
    assert colmlm("index", corpus, "--kb", "kb", "--model", model, "--spans", "rules", "--json").rows[0]["facts"] == 8
    assert "[1]" in colmlm("generate", STARTS[0], "--kb", "kb").out
    paper = colmlm("ask", "Who?", "--kb", "kb", "--preset", "paper")
    assert paper.status == 0 if method in WRITING else "leave --preset out" in paper.err
    for task, figure in (("perplexity", "dynamic"), ("query-time", "query_ms")):
        place = ("--kb", "kb") if task == "perplexity" else ("--model", model)
        (result,) = colmlm("eval", task, *place, "--data", corpus, "--json").rows
        assert 0 < result["metrics"][figure] < math.inf
    assert "others cannot download" in colmlm("push", model, "org/model").err
    hub.add("org/encoder", work / "encoder")
    config = shutil.copytree(model, tmp_path / "public") / "config.json"
    config.write_text(config.read_text().replace(str(work / "encoder"), "org/encoder"))
    assert (
        colmlm("push", "public", "org/model").status
        == colmlm("push", "kb", "org/kb", "--model", "org/model").status
        == 0
    )
    assert "[1]" in colmlm("generate", STARTS[0], "--kb", "org/kb").out


@pytest.mark.parametrize("method", RIVALS)
def test_every_task_evaluates_each_method(system, method, work, colmlm, asker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_benchmarks(tmp_path / "data")
    common = "--kb", "own", "--model", work / method, "--data", data, "--max-new-tokens", 12, "--json"
    tasks = "triviaqa", "trex", "simpleqa", "factscore", "nlu", "deletion"
    with ScriptedServer(marking) as server:
        judge = "--judge", "scripted", "--judge-url", server.url, "--evidence", work / "corpus.jsonl"
        results = colmlm("eval", *tasks, *common, *judge, "--lookup", "force", "--retrieval-threshold", -1).rows
    assert [one["task"] for one in results] == list(tasks) and all(one["n"] for one in results)
    assert all(one["lookups"] for one in examples_of(results[0]))
    tofu = colmlm("eval", "tofu", *common, "--questions", asker, "--epochs", 1, "--points", 1)
    if method == "relational":
        assert "not triples" in tofu.err
    else:
        assert [point["step"] for point in tofu.rows[0]["details"]["curve"]] == [0, 6]
    assert colmlm("report", "runs").status == 0


@pytest.mark.parametrize("method", RIVALS)
def test_a_fact_is_forgotten_under_each_method(system, method):
    model, _, kb = system
    assert kb.forget("Where was Tessa Orlan born?", values=["Marrowgate"]).deleted
    assert not kb.audit("Marrowgate") and model.ask("Where was she born?", kb, -1).answer != "Marrowgate"
    if method in WRITING:
        kb._model, model.config.retrieval_threshold = model, -1
        assert not kb.forget("Where was Tessa Orlan born?").deleted


@pytest.mark.parametrize("method", ["relational", "cross-attention"])
def test_an_adapter_keeps_the_methods_tokens_and_layers(work, method, tmp_path, model):
    model.save_pretrained(tmp_path / "start")
    settings = {"dataset": work / "corpus.jsonl", "method": method, "lora_r": 2, "use_cpu": True, "learning_rate": 0.01}
    settings |= {
        "model_name_or_path": tmp_path / "start",
        "text_encoder": work / "encoder",
        "text_encoder_dimension": 8,
    }
    run(**settings, output_dir=tmp_path / "whole", max_steps=2, save_steps=1, held_out_documents=0)
    resumed = {"resume_from_checkpoint": tmp_path / "whole/checkpoint-1", "max_steps": 2}
    run(**settings, **resumed, output_dir=tmp_path / "resumed")
    trained, _ = load_model(tmp_path / "whole")
    assert (trained.config.method, trained.config.frozen_encoder["dimension"]) == (method, 8)
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(trained), atol=2e-3, rtol=0)
    first = weights(tmp_path / "whole/checkpoint-1")
    new = "fusion.out.weight" if method == "cross-attention" else "lm_head.weight"
    assert not torch.allclose(first[new][-1], weights(trained)[new][-1], atol=1e-3)
    with pytest.raises(SystemExit, match="An adapter cannot take on another method"):
        run(**{**settings, "method": "asker", "model_name_or_path": tmp_path / "whole"}, output_dir=tmp_path / "other")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method asker --contrastive_weight 1", "no effect with --method asker"),
        ("--text_encoder org/encoder", "no effect with --method colmlm"),
        ("--method relational --attended_facts 2", "no effect with --method relational"),
        ("--method asker --text_encoder ./absent", "There is no text encoder at"),
        ("--method asker --text_encoder encoder --text_encoder_dimension 49", "over the 48"),
        ("--method relational --text_encoder encoder --dataset questions.jsonl", 'no "subject".*--triples'),
        ("--key_dimension 9999", "over the model's hidden size"),
    ],
)
def test_bad_settings_are_refused(work, flags, message, monkeypatch, tmp_path):
    monkeypatch.chdir(work)
    write_lines(
        work / "questions.jsonl", [{"text": "In 1907.", "facts": [{"start": 3, "end": 7, "question": "When?"}]}]
    )
    with pytest.raises(SystemExit, match=message):
        pretrain.main(["tiny", "--output_dir", str(tmp_path), *flags.split()])


def test_another_encoder_does_not_inherit_the_recipes_settings(tmp_path):
    _, args = parse(["paper-135m-wikipedia", "--method=asker", "--text_encoder=org/own", f"--output_dir={tmp_path}"])
    assert (args.text_encoder, args.text_encoder_dimension, args.text_encoder_task) == ("org/own", None, None)


@pytest.mark.parametrize("method", ["asker"])
def test_an_encoder_runs_its_own_code_only_if_the_user_names_it(system, method, work, tmp_path):
    model, _, kb = system
    folder = shutil.copytree(work / "encoder", tmp_path / "custom")
    (folder / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Module"}]))
    (folder / "own.py").write_text("raise SystemExit")
    model.config.frozen_encoder["name"] = str(folder)
    with pytest.raises(CoLMLMError, match=r"runs code of its own.*COLMLM_TRUSTED_ENCODER"):
        model.ask("Who?", kb)
