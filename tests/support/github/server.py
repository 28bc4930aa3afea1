"""The stand-in's HTTP server, its faults and its log."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.support.github.routes import Reply, Request, Routes
from tests.support.github.world import World


@dataclass
class Fault:
    when: Callable[[Request], bool]
    reply: Reply | str | None = None  # in place of the real one; "hang" sends none
    after: bool = False  # the request takes effect all the same
    action: Callable[[], object] | None = None  # what happens meanwhile
    times: int = 1
    fired: int = 0


class StandIn:
    """Use it as a context manager, with `url` as GITHUB_API_URL and `world.TOKEN` as the token."""

    def __init__(self):
        self.world = World()
        self.faults: list[Fault] = []
        self.log: list[tuple[Request, Reply]] = []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, when, reply=None, **how):
        """`when` is a function of the request, or a pattern of words in "VERB /path"."""
        matches = when if callable(when) else lambda r: all(w in f"{r.verb} {r.path}" for w in when.split())
        self.faults.append(Fault(matches, reply, **how))
        return self.faults[-1]

    @property
    def writes(self):
        return [request for request, _ in self.log if request.verb != "GET"]

    def answer(self, request):
        with self._lock:
            fault = next((f for f in self.faults if f.fired < f.times and f.when(request)), None)
            if fault:
                fault.fired += 1
            if fault and fault.action:
                fault.action()
            replaced = fault and fault.reply
            real = Routes(self.world, self.url).answer(request) if not replaced or fault.after else None
            self.log.append((request, replaced or real))
            return replaced or real


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The client gave up, or was killed.
            super().handle()

    def respond(self):
        url = urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        query, authorization = dict(parse_qsl(url.query)), self.headers.get("authorization", "")
        request = Request(self.command, url.path, query, json.loads(sent or "null"), authorization)
        reply = self.server.stand_in.answer(request)
        if reply == "hang":
            self.rfile.read(1)  # Returns when the client hangs up.
            self.close_connection = True
            return
        body = reply.data if isinstance(reply.data, bytes) else json.dumps(reply.data).encode()
        self.send_response(reply.status)
        for name, value in {"content-type": "application/json", **reply.headers}.items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PATCH = respond

    def log_message(self, *details):
        pass
