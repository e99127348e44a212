"""A local HTTP server that mocks download sites and the model hub."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_files(files):
    """Serve `files`, and yield the base URL and the list of GET paths. A path containing 'cut' is truncated halfway."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = files.get(self.path, b"")
            self.send_response((200 if body else 202) if self.path in files else 404)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", "1" * 40)
            self.end_headers()
            return body

        def do_GET(self):
            requested_paths.append(self.path)
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2] if "cut" in self.path else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested_paths
        finally:
            server.shutdown()
