"""Ray runs in a process of its own, as it does for users. The other tests run the workers' code without it."""

import json
import pickle
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import make_model, stored_keys, write_lines
from tiny_annotators import PLAIN

from colmlm_hf import KnowledgeBase
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.pipeline.cluster import Cluster, _plan

RAY = "--engine", "ray", "--workers", 2


def corpus(count):
    return [{**row, "id": str(n), "text": f"{row['text']} See {n}."} for n in range(count) for row in [PLAIN[n % 3]]]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    make_model(recipe="starter")[0].save_pretrained("model")


class InTurn(Cluster):
    def run(self, work, shared, progress):
        return [pickle.loads(pickle.dumps(work))((index, self.workers), progress) for index in range(self.workers)]


@pytest.fixture
def no_ray(monkeypatch):
    for module in ("annotating", "indexing"):
        connect = contextmanager(lambda workers, device: iter([InTurn(workers, 1, 0)]))
        monkeypatch.setattr(f"colmlm_hf.cli.{module}.connect", connect)


def assert_same_base(*folders):
    one, other = map(KnowledgeBase.from_pretrained, folders)
    assert one.list_facts() == other.list_facts() != []
    np.testing.assert_allclose(*(np.stack([*stored_keys(base).values()]) for base in (one, other)), atol=1e-3)
    assert other.verify().ok and not list(Path().glob(".*.shards"))


def test_workers_write_the_shards_and_the_file_of_the_local_engine(colmlm, no_ray, tagger, asker):
    write_lines(Path("in.jsonl"), corpus(11))
    command = "annotate", "in.jsonl", "--spans", tagger, "--questions", asker, "--batch-size", 2, "--json", "--out"
    assert colmlm(*command, "ray.jsonl", *RAY).rows == colmlm(*command, "local.jsonl").rows
    assert Path("ray.jsonl").read_bytes() == Path("local.jsonl").read_bytes()
    assert colmlm(*command, "ray.jsonl", *RAY).rows[0]["reused_documents"] == 11
    colmlm(*command, "ray", *RAY)
    for shard in range(2):
        colmlm(*command, "local", "--shard", f"{shard}/2")
        name = f"shard-0000{shard}-of-00002.jsonl"
        assert Path("ray", name).read_bytes() == Path("local", name).read_bytes()


def test_shards_are_merged_as_the_local_engine_would_index(colmlm, no_ray, tagger, monkeypatch):
    rows = corpus(9)

    def index_both():
        write_lines(Path("in.jsonl"), rows)
        command = "index", "in.jsonl", "--model", "model", "--spans", tagger, "--json", "--kb"
        assert colmlm(*command, "local").rows == colmlm(*command, "ray", *RAY).rows
        assert_same_base("local", "ray")

    with monkeypatch.context() as patch:  # the merge computes nothing itself
        from colmlm_hf.pipeline.index_shards import _FromShards

        patch.setattr(_FromShards, "_parts", None)
        index_both()
    for base in map(KnowledgeBase.from_pretrained, ("local", "ray")):
        base.edit(1, "Port Ellery")
        base.delete(document_id="4")
    rows[0]["text"] += " It is 412 metres long."
    rows[1:3] = [{**rows[1], "id": "new"}]
    index_both()
    assert KnowledgeBase.from_pretrained("ray").list_facts("0")[0].value == "Port Ellery"


def test_there_is_one_worker_for_each_gpu():
    nodes, total = [{"CPU": 4}, {"CPU": 32, "GPU": 4}, {"CPU": 12, "GPU": 2}], {"CPU": 48, "GPU": 6}
    assert _plan(total, nodes, None, "auto") == Cluster(6, 6, 1)
    assert _plan(total, nodes, None, "cpu") == Cluster(12, 4, 0)
    assert _plan({"CPU": 2}, [{"CPU": 2}], 3, "auto") == Cluster(3, 1, 0)
    with pytest.raises(CoLMLMError, match="no free cuda"):
        _plan({"CPU": 2}, [{"CPU": 2}], None, "cuda")


