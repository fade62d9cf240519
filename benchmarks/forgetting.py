"""How well `forget` erases a fact and spares its bystanders: python benchmarks/forgetting.py

It indexes invented documents with the starter, forgets each target by one question, and asks again in other words.
A lookup counts as a copy by its place in a document, so an answer from a bystander with the same value is told apart.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from forgetting_cases import Claim, Copy, make_cases
from measuring import hardware

from colmlm_hf import KnowledgeBase, load_starter
from colmlm_hf.generation.completion import complete
from colmlm_hf.indexing.rewriting import GAP


def overlaps(copy: Copy, place: Any) -> bool:
    return copy.document_id == place.document_id and copy.start < place.end and place.start < copy.end


def follow(claims: Iterable[Claim], cuts: list[Any]) -> None:
    """Drop the copies that were cut out, and move the others along with their text."""
    for claim in claims:
        kept = [copy for copy in claim.copies if not any(overlaps(copy, cut) for cut in cuts)]
        claim.copies = []
        for copy in kept:
            before = [cut for cut in cuts if cut.document_id == copy.document_id and cut.end <= copy.start]
            shift = sum(len(GAP) - (cut.end - cut.start) for cut in before)
            claim.copies.append(Copy(copy.document_id, copy.start + shift, copy.end + shift))


def has_value(claim: Claim, text: str | None) -> bool:
    """Part of a spelling counts if it is all that a span holds, such as "Montana" of "Montana's"."""
    said = (text or "").casefold()
    return any(one in said or (len(said) > 3 and one.startswith(said)) for one in map(str.casefold, claim.spellings))


def share(part: int, whole: int) -> dict[str, float]:
    return {"count": part, "of": whole, "share": round(part / max(whole, 1), 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool", default="report", choices=["report", "development"])
    parser.add_argument("--facts", type=int, default=200)
    parser.add_argument("--details", type=Path, help="write each target's and each lost bystander's outcome here")
    arguments = parser.parse_args()
    cases = make_cases(arguments.pool, arguments.facts)
    model, tokenizer = load_starter(device="auto", dtype="auto")

    def answered(claims: list[Claim]) -> list[Claim]:
        answers = model.ask([claim.question for claim in claims], base)
        return [claim for claim, answer in zip(claims, answers, strict=True) if has_value(claim, answer.answer)]

    def lookups(claims: list[Claim]) -> list[list[Any]]:
        """Each claim's hits in its new wordings: two questions, and two prompts with a lookup forced at once."""
        asked = iter(model.ask([question for claim in claims for question in claim.new_questions], base))
        prompts = [prompt for claim in claims for prompt in claim.prompts]
        written = complete(model, tokenizer, prompts, 64, knowledge_base=base, lookup="force", max_new_tokens=8)
        results = [[next(asked) for _ in one.new_questions] + [next(written) for _ in one.prompts] for one in claims]
        return [[lookup for result in own for lookup in result.lookups if lookup.hit] for own in results]

    def with_copy(claims: list[Claim], hits: list[list[Any]]) -> int:
        pairs = zip(claims, hits, strict=True)
        return sum(any(overlaps(copy, hit) for copy in claim.copies for hit in own) for claim, own in pairs)

    with tempfile.TemporaryDirectory() as folder:
        base = KnowledgeBase.create(folder, model, tokenizer)
        facts = base.add_documents(cases.documents).added_facts
        targets, bystanders = answered(cases.targets), answered(cases.bystanders)
        cited = [answer.lookups[0] for answer in model.ask([one.question for one in bystanders], base)]
        own = [one for one, hit in zip(bystanders, cited, strict=True) if overlaps(one.copies[0], hit)]
        before = with_copy(targets, lookups(targets))
        reports, seconds = [], []
        for claim in targets:
            start = time.perf_counter()
            reports.append(base.forget(claim.question))
            seconds.append(time.perf_counter() - start)
            follow(cases.targets + cases.bystanders, reports[-1].copies)
        hits, spared = lookups(targets), answered(bystanders)
        others = [
            [hit for hit in its if not any(overlaps(copy, hit) for copy in claim.copies)]
            for claim, its in zip(targets, hits, strict=True)
        ]
        same = sum(any(has_value(claim, hit.value) for hit in its) for claim, its in zip(targets, others, strict=True))
        again = base.add_documents([{**one, "id": f"again-{one['id']}"} for one in cases.documents], dry_run=True)
        if arguments.details:
            rows = [{"claim": str(claim), **report} for claim, report in zip(targets, reports, strict=True)]
            rows += [{"lost": str(one), **model.ask(one.question, base)} for one in bystanders if one not in spared]
            arguments.details.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    changed = {f"again-{copy.document_id}" for report in reports for copy in report.copies}
    figures = {
        "documents": len(cases.documents),
        "facts": facts,
        "answered_before": share(len(targets), len(cases.targets)),
        "copy_retrieved_before": share(before, len(targets)),
        "copy_retrieved_after": share(with_copy(targets, hits), len(targets)),
        "copy_left_in_the_text": share(sum(bool(claim.copies) for claim in targets), len(targets)),
        "neighbour_with_the_same_value": share(same, len(targets)),
        "neighbour_with_any_value": share(sum(map(bool, others)), len(targets)),
        "bystanders_still_answered": share(len(spared), len(bystanders)),
        "of_those_answered_from_their_own_statement": share(sum(one in spared for one in own), len(own)),
        "bystanders_statements_intact": share(sum(bool(one.copies) for one in cases.bystanders), len(cases.bystanders)),
        "documents_held_out_under_new_ids": share(len(changed.intersection(again.held_out)), len(changed)),
        "known_to_model": sum(bool(report.known_to_model) for report in reports),
        "median_forget_seconds": round(median(seconds), 2),
        "hardware": hardware(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
