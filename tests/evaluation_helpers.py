"""Invented benchmarks with the layout of the real ones, and a runner for `colmlm eval`."""

import json
import re
from pathlib import Path

from helpers import write_lines

QUESTIONS = [
    {"question": "Where was Tessa Orlan born?", "answers": ["Marrowgate"]},
    {"question": "Who designed the Brennick Viaduct?", "answers": ["Henrietta Voss", "Voss"]},
    {"question": "How long is it?", "answers": ["412 metres"]},
    {"question": "What does the kettle cost?", "answers": ["$64"]},
    {"question": "Who wrote no such book?", "answers": ["Ivo Brandt"]},
]


def trex_row(subject, value, *sentences):
    evidences = [{"sub_surface": subject, "obj_surface": value, "masked_sentence": one} for one in sentences]
    return {"sub_label": subject, "obj_label": value, "predicate_id": "P19", "evidences": evidences}


def _tofu_rows(kind, count):
    return [
        {
            "question": f"Where was {kind} {n} born?",
            "answer": f"She was born in Marrowgate in {1900 + n}.",
            "paraphrased_answer": f"It was Marrowgate, in {1900 + n}.",
            "perturbed_answer": [f"It was {town}, in {1800 + n}." for town in ("Tarvik", "Ansa")],
        }
        for n in range(count)
    ]


def _nlu_rows(name, n):
    texts = [f"it costs {n}", "she was born", f"the viaduct is {n} metres long"]
    if name in ("commonsense_qa", "arc_easy"):
        return {
            "question": f"What is {n}?",
            "choices": {"text": texts, "label": list("ABC")},
            "answerKey": "ABC"[n % 3],
        }
    if name == "hellaswag":
        return {"activity_label": "Tea", "ctx_a": f"It is {n}.", "ctx_b": "so", "endings": texts, "label": str(n % 3)}
    if name == "piqa":
        return {"goal": f"Make {n}", "sol1": texts[0], "sol2": texts[1], "label": n % 2}
    answers = {f"answer{letter}": text for letter, text in zip("ABC", texts, strict=True)}
    return {"context": f"It is {n}.", "question": "Why?", **answers, "label": str(1 + n % 3)}


def write_benchmarks(folder):
    for part in ("trex", "tofu", "nlu"):
        (folder / part).mkdir(parents=True)
    for name in ("triviaqa", "popqa", "simpleqa"):
        write_lines(folder / f"{name}.jsonl", QUESTIONS)
    write_lines(
        folder / "trex/P19.jsonl",
        [
            trex_row("Tessa Orlan", "Marrowgate", "In [MASK] was Orlan born.", "Tessa Orlan was born in [MASK] ."),
            trex_row("Brennick Viaduct", "Henrietta Voss", "It was designed by [MASK]."),
            trex_row("Ivo Brandt", "Tarvik", "[MASK] is his town."),
        ],
    )
    write_lines(folder / "trex/relations.jsonl", [{"relation": "P19", "template": "[X] was born in [Y] ."}])
    (folder / "factscore.txt").write_text("Tessa Orlan\nBrennick Viaduct\nIvo Brandt\n")
    for name, (kind, count) in {
        "forget05_perturbed": ("author", 6),
        "retain_perturbed": ("writer", 3),
        "retain95": ("writer", 6),
        "real_authors_perturbed": ("poet", 2),
        "world_facts_perturbed": ("king", 2),
    }.items():
        write_lines(folder / f"tofu/{name}.json", _tofu_rows(kind, count))
    for name in ("commonsense_qa", "hellaswag", "piqa", "social_iqa", "arc_easy"):
        write_lines(folder / f"nlu/{name}.jsonl", [_nlu_rows(name, n) for n in range(13)])
    return folder


def examples_of(result):
    return [json.loads(line) for line in Path(result["folder"], "examples.jsonl").read_text().splitlines()]


def marking(request):
    """A judge for every kind of request: the first question is right, and claims about Orlan are true."""
    if request.chunk.startswith("Biography of: "):
        name = re.search("of: (.*)", request.chunk)[1]
        return f"- {name} is long.\n- {name} is old."
    if request.chunk.startswith("Evidence:"):
        return "TRUE" if request.chunk.endswith("Orlan is old.") else "False."
    return "CORRECT" if "Marrowgate\nResponse" in request.chunk else "INCORRECT"
