"""A base from the Hub is someone else's data: what is fetched of it, and the checks before any of it is used."""

import json
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.checksums import checksum
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.knowledge.manifest import ADAPTER, MANIFEST, SEGMENTS, STORE, Manifest, inside
from colmlm_hf.knowledge.rows import digest
from colmlm_hf.knowledge.store import Store, state
from colmlm_hf.resources import home

PUBLISHED = "published.json"  # the size and SHA-256 of every other file, and a digest of the documents
_MODEL_FILES = (f"model-*/*.{suffix}" for suffix in ("json", "safetensors", "txt", "jinja", "model"))
FETCHED = (
    MANIFEST,
    PUBLISHED,
    STORE,
    f"{SEGMENTS}/*.faiss",
    f"{SEGMENTS}/*.ivfdata",
    "quantizer-*.faiss",
    *_MODEL_FILES,
)


def is_local_annotator(spans: str | None) -> bool:
    """Of what a base records as its span finder."""
    return spans not in (None, "starter", "rules") and not is_hub_id(spans)


def _check_names(folder: Path, manifest: Manifest) -> None:
    """Whatever the base would have us load has to be in it, or on the Hub."""
    models, adapter = [manifest.model], folder / manifest.model_folder / ADAPTER
    with Store(folder, "ro&immutable=1").reading() as db:
        spans = state(db, "spans")
    if adapter.is_dir():
        models.append(json.loads((adapter / "colmlm_adapter.json").read_bytes())["backbone"])
        peft = json.loads((adapter / "adapter_config.json").read_bytes())
        if peft["peft_type"] != "LORA" or peft.get("megatron_config"):  # which names a module for PEFT to import
            raise CoLMLMError(f"The base at {folder} has an adapter that is not plain LoRA, so it is not opened.")
    if (
        manifest.imported
        or is_local_annotator(spans)
        or any(model is not None and not is_hub_id(model) for model in models)
    ):
        raise CoLMLMError(
            f"The downloaded base at {folder} names a path on this machine, so it is not opened. "
            "Its owner can publish it again with `colmlm push --model`."
        )


def _published(folder: Path) -> dict[Path, tuple[int, str]]:
    """Nothing for a base that was uploaded as a plain folder."""
    if not (folder / PUBLISHED).exists():
        return {}
    files = {}
    for name, (size, sha256) in json.loads((folder / PUBLISHED).read_bytes())["files"].items():
        path = folder
        for part in name.split("/"):
            path = inside(path, part)
        files[path] = size, sha256
    return files


def _indexes(folder: Path, manifest: Manifest) -> dict[Path, tuple[int | None, str]]:
    """Every file that FAISS will read, by the base's own record."""
    with Store(folder, "ro&immutable=1").reading() as db:
        rows: list[sqlite3.Row] = db.execute("SELECT name, files FROM segments").fetchall()
    files: dict[Path, tuple[int | None, str]] = {}
    for name, listed in rows:
        own = json.loads(listed)
        files |= {inside(folder / SEGMENTS, file): tuple(own[file]) for file in {f"{name}.faiss", *own}}
    if manifest.quantizer:
        files[folder / manifest.quantizer] = None, manifest.quantizer.removeprefix("quantizer-")[:16]
    return files


def _listing(folder: Path) -> str:
    found = {path.relative_to(folder).as_posix(): path.stat() for path in folder.rglob("*") if path.is_file()}
    return json.dumps({name: [status.st_size, status.st_mtime_ns] for name, status in sorted(found.items())})


def check_download(folder: Path, name: Any) -> Manifest:
    """Every byte is read once for each download. The note that it was is not kept in the cache, which is not ours."""
    remedy = f"Run `hf download {name} --force-download`; if that does not help, its owner has to push it again."
    note, listing, hashes = home() / "checked" / digest(str(folder)).hex(), _listing(folder), dict[Path, str]()

    def compare(files: dict[Path, Any]) -> None:
        for path, (size, sha256) in files.items():
            if path.is_file() and size in (None, path.stat().st_size) and path not in hashes:
                hashes[path] = checksum(path)
            if len(sha256) < 16 or not hashes.get(path, "").startswith(sha256):
                raise CoLMLMError(f"{path.name} of the base {name} is missing or damaged. {remedy}")

    checked = False
    with suppress(OSError):
        checked = note.read_text(encoding="utf-8") == listing
    try:
        if not checked:
            compare(_published(folder))
        manifest = Manifest.read(folder)
        _check_names(folder, manifest)
        if not checked:
            compare(_indexes(folder, manifest))
    except CoLMLMError:
        raise
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise CoLMLMError(f"The base {name} is damaged ({type(error).__name__}: {error}). {remedy}") from None
    with suppress(OSError):  # without a home that can be written to, it is checked each time
        if not checked:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(listing, encoding="utf-8")
    return manifest
