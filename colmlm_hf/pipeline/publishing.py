"""A corpus as a Hub data set, in Parquet shards that plain `load_dataset` reads."""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from colmlm_hf.corpus.batches import in_batches
from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.cards import card
from colmlm_hf.hub.upload import PushOptions, Repo, Upload
from colmlm_hf.indexing.readers import CorpusOptions, find_shards
from colmlm_hf.pipeline.corpus_files import corpus_row, write_rows

logger = logging.getLogger(__name__)

_SHARD_CHARACTERS = 50_000_000
_SHARDS = "data/train-*.parquet"


def _documents(path: Path, counts: Counter[str]) -> Iterator[Document]:
    for source in find_shards(path, CorpusOptions()):
        for document in source.documents():
            facts = document.facts or ()
            counts.update(documents=1, facts=len(facts), questions=sum(bool(fact.question) for fact in facts))
            # Reading has named the file as the source of rows that had none, and its path is this machine's business.
            kept = {
                name: value for name, value in document.metadata.items() if (name, value) != ("source", source.name)
            }
            paths = (str(name) for name in (document.id, kept.get("source", "")))
            counts.update(bare=int(document.facts is None), paths=int(any(map(os.path.isabs, paths))))
            yield replace(document, metadata=kept)


def push_corpus(path: Path, repo_id: str, provenance: dict[str, Any] | None = None, **options: Any) -> Upload:
    repo, counts = Repo("corpus", repo_id, PushOptions.of(options)), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for number, shard in enumerate(
            in_batches(_documents(path, counts), lambda one: len(one.text), _SHARD_CHARACTERS)
        ):
            file = files[_SHARDS.replace("*", f"{number:05}")] = Path(folder, str(number))
            write_rows(file, "parquet", (corpus_row(document, markup=False) for document in shard), markup=False)
        if not counts["facts"]:
            raise CoLMLMError(
                f"{path} is no model, base or annotator, and has no facts. Make a corpus of it with `colmlm annotate`."
            )
        if counts["paths"]:
            logger.warning(
                f"{counts['paths']} rows have a path of this machine as their id or source, and it goes along. "
                "To avoid that, run `colmlm annotate` on relative paths."
            )
        if counts["bare"]:
            logger.warning(f"{counts['bare']} rows have not been annotated. They go along, with null as their facts.")
        metadata = {
            "task_categories": ["text-generation"],
            "configs": [{"config_name": "default", "data_files": [{"split": "train", "path": _SHARDS}]}],
        }
        sizes = {name: f"{counts[name]:,}" for name in ("documents", "facts", "questions")}
        return repo.commit({**files, **card(repo, metadata, provenance or {}, **sizes)}, [_SHARDS])
