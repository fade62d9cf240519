"""A Hub on loopback: as much of it as the real clients need to push and to download."""

import base64
import hashlib
import json
import re
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import RepoCard

TOKEN, USER = "hf_loopback", "org"
_LARGE = (".safetensors", ".sqlite", ".faiss", ".ivfdata", ".parquet", ".whl")
_API = re.compile(r"/api/(model|dataset|space)s/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?")
_FILE = re.compile(r"/(?:(dataset|space)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Refusal(Exception):
    """A status, and the code by which the client tells the cause."""


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=dict)  # each a mapping of names to bytes
    branches: dict = field(default_factory=dict)  # each a list of commits, oldest first

    def commit(self, files, branch="main", sha=None):
        self.commits[sha := sha or uuid.uuid4().hex + "0" * 8] = files
        self.branches.setdefault(branch, []).append(sha)
        return sha

    def sha(self, revision="main"):
        if (sha := self.branches.get(revision, [revision])[-1]) not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.sha(revision)]


@lru_cache(maxsize=256)
def _entry(name, data):
    entry = {
        "type": "file",
        "path": name,
        "size": len(data),
        "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(),
    }
    if name.endswith(_LARGE):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


def _listing(files, below, recursive):
    prefix = f"{below}/" if below else ""
    inside = {name: name.removeprefix(prefix) for name in files if name.startswith(prefix)}
    if below and not inside:
        raise Refusal(404, "EntryNotFound")
    folders = {prefix + rest.partition("/")[0] for rest in inside.values() if "/" in rest}
    entries = [_entry(name, files[name]) for name, rest in inside.items() if recursive or "/" not in rest]
    return entries + [{"type": "directory", "path": folder, "oid": "0" * 40, "size": 0} for folder in sorted(folders)]


class Hub:
    """`requests` has every (method, path). `fault(method, path)` may return a status to fail with."""

    def __init__(self):
        self.repos, self.large, self.requests, self.received = {}, {}, [], []
        self.fault, self.url = lambda method, path: None, None

    def __getitem__(self, name):
        return next(repo for (_, repo_id), repo in self.repos.items() if repo_id == name)

    def add(self, repo_id, folder, kind="model", sha=None):
        """Serve a folder as it is."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.repos.setdefault((kind, repo_id), Repository()).commit(files, sha=sha)

    def _repo(self, kind, repo_id, known):
        if (repo := self.repos.get((kind or "model", repo_id))) is None or (repo.private and not known):
            raise Refusal(404, "RepoNotFound")
        return repo

    def answer(self, method, target, body, known):
        """JSON or bytes, and headers."""
        path, query = urlsplit(target).path, urlsplit(target).query.lower()
        self.requests.append((method, path))
        if status := self.fault(method, path):
            raise Refusal(status, None)
        if match := _FILE.fullmatch(path):
            kind, repo_id, revision, name = (part and unquote(part) for part in match.groups())
            repo = self._repo(kind, repo_id, known)
            headers = {"X-Repo-Commit": repo.sha(revision)}
            if (data := repo.files(revision).get(name)) is None:
                raise Refusal(404, "EntryNotFound", headers)
            entry = _entry(name, data)
            return data, {**headers, "ETag": entry.get("lfs", entry)["oid"]}
        if method == "PUT":
            self.large[hashlib.sha256(body).hexdigest()] = body
            return {}, {}
        if ((method == "POST" and "paths-info" not in path) or "whoami" in path) and not known:
            raise Refusal(401, None)
        if match := _API.fullmatch(path):
            kind, repo_id, action, revision, below = (part and unquote(part) for part in match.groups())
            return self._about(
                self._repo(kind, repo_id, known), repo_id, action, revision or "main", below, body, query
            ), {}
        return self._general(path, json.loads(body or "{}")), {}

    def _general(self, path, request):
        if path == "/api/whoami-v2":
            return {"name": USER, "type": "user", "auth": {}}
        if path == "/api/validate-yaml":
            RepoCard(request["content"])
            return {}
        if path == "/api/repos/create":
            key = request.get("type", "model"), f"{request['organization']}/{request['name']}"
            if key not in self.repos:
                self.repos[key] = Repository(request.get("visibility") == "private")
                self.repos[key].commit({".gitattributes": b""})
            return {"url": f"{self.url}/{'' if key[0] == 'model' else key[0] + 's/'}{key[1]}"}
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{self.url}/large"}}}
            return {"objects": [{**one, **upload} for one in request["objects"]]}
        raise Refusal(404, None)

    def _about(self, repo, repo_id, action, revision, below, body, query):
        if action == "branch":
            repo.branches.setdefault(revision, [repo.sha(json.loads(body).get("startingPoint", "main"))])
            return {}
        files = repo.files(revision)
        if action == "tree":
            return _listing(files, below, "recursive=true" in query)
        if action == "paths-info":
            wanted = unquote(body.decode())
            return [entry for entry in _listing(files, "", True) if f"paths={entry['path']}" in wanted.split("&")]
        if action == "preupload":
            names = [one["path"] for one in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(_LARGE) else "regular" for name in names}
            return {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]}
        if action == "commit":
            sha = repo.commit(self._changed(repo, revision, body), revision)
            return {"commitOid": sha, "commitUrl": f"{self.url}/{repo_id}/commit/{sha}"}
        if action == "super-squash":
            for sha in repo.branches.pop(revision):
                del repo.commits[sha]
            repo.commit(files, revision)
            return {}
        card = RepoCard(files["README.md"].decode()).data.to_dict() if "README.md" in files else None
        listed = [{"rfilename": name} for name in files]
        return {"id": repo_id, "sha": repo.sha(revision), "private": repo.private, "siblings": listed, "cardData": card}

    def _changed(self, repo, revision, body):
        files = dict(repo.files(revision))
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", repo.sha(revision)) != repo.sha(revision):
                raise Refusal(412, None)
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.large[value["oid"]]
                )
                self.received.append(value["path"])
        return files


@contextmanager
def serve_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            known, status = self.headers.get("Authorization") == f"Bearer {TOKEN}", 200
            try:
                content, headers = hub.answer(self.command, self.path, body, known)
            except Refusal as refusal:
                status, code, *more = refusal.args
                content, headers = {"error": "refused"}, {**dict(*more), **({"X-Error-Code": code} if code else {})}
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            if status == 200 and (part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                status, content = 206, content[int(part[1]) : int(part[2] or len(content)) + 1]
            self.send_response(status)
            for header in {**headers, "Content-Length": len(content)}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        server.shutdown()


def environment_for(hub, home):
    """Of a process that knows no other Hub."""
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(home),
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # evaluate would report to another host
    }
