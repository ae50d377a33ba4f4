"""Suites that need more than Rust. TUSK names the binary; the default is the debug build."""

import contextlib
import json
import os
import socket
import subprocess
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TUSK", ROOT / "target/debug/tusk")).resolve()


class Tusk:
    """A folder with its own config file, and perhaps a server."""

    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config.json"
        self.env = {
            "PATH": f"{BINARY.parent}:{os.environ['PATH']}",
            "HOME": str(folder),
            "PACH_CONFIG": str(self.config),
            # So that no test asks a Docker daemon that the machine may have.
            "TUSK_CONTAINER_ENGINE": "no-such-engine",
        }
        self.server_env = {}
        self.server = None

    def serve(self, flags="", wrapper=(), listen="127.0.0.1:0"):
        script = f"exec tusk serve --dir server --listen {listen} {flags}"
        self.server = subprocess.Popen(
            [*wrapper, "sh", "-ec", script],
            cwd=self.folder,
            env=self.env | self.server_env,
            stderr=subprocess.PIPE,
            text=True,
        )
        said = []
        for line in self.server.stderr:
            if line.startswith("Tusk is listening on "):
                self.address = line.strip().rsplit("/", 1)[1]
                return
            if line.startswith("The S3 gateway is at "):
                self.gateway = line.split()[-1]
            said.append(line)
        raise AssertionError(f"the server did not start: {said}")

    def stop(self, kill=False):
        if self.server:
            self.server.kill() if kill else self.server.terminate()
            self.server.communicate()
            self.server = None

    def run(self, script, **options):
        return subprocess.run(
            ["sh", "-ec", script],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            **options,
        )

    def ok(self, script, **options):
        done = self.run(script, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def fails(self, script, **options):
        done = self.run(script, **options)
        assert done.returncode == 1, done
        return done.stderr

    def raw(self, command):
        return json.loads(self.ok(f"{command} --raw"))

    def apply(self, *specs):
        return self.ok("tusk apply", input=json.dumps(specs))

    def put(self, repo, **files):
        """One commit."""
        writes = "".join(f"echo {text} >$d/{name}; " for name, text in files.items())
        self.ok(f"d=$(mktemp -d -p .); {writes} tusk put file -r {repo}@master:/ -f $d")

    def head(self, pipeline):
        return f"{pipeline}@{self.raw(f'tusk inspect commit {pipeline}@master')['commit']['id']}"

    def output(self, pipeline):
        """Waits for the newest job, and returns its files."""
        self.ok(f"tusk wait commit {pipeline}@master")
        self.ok(f"rm -rf got; tusk get file -r {pipeline}@master:/ -o got")
        return {path.name: path.read_text().strip() for path in (self.folder / "got").iterdir()}

    def pipeline(self, name):
        return self.raw(f"tusk inspect pipeline {name}")


def spec(name, script, image, repo="r", transform=(), **more):
    """A pipeline with a datum for each file. The script finds the file's name in $name."""
    return {
        "pipeline": {"name": name},
        "input": {"pfs": {"repo": repo, "name": "in", "glob": "/*"}},
        "transform": {"image": image, "cmd": ["sh", "-ec", "name=${in##*/}; " + script]}
        | dict(transform),
        **more,
    }


def until(look, patience=90):
    """For states that no call waits for. Returns the first true result."""
    deadline = time.monotonic() + patience
    while not (found := look()):
        assert time.monotonic() < deadline, f"gave up waiting; the last result was {found!r}"
        time.sleep(0.1)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(address, path="/"):
    """The page's text, or None if there is no answer."""
    with (
        contextlib.suppress(OSError),
        contextlib.closing(HTTPConnection(address, timeout=30)) as http,
    ):
        http.request("GET", path)
        return http.getresponse().read().decode().strip()


@contextlib.contextmanager
def visitor(address):
    """Asks without pause, and gives the list of its answers."""
    answers, done = [], threading.Event()

    def visit():
        while not done.is_set():
            answers.append(fetch(address))

    thread = threading.Thread(target=visit)
    thread.start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


class Gate(ThreadingHTTPServer):
    """Code calls it to say where it is, and is kept waiting while its datum is held."""

    def __init__(self, address):
        self.calls, self.held, self.changed = [], set(), threading.Condition()
        gate = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                _, datum, worker = self.path.split("/")
                with gate.changed:
                    gate.calls.append((datum, worker))
                    gate.changed.notify_all()
                    gate.changed.wait_for(lambda: datum not in gate.held)
                with contextlib.suppress(OSError):
                    self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")

            def log_message(self, *_):
                pass

        super().__init__((address, 0), Handler)
        self.script = f"wget -qO- http://{address}:{self.server_port}/$name/$PPS_POD_NAME"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def workers_of(self, datum, count=1):
        """Waits until the datum has been started this often."""

        def seen():
            return [worker for name, worker in self.calls if name == datum]

        with self.changed:
            assert self.changed.wait_for(lambda: len(seen()) >= count, timeout=90), self.calls
            return seen()

    def release(self, *datums):
        with self.changed:
            self.held -= set(datums or self.held)
            self.changed.notify_all()

    def close(self):
        self.release()
        self.shutdown()
        self.server_close()


@pytest.fixture
def tusk(tmp_path):
    tusk = Tusk(tmp_path)
    yield tusk
    tusk.stop()
