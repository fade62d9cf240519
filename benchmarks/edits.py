"""Does `generate` follow an edit against the real world? python benchmarks/edits.py DATA KB

KB is a base of DATA's leads, as answers.py leaves one; a copy is edited. Each fact gets the value of another document's
fact of the same shape: a year for a year, a name for a name.
"""

import argparse
import json
import logging
import random
import shutil
import tempfile
from pathlib import Path

from measuring import hardware
from question_sets import is_right, leads

from colmlm_hf import KnowledgeBase
from colmlm_hf.generation.completion import complete
from colmlm_hf.training.starter_data.prompts import shape_of

EDITS, _NEW_TOKENS = 200, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("kb", type=Path)
    options, rng = parser.parse_args(), random.Random(0)
    logging.disable()  # or most edits would warn that the old value stands elsewhere too
    with tempfile.TemporaryDirectory() as folder:
        base = KnowledgeBase.from_pretrained(shutil.copytree(options.kb, Path(folder, "kb")))
        model, tokenizer = base.load_model()
        settings = {"knowledge_base": base, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
        probes = rng.sample(leads(options.data).probes, 2 * EDITS)
        before = complete(model, tokenizer, [probe.start for probe in probes], 32, **settings)
        facts, edits = base.list_facts(), {}
        for probe, result in zip(probes, before, strict=True):
            cited = next((one for one in result.lookups if one.hit and is_right(one.value, probe.answers)), None)
            if cited and cited.fact_id not in edits and is_right(result.text, probe.answers):
                others = [one.value for one in facts if one.document_id != cited.document_id]
                others = [value for value in others if not is_right(value, probe.answers)]
                alike = [value for value in others if shape_of(value) == shape_of(cited.value)]
                edits[cited.fact_id] = probe, rng.choice(alike or others)
            if len(edits) == EDITS:
                break
        for fact_id, (_, value) in edits.items():
            base.edit(fact_id, value)
        after = list(complete(model, tokenizer, [probe.start for probe, _ in edits.values()], 32, **settings))
    rows = list(zip(edits.items(), after, strict=True))
    figures = {
        "edited": len(edits),
        "retrieved": sum(any(one.fact_id == fact_id for one in result.lookups) for (fact_id, _), result in rows),
        "new_value": sum(is_right(result.text, [value]) for (_, (_, value)), result in rows),
        "old_value": sum(is_right(result.text, probe.answers) for (_, (probe, _)), result in rows),
    }
    print(json.dumps({**figures, "hardware": hardware()}))


if __name__ == "__main__":
    main()
