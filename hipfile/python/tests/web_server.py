"""A web server that counts its requests, and can hold them back.

It runs on threads of the test's process, so a call that kept the GIL would get no answer.
"""

import re
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class WebServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # By name, the bytes to serve or the status to fail with.
        self.files = {}
        self.requests = []
        # The access key of each request that has been signed as S3 wants.
        self.access_keys = []
        # It is called with the name before each answer.
        self.on_request = lambda name: None
        self.is_closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.server_close()

    def stall(self, _name):
        self.is_closing.wait()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = urlsplit(self.path).path.removeprefix("/")
        self.server.requests.append(name)
        self.server.access_keys += re.findall(r"Credential=(\w+)", str(self.headers))
        self.server.on_request(name)
        content = self.server.files.get(name, 404)
        # The client may have given up meanwhile.
        with suppress(ConnectionError):
            if isinstance(content, int):
                self.send_error(content)
            else:
                self._send(content)

    do_HEAD = do_GET

    def _send(self, content):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        self.send_response(206 if asked else 200)
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        if asked:
            start = int(asked[1])
            last = min(int(asked[2] or len(content)), len(content) - 1)
            self.send_header("Content-Range", f"bytes {start}-{last}/{len(content)}")
            content = content[start : last + 1]
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        """The tests' output has no use for a line for each request."""
