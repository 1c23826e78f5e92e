"""Stand-ins on loopback for the Hub and for a chat endpoint."""

import base64
import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextmanager
def serving(respond, port=0):
    """`respond(method, path, headers, body)` gives a status, a body and, optionally, headers. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply, *headers = respond(self.command, self.path.partition("?")[0], self.headers, body)
            reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            for key, value in {
                "Content-Type": "application/json",
                "Content-Length": len(reply),
                **dict(*headers),
            }.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply)

        do_GET = do_HEAD = do_POST = handle_any

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def completion(text, finish_reason="stop", **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text, **message}}
    return 200, {"choices": [choice]}


class Chat:
    """`reply` takes the last message, and returns text or a whole response."""

    def __init__(self, reply):
        self.reply, self.requests, self.headers = reply, [], []

    def __call__(self, method, path, headers, body):
        self.requests.append(request := json.loads(body))
        self.headers.append(str(headers))
        reply = self.reply(request["messages"][-1]["content"])
        return completion(reply) if isinstance(reply, str) else reply


class Hub:
    """Keeps each repository's files, and serves them back. Commits fail while `down`."""

    def __init__(self, url):
        self.url, self.repos, self.down, self.private = url, {}, False, {}

    def __call__(self, method, path, headers, body):
        parts = path.strip("/").split("/")
        if method == "POST":
            if headers.get("Authorization") != "Bearer hf_writer":
                return 403, {"error": "no write access"}
            return self.post(parts, body)
        if "auth-check" in parts:
            return 200 if headers.get("Authorization") == "Bearer hf_writer" else 403, {}
        if parts[:2] == ["api", "models"] and (files := self.repos.get("/".join(parts[2:4]))):
            if "tree" not in parts:
                name, siblings = "/".join(parts[2:4]), [{"rfilename": n} for n in files]
                return 200, {"id": name, "sha": "c" * 40, "siblings": siblings, "private": self.private.get(name)}
            if len(parts) == 6:
                return 200, [
                    {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()
                ]
        content = self.repos.get("/".join(parts[:2]), {}).get("/".join(parts[4:]))
        if content is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound"}
        return 200, content, {"X-Repo-Commit": "c" * 40, "ETag": hashlib.sha1(content).hexdigest()}

    def post(self, parts, body):
        if parts[1:] == ["repos", "create"]:
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            self.private.setdefault(name, request.get("private") or request.get("visibility") == "private")
            return 200, {"url": f"{self.url}/{name}"}
        if parts[1:] == ["validate-yaml"]:
            if "base_model: /" in json.loads(body)["content"]:
                return 400, {"errors": [{"message": "base_model is not a Hub id"}]}
            return 200, {}
        if "preupload" in parts:
            files = json.loads(body)["files"]
            return 200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        if "commit" not in parts or self.down:
            return 400, {"error": "the stand-in refuses this"}
        repo = "/".join(parts[2:4])
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.repos.setdefault(repo, {})[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.repos[repo][line["value"]["path"]]
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{'c' * 40}", "commitOid": "c" * 40}
