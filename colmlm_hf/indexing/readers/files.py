"""A file's bytes: unpacked, within limits, and with every failure named."""

import gzip
import importlib
import logging
import os
import shutil
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.indexing.readers.source import NO_OPTIONS, ReadOptions

MAX_FILE_BYTES = 256_000_000  # of a file that is read whole
COMPRESSED = (".gz", ".zst")

logger = logging.getLogger(__name__)


def require(module: str, extra: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise CoLMLMError(f'Reading {name} needs {module}. Run: pip install "colmlm-hf[{extra}]"') from None


def gist(error: BaseException) -> str:
    return " ".join(first_line(error).split())[:200]


def temporary_file(owner: object) -> IO[bytes]:
    """A file with no name, which is gone when `owner` or the process is."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class File:
    """A path to read; "-" is standard input. A pipe is copied on first use, so that it can be read again."""

    def __init__(self, path: Path, options: ReadOptions = NO_OPTIONS) -> None:
        self.is_stdin = str(path) == "-"
        self.is_pipe = self.is_stdin or (os.path.exists(path) and path.is_fifo())  # noqa: PTH110
        self.path = path.absolute()
        self.name = "standard input" if self.is_stdin else path.as_posix()
        self.options, self.encoding = options, options.encoding
        self.compression = path.suffix.lower() if path.suffix.lower() in COMPRESSED else None
        unpacked = Path(path.stem) if self.compression else path
        self.stem, self.suffix = unpacked.stem, unpacked.suffix.lower()
        self._copy: IO[bytes] | None = None
        self._warnings: set[str] = set()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The unpacked bytes. Whatever goes wrong inside the block is reported as this file's fault."""
        try:
            with ExitStack() as stack:
                stream: Any = self._held() if self.is_pipe else stack.enter_context(self.path.open("rb"))
                if self.compression == ".gz":
                    stream = stack.enter_context(gzip.open(stream))
                elif self.compression == ".zst":
                    # Unlike the zstandard package's reader, Arrow's notices a truncated file.
                    arrow = require("pyarrow", "data", self.name)
                    stream = stack.enter_context(arrow.CompressedInputStream(stream, "zstd"))
                yield stream
        except CoLMLMError:
            raise
        except Exception as error:  # each parser has its own kinds, and a damaged file provokes the built-in ones too
            if isinstance(error, OSError) and error.strerror:
                raise CoLMLMError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from None
            raise CoLMLMError(
                f"{self.name} is damaged, locked or not what its suffix says ({gist(error)}). Save or fetch it again."
            ) from error

    def _held(self) -> IO[bytes]:
        if self._copy is None:
            copy = temporary_file(self)
            with nullcontext(sys.stdin.buffer) if self.is_stdin else self.path.open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
            self._copy = copy
        self._copy.seek(0)
        return self._copy

    def check_size(self, size: int | None = None, limit: int | None = None) -> None:
        """Refuse a file that is too large to read whole. `size` is that of its contents, if they are packed."""
        if size is None:
            size = self.path.stat().st_size if not self.is_pipe and os.path.isfile(self.path) else 0  # noqa: PTH113
        if size > (limit := limit or MAX_FILE_BYTES):
            raise CoLMLMError(f"{self.name} holds over {limit:,} bytes, the limit for its format. Split it.")

    def check_archive(self, stream: IO[bytes], limit: int | None = None) -> None:
        """Word and Excel files are ZIP archives, which state their unpacked size and are never read beyond it."""
        with zipfile.ZipFile(stream) as archive:
            self.check_size(sum(member.file_size for member in archive.infolist()), limit)

    def warn(self, message: str) -> None:
        """Once, however often the file is read."""
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)
