"""Starts the Space as a user or the Hub would, and stops it again."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.environment import HUB

ON_A_SPACE = {
    "SYSTEM": "spaces",
    "SPACE_ID": "host/fairprune",
    "SPACE_HOST": "127.0.0.1",
    "OAUTH_CLIENT_ID": "test",
    "OAUTH_CLIENT_SECRET": "test",
    "OAUTH_SCOPES": "openid",
    "OPENID_PROVIDER_URL": HUB.url,
}


@dataclass
class Server:
    url: str
    process: psutil.Process
    scratch: Path

    def footprint(self):
        """Bytes of memory in the server itself, and of files."""
        return self.process.memory_info().rss, sum(
            p.lstat().st_size for p in self.scratch.rglob("*") if p.is_file()
        )


@contextmanager
def serving(app, scratch, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = {"GRADIO_SERVER_PORT": str(port), "GRADIO_SERVER_NAME": "127.0.0.1", "TMPDIR": str(scratch)}
    process = subprocess.Popen([sys.executable, app], env=os.environ | own | variables, cwd=app.parent)
    try:
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        assert process.poll() is None
        time.sleep(1)  # Gradio starts its queue just after it listens.
        yield Server(f"http://127.0.0.1:{port}", psutil.Process(process.pid), scratch)
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
