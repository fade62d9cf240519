"""TriviaQA, PopQA, SimpleQA and T-REx as probes: a question or the start of a sentence, and its right answers."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import sources
from colmlm_hf.evaluation.options import Data, Options
from colmlm_hf.evaluation.sources import AtUrl, OnHub, cell, text, texts
from colmlm_hf.indexing.readers.columns import Row
from colmlm_hf.indexing.readers.files import File
from colmlm_hf.indexing.readers.formats import format_named

_SETS: dict[str, OnHub | AtUrl] = {
    "triviaqa": OnHub("mandarjoshi/trivia_qa", "rc.nocontext", "validation"),
    "popqa": OnHub("akariasai/PopQA", None, "test"),
    "simpleqa": AtUrl("https://openaipublic.blob.core.windows.net/simple-evals/simple_qa_test_set.csv", "simpleqa.csv"),
    "simpleqa-verified": OnHub("google/simpleqa-verified", None, "eval"),
}
_LAMA = AtUrl("https://dl.fbaipublicfiles.com/LAMA/data.zip", "lama.zip", "data/TREx")
_QUESTION, _ANSWERS = ("question", "problem"), ("answers", "possible_answers", "answer")
_LONG_TAIL_VIEWS = 100
_ENDS_IN_MASK, _ENDS_IN_OBJECT = (re.compile(rf"(.*\S)\s*\[{slot}\][\s.]*", re.DOTALL) for slot in ("MASK", "Y"))


class Probe(NamedTuple):
    text: str
    answers: list[str]
    subject: str | None = None


def read_questions(name: str, options: Options) -> Data:
    names = [name.replace("-", "_"), name.replace("qa", "_qa")]
    source = sources.locate(options, _SETS[name], names, but="verified" if name == "simpleqa" else None)
    probes = []
    for row in sources.rows_of(source, [*_QUESTION, *_ANSWERS], options.encoding):
        views, title = (cell(row, column, required=False) for column in ("s_pop", "s_wiki_title"))
        subject = " ".join(str(title).split()).partition(" (")[0] if title else None
        probe = Probe(text(row, *_QUESTION), texts(row, *_ANSWERS), subject)
        if views in (None, "") or sources.number(row, "s_pop") < _LONG_TAIL_VIEWS:
            probes.append(probe)
    return sources.sample(probes, sources.name_of(source), options)


def trex_rows(source: OnHub | Path, encoding: str | None = None) -> Iterator[Row]:
    """Of one relation's file, or of a folder with one for each."""
    files = [source]
    if isinstance(source, Path) and source.is_dir():
        named = (path for path in sorted(source.iterdir()) if re.fullmatch(r"P\d+", File(path).stem))
        files = [path for path in named if format_named(File(path).suffix)]
    for file in files:
        yield from sources.rows_of(file, ["sub_label", "obj_label"], encoding)


def evidences_of(row: Row) -> list[Row]:
    evidences = cell(row, "evidences")
    if not isinstance(evidences, list):
        raise CoLMLMError(f'{row.where}: "evidences" is not a list. Give LAMA\'s JSON Lines files.')
    return [Row(f"{row.where}, evidence {number}", one) for number, one in enumerate(evidences, 1)]


def _start_of(evidence: Row) -> str | None:
    start = _ENDS_IN_MASK.fullmatch(text(evidence, "masked_sentence"))
    return start[1] if start and "[MASK]" not in start[1] else None


def prompt_evidence(row: Row) -> Row | None:
    """Its first evidence sentence that ends in the object."""
    return next(filter(_start_of, evidences_of(row)), None)


def _by_sentence(row: Row) -> Probe | None:
    if (evidence := prompt_evidence(row)) is None:
        return None
    answers = dict.fromkeys([text(evidence, "obj_surface"), text(row, "obj_label")])
    return Probe(_start_of(evidence) or "", list(answers), text(row, "sub_label"))


def _templates(source: OnHub | Path, options: Options) -> dict[str, str]:
    folders = [] if isinstance(source, OnHub) else [source, source.parent, source.parent.parent]
    file = next(filter(None, (sources.find_in(one, ["relations"]) for one in folders if one.is_dir())), None)
    if file is None:
        raise CoLMLMError("--templates needs LAMA's relations.jsonl. Put it beside the relations' files.")
    rows = sources.rows_of(file, ["relation", "template"], options.encoding)
    matches = {text(row, "relation"): _ENDS_IN_OBJECT.fullmatch(text(row, "template")) for row in rows}
    return {relation: match[1] for relation, match in matches.items() if match}


def _by_template(row: Row, templates: dict[str, str]) -> Probe | None:
    template, subject = templates.get(text(row, "predicate_id")), text(row, "sub_label")
    return Probe(template.replace("[X]", subject), [text(row, "obj_label")], subject) if template else None


def read_completions(options: Options) -> Data:
    folder = Path(options.data).expanduser() if options.data else None
    is_itself = folder and folder.is_dir() and any(folder.glob("P[0-9]*"))
    source = folder if folder and is_itself else sources.locate(options, _LAMA, ["trex", "t_rex"])
    templates = _templates(source, options) if options.templates else None
    rows = trex_rows(source, options.encoding)
    probes = (_by_sentence(row) if templates is None else _by_template(row, templates) for row in rows)
    return sources.sample(filter(None, probes), sources.name_of(source), options)
