"""Writing a base's files so that a crash leaves each whole or absent."""

import os
import shutil
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.backend import load_faiss
from colmlm_hf.knowledge.store import FULL_DISK


def check_unused(folder: Path) -> Path:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise CoLMLMError(
            f"{folder} already exists and is not an empty folder. Choose another; "
            "an existing base is opened with KnowledgeBase.from_pretrained."
        )
    return folder


def flush(*paths: Path) -> None:
    """Make files, and a folder's list of files, survive a power cut."""
    for path in paths:
        if os.name == "posix" or path.is_file():
            handle = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    draft = path.with_name(f"{path.name}.tmp")
    draft.touch(mode)
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def write_index(index: Any, path: Path) -> None:
    # Through Python's file, since FAISS's own only prints a failure to write the last block.
    faiss = load_faiss()
    try:
        with path.open("wb") as file:
            faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))
    except RuntimeError:
        raise CoLMLMError(f"Cannot write {path}. {FULL_DISK}") from None


def copy(source: Path, target: Path) -> None:
    """Contents alone: the source may be read-only, or a link into the Hub cache."""
    if source.is_dir():
        target.mkdir(exist_ok=True)
        for path in source.iterdir():
            copy(path, target / path.name)
    else:
        shutil.copyfile(source, target)
    flush(target)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
