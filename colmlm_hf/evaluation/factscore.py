"""FactScore: a biography is split into atomic facts, and the judge checks each against the person's article."""

import logging
import re
from collections.abc import Collection, Mapping
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import failures, intervals, metrics, rag, sources
from colmlm_hf.evaluation.corpora import documents_in
from colmlm_hf.evaluation.judge import Judge, conversation, read_label
from colmlm_hf.evaluation.options import JUDGE, LOOKUPS, RAG, Options, Outcome, Task
from colmlm_hf.evaluation.runs import Result, Run, digest
from colmlm_hf.evaluation.system import System
from colmlm_hf.indexing.readers import ReadOptions

logger = logging.getLogger(__name__)

_PEOPLE = sources.AtUrl(
    "https://drive.usercontent.google.com/download?id=155exEdKs7R21gZF4G-x54-XN3qswBcPo&export=download&confirm=t",
    "factscore.zip",
    "data/labeled/prompt_entities.txt",
)
_WIKIPEDIA = "wikimedia/wikipedia:20231101.en"
_NAME = ("entity", "topic", "name", "title")
_PASSAGE_WORDS, _PASSAGES = 190, 5  # about the 256 tokens of FactScore's own

_SPLIT = """You take apart a sentence from a biography. List every claim that it makes, each as a short sentence with \
one piece of information, on a line that begins with "- ". Add nothing of your own, and do not judge whether a claim \
is true. If it makes no claim, reply NONE."""
_SPLIT_EXAMPLES = [
    (
        "Biography of: Tessa Orlan\nSentence: She is a Norwegian cellist who founded the Lantern Quartet in 1988.",
        "- Tessa Orlan is Norwegian.\n- Tessa Orlan is a cellist.\n- Tessa Orlan founded the Lantern Quartet.\n"
        "- The Lantern Quartet was founded in 1988.",
    ),
    ("Biography of: Ivo Brandt\nSentence: See also", "NONE"),
    (
        "Biography of: Ivo Brandt\nSentence: He died in Tarvik in 1954, and was",
        "- Ivo Brandt died in Tarvik.\n- Ivo Brandt died in 1954.",
    ),
]
_CHECK = """You check a claim against the evidence, and against nothing else that you know. Reply TRUE if the evidence \
supports the claim, and FALSE if it contradicts the claim or does not cover it. Reply with that one word."""
_SAMPLE = (
    "Evidence:\nIvo Brandt\nIvo Brandt (1881-1954) was a Danish painter. He taught in Tarvik.\n\nClaim: Ivo Brandt "
)
_CHECK_EXAMPLES = [
    (f"{_SAMPLE}was born in 1890.", "FALSE"),
    (f"{_SAMPLE}was a painter.", "TRUE"),
    (f"{_SAMPLE}had two sons.", "FALSE"),
    (f"{_SAMPLE}died in 1954.", "TRUE"),
]
_CONTROL = "Evidence:\nMira Oxley\nMira Oxley is a Welsh architect, born in 1970.\n\nClaim: Mira Oxley "
_CONTROLS = {
    "is an architect.": True,
    "was born in 1970.": True,
    "is Welsh.": True,
    "is a singer.": False,
    "was born in 1952.": False,
    "won a national award.": False,
}
_read_verdict = partial(read_label, labels={"true": True, "false": False})
_LISTED = re.compile(r"^[ \t]*(?:[-*•]|\d{1,2}[.)])[ \t]+(\S.*)", re.MULTILINE)


class Person(NamedTuple):
    name: str
    passages: list[str]

    @property
    def prompt(self) -> str:
        return f"{self.name}\n\n{self.name}"


def read_claims(reply: str) -> list[str] | None:
    claims = [claim.strip() for claim in _LISTED.findall(reply)]
    if claims and claims != ["NONE"]:
        return claims
    return [] if re.fullmatch(r"\W*none\W*", reply, re.IGNORECASE) else None


def _articles(source: str, names: Collection[str]) -> dict[str, list[Document]]:
    articles: dict[str, list[Document]] = {}
    for document in documents_in(source, ReadOptions()):
        if document.title in names and document.text.strip():
            articles.setdefault(document.title, []).append(document)
    return articles


