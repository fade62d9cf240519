"""The store under random changes, crashes, readers, a second writer and a full disk."""

import multiprocessing
import os
import random
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import crashes
import pytest
from helpers import ROOT, run_python
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from trivial import TrivialBase, marked

from colmlm_hf.knowledge import compaction, writer

unix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def rows(count, facts=5):
    return [marked(f"d{n}", " ".join(f"See [secret{n:04}x{m}]." for m in range(facts))) for n in range(count)]


def file_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


class Changes(RuleBasedStateMachine):
    """`facts` is the plain model. A handle that is never reopened must keep up with the one that writes."""

    layered = False

    def __init__(self):
        super().__init__()
        self.work = Path(tempfile.mkdtemp())
        self.base, self.facts, self.gone, self.made = TrivialBase.start(self.work / "kb"), {}, set(), 0
        for size in (9, 3):
            self.add(size, None)
        self.options = {"layer": self.work / "layer"} if self.layered else {}
        self.original = file_bytes(self.work / "kb")
        self.reopen()
        self.reader = TrivialBase.from_pretrained(self.work / "kb", **self.options)

    def value(self):
        self.made += 1
        return f"é{self.made:05}" + "x" * (self.made % 7)

    def drop(self, fact_ids):
        self.gone |= {self.facts.pop(fact_id)[1] for fact_id in list(fact_ids)}

    def pick(self, number):
        return sorted(self.facts)[number % len(self.facts)]

    @rule(size=st.integers(1, 12), again=st.none() | st.integers(0))
    def add(self, size, again):
        name = self.facts[self.pick(again)][0] if again is not None and self.facts else f"d{self.made}"
        values, seen = [self.value() for _ in range(size)], getattr(self, "last_id", 0)
        self.base.add_documents([marked(name, " ".join(f"See [{one}]." for one in values))], overwrite_edits=True)
        self.drop(key for key, (document, _) in self.facts.items() if document == name)
        self.facts |= {seen + number: (name, value) for number, value in enumerate(values, 1)}
        self.last_id = seen + size

    @precondition(lambda self: self.facts)
    @rule(number=st.integers(0))
    def edit(self, number):
        name, _ = self.facts[fact_id := self.pick(number)]
        self.drop([fact_id])
        self.facts[fact_id] = name, self.base.edit(fact_id, self.value()).value

    @precondition(lambda self: self.facts)
    @rule(number=st.integers(0), rekey=st.booleans())
    def delete(self, number, rekey):
        assert self.base.delete(self.pick(number), rekey=rekey) == 1
        self.drop([self.pick(number)])
        self.base.rekey()

    @precondition(lambda self: self.facts)
    @rule(number=st.integers(0))
    def delete_document(self, number):
        name, _ = self.facts[self.pick(number)]
        self.base.delete(document_id=name)
        self.drop(key for key, (document, _) in self.facts.items() if document == name)

    @rule()
    def compact(self):
        self.base.compact()
        assert self.base.verify() == {"ok": True, "repaired": [], "damage": []}

    @rule()
    def reopen(self):
        self.base = TrivialBase.from_pretrained(self.work / "kb", **self.options)

    @invariant()
    def agrees(self):
        for facts in (self.base.list_facts(), self.reader.search("anything", k=10_000)):
            assert {fact.fact_id: (fact.document_id, fact.value) for fact in facts} == self.facts
            assert all(fact.sentence == f"See {fact.value}." for fact in facts)
        stored = file_bytes(self.work / ("layer" if self.layered else "kb"))
        assert not any(value.encode() in stored for value in self.gone)
        assert not self.layered or file_bytes(self.work / "kb") == self.original

    def teardown(self):
        shutil.rmtree(self.work)


@pytest.mark.parametrize("layered", [False, True])
def test_random_changes_agree_with_a_plain_model(monkeypatch, layered):
    monkeypatch.setattr(compaction, "TAIL_KEYS", 8)
    monkeypatch.setattr(Changes, "layered", layered)
    run_state_machine_as_test(Changes, settings=settings(max_examples=15, stateful_step_count=25))


def test_no_stray_copy_of_erased_text_stays_in_the_file(trivial):
    """With rows that are deleted and resized, SQLite leaves some of these behind even under `secure_delete`."""
    rng = random.Random(0)
    trivial.add_documents([marked(f"d{n}", "[A] " + f"<w{n:05}>" * rng.randint(3, 300)) for n in range(1200)])
    order = rng.sample(range(1200), 900)
    for first in range(0, 900, 30):
        batch = order[first : first + 30]
        trivial.add_documents([marked(f"d{n}", "[B] " + "new" * rng.randint(1, 1200)) for n in batch])
    left = {int(number) for number in re.findall(rb"<w(\d{5})>", file_bytes(trivial.folder))}
    assert left == set(range(1200)) - set(order)


@unix
def test_a_killed_writer_loses_nothing(tmp_path):
    counts = crashes.run(tmp_path / "kb", kills=20)
    assert counts["kills_survived"] == 20 and counts["in_a_transaction"] and counts["acknowledged_changes"]


