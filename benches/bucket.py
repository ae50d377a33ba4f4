"""The main rows on S3. TESTBED_S3_BUCKET and AWS_* name a bucket on a loopback endpoint."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import inputs
from harness import MIB, Bench, Server, Timing, header, pfs, row, spec, timed, warm
from jobs import changer, first_job

KEYS = ["AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]


def delaying_proxy(endpoint: str, delay: float) -> str:
    """Holds back the first bytes of each answer. Returns its own endpoint."""
    target = urlsplit(endpoint)
    listener = socket.create_server(("127.0.0.1", 0))

    def pump(source: socket.socket, sink: socket.socket, on_bytes: Callable[[], None]) -> None:
        buffer = memoryview(bytearray(MIB))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                on_bytes()
                sink.sendall(buffer[:size])
            sink.shutdown(socket.SHUT_WR)

    def hold(asked: threading.Event) -> None:
        if asked.is_set():
            asked.clear()
            time.sleep(delay)

    def accept() -> None:
        while True:
            client, asked = listener.accept()[0], threading.Event()
            server = socket.create_connection((target.hostname, target.port or 80))
            for ends in [(client, server, asked.set), (server, client, partial(hold, asked))]:
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


class Table:
    """Times and request counts, by row and endpoint."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.cells: dict[str, dict[str, tuple[Timing, int]]] = {}

    def server(self, endpoint: str) -> Server:
        env = {key: os.environ[key] for key in KEYS}
        env |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}
        store = f"s3://{os.environ['TESTBED_S3_BUCKET']}/bench-{uuid.uuid4().hex}"
        return self.bench.server(f"--store {store}", env)

    def measure(self, title: str, server: Server, action: Callable[[], float]) -> None:
        column = self.cells.setdefault(title, {})
        timing, most = column.get(server.env["AWS_ENDPOINT_URL"], (Timing([]), 0))
        before = server.requests()
        timing.seconds.append(action())
        column[server.env["AWS_ENDPOINT_URL"]] = timing, max(most, server.requests() - before)

    def transfer(self, endpoint: str, title: str, source: Path) -> None:
        server = self.server(endpoint)
        warm(source)
        put = f"tusk put file -r r@master -f {source}"
        self.measure(f"put {title}", server, partial(server.time, put))
        # A restart, so that the download finds nothing in memory.
        server.stop()
        server.start()
        get = "tusk get file -r r@master:/ -o got"
        self.measure(f"get {title}", server, partial(server.time_with_sync, get))
        server.stop()
        if source.is_file():
            server.run("rm -r got")

    def jobs(self, endpoint: str) -> None:
        server = self.server(endpoint)
        server.run(f"tusk put file -r r@master:/ -f {inputs.flat_files(self.bench, 10_000)}")
        job = partial(first_job, server, [spec("p", pfs("r"))])
        self.measure("10,000 datums of `wc -c`", server, partial(timed, job))
        change = changer(server, 10_000)
        for _ in range(5):
            self.measure("one of those changed", server, change)
        server.stop()


def run(bench: Bench) -> None:
    direct = os.environ["AWS_ENDPOINT_URL"]
    table = Table(bench)
    for endpoint in [direct, delaying_proxy(direct, 0.030)] * min(bench.runs, 3):
        table.transfer(endpoint, "100,000 small files", inputs.small_files(bench))
        table.transfer(endpoint, "1 GiB of noise", inputs.noise(bench))
        table.transfer(endpoint, "1 GiB of CSV", inputs.csv(bench))
        table.jobs(endpoint)
    header("Work", "MinIO", "With 30 ms added to each request", "Most requests")
    for title, column in table.cells.items():
        timings, requests = zip(*column.values(), strict=True)
        row(title, *timings, max(requests))
