"""Does `generate` follow an edit against the real world? python benchmarks/edits.py DATA KB

KB is a base of DATA's leads, as answers.py leaves one; a copy is edited. The new values are drawn in two ways:

- kind: a number gets other digits. Anything else gets the answer to another document's question that begins alike.
- shape: any other document's value with the same pattern of capitals and digits, which often makes nonsense.

The bystanders are further probes that were right, on facts that are not edited. Each row is also run with no lead for
corrections in the ranker.
"""

import argparse
import json
import logging
import random
import re
import shutil
import tempfile
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any
from unittest import mock

from measuring import hardware
from question_sets import Probe, is_right, leads

from colmlm_hf import KnowledgeBase
from colmlm_hf.generation.completion import complete
from colmlm_hf.modeling import ranker
from colmlm_hf.training.starter_data.prompts import shape_of

EDITS, _NEW_TOKENS = 200, 16
Edits = dict[int, tuple[Probe, str]]  # by fact id: the probe that found it, and its value


def of_the_same_kind(value: str, probe: Probe, probes: Sequence[Probe], rng: random.Random) -> str:
    other = re.sub(r"\d(?!\d)", lambda digit: str((int(digit[0]) + rng.randrange(8)) % 9 + 1), value)
    if not is_right(other, probe.answers):
        return other

    def likeness(one: Probe) -> tuple[Any, ...]:
        answer = one.answers[0]
        alike = shape_of(answer)[:1] == shape_of(value)[:1]
        pairs = zip(one.question.split(), probe.question.split(), strict=False)
        return alike, len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))), rng.random()

    others = (
        one for one in probes if one.document_id != probe.document_id and not is_right(one.answers[0], probe.answers)
    )
    return max(others, key=likeness).answers[0]


def of_the_same_shape(value: str, probe: Probe, facts: Sequence[Any], rng: random.Random) -> str:
    others = [one.value for one in facts if one.document_id != probe.document_id]
    others = [one for one in others if not is_right(one, probe.answers)]
    return rng.choice([one for one in others if shape_of(one) == shape_of(value)] or others)


def continued(base: KnowledgeBase, loaded: tuple[Any, Any], probes: Sequence[Probe]) -> Any:
    settings = {"knowledge_base": base, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
    return complete(*loaded, [probe.start for probe in probes], 32, **settings)


def answered(base: KnowledgeBase, loaded: tuple[Any, Any], probes: Sequence[Probe]) -> Edits:
    found: Edits = {}
    for probe, result in zip(probes, continued(base, loaded, probes), strict=True):
        cited = next((one for one in result.lookups if one.hit and is_right(one.value, probe.answers)), None)
        if cited and is_right(result.text, probe.answers):
            found.setdefault(cited.fact_id, (probe, cited.value))
    return found


def followed(base: KnowledgeBase, loaded: tuple[Any, Any], edits: Edits, others: Sequence[Probe]) -> dict[str, int]:
    rows = list(zip(edits.items(), continued(base, loaded, [probe for probe, _ in edits.values()]), strict=True))
    kept = zip(others, continued(base, loaded, others), strict=True)
    return {
        "edited": len(edits),
        "retrieved": sum(any(one.fact_id == fact_id for one in result.lookups) for (fact_id, _), result in rows),
        "new_value": sum(is_right(result.text, [value]) for (_, (_, value)), result in rows),
        "old_value": sum(is_right(result.text, probe.answers) for (_, (probe, _)), result in rows),
        "bystanders": len(others),
        "bystanders_right": sum(is_right(result.text, probe.answers) for probe, result in kept),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("kb", type=Path)
    options, rng = parser.parse_args(), random.Random(0)
    logging.disable()  # or most edits would warn that the old value stands elsewhere too
    base, probes = KnowledgeBase.from_pretrained(options.kb), leads(options.data).probes
    right = list(answered(base, base.load_model(dtype="auto"), rng.sample(probes, 2 * EDITS)).items())
    others = [probe for _, (probe, _) in right[EDITS:]]
    ways: list[tuple[str, Any, Any]] = [
        ("kind", of_the_same_kind, probes),
        ("shape", of_the_same_shape, base.list_facts()),
    ]
    for name, draw, pool in ways:
        edits = {fact_id: (probe, draw(value, probe, pool, rng)) for fact_id, (probe, value) in right[:EDITS]}
        with tempfile.TemporaryDirectory() as folder:
            copy = KnowledgeBase.from_pretrained(shutil.copytree(options.kb, Path(folder, "kb")))
            loaded = copy.load_model(dtype="auto")
            for fact_id, (_, value) in edits.items():
                copy.edit(fact_id, value)
            for lead in (ranker.CORRECTION_LEAD, 0):
                with mock.patch.object(ranker, "CORRECTION_LEAD", lead):
                    figures = followed(copy, loaded, edits, others)
                print(json.dumps({"values": name, "lead": lead, **figures, "hardware": hardware()}), flush=True)


if __name__ == "__main__":
    main()
