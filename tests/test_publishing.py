"""Pushing each kind with the real client, to a loopback Hub, and using what was pushed."""

import json
import os

import pytest
import torch
from helpers import DOCUMENTS, ROOT, contents_of, make_model, row, run_python, snippet, write_lines
from huggingface_hub import ModelCard, RepoCard
from tiny_annotators import CORPUS, PLAIN
from training_helpers import make_trainer, run, towns, weights

from colmlm_hf import KnowledgeBase, family
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.cards import render
from colmlm_hf.hub.upload import PushOptions, Repo
from colmlm_hf.knowledge import compaction
from colmlm_hf.modeling.loading import load_model

WITHOUT_US = 'import sys; sys.modules["colmlm_hf"] = None\n'


@pytest.fixture
def pushed(hub, model, kb):
    model.config.retrieval_threshold = -1.0
    model.push_to_hub("org/model", index="org/index", question="Who?")
    return lambda **options: kb.push_to_hub("org/index", model="org/model", **options)


def card_of(repository):
    return RepoCard(repository.files()["README.md"].decode())


def test_the_cards_snippets_answer_without_the_package_and_again_offline(hub, model, kb, pushed):
    pushed(question="Who?")
    (lookup,) = model.ask("Who?", kb).lookups
    both, expected = WITHOUT_US + snippet(hub["org/model"]) + snippet(hub["org/index"]), [lookup.value, lookup.sentence]
    assert run_python(both).splitlines() == expected * 2
    hub.requests.clear()
    assert run_python(both, HF_HUB_OFFLINE=1).splitlines() == expected * 2 and not hub.requests


def test_a_base_names_the_exact_commit_of_its_model_and_no_local_path(tmp_path, hub, model, tokenizer):
    model.save_pretrained(tmp_path / "local")
    kb = KnowledgeBase.create("mine", model, tokenizer)
    kb.add_documents(write_lines(tmp_path / "rows.jsonl", DOCUMENTS).name)
    kb.delete(document_id="kettle")
    (kb.folder / "notes.txt").write_text("Not for others.")
    with pytest.raises(CoLMLMError, match="Push the model first"):
        kb.push_to_hub("org/index")
    commit = model.push_to_hub("org/model").commit
    kb.push_to_hub("org/index", model="org/model")
    make_model(seed=1)[0].push_to_hub("org/model")
    with pytest.raises(CoLMLMError, match="not the model that made this base"):
        kb.push_to_hub("org/index", model="org/model")

    files = hub["org/index"].files()
    assert (kb.folder / "private.json").exists() and not {"private.json", "notes.txt"} & files.keys()
    assert not any(str(tmp_path).encode() in data for repo in hub.repos.values() for data in repo.files().values())
    assert f"/org/model/tree/{commit}" in card_of(hub["org/index"]).text
    assert card_of(hub["org/index"]).data.base_model == "org/model"
    torch.testing.assert_close(weights(KnowledgeBase.from_pretrained("org/index").load_model()[0]), weights(model))


def test_only_changed_segments_go_again_and_a_revision_is_whole(hub, kb, pushed, monkeypatch):
    monkeypatch.setattr(compaction, "TAIL_KEYS", 2)
    kb.add_documents(towns(40))
    first = pushed()
    kb.add_documents(towns(2, first=40))
    hub.received.clear()
    second = pushed()
    old, new = ([name for name in names if name.startswith("segments/")] for names in (first.uploaded, hub.received))
    assert len(old) == len(new) == 1 and old != new and old[0] in second.unchanged
    assert sorted(hub.received) == second.uploaded and not pushed().uploaded
    kb.compact()
    assert sorted(pushed().deleted) == sorted(old + new)
    for commit in hub["org/index"].branches["main"][1:]:
        assert KnowledgeBase.from_pretrained("org/index", revision=commit).verify().ok


@pytest.mark.parametrize("failing", ["preupload", "batch", "/large", "commit"])
def test_a_failed_upload_leaves_the_earlier_revision(hub, kb, pushed, failing):
    commit, count = pushed().commit, len(kb)
    kb.add_documents(towns(2))
    hub.fault = lambda method, path: 500 * (failing in path)
    with pytest.raises(CoLMLMError, match=r"HTTP 500.*No part of this push"):
        pushed()
    assert hub["org/index"].sha() == commit and len(KnowledgeBase.from_pretrained("org/index")) == count


def test_a_push_that_another_has_overtaken_fails(hub, pushed):
    late = Repo("model", "org/model", PushOptions())
    make_model(seed=1)[0].push_to_hub("org/model")
    with pytest.raises(CoLMLMError, match="someone else has pushed"):
        late.commit({"errors.py": b"new"})


