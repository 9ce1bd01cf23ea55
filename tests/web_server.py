"""A web server on loopback for a folder. It counts what it sends, and can be slow or misbehave.

As a program, `web_server.py FOLDER SECONDS` prints its URL, and adds that delay to each request.
"""

import contextlib
import http.server
import os
import re
import sys
import threading
import time


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        time.sleep(server.delay)
        server.requests += 1
        server.before(self)
        if server.token and not self.path.endswith(f"?token={server.token}"):
            return self.send_error(403)
        if server.status:
            return self.send_error(server.status)
        if not os.path.isfile(path):
            return super().do_GET() if server.has_listings else self.send_error(404)
        with open(path, "rb") as file:
            return self._send(file, os.fstat(file.fileno()))

    def _send(self, file, status):
        server, size = self.server, status.st_size
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.has_ranges else None
        start, stop = (int(span[1]), min(int(span[2]) + 1, size, int(span[1]) + server.most)) if span else (0, size)
        if span and start >= size:
            return self.send_error(416)
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("ETag", f'"{status.st_mtime_ns}-{status.st_ino}"')
        self.send_header("Content-Length", stop - start)
        self.end_headers()
        if stop - start > server.breaks_after:
            stop, self.close_connection = start + server.breaks_after, True
        server.sent += stop - start
        return self.connection.sendfile(file, start, stop - start) if stop > start else None


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    delay, sent, requests, token, status = 0, 0, 0, None, None
    has_ranges, has_listings, most, breaks_after = True, True, 1 << 60, 1 << 60

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), lambda *arguments: _Handler(*arguments, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"

    def before(self, request):
        """Called for each request."""

    def handle_error(self, *arguments):
        """Clients hang up when they have seen enough."""


@contextlib.contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with Server(sys.argv[1]) as own:
        own.delay = float(sys.argv[2])
        print(own.url, flush=True)
        own.serve_forever()
