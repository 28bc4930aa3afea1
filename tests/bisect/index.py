"""A package index with small wheels of torch, and the two answers of GitHub about torch's commits."""

import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

# It hands over to the real torch, under its own version and with one change.
_TORCH = """\
import os, sys
sys.path.remove(os.path.dirname(os.path.dirname(__file__)))
del sys.modules["torch"]
import torch
torch.__version__ = type(torch.__version__)({version!r})
torch.version.git_version = {built!r}
{change}
"""


def built(version):
    return hashlib.sha1(f"built {version}".encode()).hexdigest()


def on_main(version):
    return hashlib.sha1(f"main {version}".encode()).hexdigest()


class Index:
    def __init__(self):
        self.files, self.asked = {}, []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.index = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self._server.shutdown()
        self._server.server_close()

    def add(self, version, change="", tag="py3-none-any"):
        is_nightly = ".dev" in version
        whole = f"{version}+cpu" if is_nightly else version
        name, data = f"torch-{whole}-{tag}.whl", io.BytesIO()
        with zipfile.ZipFile(data, "w") as wheel:
            about = f"torch-{whole}.dist-info"
            wheel.writestr(
                "torch/__init__.py", _TORCH.format(version=whole, built=built(version), change=change)
            )
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {whole}\n")
            wheel.writestr(f"{about}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            wheel.writestr(f"{about}/RECORD", "")
        self.files[f"/files/{name}"] = data.getvalue()
        link = (
            f'<a href="/files/{quote(name)}#sha256={hashlib.sha256(data.getvalue()).hexdigest()}">{name}</a>'
        )
        page = f"/{'nightly' if is_nightly else 'releases'}/torch/"
        self.files[page] = self.files.get(page, b"") + link.encode()
        message = {"message": f"2026-12-01 nightly release ({on_main(version)})"}
        base = {"merge_base_commit": {"sha": on_main(version.rpartition(".")[0])}}
        path = f"git/commits/{built(version)}" if is_nightly else f"compare/main...{built(version)}"
        self.files[f"/api/repos/pytorch/pytorch/{path}"] = json.dumps(
            message if is_nightly else base
        ).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        self.server.index.asked.append(path)
        body = self.server.index.files.get(path)
        self.send_response(404 if body is None else 200)
        self.send_header("content-type", "text/html")
        self.send_header("content-length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *details):
        pass
