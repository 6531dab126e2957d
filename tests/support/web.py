"""A web server on loopback, for images that are given by their URLs."""

import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WebServer(ThreadingHTTPServer):
    """`files` maps a name to bytes, to a URL to redirect to, or to a function that writes a body.

    A query string is ignored unless a name includes it. `faults` maps a name to the statuses of
    its first responses, where 0 truncates the body.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, files, address="127.0.0.1", port=0):
        super().__init__((address, port), _Handler)
        self.files = files
        self.faults = defaultdict(list)
        self.hits = Counter()
        self.port = self.server_port
        self.url = f"http://{address}:{self.port}"
        self.before_each = lambda path: None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, *_):
        """Broken connections are expected: clients are killed, or read only a header."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name = self.path[1:]
        name = name if name in server.files else name.partition("?")[0]
        server.hits[self.path] += 1
        server.before_each(self.path)
        fault = server.faults[name].pop(0) if server.faults[name] else None
        if fault or server.files.get(name) is None:
            self.send_error(fault or 404)
        elif isinstance(content := server.files[name], str):
            self._begin(302, Location=content)
        elif isinstance(content, bytes):
            self._begin(200, **{"Content-Length": len(content)})
            self.wfile.write(content if fault is None else content[:20])
        else:
            self._begin(200)
            content(self.wfile)

    def _begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
