"""CSV, TSV, Excel and Parquet."""

import csv
import datetime
import io
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import ReadOptions, read_documents, read_items

CLEAN = 'id,Name,Birthplace,Born\n7,Zoë Oxley,"Tarvik, Norway",1961-03-04\n8,Jon Tal,,1970-11-23\n'
EXPECTED = [
    (
        "7",
        "Zoë Oxley",
        "Name: Zoë Oxley; Birthplace: Tarvik, Norway; Born: 1961-03-04.",
        ["Zoë Oxley", "Tarvik, Norway", "1961-03-04"],
    ),
    ("8", "Jon Tal", "Name: Jon Tal; Born: 1970-11-23.", ["Jon Tal", "1970-11-23"]),
]
TYPED = [
    {"id": 7.0, "Name": "Zoë Oxley", "Birthplace": "Tarvik, Norway", "Born": datetime.datetime(1961, 3, 4)},
    {"id": 8.0, "Name": "Jon Tal", "Birthplace": None, "Born": datetime.datetime(1970, 11, 23)},
]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content=None, name="a.csv", **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [
        (one.id, one.title, one.text, one.facts and [one.text[fact.start : fact.end] for fact in one.facts])
        for one in read_documents(Path(name), ReadOptions(**options))
    ]


SAVED = {
    "clean": CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "double-spaced": CLEAN.replace("\n", "\r\r\n"),
    "title": "Staff,,,\n,,,\n" + CLEAN + ",,,\n",
    "export details": "Name,Staff list\nExported,2024-01-31,by Ann\n\n" + CLEAN,
    "group names": "Person,,Birth,\n" + CLEAN,
    "semicolons": "Staff, 2024\n" + CLEAN.replace(",", ";").replace('"Tarvik; Norway"', "Tarvik, Norway"),
    "sep line": "sep=:\n" + CLEAN.replace(",", ":").replace(": Norway", ", Norway"),
    "pandas": CLEAN.replace("id,", ",id,").replace("\n7,", "\n0,7.0,").replace("\n8,", "\n1,8.0,"),
    "joined exports": CLEAN.replace("\n8", "\nid,Name,Birthplace,Born\n8"),
    "row of dashes": CLEAN.replace("\n7", "\n,-,-,-\n7"),
    "placeholders": CLEAN.replace(",,", ",#N/A,"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(way):
    assert read(SAVED[way]) == EXPECTED


def test_typed_formats_read_as_the_csv_does():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(TYPED), "a.parquet")
    book = openpyxl.Workbook()
    for row in [["Staff"], [], list(TYPED[0]), *(list(row.values()) for row in TYPED)]:
        book.active.append([None, *row])
    book.save("a.xlsx")
    rows = [{**row, "Born": str(row["Born"].date())} for row in TYPED]
    assert read(name="a.parquet") == read(name="a.xlsx") == read(json.dumps(rows), "a.json") == EXPECTED


def test_each_visible_sheet_is_its_own_table(caplog):
    book = openpyxl.Workbook()
    sheets = {
        "Notes": [["Text"], ["Mira sails."]],
        "Towns": [["Town", "Share", "Zip"], ["Tarvik", 0.07, 501]],
        "Old": [["Text"], ["Wrong."]],
    }
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book["Towns"]["B2"].number_format, book["Towns"]["C2"].number_format = "0%", "00000"
    book["Old"].sheet_state = "hidden"
    book.save("a.xlsx")
    assert [(one.title, one.text, one.metadata) for one in read_documents("a.xlsx")] == [
        ("", "Mira sails.", {"source": "a.xlsx", "sheet": "Notes"}),
        ("Tarvik", "Town: Tarvik; Share: 7%; Zip: 00501.", {"source": "a.xlsx", "sheet": "Towns"}),
    ]
    assert 'hidden sheet "Old"' in caplog.text


def test_questions_from_excel_and_parquet():
    book = openpyxl.Workbook()
    for row in (["Quiz"], ["No", "QUESTION"], [1, "Who?"]):
        book.active.append(row)
    book.save("q.xlsx")
    pyarrow.parquet.write_table(pyarrow.table({"Prompt": ["Who?"]}), "q.parquet")
    assert read_items(Path("q.xlsx"), "question") == read_items(Path("q.parquet"), "question") == ["Who?"]


def test_a_parquet_corpus_keeps_its_facts():
    rows = [{"id": "a", "text": "In\xa0Oslo", "facts": [{"start": 3, "end": 7}]}, {"id": "b", "text": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert read(name="a.parquet") == [("a", "", "In\xa0Oslo", ["Oslo"]), ("b", "", "", None)]


def test_columns_by_name_or_by_option(caplog):
    table = 'SKU,Name,Title,Body\nk1,Ann,Kettles,"It boils.\nFast."\n'
    assert read(table)[0][1:] == ("Kettles", "It boils.\nFast.", None)
    assert '"Body" is taken as the text, and "SKU", "Name" left out' in caplog.text
    assert read(text_column="title", title_column="NAME", id_column="sku") == [("k1", "Ann", "Kettles", None)]
    assert read(text_column="")[0][1:3] == ("Ann", "SKU: k1; Name: Ann; Title: Kettles; Body: It boils. Fast.")
    assert read("id,text\n1,A\n", id_column="")[0][0] != "1"
    with pytest.raises(CoLMLMError, match=r'line 2: no "story" among the fields "id", "text".*--text-column'):
        read(text_column="story")


def test_long_cells_get_spans_by_rule_and_nested_ones_keep_their_names():
    notes = "she moved to the coast in 1984 and stayed there for good, as far as anyone knows."
    row = {"age": 64, "person": "Mira", "home": {"town": "Tarvik"}, "speaks": ["Sami", "Thai"], "notes": notes}
    ((_, title, text, values),) = read(json.dumps([row]), "a.json")
    assert (title, text) == ("Mira", f"age: 64; person: Mira; home town: Tarvik; speaks: Sami, Thai; notes: {notes}")
    assert values == ["64", "Mira", "Tarvik", "Sami", "Thai", "1984"]


@pytest.mark.parametrize(
    ("table", "first"),
    [
        ("Column,Type\nid,int\nname,text\n", "Column: id; Type: int."),
        ("Country,2020,2021\nNorway,5.3,5.4\n", "Country: Norway; 2020: 5.3; 2021: 5.4."),
        ("Town,Mayor,\nTarvik,Ann,retired\nOslo,Jon,new\n", "Town: Tarvik; Mayor: Ann; Column 3: retired."),
        ("Town;Area\nTarvik;1,5\nOslo;2,5\n", "Town: Tarvik; Area: 1,5."),
        ("text\nOne; two\nThree; four\n", "One; two"),
        ("id,text\n1," + "long " * 40_000 + "end\n", "long " * 40_000 + "end"),
    ],
    ids=lambda text: text[:20],
)
def test_data_is_not_taken_for_the_header(table, first):
    assert read(table)[0][2] == first


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,text\n1,Fine\n2,Oslo, Norway, Europe\n", "line 3 has 4 cells, but the header has 2"),
        ('id,text\n1,"Open\n2,Next\n', "line 2: the row cannot be read"),
        ("Name,Town,Town\nA,B,C\n", 'several columns are named "Town"'),
        ("Mira,Tarvik,1961\nJon,Oslo,1970\n", "line 1 looks like data"),
        ("Text,TEXT\nA,B\n", '"Text", "TEXT" could each be the text. Choose one with --text-column'),
        ("id,text\n", "has no text in any row"),
    ],
)
def test_an_ambiguous_table_is_named(table, message):
    with pytest.raises(CoLMLMError, match=message):
        read(table)


WORDS = st.text("abéZ€7,;|\"'", min_size=1, max_size=6).map("x{}".format)
CELLS = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)


@seed(0)
@settings(max_examples=200, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(CELLS, CELLS | st.just(""), CELLS | st.just("")), min_size=1, max_size=6),
    header=st.sampled_from([["Name", "Town", "Job"], ["Person", "Town", "Job"]]),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.sampled_from([[], [["Staff list"]], [["Staff", "", ""], []], [["Exported", "2024-01-31"], []]]),
    blank=st.sampled_from([[], [[]], [["", "", ""]]]),
)
def test_any_table_gives_back_its_cells(rows, header, separator, encoding, newline, quoting, above, blank):
    saved = io.StringIO()
    writer = csv.writer(saved, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows([*above, header, *(line for row in rows for line in (*blank, row))])
    found = read(saved.getvalue().encode(encoding))
    assert [(title, text, values) for _, title, text, values in found] == [
        (
            row[0],
            "; ".join(f"{name}: {cell}" for name, cell in zip(header, row, strict=True) if cell) + ".",
            [cell for cell in row if cell],
        )
        for row in rows
    ]
