"""Reading documents, questions and prompts from files, folders and data sets."""

from colmlm_hf.indexing.readers.finding import find_sources
from colmlm_hf.indexing.readers.source import Found, ReadOptions, Source
from colmlm_hf.indexing.readers.text import read_corpus, read_documents, read_items, read_object, read_text

__all__ = [
    "Found",
    "ReadOptions",
    "Source",
    "find_sources",
    "read_corpus",
    "read_documents",
    "read_items",
    "read_object",
    "read_text",
]
