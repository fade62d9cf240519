"""PDF."""

import re
from collections.abc import Iterator
from typing import Any

from colmlm_hf.corpus.documents import MAX_DOCUMENT_CHARACTERS
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.files import File, gist, require
from colmlm_hf.indexing.readers.source import Prose
from colmlm_hf.indexing.readers.text import joined

PAGE_BREAK = "\n\n\f"
_OCR = "Run OCR on it first, for example with ocrmypdf."
_AUTOMATIC_TITLE = re.compile(r"^(untitled|microsoft |powerpoint |document\d*$|\(anonymous\))|\.[a-z]{3,4}$", re.I)
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "\f": "\n", "\0": None})


def _pages(reader: Any, name: str) -> Iterator[str]:
    for number, page in enumerate(reader.pages, 1):
        try:
            text = page.extract_text()
        except Exception as error:  # pypdf lets built-in errors through
            raise CoLMLMError(f"{name}, page {number} cannot be read ({gist(error)}). Export it again.") from error
        # A font's table may map a glyph to half of a surrogate pair.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        yield (PAGE_BREAK if number > 1 else "") + text.translate(_LIGATURES).strip()


def read_pdf(file: File) -> Prose:
    pypdf = require("pypdf", "documents", file.name)
    file.check_size()
    with file.open() as stream:
        try:
            reader = pypdf.PdfReader(stream)
            locked = reader.is_encrypted and not reader.decrypt("")
        except pypdf.errors.DependencyError:
            locked = True
        if locked:
            raise CoLMLMError(f"{file.name} is encrypted. Save a copy with no password.")
        text = joined(_pages(reader, file.name), file.name, MAX_DOCUMENT_CHARACTERS)
        title = reader.metadata and reader.metadata.title
    pages = text.split(PAGE_BREAK)
    empty = [str(number) for number, page in enumerate(pages, 1) if not page]
    if len(empty) == len(pages):
        raise CoLMLMError(f"{file.name} has no text, so it is probably a scan. {_OCR}")
    if empty:
        shown = ", ".join(empty[:10]) + (", ..." if len(empty) > 10 else "")
        file.warn(f"{file.name} has no text on {len(empty)} of {len(pages)} pages ({shown}). Is it a scan? {_OCR}")
    return Prose(text, str(title) if isinstance(title, str) and not _AUTOMATIC_TITLE.search(title) else "", len(pages))