def test_erased_text_is_warned_of_until_the_history_is_squashed(hub, kb, pushed, caplog):
    def anywhere(text):
        return any(text in data for files in hub["org/index"].commits.values() for data in files.values())

    pushed()
    assert "holds the whole text of its documents, here 3" in caplog.text
    kb.add_documents(towns(2))
    kb.compact()
    assert not pushed(squash=lambda: pytest.fail("nothing was erased")).history_holds_removed_text
    kb.delete(document_id="viaduct")
    assert pushed().history_holds_removed_text and "Older revisions" in caplog.text and "--squash" in caplog.text
    published = KnowledgeBase.from_pretrained("org/index")
    assert not published.audit("Henrietta Voss") and published.info().segments == [f"SQfp16 of {len(kb)} keys"]

    hub.fault = lambda method, path: 403 * ("squash" in path)
    with pytest.raises(CoLMLMError, match="older revisions are still there"):
        pushed(squash=True)
    hub.fault = lambda method, path: None
    assert pushed(squash=lambda: False).history_holds_removed_text and anywhere(b"Henrietta Voss")
    assert not pushed(squash=lambda: True).history_holds_removed_text and not anywhere(b"Henrietta Voss")
    assert not pushed().history_holds_removed_text


def test_editing_a_downloaded_base_leaves_the_cache_as_it_was_and_can_be_pushed(tmp_path, hub, model, pushed):
    pushed()
    theirs = KnowledgeBase.from_pretrained("org/index", model=model)
    cached = contents_of(tmp_path / "home/hub")
    theirs.edit(1, "Port Ellery")
    theirs.delete(document_id="viaduct")
    theirs.add_documents(towns(2))
    theirs.compact()
    theirs.push_to_hub("org/mine")
    assert theirs.verify().ok and contents_of(tmp_path / "home/hub") == cached
    mine = KnowledgeBase.from_pretrained("org/mine")
    assert mine.list_facts() == theirs.list_facts() and not mine.audit("Henrietta Voss")


def test_a_layer_over_an_older_commit_cannot_undo_an_erasure(tmp_path, hub, model, kb, pushed):
    pushed()
    theirs = KnowledgeBase.from_pretrained("org/index", model=model)
    theirs.edit(1, "Port Ellery")
    kb.delete(document_id="viaduct")
    pushed(squash=True)
    with pytest.raises(CoLMLMError, match="has changed since"):
        theirs.push_to_hub("org/index")
    with pytest.raises(CoLMLMError, match="squashed, move the layer"):
        KnowledgeBase.from_pretrained("org/index", cache_dir=tmp_path / "empty")


def test_a_local_span_annotator_is_not_named_to_others(hub, kb, pushed, tagger):
    kb.add_documents([{"text": "It was designed by Henrietta Voss."}], spans=str(tagger))
    pushed()
    assert str(tagger).encode() not in hub["org/index"].files()["facts.sqlite"]
    assert KnowledgeBase.from_pretrained("org/index").add_documents([{"text": "It opened in 1907."}]).added_facts
    hub.add("org/plain", kb.folder)
    with pytest.raises(CoLMLMError, match="names a path"):
        KnowledgeBase.from_pretrained("org/plain")


def test_a_bases_token_and_cache_serve_for_its_model(tmp_path, hub, model, kb, monkeypatch):
    model.push_to_hub("org/model", private=True)
    kb.push_to_hub("org/index", model="org/model", private=True)
    where = {"token": os.environ["HF_TOKEN"], "cache_dir": tmp_path / "elsewhere"}
    monkeypatch.delenv("HF_TOKEN")
    found = KnowledgeBase.from_pretrained("org/index", **where).search("Who?")
    hub.requests.clear()
    assert KnowledgeBase.from_pretrained("org/index", **where, local_files_only=True).search("Who?") == found
    assert not hub.requests and not list(tmp_path.glob("home/hub/*"))


def test_a_corpus_with_bare_rows_or_local_paths_is_pushed_with_a_warning(tmp_path, hub, colmlm, caplog):
    rows = [*towns(2), {"id": str(tmp_path / "a.txt"), "text": "Not annotated."}]
    assert colmlm("push", write_lines(tmp_path / "corpus.jsonl", rows), "org/corpus").status == 0
    assert "1 rows have not been annotated" in caplog.text and "1 rows have a path" in caplog.text


