"""Stand-ins with the layout of the paper's release: a plain checkpoint, and an index beside its values."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import faiss
import numpy as np
import pytest
from helpers import DOCUMENTS, contents_of, make_plain, run_python

from colmlm_hf import CoLMLMForCausalLM, KnowledgeBase
from colmlm_hf.corpus.markup import CONTROL_TOKENS
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import question_queries

QUESTION, COUNT, COPIES = "Who designed it?", 2600, 300
SOURCE = "<urn:uuid:1_fact_2>"  # which has the keys nearest to the question


def entry_id(number):
    return f"{SOURCE}_fact{number - 2000}" if 2000 <= number < 2000 + COPIES else f"35_{number // 4}_fact{number % 4}"


@pytest.fixture
def released(tmp_path):
    plain, tokenizer = make_plain(tie_word_embeddings=True)
    tokenizer.add_special_tokens({"extra_special_tokens": list(CONTROL_TOKENS)})
    plain.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (plain, tokenizer):
        part.save_pretrained(tmp_path / "model")
    return CoLMLMForCausalLM.from_pretrained(tmp_path / "model"), tokenizer


def write_index(folder, released, ids="txt", kind="OPQ8,IVF16,PQ8x4", metric=faiss.METRIC_INNER_PRODUCT):
    (query,) = question_queries(*released, KeyRecipe(), [QUESTION])
    keys = np.random.default_rng(0).normal(size=(COUNT, len(query))).astype("f")
    keys[2000 : 2000 + COPIES] = query + 0.02 * keys[2000 : 2000 + COPIES]
    keys[7] = query + 0.1 * keys[7]
    faiss.normalize_L2(keys)
    index = faiss.index_factory(len(query), kind, metric)
    if "OPQ" in kind:
        faiss.downcast_VectorTransform(index.chain.at(0)).niter = 1
    index.train(keys)
    index.add(keys)
    folder.mkdir()
    faiss.write_index(index, str(folder / "faiss.index"))
    with (
        closing(sqlite3.connect(folder / ("entries.db" if ids == "txt" else "fineweb_with_fullwiki_entries.db"))) as db,
        db,
    ):
        db.execute("CREATE TABLE entries (entry_id TEXT PRIMARY KEY, data TEXT NOT NULL)")
        rows = [(entry_id(n), json.dumps({"id": entry_id(n), "fact_span": f" value {n}"})) for n in range(COUNT)]
        db.executemany("INSERT INTO entries VALUES (?, ?)", rows)
    if ids == "txt":
        (folder / "faiss_id_to_entry_id.txt").write_text("".join(entry_id(n) + "\n" for n in range(COUNT)))
    else:
        with closing(sqlite3.connect(folder / "faiss_id_to_entry_id.db")) as db, db:
            db.execute('CREATE TABLE "id map" (entry TEXT, faiss INTEGER PRIMARY KEY)')
            db.executemany('INSERT INTO "id map" VALUES (?, ?)', [(entry_id(n), n) for n in range(COUNT)])
    return keys @ query


@pytest.fixture
def base(tmp_path, released):
    write_index(tmp_path / "index", released)
    return KnowledgeBase.import_index(tmp_path / "index", tmp_path / "kb", *released)


@pytest.mark.parametrize("ids", ["txt", "db"])
@pytest.mark.parametrize("metric", [faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2])
def test_either_layout_and_metric_gives_the_values_with_their_cosines(tmp_path, released, colmlm, ids, metric):
    cosines = write_index(tmp_path / "index", released, ids, "IVF16,Flat", metric)
    (info,) = colmlm(
        "kb", "import", tmp_path / "index", "--kb", tmp_path / "kb", "--model", tmp_path / "model", "--json"
    ).rows
    found = colmlm("kb", "search", QUESTION, "--kb", tmp_path / "kb", "-k", 3, "--json").rows
    best = np.argsort(-cosines)[:3]
    assert info["facts"] == COUNT and [(one["fact_id"], one["value"]) for one in found] == [
        (n + 1, f" value {n}") for n in best
    ]
    assert [one["score"] for one in found] == pytest.approx(cosines[best], abs=1e-4)
    assert found[0]["document_id"] == SOURCE and found[0]["approximate"]
    listed = colmlm("kb", "list", "--kb", tmp_path / "kb", "--json").rows
    assert [one["metadata"]["entry_id"] for one in listed] == list(map(entry_id, range(COUNT)))
    assert "which has no sentence" in colmlm("ask", QUESTION, "--kb", tmp_path / "kb").out


def test_the_index_stays_where_it_is_mapped_and_unchanged(tmp_path, base, released):
    before = contents_of(tmp_path / "index")
    assert released[0].ask(QUESTION, base).lookups[0].document_id == SOURCE
    assert base.delete(document_id=SOURCE) == COPIES and len(base) == COUNT - COPIES
    assert base.search(QUESTION, 5)[0].value == " value 7"  # all 300 nearer ones are hidden
    assert base.edit(8, "Voss").edited and released[0].ask(QUESTION, base.folder, 0).answer == "Voss"
    assert base.delete(8) == 1 and 8 not in [
        one.fact_id for one in KnowledgeBase.from_pretrained(base.folder).search(QUESTION)
    ]
    assert [one.fact_id for one in base.list_facts("35_1")] == [5, 6, 7]
    assert contents_of(tmp_path / "index") == before
    assert not any(b"value 2" in data for data in contents_of(base.folder).values())
    if (maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path / "index/faiss.index") in maps.read_text()


def test_a_search_ends_when_nearly_all_is_hidden(base):
    base.delete(range(3, COUNT + 1))
    assert sorted(one.fact_id for one in base.search(QUESTION, 5)) == [1, 2]
    with pytest.raises(CoLMLMError, match="no fact 3"):
        base.delete([1, 3])
    assert len(base) == 2


def test_a_value_is_spliced_with_its_own_space(base, released):
    model, tokenizer = released
    options = {"lookup": "force", "retrieval_threshold": -1, "max_new_tokens": 1, "return_dict_in_generate": True}
    out = model.generate(**tokenizer("It is", return_tensors="pt"), knowledge_base=base, **options)
    assert f"It is<FACT>{out.lookups[0][0].value}</FACT>" in tokenizer.decode(out.sequences_with_facts[0])


def test_own_documents_go_beside_it_and_compaction_keeps_the_changes(base):
    base.delete(1)
    base.add_documents(DOCUMENTS)
    assert base.list_facts("viaduct")[0].fact_id > COUNT
    assert any(one.sentence for one in base.search(QUESTION, COUNT))
    base.delete(document_id="orlan")
    base.compact()
    assert len(KnowledgeBase.from_pretrained(base.folder)) == COUNT - 1 + 4 and base.verify().ok
    for job in (lambda: base.forget(QUESTION), lambda: base.save_pretrained("copy"), lambda: base.rekey(respan=True)):
        with pytest.raises(CoLMLMError, match="values but no documents"):
            job()


def test_remote_code_reads_it_too(tmp_path, base, released):
    released[0].save_pretrained(tmp_path / "exported")
    code = 'import sys; sys.modules["colmlm_hf"] = None; from transformers import AutoModelForCausalLM as Auto\n'
    code += f"print(Auto.from_pretrained('exported', trust_remote_code=True).ask({QUESTION!r}, 'kb').answer)"
    assert run_python(code, cwd=tmp_path, HF_MODULES_CACHE=tmp_path) == released[0].ask(QUESTION, base).answer + "\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("faiss.index", None, "has none"),
        ("faiss.index", b"Ix", "missing or damaged"),
        ("faiss_id_to_entry_id.txt", b"a_fact0\n", "1 lines for 2,600 keys"),
        ("faiss_id_to_entry_id.txt", b"a_fact0\n" * COUNT, "are not those of"),
        ("entries.db", b"no database" * 100, "Download it again"),
        ("other_entries.db", b"", "has several"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_download_is_named_and_leaves_no_base(tmp_path, released, name, content, message):
    write_index(tmp_path / "index", released, kind="Flat")
    (tmp_path / "index" / name).unlink() if content is None else (tmp_path / "index" / name).write_bytes(content)
    with pytest.raises(CoLMLMError, match=message):
        KnowledgeBase.import_index(tmp_path / "index", tmp_path / "kb", *released)
    assert not (tmp_path / "kb").exists()


def test_a_file_that_changes_afterwards_is_a_message_and_not_a_crash(tmp_path, base):
    base.search(QUESTION)
    os.truncate(tmp_path / "index/faiss.index", 100)
    with pytest.raises(CoLMLMError, match="moved or changed"):
        base.search(QUESTION)


def test_an_index_of_another_size_is_refused(tmp_path, released):
    write_index(tmp_path / "index", released, kind="Flat")
    with pytest.raises(CoLMLMError, match="keys of 32 numbers"):
        KnowledgeBase.import_index(tmp_path / "index", tmp_path / "kb", *CoLMLMForCausalLM.from_architecture("tiny"))
