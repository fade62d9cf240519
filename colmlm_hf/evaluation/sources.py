"""A benchmark's rows: from the Hub or its publisher, or from the user's files in their place."""

import ast
import json
import random
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from colmlm_hf.corpus.documents import check_text
from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.evaluation.options import Data, Options
from colmlm_hf.evaluation.runs import digest
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.indexing.readers import ReadOptions
from colmlm_hf.indexing.readers.columns import Row, find_column, listed, plain_name
from colmlm_hf.indexing.readers.data_sets import hub_rows
from colmlm_hf.indexing.readers.files import File
from colmlm_hf.indexing.readers.formats import format_named
from colmlm_hf.indexing.readers.items import item_rows
from colmlm_hf.indexing.readers.text import tidy
from colmlm_hf.resources import home

_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\"")


class OnHub(NamedTuple):
    repo_id: str
    subset: str | None
    split: str
    revision: str | None = None


class AtUrl(NamedTuple):
    url: str
    name: str  # of the file once it is downloaded
    inside: str = ""  # a ZIP archive's file or folder


def fetch(source: AtUrl) -> Path:
    """Downloaded once, into COLMLM_HOME."""
    from filelock import FileLock
    from huggingface_hub.file_download import http_get

    path = home() / "benchmarks" / source.name
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, unpacked = path.with_suffix(".partial"), path.with_suffix("")
    with FileLock(path.with_suffix(".lock")):
        try:
            if not path.exists():
                with partial.open("wb") as file:
                    http_get(source.url, file, displayed_filename=source.name)
                if source.inside:
                    with zipfile.ZipFile(partial) as archive:
                        archive.extractall(unpacked)
                partial.replace(path)
        except Exception as error:  # the HTTP client's kinds, and a page that came in place of the archive
            raise CoLMLMError(
                f"Cannot download {source.url}: {first_line(error)}. Fetch it yourself, and give it as --data."
            ) from error
    return unpacked / source.inside if source.inside else path


def find_in(folder: Path, names: Sequence[str], but: str | None = None) -> Path | None:
    """The entry of a folder that is named after a set, such as popqa_longtail.jsonl for "popqa"."""
    stems = {
        path: plain_name(File(path).stem)
        for path in sorted(folder.iterdir())
        if path.is_dir() or format_named(File(path).suffix)
    }
    exact = [path for path, stem in stems.items() if stem in names]
    found = exact or [
        path for path, stem in stems.items() if stem.startswith(tuple(names)) and (but or "/") not in stem
    ]
    if len(found) > 1:
        raise CoLMLMError(f"{listed(found)} could each be the {names[0]} set. Name one, or move the others.")
    return found[0] if found else None


def local(data: str) -> Path:
    path = Path(data).expanduser()
    if not path.exists():
        raise CoLMLMError(f"There is no file or folder {data}. Check --data.")
    return path


def locate(options: Options, default: OnHub | AtUrl, names: Sequence[str], but: str | None = None) -> OnHub | Path:
    """`--data` is a file, a folder with a file named after the set, or a data set on the Hub."""
    data = options.data
    if data is not None and is_hub_id(data) and not Path(data).suffix and not Path(data).parent.exists():
        return OnHub(data, options.subset, options.split or "test")
    if data is None and isinstance(default, OnHub):
        return default._replace(subset=options.subset or default.subset, split=options.split or default.split)
    if options.subset or options.split:
        raise CoLMLMError("--subset and --split are for a data set on the Hub. Leave them out.")
    if data is None and isinstance(default, AtUrl):
        return fetch(default)
    path = local(data or "")
    found = find_in(path, names, but) if path.is_dir() else path
    if found is None:
        raise CoLMLMError(f"{data} has no file whose name begins with {names[0]}. Give the file itself as --data.")
    return found


def rows_of(source: OnHub | Path, columns: Sequence[str], encoding: str | None) -> Iterator[Row]:
    if isinstance(source, OnHub):
        return hub_rows(*source)
    return item_rows(File(source, ReadOptions(encoding=encoding)), list(columns))


def name_of(source: OnHub | Path) -> str:
    return source.name if isinstance(source, Path) else ":".join(filter(None, source[:3]))


def short_name(source: str) -> str:
    """For reports, which should not tell where a file lay."""
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() else source


def cell(row: Row, *names: str, required: bool = True) -> Any:
    """The value in the column with one of the `names`, in any letter case."""
    values, column = row.values if isinstance(row.values, Mapping) else {}, None
    for name in names:
        column = column or find_column(list(values), [name], f"Remove one from {row.where}.")
    if required and not isinstance(row.values, Mapping):
        raise CoLMLMError(f'{row.where}: this is no row with a "{names[0]}". Give a table, or JSON objects alone.')
    if column is None and required:
        raise CoLMLMError(f'{row.where}: no "{names[0]}" among the fields {listed(values)}. Add or rename it.')
    return values.get(column)


def text(row: Row, *names: str) -> str:
    return _as_text(cell(row, *names), row, names[0])


def number(row: Row, name: str) -> float:
    try:
        return float(cell(row, name))
    except (TypeError, ValueError):
        raise CoLMLMError(f'{row.where}: "{name}" is not a number. Correct it.') from None


def _parsed(value: str, where: str) -> Any:
    """What a table's cell holds as JSON, or as Python or NumPy prints a list of texts."""
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if not re.match(r"""[\[{]\s*['"]""", value):
        return value
    with suppress(ValueError, SyntaxError):
        if re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]", value):
            return [ast.literal_eval(one) for one in re.findall(_QUOTED, value)]
    raise CoLMLMError(f'{where} looks like a list or an object, but is not JSON. Write it as ["one", "other"].')


def texts(row: Row, *names: str, distinct: bool = True) -> list[str]:
    """A list, or a single text."""
    value = cell(row, *names)
    if isinstance(value, str) and value.strip().startswith(("[", "{")):
        value = _parsed(value.strip(), f'{row.where}: "{names[0]}"')
    if isinstance(value, Mapping):  # TriviaQA's and SQuAD's
        value = [value.get("value"), *(value.get("aliases") or ()), *(value.get("text") or ())]
    found = [one for one in (value if isinstance(value, list) else [value]) if one is not None and str(one).strip()]
    found = [_as_text(one, row, names[0]) for one in found or [None]]
    return list(dict.fromkeys(found)) if distinct else found


def _as_text(value: Any, row: Row, name: str) -> str:
    value = str(value).removesuffix(".0") if type(value) in (int, float) and value == value else value
    if value is None or not check_text(value, f'{row.where}: "{name}"').strip():
        raise CoLMLMError(f'{row.where}: "{name}" is empty. Fill it in, or remove the row.')
    return tidy(value).strip()


def sample(examples: Iterable[Any], name: str, options: Options, content: Callable[[Any], Any] = lambda x: x) -> Data:
    """`--limit` examples at random, since sets are often sorted by kind. A larger limit has those of a smaller."""
    everything = list(examples)
    if not everything:
        raise CoLMLMError(f"{name} has no example to measure. Check --data.")
    order = list(range(len(everything)))
    random.Random(options.seed).shuffle(order)
    chosen = [everything[index] for index in sorted(order[: options.limit])]
    description = {
        "name": name,
        "rows": len(everything),
        "sample": len(chosen),
        "digest": digest(list(map(content, chosen))),
    }
    return Data(chosen, description)
