"""As much of the Hub as its real clients need for downloading."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


@contextmanager
def serve_hub(tmp_path):
    """Serves each folder tmp_path/NAME as the repository org/NAME, of either kind. Yields the environment for it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            api, parts = parts[0] == "api", parts[parts[0] == "datasets" :]
            name, *rest = (parts[3:] if api else parts[1:]) or ["-"]
            folder, body, headers = tmp_path / name, None, {"X-Repo-Commit": COMMIT}
            files = {
                path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
            }
            if not files:
                headers = {"X-Error-Code": "RepoNotFound"}
            elif api and rest[:1] == ["tree"]:
                entries = [
                    {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                    for n, d in files.items()
                ]
                body = json.dumps([] if rest[2:] else entries).encode()
            elif api:
                body = json.dumps(
                    {"id": f"org/{name}", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            elif (body := files.get("/".join(rest[2:]))) is None:
                headers["X-Error-Code"] = "EntryNotFound"
            self.send_response(404 if body is None else 200)
            body = body or b""
            for header in {**headers, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": tmp_path / "home",
            "HF_HUB_OFFLINE": 0,
        }
        server.shutdown()
