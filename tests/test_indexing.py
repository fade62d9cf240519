"""Indexing sources again and again: skipping, replacing, syncing, and keeping edits."""

import shutil
from pathlib import Path

import pytest
from helpers import write_lines
from trivial import TrivialBase

from colmlm_hf.indexing import adding


@pytest.fixture
def docs(tmp_path, monkeypatch, trivial):
    monkeypatch.chdir(tmp_path)
    for name, text in [("hr", "Leave is 27 days. Pay day is 25 May."), ("legal", "Notice is 3 months.")]:
        Path("docs", name).mkdir(parents=True)
        Path("docs", name, "README.md").write_text(text)
    assert trivial.add_documents("docs").added_documents == 2
    return Path("docs/hr/README.md")


def values(base):
    return sorted(fact.value for fact in base.list_facts())


def fact_id(base, value):
    return next(fact.fact_id for fact in base.list_facts() if fact.value == value)


def test_unchanged_sources_are_skipped_under_any_path_and_changed_ones_replaced(trivial, docs):
    stamp = trivial._stamp()
    assert trivial.add_documents([Path("docs").absolute()]).unchanged_documents == 2
    assert trivial._stamp() == stamp
    docs.write_text("Leave is 30 days.")
    assert trivial.add_documents(docs.absolute()).replaced_documents == 1
    assert {fact.document_id: fact.value for fact in trivial.list_facts()} == {
        "docs/hr/README.md": "30 days",
        "docs/legal/README.md": "3 months",
    }


def test_an_interrupted_run_carries_on(trivial, monkeypatch):
    monkeypatch.setattr(adding, "CHUNK_CHARACTERS", 100)
    rows, seen = [{"id": n, "text": f"It opened in {1900 + n}."} for n in range(30)], []

    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trivial.add_documents(rows, stop)
    report = trivial.add_documents(rows, lambda *pair: seen.append(pair))
    assert 10 < report.unchanged_documents < 30 == len(trivial)
    assert seen == sorted(seen) and seen[-1] == (18 * report.added_documents,) * 2


def test_a_faulty_source_is_left_out_whole_and_the_others_go_in(trivial, docs):
    Path("bad.jsonl").write_text('{"text": "It opened in 1907."}\n{"text": "cut\n')
    Path("good.txt").write_text("It shut in 1950.")
    with pytest.raises(ValueError, match=r"absent\.txt(?s:.*)bad\.jsonl, line 2") as caught:
        trivial.add_documents(["bad.jsonl", "absent.txt", "good.txt"])
    assert caught.value.report.added_documents == 1 and "1950" in values(trivial) and "1907" not in values(trivial)


def test_an_id_that_two_sources_claim_is_refused(trivial, docs):
    for name, year in [("a", 1901), ("b", 1902)]:
        write_lines(Path(f"{name}.jsonl"), [{"id": 1, "text": f"It opened in {year}."}])
    with pytest.raises(ValueError, match=r"a\.jsonl and b\.jsonl have the id '1'"):
        trivial.add_documents(["a.jsonl", "b.jsonl"])
    for source in ("b.jsonl", iter([{"id": 1, "text": "In 1903."}])):
        with pytest.raises(ValueError, match=r"another source \(a\.jsonl\)"):
            trivial.add_documents(source)
    assert trivial.list_facts("1")[0].value == "1901"
    assert trivial.add_documents("b.jsonl", moved=True).replaced_documents == 1


def test_rows_that_left_a_file_go_and_a_row_may_move_to_another(trivial, docs):
    one, other = {"id": "one", "text": "In 1901."}, {"text": "In 1902."}
    trivial.add_documents([write_lines(Path("a.jsonl"), [one, other])])
    write_lines(Path("a.jsonl"), [{"text": "In 1903."}])
    report = trivial.add_documents([write_lines(Path("b.jsonl"), [{**one, "text": "In 1904."}]), "a.jsonl"])
    assert len(report.removed_documents) == 1 and [one for one in values(trivial) if "190" in one] == ["1903", "1904"]


def test_sync_removes_vanished_files_only_under_the_folders_named(trivial, docs):
    Path("docs/hr/other.txt").write_text("Since 1999.")
    docs.unlink()
    Path("docs/legal/README.md").unlink()
    assert trivial.add_documents("docs/hr").removed_documents == []
    before = values(trivial)
    assert trivial.add_documents("docs/hr", sync=True, dry_run=True).removed_documents == ["docs/hr/README.md"]
    for path in ("docs/legal", "docs/absent", "docs/hr/other.txt"):
        with pytest.raises(ValueError, match="--sync"):
            trivial.add_documents(path, sync=True)
    assert values(trivial) == before
    trivial.add_documents("docs/hr", sync=True)
    assert values(trivial) == ["1999", "3 months"]


