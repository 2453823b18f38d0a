"""A Hub on this machine that takes uploads, for the real client."""

import base64
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "a" * 40


class WritableHub(BaseHTTPRequestHandler):
    """It holds one repo, me/model. `server.faults` maps part of a path to its first few statuses."""

    def handle_any(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(f"{self.command} {path}")
        for part, statuses in server.faults.items():
            if part in path and statuses:
                return self.reply(statuses.pop(0), {"error": "as planned"})
        for pattern, answer in self.ROUTES.items():
            if found := re.fullmatch(pattern, path):
                return self.reply(*answer(self, body, *found.groups()))
        return self.reply(404, {"error": path})

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def reply(self, status, content, code=""):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "X-Error-Code": code}
        for header in (headers | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def create(self, body):
        server, status = self.server, 409 if self.server.branches else 200
        if not server.branches:
            server.branches["main"], server.private = {}, json.loads(body).get("visibility") == "private"
        return status, {"url": f"{server.url}/me/model"}

    def info(self, _):
        if not self.server.branches:
            return 404, {}, "RepoNotFound"
        files = [{"rfilename": name} for name in self.server.branches["main"]]
        return 200, {"id": "me/model", "sha": COMMIT, "private": self.server.private, "siblings": files}

    def branch(self, _, name):
        self.server.branches.setdefault(name, dict(self.server.branches["main"]))
        return 200, {}

    def tree(self, _, branch):
        if (files := self.server.branches.get(branch.replace(COMMIT, "main"))) is None:
            return 404, {}, "RevisionNotFound"
        return 200, [{"type": "file", "path": n, "size": len(c), "oid": COMMIT} for n, c in files.items()]

    def preupload(self, body):
        modes = {
            f["path"]: "lfs" if "safetensors" in f["path"] else "regular" for f in json.loads(body)["files"]
        }
        return 200, {"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]}

    def batch(self, body):
        def action(oid):
            return {"actions": {"upload": {"href": f"{self.server.url}/large/{oid}"}}}

        return 200, {"objects": [each | action(each["oid"]) for each in json.loads(body)["objects"]]}

    def large(self, body, oid):
        self.server.large[oid] = body
        return 200, {}

    def commit(self, body, branch):
        files = self.server.branches[branch]
        for kind, value in (json.loads(line).values() for line in body.splitlines()):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        self.server.commits += 1
        return 200, {"commitUrl": f"{self.server.url}/me/model/commit/{COMMIT}", "commitOid": COMMIT}

    def download(self, _, name):
        files = self.server.branches["main"]
        return (200, files[name]) if name in files else (404, {}, "EntryNotFound")

    ROUTES = {  # noqa: RUF012
        "/api/whoami-v2": lambda *_: (200, {"name": "me"}),
        "/api/validate-yaml": lambda *_: (200, {}),
        "/api/repos/create": create,
        "/api/models/me/model(?:/revision/.*)?": info,
        "/api/models/me/model/branch/(.*)": branch,
        "/api/models/me/model/tree/(.*)": tree,
        "/api/models/me/model/preupload/.*": preupload,
        "/api/models/me/model/commit/(.*)": commit,
        "/me/model.git/info/lfs/objects/batch": batch,
        "/large/(.*)": large,
        "/me/model/resolve/[^/]*/(.*)": download,
    }

    def log_message(self, *_):
        pass


def loopback_only(host, *arguments, resolve=socket.getaddrinfo, **options):
    assert host == "127.0.0.1", f"a test asked for {host}"
    return resolve(host, *arguments, **options)


@pytest.fixture
def hub(isolated, monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), WritableHub) as server:
        server.url, server.private, server.commits = f"http://127.0.0.1:{server.server_port}", False, 0
        server.branches, server.large, server.faults, server.requests = {}, {}, {}, []
        constants = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setenv("HF_TOKEN", "hf_" + "sEcReT7" * 5)
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setattr("surgery.hub.push.PAUSES", (0, 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
