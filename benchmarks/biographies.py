"""The paper's central claim at small scale: a Co-LMLM keeps facts in its base, and a Standard model in its weights.

python benchmarks/biographies.py WORK [--people N] [--passes N] [--methods NAME...]

Trains each method from the same random weights on the same biographies in the same order, then writes results.json
and biographies.png to WORK and prints tables. Run again, it goes on from the last checkpoint.
"""

import argparse
import json
import math
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from biography_report import plot, table
from measuring import hardware
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from colmlm_hf import KnowledgeBase
from colmlm_hf.corpus.biographies import RELATIONS, SYLLABLES, VALUES_PER_RELATION, Person, invent_people
from colmlm_hf.evaluation.corpora import windows
from colmlm_hf.evaluation.perplexity import document_losses, perplexities
from colmlm_hf.evaluation.query_time import timed_sites
from colmlm_hf.evaluation.system import System
from colmlm_hf.knowledge.reader import is_base
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.pipeline.corpus_files import corpus_row, write_rows
from colmlm_hf.training.arguments import METHODS
from colmlm_hf.training.checkpoints import step_of

BATCH = 32  # documents
PROBED = 500  # people of each group, with a probe for every relation
PROBED_ON_THE_WAY = TIMED = 100
SHAPE = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.04,
    "tie_word_embeddings": True,
}


class Probe(NamedTuple):
    prompt: str
    value: str
    choices: tuple[str, ...]


def make_tokenizer() -> Any:
    """A token for each ordinary word and each value. A name is four syllables, so a new one needs no new token."""
    texts = [text for one in RELATIONS for text in (*one.starts, *one.questions, one.paraphrase, *one.values)]
    words = {*re.findall(r"\w+", " ".join(texts)), *SYLLABLES, *map(str.title, SYLLABLES)}
    pieces = {*pre_tokenizers.ByteLevel.alphabet(), *(f"Ġ{word}" for word in words - set(SYLLABLES)), "ĊĊ"}
    pieces |= words - {value for relation in RELATIONS for value in relation.values}
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in sorted(pieces)]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def prepare(work: Path, people: list[Person], passes: int) -> None:
    rows = [corpus_row(text, markup=False) for person in people for text in person.texts]
    steps = math.ceil(len(rows) / BATCH)
    recipe = {
        "dataset": str(work / "corpus.jsonl"),
        "architecture": str(work / "architecture.json"),
        "cache_dir": str(work / "tokens"),
        "global_batch_size": BATCH,
        "per_device_train_batch_size": BATCH,
        "max_steps": passes * steps,
        "learning_rate": 3e-3,
        "adam_beta2": 0.95,
        "weight_decay": 0.01,
        "warmup_steps": 0.02,
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": passes * steps // 4, "decay_type": "linear"},
        "save_steps": steps,
        "logging_steps": steps,
        "disable_tqdm": True,
        "resume_from_checkpoint": "last",
    }
    if (work / "recipe.yaml").exists():
        if json.loads((work / "recipe.yaml").read_bytes()) != recipe:
            sys.exit(f"{work} holds a run of another size. Give another folder.")
        return
    make_tokenizer().save_pretrained(work / "tokenizer")
    architecture = {"tokenizer": str(work / "tokenizer"), "text_config": SHAPE}
    (work / "architecture.json").write_text(json.dumps(architecture), encoding="utf-8")
    write_rows(work / "corpus.jsonl", "jsonl", rows, markup=False)
    (work / "recipe.yaml").write_text(json.dumps(recipe, indent=2), encoding="utf-8")


def train(work: Path, method: str) -> dict[str, float]:
    if not (work / method / "trainer_state.json").exists():
        command = [sys.executable, "-m", "colmlm_hf.cli", "train", str(work / "recipe.yaml"), "--method", method]
        keep_freed_memory = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
        command += ["--output_dir", str(work / method)]
        subprocess.run(command, stdout=sys.stderr, env=os.environ | keep_freed_memory, check=True)
    last = json.loads((work / method / "trainer_state.json").read_bytes())["log_history"][-1]
    return {"steps": last["step"], "minutes": last["train_runtime"] / 60}  # since the last resume, if there was one


def probes_of(people: list[Person]) -> list[Probe]:
    probes = []
    for person in people:
        text = person.unseen.text
        for fact in person.unseen.facts or ():
            value, start = text[fact.start : fact.end], text[: fact.start - 1].rpartition(". ")[2]
            probes.append(Probe(f"{person.name}\n\n{start}", value, RELATIONS[person.values.index(value)].values))
    return probes


def _inputs(tokenizer: Any, prompts: list[str]) -> Any:
    return tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")


