"""The index behind search: its kinds, dead keys, compaction, quantizing, shards and damage."""

import shutil
from types import SimpleNamespace

import faiss
import numpy as np
import pytest
from trivial import TrivialBase, marked

from colmlm_hf.knowledge import compaction, kinds, segments


def rows(count, first=0):
    return [marked(f"d{n}", " ".join(f"See [v{n}-{m}]." for m in range(10))) for n in range(first, first + count // 10)]


def values(count, step=1):
    return [f"v{n // 10}-{n % 10}" for n in range(0, count, step)]


def best(base, wanted):
    return [found[0].value for found in base._search(base.vectors(wanted), 1)]


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(compaction, "TAIL_KEYS", 100)
    monkeypatch.setattr(kinds, "EXACT_KEYS", 1000)


def test_the_kind_follows_the_size():
    sizes = [10, 100_000, 1_000_000, 240_000_000]
    expected = ["SQfp16", "RR,IVF512,RaBitQ", "RR,IVF2048,RaBitQ", "OPQ144,IVF65536,PQ144"]
    assert [kinds.kind_for(size, 576) for size in sizes] == expected
    assert kinds.kind_for(2_200_000_000, 960) == "OPQ240,IVF65536,PQ240"


@pytest.mark.parametrize(
    "kind", ["Flat", "SQ4", "HNSW16", "RR,IVF16,RaBitQ", "IVF16,SQ8", "IVF16,PQ8", "OPQ8,IVF16,PQ8"]
)
def test_every_kind_gives_exact_scores_and_leaves_out_the_dead(trivial, kind):
    trivial.add_documents(rows(600), index_factory=kind)
    assert trivial.info().segments == [f"{kind} of 600 keys"]
    trivial.delete(document_id="d0")
    found = trivial._search(trivial.vectors(["v0-3", "v7-3"]), 600)
    assert [len(facts) for facts in found] == [590, 590] or kind == "HNSW16"
    assert not any(fact.document_id == "d0" for fact in found[0])
    assert (found[1][0].value, found[1][0].score) == ("v7-3", pytest.approx(1, abs=1e-3))


def test_segments_stay_few_as_a_base_grows(trivial, small_limits):
    for step in range(16):
        trivial.add_documents(rows(100, 10 * step))
        assert len(trivial.info().segments) <= 4
    trivial.compact()
    assert trivial.info().segments[0].startswith("RR,IVF") and best(trivial, values(1600, 7)) == values(1600, 7)


def test_search_does_not_run_dry_after_5000_near_copies_are_deleted(trivial, monkeypatch):
    plain = trivial.vectors

    def near(texts):
        keys = plain(texts) + 20 * np.outer([text.startswith("copy") for text in texts], plain(["centre"])[0])
        return (keys / np.linalg.norm(keys, axis=1, keepdims=True)).astype("f")

    monkeypatch.setattr(trivial, "vectors", near)
    copies = marked("copies", " ".join(f"See [copy {n}]." for n in range(5000)))
    trivial.add_documents([copies, *rows(30)], index_factory="IVF256,Flat")
    trivial.delete(document_id="copies")
    assert trivial.info().segments == ["IVF256,Flat of 5030 keys"]
    assert len(trivial.search("copy 1", k=10)) == 10
    assert {fact.value for fact in trivial.search("copy 1", k=50)} == set(values(30))


def test_too_few_keys_for_a_kind_are_named_and_compaction_picks_a_smaller(trivial, caplog):
    trivial.add_documents(rows(20), index_factory="IVF256,PQ8")
    assert "needs at least 256 keys to train, and there are 20" in caplog.text
    assert best(trivial, values(20)) == values(20)
    with pytest.raises(ValueError, match="at least 512 keys"):
        trivial.compact(index_factory="IVF512,Flat")
    trivial.add_documents([marked("many", " ".join(f"See [m{n}]." for n in range(2000)))])
    trivial.compact()
    assert trivial.info().segments == ["IVF256,PQ8 of 2020 keys"]
    trivial.delete(document_id="many")
    size = (trivial.folder / "facts.sqlite").stat().st_size
    trivial.compact()
    assert trivial.info().segments == ["SQfp16 of 20 keys"] and best(trivial, values(20)) == values(20)
    assert (trivial.folder / "facts.sqlite").stat().st_size < size and len(list(trivial.folder.glob("segments/*"))) == 1


@pytest.mark.parametrize(("kind", "message"), [("IVF,nonsense", "cannot make"), ("PQ8", "cannot leave out")])
def test_an_unusable_kind_is_refused_before_any_work(trivial, kind, message):
    with pytest.raises(ValueError, match=message):
        trivial.add_documents(rows(20), index_factory=kind)
    assert len(trivial) == 0


@pytest.mark.parametrize("kind", ["RR,IVF16,RaBitQ", "OPQ8,IVF16,PQ8"])
def test_a_segment_too_large_for_memory_is_joined_on_disk(trivial, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(kinds, "PART_BYTES", 1000)
    monkeypatch.setattr("colmlm_hf.knowledge.building._KEYS_AT_ONCE", 200)
    trivial.add_documents(rows(600), index_factory=kind)
    assert sorted(path.suffix for path in trivial.folder.glob("segments/*")) == [".faiss", ".ivfdata"]
    moved = TrivialBase.from_pretrained(shutil.move(trivial.folder, tmp_path / "moved"))
    assert best(moved, values(600)) == values(600) and moved.verify().ok


def test_two_merged_shards_answer_as_one_base_does(trivial, tmp_path):
    trivial.add_documents(rows(500))
    shards = [TrivialBase.start(tmp_path / name) for name in "ab"]
    for number, shard in enumerate(shards, 1):
        shard.add_documents(rows(500), shard=f"{number}/2")
    assert 150 < len(shards[0]) < 350
    merged = TrivialBase.merge(shards, tmp_path / "merged")
    for question in ("anything", "v3-3", "else"):
        one, other = ([{**fact, "fact_id": 0} for fact in base.search(question, 20)] for base in (merged, trivial))
        assert one == other
    with pytest.raises(ValueError, match="Two of the bases have the document"):
        TrivialBase.merge([trivial, shards[0]], tmp_path / "twice")
    assert not (tmp_path / "twice").exists()
    with pytest.raises(ValueError, match="different models"):
        TrivialBase.merge([trivial, TrivialBase.start(tmp_path / "wide", 64)], tmp_path / "mixed")


@pytest.mark.parametrize("kind", [None, "OPQ16,IVF8,PQ16"])
def test_shards_share_a_quantizer_and_stay_editable(trivial, tmp_path, kind):
    trivial.add_documents(rows(900), shard="0/2", quantize=True, index_factory=kind)
    other = TrivialBase.start(tmp_path / "other")
    other.add_documents(rows(900), shard="1/2", quantizer=trivial.folder)
    merged = TrivialBase.merge([trivial, other], tmp_path / "merged")
    assert merged.info().quantized and other.verify().ok and merged.verify().ok
    found = [facts[0] for facts in merged._search(merged.vectors(values(900)), 1)]
    assert [fact.value for fact in found] == values(900)
    assert all(fact.approximate and fact.score == pytest.approx(1, abs=0.01) for fact in found)
    with merged._reading() as db:
        assert db.execute("SELECT max(length(vector)) FROM vectors").fetchone()[0] <= 34
    merged.edit(found[5].fact_id, "new")
    assert best(merged, ["new"]) == ["new"]


def test_a_dry_run_estimates_the_disk_and_changes_nothing(tmp_path):
    base = TrivialBase.start(tmp_path, 256)
    estimate = base.add_documents(rows(20_000), dry_run=True).estimate
    assert (estimate["facts"], len(base)) == (20_000, 0)
    base.add_documents(rows(20_000))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) == pytest.approx(estimate["disk_bytes"], rel=0.1)


@pytest.mark.parametrize("harm", ["cut", "gone", "flipped"])
def test_verify_builds_a_damaged_segment_again(trivial, harm):
    trivial.add_documents(rows(300), index_factory="IVF4,SQ8")
    assert best(trivial, ["v1-1"]) == ["v1-1"]
    (path,) = trivial.folder.glob("segments/*")
    data = path.read_bytes()
    path.unlink() if harm == "gone" else path.write_bytes(data[:-9] + (b"" if harm == "cut" else b"\x7f" * 9))
    for base in (trivial, TrivialBase.from_pretrained(trivial.folder)) if harm != "flipped" else ():
        with pytest.raises(ValueError, match=r"cut short.*kb verify"):
            base.search("v1-1")
    report = trivial.verify()
    assert report.ok and "segment" in report.repaired[0] and best(trivial, values(300)) == values(300)
    assert trivial.verify().repaired == []


def test_verify_computes_damaged_keys_again_and_names_damaged_text(trivial):
    trivial.add_documents(rows(20))
    with trivial._store.writing() as db:
        db.execute("UPDATE vectors SET vector = ? WHERE id = 3", (b"\xff" * 64,))
    with pytest.raises(ValueError, match="damaged keys"):
        trivial.search("v0-2")
    assert trivial.verify().repaired == ["1 keys of 'd0' were damaged."] and best(trivial, values(20)) == values(20)
    with trivial._store.writing() as db:
        db.execute("UPDATE texts SET text = ? WHERE number = 2", (b"\xff",))
    assert '"d1", "", {}] cannot be read' in trivial.verify().damage[0]
    assert trivial.delete(document_id="d1") == 10 and trivial.verify().ok


@pytest.mark.parametrize("takes_it", [True, False])
def test_search_runs_on_the_gpu_where_faiss_allows_it(trivial, monkeypatch, takes_it):
    calls = []

    def clone(index, ngpu):
        if not takes_it:
            raise RuntimeError("this kind is not implemented on the GPU")
        return SimpleNamespace(search=lambda *given, params: calls.append(1) or index.search(*given, params=params))

    trivial.add_documents(rows(100), index_factory="IVF4,SQ8")
    monkeypatch.setattr("colmlm_hf.knowledge.backend.gpu_count", lambda _: 1)
    monkeypatch.setattr(faiss, "index_cpu_to_all_gpus", clone)
    assert best(trivial, ["v1-1"]) == ["v1-1"] and len(calls) == takes_it
    trivial.delete(document_id="d1")  # which the GPU could not leave out
    trivial.search("anything")
    calls.clear()
    assert best(trivial, ["v1-1"]) != ["v1-1"] and not calls


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [segments.EXACT, "IVF4,SQ8"])
def test_faiss_gpu_finds_the_same_facts(trivial, kind):
    if not hasattr(faiss, "StandardGpuResources"):
        pytest.skip("faiss-cpu is installed")
    trivial.add_documents(rows(300), index_factory=kind)
    assert best(trivial, values(300)) == values(300) and trivial._snapshot.segments[0]._gpu
