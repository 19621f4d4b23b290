"""An imitation of the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

NAME = "owner/model"


class FakeHub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.requests = []
        self.gated = self.failing = False
        self.announced = None  # A commit that the main branch is said to be at, and whose files are not there.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder, *extra_files):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
        files |= {name: name.encode() for name in extra_files}
        self.latest = f"{len(self.revisions):040x}"
        self.revisions[self.latest] = files

    def weights_requested(self):
        names = {path.rpartition("/")[2] for path, _ in self.requests}
        return {name for name in names if name.endswith((".safetensors", ".bin", ".onnx", ".gguf"))}

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((path, self.headers["User-Agent"]))
        commit = next((commit for commit in hub.revisions if commit in path), hub.latest)
        files = hub.revisions[commit]
        if hub.failing:
            self.reply(503)
        elif NAME not in path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif hub.announced and hub.announced in path:
            self.reply(404)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            self.reply(200, body=json.dumps(tree).encode())
        elif path.startswith("/api/"):
            sha = commit if commit in path else hub.announced or commit
            info = {"id": NAME, "sha": sha, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, body=json.dumps(info).encode())
        elif hub.gated:
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            data = files[path.partition("/resolve/")[2].partition("/")[2]]
            self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
