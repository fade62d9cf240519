"""Reading documents, questions and prompts from files, folders and data sets."""

from colmlm_hf.indexing.readers.finding import find_shards, find_sources, read_documents
from colmlm_hf.indexing.readers.items import read_items
from colmlm_hf.indexing.readers.json_rows import read_corpus, read_object
from colmlm_hf.indexing.readers.source import CorpusOptions, Found, ReadOptions, Source
from colmlm_hf.indexing.readers.text import read_text

__all__ = [
    "CorpusOptions",
    "Found",
    "ReadOptions",
    "Source",
    "find_shards",
    "find_sources",
    "read_corpus",
    "read_documents",
    "read_items",
    "read_object",
    "read_text",
]
