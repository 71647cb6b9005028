"""Web servers on the loopback address: one of plain files, and two that answer as the Hub and GCS do."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0" * 40


class Files(BaseHTTPRequestHandler):
    """It lists no folder. The server's `admits` sees each request, and its `ranges` says whether those are honoured."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body)

    def refuse(self):
        """As some servers do, it quotes what it was sent."""
        self.answer(403, {"error": f"{self.path} {self.headers}"})

    def send_file(self, name, **if_missing):
        try:
            content = (self.server.folder / name).read_bytes()
        except OSError:
            return self.answer(404, **if_missing)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.ranges:
            return self.answer(206, content[int(span[1]) : int(span[2]) + 1])
        return self.answer(200, content)

    def do_GET(self):
        self.server.requests.append(self.path)
        if not self.server.admits(self):
            return self.refuse()
        return self.get(unquote(urlsplit(self.path).path))

    def get(self, path):
        self.send_file(path.lstrip("/"))


class Hub(Files):
    """It has the dataset `team/rows`. It turns down as many commits as the server's `conflicts` says."""

    def get(self, path):
        if found := re.fullmatch(r"/datasets/team/rows/resolve/main/(.*)", path):
            return self.send_file(found[1], X_Error_Code="EntryNotFound")
        if found := re.fullmatch(r"/api/datasets/team/rows/tree/main/?(.*)", path):
            folder = self.server.folder / found[1]
            if not folder.is_dir():
                return self.answer(404, X_Error_Code="EntryNotFound")
            return self.answer(200, [*map(self.entry, folder.iterdir())])
        if re.fullmatch(r"/api/datasets/team/rows(/revision/main)?", path):
            return self.answer(200, {"id": "team/rows", "sha": COMMIT})
        return self.answer(404, X_Error_Code="RepoNotFound")

    def entry(self, path):
        kind, name = "directory" if path.is_dir() else "file", str(path.relative_to(self.server.folder))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": COMMIT}

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.server.admits(self):
            return self.refuse()
        if "/preupload/" in self.path:
            files = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.answer(200, {"files": files})
        if self.server.conflicts:
            self.server.conflicts -= 1
            return self.answer(412, {"error": "A commit has happened since."})
        self.server.commits += 1
        for change in map(json.loads, body.splitlines()):
            path = self.server.folder / change["value"].get("path", "")
            if change["key"] == "file":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(base64.b64decode(change["value"]["content"]))
            elif change["key"] == "deletedFile":
                path.unlink()
        url = f"{self.server.url}/datasets/team/rows/commit/{COMMIT}"
        return self.answer(200, {"commitUrl": url, "commitOid": COMMIT})


class CloudStorage(Files):
    """It has the bucket `team`."""

    def get(self, path):
        if found := re.fullmatch(r"/download/storage/v1/b/team/o/(.*)", path):
            return self.send_file(found[1])
        if path.rstrip("/") != "/storage/v1/b/team/o":
            return self.answer(404)
        [prefix] = parse_qs(urlsplit(self.path).query).get("prefix", [""])
        paths = [*self.server.folder.glob(f"{prefix}*")]
        folders = [f"{self.entry(path)['name']}/" for path in paths if path.is_dir()]
        return self.answer(200, {"items": [self.entry(path) for path in paths if path.is_file()], "prefixes": folders})

    def entry(self, path):
        return {"bucket": "team", "name": str(path.relative_to(self.server.folder)), "size": str(path.stat().st_size)}

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        boundary = body.partition(b"\n")[0]
        about, content = (part.partition(b"\n\n")[2][:-1] for part in body.split(boundary)[1:3])
        path = self.server.folder / json.loads(about)["name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self.answer(200, self.entry(path))

    def do_DELETE(self):
        path = self.server.folder / unquote(urlsplit(self.path).path.partition("/o/")[2])
        if not path.exists():
            return self.answer(404)
        path.unlink()
        return self.answer(204)


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """A client may hang up once it has what it wants."""


@contextmanager
def serving(handler, folder, **settings):
    with Server(("127.0.0.1", 0), handler) as server:
        defaults = {"admits": lambda _: True, "ranges": True, "conflicts": 0, "commits": 0, "sent": 0, "requests": []}
        vars(server).update(defaults | settings, folder=folder, url=f"http://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
