import json
import os
import time
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from evaluation_helpers import write_benchmarks
from filelock import FileLock
from helpers import DOCUMENTS, make_model, make_plain, write_lines
from hypothesis import settings
from loopback_hub import environment_for, serve_hub
from trivial import TrivialBase

from colmlm_hf import KnowledgeBase
from colmlm_hf.cli.main import main
from colmlm_hf.knowledge.reader import _open_once

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def own_layers(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("COLMLM_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(autouse=True)
def auto_is_fp32(monkeypatch):
    """On every processor, so that a command's results do not depend on whether it has bf16."""
    others = {name: value for name, value in torch.cpu.get_capabilities().items() if "bf16" not in name}
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: others)


@pytest.fixture(autouse=True)
def spans_by_rule(request, monkeypatch):
    if not request.node.get_closest_marker("starter"):
        monkeypatch.setattr("colmlm_hf.indexing.spanning.DEFAULT", "rules")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The only Hub of this process and of those that it starts. The client reads its settings on import."""
    with serve_hub() as hub:
        for name, value in environment_for(hub, tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "constants.ENDPOINT": hub.url,
            "constants.HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "constants.HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "constants.HF_TOKEN_PATH": str(tmp_path / "home/token"),
            "constants.HF_HUB_DISABLE_XET": True,
            "hf_api.api.endpoint": hub.url,
            "utils._http.time": SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None}),
        }.items():
            monkeypatch.setattr(f"huggingface_hub.{name}", value)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.chdir(tmp_path)
        yield hub
        _open_once.cache_clear()


@pytest.fixture
def trivial(tmp_path):
    return TrivialBase.start(tmp_path / "trivial")


@pytest.fixture
def pair():
    return make_model()


@pytest.fixture
def model(pair):
    return pair[0]


@pytest.fixture
def tokenizer(pair):
    return pair[1]


@pytest.fixture
def kb(tmp_path, model, tokenizer):
    base = KnowledgeBase.create(tmp_path / "kb", model, tokenizer)
    base.add_documents(DOCUMENTS)
    return base


@pytest.fixture
def warnings_logged(monkeypatch):
    """What was logged through transformers' logger, which does not pass records on to pytest."""
    from colmlm_hf.generation.generate import logger

    messages = []
    monkeypatch.setattr(logger, "warning", messages.append)
    return messages


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def colmlm(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Run(stop.value.code or 0, *capsys.readouterr())

    return run


def trained_once(tmp_path_factory, kind, *flags):
    """For all of xdist's workers, whose temporary folders have one parent."""
    from tiny_annotators import train

    own = tmp_path_factory.getbasetemp()
    shared = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / f"{kind}-annotator"
    with FileLock(f"{shared}.lock"):
        if not shared.exists():
            train(kind, tmp_path_factory.mktemp(kind), *flags).rename(shared)
    return shared


@pytest.fixture(scope="session")
def tagger(tmp_path_factory):
    return trained_once(tmp_path_factory, "span", "--max_steps", 60, "--max_length", 64)


@pytest.fixture(scope="session")
def asker(tmp_path_factory):
    flags = "--format", "compact", "--document_length", 128, "--max_length", 512, "--activation_checkpointing", "false"
    return trained_once(tmp_path_factory, "question", "--max_steps", 200, *flags)


@pytest.fixture
def evaluating(colmlm, tmp_path, monkeypatch, model, tokenizer, kb):
    """`colmlm eval`, in a folder with invented `data`, `documents.jsonl`, the models `ours` and `plain`, and `kb`."""
    monkeypatch.chdir(tmp_path)
    write_benchmarks(tmp_path / "data")
    write_lines(tmp_path / "documents.jsonl", DOCUMENTS)
    for name, parts in {"ours": (model, tokenizer), "plain": make_plain(max_position_embeddings=1024)}.items():
        for part in parts:
            part.save_pretrained(tmp_path / name)

    def run(*arguments, model="ours", data="data"):
        return colmlm("eval", *arguments, "--model", model, "--data", data, "--json")

    return run
