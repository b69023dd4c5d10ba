"""As much of the Hugging Face hub as `load_dataset` needs, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


def _answer(path, files):
    def entry(name):
        if name not in files:
            return {"type": "directory", "path": name, "oid": COMMIT}
        return {"type": "file", "path": name, "oid": COMMIT, "size": len(files[name])}

    if "/resolve/" in path:
        return files.get(path.partition("/resolve/")[2].partition("/")[2])
    if "/tree/" in path or "/paths-info/" in path:
        folder = path.partition("/tree/")[2].partition("/")[2]
        names = {*files, *(name.rpartition("/")[0] for name in files)}
        return json.dumps(
            [entry(n) for n in names if n and n.rpartition("/")[0] == folder]
        ).encode()
    siblings = [{"rfilename": name} for name in files]
    return json.dumps({"id": "someone/words", "sha": COMMIT, "siblings": siblings}).encode()


@contextmanager
def serving(files):
    """Gives its address, and the list of the paths that it is asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := unquote(urlsplit(self.path).path))
            body = _answer(path, files)
            self.send_response(404 if body is None else 200)
            if body is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", len(body or b""))
            self.end_headers()
            self.wfile.write(body if body and self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
