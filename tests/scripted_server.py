"""An OpenAI-compatible server on loopback that does what a test tells it to."""

import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    path: str
    key: str
    body: dict
    time: float

    @property
    def chunk(self):
        return self.body["messages"][-1]["content"]


@dataclass
class Response:
    """A string `body` is sent as it is, and None hangs up."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0


def tag_years(text):
    return re.sub(r"\b(?:1\d|20)\d\d\b", r'<FACT q="In which year was that?" a="the year \g<0>">\g<0></FACT>', text)


def completion(content, finish="stop", tokens=(100, 20), delay=0, **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": content, **message}}
    body = {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted", "choices": [choice]}
    if tokens:
        body["usage"] = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}
    return Response(body, delay=delay)


def error(status, message, code=None, headers=None):
    return Response({"error": {"message": message, "code": code}}, status, headers or {})


class ScriptedServer:
    """`with ScriptedServer(script) as server:` serves at `server.url`, and keeps the chat requests in `requests`.

    `script(request)` returns a `Response`, the text of a reply, or None for the default, which tags the years.
    """

    def __init__(self, script=None):
        self.script = script
        self.requests = []
        self._closed = threading.Event()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()

    def answer(self, request):
        self.requests.append(request)
        if request.path.partition("?")[0] != "/v1/chat/completions":
            return error(404, "Not Found")
        response = self.script(request) if self.script else None
        if not isinstance(response, Response):
            response = completion(tag_years(request.chunk) if response is None else response)
        self._closed.wait(response.delay)
        return response


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(Response({"object": "list", "data": [{"id": "scripted", "object": "model"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self._send(self.server.owner.answer(Request(self.path, key, body, time.monotonic())))

    def _send(self, response):
        if response.body is None:
            return
        raw = isinstance(response.body, str)
        data = (response.body if raw else json.dumps(response.body)).encode()
        headers = {"Content-Type": "text/html" if raw else "application/json", "Content-Length": len(data)}
        with suppress(ConnectionError):  # the client has timed out
            self.send_response(response.status)
            for name, value in (headers | response.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