def completed(model: Any, tokenizer: Any, probes: list[Probe], **options: Any) -> tuple[float, dict[str, float]]:
    """The share of probes that greedy decoding goes on from with the right value, and figures of their lookups."""
    inputs = _inputs(tokenizer, [probe.prompt for probe in probes])
    output = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True, **options)
    words = tokenizer.batch_decode(output.sequences[:, -1:])
    hits = [(lookup, probe) for own, probe in zip(output.lookups, probes, strict=True) for lookup in own if lookup.hit]
    in_blocks = (output.sequences_with_facts != model.config.question_token_id).sum() - inputs["attention_mask"].sum()
    lookups = {
        "hits": len(hits) / len(probes),
        "retrieved": sum(lookup.value == probe.value for lookup, probe in hits) / len(probes),
        "tokens_per_lookup": (int(in_blocks) - len(probes)) / max(1, len(hits)),
    }
    return sum(word.strip() == probe.value for word, probe in zip(words, probes, strict=True)) / len(probes), lookups


@torch.no_grad()
def chosen(model: Any, tokenizer: Any, probes: list[Probe], misled: bool = False) -> float:
    """The share whose value is the likeliest of its relation's: what the weights know, however they would word it.

    A Co-LMLM has only ever predicted a value after a block. `misled` puts a wrong one there, and rules that one out.
    """
    rng = random.Random(0)
    wrong = [rng.choice([value for value in probe.choices if value != probe.value]) * misled for probe in probes]
    prompts = [probe.prompt + f"<FACT> {value}</FACT>" * misled for probe, value in zip(probes, wrong, strict=True)]
    inputs = _inputs(tokenizer, prompts)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp_min(0)
    logits = model(**inputs, position_ids=positions, logits_to_keep=1).logits[:, -1]
    right = 0
    for probe, ruled_out, scores in zip(probes, wrong, logits, strict=True):
        choices = [value for value in probe.choices if value != ruled_out]
        right += (
            choices[scores[tokenizer.convert_tokens_to_ids([f"Ġ{one}" for one in choices])].argmax()] == probe.value
        )
    return right / len(probes)


def base_of(folder: Path, model: Any, tokenizer: Any, groups: dict[str, list[Person]]) -> KnowledgeBase:
    """It has the first text of everyone in all groups. A text encoder's keys serve all of a run's checkpoints."""
    shared = model.config.key_recipe["encoded"] and folder.name.startswith("checkpoint-")
    place = (folder.parent if shared else folder) / "kb"
    if is_base(place):
        kb = KnowledgeBase.from_pretrained(place, model=model)
    else:
        kb = KnowledgeBase.create(place, model, tokenizer)
    for people in groups.values():
        kb.add_documents([corpus_row(person.texts[0], markup=False) for person in people])
    return kb


def query_times(folders: dict[str, Path], people: list[Person]) -> dict[str, float]:
    """Medians in milliseconds, at the facts of the same biographies, with the methods taking turns."""
    systems = {method: System(*load_model(folder)) for method, folder in folders.items() if method != "standard"}
    times: dict[str, list[float]] = {method: [] for method in systems}
    for person in people:
        for method, system in systems.items():
            (passage,), recipe = windows(system, person.unseen), KeyRecipe(**system.model.config.key_recipe)
            times[method] += [site["ms"] for site in timed_sites(system, recipe, passage)]
    return {method: median(own) for method, own in times.items()}


def measure(folder: Path, groups: dict[str, list[Person]], probed: int, in_full: bool) -> dict[str, dict[str, float]]:
    """By group of people."""
    model, tokenizer = load_model(folder)
    kb = None if model.config.method == "standard" else base_of(folder, model, tokenizer, groups)
    results = {}
    for name, people in groups.items():
        probes = probes_of(people[:probed])
        figures = {"alone": completed(model, tokenizer, probes)[0], "chosen": chosen(model, tokenizer, probes)}
        if kb is not None:
            figures["with_base"], lookups = completed(model, tokenizer, probes, knowledge_base=kb)
            figures |= lookups
        if model.config.method == "colmlm":
            figures["misled"] = chosen(model, tokenizer, probes, misled=True)
        if in_full:
            system = System(model, tokenizer) if kb is None else System(model, tokenizer).with_base(kb)
            figures |= perplexities(document_losses(system, [person.unseen for person in people[:probed]]))
        results[name] = {**figures, "probes": len(probes), "parameters": model.num_parameters()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--people", type=int, default=5000, help="That are trained on. A quarter as many are added.")
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = parser.parse_args()
    work, everyone = args.work.resolve(), invent_people(args.people + args.people // 4)
    groups = {"trained": everyone[: args.people], "added": everyone[args.people :]}
    prepare(work, groups["trained"], args.passes)

    results: dict[str, Any] = {"hardware": hardware(), "passes": args.passes, "guessing": 1 / VALUES_PER_RELATION}
    results["people"] = {name: len(people) for name, people in groups.items()}
    systems = results["systems"] = {}
    for method in args.methods:
        cost = train(work, method)
        checkpoints = sorted((step_of(folder), folder) for folder in (work / method).glob("checkpoint-*"))
        on_the_way = {step: measure(folder, groups, PROBED_ON_THE_WAY, in_full=False) for step, folder in checkpoints}
        systems[method] = {**cost, **measure(work / method, groups, PROBED, in_full=True), "by_step": on_the_way}
    results["query_ms"] = query_times({method: work / method for method in systems}, groups["trained"][:TIMED])
    (work / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    plot(results, work / "biographies.png")
    print(table(results))


if __name__ == "__main__":
    main()
