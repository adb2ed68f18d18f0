"""A stand-in for the Hugging Face hub on loopback, with one repository and failures on demand."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

REPO = "owner/model"
COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    """The attributes say what it serves and how it fails, and record what it was asked."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}
        self.gated = False
        self.honours_ranges = True
        # For each kind of request, these are the statuses and headers with which the next ones are refused.
        self.refusals = {"listing": [], "HEAD": [], "GET": []}
        self.cuts = {}  # For each file, these are the offsets at which its next responses break off.
        self.cdn = None  # Requests for a file's bytes are redirected to this other `MockHub`.
        self.requests = []
        self.tokens = []
        self.bytes_sent = {}


class _Handler(BaseHTTPRequestHandler):
    """Answers the listing of the repository, and HEAD and GET of its files."""

    def do_GET(self):
        hub = self.server
        path = unquote(self.path.partition("?")[0])
        hub.requests.append(path)
        hub.tokens.append(self.headers.get("Authorization"))
        name = path.removeprefix(f"/{REPO}/resolve/main/")
        is_listing = path == f"/api/models/{REPO}"
        if refusals := hub.refusals["listing" if is_listing else self.command]:
            status, headers = refusals.pop(0)
            self.reply(status, b"", headers)
        elif is_listing:
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode())
        elif name not in hub.files:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.gated:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(name)

    do_HEAD = do_GET

    def send_file(self, name):
        hub = self.server
        body = hub.files[name]
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        if hub.cdn:
            location = f"http://127.0.0.1:{hub.cdn.server_port}{self.path}"
            linked = {"X-Linked-Etag": etag, "X-Linked-Size": len(body)}
            self.reply(302, b"", {"X-Repo-Commit": COMMIT, "Location": location, **linked})
            return
        headers = {"X-Repo-Commit": COMMIT, "ETag": etag}
        status = 200
        start = 0
        end = len(body)
        if hub.honours_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            status = 206
            start = int(asked[1])
            end = int(asked[2]) + 1 if asked[2] else end
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(body)}"
        headers["Content-Length"] = end - start
        if self.command == "GET":
            if hub.cuts.get(name):
                end = hub.cuts[name].pop(0)
            hub.bytes_sent[name] = hub.bytes_sent.get(name, 0) + len(body[start:end])
        self.reply(status, body[start:end], headers)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def cached_models():
    """Return the GGUF files under the cache folder of the `hub` fixture."""
    return list(Path("cache").rglob("*.gguf"))


def put_in_other_cache(layout, name, data):
    """Write a file of the repository into another tool's cache, and return its path.

    `layout` is "hub" for Hugging Face's cache, "llama.cpp" for that program's, or "flat" for its older one.
    """
    path = {
        "hub": Path("huggingface/models--owner--model/snapshots", COMMIT, name),
        "llama.cpp": Path("cache/llama.cpp/models--owner--model/snapshots", COMMIT, name),
        "flat": Path("cache/llama.cpp", f"owner_model_{name}"),
    }[layout]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path.absolute()
