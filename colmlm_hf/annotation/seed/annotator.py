"""The seed annotator: a strong model marks the facts of each document, chunk by chunk in one conversation."""

import json
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

from colmlm_hf.annotation.annotator import Annotator, Outcome
from colmlm_hf.annotation.leaks import LEAKS_ANSWER, has_answer
from colmlm_hf.annotation.seed.alignment import align
from colmlm_hf.annotation.seed.budget import Budget, no_usage
from colmlm_hf.annotation.seed.cache import ReplyCache, digest
from colmlm_hf.annotation.seed.chunks import chunks, estimate_tokens
from colmlm_hf.annotation.seed.endpoint import TIMED_OUT, Endpoint, Reply, public_url, resolve_url
from colmlm_hf.annotation.seed.later_text import LEAKS_LATER_TEXT, LaterText
from colmlm_hf.annotation.seed.prompt import Message, conversation, instructions, remembered
from colmlm_hf.corpus.documents import Document, Fact, check_text
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.corpus.tags import to_tags
from colmlm_hf.errors import CoLMLMError

logger = logging.getLogger(__name__)

NO_COPY = "chunk: reply strays from the text"
OVER_BUDGET = "chunk: token budget spent"

_MARKED_GROWTH = 2.5  # how much longer its tags make a text


@dataclass(frozen=True)
class _Chunk:
    start: int
    text: str
    escaped: str
    history: list[int]
    key: str


@dataclass(frozen=True)
class _Process:
    """What the threads of one process share."""

    endpoint: Endpoint
    cache: ReplyCache
    budget: Budget