def _has_rows(path, table):
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] > 0
    return False


def run_on_ray(*arguments, kill_at=None):
    """With `kill_at`, a file's pattern and a table in it, one worker is killed as soon as that has rows."""
    exact = () if "rules" in arguments else ("--dtype", "float32")  # the rules run no model, and refuse a dtype
    command = [sys.executable, "-m", "colmlm_hf.cli", *map(str, [*arguments, *RAY, *exact, "--json"])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        if kill_at:
            while not any(_has_rows(path, kill_at[1]) for path in Path().glob(kill_at[0])):
                assert process.poll() is None, process.communicate()
                time.sleep(0.02)
            family = psutil.Process(process.pid).children(recursive=True)
            next(one for one in family if "_run_shard" in " ".join(one.cmdline())).kill()
            assert not any("dashboard.py" in " ".join(one.cmdline()) for one in family if one.is_running())
            for one in family:
                with suppress(psutil.NoSuchProcess):
                    listening = [socket.laddr.ip for socket in one.net_connections() if socket.status == "LISTEN"]
                    assert all(address.endswith(("127.0.0.1", "::1")) for address in listening), (one, listening)
        out, err = process.communicate(timeout=200)
    assert "Traceback" not in err, err
    return json.loads(out) if process.returncode == 0 else err


@pytest.mark.slow
def test_ray_gives_the_same_rows_though_a_worker_is_killed(colmlm, tagger, asker):
    write_lines(Path("in.jsonl"), corpus(600))
    command = "annotate", "in.jsonl", "--spans", tagger, "--questions", asker, "--batch-size", 4, "--out"
    assert colmlm(*command, "local.jsonl").status == 0
    result = run_on_ray(*command, "ray.jsonl", kill_at=(".ray.jsonl.progress/shards/.progress/*.sqlite", "outcomes"))
    assert result["documents"] == 600 and Path("ray.jsonl").read_bytes() == Path("local.jsonl").read_bytes()


@pytest.mark.slow
def test_ray_gives_the_same_base_though_a_worker_is_killed(colmlm, tagger):
    write_lines(Path("in.jsonl"), corpus(3000))
    command = "index", "in.jsonl", "--model", "model", "--spans", tagger, "--kb"
    (local,) = colmlm(*command, "local", "--dtype", "float32", "--json").rows
    assert run_on_ray(*command, "ray", kill_at=(".ray.shards/*/*/facts.sqlite", "facts")) == local
    assert_same_base("local", "ray")


@pytest.mark.slow
def test_the_cluster_at_ray_address_is_used(colmlm, monkeypatch):
    code = (
        "import sys\nfrom colmlm_hf.pipeline.cluster import connect\nwith connect(2, 'cpu'):\n    import ray\n"
        "    print(ray.get_runtime_context().gcs_address, file=sys.__stdout__, flush=True)\n    sys.stdin.read()\n"
        "    print(len(ray._private.state.jobs()), file=sys.__stdout__)"
    )
    write_lines(Path("in.jsonl"), corpus(50))
    command = "annotate", "in.jsonl", "--spans", "rules", "--spans-only", "--out"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=sys.prefix, **pipes) as head:
        monkeypatch.setenv("RAY_ADDRESS", head.stdout.readline().strip())
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        assert run_on_ray(*command, "ray.jsonl")["documents"] == 50
        assert head.communicate("")[0].strip() == "2"
    colmlm(*command, "local.jsonl")
    assert Path("ray.jsonl").read_bytes() == Path("local.jsonl").read_bytes()


@pytest.mark.slow
def test_a_workers_error_is_short():
    write_lines(Path("in.jsonl"), PLAIN)
    assert "error: The span annotator in" in run_on_ray(
        "annotate", "in.jsonl", "--spans", "model", "--spans-only", "--out", "c"
    )
