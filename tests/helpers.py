"""Small models, and a slow transcription of the method to compare the real loop with."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from colmlm_hf import CoLMLMForCausalLM
from colmlm_hf.modeling.keys import KeyRecipe, distinct_tokens

ROOT = Path(__file__).parent.parent
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}


def row(id, title, marked):
    """A corpus row from text with its spans in [brackets]."""
    text, facts = "", []
    for index, part in enumerate(marked.replace("]", "[").split("[")):
        if index % 2:
            facts.append({"start": len(text), "end": len(text) + len(part), "question": f"What is {id} {index}?"})
        text += part
    return {"id": id, "title": title, "text": text, "facts": facts}


DOCUMENTS = [
    row("orlan", "Tessa Orlan", "She was born in [Marrowgate] in [1961]. She founded [the Lantern Quartet] in [1988]."),
    row("viaduct", "Brennick Viaduct", "It was designed by [Henrietta Voss]. It is [412 metres] long."),
    row("kettle", "", "The kettle costs [$64], and its warranty lasts [30 months]."),
]
PROMPTS = ["Hi", "She was born in", "The viaduct was designed by someone who", "It costs", "Tessa Orlan founded the"]


def make_tokenizer(texts=None):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts or [document["text"] for document in DOCUMENTS], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def make_plain(model_type="llama", **overrides):
    tokenizer = make_tokenizer()
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **{**SHAPE, **ids, "vocab_size": len(tokenizer), **overrides})
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval(), tokenizer


def make_model(seed=0, recipe="paper", **overrides):
    """Random weights, with `<FACT>` likely enough that greedy decoding looks up every few tokens."""
    torch.manual_seed(seed)
    options = {**SHAPE, "tie_word_embeddings": False, **overrides}
    model, tokenizer = CoLMLMForCausalLM.from_architecture("tiny", make_tokenizer(), **options)
    model.lm_head.weight.data[model.config.fact_token_id] *= 8
    model._set_key_recipe(KeyRecipe.named(recipe))
    if model.pooling is not None:
        model.pooling.fit(model.get_input_embeddings(), [distinct_tokens(tokenizer, one["text"]) for one in DOCUMENTS])
    return model, tokenizer


def with_random_ranker(model):
    torch.manual_seed(0)
    tables = {name: torch.randn_like(table) / 8 for name, table in model.ranker.state_dict().items()}
    model.ranker.load_state_dict({**tables, "spread": torch.ones_like(tables["spread"])})
    return model


def stored_keys(kb):
    with closing(sqlite3.connect(kb.folder / "facts.sqlite")) as db:
        rows = db.execute("SELECT fact, vector FROM live_keys ORDER BY fact").fetchall()
    return {fact_id: np.frombuffer(blob, "<f2").astype(np.float32) for fact_id, blob in rows}


@torch.no_grad()
def naive_generate(model, tokenizer, kb, prompt, max_new_tokens, threshold, force=False, penalty=1.0):
    """The paper's decoding for one row, with no cache and no FAISS. Returns visible ids, the stream, and fact ids."""
    fact, fact_end, question = model.config.control_ids
    keys, values = stored_keys(kb), {one.fact_id: one.value for one in kb.list_facts()}
    stream = tokenizer(prompt)["input_ids"]
    visible, new, found, banned = list(stream), 0, [], False
    while new < max_new_tokens:
        logits = model(torch.tensor([stream])).logits[0, -1]
        seen = list(set(visible))
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        logits[[fact_end, question, *([fact] if banned else [])]] = -torch.inf
        token = fact if force else int(logits.argmax())
        force, banned = False, token == fact
        if token == fact:
            state = model(torch.tensor([[*stream, fact]])).last_hidden_state[0, -1]
            scores = {fact_id: float(key @ (state / state.norm()).numpy()) for fact_id, key in keys.items()}
            best = max(scores, key=scores.get)
            found.append(best if scores[best] >= threshold else None)
            if found[-1]:
                last = tokenizer.decode(visible)[-1]
                space = "" if last.isspace() or last in "([{/$#-" else " "
                stream += [fact, *tokenizer(space + values[best])["input_ids"], fact_end]
            continue
        stream.append(token)
        visible.append(token)
        new += 1
        if token == tokenizer.eos_token_id:
            break
    return visible, stream, found


def as_json(results):
    return json.loads(json.dumps(results))


def about(results):
    """Equal to the same results with scores a little off: their last bits depend on the processor and the batch."""
    return json.loads(json.dumps(results), parse_float=lambda text: pytest.approx(float(text), rel=1e-5, abs=5e-4))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(one) + "\n" for one in rows), encoding="utf-8")
    return path


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def run_python(code, *arguments, cwd=None, **environment):
    """Run `code` in a new process, and return what it printed."""
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    return call(sys.executable, "-c", code, *arguments, cwd=cwd, env=environment, stdin=subprocess.DEVNULL)


def snippet(repository, revision="main"):
    """The first Python block of a published card."""
    return repository.files(revision)["README.md"].decode().partition("```python\n")[2].partition("```")[0]


def contents_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
