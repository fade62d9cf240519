"""What a question generator reads: a document with its spans marked, and after it one short prompt for each span."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.corpus.markup import start_ids, text_ids, tokenize
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.errors import CoLMLMError


class Marked(NamedTuple):
    """One window of a document. Each of `prompts` continues `ids`, and belongs to the same one of `facts`."""

    ids: list[int]
    prompts: list[list[int]]
    facts: Sequence[Fact]


class Format:
    """How spans are marked, asked about and answered. A checkpoint records its own by name."""

    tokens_a_span: int  # what marking one adds to the document, at most

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def mark(self, head: str, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[list[int]]]:
        raise NotImplementedError

    def reply(self, span: str, question: str, answer: str) -> list[int]:
        raise NotImplementedError

    def read(self, span: str, reply: str) -> tuple[str, str] | None:
        """The question and the answer, if the reply has the form."""
        raise NotImplementedError

    def is_whole(self, reply: str) -> bool:
        """Whether decoding can stop before the end-of-sequence token."""
        return False

    def windows(self, document: Document, max_length: int) -> Iterator[Marked]:
        """Windows of about `max_length` tokens that begin with the title, cut between sentences where that fits."""
        text, facts = document.text, document.facts or ()
        if not facts:
            return
        head = f"{document.title[:max_length]}\n\n" if document.title else ""
        room = max(max_length - len(text_ids(self.tokenizer, head)), max_length // 2)
        tokens = [start for start, _ in tokenize(self.tokenizer, text, return_offsets_mapping=True)["offset_mapping"]]
        starts, sentences = [fact.start for fact in facts], Sentences(text).starts
        weights = sorted(tokens + starts * self.tokens_a_span)
        first = done = 0
        while done < len(facts):
            full = bisect_left(weights, first) + room
            last = max(weights[full], first + 1) if full < len(weights) else len(text)
            if last < len(text) and (sentence := sentences[bisect_right(sentences, last) - 1]) > first:
                last = sentence
            if own := facts[done : bisect_left(starts, last)]:
                last = max(last, own[-1].end)
                spans = [(fact.start - first, fact.end - first) for fact in own]
                yield Marked(*self.mark(head, text[first:last].rstrip(), spans), own)
            first, done = last, done + len(own)


def _pieces(text: str, spans: list[tuple[int, int]]) -> list[str]:
    """The text before each span and the span, by turns, and then the rest."""
    cuts = [0, *(place for span in spans for place in span), len(text)]
    return [text[cuts[index] : cuts[index + 1]] for index in range(len(cuts) - 1)]


class PaperFormat(Format):
    """The authors' format: numbered spans, and a chat turn that asks about one number."""

    tokens_a_span = 12
    _TAGS = ("<FACT>", "</FACT>", "<FACT_ID>", "<DOC_SEP>", "<QUESTION>", "</QUESTION>", "<ANSWER>", "</ANSWER>")
    _REPLY = re.compile(r"\s*<QUESTION>(.*?)</QUESTION>\s*<ANSWER>(.*?)</ANSWER>", re.DOTALL)

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        if not tokenizer.chat_template:
            raise CoLMLMError("The paper's format needs a chat template. Give an instruction-tuned model.")
        turn = [{"role": "user", "content": "\0"}]
        chat = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        self._before, self._after = chat.split("\0")
        reserved = {*self._TAGS, *(token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1)}
        self._reserved = re.compile("|".join(f"{re.escape(one[0])}(?={re.escape(one[1:])})" for one in reserved))

    def _plain(self, text: str) -> str:
        """The model's view of users' text, in which a space breaks up whatever it would take for a tag."""
        return self._reserved.sub(r"\g<0> ", text)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def mark(self, head: str, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[list[int]]]:
        marked = "".join(
            f"<FACT>{index // 2 + 1}<FACT_ID>{piece}</FACT>" if index % 2 else piece
            for index, piece in enumerate(map(self._plain, _pieces(text, spans)))
        )
        return self._ids(f"{self._before}{self._plain(head)}{marked}<DOC_SEP>\n\n"), [
            self._ids(f"What are the question and paraphrased answer for <FACT>{number + 1}<FACT_ID>?\n{self._after}")
            for number in range(len(spans))
        ]

    def reply(self, span: str, question: str, answer: str) -> list[int]:
        text = f"<QUESTION>{self._plain(question)}</QUESTION><ANSWER>{self._plain(answer)}</ANSWER>"
        return [*self._ids(text), self.tokenizer.eos_token_id]

    def read(self, span: str, reply: str) -> tuple[str, str] | None:
        match = self._REPLY.match(reply)
        return (match[1], match[2]) if match else None

    def is_whole(self, reply: str) -> bool:
        return "</ANSWER>" in reply


class CompactFormat(Format):
    """For small models, which cannot follow a number back to its span. It also takes a third of the tokens a span.

    document  Orlan founded the quartet in [ 1988 ].
    prompt    \\nthe quartet in [ 1988 ]
    reply     When did Orlan found the quartet?\\n the year 1988      (nothing after "?" if the answer is the span)
    """

    tokens_a_span = 2

    def mark(self, head: str, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[list[int]]]:
        pieces = _pieces(text, spans)
        marked = "".join(f"[ {piece} ]" if index % 2 else piece for index, piece in enumerate(pieces))
        prompts = []
        for start, end in spans:
            lead = " ".join(text[max(0, start - 40) : start].split(" ")[-4:]).rpartition("\n")[2]
            prompts.append(text_ids(self.tokenizer, f"\n {lead}[ {text[start:end]} ]"))
        return [*start_ids(self.tokenizer), *text_ids(self.tokenizer, f"{head}{marked}\n")], prompts

    def reply(self, span: str, question: str, answer: str) -> list[int]:
        question, answer = (" ".join(part.split()) for part in (question, "" if answer == span else answer))
        return [*text_ids(self.tokenizer, f" {question}" + f"\n {answer}" * bool(answer)), self.tokenizer.eos_token_id]

    def read(self, span: str, reply: str) -> tuple[str, str] | None:
        question, _, answer = reply.partition("\n")
        return question, answer.strip() or span


FORMATS = {"paper": PaperFormat, "compact": CompactFormat}
