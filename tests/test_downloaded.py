"""A base from the Hub as untrusted data."""

import hashlib
import json

import pytest
from helpers import make_model

from colmlm_hf import KnowledgeBase
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge import backend
from colmlm_hf.knowledge.downloaded import PUBLISHED


@pytest.fixture
def files(hub, model, kb):
    """Those of a published base, which a test changes before they are downloaded."""
    kb.compact()
    model.push_to_hub("org/model")
    kb.push_to_hub("org/index", model="org/model")
    return hub["org/index"].files()


@pytest.fixture
def faiss_reads_nothing(monkeypatch):
    monkeypatch.setattr(backend.load_faiss(), "read_index", lambda *arguments: pytest.fail("FAISS read a file"))


def named(files, end):
    return next(name for name in files if name.endswith(end))


def change(files, name, /, **fields):
    files[name] = json.dumps({**json.loads(files[name]), **fields}).encode()


@pytest.mark.parametrize("end", [".faiss", ".sqlite", "tokenizer.json", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_file_is_named_before_faiss_reads_any(files, faiss_reads_nothing, model, end, damage):
    name = named(files, end)
    files[name] = damage(files[name])
    with pytest.raises(CoLMLMError, match=rf"{name.rpartition('/')[2]} .* damaged.*--force-download"):
        model.ask("Who?", "org/index")


def test_a_plainly_uploaded_folder_is_checked_by_its_own_records(files, faiss_reads_nothing):
    del files[PUBLISHED]
    files[name] = files[name := named(files, ".faiss")][::-1]
    with pytest.raises(CoLMLMError, match="damaged"):
        KnowledgeBase.from_pretrained("org/index")


def test_each_download_is_read_once_and_again_if_it_changes(files, monkeypatch):
    read, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: read.append(file.name) or real(file, kind))
    folder = KnowledgeBase.from_pretrained("org/index").folder
    assert len(read) == len(set(read)) == len(json.loads(files[PUBLISHED])["files"])
    read.clear()
    KnowledgeBase.from_pretrained("org/index")
    assert not read
    path = folder / named(files, ".faiss")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(CoLMLMError, match="damaged"):
        KnowledgeBase.from_pretrained("org/index")
    assert KnowledgeBase.from_pretrained("org/index", force_download=True).verify().ok


@pytest.mark.parametrize(
    "fields",
    [
        {"model_folder": "../other"},
        {"quantizer": "/other.faiss"},
        {"model": "/models/other"},
        {"imported": {"index": "x"}},
    ],
)
def test_a_manifest_cannot_name_a_path_outside_its_folder(files, fields):
    del files[PUBLISHED]
    change(files, "manifest.json", **fields)
    with pytest.raises(CoLMLMError, match=r"names (the file|a path)"):
        KnowledgeBase.from_pretrained("org/index")


def test_nor_can_its_list_of_files(files):
    change(files, PUBLISHED, files={"segments/../../other": [1, "0" * 64]})
    with pytest.raises(CoLMLMError, match="names the file"):
        KnowledgeBase.from_pretrained("org/index")


@pytest.mark.parametrize(
    ("backbone", "peft"), [("/models/other", {}), ("org/model", {"megatron_config": {"a": 1}, "megatron_core": "this"})]
)
def test_nor_can_its_adapter(files, backbone, peft):
    folder = json.loads(files["manifest.json"])["model_folder"]
    files[f"{folder}/adapter/colmlm_adapter.json"] = json.dumps({"backbone": backbone}).encode()
    files[f"{folder}/adapter/adapter_config.json"] = json.dumps({"peft_type": "LORA", **peft}).encode()
    with pytest.raises(CoLMLMError, match="not opened"):
        KnowledgeBase.from_pretrained("org/index")


def test_code_in_a_base_is_neither_fetched_nor_run(tmp_path, hub, files, model):
    del files[PUBLISHED]
    config = named(files, "tokenizer_config.json")
    change(files, config, auto_map={"AutoTokenizer": [None, "own.Own"]})
    files[config.replace("tokenizer_config.json", "own.py")] = b"open('ran', 'w')"
    files["weights.bin"] = files["layer.json"] = b"{}"
    assert model.ask("Who?", "org/index", -1).answer
    assert not (tmp_path / "ran").exists() and not [path for _, path in hub.requests if path.endswith((".py", ".bin"))]


def test_another_models_index_is_refused(files):
    with pytest.raises(CoLMLMError, match="made by another model"):
        make_model(seed=1)[0].ask("Who?", "org/index")


def test_a_model_named_as_a_base_is_not_downloaded(hub, files):
    with pytest.raises(CoLMLMError, match="not a knowledge base"):
        KnowledgeBase.from_pretrained("org/model")
    assert not [path for _, path in hub.requests if path.endswith(".safetensors")]
