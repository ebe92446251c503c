"""As much of the Hugging Face Hub as its client needs to download a model, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ADVICE = "Access to this model is restricted. Visit its page to ask for access."


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.gated, self.downloads, self.down = {}, set(), [], False
        self.faults = []  # the status and headers of each next reply, or None to answer it as usual
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, folder, branch="main"):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[repository, branch] = self.commits[repository, commit] = commit, files
        return commit

    def stop(self):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_GET(self):
        hub = self.server
        hub.answering.wait()
        if hub.faults and (fault := hub.faults.pop(0)):
            return self.reply(fault[0], {}, **fault[1])
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", urlsplit(self.path).path)
        if hub.down or not route:
            return self.reply(403 if hub.down else 404, {})
        repository, action, revision, file = (unquote(part or "") for part in route.groups())
        if (repository, revision or "main") not in hub.commits:
            code = "RevisionNotFound" if (repository, "main") in hub.commits else "RepoNotFound"
            return self.reply(404, {}, X_Error_Code=code)
        commit, files = hub.commits[repository, revision or "main"]
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if action == "tree":
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            return self.reply(200, entries)
        if action != "resolve":
            return self.reply(200, {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        if repository in hub.gated:
            return self.reply(
                403 if self.headers["Authorization"] else 401, {}, X_Error_Code="GatedRepo", X_Error_Message=ADVICE
            )
        if file not in files:
            return self.reply(404, {}, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.reply(206, files[file][int(wanted[1]) : int(wanted[2]) + 1])
        hub.downloads += [file] * (self.command == "GET")
        return self.reply(200, files[file], X_Repo_Commit=commit, ETag=f'"{digests[file]}"')

    do_HEAD = do_GET
