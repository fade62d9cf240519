"""Results on standard output; progress and messages on standard error."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from colmlm_hf.generation.rows import value_span
from colmlm_hf.knowledge.records import Record

_CONSOLE = Console(stderr=True)  # one, so that a spinner can show under a progress bar
_SHOWN_ATTENTION = 0.01
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text that may come from a document, which must not be able to steer the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def show(text: str = "", file: TextIO | None = None) -> None:
    print(printable(text), file=file, flush=True)


def tell_skipped(names: list[str]) -> None:
    if names:
        show(f"Passed over {plural(len(names), 'file')} of other types: {names[:5]}", sys.stderr)


def emit(result: Mapping[str, Any], as_json: bool, describe: Callable[[Any], str]) -> None:
    show(json.dumps(result) if as_json else describe(result))


def working(description: str) -> AbstractContextManager[Any]:
    return _CONSOLE.status(description)


@contextmanager
def progress_bar(
    description: str, wanted: bool = True, counted: bool = True
) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function to call with the amount done and the total."""
    columns = *Progress.get_default_columns(), *([MofNCompleteColumn()] if counted else [])
    # Results may be printed above the bar only if they are going to the terminal anyway.
    with Progress(*columns, console=_CONSOLE, disable=not wanted, redirect_stdout=Console().is_terminal) as progress:
        task = progress.add_task(description, total=None, visible=False)
        yield lambda done, total: progress.update(task, completed=done, total=total, visible=True)


def one_line(text: str) -> str:
    return " ".join(text.split())


def describe_fields(result: Mapping[str, Any]) -> str:
    width = max(map(len, result)) + 2
    values = (", ".join(value) or None if isinstance(value, list) else value for value in result.values())
    return "\n".join(
        f"{name.replace('_', ' ') + ':':<{width}}{value}" for name, value in zip(result, values, strict=True)
    )


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _score(fact: Record) -> str:
    return f"{'~' if fact.get('approximate') else ''}{fact.score:.2f}"


def describe_fact(fact: Record) -> str:
    score = f"{_score(fact)}  " if "score" in fact else ""
    edited = "  (edited)" if fact.edited else ""
    span = "" if fact.start is None else f" {fact.start}:{fact.end}"
    return f"{fact.fact_id:>6}  {score}{one_line(fact.value)}  [{fact.document_id}{span}]{edited}"


def describe_source(lookup: Record, indent: str = "    ") -> str:
    if lookup.edited:
        kind = "a correction, not the source's wording"
    else:
        kind = "the sentence includes a correction" if lookup.sentence_edited else "source"
    title = f"{one_line(lookup.title)}, " if lookup.title else ""
    within = "".join(
        f"{name} {one_line(str(value))}, "
        for name, value in lookup.get("metadata", {}).items()
        if name in ("heading", "page") and value != lookup.title
    )
    place = f"{title}document {lookup.document_id}, {within}fact {lookup.fact_id}, score {_score(lookup)}"
    if lookup.sentence is None:
        return f"{indent}{'a correction' if lookup.edited else 'an imported value, which has no sentence'} ({place})"
    return f'{indent}{kind}: "{one_line(lookup.sentence)}"\n{indent}({place})'


def _extras(lookup: Record) -> str:
    """What only some methods and options give."""
    lines = [f"    asked: {lookup.query}"] if lookup.get("query") else []
    for fact in lookup.get("candidates", ()):
        if "attention" not in fact:
            lines.append(describe_fact(fact))
        elif fact.attention >= _SHOWN_ATTENTION:
            lines.append(f"{describe_fact(fact)}  attention {fact.attention:.2f}")
    return "".join(f"\n{line}" for line in lines)


def describe_answer(result: Record) -> str:
    (lookup,) = result.lookups
    if not lookup.hit:
        return f"No answer: the nearest fact scores {_score(lookup)}, under the threshold.{_extras(lookup)}"
    return f"{one_line(result.answer)}\n{describe_source(lookup)}{_extras(lookup)}"


def describe_completion(result: Record) -> str:
    """The text with a numbered mark after each value that it took up. An unused hit supports nothing, and has none."""
    used = [lookup for lookup in result.lookups if lookup.used]
    text = result.text
    for number, lookup in reversed(list(enumerate(used, 1))):
        _, end = value_span(text, lookup)
        text = f"{text[:end]} [{number}]{text[end:]}"
    notes = [f"[{number}] {describe_source(lookup).lstrip()}{_extras(lookup)}" for number, lookup in enumerate(used, 1)]
    if not used:
        notes.append("(nothing here comes from the knowledge base)")
    return "\n".join([result.prompt + text.rstrip(), *notes])