def read_until_stopped(folder, erased, searches):
    base = TrivialBase.from_pretrained(folder)
    while (known := erased.value) < 40:
        found = base.search(f"secret{max(known - 1, 0):04}x0", k=30)
        assert len(found) == 30
        assert not any(f"secret{n:04}x0" in fact.sentence for fact in found for n in range(known))
        with searches.get_lock():
            searches.value += 1


@unix
def test_readers_beside_a_writer_never_fail_and_never_get_an_erased_fact(trivial, monkeypatch):
    monkeypatch.setattr(compaction, "TAIL_KEYS", 32)
    trivial.add_documents(rows(60))
    context = multiprocessing.get_context("fork")
    erased, searches = context.Value("i", 0), context.Value("i", 0)
    readers = [context.Process(target=read_until_stopped, args=(trivial.folder, erased, searches)) for _ in range(4)]
    for reader in readers:
        reader.daemon = True
        reader.start()
    for n in range(40):
        fact_id = 5 * n + 1
        [lambda: trivial.delete(fact_id), lambda: trivial.edit(fact_id, "new")][n % 2]()  # noqa: B023
        erased.value = n + 1
        assert trivial.audit(f"secret{n:04}x0") == [] != trivial.audit(f"secret{n:04}x1")
        if n % 8 == 0:
            trivial.compact()
    for reader in readers:
        reader.join(60)
    assert [reader.exitcode for reader in readers] == [0] * 4 and searches.value > 40


@unix
def test_eight_threads_and_a_forked_child_give_the_single_threaded_results(trivial):
    trivial.add_documents(rows(200), index_factory="IVF64,SQ8")
    trivial.delete(7)
    questions = [f"question {n}" for n in range(64)]
    expected = [trivial.search(question) for question in questions]
    assert trivial._search(trivial.vectors(questions), 5) == expected
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(trivial.search, questions * 8)
        child = multiprocessing.get_context("fork").Process(  # while the threads are at it
            target=lambda: sys.exit(trivial._search(trivial.vectors(questions), 5) != expected), daemon=True
        )
        child.start()
        assert list(results) == expected * 8
    child.join(30)
    assert child.exitcode == 0


def test_a_second_writer_waits_and_then_is_told(trivial, monkeypatch):
    trivial.add_documents(rows(8))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(trivial.delete, range(1, 6)))
    assert len(trivial) == 35
    monkeypatch.setattr(writer, "WAIT_SECONDS", 0)
    with writer.writing(trivial):
        with pytest.raises(ValueError, match="Another process is changing"):
            TrivialBase.from_pretrained(trivial.folder).delete(6)
        assert len(trivial.search("anything")) == 5


def test_a_network_file_system_gets_a_lock_that_works_there(trivial, monkeypatch, caplog):
    mounts = [SimpleNamespace(mountpoint=str(trivial.folder.resolve()), fstype="nfs4", opts="rw")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    with writer.writing(trivial):
        assert (trivial.folder / "write.lock.held").exists()
    trivial.add_documents(rows(2))
    assert "network file system (nfs4)" in caplog.text and len(trivial) == 10


def test_forget_fails_if_old_bytes_cannot_be_removed(trivial, monkeypatch):
    trivial.add_documents([marked("d", "Mira Oxley was born in [Tarvik]. Jon Pell has [a cat].")], index_factory="Flat")
    unlink = Path.unlink

    def refuse(path, missing_ok=False):
        if path.suffix == ".faiss":
            raise PermissionError(13, "It is in use")
        unlink(path, missing_ok)

    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"could not be removed: It is in use"):
        patch.setattr(Path, "unlink", refuse)
        trivial.forget(subject="Mira Oxley", values=["Tarvik"])
    trivial.compact()
    assert len(list(trivial.folder.glob("segments/*"))) == 1


FULL_DISK = """
import resource, signal, sys
from trivial import TrivialBase, marked
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
base, failures = TrivialBase.from_pretrained(sys.argv[1]), 0
before = base.list_facts()
for limit, change in [
    (400_000, lambda: base.add_documents([marked("big", "See [this]. " * 20_000)])),
    (1000, lambda: base.edit(1, "new")),
    (1000, lambda: base.delete(document_id="d1")),
    (1000, base.compact),
    (100_000, lambda: base.compact(quantize=True)),
    (100_000, lambda: base.save_pretrained(sys.argv[1] + "-copy")),
]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        change()
    except ValueError as error:
        failures += "Free some disk space" in str(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert base.list_facts() == before and base.verify() == {"ok": True, "repaired": [], "damage": []}
print(failures)
"""


@unix
def test_a_full_disk_loses_nothing(trivial):
    trivial.add_documents(rows(30))
    assert run_python(FULL_DISK, trivial.folder, PYTHONPATH=ROOT / "benchmarks") == "6\n"
    assert not (trivial.folder / "staging").exists() and not Path(f"{trivial.folder}-copy").exists()
