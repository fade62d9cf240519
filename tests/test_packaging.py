"""The package as others get it: built from its sdist, installed outside the checkout, and as remote code."""

import json
import os
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, call, run_python, snippet
from huggingface_hub import snapshot_download

from colmlm_hf.modeling import versions

DEMO = """
import colmlm_hf, os
from colmlm_hf.cli.main import main
from colmlm_hf.resources import find_preset, shipped

assert colmlm_hf.__file__.startswith(os.environ["PYTHONPATH"]) and find_preset("training/recipes", "tiny", ".yaml")
assert shipped("hub_cards/notebook.ipynb").is_file()
main(["demo", "--json", "--dtype", "float32"])
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    call("tar", "xf", next(folder.glob("*.tar.gz")), cwd=folder)
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=next(folder.glob("*/")))
    return next(folder.glob("*.whl"))


def test_the_wheel_has_the_starter_the_presets_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    presets = ["modeling/tiny.json", "generation/presets/default.json", "training/accelerate/ddp.yaml"]
    adapters = [
        f"starter/{name}/adapter_model.safetensors" for name in ("adapter", "span_annotator", "question_generator")
    ]
    assert {*adapters, *(f"presets/{name}" for name in presets), "py.typed", "licenses/LICENSE"} <= names


@pytest.mark.starter
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_demo_runs_outside_the_checkout(tmp_path, wheel, source):
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    call(sys.executable, "-m", "pip", "install", *options, requirement)
    steps = [json.loads(line) for line in run_python(DEMO, cwd=tmp_path, PYTHONPATH=tmp_path / "site").splitlines()]
    assert steps[1]["answer"] == "Henrietta Voss" and (tmp_path / "site/bin/colmlm").exists()


def test_outside_the_supported_transformers_it_says_so(monkeypatch):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(one.startswith("transformers>=") and one.endswith(f"<{versions.NEXT_MAJOR}") for one in dependencies)
    assert f"transformers{versions.SUPPORTED}" in (ROOT / "docs/model.md").read_text()
    monkeypatch.setattr(versions.transformers, "__version__", "4.57.6")
    with pytest.raises(ValueError, match=r"does not run on transformers 4\.57\.6.*pip install"):
        versions.check_transformers()
    monkeypatch.setattr(versions.transformers, "__version__", "6.0.0.dev0")
    with pytest.warns(UserWarning, match="untested on transformers 6"):
        versions.check_transformers()


@pytest.fixture
def backbones():
    """Fetched before the loopback Hub takes the real one's place."""
    named = []
    for path in (ROOT / "colmlm_hf/starter").glob("*/adapter_config.json"):
        config = json.loads(path.read_text())
        named.append((config["base_model_name_or_path"], config["revision"]))
    files = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": "*/*"}
    return {name: Path(snapshot_download(name, revision=revision, **files)) for name, revision in named}


@pytest.mark.slow
@pytest.mark.starter
def test_the_family_serves_a_stranger_with_the_oldest_transformers(tmp_path, backbones, hub, monkeypatch):
    for name, folder in backbones.items():
        hub.add(name, folder, sha=folder.name)
    assert call(sys.executable, ROOT / "hub_cards/publish_family.py", "org").count("uploaded") == 11

    monkeypatch.setenv("HF_HOME", str(tmp_path / "stranger"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", "new")
    monkeypatch.setenv("PATH", f"{tmp_path / 'new/bin'}{os.pathsep}{os.environ['PATH']}")
    torch = next(line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch=="))
    oldest = "transformers=={}.{}.0".format(*versions.OLDEST)
    call("python", "-m", "pip", "install", "--quiet", "--no-compile", torch, oldest, "faiss-cpu")
    cited = ["Henrietta Voss", "It was designed by Henrietta Voss and opened in 1907."]
    both = snippet(hub["org/colmlm-starter"]) + snippet(hub["org/colmlm-starter-index"])
    assert call("python", "-c", both).splitlines() == cited * 2
    hub.requests.clear()
    assert call("python", "-c", both, env={**os.environ, "HF_HUB_OFFLINE": "1"}).splitlines() == cited * 2
    assert not hub.requests

    call("python", "-m", "pip", "install", "--quiet", "--no-compile", "nbclient", "ipykernel")
    (tmp_path / "notebook.ipynb").write_bytes(hub["org/colmlm-starter"].files()["notebook.ipynb"])
    call("jupyter", "execute", "--inplace", "notebook.ipynb")
    shown = (tmp_path / "notebook.ipynb").read_text()
    assert " | ".join(cited) in shown
    assert '"Ottilie Brandvold\\n"' in shown and '"35 minutes\\n"' in shown and hub["org/my-colmlm-index"].private
    assert call("python", "-c", snippet(hub["org/my-colmlm-index"])).strip()
    for name, expected in {"span-annotator": "Henrietta Voss", "question-generator": "Who", "demo-corpus": "?"}.items():
        assert expected in call("python", "-c", snippet(hub[f"org/colmlm-{name}"]))
