"""`colmlm annotate`."""

import sys
from collections import Counter
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from colmlm_hf.annotation.rules import RULES, RuleAnnotator
from colmlm_hf.annotation.seed.budget import no_usage
from colmlm_hf.annotation.spans import SpanAnnotator
from colmlm_hf.annotation.triples import TripleAnnotator
from colmlm_hf.cli import options as shared
from colmlm_hf.cli.options import Device, Dtype, Engine, refuse
from colmlm_hf.cli.output import emit, plural, printable, progress_bar, show, tell_skipped, working
from colmlm_hf.corpus.documents import TRIPLE, Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.jobs import parse_shard
from colmlm_hf.indexing.readers import ReadOptions
from colmlm_hf.knowledge.records import Record
from colmlm_hf.pipeline.annotating import Statistics, annotate_on_ray, annotate_shard
from colmlm_hf.pipeline.cluster import connect
from colmlm_hf.pipeline.job import WHOLE, Inputs, Job, Shard
from colmlm_hf.pipeline.output import Output

_PREVIEWED = 10  # documents, when nothing is written
_BATCH_SIZE = 32


class OutFormat(StrEnum):
    jsonl = "jsonl"
    parquet = "parquet"


def _seed(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="A strong model at an endpoint", **limits)


def annotate(
    paths: shared.PathsArgument,
    out: Annotated[Path | None, typer.Option(help="A .jsonl or .parquet file, or a folder for shards.")] = None,
    out_format: Annotated[OutFormat | None, typer.Option(help="Of a folder's shards; jsonl by default.")] = None,
    markup: Annotated[
        bool, typer.Option("--markup", help="Write the facts into the text, as the paper's tags.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what another job wrote to --out.")] = False,
    preview: Annotated[
        bool, typer.Option("--preview", help="Show the marked text; with no --out, of ten documents.")
    ] = False,
    spans: shared.SpansOption = None,
    questions: Annotated[str | None, typer.Option(help="A question generator's folder or Hub id.")] = None,
    spans_only: Annotated[bool, typer.Option("--spans-only", help="Write no questions.")] = False,
    triples: Annotated[
        str | None, typer.Option(help="A triple annotator's folder or Hub id: write Rel-LMLM's facts instead.")
    ] = None,
    respan: Annotated[bool, typer.Option("--respan", help="Replace the facts that rows already have.")] = False,
    seed_model: Annotated[str | None, _seed("Its name. It writes both the spans and the questions.")] = None,
    seed_url: Annotated[str | None, _seed("By default OPENAI_BASE_URL, else OpenAI's.")] = None,
    seed_key_env: Annotated[str | None, _seed("The variable with the key; OPENAI_API_KEY by default.")] = None,
    concurrency: Annotated[int | None, _seed("Documents in flight; 8 by default.", min=1)] = None,
    token_budget: Annotated[int | None, _seed("Input plus output tokens for this run.", min=0)] = None,
    dry_run: Annotated[bool, _seed("Only estimate the requests and tokens.", "--dry-run")] = False,
    text_column: shared.TextColumnOption = None,
    title_column: shared.TitleColumnOption = None,
    id_column: shared.IdColumnOption = None,
    encoding: shared.EncodingOption = None,
    file_format: shared.FormatOption = None,
    split: shared.SplitOption = None,
    subset: shared.SubsetOption = None,
    read_markup: shared.ReadMarkupOption = None,
    shard: Annotated[str | None, shared.scale("I/N: take one of N parts of the documents.")] = None,
    batch_size: Annotated[int | None, shared.scale("Documents annotated and saved together.", min=1)] = None,
    engine: shared.EngineOption = Engine.local,
    workers: shared.WorkersOption = None,
    device: shared.DeviceOption = Device.auto,
    dtype: shared.DtypeOption = Dtype.auto,
    as_json: shared.JsonOption = False,
) -> None:
    """Make a corpus of raw text: find each fact's span, and write its question. Run it again to carry on."""
    hardware = {"device": device != Device.auto, "dtype": dtype != Dtype.auto}
    endpoint = {"seed_url": seed_url, "seed_key_env": seed_key_env, "concurrency": concurrency}
    if seed_model is None:
        refuse("without --seed-model", **endpoint, token_budget=token_budget, dry_run=dry_run)
    else:
        refuse("with --seed-model", spans=spans, questions=questions, spans_only=spans_only, **hardware)
    if triples is not None:
        refuse("with --triples", spans=spans, questions=questions, spans_only=spans_only)
        refuse("with --triples", seed_model=seed_model, markup=markup)
    if spans_only:
        refuse("with --spans-only", questions=questions, **(hardware if spans == RULES else {}))
    shared.check_engine(engine, workers, paths, shard=shard, preview=preview, seed_model=seed_model)
    if dry_run:
        refuse("with --dry-run", preview=preview)
    elif out is None:
        if not preview:
            raise CoLMLMError("Give --out, or --preview to look at the first documents.")
        refuse("without --out", out_format=out_format, markup=markup, overwrite=overwrite, batch_size=batch_size)

    from colmlm_hf import QuestionGenerator, SeedAnnotator

    finder: Any
    if seed_model is not None:
        given: dict[str, Any] = {"base_url": seed_url, "api_key_env": seed_key_env, "concurrency": concurrency}
        finder = SeedAnnotator(
            seed_model, token_budget=token_budget, **{k: v for k, v in given.items() if v is not None}
        )
    elif triples is not None:
        finder = TripleAnnotator(triples, device, dtype)
    else:
        finder = RuleAnnotator() if spans == RULES else SpanAnnotator(spans or "starter", device=device, dtype=dtype)
    asks = seed_model is None and triples is None and not spans_only
    output = Output.named(out, out_format and str(out_format), overwrite) if out else None
    job = Job(
        paths,
        ReadOptions(text_column, title_column, id_column, encoding, split, subset, file_format, read_markup, True),
        finder,
        QuestionGenerator(questions or "starter", device=device, dtype=dtype) if asks else None,
        found=("question",) if seed_model is not None else TRIPLE if triples is not None else (),
        respan=respan,
        markup=markup,
        batch_size=batch_size or max(_BATCH_SIZE, 4 * (concurrency or 0)),
        exclude=[output.path] if output else [],
    )
    part = parse_shard(shard) or WHOLE
    inputs = _survey(job, output, part, whole=bool(output) or dry_run)
    if dry_run:
        estimate = Record(_estimate(job, inputs, part))
        emit(estimate, as_json, _describe_estimate)
        if token_budget is not None and estimate.input_tokens + estimate.output_tokens > token_budget:
            show(f"That is over the budget of {token_budget:,} tokens, so one run would not finish.", sys.stderr)
    else:
        statistics = _run(job, inputs, output, part, engine, workers, device, preview, as_json)
        usage = {"usage": dict(finder.usage)} if seed_model is not None else {}
        emit(Record(**statistics.summary(), **usage), as_json, _describe)
        if (tagged := statistics.counts["documents_with_tags"]) and read_markup is None:
            show(
                f"<FACT> tags in {plural(tagged, 'document')} were kept as text. --read-markup reads them.", sys.stderr
            )
        if failed := statistics.counts["incomplete_documents"]:
            inputs.problems.append(f"Parts of {plural(failed, 'document')} have no facts yet. Run again to try those.")
    if inputs.problems:
        raise CoLMLMError("\n".join(inputs.problems))


