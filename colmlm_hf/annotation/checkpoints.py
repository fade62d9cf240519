"""An annotator's folder: a whole model or a PEFT adapter, and our settings beside it if we trained it."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from colmlm_hf.annotation.annotator import Annotator
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.checksums import checksum
from colmlm_hf.hub.download import download, explain_failure, is_hub_id
from colmlm_hf.resources import STARTER

SETTINGS, FORMAT_VERSION = "colmlm_annotator.json", 1
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_FILES = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model")  # no pickle, and no code
_IMPORTED_IN = os.getpid()


def write_settings(folder: Path, kind: str, **settings: Any) -> None:
    content = {"format_version": FORMAT_VERSION, "kind": kind, **settings}
    (folder / SETTINGS).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _find(kind: str, model: str | Path, revision: str | None) -> Path:
    if is_hub_id(model):
        return download(kind, str(model), revision=revision, allow_patterns=_FILES, ignore_patterns="checkpoint-*/*")
    if revision:
        raise CoLMLMError(f"A revision is for a Hub id, and {model} is none. Leave it out.")
    if model == "starter":
        return STARTER.with_name(kind.replace(" ", "_"))
    return Path(model).expanduser().resolve()


def _read_settings(kind: str, folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS).is_file():
        return {}
    settings = json.loads((folder / SETTINGS).read_bytes())
    if settings["format_version"] > FORMAT_VERSION:
        raise CoLMLMError(f"The {kind} in {folder} was saved by a newer release. Upgrade colmlm-hf.")
    if settings["kind"] != kind:
        raise CoLMLMError(f"{folder} holds a {settings['kind']}. Give a {kind}.")
    return settings


def _digest(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(path for pattern in _FILES for path in folder.glob(pattern)):
        whole.update(bytes.fromhex(checksum(path)))
    return whole.hexdigest()[:32]


def _saved_rows(folder: Path) -> int | None:
    """The size of the vocabulary, if the adapter was saved with embeddings of its own."""
    from safetensors import safe_open

    with safe_open(folder / _ADAPTER_WEIGHTS, "pt") as file:
        names = [name for name in file.keys() if "embed_tokens" in name and name.endswith(".weight")]  # noqa: SIM118
        return file.get_slice(names[0]).get_shape()[0] if names else None


class ModelAnnotator(Annotator):
    """The folder is found and checked at once; the weights are loaded on first use, in the process that uses them."""

    kind: str
    _loaded: tuple[Any, Any, Any] | None = None  # what it was loaded for, the model and the tokenizer

    def __init__(self, model: str | Path, revision: str | None, device: str, dtype: str) -> None:
        self.model, self.revision, self.device, self.dtype = str(model), revision, str(device), str(dtype)
        self._folder = folder = _find(self.kind, model, revision)
        with explain_failure(self.kind, model):
            if not any(folder.glob("*.safetensors")):
                raise FileNotFoundError("it has no safetensors weights")
            self.settings = _read_settings(self.kind, folder)
            self.digest = _digest(folder)  # so that a fingerprint follows the weights, and not only their name
        if is_hub_id(model):
            self.revision = folder.name
        elif model != "starter":
            self.model = str(folder)

    @cached_property
    def _folder(self) -> Path:
        return _find(self.kind, self.model, self.revision)

    def identity(self) -> dict[str, Any]:
        return {self.kind: self.digest}

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Publish its files and a card as one commit. The options are those in docs/hub.md."""
        from colmlm_hf.annotation.publishing import PushOptions, push_annotator

        provenance = self.settings.get("provenance", {})
        return push_annotator(self.kind, self._folder, _FILES, provenance, repo_id, PushOptions.of(options))

    def _open(self, source: str, **options: Any) -> Any:
        raise NotImplementedError

    def _parts(self, rank: int | None) -> tuple[Any, Any]:
        """The model and its tokenizer. Each rank takes the next GPU."""
        import torch

        from colmlm_hf.modeling.devices import choose_device, choose_dtype

        if os.getpid() != _IMPORTED_IN:
            torch.set_num_threads(1)  # a forked child would wait for ever for its parent's OpenMP threads
        device = choose_device(self.device)
        if rank is not None and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", rank % torch.cuda.device_count())
        if self._loaded is None or self._loaded[0] != device:
            dtype = choose_dtype(self.dtype.removeprefix("torch."), device)
            with explain_failure(self.kind, self._folder):
                model, tokenizer = self._load()
            for parameter in model.parameters():  # buffers, such as the rotary frequencies, stay in fp32
                parameter.data = parameter.data.to(dtype)
            self._loaded = device, model.to(device).eval(), tokenizer
        return self._loaded[1:]

    def _load(self) -> tuple[Any, Any]:
        from peft import PeftConfig, PeftModel

        from colmlm_hf.modeling.conversion import load_tokenizer

        folder, options = self._folder, {"dtype": "float32", "use_safetensors": True, "trust_remote_code": False}
        if not (folder / _ADAPTER_WEIGHTS).is_file():
            return self._open(str(folder), **options), load_tokenizer(folder)
        config = PeftConfig.from_pretrained(str(folder))
        backbone, revision = config.base_model_name_or_path, config.revision
        with explain_failure(f"{self.kind}'s backbone", backbone):
            model = self._open(backbone, revision=revision, backbone=True, **options)
        own_tokenizer = (folder / "tokenizer_config.json").is_file()
        tokenizer = load_tokenizer(folder) if own_tokenizer else load_tokenizer(backbone, revision=revision)
        rows = model.get_input_embeddings().num_embeddings
        if (needed := _saved_rows(folder) or max(rows, len(tokenizer))) != rows:
            model.resize_token_embeddings(needed, mean_resizing=False)
        return PeftModel.from_pretrained(model, str(folder), torch_device="cpu").merge_and_unload(), tokenizer
