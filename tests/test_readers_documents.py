"""Markdown, HTML, Word and PDF."""

import zipfile
from pathlib import Path

import docx
import pypdf
import pytest
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import find_sources, read_documents

TEXT = "# Staff\n\nMira was born in Tarvik.\n\n## People\n\n- One\n\n- Name: Mira Oxley; Town: Tarvik.\n- Name: Jon."


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None):
    if content is not None:
        Path(name).write_text(content, encoding="utf-8")
    (document,) = read_documents(name)
    return document


def add_table(document, rows):
    table = document.add_table(len(rows), len(rows[0]))
    for row, values in zip(table.rows, rows, strict=True):
        for cell, value in zip(row.cells, values, strict=True):
            cell.text = value
    return table


def test_markdown_html_and_word_give_the_same_text():
    markdown = read(
        "a.md",
        "---\nlayout: post\n---\nStaff\n=====\n\nMira was born in Tarvik.\n\nPeople\n---\n\n- One\n\n"
        "| Name | Town |\n|--|--|\n| **Mira** Oxley | [Tarvik](t.html) |\n| Jon | |",
    )
    html = read(
        "a.html",
        "<title>Staff | Acme</title><nav><a href=/>Home</a></nav><script>x()</script><h1>Staff</h1>"
        "<p>Mira was <b>born</b> in <a href=t>Tarvik</a>.<h2>People</h2><ul><li><a href=o>One</a></ul><!-- no -->"
        "<table><tr><th>Name<th>Town<tr><td>Mira<br>Oxley<td>Tarvik<tr><td>Jon<td></table><footer>© Acme</footer>",
    )
    word = docx.Document()
    word.add_heading("Staff", 0)
    word.add_paragraph("Mira was born in Tarvik.")
    word.add_heading("People", 2)
    word.add_paragraph("One", "List Bullet")
    add_table(word, [["Name", "Town"], ["Mira Oxley", "Tarvik"], ["Jon", ""]])
    word.save("a.docx")
    for document in (markdown, html, read("a.docx")):
        assert (document.title, document.text, document.metadata) == ("Staff", TEXT, {"source": document.id})


@pytest.mark.parametrize(
    ("content", "title", "text"),
    [
        ("---\nTitle: 'Rules: 2024'\n---\n\nBook early.", "Rules: 2024", "Book early."),
        ("---\nJust a thought\n\n---\nMore.", "my notes", None),
        ("```\nA\n===\n| a | b |\n|--|--|\n| 1 | 2 |\n```", "my notes", None),
    ],
)
def test_front_matter_and_code(content, title, text):
    document = read("my_notes.md", content)
    assert (document.title, document.text) == (title, text or content)


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<p>Born in 1961.", "Born in 1961."),
        ("<header>By Ann</header><aside>snake_case * 10<sup>2</sup></aside>", "By Ann\n\nsnake_case * 10^2"),
        (
            "<table><tr><th colspan=2>Mira<tr><th>Born<td>1961<tr><th>Job<td>Judge",
            "- Mira.\n- Born: 1961.\n- Job: Judge.",
        ),
        (
            "<table><tr><th rowspan=2>Town<th colspan=2>People<tr><th>Then<th>Now"
            "<tr><td rowspan=2>Oslo<td>1<td>2<tr><td>3<td>4",
            "- Town: Oslo; People Then: 1; People Now: 2.\n- Town: Oslo; People Then: 3; People Now: 4.",
        ),
        ("<table><tr><td><h2>News</h2><td><table><tr><td>A<td>B<tr><td>1<td>2</table>", "## News\n\n- A: 1; B: 2."),
    ],
)
def test_html_loses_nothing(html, text):
    assert read("a.html", html).text == text


def test_word_tracked_changes_content_controls_and_forms():
    word = docx.Document()
    xml = (
        f"<w:sdt {docx.oxml.ns.nsdecls('w')}><w:sdtContent><w:p><w:r><w:t>Born:</w:t></w:r>"
        "<w:del><w:r><w:delText>1960</w:delText></w:r></w:del><w:ins><w:r><w:t>1961</w:t></w:r></w:ins>"
        "</w:p></w:sdtContent></w:sdt>"
    )
    word.element.body.insert(0, docx.oxml.parse_xml(xml))
    for row in add_table(word, [["Name", "Mira"], ["Job", "Judge"]]).rows:
        row.cells[0].paragraphs[0].runs[0].bold = True
    word.save("a.docx")
    assert read("a.docx").text == "Born:1961\n\n- Name: Mira.\n- Job: Judge."


def test_an_archive_is_refused_by_its_unpacked_size(monkeypatch):
    monkeypatch.setattr("colmlm_hf.indexing.readers.files.MAX_FILE_BYTES", 100_000)
    with zipfile.ZipFile("a.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * 200_000)
    with pytest.raises(CoLMLMError, match="holds over 100,000 bytes"):
        read("a.docx")


def write_pdf(pages, title="untitled", password=None):
    def entries(**values):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in values.items()})

    writer = pypdf.PdfWriter()
    font = entries(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(300, 300), ContentStream(None, writer)
        page[NameObject("/Resources")] = entries(Font=entries(F1=font))
        content.set_data(f"BT /F1 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    writer.add_metadata({"/Title": title})
    if password:
        writer.encrypt(password)
    writer.write("the_report.pdf")
    return "the_report.pdf"


def test_pdf_pages_are_kept_apart_and_parsed_once(caplog, monkeypatch):
    (source,) = find_sources(write_pdf(["", "Born in 1961.", "Died in 2020."])).sources
    (document,) = source.documents()
    assert (document.title, document.text) == ("the report", "\n\n\fBorn in 1961.\n\n\fDied in 2020.")
    assert document.metadata == {"source": "the_report.pdf", "pages": 3}
    with monkeypatch.context() as patch:
        patch.delattr("pypdf.PdfReader")
        assert list(source.documents()) == [document]
    assert caplog.text.count("no text on 1 of 3 pages (1)") == 1
    write_pdf(["Changed."], title="Annual report")
    assert [(one.title, one.text) for one in source.documents()] == [("Annual report", "Changed.")]


def test_a_scan_and_a_locked_pdf_are_named():
    with pytest.raises(CoLMLMError, match=r"the_report\.pdf has no text, so it is probably a scan\. Run OCR"):
        read(write_pdf(["", ""]))
    with pytest.raises(CoLMLMError, match="is encrypted"):
        read(write_pdf(["A"], password="secret"))