def _survey(job: Job, output: Output | None, shard: Shard, whole: bool) -> Inputs:
    named = [Path(path).expanduser().resolve() for path in job.paths]
    if output and any(path.is_relative_to(output.path.resolve()) for path in named):
        raise CoLMLMError(f"{output.path} is both an input and --out. Write the corpus somewhere else.")
    found = job.find()
    tell_skipped(found.skipped)
    piped = any(source.key is None for source in found.sources)
    if output and piped and output.file(shard).exists() and not output.overwrite:
        raise CoLMLMError(f"{output.file(shard)} is there already. Give another --out, or --overwrite to replace it.")
    if found.sources and not whole:
        return Inputs(found.sources, found.problems, None)
    with working("Reading the input"):
        return Inputs.survey(found)


def _run(
    job: Job,
    inputs: Inputs,
    output: Output | None,
    shard: Shard,
    engine: Engine,
    workers: int | None,
    device: Device,
    preview: bool,
    as_json: bool,
) -> Statistics:
    def shown(document: Document) -> None:
        Console(stderr=as_json, soft_wrap=True).print(_marked(document))

    if job.asker or isinstance(job.finder, SpanAnnotator | TripleAnnotator):
        shared.quiet_loading()
    if output is None:
        statistics = Statistics()
        with working("Annotating"):
            outcomes = job.annotate([*islice(chain.from_iterable(inputs.batches(_BATCH_SIZE, shard)), _PREVIEWED)])
        for outcome in outcomes:
            statistics.add(outcome)
            shown(outcome.document)
        return statistics
    if engine == Engine.ray:
        with connect(workers, device) as cluster, progress_bar("Annotating") as progress:
            return annotate_on_ray(job, output, cluster, progress)
    with progress_bar("Annotating") as progress:
        return annotate_shard(job, inputs, output, shard, progress, shown if preview else None)


