"""The store on a real S3 server: TESTBED_S3_BUCKET, with its endpoint and keys in AWS_*."""

import contextlib
import os
import socket
import socketserver
import threading
import time
import uuid
from urllib.parse import urlsplit

import pytest

from conftest import Tusk, until

SPEC = """
pipeline: {name: p}
input: {pfs: {repo: r, glob: /*}}
transform: {cmd: [sh, -c, 'echo ran; cp -R "$r" "$PFS/out"']}
"""
# All must be set: without keys, a cloud client would ask the instance metadata address.
SETTINGS = ["AWS_ENDPOINT_URL", "AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]


@pytest.fixture
def store(tusk):
    tusk.env |= {name: os.environ[name] for name in SETTINGS} | {"AWS_ALLOW_HTTP": "true"}
    return f"--store s3://{os.environ['TESTBED_S3_BUCKET']}/{uuid.uuid4().hex}"


def test_a_new_server_on_the_bucket_has_everything(tusk, store):
    tusk.serve(store)
    tusk.ok(
        "mkdir -p d/many; head -c 40000000 /dev/urandom >d/large; seq 3000 | split -l1 - d/many/"
    )
    tusk.ok("tusk create repo r; tusk apply", input=SPEC)
    tusk.ok("tusk put file -r r@master:/ -f d")
    # Enough records for a checkpoint.
    tusk.ok("for n in $(seq 300); do echo $n | tusk put file r@other:/n; done")
    tusk.ok("tusk wait commit p@master")
    everything = "tusk list commit -x --raw; tusk list job -x --raw; tusk logs -p p"
    before = tusk.ok(everything)

    tusk.stop(kill=True)
    tusk.ok("rm -r server")
    tusk.serve(store)
    assert tusk.ok(everything) == before
    tusk.ok("tusk get file -r p@master:/ -o got; diff -r d got")
    tusk.ok("echo new | tusk put file r@master:/new; tusk wait commit p@master")
    assert "1 + 2 / 3" in tusk.ok("tusk list job -p p").splitlines()[1]


def test_of_two_servers_on_a_bucket_the_first_is_fenced(tusk, store, tmp_path_factory):
    tusk.serve(store)
    tusk.ok("tusk create repo r")
    second = Tusk(tmp_path_factory.mktemp("second"))
    second.env = tusk.env
    try:
        second.serve(store)
        assert "another server has taken over" in tusk.server.communicate()[1]
        assert tusk.server.returncode == 1
        tusk.server = None
        second.ok("tusk inspect repo r")
    finally:
        second.stop()


def test_a_missing_bucket_is_named(tusk, store):
    done = tusk.run("tusk serve --listen 127.0.0.1:0 --store s3://no-such-bucket/x")
    assert done.returncode == 1
    assert "no-such-bucket" in done.stderr


class Relay(socketserver.ThreadingTCPServer):
    """Stands between the server and its bucket, and hangs up on all while it is down.

    It calls `before_send` with each block of data, which may delay it.
    """

    daemon_threads = True

    def __init__(self, before_send=lambda data: None):
        self.is_down = False
        bucket, relay = urlsplit(os.environ["AWS_ENDPOINT_URL"]), self

        def pump(source, sink):
            with contextlib.suppress(OSError):
                while (data := source.recv(1 << 16)) and not relay.is_down:
                    before_send(data)
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_RDWR)

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.create_connection((bucket.hostname, bucket.port)) as upstream:
                    threading.Thread(target=pump, args=(upstream, self.request)).start()
                    pump(self.request, upstream)

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()


def test_an_outage_fails_writes_and_holds_up_jobs_until_it_ends(tusk, store):
    with Relay() as relay:
        tusk.server_env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}"}
        tusk.serve(store)
        waits = f"until test -e /proc/{tusk.server.pid}/cwd/go; do sleep 0.1; done; echo ran"
        tusk.ok("tusk create repo r; echo 1 | tusk put file r@master:/a")
        tusk.ok("tusk apply", input=SPEC.replace("echo ran", waits))
        job = tusk.head("p")

        relay.is_down = True
        tusk.ok("touch go")
        assert "the object store failed" in tusk.fails("echo 2 | tusk put file r@master:/b")
        until(lambda: "waiting to try again" in tusk.ok(f"tusk inspect job {job}"), patience=200)
        relay.is_down = False

        tusk.ok(f"tusk wait job {job}; echo 3 | tusk put file r@master:/c")
        assert tusk.output("p") == {"a": "1", "c": "3"}
        tusk.stop()
        relay.shutdown()


def test_a_large_file_is_put_over_a_slow_link(tusk, store):
    bytes_per_second = 10_000_000 / 8
    link = threading.Lock()

    def throttle(data):
        with link:
            time.sleep(len(data) / bytes_per_second)

    with Relay(throttle) as relay:
        tusk.server_env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}"}
        tusk.serve(store)
        tusk.ok("tusk create repo r; head -c 64M /dev/urandom >large")
        tusk.ok("tusk put file r@master -f large")
        tusk.stop()
        relay.shutdown()

    tusk.server_env = {}
    tusk.serve(store)
    tusk.ok("tusk get file r@master:/large | cmp - large")


def test_an_upload_that_the_bucket_stops_reading_is_retried(tusk, store):
    has_stalled = threading.Event()
    is_released = threading.Event()

    def stall_first_pack(data):
        if data.startswith(b"PUT") and b"/packs/" in data and not has_stalled.is_set():
            has_stalled.set()
            is_released.wait()

    with Relay(stall_first_pack) as relay:
        tusk.server_env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}"}
        tusk.serve(store)
        try:
            tusk.ok("tusk create repo r; head -c 15M /dev/urandom >large")
            tusk.ok("tusk put file r@master -f large", timeout=150)
        finally:
            is_released.set()
        assert has_stalled.is_set()
        tusk.ok("tusk get file r@master:/large | cmp - large")
        tusk.stop()
        relay.shutdown()


def test_files_go_to_a_bucket_and_come_back_but_never_from_the_store(tusk, store):
    tusk.serve(store)
    out = f"s3://{os.environ['TESTBED_S3_BUCKET']}/{uuid.uuid4().hex}"
    tusk.ok("mkdir -p d/s; head -c 20000000 /dev/urandom >d/large; echo 1 >d/s/a; echo 2 >d/gone")
    tusk.ok("tusk create repo r; tusk create repo back; tusk put file -r r@master:/ -f d")
    tusk.ok("tusk apply; tusk wait commit p@master", input=f"{SPEC}egress: {{URL: '{out}/sent'}}")
    tusk.ok("rm d/gone; tusk put file -r --sync r@master:/ -f d; tusk wait commit p@master")
    tusk.ok(f"tusk get file -r r@master:/ -o {out}/exported")
    for name in ["sent", "exported"]:
        tusk.ok(f"tusk put file -r back@{name}:/ -f {out}/{name}")
        tusk.ok(f"tusk get file -r back@{name}:/ -o {name}; diff -r d {name}")
    assert "store" in tusk.fails(f"tusk put file -r back@master:/ -f {store.split()[1]}")
