"""Folders, globs, rows and data sets."""

import itertools
import os
from pathlib import Path

import datasets
import pytest

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import ReadOptions, find_sources, read_documents

ROWS = [{"id": 1, "Content": "Mira sails."}, {"id": 2, "Content": "Jon paints."}]
TEXTS = ["Mira sails.", "Jon paints."]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = "b.txt a/README.md c/README.md c/photo.png .hidden.txt .git/x.txt ~$b.docx kb/facts.sqlite kb/x.json"
    for path in (Path("docs", name) for name in [*names.split(), "out/x.txt"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("It opened in 1901.")
    Path("docs/c/loop").symlink_to(tmp_path / "docs")
    Path("docs/c/up").symlink_to(tmp_path)
    Path("docs/d.txt").symlink_to("b.txt")
    Path("outside.txt").write_text("Not asked for.")
    Path("empty").mkdir()


def texts(source):
    return [document.text for document in source.documents()]


@pytest.mark.parametrize("inputs", ["docs", Path("docs"), ["docs", "./docs/../docs/b.txt"], "docs/**/*", "docs/**"])
def test_a_folder_or_glob_gives_each_readable_file_once(inputs):
    found = find_sources(inputs, exclude=[Path("docs/out")])
    assert [source.name for source in found.sources] == ["docs/a/README.md", "docs/b.txt", "docs/c/README.md"]
    assert (found.skipped, found.problems) == (["docs/c/photo.png"], [])
    assert found.folders == ([] if "*" in str(inputs) else [Path("docs").resolve()])
    for source in found.sources:
        assert source.single and source.repeatable and source.key == str(source.path) == os.path.realpath(source.name)
        assert [document.id for document in source.documents()] == [source.name]


def test_globs_generators_of_paths_and_odd_names():
    readmes = ["docs/a/README.md", "docs/c/README.md"]
    for inputs in ("docs/**/*.md", "docs/**.md", iter(map(Path, readmes))):
        assert [source.name for source in find_sources(inputs).sources] == readmes
    Path("notes [1].log").write_text("a,b\nx,y")
    assert read_documents("notes [1].log", ReadOptions(format="csv"))[0].text == "a: x; b: y."


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.txt", "Cannot read absent.txt: there is no such file"),
        ("other/notes.txt", "Cannot read other/notes.txt"),
        ("docs/notes", "Cannot read docs/notes"),
        ("docs/*.pdf", "matches no readable file"),
        ("empty", "empty has no readable file"),
        ("docs/kb", "knowledge base's folder"),
        ("docs/c/photo.png", "Cannot read docs/c/photo.png"),
        ("Was Mira born in Tarvik?", 'pass [{"text": ...}]'),
        ("Mira sails. " * 500, 'pass [{"text": ...}]'),
        ("", "A path is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_input_is_a_problem_and_the_others_are_kept(name, message):
    found = find_sources([name, "outside.txt"])
    assert len(found.problems) == 1 and message in found.problems[0]
    assert [source.name for source in found.sources] == ["outside.txt"]


def test_an_unreadable_subfolder_and_a_broken_link_are_problems(monkeypatch):
    def scandir(path, real=os.scandir):
        if path == Path("docs/a"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    Path("docs/e.txt").symlink_to("e.txt")
    monkeypatch.setattr("os.scandir", scandir)
    found = find_sources("docs")
    assert [problem.split(":")[0] for problem in found.problems] == ["Cannot list docs/a", "Cannot read docs/e.txt"]
    assert len(found.sources) == 3


@pytest.mark.parametrize("option", ["text_column", "title_column", "id_column", "split", "subset", "format"])
def test_an_option_that_applies_to_nothing_is_an_error(option):
    with pytest.raises(CoLMLMError, match=f"--{option.replace('_', '-')} is for"):
        find_sources("docs", ReadOptions(**{option: "txt"}))


def test_rows():
    (source,) = find_sources([*ROWS, Document("d", "", "Ann sings.")]).sources
    assert (source.name, source.key, source.repeatable) == ("the documents", None, True)
    assert texts(source) == texts(source) == [*TEXTS, "Ann sings."]
    with pytest.raises(CoLMLMError, match="Document 3: expected an object"):
        read_documents([*ROWS, 3])
    with pytest.raises(CoLMLMError, match="takes a list of documents"):
        find_sources(ROWS[0])


def test_a_generator_is_not_exhausted():
    (source,) = find_sources({"text": str(number)} for number in itertools.count()).sources
    assert not source.repeatable
    assert [document.text for document in itertools.islice(source.documents(), 2)] == ["0", "1"]


def test_data_sets():
    data = datasets.Dataset.from_list(ROWS)
    both = datasets.DatasetDict(train=data.select([0]), test=data)
    for inputs, split, repeatable in [
        (data.with_format("numpy"), None, True),
        (data.to_iterable_dataset(), None, False),
        (datasets.DatasetDict(test=data), None, True),
        (both, "test", True),
    ]:
        (source,) = find_sources(inputs, ReadOptions(split=split)).sources
        assert (texts(source), source.repeatable) == (TEXTS, repeatable)
    with pytest.raises(CoLMLMError, match='the splits "train", "test"'):
        find_sources(both)


@pytest.mark.parametrize("name", ["org/people-v1.5", "hf://datasets/org/people-v1.5"])
def test_a_hub_data_set_is_streamed(monkeypatch, name):
    def load_dataset(path, **options):
        if options != {"name": "en", "split": "train", "revision": None, "streaming": True}:
            raise ConnectionError("No such subset")
        return datasets.Dataset.from_list(ROWS).to_iterable_dataset()

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    (source,) = find_sources(name, ReadOptions(subset="en")).sources
    assert (source.key, texts(source)) == ("hf:org/people-v1.5:en:train", TEXTS)
    assert next(source.documents()).metadata == {"source": "org/people-v1.5"}
    with pytest.raises(CoLMLMError, match="could not be loaded as a data set: No such subset"):
        read_documents(name)