def _marked(document: Document) -> Text:
    """The text with its spans numbered, and their questions below."""
    text, facts, done = document.text, document.facts or (), 0
    marked = Text.assemble((printable(document.title or document.id), "bold"), "\n")
    for number, fact in enumerate(facts, 1):
        marked.append(printable(text[done : fact.start]))
        marked.append(f"[{printable(text[fact.start : fact.end])}]", "green")
        marked.append(f"({number})" * bool(fact.question or fact.relation), "dim")
        done = fact.end
    marked.append(printable(text[done:].rstrip()) + "\n")
    for number, fact in enumerate(facts, 1):
        if query := fact.question or (fact.relation and f"{fact.subject}, {fact.relation}:"):
            marked.append(printable(f"  ({number}) {query}  {fact.answer or ''}\n"), "dim")
    return marked


def _estimate(job: Job, inputs: Inputs, shard: Shard) -> Counter[str]:
    total = Counter(documents=0, **no_usage())
    seed: Any = job.finder
    for batch in inputs.batches(job.batch_size, shard):
        total.update(seed.estimate([*filter(job.needs_spans, batch)]), documents=len(batch))
    return total


def _describe_estimate(estimate: Record) -> str:
    return (
        f"Would send {plural(estimate.requests, 'request')} for {plural(estimate.documents, 'document')}: about "
        f"{estimate.input_tokens:,} tokens in and {estimate.output_tokens:,} out, reasoning apart. "
        f"Replies already saved: {estimate.cached_requests}."
    )


def _describe(result: Record) -> str:
    lines = [
        f"{plural(result.facts, 'fact')} in {plural(result.documents, 'document')}: {result.facts_per_document:.1f} "
        f"a document, with {result.share_in_spans:.0%} of the text in spans."
    ]
    counts = {"Documents with no fact": result.documents_without_facts, "From earlier runs": result.reused_documents}
    lines += [f"{what}: {count}" for what, count in counts.items() if count]
    lines += [f"Dropped, {reason}: {count}" for reason, count in result.drops.items()]
    if usage := result.get("usage"):
        tokens = f"{usage['input_tokens']:,} tokens in and {usage['output_tokens']:,} out"
        lines.append(f"Sent {plural(usage['requests'], 'request')}: {tokens}.")
    return "\n".join(lines)
