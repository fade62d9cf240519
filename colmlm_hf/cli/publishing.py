"""`colmlm push`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from colmlm_hf.cli.options import JsonOption, LayerOption, load, open_base, refuse
from colmlm_hf.cli.output import emit, plural
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.reader import is_base
from colmlm_hf.resources import METRICS

_ANNOTATORS = ("span annotator", "question generator", "triple annotator")
_BUNDLED = {
    "starter": "model",
    "starter-span-annotator": "span annotator",
    "starter-question-generator": "question generator",
    **{f"metric-{name}": "metric" for name in METRICS},
}


def kind_of(path: str) -> str:
    from colmlm_hf.annotation.checkpoints import SETTINGS

    folder = Path(path).expanduser()
    if not folder.exists():
        if path in _BUNDLED:
            return _BUNDLED[path]
        raise CoLMLMError(f"There is no file or folder {path}. Check the path, or give one of: {', '.join(_BUNDLED)}.")
    if folder.name in METRICS and (folder / f"{folder.name}.py").is_file():
        raise CoLMLMError(f"The package's own metrics are published by name. Give metric-{folder.name}.")
    if is_base(folder):
        return "knowledge base"
    if (folder / SETTINGS).is_file():
        return next((kind for kind in _ANNOTATORS if kind.encode() in (folder / SETTINGS).read_bytes()), _ANNOTATORS[0])
    return "model" if any((folder / name).is_file() for name in ("config.json", "colmlm_adapter.json")) else "corpus"


def _describe(result: dict[str, Any]) -> str:
    done = result["commit"] is not None
    lines = [
        f"  {sign} {name}" for sign, key in (("+", "uploaded"), ("-", "deleted")) for name in result[key] if not done
    ]
    counts = f"{plural(len(result['uploaded']), 'file')} ({decimal(result['uploaded_bytes'])})"
    rest = f"{len(result['unchanged'])} unchanged, {len(result['deleted'])} deleted"
    head = f"{'Pushed' if done else 'Would push'} the {result['kind']} to {result['url']}: {counts}, {rest}."
    return "\n".join([head, *lines])


def _offer_squash() -> bool:
    question = "Squash the branch's history after this push? That cannot be undone."
    return sys.stdin.isatty() and typer.confirm(question, err=True)


def _for(kind: str, text: str) -> Any:
    return typer.Option(help=text, rich_help_panel=kind)


def push(
    path: Annotated[
        str, typer.Argument(help='A model, base, annotator or corpus, or a bundled one: "starter", "metric-tofu".')
    ],
    repo_id: Annotated[str, typer.Argument(help="Such as org/name. It is made if it is new.")],
    private: Annotated[bool, typer.Option("--private", help="For a new repository.")] = False,
    revision: Annotated[str | None, typer.Option(help="The branch, which is made if it is new.")] = None,
    message: Annotated[str | None, typer.Option(help="Of the commit.")] = None,
    license: Annotated[str | None, typer.Option(help="For the card, such as apache-2.0.")] = None,
    question: Annotated[str | None, typer.Option(help="For the example in a model's or a base's card.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would change, and upload nothing.")] = False,
    index: Annotated[str | None, _for("Model", "The Hub id of a base for the card's example.")] = None,
    model: Annotated[str | None, _for("Base", "The Hub id of the model that made it.")] = None,
    model_revision: Annotated[str | None, _for("Base", "That model's branch or commit.")] = None,
    squash: Annotated[
        bool, typer.Option("--squash", help="Then drop the branch's older revisions.", rich_help_panel="Base")
    ] = False,
    layer: LayerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Publish on the Hub, with a card, as one commit. It tells the kind by itself."""
    kind = kind_of(path)
    source = str(Path(path).expanduser()) if Path(path).expanduser().exists() else "starter"
    options: dict[str, Any] = {"private": private or None, "revision": revision, "dry_run": dry_run}
    options |= {"commit_message": message, "license": license}
    if kind != "knowledge base":
        refuse(f"to a {kind}", model=model, model_revision=model_revision, squash=squash, layer=layer)
    if kind != "model":
        refuse(f"to a {kind}", index=index, question=None if kind == "knowledge base" else question)
    if kind == "knowledge base":
        options |= {"model": model, "model_revision": model_revision, "squash": squash or _offer_squash}
        upload = open_base(source, layer).push_to_hub(repo_id, question=question, **options)
    elif kind == "model":
        colmlm, tokenizer = load(source, "cpu", "float32")
        upload = colmlm.push_to_hub(repo_id, tokenizer=tokenizer, index=index, question=question, **options)
    elif kind == "metric":
        from colmlm_hf.evaluation.modules import push_metric

        upload = push_metric(path.removeprefix("metric-"), repo_id, **options)
    elif kind == "corpus":
        from colmlm_hf.pipeline.publishing import push_corpus

        upload = push_corpus(Path(source), repo_id, **options)
    else:
        from colmlm_hf import QuestionGenerator, SpanAnnotator
        from colmlm_hf.annotation.triples import TripleAnnotator

        kinds: dict[str, Any] = {one.kind: one for one in (SpanAnnotator, QuestionGenerator, TripleAnnotator)}
        upload = kinds[kind](source).push_to_hub(repo_id, **options)
    emit(asdict(upload), as_json, _describe)
