"""A saved model and a base, used where the package cannot be imported, from folders and from a loopback Hub."""

import ast
import json
import sys

import pytest
from helpers import DOCUMENTS, about, as_json, make_model, run_python, with_random_ranker

from colmlm_hf import KnowledgeBase

STRANGER = """
import json, sys
sys.modules["colmlm_hf"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

source, base, copy = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(source)
assert type(model).__module__.startswith("transformers_modules")
options = {"knowledge_base": base, "lookup": "force", "max_new_tokens": 8}
out = model.generate(**tokenizer("It costs", return_tensors="pt"), **options, return_dict_in_generate=True)
(piped,) = pipeline("text-generation", model=source, trust_remote_code=True)("It costs", **options, do_sample=False)
assert piped["generated_text"] == tokenizer.decode(out.sequences[0], skip_special_tokens=True)
print(json.dumps([out.sequences.tolist(), out.lookups, model.ask(["Who?"], base)]))
model.save_pretrained(copy)
try:
    model.from_architecture("tiny")
except ValueError as error:
    print(json.dumps(str(error)))
"""


@pytest.fixture
def saved(tmp_path):
    model, tokenizer = make_model(recipe="starter")
    model.config.retrieval_threshold = -1.0
    with_random_ranker(model).save_pretrained(tmp_path / "colmlm-v0.1")
    kb = KnowledgeBase.create(tmp_path / "kb", model, tokenizer)
    kb.add_documents(DOCUMENTS)
    return model, tokenizer, kb


def test_a_stranger_gets_the_same_cited_answer(tmp_path, saved, hub):
    model, tokenizer, kb = saved
    options = {"knowledge_base": kb, "lookup": "force", "max_new_tokens": 8, "return_dict_in_generate": True}
    out = model.generate(**tokenizer("It costs", return_tensors="pt"), **options)
    assert out.lookups[0][0].sentence
    for arguments in [("colmlm-v0.1", "kb", "again"), ("org/again", "org/kb", "third")]:
        if arguments[0] == "org/again":
            hub.add("org/again", tmp_path / "again")
            kb.push_to_hub("org/kb", model="org/again")
        result, refusal = map(json.loads, run_python(STRANGER, *arguments).splitlines())
        assert as_json(result) == about([out.sequences.tolist(), out.lookups, model.ask(["Who?"], kb)])
        assert refusal.endswith("Install colmlm-hf.")


USER = """
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("org/colmlm-v0.1", trust_remote_code=True)
assert type(model).__module__.startswith("transformers_modules")

from colmlm_hf import KnowledgeBase
from colmlm_hf.modeling.loading import load_model

with pytest.raises(ValueError, match="'org/absent' is not a local folder and could not be downloaded.*Check the name"):
    load_model("org/absent")
with pytest.raises(ValueError, match="knowledge base 'org/absent'"):
    KnowledgeBase.from_pretrained("org/absent")
published = KnowledgeBase.from_pretrained("org/kb")
cached = {path: path.read_bytes() for path in published.folder.rglob("*") if path.is_file()}
before = model.ask("Who?", "org/kb", -1).lookups[0].fact_id
published.edit(before, "Port Ellery")
assert KnowledgeBase.from_pretrained("org/kb").list_facts()[before - 1].value == "Port Ellery"
assert KnowledgeBase.from_pretrained(published.layer).info().edited_facts == 1
published.save_pretrained("copy")
assert KnowledgeBase.from_pretrained("copy").delete(1) == 1
for document in ("orlan", "viaduct", "kettle"):
    published.delete(document_id=document)
assert model.ask("Who?", "org/kb", -1).answer is None
assert cached == {path: path.read_bytes() for path in published.folder.rglob("*") if path.is_file()}

mine = KnowledgeBase.create("mine", model, AutoTokenizer.from_pretrained("org/colmlm-v0.1"))
mine.add_documents([{"text": "It opened in 1907."}], spans="rules")
print(len(published), model.ask("When?", mine).answer, mine.manifest.model, mine.manifest.model_revision)
print(type(mine.load_model()[0]).__module__)
"""


def test_the_package_takes_a_remote_model_and_never_writes_to_a_hub_base(tmp_path, saved, hub):
    commit = saved[0].push_to_hub("org/colmlm-v0.1").commit
    saved[2].push_to_hub("org/kb", model="org/colmlm-v0.1")
    printed = run_python(USER).split()
    assert printed == ["0", "1907", "org/colmlm-v0.1", commit, "colmlm_hf.modeling.model"]


def test_remote_code_imports_only_what_a_stranger_has(tmp_path, saved):
    imported = set()
    for path in (tmp_path / "colmlm-v0.1").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"huggingface_hub", "numpy", "torch", "transformers"}