def test_a_private_branch_needs_its_token_and_name(tmp_path, hub, model, kb, pushed, monkeypatch):
    pushed(private=True, revision="v2")
    assert "manifest.json" not in hub["org/index"].files()
    token = os.environ["HF_TOKEN"]
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(CoLMLMError, match=r"or it is private.*hf auth login"):
        KnowledgeBase.from_pretrained("org/index", revision="v2")
    with pytest.raises(CoLMLMError, match="no such revision"):
        KnowledgeBase.from_pretrained("org/index", revision="v3", token=token)
    where = {"revision": "v2", "cache_dir": tmp_path / "elsewhere"}
    with pytest.raises(CoLMLMError, match="not in the cache"):
        KnowledgeBase.from_pretrained("org/index", **where, local_files_only=True)
    assert KnowledgeBase.from_pretrained("org/index", **where, token=token).folder.is_relative_to(where["cache_dir"])
    hub.requests.clear()
    assert len(KnowledgeBase.from_pretrained("org/index", **where, local_files_only=True)) == len(kb)
    assert not hub.requests
    monkeypatch.setenv("HF_TOKEN", token)
    exec(snippet(hub["org/index"], "v2"), {})
    with pytest.raises(CoLMLMError, match="public already"):
        model.push_to_hub("org/model", private=True)


def test_generate_opens_a_hub_base_once(hub, model, tokenizer, pushed):
    pushed()
    options = {**tokenizer("It costs", return_tensors="pt"), "lookup": "force", "max_new_tokens": 3}
    first = model.generate(**options, knowledge_base="org/index")
    hub.requests.clear()
    assert torch.equal(model.generate(**options, knowledge_base="org/index"), first) and not hub.requests


def test_the_command_tells_each_kind(tmp_path, hub, colmlm, model, kb, tagger, asker):
    model.save_pretrained("model")
    write_lines(tmp_path / "corpus.jsonl", CORPUS)
    paths = {"model": ["model"], "knowledge base": [kb.folder, "--model", "org/0"], "corpus": ["corpus.jsonl"]}
    paths |= {"span annotator": [tagger], "question generator": [asker]}
    for number, (kind, (path, *more)) in enumerate(paths.items()):
        known = set(hub.repos)
        assert f"Would push the {kind}" in colmlm("push", path, f"org/{number}", *more, "--dry-run").out
        assert set(hub.repos) == known
        (result,) = colmlm("push", path, number, *more, "--license", "mit", "--json").rows
        assert (result["kind"], result["repo_id"], result["commit"]) == (
            kind,
            f"org/{number}",
            hub[f"org/{number}"].sha(),
        )
        assert card_of(hub[f"org/{number}"]).data.license == "mit"
        assert not [name for name in hub[f"org/{number}"].files() if name.endswith((".bin", ".pt", ".pth", ".pkl"))]
        assert not colmlm("push", path, number, *more, "--json").rows[0]["uploaded"]
    for number in (0, 3, 4):
        exec(snippet(hub[f"org/{number}"]), {})

    write_lines(tmp_path / "raw.jsonl", PLAIN)
    for out, annotators in {"hub.jsonl": ("org/3", "org/4"), "local.jsonl": (tagger, asker)}.items():
        assert (
            colmlm("annotate", "raw.jsonl", "--out", out, "--spans", annotators[0], "--questions", annotators[1]).status
            == 0
        )
    assert (tmp_path / "hub.jsonl").read_text() == (tmp_path / "local.jsonl").read_text()
    assert "Who designed it?" in (tmp_path / "hub.jsonl").read_text()

    for arguments, message in [
        (["push", "absent", "org/x"], "no file or folder"),
        (["push", "raw.jsonl", "org/x"], "colmlm annotate"),
        (["push", "model", "org/x", "--squash"], "--squash does not apply to a model"),
        (["push", "model", "not a name"], "like org/name"),
        (["push", "model", "org/1"], "holds another kind (knowledge base)"),
        (["push", tagger, "org/4"], "holds another kind of annotator"),
        (["kb", "info", "--kb", "org/0"], "org/0 is not a knowledge base"),
        (["kb", "info", "--kb", "org/2"], "no such repository"),
        (["ask", "Who?", "--kb", "org/1", "--model", "org/1"], "org/1 is not a model"),
    ]:
        result = colmlm(*arguments)
        assert result.status == 1 and message in result.err


TRAIN_BY_NAME = """
from datasets import load_dataset
from colmlm_hf.training.pretrain import main

assert load_dataset("org/corpus", split="train").to_list() == list(load_dataset("org/corpus", streaming=True)["train"])
main("tiny --dataset org/corpus --max_steps 2 --push_to_hub --hub_model_id org/trained --hub_strategy end".split())
"""


def test_a_pushed_corpus_loads_plainly_and_trains_by_its_name(tmp_path, hub, colmlm, monkeypatch):
    monkeypatch.setattr("colmlm_hf.pipeline.publishing._SHARD_CHARACTERS", 1000)
    rows = [*towns(30), {**row("odd", "", "No facts."), "metadata": {"kept": [1]}}]
    assert colmlm("push", write_lines(tmp_path / "corpus.jsonl", rows), "org/corpus").status == 0
    assert sum(name.endswith(".parquet") for name in hub["org/corpus"].files()) > 1
    assert run_python(snippet(hub["org/corpus"]) + TRAIN_BY_NAME).startswith("What is Town0 1? 1900\n")
    card = ModelCard(hub["org/trained"].files()["README.md"].decode()).data
    measured = json.loads((tmp_path / "runs/tiny/eval_results.json").read_text())["eval_static_perplexity"]
    assert (card.library_name, card.datasets) == ("transformers", ["org/corpus"])
    assert {one.metric_name: one.metric_value for one in card.eval_results}["static perplexity"] == round(measured, 4)


