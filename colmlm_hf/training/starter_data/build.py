"""Choosing and splitting the documents: the `main` of `training/make_starter_corpus.py`."""

import argparse
import json
import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from colmlm_hf.corpus.documents import START, Document, Fact
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import read_documents
from colmlm_hf.training.starter_data.prompts import replies, varied
from colmlm_hf.training.starter_data.sources import (
    as_indexed,
    crude_spans,
    disjoint,
    loosened,
    squad_paragraphs,
    with_unanswerable,
)
from colmlm_hf.training.subjects import hold_out

Split = tuple[list[Document], list[Document]]  # to train on, and held out
_SEED_HELD_OUT = 150  # as in the annotators' recipes, so that the tagger has not seen them either
_EXCERPT = 1400  # characters


def invented(folder: Path, every: int) -> Split:
    """One in `every` of each file's groups is held out."""
    rng, training, held_out = random.Random(0), [], []
    for path in sorted(folder.glob("*.jsonl")):
        groups = defaultdict(list)
        for document in read_documents(str(path)):
            groups[document.metadata["group"]].append(as_indexed(document, rng))
        for place, group in enumerate(rng.sample(list(groups.values()), len(groups))):
            training += group if place % every else []
            held_out += [] if place % every else group
    return training, held_out


def squad(path: Path, ranks: slice, rng: random.Random) -> Split:
    """To train on: each article's paragraphs with most questions for their length. Held out: any, of other articles."""
    articles = list(squad_paragraphs(path).values())
    rng.shuffle(articles)
    held = len(articles) // 15
    ranked = [
        (place, rng.random(), document, article)
        for article in articles[held:]
        for place, document in enumerate(sorted(article, key=lambda one: len(one.text) / len(one.facts or ())))
    ]
    training = [
        with_unanswerable(loosened(document, rng), article, rng) if draw < 0.4 else loosened(document, rng)
        for _, draw, document, article in sorted(ranked, key=lambda one: one[:2])[ranks]
    ]
    return training, [one for article in articles[:held] for one in rng.sample(article, min(5, len(article)))]


def web_pages(path: Path, seed: list[Document]) -> Split:
    """Held out are the pages that the seed corpus has no excerpt of."""
    excerpts = [" ".join(document.text.split())[:80] for document in seed if not document.title]
    split: Split = [], []
    for page in read_documents(str(path)):
        text = " ".join(page.text.split())
        split[not any(excerpt in text for excerpt in excerpts)].append(page)
    return split


def excerpt(page: Document, number: int) -> Document:
    """The page's `number`-th stretch, counting round and round, from the start of a sentence."""
    start = number % max(1, len(page.text) // _EXCERPT) * _EXCERPT
    start = Sentences(page.text).around(start, start + 1)[0]
    return Document(f"web-{page.id}", "", page.text[start : start + _EXCERPT].rpartition(" ")[0], ())


def with_rivals(document: Document, rng: random.Random) -> Document:
    """With spans that no question asks for, mostly from the sentences of those that one does."""
    facts, sentences = document.facts or (), Sentences(document.text)
    asked = {sentences.around(fact.start, fact.end) for fact in facts}
    crude = sorted(
        crude_spans(document, facts), key=lambda span: rng.random() - 0.6 * (sentences.around(*span) in asked)
    )
    return replace(document, facts=disjoint([*facts, *(Fact(*span) for span in crude[: 6 + len(facts) // 3])]))


def with_running_text(document: Document, rng: random.Random) -> Document:
    """One fact is asked for with the document's own words before it."""
    facts = list(document.facts or ())
    if places := [place for place, fact in enumerate(facts) if document.text[: fact.start].count(" ") > 6]:
        place = rng.choice(places)
        words = document.text[: facts[place].start].rstrip().split(" ")[-rng.randint(12, 40) :]
        facts[place] = replace(facts[place], question=" ".join(words) + START)
    return replace(document, facts=tuple(facts))


def unasked(document: Document) -> Document:
    facts = tuple(Fact(fact.start, fact.end) for fact in document.facts or ())
    return Document(f"{document.id}-text", document.title, document.text, facts)


def build(options: argparse.Namespace) -> Split:
    rng = random.Random(options.seed)
    seed = read_documents(str(options.seed_corpus))
    web = web_pages(options.web, seed)[0]
    seed, held_seed = hold_out(seed, _SEED_HELD_OUT, 0)
    own, held_own = invented(options.invented, 4)
    long, held_long = invented(options.invented / "long", 3)
    dense, held_dense = invented(options.invented / "dense", 7)
    reworded, held_reworded = invented(options.invented / "reworded", 6)
    long = rng.sample([*long, *dense], min(options.long_documents, len(long) + len(dense)))
    ranks = slice(options.seed * options.squad_paragraphs, (options.seed + 1) * options.squad_paragraphs)
    paragraphs, held_paragraphs = squad(options.squad, ranks, random.Random(0))
    rng.shuffle(seed)
    asked = [*long, *reworded, *rng.sample(own, min(options.short_documents, len(own))), *paragraphs]
    asked += seed[: options.seed_documents]
    pages = [excerpt(page, options.seed) for page in web]
    language = [
        *replies([*own, *long, *long, *reworded, *seed[-300:]], rng),
        *map(unasked, [*seed[-60:], *rng.sample(own, len(own) // 20)]),
    ]
    language = [replace(document, id=f"{document.id}-{number}") for number, document in enumerate(language)]
    held = [*held_own, *held_long, *held_dense, *held_reworded, *held_seed, *held_paragraphs]
    held_out = [varied(one, rng) for one in held]
    return (
        [*(with_rivals(varied(document, rng), rng) for document in asked), *language, *pages],
        [with_running_text(document, rng) if rng.random() < 0.4 else document for document in held_out],
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write train.jsonl and held_out.jsonl for the starter's recipe.")
    parser.add_argument("--seed-corpus", type=Path, required=True, help="an annotated corpus of short documents")
    parser.add_argument("--squad", type=Path, required=True, help="SQuAD's training set, as Parquet")
    parser.add_argument("--web", type=Path, required=True, help="plain web pages; those that the seed quotes are used")
    parser.add_argument("--invented", type=Path, default=Path("training/data"))
    parser.add_argument("--squad-paragraphs", type=int, default=400)
    parser.add_argument("--seed-documents", type=int, default=150)
    parser.add_argument("--short-documents", type=int, default=80, help="of the invented ones")
    parser.add_argument("--long-documents", type=int, default=110, help="of long/ and dense/; all reworded/ are used")
    parser.add_argument("--seed", type=int, default=0, help="each takes other text; what is held out stays the same")
    parser.add_argument("--out", type=Path, default=Path("runs/starter-corpus"))
    options = parser.parse_args(argv)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        for name, documents in zip(("train", "held_out"), build(options), strict=True):
            rows = "".join(json.dumps(asdict(document)) + "\n" for document in documents)
            (options.out / f"{name}.jsonl").write_text(rows, encoding="utf-8")
            print(f"{options.out / name}.jsonl: {len(documents)} documents")
    except (CoLMLMError, OSError) as error:
        sys.exit(f"error: {error}")
