"""A small Hugging Face Hub on loopback, speaking the real one's protocol."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_member"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.access = {}, {}, {}
        self.downloads = []
        self.outage = None  # an HTTP status, or "hang up"
        self.failing = ""  # the outage hits only the paths that hold this
        self.refusals = []  # the statuses and headers with which the next such requests are refused
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, files, branch="main", access="public"):
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[commit], self.access[name] = files, access
        self.branches[name, branch] = self.branches[name, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.refusals and hub.failing in path:
            return self.reply(*hub.refusals.pop(0))
        if hub.outage and hub.failing in path:
            return None if hub.outage == "hang up" else self.reply(hub.outage)
        if tree := re.fullmatch(r"/api/models/.+/tree/(\w+)", path):
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in hub.commits[tree[1]].items()
            ]
            return self.reply(200, body=json.dumps(entries).encode())
        route = re.fullmatch(r"/api/models/(.+?)(?:/revision/(.+))?()", path)
        route = route or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path)
        if not route:
            return self.reply(404)
        name, revision, file = (unquote(part or "") for part in route.groups())
        access = "public" if self.headers["Authorization"] == f"Bearer {TOKEN}" else hub.access.get(name)
        if name not in hub.access or access == "private":
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if access == "gated" and file:  # Anyone may list a gated model's files.
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        commit = hub.branches.get((name, revision or "main"))
        if commit is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if not file:
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.reply(200, body=json.dumps(info).encode())
        if file not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(file)
        etag = f'"{hashlib.sha256(files[file]).hexdigest()}"'
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": etag}, files[file])

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
