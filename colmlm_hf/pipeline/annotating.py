"""Running an annotation job: one shard in this process, or all of them on Ray."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from colmlm_hf.annotation.annotator import Outcome
from colmlm_hf.corpus.batches import in_batches
from colmlm_hf.corpus.documents import INCOMPLETE, Document
from colmlm_hf.corpus.tags import has_tags
from colmlm_hf.pipeline.cluster import Cluster, Progress
from colmlm_hf.pipeline.corpus_files import corpus_row
from colmlm_hf.pipeline.job import WHOLE, Inputs, Job, Shard
from colmlm_hf.pipeline.ledger import Ledger
from colmlm_hf.pipeline.output import Output

_CHARACTERS_A_DOCUMENT = 8000  # a batch of longer ones goes in parts, which bounds memory and the work at risk


@dataclass
class Statistics:
    counts: Counter[str] = field(default_factory=Counter)
    drops: Counter[str] = field(default_factory=Counter)

    def add(self, outcome: Outcome) -> None:
        text, facts = outcome.document.text, outcome.document.facts or ()
        self.drops += outcome.drops
        self.counts.update(
            documents=1,
            facts=len(facts),
            characters=len(text),
            span_characters=sum(fact.end - fact.start for fact in facts),
            documents_without_facts=int(not facts),
            incomplete_documents=int(not outcome.complete),
            documents_with_tags=int(has_tags(text)),
        )

    def summary(self) -> dict[str, Any]:
        counts = self.counts
        return {
            "documents": counts["documents"],
            "facts": counts["facts"],
            "facts_per_document": counts["facts"] / max(1, counts["documents"]),
            "share_in_spans": counts["span_characters"] / max(1, counts["characters"]),
            **{name: counts[name] for name in ("documents_without_facts", "reused_documents", "incomplete_documents")},
            "drops": dict(sorted(self.drops.items(), key=lambda item: (-item[1], item[0]))),
        }


def _labelled(given: Document, outcome: Outcome) -> Outcome:
    """Text that a failure left unmarked must not pass for text with no facts."""
    metadata = {name: value for name, value in given.metadata.items() if name != INCOMPLETE}
    if outcome.complete:
        return replace(outcome, document=replace(outcome.document, metadata=metadata))
    facts = outcome.document.facts or given.facts
    return replace(outcome, document=replace(given, facts=facts, metadata={**metadata, INCOMPLETE: True}))


def _outcomes(job: Job, batch: list[Document], ledger: Ledger, statistics: Statistics) -> Iterator[Outcome]:
    # Cutting a batch short would starve an endpoint, whose requests are spread over the documents.
    limit = job.batch_size * _CHARACTERS_A_DOCUMENT
    for part in [batch] if job.found else in_batches(batch, lambda document: len(document.text), limit):
        known = [ledger.recall(document) for document in part]
        missing = [document for document, outcome in zip(part, known, strict=True) if outcome is None]
        fresh = job.annotate(missing) if missing else []
        ledger.keep(zip(missing, fresh, strict=True))
        statistics.counts["reused_documents"] += len(part) - len(missing)
        yield from (_labelled(given, outcome or fresh.pop(0)) for given, outcome in zip(part, known, strict=True))


def annotate_shard(
    job: Job,
    inputs: Inputs,
    output: Output,
    shard: Shard,
    progress: Progress,
    show: Callable[[Document], None] | None = None,
) -> Statistics:
    """The file is written anew from its start; facts that an earlier run found come from the ledger."""
    statistics, total = Statistics(), inputs.share(job.batch_size, shard)

    def rows(ledger: Ledger) -> Iterator[dict[str, Any]]:
        progress(0, total)
        for batch in inputs.batches(job.batch_size, shard):
            for outcome in _outcomes(job, batch, ledger, statistics):
                statistics.add(outcome)
                if show:
                    show(outcome.document)
                yield corpus_row(outcome.document, job.markup)
            progress(statistics.counts["documents"], total)

    with output.ledger(job, shard) as ledger:
        output.write(job, shard, ledger, rows(ledger))
    return statistics


def _work(job: Job, output: Output, shard: Shard, progress: Progress) -> list[dict[str, int]]:
    statistics = annotate_shard(job, Inputs.survey(job.find()), output, shard, progress)
    return [statistics.counts, statistics.drops]


def _in_order(job: Job, shards: Output, count: int) -> Iterator[dict[str, Any]]:
    with ExitStack() as stack:
        files = [stack.enter_context(shards.file((index, count)).open("rb")) for index in range(count)]
        for file in cycle(files):
            if not (lines := list(islice(file, job.batch_size))):
                return
            yield from map(json.loads, lines)


def annotate_on_ray(job: Job, output: Output, cluster: Cluster, progress: Progress) -> Statistics:
    """Each worker writes one shard. For a single file, they are then joined in the order of the input."""
    count, statistics = cluster.workers, Statistics()

    def run(shards: Output) -> None:
        shards.claim(job, (0, count))
        for counts, drops in cluster.run(partial(_work, job, shards), shards.progress, progress):
            statistics.counts.update(counts)
            statistics.drops.update(drops)

    if output.is_folder:
        run(output)
        return statistics
    shards = Output(output.progress / "shards", "jsonl", is_folder=True, overwrite=True)
    with output.ledger(job, WHOLE) as ledger:
        run(shards)
        output.write(job, WHOLE, ledger, _in_order(job, shards, count))
    for index in range(count):
        shards.file((index, count)).unlink()
    return statistics
