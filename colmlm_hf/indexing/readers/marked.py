"""Texts in the paper's markup, as rows with `facts`."""

from dataclasses import asdict
from typing import Any

from colmlm_hf.corpus.tags import from_tags, has_tags
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.source import ReadOptions
from colmlm_hf.indexing.readers.text import tidy


def text_and_facts(text: str, options: ReadOptions, where: str, declared: bool | None = None) -> dict[str, Any]:
    """For a text with no given facts. `declared` is what its own row says about being markup."""
    choices = options.read_markup, declared, not options.verbatim and has_tags(text)
    if not next(choice for choice in choices if choice is not None):
        return {"text": text if options.verbatim else tidy(text), "facts": None}
    try:
        text, facts = from_tags(text)
    except CoLMLMError as error:
        raise CoLMLMError(f"{where}: {error} If the tags are plain text, give --no-read-markup.") from None
    return {"text": text, "facts": [asdict(fact) for fact in facts]}