def test_the_trainer_pushes_an_adapter_merged_and_at_each_save(tmp_path, hub, model, tokenizer):
    model.push_to_hub("org/base")
    settings = {"dataset": write_lines(tmp_path / "corpus.jsonl", towns(9)), "max_steps": 2, "save_steps": 1}
    run(**settings, model_name_or_path="org/base", lora_r=2, output_dir="tuned", learning_rate=0.01, push_to_hub=True)
    assert len(hub["org/tuned"].branches["main"]) == 3 and card_of(hub["org/tuned"]).data.base_model == "org/base"
    torch.testing.assert_close(weights("org/tuned"), weights("tuned"), atol=1e-3, rtol=0)
    assert not [name for name in hub["org/tuned"].files() if "adapter" in name or "optimizer" in name]

    trainer = make_trainer(tmp_path / "plain", model, tokenizer, towns(4), max_steps=1, method="standard")
    trainer.train()
    assert load_model(trainer.push_to_hub(private=True).repo_id)[0].config.key_space == model.config.key_space
    exec(snippet(hub["org/plain"]), {})
    with pytest.raises(SystemExit, match="pickles"):
        run(**settings, architecture="tiny", output_dir="other", hub_strategy="checkpoint")


def test_a_card_that_someone_wrote_is_kept(hub, model, caplog):
    model.push_to_hub("org/model")
    hub["org/model"].commit({**hub["org/model"].files(), "README.md": b"# Mine\n", "demo.py": b""})
    make_model(seed=1)[0].push_to_hub("org/model")
    assert hub["org/model"].files()["README.md"] == b"# Mine\n" and "demo.py" in hub["org/model"].files()
    assert "keeps its own README.md" in caplog.text


def test_text_in_a_card_stays_text(hub, model, kb, pushed, capsys):
    question = 'Who said "```\n<b>hi</b> {{ 1 }}"?'
    pushed(question=question)
    assert f"model.ask({json.dumps(question)}".replace("`", r"\x60") in snippet(hub["org/index"])
    assert (
        render("parts/limits.md", limits=["<b>a</b> | [b](c)"]) == "- &#60;b&#62;a&#60;/b&#62; &#124; &#91;b&#93;(c)\n"
    )


def test_the_spaces_card_names_its_program(hub, monkeypatch):
    family._push_space(Repo("Space", "org/app", PushOptions()), "org/model", "org/index", "https://host/a.whl")
    launched, space = [], hub["org/app"]
    monkeypatch.setattr("colmlm_hf.app.launch", lambda *named, **options: launched.append((*named, options)))
    exec(space.files()[card_of(space).data.app_file], {})
    exec(snippet(space), {})
    assert [(base, options["separate_visitors"]) for base, options in launched] == [("org/index", True)] * 2
    assert (
        card_of(space).data.sdk == "gradio"
        and b"colmlm-hf[app] @ https://host/a.whl" in space.files()["requirements.txt"]
    )


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (429, "HTTP 429.*Wait"),
        (401, "hf auth login"),
        (403, "no right"),
        (503, "HTTP 503"),
        ("down", "cannot be reached|with a connection"),
    ],
)
def test_trouble_with_the_hub_is_a_short_message(hub, model, pushed, monkeypatch, trouble, message):
    pushed()
    hub.fault = lambda method, path: trouble
    if trouble == "down":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for attempt in (pushed, lambda: KnowledgeBase.from_pretrained("org/index"), lambda: load_model("org/model")):
        with pytest.raises(CoLMLMError, match=message) as caught:
            attempt()
        assert len(str(caught.value)) < 250


def test_pushing_needs_a_token_but_a_dry_run_needs_no_hub(hub, model, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(CoLMLMError, match="needs a token"):
        model.push_to_hub("org/model")
    hub.fault = lambda method, path: 503
    assert "model.safetensors" in model.push_to_hub("org/model", dry_run=True).uploaded


def test_the_results_on_the_bundled_cards_are_the_manuals():
    figures = (ROOT / "docs/benchmarks.md").read_text()
    for path in (ROOT / "colmlm_hf/starter").glob("*/colmlm_a*.json"):
        results = json.loads(path.read_text())["provenance"]["results"]
        assert results and all(str(one["value"]) in figures for one in results)