def test_sync_keeps_a_file_that_has_become_unreadable(trivial, docs):
    docs.write_bytes(bytes(range(256)))
    with pytest.raises(ValueError, match="README"):
        trivial.add_documents("docs", sync=True)
    assert "27 days" in values(trivial)


def test_a_moved_folder_is_followed(trivial, docs, tmp_path, monkeypatch):
    Path("elsewhere").mkdir()
    shutil.move("docs", "elsewhere")
    monkeypatch.chdir("elsewhere")
    assert trivial.add_documents("docs", sync=True).unchanged_documents == 2
    docs.unlink()
    assert trivial.add_documents("docs", sync=True).removed_documents == ["docs/hr/README.md"]


def test_a_changed_source_comes_in_around_the_edits(trivial, docs, caplog):
    edited = trivial.edit(fact_id(trivial, "27 days"), "31 days").fact_id
    trivial.delete(fact_id(trivial, "25 May"))
    docs.write_text("We began in 1999. Leave is 28 days. Pay day is 25 May.")
    report = trivial.add_documents("docs")
    assert values(trivial) == ["1999", "3 months", "31 days"] and fact_id(trivial, "31 days") == edited
    assert [(edit.value, edit.source) for edit in report.kept_edits] == [("31 days", "28 days"), (None, "25 May")]
    assert "Kept the correction '31 days' where it says '28 days'" in caplog.text
    assert trivial.audit("28 days") == trivial.audit("25 May") == []
    assert trivial.add_documents("docs").unchanged_documents == 2

    docs.write_text("We began in 1999. Leave is 31 days.")  # the source has caught up
    assert trivial.add_documents("docs").kept_edits == [] and trivial.info().edited_facts == 0


def test_a_reworded_sentence_keeps_the_stored_document_until_told_otherwise(trivial, docs):
    trivial.delete(fact_id(trivial, "27 days"))
    docs.write_text("Staff get 27 days off. Pay day is 26 May.")
    assert trivial.add_documents("docs").kept_documents == ["docs/hr/README.md"]
    assert values(trivial) == ["25 May", "3 months"]
    trivial.add_documents("docs", overwrite_edits=True)
    assert values(trivial) == ["26 May", "27 days", "3 months"]


def test_sentences_of_one_pattern_are_told_apart(trivial):
    text = "It costs $5. It costs $6. It costs $7."
    trivial.add_documents([{"id": "d", "text": text}])
    trivial.edit(2, "$60")
    trivial.add_documents([{"id": "d", "text": text.replace("7", "8")}])
    assert values(trivial) == ["$5", "$60", "$8"]


def test_an_edit_follows_a_renamed_file_and_a_changed_row_with_no_id(trivial, docs):
    trivial.edit(fact_id(trivial, "27 days"), "31 days")
    docs.rename("docs/hr/leave.md")
    trivial.add_documents("docs", sync=True)
    assert [fact.value for fact in trivial.list_facts("docs/hr/leave.md")] == ["31 days", "25 May"]

    text = "The mill was built in 1801. It has 4 floors and a wheel."
    trivial.add_documents(write_lines(Path("rows.jsonl"), [{"text": text}]))
    trivial.edit(fact_id(trivial, "1801"), "1810")
    trivial.add_documents(write_lines(Path("rows.jsonl"), [{"text": text.replace("4", "5")}]))
    assert values(trivial) == ["1810", "25 May", "3 months", "31 days", "5"]


def test_a_deleted_document_is_held_out(trivial, docs):
    trivial.delete(document_id="docs/hr/README.md")
    assert trivial.add_documents("docs").held_out == ["docs/hr/README.md"] and len(trivial) == 1
    assert trivial.add_documents("docs", overwrite_edits=True).added_documents == 1


def test_datasets_are_indexed_mapped_or_streamed(trivial, tmp_path):
    from datasets import Dataset

    data = Dataset.from_dict({"Body": ["In 1901.", "In 1902."], "key": [1, 2]})
    other = TrivialBase.start(tmp_path / "other")
    trivial.add_documents(data, id_column="key")
    other.add_documents(data.to_iterable_dataset(), id_column="key")
    assert trivial.list_facts() == other.list_facts() and trivial.list_facts("2")[0].value == "1902"


def test_a_citation_names_its_heading_and_page(trivial):
    text = "# Staff\n\n## Leave\nIt is 27 days.\n\n\f\n```\n# not a heading\n```\n\nSince 1999."
    trivial.add_documents([{"text": text, "metadata": {"pages": 2}}])
    places = {fact.value: (fact.metadata.get("heading"), fact.metadata["page"]) for fact in trivial.list_facts()}
    assert (places["27 days"], places["1999"]) == (("Leave", 1), ("Leave", 2))


def test_an_edit_of_a_heading_reaches_the_title(trivial):
    trivial.add_documents([{"title": "Brennick Viaduct", "text": "# Brennick Viaduct\n\nIt opened in 1907."}])
    assert trivial.edit(1, "Oum Bridge").title == "Oum Bridge" and trivial.audit("Brennick") == []


