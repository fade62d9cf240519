"""What a user would build in place of a Co-LMLM. Each is a function from prompts to outputs, and none ever abstains."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from reader import load_reader

from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.outline import Outline
from colmlm_hf.evaluation import rag
from colmlm_hf.modeling.devices import choose_dtype

BACKBONE, EMBEDDER = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
Retriever = Callable[[Sequence[str], int], list[list[str]]]
System = Callable[[Sequence[str]], list[str | None]]
_WHOLE_WORDS, _PASSAGE_WORDS, _NEW_TOKENS = 350, 120, 16


def passages(documents: Sequence[Document]) -> Iterator[str]:
    """A short document is one. A long one is cut between paragraphs. Each has its title and headings."""
    for document in documents:
        text, outline = document.text, Outline(document.text)
        cuts, headings = [0], {heading.start for heading in outline.headings}
        for gap in re.finditer(r"\n\s*\n|\n(?=- )", text) if len(text.split()) > _WHOLE_WORDS else ():
            words = len(text[cuts[-1] : gap.start()].split())
            if words >= _PASSAGE_WORDS or (gap.end() in headings and words >= 15):
                cuts.append(gap.end())
        for first, last in zip(cuts, [*cuts[1:], len(text)], strict=True):
            yield "\n".join([document.title, *outline.lines_above(first, document.title), text[first:last].strip()])


def bm25(texts: list[str]) -> Retriever:
    index = rag.index_of(texts)
    return lambda queries, count: [[texts[place] for place in row] for row in rag.best(index, queries, count)]


def dense(texts: list[str]) -> Retriever:
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(EMBEDDER), AutoTokenizer.from_pretrained(EMBEDDER)

    @torch.inference_mode()
    def embed(text: str) -> torch.Tensor:
        states = model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt")).last_hidden_state
        return torch.nn.functional.normalize(states[0].mean(0), dim=0)

    keys = torch.stack([embed(text) for text in texts])
    return lambda queries, count: [
        [texts[place] for place in (keys @ embed(query)).topk(count).indices] for query in queries
    ]


@cache
def shared_reader() -> Any:
    """It remembers, since two retrievers often find the same passage."""
    return cache(load_reader())


def afresh(system: System, prompts: Sequence[str]) -> None:
    """For timing: with nothing that the reader remembers."""
    if shared_reader.cache_info().currsize:
        shared_reader().cache_clear()
    system(prompts)


def with_reader(retrieve: Retriever) -> System:
    read = shared_reader()
    return lambda questions: [read(one, top) for one, (top,) in zip(questions, retrieve(questions, 1), strict=True)]


@cache
def backbone(dtype: str = "auto") -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(BACKBONE, dtype=choose_dtype(dtype, torch.device("cpu")))
    return model, AutoTokenizer.from_pretrained(BACKBONE, padding_side="left", pad_token="<|endoftext|>")


def with_backbone(retrieve: Retriever | None, are_questions: bool) -> System:
    """Closed book, or with the four best passages before the prompt."""
    model, tokenizer = backbone()

    def answer(prompts: Sequence[str]) -> list[str | None]:
        found = retrieve(prompts, 4) if retrieve else [[] for _ in prompts]
        ending = "\nThe answer is" if are_questions else ""
        texts = ["\n\n".join([*own, prompt + ending]) for own, prompt in zip(found, prompts, strict=True)]
        outputs, size = [], 4 if retrieve else 32
        for first in range(0, len(texts), size):
            inputs = tokenizer(texts[first : first + size], padding=True, return_tensors="pt")
            ids = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False, pad_token_id=0)
            outputs += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return outputs

    return answer
