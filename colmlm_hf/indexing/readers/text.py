"""Bytes to text, whole or line by line."""

import codecs
import io
import math
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.files import MAX_FILE_BYTES, File
from colmlm_hf.indexing.readers.source import ReadOptions

MAX_LINE_CHARACTERS = 128_000_000  # the longest document fits, even with every character as a \u escape
_MAX_BLANK_CHARACTERS = 2_000_000  # in a row; packed line ends could otherwise be read for hours
_BLOCK_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_REMEDY = "Save it as UTF-8, or give --encoding."


def check_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise CoLMLMError(f"There is no encoding {encoding!r}. Give one such as utf-8, cp1251 or shift_jis.") from None
    return encoding


def _encoding_of(data: bytes, name: str) -> str:
    import charset_normalizer  # here, since every command would wait for it

    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Its ranking reads the UTF-8 of "€64" as Windows-1252, so the order of our list decides among those that decode.
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None:
        raise CoLMLMError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. {_REMEDY}")
    return match.encoding


def _block(stream: IO[bytes]) -> bytes:
    """It ends in two ASCII bytes, which is between characters in each of our encodings."""
    block = bytearray(stream.read(_BLOCK_BYTES))
    while not block[-2:].isascii() and len(block) < 16 * _BLOCK_BYTES and (more := stream.read(2)):
        block += more
    return bytes(block)


def _pieces(file: File) -> Iterator[str]:
    """The text, with plain line ends. The first block that is not ASCII settles the encoding."""
    encoding = file.encoding and check_encoding(file.encoding)
    decoder = codecs.getincrementaldecoder(encoding or "ascii")()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line, first = 1, True
    with file.open() as stream:
        while True:
            block = _block(stream)
            if not encoding and not block.isascii():
                encoding = _encoding_of(block, file.name)
                decoder = codecs.getincrementaldecoder(encoding)()
            try:
                piece = line_ends.decode(decoder.decode(block, not block), not block)
            except UnicodeError as error:
                line += block.count(b"\n", 0, getattr(error, "start", 0))
                raise CoLMLMError(f"{file.name}, line {line} is not text in {encoding}. {_REMEDY}") from None
            if "\0" in piece:
                line += piece.count("\n", 0, piece.index("\0"))
                raise CoLMLMError(f"{file.name} is not text: line {line} has a NUL byte. {_REMEDY}")
            yield piece.removeprefix("\ufeff") if first else piece
            if not block:
                return
            line, first = line + piece.count("\n"), False


def joined(pieces: Iterable[str], name: str, limit: int = MAX_FILE_BYTES) -> str:
    """Stops reading as soon as the limit is passed."""
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > limit:
            raise CoLMLMError(f"{name} has over {limit:,} characters, the limit for its format. Split it.")
        kept.append(piece)
    return "".join(kept)


def whole_text(file: File, limit: int = MAX_FILE_BYTES) -> str:
    file.check_size()
    return joined(_pieces(file), file.name, limit)


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text with plain line ends. "-" is standard input."""
    return whole_text(File(path, ReadOptions(encoding=encoding)))


def lines(file: File) -> Iterator[str]:
    """Every line with its line end, in bounded memory."""
    begun: list[str] = []
    number, blank = 1, 0
    for piece in _pieces(file):
        if (blank := blank + len(piece) if piece.isspace() else 0) > _MAX_BLANK_CHARACTERS:
            raise CoLMLMError(f"{file.name} is blank for over {_MAX_BLANK_CHARACTERS:,} characters. Remove them.")
        # Not `splitlines`, which also cuts at characters that JSON allows inside a string.
        first, *others = piece.split("\n")
        begun.append(first)
        if sum(map(len, begun)) > MAX_LINE_CHARACTERS:
            raise CoLMLMError(
                f"{file.name}, line {number} has over {MAX_LINE_CHARACTERS:,} characters, the limit. Split it."
            )
        for other in others:
            yield "".join(begun) + "\n"
            begun, number = [other], number + 1
    if any(begun):
        yield "".join(begun)


def tidy(text: str) -> str:
    """One spelling for what looks the same: accents, no-break spaces and line ends."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")


def one_line(text: str) -> str:
    return " ".join(tidy(text).split())