def test_a_sentence_is_added_with_its_spans_or_the_values_given(trivial):
    assert [fact.value for fact in trivial.add("Mira Oxley was born in Tarvik.")] == ["Mira Oxley", "Tarvik"]
    assert len(trivial.add("Mira Oxley was born in Tarvik.")) == len(trivial) == 2
    assert trivial.add("the door code is swordfish", values=["swordfish"])[0].start == 17
    with pytest.raises(ValueError, match="--value"):
        trivial.add("the door is blue")
    with pytest.raises(ValueError, match="2 times"):
        trivial.add("She met Paris Hilton in Paris.", values=["Paris"])


def test_limits_are_refused_at_once(trivial):
    with pytest.raises(ValueError, match="over the limit of 20,000,000"):
        trivial.add_documents([{"text": "a" * 20_000_001}])
    with pytest.raises(ValueError, match="no option"):
        trivial.add_documents([], synch=True)
    with pytest.raises(ValueError, match="no shard 3/2"):
        trivial.add_documents([], shard="3/2")


def test_an_edit_never_moves_to_a_similar_file_or_row(trivial, docs):
    Path("old").mkdir()
    for name, town in [("a", "Oslo"), ("b", "Tarvik")]:
        Path(f"old/{name}.md").write_text(f"It is known that she was born in {town} long ago.")
    trivial.add_documents(".")
    trivial.edit(fact_id(trivial, "Tarvik"), "Bergen")
    Path("old").rename("new")
    trivial.add_documents(".", sync=True)
    assert [trivial.list_facts(f"new/{name}.md")[0].value for name in "ab"] == ["Oslo", "Bergen"]

    Path("t.csv").write_text("name,town,floor,desk\nMira,Tarvik,1,A\n")
    trivial.add_documents("t.csv")
    trivial.edit(fact_id(trivial, "Tarvik"), "Molde")
    Path("t.csv").write_text("name,town,floor,desk\nAnn,Vell,1,A\nMira,Tarvik,1,A\n")
    trivial.add_documents("t.csv")
    assert {"Molde", "Vell"} <= set(values(trivial)) and "Tarvik" not in values(trivial)


def test_a_file_indexed_from_its_own_folder_is_not_replaced_by_its_namesake(trivial, tmp_path, monkeypatch):
    (tmp_path / "top/hr").mkdir(parents=True)
    (tmp_path / "top/hr/README.md").write_text("Since 1901.")
    (tmp_path / "top/README.md").write_text("Since 1902.")
    monkeypatch.chdir(tmp_path / "top/hr")
    trivial.add_documents(".")
    monkeypatch.chdir("..")
    with pytest.raises(ValueError, match="another source"):
        trivial.add_documents(".")
    assert values(trivial) == ["1901"]


def test_a_shard_leaves_the_documents_of_other_shards(trivial, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [{"id": n, "text": f"In {1900 + n}."} for n in range(10)])
    for shard in ("1/2", "2/2"):
        assert trivial.add_documents(path, shard=shard).removed_documents == []
    assert len(trivial) == 10


@pytest.mark.parametrize("head", ["## {}\n", "We asked {}. "])
def test_an_edit_stays_with_its_section_or_is_reported(trivial, head):
    def index(*people):
        text = "".join(f"{head.format(name)}She was born in {town}.\n\n" for name, town in people)
        return trivial.add_documents([{"id": "d", "text": text}])

    def towns():
        return [
            fact.value for fact in sorted(trivial.list_facts(), key=lambda fact: fact.start) if "born" in fact.sentence
        ]

    index(("Ann", "Tarvik"), ("Eva", "Tarvik"), ("Ida", "Oslo"))
    trivial.delete(fact_id(trivial, "Tarvik"))
    kept = index(("Ida", "Oslo"), ("Eva", "Tarvik"), ("Ann", "Tarvik")).kept_documents
    assert (towns(), kept) == ((["Oslo", "Tarvik"], []) if "#" in head else (["Tarvik", "Oslo"], ["d"]))
    index(("Ann", "Tarvik"), ("Eva", "Tarvik"))
    assert towns().count("Tarvik") == 1


def test_a_deleted_document_is_known_by_its_source_and_not_by_its_id(trivial, docs):
    trivial.add_documents(write_lines(Path("a.jsonl"), [{"id": 1, "text": "In 1901."}]))
    for name in ("1", "docs/hr/README.md"):
        trivial.delete(document_id=name)
    docs.write_text("Leave is 30 days.")
    report = trivial.add_documents([docs.absolute(), write_lines(Path("b.jsonl"), [{"id": 1, "text": "In 1902."}])])
    assert len(report.held_out) == 1 and values(trivial) == ["1902", "3 months"]
