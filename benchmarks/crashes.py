"""`kill -9` in the middle of writes: python benchmarks/crashes.py [--kills 200]

A child indexes, edits or compacts without end, and notes each change before it starts and after it returns. The encoder
is trivial, so nearly all of the child's time goes on writes. After each kill the base must open, verify with nothing
to repair, find its facts, and hold every acknowledged change; the one in flight is there whole or not at all.
Unix only.
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from itertools import count
from pathlib import Path
from typing import TextIO

from trivial import TrivialBase, marked

from colmlm_hf.knowledge import compaction

Contents = dict[str, list[str]]  # each document's values
JOBS = ("index", "edit", "compact")


def contents(base: TrivialBase) -> Contents:
    found: Contents = {}
    for fact in sorted(base.list_facts(), key=lambda fact: fact.start):
        found.setdefault(fact.document_id, []).append(fact.value)
    return found


def write_for_ever(folder: Path, job: str, turn: int, log: TextIO) -> None:
    compaction.TAIL_KEYS = 64  # so that a small base seals and merges segments too
    base, rng = TrivialBase.from_pretrained(folder), random.Random(turn)
    for step in count():
        name = f"document {rng.randrange(40)}"
        facts = [] if job == "index" else base.list_facts(name)
        if job == "compact" and step % 2:
            base.compact()
            continue
        if facts:
            values, place = [fact.value for fact in facts], rng.randrange(len(facts))
            values[place] = f"edit {turn} {step}"
        else:
            values = [f"value {turn} {step} {n}" for n in range(20)]
        print(json.dumps({name: values}), file=log, flush=True)
        if facts:
            base.edit(facts[place].fact_id, values[place])
        else:
            base.add_documents([marked(name, " ".join(f"See [{value}]." for value in values))], overwrite_edits=True)
        print("null", file=log, flush=True)


def kill_once(folder: Path, job: str, turn: int, expected: Contents, counts: Counter[str]) -> Contents:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            write_for_ever(folder, job, turn, os.fdopen(writing, "w"))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with os.fdopen(reading) as log:
        lines = [log.readline()]
        time.sleep(random.Random(turn).uniform(0, 0.15))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL, "the writer failed by itself"
        lines += log.readlines()
    counts["in_a_transaction"] += any(folder.rglob("*-journal"))
    counts["in_a_rewrite_of_the_store"] += (folder / "staging").exists()
    flying: Contents = {}
    for change in map(json.loads, lines):
        counts["acknowledged_changes"] += change is None
        expected, flying = (expected, change) if change else (expected | flying, {})
    base = TrivialBase.from_pretrained(folder)
    found = contents(base)
    assert found in (expected, expected | flying), f"a change was lost in turn {turn}"
    assert base.verify() == {"ok": True, "repaired": [], "damage": []}
    values = [value for its in found.values() for value in its]
    assert [best.value for (best,) in base._search(base.vectors(values), 1)] == values
    return found


def run(folder: Path, kills: int) -> Counter[str]:
    base, counts = TrivialBase.start(folder), Counter[str]()
    base.add_documents([marked(f"document {n}", f"See [first {n}] and [second {n}].") for n in range(40)])
    expected = contents(base)
    for turn in range(kills):
        expected = kill_once(folder, JOBS[turn % len(JOBS)], turn, expected, counts)
        counts["kills_survived"] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    with tempfile.TemporaryDirectory() as work:
        print(json.dumps(run(Path(work) / "kb", parser.parse_args().kills)))
