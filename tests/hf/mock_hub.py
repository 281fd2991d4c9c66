"""A Hub on loopback, with one repository whose revisions are folders, and whose requests can be made to fail."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "someone/model"
CUT = "cut"  # in place of a status: the connection closes before the whole answer is sent


class Hub(ThreadingHTTPServer):
    def __init__(self, revisions):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = dict(revisions)  # each branch's or tag's folder
        self.commits = {}
        self.failures = {}  # a status, for each request whose path contains the key
        self.requests = []
        self.is_mirror = False  # which gives a bare 404 for an absent file

    def resolve(self, revision):
        folder = self.revisions.get(revision) or self.commits[revision]
        self.commits[commit := hashlib.sha1(str(folder).encode()).hexdigest()] = folder
        return commit, folder


@contextlib.contextmanager
def serving(revisions):
    with Hub(revisions) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        failure = next((status for part, status in self.server.failures.items() if part in path), None)
        status, headers, body = self.answer(path) if failure in (None, CUT) else (failure, {}, b"")
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and failure != CUT:
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self, path):
        if f"/{NAME}" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = [*path.partition(f"/{NAME}")[2].split("/", 3)[1:], "", "", ""][:3]
        commit, folder = self.server.resolve(revision or "main")
        headers = {"X-Repo-Commit": commit}
        if kind in ("", "revision"):
            return 200, headers, json.dumps({"id": NAME, "sha": commit}).encode()
        if not (folder / name).exists():
            return 404, {} if self.server.is_mirror else {**headers, "X-Error-Code": "EntryNotFound"}, b""
        if kind == "tree":
            sizes = {str(f.relative_to(folder)): f.stat().st_size for f in (folder / name).rglob("*") if f.is_file()}
            entries = [{"type": "file", "path": file, "size": size, "oid": "0"} for file, size in sizes.items()]
            return 200, headers, json.dumps(entries).encode()
        data = (folder / name).read_bytes()
        return 200, {**headers, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}, data
