"""Which bases are never written to, and where the layer with their changes is."""

import os
from dataclasses import dataclass
from pathlib import Path

from colmlm_hf.knowledge.manifest import FORMAT_VERSION, STORE, read_versioned
from colmlm_hf.knowledge.rows import digest
from colmlm_hf.resources import home

PIN = "layer.json"


@dataclass(frozen=True)
class Pin:
    """The base under a layer: a Hub id and its commit or a folder, and the state that its store was in."""

    source: str
    revision: str | None
    stamp: str
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, layer: Path) -> "Pin | None":
        return read_versioned(layer / PIN, cls) if (layer / PIN).is_file() else None


def default_layer(source: str) -> Path:
    """Not in a cache, which people clear: a layer is the only copy of its changes."""
    return home() / "layers" / digest(source).hex()


def in_hub_cache(folder: Path) -> bool:
    """One write to a file there would spoil it for every later download."""
    return any(parent.name == "snapshots" and (parent.parent / "blobs").is_dir() for parent in folder.resolve().parents)


def is_writable(folder: Path) -> bool:
    # The mode counts too, because root may write anywhere.
    paths = [path for path in (folder, folder / STORE) if path.exists()]
    return all(os.access(path, os.W_OK) and path.stat().st_mode & 0o222 for path in paths)
