"""The files under a folder, and the matches of a glob."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

_PASSED_OVER = (".", "~$")  # hidden files, and Office's lock files


def is_glob(text: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", text))


def is_excluded(folder: Path, exclude: Collection[Path]) -> bool:
    return real(folder) in exclude or os.path.exists(folder / "facts.sqlite")  # noqa: PTH110


def real(path: Path) -> Path:
    """Unlike `Path.resolve`, this takes a loop of links."""
    return Path(os.path.realpath(path))


def walk(root: Path, exclude: Collection[Path], problems: list[str]) -> Iterator[Path]:
    """Files in sorted order. Links are followed, except to a folder already seen or to one above `root`."""
    seen = {real(root), *real(root).parents}

    def visit(folder: Path) -> Iterator[Path]:
        try:
            with os.scandir(folder) as listing:
                names = sorted(entry.name for entry in listing if not entry.name.startswith(_PASSED_OVER))
        except OSError as error:
            problems.append(f"Cannot list {folder.as_posix()}: {error.strerror}. Check its permissions.")
            return
        for path in (folder / name for name in names):
            if not os.path.isdir(path):  # noqa: PTH112
                yield path
            elif real(path) not in seen and not is_excluded(path, exclude):
                seen.add(real(path))
                yield from visit(path)

    return visit(root)


def matches(pattern: Path, exclude: Collection[Path], problems: list[str]) -> Iterator[Path]:
    """The files that match, and those under the folders that do. A hidden name has to be spelled with its dot."""
    fixed = next(index for index, part in enumerate(pattern.parts) if is_glob(part) or index == len(pattern.parts) - 1)
    root, parts = Path(*pattern.parts[:fixed]), pattern.parts[fixed:]
    dotted = [part for part in parts if part.startswith(".")]
    walked: set[Path] = set()
    for path in sorted(root.glob("/".join(re.sub(r"^\*\*(?=[^*])", "**/*", part) for part in parts))):
        inner = path.relative_to(root)
        hidden = [Path(part) for part in inner.parts if part.startswith(_PASSED_OVER)]
        if not all(any(map(name.match, dotted)) for name in hidden) or not walked.isdisjoint(path.parents):
            continue
        if any(is_excluded(root / folder, exclude) for folder in (inner, *inner.parents)):
            continue
        if os.path.isdir(path):  # noqa: PTH112
            walked.add(path)
            yield from walk(path, exclude, problems)
        else:
            yield path
