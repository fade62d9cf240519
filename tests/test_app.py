"""What the page does, without a browser."""

import pytest
from helpers import contents_of

from colmlm_hf.app import answers, page
from colmlm_hf.app.answers import Piece, continued, pieces_of
from colmlm_hf.app.visitors import MOST_CHARACTERS, Visitors
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.completion import complete
from colmlm_hf.knowledge.records import Record


def test_only_values_that_the_text_took_up_are_marked():
    used, unused = Record(value="Port  Ellery", position=0, used=True), Record(value="1961", position=15, used=False)
    pieces = pieces_of("Born in", " port Ellery in 1961.", [used, unused])
    assert pieces == [Piece("Born in "), Piece("port Ellery", used), Piece(" in 1961.")]


def test_streaming_ends_with_what_generate_gives(model, tokenizer, kb, monkeypatch):
    model.config.retrieval_threshold, seen = -1.0, []
    monkeypatch.setattr(answers, "pieces_of", lambda prompt, text, lookups: seen.append(len(lookups)) or text)
    states = list(continued(model, tokenizer, "It costs", 12, kb))
    (result,) = complete(model, tokenizer, ["It costs"], 1, knowledge_base=kb, max_new_tokens=12)
    assert states[-1] == result.text and len(set(states)) > 5
    assert seen[-2] == len(result.lookups) > 0  # they were known before the end
    with pytest.raises(CoLMLMError, match="context"):
        list(continued(model, tokenizer, "It costs " * 500, 1, kb))


def test_each_visitors_changes_are_their_own(tmp_path, model, kb):
    before, visitors = contents_of(kb.folder), Visitors(kb, model, separate=True)
    (tmp_path / "mill.txt").write_text("The mill opened in 1801.")
    visitors.add_files("../one", [tmp_path / "mill.txt"])
    visitors.base_of("../one").edit(1, "Port Ellery")
    (fact,) = visitors.base_of("../one").list_facts("mill.txt")
    assert (fact.value, fact.metadata["source"]) == ("1801", "mill.txt")
    with pytest.raises(CoLMLMError, match=r"'mill\.txt' already"):
        visitors.add_files("../one", [tmp_path / "mill.txt"])
    assert visitors.base_of("two").list_facts() == kb.list_facts() and contents_of(kb.folder) == before
    layer = visitors.base_of("../one").layer
    visitors.leave("../one")
    assert not layer.exists() and visitors.base_of("../one").list_facts() == kb.list_facts()

    (tmp_path / "long.txt").write_text("So. " * (MOST_CHARACTERS // 3))
    (tmp_path / "bad.json").write_text("{")
    for name, message in {"long.txt": "Add less", "bad.json": "^bad.json, line 1"}.items():
        with pytest.raises(CoLMLMError, match=message):
            visitors.add_files("two", [tmp_path / name])


def test_as_a_space_visitors_change_a_hub_base_apart(hub, model, kb, monkeypatch):
    model.push_to_hub("org/model")
    kb.push_to_hub("org/index", model="org/model")
    seen = []

    def visit(blocks, **options):
        visitors = next(one.fn.__self__.visitors for one in blocks.fns.values() if one.name == "count")
        visitors.base_of("one").edit(1, "Port Ellery")
        seen.extend(visitors.base_of(name).list_facts()[0].value for name in ("one", "two"))

    monkeypatch.setattr(page.gr.Blocks, "launch", visit)
    page.launch("org/index", separate_visitors=True)
    assert seen == ["Port Ellery", "Marrowgate"]


def test_the_command_listens_on_loopback_and_reports_to_nobody(tmp_path, colmlm, model, monkeypatch):
    launches = []
    monkeypatch.setattr(page.gr.Blocks, "launch", lambda blocks, **options: launches.append((blocks, options)))
    model.save_pretrained(tmp_path / "model")
    assert colmlm("app", "--kb", tmp_path / "new", "--model", tmp_path / "model").status == 0
    ((blocks, options),) = launches
    assert (options["server_name"], options["share"], blocks.analytics_enabled) == ("127.0.0.1", False, False)
    assert (tmp_path / "new/manifest.json").exists()
