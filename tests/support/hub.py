"""A fake model hub on loopback. It counts downloads, and can delay or truncate them."""

import hashlib
import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class StandInHub(ThreadingHTTPServer):
    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.revisions = {}  # (repository, branch or commit) -> (commit, folder)
        self.gated = {}  # repository -> the required token
        self.downloads = Counter()  # by (repository, file)
        self.delay = 0.0
        self.cut = set()  # files whose downloads stop halfway
        self.refusals = {}  # (method, file or "listing") -> the next answers, as (status, headers)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def serve_this_process(self, monkeypatch, cache):
        """huggingface_hub reads its environment variables on import, so this sets its constants."""
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def publish(self, repository, folder, branch="main"):
        commit = hashlib.sha1(f"{repository}:{branch}:{folder}".encode()).hexdigest()
        for revision in (branch, commit):
            self.revisions[repository, revision] = (commit, folder)
        return commit

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        listing = parts[:2] == ["api", "models"]
        parts = parts[2:] if listing else parts
        repository = "/".join(parts[:2])
        revision = parts[3] if len(parts) > 3 else "main"
        hub = self.server
        target = "listing" if listing else "/".join(parts[4:])
        if refusals := hub.refusals.get((self.command, target)):
            status, headers = refusals.pop(0)
            return self._send(status, b"{}", **headers)
        if (repository, revision) not in hub.revisions:
            known = any(name == repository for name, _ in hub.revisions)
            return self._refuse(404, "RevisionNotFound" if known else "RepoNotFound")
        commit, folder = hub.revisions[repository, revision]
        if listing:
            files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
            siblings = [{"rfilename": str(path)} for path in files]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            return self._send(200, json.dumps(info).encode())
        token = hub.gated.get(repository)
        if token and self.headers.get("Authorization") != f"Bearer {token}":
            return self._refuse(401, "GatedRepo")
        name = "/".join(parts[4:])
        if not (folder / name).is_file():
            return self._refuse(404, "EntryNotFound", **{"X-Repo-Commit": commit})
        content = (folder / name).read_bytes()
        if self.command == "GET":
            hub.downloads[repository, name] += 1
            time.sleep(hub.delay)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        return self._send(200, content, name in hub.cut, **headers)

    do_HEAD = do_GET

    def _refuse(self, status, code, **headers):
        self._send(status, b"{}", **{"X-Error-Code": code, **headers})

    def _send(self, status, content, cut=False, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if cut else content)

    def log_message(self, *_):
        pass
