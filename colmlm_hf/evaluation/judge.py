"""A model at an OpenAI-compatible endpoint that grades, and the strict reading of its replies."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from colmlm_hf.annotation.seed.cache import ReplyCache, digest
from colmlm_hf.annotation.seed.endpoint import Endpoint, resolve_url
from colmlm_hf.annotation.seed.prompt import Message
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.options import JUDGE, Options

logger = logging.getLogger(__name__)

Reading = TypeVar("Reading")
_RETRIES, _TIMEOUT_SECONDS = 5, 600
_THOUGHTS = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_OPENING = re.compile(
    r"\W*(?:(?:grade|verdict|answer)\W*:\W*)?([a-z]+(?:[ _]attempted)?)(?:[*`'\"]*(?:[.,:;!)\n]| +[-–(]|\s*\Z))"
)


def read_label(reply: str, labels: Mapping[str, Reading]) -> Reading | None:
    """The label that the reply opens with, standing alone. None if there is none, or if it names another too."""
    reply = reply.lower()
    opening = _OPENING.match(reply)
    found = labels.get(opening[1].replace(" ", "_")) if opening else None
    named = {meaning for label, meaning in labels.items() if re.search(rf"\b{label.replace('_', '[ _]')}\b", reply)}
    return found if named <= {found} else None


def conversation(instruction: str, examples: Iterable[tuple[str, str]], case: str) -> list[Message]:
    turns = [("system", instruction)]
    for asked, said in examples:
        turns += [("user", asked), ("assistant", said)]
    return [{"role": role, "content": content} for role, content in [*turns, ("user", case)]]


class Judge:
    """Replies that could be read are kept in COLMLM_HOME, and never paid for twice."""

    def __init__(self, model: str, options: Options) -> None:
        try:
            request = {"temperature": 0, **json.loads(options.judge_options or "{}")}
        except (TypeError, ValueError):
            raise CoLMLMError("""--judge-options takes a JSON object, such as '{"max_tokens": 500}'.""") from None
        request = {name: value for name, value in request.items() if value is not None}
        url, key = resolve_url(options.judge_url), options.judge_key_env or "OPENAI_API_KEY"
        self._endpoint = Endpoint(url, model, key, _RETRIES, _TIMEOUT_SECONDS, request)
        self._cache, self._concurrency = ReplyCache(None), options.judge_concurrency or 8
        self.description = {"model": model, "options": request, "endpoint": digest([self._endpoint.name])[:16]}

    @classmethod
    def of(cls, options: Options) -> "Judge | None":
        if options.judge is not None:
            return cls(options.judge, options)
        if any(getattr(options, name) is not None for name in {*JUDGE, "judge_prompt"}):
            raise CoLMLMError("The judge's options need its name too. Give --judge.")
        return None

    def check(self) -> None:
        """One short request, so that a wrong URL, name or key stops the run before it starts."""
        if cause := self._endpoint.complete([{"role": "user", "content": "Reply with the one word: ready"}]).cause:
            raise CoLMLMError(f"The judge at {self._endpoint.name} failed with {cause}. Check it, and --judge-options.")

    def ask(
        self, conversations: Sequence[list[Message]], read: Callable[[str], Reading | None]
    ) -> list[tuple[Reading | None, str]]:
        """For each, what `read` makes of the reply, or None; and the reply, or why there was none."""
        with ThreadPoolExecutor(self._concurrency) as pool:
            return list(pool.map(lambda messages: self._ask(messages, read), conversations))

    def controls(self, cases: Sequence[tuple[list[Message], Reading]], read: Callable[[str], Reading | None]) -> float:
        """The share of plain cases that it grades as expected. A weak judge's replies are readable, and wrong."""
        replies = self.ask([messages for messages, _ in cases], read)
        right = sum(reading == expected for (reading, _), (_, expected) in zip(replies, cases, strict=True))
        if right < len(cases):
            logger.warning(f"The judge got {right} of {len(cases)} plain control cases right. Use a stronger one.")
        return right / len(cases)

    def _ask(self, messages: list[Message], read: Callable[[str], Any]) -> tuple[Any, str]:
        key = digest([self.description, messages])
        with self._cache.claim(key):
            if (text := self._cache.get(key)) is not None:
                return read(text), text
            reply = self._endpoint.complete(messages)
            if reply.failure:
                return None, f"({reply.failure.removeprefix('chunk: ')}) {reply.text}".rstrip()
            text = _THOUGHTS.sub("", reply.text).strip()
            if (reading := read(text)) is not None:
                self._cache.put(key, text)
            return reading, text
