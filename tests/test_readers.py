"""Text, JSON, questions, and the limits."""

import gzip
import io
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pyarrow
import pytest

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import ReadOptions, find_sources, read_corpus, read_documents, read_items, read_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
ROWS = [{"id": 7, "title": "Zoë", "text": "Zoë pays €5."}, {"id": 8, "title": "Jon", "text": "Jon sails."}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def zst(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    text = "Café rules\n\nZoë pays €5 – “always”.\n"
    (tmp_path / "a.txt").write_text(text, encoding=encoding, newline=newline)
    line = json.dumps({"id": 1, "text": text}, ensure_ascii=False)
    (tmp_path / "b.JSONL").write_text(f"\n{line}\n", encoding=encoding, newline=newline)
    documents = read_documents([tmp_path / "a.txt", tmp_path / "b.JSONL"])
    assert [(document.title, document.text) for document in documents] == [("Café rules", text), ("", text)]
    assert read_items(tmp_path / "a.txt", "question") == ["Café rules", "Zoë pays €5 – “always”."]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["The kettle costs €64, and it lasts.", "½ cup™", "encoding: cp1252 é", "é"])
def test_short_texts_are_not_misread(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text(text, encoding=encoding)
    assert read_items(tmp_path / "a.txt", "question") == [text]


def test_a_heading_copied_from_a_web_page_is_the_title(tmp_path):
    (tmp_path / "a.md").write_text("#\xa0Travel\xa0policy\nBook early.", encoding="utf-8")
    assert read_documents([tmp_path / "a.md"])[0].title == "Travel policy"


@pytest.mark.parametrize("encoding", [*ENCODINGS, "utf-16-be"])
@pytest.mark.parametrize("padding", range(60, 66))
def test_blocks_cut_no_character_or_line_end(monkeypatch, encoding, padding):
    monkeypatch.setattr("colmlm_hf.indexing.readers.text._BLOCK_BYTES", 64)
    text = "a" * padding + "\n" + ("Zoë €5\n" if encoding == "cp1252" else "Zoë 知識 👩‍🔧\n") * 40
    saved = ("\ufeff" * (encoding == "utf-16-be") + text).replace("\n", "\r\n")
    assert read_text(save("a.txt", saved.encode(encoding))) == text


def test_a_late_bad_byte_is_named_with_its_line(monkeypatch):
    monkeypatch.setattr("colmlm_hf.indexing.readers.text._BLOCK_BYTES", 64)
    with pytest.raises(CoLMLMError, match="line 51 is not text in utf_8"):
        read_text(save("a.txt", "Zoë pays\n".encode() * 50 + b"Zo\xeb pays\n"))


def test_the_encoding_option():
    path = save("a.txt", "Мира из Тарвика.".encode("cp1251"))
    assert read_documents(path, ReadOptions(encoding="cp1251"))[0].text == "Мира из Тарвика."
    assert read_items(path, "question", "cp1251") == ["Мира из Тарвика."]
    with pytest.raises(CoLMLMError, match="no encoding 'klingon'"):
        find_sources(path, ReadOptions(encoding="klingon"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 2, "data": ROWS})),
        ("a.json", LINES),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.ndjson", LINES.replace("7", "7.0").replace("8", '"8"')),
        ("a.jsonl", LINES.replace('"id"', '"ID"').replace('"text"', '"Body"').replace('"title"', '"Name"')),
        ("a.jsonl", LINES.replace("ë", "e\u0308").replace("Jon s", "Jon\xa0s")),
        ("a.jsonl.gz", gzip.compress(LINES.encode("utf-16"))),
        ("a.jsonl.zst", b"".join(zst(line) for line in LINES.encode("cp1252").splitlines(keepends=True))),
        ("a.json.gz", gzip.compress(LINES.encode())),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_layouts_of_json_give_the_same_documents(name, content):
    found = [(one.id, one.title, one.text, one.metadata) for one in read_documents(save(name, content))]
    assert found == [(str(row["id"]), row["title"], row["text"], {"source": name}) for row in ROWS]


def test_a_row_with_facts_keeps_its_text():
    row = {"text": "Zoe\u0308\r\nlives\xa0in Oslo", "facts": [{"start": 15, "end": 19}], "metadata": {"year": 1}}
    (document,) = read_documents(save("a.json", json.dumps(row, indent=1)))
    assert document.text[document.facts[0].start : document.facts[0].end] == "Oslo"
    assert document.metadata == {"source": "a.json", "year": 1}
    assert read_corpus(save("a.jsonl", json.dumps(row)))[0].text == document.text == row["text"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "Fine."}\n\n{"text": "cut\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "Fine."}\n{"note": "B"}\n', 'a.jsonl, line 2: no "text"'),
        ("a.jsonl", '{"note": "B"}\n{"text": "Fine."}\n', 'a.jsonl, line 1: no "text"'),
        ("a.jsonl", '{"id": 1, "title": "A"}', 'line 1: no "text"'),
        ("a.jsonl", '{"text": null}', 'line 1: no "text"'),
        ("a.jsonl", '{"body": "A", "content": "B"}', '"body", "content" could each be the text'),
        ("a.jsonl", '{"text": "\\ud800"}', "not valid Unicode"),
        ("a.json", '[\n{"text": "A"},\n]', "a.json, line 3: not valid JSON"),
        ("a.json", '[{"text": "A"}, 3]', "a.json, item 2: expected an object"),
        ("a.json", '{"a": [{"text": "A"}], "b": [{"text": "B"}]}', 'several lists of rows: "a", "b"'),
        ("a.json", "[" * 100_000, "cannot be read"),
        ("a.html", "<div>" * 3000 + "A", "cannot be parsed"),
        ("a.json", "[]", "has no text"),
        ("a.txt", " \n", "a.txt has no text"),
        ("a.txt", bytes(range(256)), "is not text"),
        ("a.txt", "A\nB\0", "line 2 has a NUL"),
        ("a.safetensors", "A", "Save it as text"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "damaged"),
        ("a.jsonl.zst", zst(LINES.encode() * 9000)[:-3], "damaged"),
        *((f"a.{suffix}", LINES, "damaged") for suffix in ("pdf", "docx", "xlsx", "parquet", "csv.gz", "csv.zst")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_short_line(name, content, message):
    with pytest.raises(CoLMLMError) as raised:
        read_documents([save(name, content)])
    error = str(raised.value)
    assert message in error and name in error and len(error) < 400 and "\n" not in error


def test_compression_bombs_are_refused_early(monkeypatch):
    monkeypatch.setattr("colmlm_hf.indexing.readers.text.MAX_LINE_CHARACTERS", 2_000_000)
    bomb = gzip.compress(b"a" * 10_000_000) * 10_000
    with pytest.raises(CoLMLMError, match="line 1 has over 2,000,000 characters"):
        read_documents(save("a.jsonl.gz", bomb))
    with pytest.raises(CoLMLMError, match="over 20,000,000 characters"):
        read_documents(save("a.txt.gz", bomb))
    with pytest.raises(CoLMLMError, match="is blank for over"):
        read_documents(save("b.jsonl.gz", gzip.compress((b" " * 99 + b"\n") * 100_000) * 100))


def test_a_file_over_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr("colmlm_hf.indexing.readers.files.MAX_FILE_BYTES", 10)
    with pytest.raises(CoLMLMError, match="holds over 10 bytes"):
        read_documents(save("a.pdf", "not even a PDF"))


def test_json_lines_stream_in_bounded_memory():
    part = gzip.compress((json.dumps({"text": "word " * 20_000}) + "\n").encode() * 10)
    (source,) = find_sources(save("a.jsonl.gz", part * 30)).sources
    tracemalloc.start()
    count = sum(1 for _ in source.documents())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 300 and peak < 12_000_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.txt", "Who, then?\n\n Où? \n"),
        ("q.jsonl", '{"Question": "Who, then?"}\n{"prompt": "Où?"}'),
        ("q.json", '["Who, then?", "Où?"]'),
        ("q.txt", '[\n {"question": "Who, then?", "prompt": "No"},\n {"question": "Où?"}\n]'),
        ("q.json", '{"questions": ["Who, then?", "Où?"]}'),
        ("q.csv", "QUESTION\r\nWho, then?\r\nOù?\r\n".encode("cp1252")),
        ("q.csv", 'Quiz\nquestion\n"Who, then?"\nOù?'),
        ("q.csv", "Quiz;\n;\nid;Question \n1;Who, then?\n;\n2;Où?\n".encode("utf-8-sig")),
        ("q.tsv", "Prompt\tanswer\nWho, then?\t\nOù?\tOslo".encode("utf-16")),
    ],
)
def test_questions_are_the_same_however_they_were_saved(name, content):
    assert read_items(save(name, content), "question") == ["Who, then?", "Où?"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.jsonl", '{"body": "A"}', 'line 1: no "question"'),
        ("q.csv", "id,question\n1,Who?\n2,\n", 'line 3: "question" is empty'),
        ("q.txt", "\n", "is empty"),
    ],
)
def test_bad_questions(name, content, message):
    with pytest.raises(CoLMLMError, match=message):
        read_items(save(name, content), "question")


def test_standard_input(monkeypatch):
    def pipe(text):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))

    pipe(LINES)
    (source,) = find_sources("-", ReadOptions(format="jsonl")).sources
    assert (source.name, source.key, source.repeatable) == ("standard input", None, True)
    assert [[one.id for one in source.documents()] for _ in range(2)] == [["7", "8"]] * 2
    pipe(LINES)
    with pytest.raises(CoLMLMError, match="Give --format jsonl"):
        read_documents("-")
    ids = set()
    for text in ("[1] Who?", "Where?"):
        pipe(text)
        ids.add(read_documents("-")[0].id)
        pipe(text)
        assert read_items(Path("-"), "question") == [text]
    assert len(ids) == 2


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.pdf", "pypdf", "documents"), ("a.html", "bs4", "documents"), ("a.parquet", "pyarrow.parquet", "data")],
)
def test_a_missing_library_names_its_extra(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CoLMLMError, match=rf"colmlm-hf\[{extra}\]"):
        read_documents(save(name, "A"))


def test_importing_the_readers_is_light():
    heavy = "{'torch', 'pyarrow', 'datasets', 'pypdf', 'openpyxl', 'docx', 'bs4'}"
    code = f"import sys, colmlm_hf.indexing.readers; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