class SeedAnnotator(Annotator):
    """Finds spans, questions and answers with `model` at an OpenAI-compatible endpoint.

    `base_url` defaults to OPENAI_BASE_URL, then to OpenAI's own. `concurrency` and `token_budget` (input plus output)
    hold for each process. `request_options`, such as `{"reasoning_effort": "low"}`, go into every request.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key_env: str = "OPENAI_API_KEY",
        concurrency: int = 8,
        max_retries: int = 5,
        timeout: float = 300.0,
        token_budget: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        chunk_tokens: int = 512,
        request_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not check_text(model, "The seed model").strip():
            raise CoLMLMError("The seed model has no name. Give the one that the endpoint knows it by.")
        # Not quoted, because it may be the key itself.
        if not (api_key_env.isidentifier() and (api_key_env.isupper() or api_key_env in os.environ)):
            raise CoLMLMError("api_key_env takes the name of an environment variable. Put the key in that variable.")
        _check_count("concurrency", concurrency, 1)
        _check_count("max_retries", max_retries, 0)
        _check_count("token_budget", token_budget or 0, 0)
        _check_count("chunk_tokens", chunk_tokens, 16)
        if not timeout > 0:
            raise CoLMLMError(f"timeout is {timeout}. Give a positive number of seconds.")
        self.model = model
        self.base_url = resolve_url(base_url)
        self.api_key_env = api_key_env
        self.concurrency = concurrency
        self.max_retries = max_retries
        self.timeout = timeout
        self.token_budget = token_budget
        self.cache_dir = None if cache_dir is None else os.fspath(cache_dir)
        self.chunk_tokens = chunk_tokens
        self.request_options = _checked_options(request_options or {})

    def identity(self) -> dict[str, Any]:
        return {
            "annotator": "seed",
            "model": self.model,
            "endpoint": public_url(self.base_url),
            "prompt": digest(instructions("title"))[:16],
            "chunk_tokens": self.chunk_tokens,
            "request_options": self.request_options,
        }

    @property
    def usage(self) -> Counter[str]:
        """`requests` sent, `cached_requests`, `input_tokens` and `output_tokens` so far in this process."""
        return self._process().budget.usage()

    def estimate(self, documents: Sequence[Document]) -> Counter[str]:
        """About what `annotate` would add to `usage`, reasoning apart. Sends and writes nothing."""
        total, cache = no_usage(), self._process().cache
        for document in documents:
            plan = list(self._plan(document, Sentences(document.text)))
            sizes = [estimate_tokens(chunk.escaped) for chunk in plan]
            for chunk, size in zip(plan, sizes, strict=True):
                if cache.get(chunk.key) is not None:
                    total["cached_requests"] += 1
                    continue
                history = round(sum(sizes[index] for index in chunk.history) * (1 + _MARKED_GROWTH))
                sent = estimate_tokens(instructions(document.title)) + history + size
                total.update(requests=1, input_tokens=sent, output_tokens=round(size * _MARKED_GROWTH))
        return total

    def annotate(self, documents: Sequence[Document], rank: int | None = None) -> list[Outcome]:
        if not documents:
            return []
        stop = threading.Event()
        # Unlike an executor, this pool does not wait for requests in flight after Ctrl-C or an error.
        with ThreadPool(min(self.concurrency, len(documents))) as pool:
            try:
                outcomes = dict(pool.imap_unordered(partial(self._numbered, stop), enumerate(documents)))
            finally:
                stop.set()
        return [outcomes[number] for number in range(len(documents))]

    def __call__(self, batch: Mapping[str, Any], rank: int | None = None) -> dict[str, Any]:
        """The `facts` column for a batch, with a warning if some of it is missing."""
        caller = _Watched(self)
        columns = caller(batch, rank)
        if caller.failures:
            logger.warning(
                "Some chunks have no facts (%s). To try them again, map with load_from_cache_file=False: replies that "
                "were paid for are reused.",
                ", ".join(f"{reason.removeprefix('chunk: ')}: {count}" for reason, count in caller.failures.items()),
            )
        return columns

    def _process(self) -> _Process:
        # Named after the process, because a fork must not share its parent's connections and locks.
        name = f"_process_{os.getpid()}"
        if name not in vars(self):
            endpoint = Endpoint(
                self.base_url, self.model, self.api_key_env, self.max_retries, self.timeout, self.request_options
            )
            vars(self).setdefault(name, _Process(endpoint, ReplyCache(self.cache_dir), Budget(self.token_budget)))
        return vars(self)[name]

    def _plan(self, document: Document, sentences: Sentences) -> Iterator[_Chunk]:
        for name, text in (("title", document.title), ("text", document.text)):
            check_text(text, f"The {name} of document {document.id!r}")
        pieces = list(chunks(sentences, self.chunk_tokens))
        setting = [self.model, public_url(self.base_url), self.request_options, instructions(document.title)]
        for index, (start, text) in enumerate(pieces):
            history = remembered(index)
            # Earlier replies are left out of the key, so that a chunk which is tried again spares those after it.
            key = digest([setting, [pieces[earlier][1] for earlier in history], text])
            yield _Chunk(start, text, to_tags(text, ()), history, key)

    def _numbered(self, stop: threading.Event, item: tuple[int, Document]) -> tuple[int, Outcome]:
        try:
            return item[0], self._annotate_one(item[1], stop)
        except Exception:
            stop.set()
            raise

    def _annotate_one(self, document: Document, stop: threading.Event) -> Outcome:
        sentences = Sentences(document.text)
        later_text = LaterText(document.title, sentences)
        facts: list[Fact] = []
        drops: Counter[str] = Counter()
        turns: dict[int, tuple[str, str]] = {}
        complete = True
        for index, chunk in enumerate(self._plan(document, sentences)):
            if stop.is_set():
                complete = False
                break
            messages = conversation(document.title, [turns[at] for at in chunk.history if at in turns], chunk.escaped)
            marked = self._mark(chunk, messages, stop)
            if isinstance(marked, str):
                drops[marked] += 1
                complete = False
                continue
            drops += marked[1]
            kept = []
            for fact in marked[0]:
                placed = replace(fact, start=chunk.start + fact.start, end=chunk.start + fact.end)
                if has_answer(fact.question or "", chunk.text[fact.start : fact.end], fact.answer):
                    drops[LEAKS_ANSWER] += 1
                elif later_text.is_in_question(placed):
                    drops[LEAKS_LATER_TEXT] += 1
                else:
                    kept.append(fact)
                    facts.append(placed)
            # The model is shown a clean version of its reply, so that it does not imitate its own mistakes.
            turns[index] = chunk.escaped, to_tags(chunk.text, kept)
        return Outcome(replace(document, facts=tuple(facts)), drops, complete)

    def _mark(
        self, chunk: _Chunk, messages: list[Message], stop: threading.Event
    ) -> tuple[list[Fact], Counter[str]] | str:
        """The chunk's facts and drops, or the reason that it failed."""
        cache = self._process().cache
        if marked := self._recall(chunk):
            return marked
        with cache.claim(chunk.key):
            if marked := self._recall(chunk):
                return marked
            reply = self._request(messages, cache.has_failed(chunk.key), stop)
            if reply.cause:
                cache.note_failure(chunk.key)
            if reply.failure:
                return reply.failure
            if marked := align(chunk.text, reply.text):
                cache.put(chunk.key, reply.text)
            return marked or NO_COPY

    def _recall(self, chunk: _Chunk) -> tuple[list[Fact], Counter[str]] | None:
        process = self._process()
        reply = process.cache.get(chunk.key)
        marked = None if reply is None else align(chunk.text, reply)
        if marked:
            process.budget.count(cached_requests=1)
        return marked

    def _request(self, messages: list[Message], failed_before: bool, stop: threading.Event) -> Reply:
        process = self._process()
        sizes = [estimate_tokens(message["content"]) for message in messages]
        expected = sum(sizes), round(sizes[-1] * _MARKED_GROWTH)
        if not process.budget.reserve(sum(expected)):
            return Reply(failure=OVER_BUDGET)
        cost = None
        try:
            if stop.is_set():
                return Reply(failure=OVER_BUDGET)  # the call has ended, so nobody reads the reason
            reply = process.endpoint.complete(messages, failed_before)
            if reply.failure == TIMED_OUT:
                cost = expected  # the server may have finished, and billed, all the same
            else:
                cost = reply.tokens or ((expected[0], estimate_tokens(reply.text)) if reply.text else (0, 0))
            return reply
        finally:
            process.budget.settle(sum(expected), cost)


class _Watched(Annotator):
    """Sees the outcomes of one call of a map function, which only returns their facts."""

    def __init__(self, annotator: Annotator) -> None:
        self.annotator = annotator
        self.failures: Counter[str] = Counter()

    def annotate(self, documents: Sequence[Document], rank: int | None = None) -> list[Outcome]:
        outcomes = self.annotator.annotate(documents, rank)
        for outcome in outcomes:
            self.failures.update({reason: n for reason, n in outcome.drops.items() if reason.startswith("chunk: ")})
        return outcomes


def _check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise CoLMLMError(f"{name} is {value!r}. Give a whole number of {least} or more.")


def _checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    if ours := sorted({"messages", "model", "stream"}.intersection(options)):
        raise CoLMLMError(f'request_options cannot set "{ours[0]}". Leave it out.')
    try:
        return json.loads(json.dumps({**options}, sort_keys=True, allow_nan=False))
    except (TypeError, ValueError):
        raise CoLMLMError("request_options must be a mapping of plain JSON values.") from None
