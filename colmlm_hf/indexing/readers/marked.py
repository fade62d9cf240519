"""Texts in the paper's markup or with LMLM's calls, as rows with `facts`."""

from typing import Any

from colmlm_hf.corpus.tags import from_tags, has_tags
from colmlm_hf.corpus.triples import CALL, from_calls
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.source import CorpusOptions, ReadOptions
from colmlm_hf.indexing.readers.text import tidy


def reads_calls(text: Any, options: ReadOptions, declared: bool | None = None) -> bool:
    return isinstance(text, str) and _chosen(options, declared, not options.verbatim) and bool(CALL.search(text))


def _chosen(options: ReadOptions, declared: bool | None, default: bool) -> bool:
    return next(choice for choice in (options.read_markup, declared, default) if choice is not None)


def text_and_facts(text: str, options: ReadOptions, where: str, declared: bool | None = None) -> dict[str, Any]:
    """For a text with no given facts. `declared` is what its own row says about being markup."""
    if reads_calls(text, options, declared) and not has_tags(text):
        # Training needs only a block's place, while a base needs a span that is the value.
        text, facts = from_calls(text, unstated=isinstance(options, CorpusOptions))
        return {"text": text, "facts": [fact.as_row() for fact in facts]}
    if not _chosen(options, declared, not options.verbatim and has_tags(text)):
        return {"text": text if options.verbatim else tidy(text), "facts": None}
    try:
        text, facts = from_tags(text)
    except CoLMLMError as error:
        raise CoLMLMError(f"{where}: {error} If the tags are plain text, give --no-read-markup.") from None
    return {"text": text, "facts": [fact.as_row() for fact in facts]}
