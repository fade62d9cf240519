"""One chat request, and whether its failure costs a chunk or ends the run."""

import json
import logging
import os
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from colmlm_hf.annotation.seed.prompt import Message
from colmlm_hf.errors import CoLMLMError

logger = logging.getLogger(__name__)

FAILED = "chunk: request failed"
TIMED_OUT = "chunk: request timed out"
CUT_OFF = "chunk: reply cut off"
REFUSED = "chunk: model refused"
EMPTY = "chunk: reply empty"

_OPENAI = "https://api.openai.com/v1"
_MAX_FAILURES_IN_A_ROW = 10
_CONNECT_SECONDS = 10.0
_LONGEST_WAIT = 120  # seconds; the client does not wait out a longer Retry-After
_CHECK_URL = "Check the URL, which usually ends in /v1"

# Servers disagree about status codes (Gemini has a 400 for a bad key), so their words count too.
_BAD_KEY = re.compile(r"api[ _-]?key", re.IGNORECASE)
_BAD_MODEL = re.compile(
    r"model_not_found|(?:invalid|unknown|unexpected) model|pinned to"
    r"|model\b.{0,120}(?:not found|not exist|not a valid)",
    re.IGNORECASE,
)
_NO_QUOTA = re.compile(r"insufficient[ _](?:quota|credit|balance)|credit balance|PerDay|per day", re.IGNORECASE)
_FILTERED = re.compile(r"content[ _](?:filter|policy)|invalid_prompt", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    text: str = ""
    failure: str | None = None
    tokens: tuple[int, int] | None = None  # input and output, if the server reports them
    cause: str | None = None  # of a failure of the request itself


def resolve_url(base_url: str | None) -> str:
    url = (base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI).strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise CoLMLMError("The endpoint is not an HTTP URL. Give one such as http://localhost:8000/v1.")
    return url


def public_url(url: str) -> str:
    """Without the user, password and query, which may be secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _openai() -> ModuleType:
    try:
        import openai
    except ImportError:
        raise CoLMLMError('An endpoint needs the openai client: pip install "colmlm-hf[annotate]"') from None
    return openai


def _spare_retries(response: Any) -> None:
    """An empty account has the status of a rate limit, but waiting does not fill it."""
    if response.status_code == 429 and _NO_QUOTA.search(response.read().decode(errors="replace")):
        response.headers["x-should-retry"] = "false"


class Endpoint:
    """Safe for threads. The key is read from the environment for each request."""

    def __init__(
        self, url: str, model: str, key_env: str, max_retries: int, timeout: float, options: dict[str, Any]
    ) -> None:
        self.url, self.name, self.model, self.key_env = url, public_url(url), model, key_env
        self.max_retries, self.timeout, self.options = max_retries, timeout, options
        self._client: Any = None
        self._failures = 0
        self._warned: set[str] = set()

    def complete(self, messages: list[Message], failed_before: bool = False) -> Reply:
        """A second run sends its earlier failures one after another, so those say nothing about the server."""
        reply = self._send(messages)
        if not reply.cause:
            self._failures = 0
            return reply
        self._failures += not failed_before
        if self._failures >= _MAX_FAILURES_IN_A_ROW:
            self._failures = 0
            raise CoLMLMError(
                f"{_MAX_FAILURES_IN_A_ROW} requests in a row to {self.name} failed, the last with {reply.cause}. Check "
                "the server, or lower the concurrency, then run again: the replies so far are kept."
            )
        if (kind := reply.cause.partition(":")[0]) not in self._warned:
            self._warned.add(kind)
            logger.warning("A request to %s failed with %s.", self.name, reply.cause)
        return reply

    def _send(self, messages: list[Message]) -> Reply:
        openai = _openai()
        client = self._connect().with_options(api_key=self._key() or "none")
        try:
            response = client.chat.completions.with_raw_response.create(
                model=self.model, messages=messages, extra_body=self.options
            ).http_response
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            response, timed_out = None, isinstance(error, openai.APITimeoutError)
        # Errors are raised out here, so that none is chained to one of the client's, which may quote the key.
        if response is None:
            self._check_reachable(client)
            if timed_out:
                return Reply(failure=TIMED_OUT, cause=f"no reply in {self.timeout:g} seconds")
            return Reply(failure=FAILED, cause="the connection broke")
        if response.is_success:
            return self._read(response.text)
        if (wait := response.headers.get("retry-after", "")).isdecimal() and int(wait) > _LONGEST_WAIT:
            raise CoLMLMError(f"{self.name} asks for a pause of {wait} seconds. Run again then: the replies are kept.")
        return self._judge(response.status_code, response.text)

    def _key(self) -> str:
        key = os.environ.get(self.key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CoLMLMError(f"{self.key_env} has characters that no API key has. Set it again.")
        if not key and self.name == _OPENAI:
            raise CoLMLMError(f"{self.name} needs an API key. Set {self.key_env}, or give another endpoint's URL.")
        return key

    def _connect(self) -> Any:
        if self._client is None:
            self._key()
            openai, parts = _openai(), urlsplit(self.url)
            client = openai.OpenAI(
                api_key="none",
                base_url=parts._replace(query="", fragment="").geturl(),
                default_query=dict(parse_qsl(parts.query)),
                max_retries=self.max_retries,
                timeout=openai.Timeout(self.timeout, connect=_CONNECT_SECONDS),
                http_client=openai.DefaultHttpxClient(event_hooks={"response": [_spare_retries]}),
            )
            self._check_reachable(client.with_options(api_key=self._key() or "none"))
            self._client = client
        return self._client

    def _check_reachable(self, client: Any) -> None:
        """Asks for the list of models, which is free. Any answer will do, and so will a server too busy to give one."""
        openai = _openai()
        try:
            client.with_options(max_retries=0, timeout=_CONNECT_SECONDS).models.with_raw_response.list()
            return
        except openai.APIStatusError:
            return
        except openai.APIConnectionError as error:
            cause = error.__cause__
        if type(cause).__name__ != "ReadTimeout":
            raise CoLMLMError(
                f"Cannot reach {self.name} ({self._quote(str(cause))}). Check the URL, and that the server is running."
            )

    def _read(self, body: str) -> Reply:
        try:
            data = json.loads(body)
        except ValueError:
            data = None
        if isinstance(data, dict) and data.get("error"):  # some gateways report errors as a success
            return self._judge(400, body)
        if not isinstance(data, dict) or not {"choices", "usage"}.intersection(data):
            problem = f"{self.name} answers with something other than a chat completion"
            if body.strip() and not body.lstrip().startswith('{"id"'):
                raise CoLMLMError(f"{problem}. {_CHECK_URL}.")
            return Reply(failure=FAILED, cause="an incomplete response")
        try:
            choice = (data.get("choices") or [{}])[0]
            message, finish = choice.get("message") or {}, str(choice.get("finish_reason")).lower()
            text, tokens = _content(message.get("content") or ""), _tokens(data.get("usage") or {})
        except (AttributeError, LookupError, TypeError, ValueError):
            return Reply(failure=FAILED, cause="a malformed response")
        text = self._hide(text.encode(errors="replace").decode(), shortest=12)
        if message.get("refusal") or finish.startswith("content_filter"):
            return Reply(text, REFUSED, tokens)
        if finish in ("length", "max_tokens", "error", "abort"):
            return Reply(text, CUT_OFF, tokens)
        return Reply(text, None if text.strip() else EMPTY, tokens)

    def _judge(self, status: int, body: str) -> Reply:
        said = f"HTTP {status}: {self._quote(_error_message(body))}"
        if status < 500 and _FILTERED.search(body):
            return Reply(failure=REFUSED)
        if status == 402 or (status in (400, 403, 429) and _NO_QUOTA.search(body)):
            raise CoLMLMError(f"The quota at {self.name} is used up ({said}). Raise it or wait, then run again.")
        if status in (400, 403, 404, 422) and _BAD_MODEL.search(body):
            raise CoLMLMError(f"{self.name} has no model {self.model!r} ({said}). Check the model's name.")
        if status in (401, 403) or (status == 400 and _BAD_KEY.search(body)):
            # The server's words are left out, because some repeat a part of the key.
            problem = "rejects the key in" if self._key() else "needs a key, and there is none in"
            raise CoLMLMError(
                f"{self.name} {problem} {self.key_env} (HTTP {status}). Set it to a key that may use {self.model!r}."
            )
        if status < 400 or status in (404, 405, 410, 501):
            raise CoLMLMError(f"{self.name} serves no chat completions ({said}). {_CHECK_URL}, and the model's name.")
        return Reply(failure=FAILED, cause=said)

    def _hide(self, text: str, shortest: int) -> str:
        """Shorter keys are placeholders such as "EMPTY", and may well be words of the text."""
        parts = urlsplit(self.url)
        for secret in (self._key(), parts.password, parts.query):
            if secret and len(secret) >= shortest:
                text = text.replace(secret, "[hidden]")
        return text

    def _quote(self, text: str) -> str:
        return " ".join(self._hide(text, shortest=4).split())[:200].rstrip(".")


def _content(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _tokens(usage: dict[str, Any]) -> tuple[int, int] | None:
    sent, written, total = (int(usage.get(f"{name}_tokens") or 0) for name in ("prompt", "completion", "total"))
    # Gemini counts reasoning only in the total.
    return (sent, max(written, total - sent)) if sent or total else None


def _error_message(body: str) -> str:
    try:
        found = json.loads(body)
    except ValueError:
        return "a web page" if body.lstrip().startswith("<") else body
    found = found[0] if found and isinstance(found, list) else found
    for name in ("error", "detail", "message"):
        found = found.get(name, found) if isinstance(found, dict) else found
    return str(found)
