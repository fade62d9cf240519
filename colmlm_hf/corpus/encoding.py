"""Documents and questions as the token sequences that training and indexing read."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from colmlm_hf.corpus.documents import START, Document
from colmlm_hf.corpus.markup import ControlIds, start_ids, text_ids, texts_ids, tokenize
from colmlm_hf.corpus.outline import Outline
from colmlm_hf.corpus.sentences import Sentences


class Branch(NamedTuple):
    """Tokens that continue the first `after` tokens of a passage, and that nothing else attends to."""

    after: int
    ids: list[int]


@dataclass
class Passage:
    """One sequence for the model: a window of a document, or a question."""

    ids: list[int]
    predicted: list[bool]  # whether each token is a target of the next-token loss
    keys: list[int] = field(default_factory=list)  # where `<FACT>`, or a question's `<FACT-q>`, is the input
    branches: list[Branch] = field(default_factory=list)  # one per key, for late keys
    first_character: int = 0  # of a window, in its document's text
    key_id: int | None = None  # where `ids` have no blocks: each key is a branch of this token, after `keys[i]` tokens

    @classmethod
    def prompt(cls, ids: list[int]) -> "Passage":
        """Read only for the state at its last token."""
        return cls(ids, [False] * len(ids), [len(ids) - 1])

    def __len__(self) -> int:
        own_keys = 0 if self.key_id is None else len(self.keys)
        return len(self.ids) + sum(len(branch.ids) for branch in self.branches) + own_keys

    def key_branches(self) -> list[Branch]:
        return [] if self.key_id is None else [Branch(after, [self.key_id]) for after in self.keys]

    def extend(self, ids: Sequence[int], predicted: bool) -> None:
        self.ids += ids
        self.predicted += [predicted] * len(ids)


class _Block(NamedTuple):
    before: int  # the span's first token
    span_end: int  # one past its last token
    sentence_end: int
    ids: list[int]  # the value between `<FACT>` and `</FACT>`, or nothing if the text stays plain
    span: str
    written: int  # how many of `ids` the model has to write


class Encoder:
    """Inserts blocks into text that is tokenized once, so that without them the ids are those of the plain text.

    With `blocks=False` the text stays plain, and each `<FACT>` is a branch off it. With `marked=False` there is no
    `<FACT>` at all, and a key is the state of the token before the span.
    """

    def __init__(
        self,
        tokenizer: Any,
        control: ControlIds,
        window: int,
        late_keys: bool = False,
        blocks: bool = True,
        marked: bool = True,
    ) -> None:
        self.tokenizer, self.control, self.window, self.late_keys = tokenizer, control, window, late_keys
        self.blocks, self.marked = blocks, marked
        self.start = start_ids(tokenizer)
        self.newline = text_ids(tokenizer, "\n")

    def questions(self, texts: list[str], max_length: int | None = None) -> list[list[int]]:
        kept = slice(None if max_length is None else max_length - 1)
        return [[*(self.start + ids)[kept], self.control.question] for ids in texts_ids(self.tokenizer, texts)]

    def probes(self, texts: list[str], max_length: int | None = None) -> list[list[int]]:
        """As `questions`, but a text that ends in "…" is a sentence start, and is queried at `<FACT>`."""
        rows = self.questions([text.removesuffix(START).rstrip() for text in texts], max_length)
        mark = [self.control.fact] * self.marked
        return [
            (ids[:-1] + mark or ids) if text.endswith(START) else ids for text, ids in zip(texts, rows, strict=True)
        ]

    def question(self, text: str) -> Passage:
        return Passage.prompt(self.questions([text])[0])

    def document(
        self,
        document: Document,
        values: Sequence[str] | None = None,
        eos: bool = False,
        queries: Sequence[list[int]] | None = None,
    ) -> list[Passage]:
        """Windows of at most `window` tokens, unless one block needs more, that begin with the title and headings.

        Their keys, taken in order, are the document's facts. `values` replace the spans inside the blocks, and
        `queries` are ids that the model writes before each value.
        """
        head = f"{document.title}\n\n" if document.title else ""
        encoding = tokenize(self.tokenizer, head + document.text, return_offsets_mapping=True)
        ids = encoding["input_ids"] + ([self.tokenizer.eos_token_id] if eos else [])
        ends = [end - len(head) for _, end in encoding["offset_mapping"]]
        starts = [start - len(head) for start, _ in encoding["offset_mapping"]]
        sentences = Sentences(document.text)

        def token_at(offset: int) -> int:
            # Some tokenizers give the space before a word, or before any digit, a token of its own.
            return bisect_right(ends, offset - (document.text[offset - 1 : offset] == " "))

        facts = document.facts or ()
        spans = [document.text[fact.start : fact.end] for fact in facts]
        spaces = [" " if document.text[fact.start - 1 : fact.start] == " " else "" for fact in facts]
        inside = [space + value for space, value in zip(spaces, spans if values is None else values, strict=True)]
        blocks = []
        contents = zip(queries or [[]] * len(facts), texts_ids(self.tokenizer, inside), strict=True)
        for fact, span, (query, value) in zip(facts, spans, contents, strict=True):
            before = token_at(fact.start)
            span_end = max(before + 1, bisect_left(starts, fact.end))
            sentence_end = max(span_end, bisect_left(starts, sentences.around(fact.start, fact.end)[1]))
            block = [self.control.fact, *query, *value, self.control.fact_end] if self.blocks and self.marked else []
            blocks.append(_Block(before, span_end, sentence_end, block, span, 1 + len(query)))

        body = bisect_right(ends, 0)
        outline = Outline(document.text)

        def offset_of(token: int) -> int:
            return max(0, starts[token]) if token < len(starts) else len(document.text)

        def prefix(token: int) -> list[int]:
            headings = "".join(f"{line}\n\n" for line in outline.lines_above(offset_of(token), document.title))
            return [*self.start, *ids[:body], *text_ids(self.tokenizer, headings)][: self.window // 2]

        breaks = {token_at(start) for start in sentences.starts}
        firsts = [block.before for block in blocks]
        passages: list[Passage] = []
        for first, last in _windows(body, len(ids), blocks, breaks, lambda token: self.window - len(prefix(token))):
            passage = Passage(
                [], [], first_character=offset_of(first), key_id=None if self.blocks else self.control.fact
            )
            passage.extend(prefix(first), predicted=not passages)
            self._fill(passage, ids, first, last, blocks[bisect_left(firsts, first) : bisect_left(firsts, last)])
            passages.append(passage)
        return passages

    def _fill(self, passage: Passage, ids: list[int], first: int, last: int, blocks: list[_Block]) -> None:
        length_after = {}  # a token's end in the plain ids -> its end in the passage
        waiting = blocks[::-1]
        for index in range(first, last):
            while waiting and waiting[-1].before == index:
                if not (self.marked or passage.ids):  # a span that begins the text has no token before it
                    passage.extend(self.newline, predicted=False)
                passage.keys.append(len(passage.ids) - (not self.marked))
                block = waiting.pop()
                passage.extend(block.ids[: block.written], predicted=True)
                passage.extend(block.ids[block.written :], predicted=False)
            passage.extend([ids[index]], predicted=True)
            length_after[index + 1] = len(passage.ids)
        if self.late_keys:
            for block, span in zip(blocks, texts_ids(self.tokenizer, [f" {one.span}" for one in blocks]), strict=True):
                again = [*self.newline, *span, self.control.question]
                passage.branches.append(Branch(length_after[min(block.sentence_end, last)], again))


def _windows(
    first: int, end: int, blocks: list[_Block], breaks: set[int], room_at: Callable[[int], int]
) -> Iterator[tuple[int, int]]:
    """Cut tokens `first:end` into ranges that fit: between sentences if possible, and never inside a span."""
    cost = [1] * end
    inside: set[int] = set()
    for block in blocks:
        cost[block.before] += len(block.ids)
        inside.update(range(block.before + 1, block.span_end))
    while first < end:
        last, used, room = first + 1, cost[first], room_at(first)
        while last < end and used + cost[last] <= room:
            last, used = last + 1, used + cost[last]
        if last < end:
            cuts = [cut for cut in range(last, first, -1) if cut not in inside]
            if cuts:
                last = next((cut for cut in cuts if cut in breaks), cuts[0])
            while last in inside:
                last += 1
        yield first, last
        first = last