class FactScore(Task):
    takes = LOOKUPS | JUDGE | RAG | {"subset", "split", "max_new_tokens", "evidence"}

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name, options)
        if (judge := Judge.of(options)) is None:
            raise CoLMLMError("factscore needs a judge. Give --judge, and --judge-url unless it is OpenAI's.")
        self._judge, source = judge, sources.locate(options, _PEOPLE, ["factscore", "prompt_entities"])
        judge.check()  # before the evidence, which may take long to read
        rows = sources.rows_of(source, _NAME, options.encoding)
        rows = (row if isinstance(row.values, Mapping) else row._replace(values={"name": row.values}) for row in rows)
        names = dict.fromkeys(sources.text(row, *_NAME) for row in rows)
        evidence = options.evidence or _WIKIPEDIA
        articles = _articles(evidence, names) if names else {}
        if names and not articles:
            raise CoLMLMError(f"No document in {evidence} is titled after one of the people. Give other --evidence.")
        if missing := [one for one in names if one not in articles]:
            logger.warning(f"{len(missing)} of {len(names)} people have no evidence, and are left out: {missing[:3]}")
        people = (Person(one, list(rag.passages_of(articles[one], _PASSAGE_WORDS))) for one in names if one in articles)
        self.data = sources.sample(people, sources.name_of(source), options)
        self.data.description |= {"rows": len(names), "evidence": sources.short_name(evidence)}
        self._rag = rag.Rag.of(options)

    def settings(self, system: System) -> Result:
        length = self.options.max_new_tokens or 256
        system.check_prompts([person.prompt for person in self.data.examples], length)
        prompts = digest([_SPLIT, _SPLIT_EXAMPLES, _CHECK, _CHECK_EXAMPLES])
        judge = {**self._judge.description, "prompt": prompts}
        return {"max_new_tokens": length, "rag": self._rag and self._rag.description, "judge": judge}

    def _write(self, system: System, length: int, people: list[Person]) -> list[Any]:
        prompts = [person.prompt for person in people]
        if self._rag:
            prompts = list(map(self._rag.prompt, self._rag([person.name for person in people]), prompts))
        return system.complete(prompts, length, repetition_penalty=1.2)

    def _claims(self, person: Person, output: Result) -> list[Result]:
        """A sentence whose claims could not be read stands as one ungraded claim."""
        text = person.name + output["text"]
        sentences = [text[a:b].strip() for a, b in pairwise([*Sentences(text).starts, len(text)])]
        cases = [f"Biography of: {person.name}\nSentence: {' '.join(one.split())}" for one in sentences]
        split = self._judge.ask([conversation(_SPLIT, _SPLIT_EXAMPLES, case) for case in cases], read_claims)
        claims = [
            {"sentence": sentence, "claim": claim, "supported": None, "judge_reply": reply}
            for sentence, (found, reply) in zip(sentences, split, strict=True)
            for claim in ([None] if found is None else found)
        ]
        if open_ones := [one for one in claims if one["claim"]]:
            queries = [f"{person.name} {one['claim']}" for one in open_ones]
            nearest = rag.best(rag.index_of(person.passages), queries, _PASSAGES)
            evidence = ("\n\n".join(person.passages[number] for number in sorted(own)) for own in nearest)
            cases = [f"Evidence:\n{own}\n\nClaim: {one['claim']}" for own, one in zip(evidence, open_ones, strict=True)]
            verdicts = self._judge.ask([conversation(_CHECK, _CHECK_EXAMPLES, case) for case in cases], _read_verdict)
            for claim, (verdict, reply) in zip(open_ones, verdicts, strict=True):
                claim.update(supported=verdict, judge_reply=reply)
        return claims

    def run(self, system: System, run: Run) -> Outcome:
        if self._rag:
            self._rag.open(run)
        cases = [(conversation(_CHECK, _CHECK_EXAMPLES, _CONTROL + claim), so) for claim, so in _CONTROLS.items()]
        controls = self._judge.controls(cases, _read_verdict)
        people, write = self.data.examples, partial(self._write, system, run.settings["max_new_tokens"])
        pairs = list(zip(people, run.map("biographies", people, write, self.options.batch_size), strict=True))
        claims = run.map("grades", pairs, lambda batch: [self._claims(*pair) for pair in batch], 1, keep=False)
        examples = [
            {"name": one.name, **output, "claims": own} for (one, output), own in zip(pairs, claims, strict=True)
        ]
        verdicts = [[claim["supported"] for claim in own] for own in claims]
        figures = metrics.factscore(verdicts) | {"judge_controls": controls}
        if system.base is not None and not system.base.manifest.imported:
            figures["coverage"] = fmean(_has_subject(system, person.name) for person in people)
        scores = [one for one in map(metrics.biography_score, verdicts) if one is not None]
        return Outcome(len(people), figures, {"factscore": intervals.by_bootstrap(fmean, scores)}, examples)


def _has_subject(system: System, name: str) -> bool:
    facts = system.nearest([f"Who is {name}?"])[0]
    return any(failures.mentions(failures.context_of(one), [name]) for one in facts)
