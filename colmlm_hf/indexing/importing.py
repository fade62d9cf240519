"""Adopting an index in the layout of the paper's release. What is not known about that layout is found out here."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge import copying
from colmlm_hf.knowledge.backend import load_faiss
from colmlm_hf.knowledge.copying import Progress
from colmlm_hf.knowledge.imported import FOLDER, LINES_APART, TABLES, ImportedIndex, open_index, quoted, read_only
from colmlm_hf.knowledge.schema import Inherited
from colmlm_hf.knowledge.store import Store
from colmlm_hf.knowledge.writer import Writer

logger = logging.getLogger(__name__)

RELEASED_MODEL = "lil-lab/CoLMLM-360M-FW"
_INDEX, _IDS = "faiss.index", "faiss_id_to_entry_id"
_NPROBE = 64  # where the index and its settings give none
_SAMPLES = 50


def _only(folder: Path, what: str, paths: list[Path]) -> Path:
    if len(paths) != 1:
        found = f"several: {', '.join(path.name for path in paths)}" if paths else "none"
        raise CoLMLMError(f"An index's folder has one {what}, and {folder} has {found}. Check the download.")
    return paths[0]


def _id_table(path: Path) -> list[str]:
    """The table, the column of FAISS's ids and that of the entries' ids, told by the values of a first row."""
    with read_only(path) as db:
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            rows = db.execute(f"SELECT * FROM {quoted(table)} LIMIT 1")
            row = dict(zip((column[0] for column in rows.description), rows.fetchone() or (), strict=False))
            numbers = [name for name, value in row.items() if isinstance(value, int)]
            entries = [name for name, value in row.items() if isinstance(value, str) and "_fact" in value]
            if len(numbers) == len(entries) == 1:
                query = f"EXPLAIN QUERY PLAN SELECT * FROM {quoted(table)} WHERE {quoted(numbers[0])} = 0"
                if db.execute(query).fetchone()[-1].startswith("SCAN"):
                    raise CoLMLMError(f"{path} would be read whole for each lookup. Index its column {numbers[0]}.")
                return [table, *numbers, *entries]
    raise CoLMLMError(f"{path} has no table of a number and an entry's id, such as 3532547_143839_fact2.")


def _nprobe(folder: Path, index: Any) -> int:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return max(1, int(json.loads((folder / "index_config.json").read_bytes())["nprobe"]))
    ivf = load_faiss().try_extract_index_ivf(index)
    return ivf.nprobe if ivf and ivf.nprobe > 1 else _NPROBE


def discover(source: str | Path) -> tuple[dict[str, Any], int]:
    """The layout, and the dimension of its keys. It needs no model, so a wrong folder is found out quickly."""
    folder = Path(source).expanduser().absolute()
    files = {"index": _only(folder, _INDEX, list(folder.glob(_INDEX)))}
    maps = list(folder.glob(f"{_IDS}.db")) or list(folder.glob(f"{_IDS}.txt"))
    files["ids"] = _only(folder, f"{_IDS}.txt or .db", maps)
    files["values"] = _only(folder, "*entries.db", sorted(folder.glob("*entries.db")))
    faiss, index = load_faiss(), open_index(files["index"])
    if index.metric_type not in (faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2) or not index.ntotal:
        raise CoLMLMError(f"{files['index']} is empty, or measures neither inner products nor L2. Check the download.")
    layout: dict[str, Any] = {part: str(path) for part, path in files.items()}
    layout |= {"sizes": {part: path.stat().st_size for part, path in files.items()}, "nprobe": _nprobe(folder, index)}
    layout |= {"entries": index.ntotal, "last_fact": index.ntotal, "id_table": None}
    if files["ids"].suffix == ".db":
        table, number, _ = layout["id_table"] = _id_table(files["ids"])
        with read_only(files["ids"]) as db:
            (layout["last_fact"],) = db.execute(f"SELECT max({quoted(number)}) + 1 FROM {quoted(table)}").fetchone()
        if layout["last_fact"] < index.ntotal:
            raise CoLMLMError(f"{files['ids']} has fewer ids than the index's {index.ntotal:,}. Download both again.")
    return layout, index.d


def _line_offsets(layout: dict[str, Any], progress: Progress | None) -> Iterator[tuple[int, int]]:
    count = offset = 0
    with Path(layout["ids"]).open("rb") as file:
        for line in file:
            if count % LINES_APART == 0:
                yield count, offset
                if progress:
                    progress(count, layout["entries"])
            if count < layout["entries"] or line.strip():
                count, offset = count + 1, offset + len(line)
    if count != layout["entries"]:
        raise CoLMLMError(f"{layout['ids']} has {count:,} lines for {layout['entries']:,} keys. Download both again.")


def adopt(
    layout: dict[str, Any], dimension: int, folder: Path, model: Any, tokenizer: Any, progress: Progress | None
) -> None:
    """Write an empty base for `model` that also searches the index."""
    from colmlm_hf.indexing.creating import start_base

    if dimension != (size := model.config.text_config.hidden_size):
        raise CoLMLMError(
            f"The index has keys of {dimension} numbers, and this model makes {size}. Give its own model."
        )
    with copying.drafting(folder) as folder:
        draft = start_base(folder, model, tokenizer, "paper", Inherited(last_fact=layout["last_fact"]))
        (folder / FOLDER).mkdir()
        with Store(folder / FOLDER, "rwc").connection() as db:
            db.executescript(f"BEGIN; {TABLES}")
            if not layout["id_table"]:
                db.executemany("INSERT INTO lines VALUES (?, ?)", _line_offsets(layout, progress))
            db.commit()
        imported = ImportedIndex(folder, layout, "ro")
        sampled = range(1, layout["last_fact"] + 1, max(1, layout["last_fact"] // _SAMPLES))
        entries = [fact for fact in sampled if imported.entry_id(fact) is not None]
        if 2 * sum(imported.citation(fact) is not None for fact in entries) <= len(entries):
            raise CoLMLMError(f"The ids in {layout['ids']} are not those of {layout['values']}. Download both again.")
        draft.manifest = replace(draft.manifest, imported=layout)
        copying.finish(draft)


def store_changes(imported: ImportedIndex, writer: Writer, values: Mapping[str, str | None]) -> int:
    changed = imported.change(values)
    writer.change()  # renews the stamp, by which caches tell that the base has changed
    logger.warning("The imported files are never written to, so the old value is hidden, not erased.")
    return changed


def change(imported: ImportedIndex, writer: Writer, values: Mapping[int, str | None]) -> dict[int, str | None]:
    """Correct or hide those facts that are imported, and return the changes to the others."""
    theirs = {fact: imported.citation(fact) for fact in values if fact <= imported.last_fact}
    own = {fact: value for fact, value in values.items() if fact not in theirs}
    with writer.store.reading() as db:
        query = "SELECT 1 FROM facts WHERE id = ?"
        missing = [fact for fact in own if fact >= 2**63 or not db.execute(query, (fact,)).fetchone()]
    if missing := missing + [fact for fact, citation in theirs.items() if citation is None]:
        raise CoLMLMError(f"There is no fact {missing[0]} in the base. `colmlm kb search` shows the ids.")
    if theirs:
        store_changes(imported, writer, {one.metadata["entry_id"]: values[fact] for fact, one in theirs.items() if one})
    return own
