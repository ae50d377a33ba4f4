"""Transfers through Pachyderm's own calls, with its Python SDK."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pachyderm_sdk import Client
from pachyderm_sdk.api import pfs

import inputs
from harness import MIB, Bench, Timing, header, row, settle, timed

MASTER = pfs.Branch.from_uri("r@master")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def put_large(client: Client, source: Path) -> None:
    with client.pfs.commit(branch=MASTER) as commit, source.open("rb") as file:
        commit.put_file_from_file(path="/large", file=file)


def get_large(client: Client, _: Path) -> None:
    for _message in client.pfs.get_file(file=pfs.File.from_uri("r@master:/large")):
        pass


def put_each(client: Client, source: Path) -> None:
    with client.pfs.commit(branch=MASTER) as commit:
        commit.put_files(source=source, path="/")


def get_each(client: Client, source: Path) -> None:
    for path in source.glob("*/*"):
        list(client.pfs.get_file(file=pfs.File.from_uri(f"r@master:/{path.relative_to(source)}")))


def put_in_one_stream(client: Client, source: Path) -> None:
    adds = (
        pfs.ModifyFileRequest(add_file=pfs.AddFile(path=str(path), raw=path.read_bytes()))
        for path in source.glob("*/*")
    )
    target = pfs.ModifyFileRequest(set_commit=pfs.Commit(branch=MASTER))
    client.pfs.modify_file(iter([target, *adds]))


def run(bench: Bench) -> None:
    header("Work", "Time", "The server's CPU time")
    Step = Callable[[Client, Path], None]
    works: list[tuple[str, Path, dict[str, Step]]] = []
    for size in (100, 1000):
        steps: dict[str, Step] = {"`ModifyFile`": put_large, "`GetFile`": get_large}
        works.append((f"{size:,} MiB", inputs.noise(bench, size * MIB), steps))
    for count in (1000, 10_000):
        source, title = inputs.small_files(bench, count), f"{count:,} small files"
        works.append((title, source, {"`put_files`": put_each, "a `GetFile` each": get_each}))
        works.append((title, source, {"one `ModifyFile`": put_in_one_stream}))

    for title, source, steps in works:
        results = {name: (Timing([]), Timing([])) for name in steps}
        for _ in range(min(bench.runs, 3)):
            server = bench.server()
            client = Client.from_config(server.folder / ".pachyderm/config.json")
            for name, step in steps.items():
                settle()
                before = cpu_seconds(server.process.pid)
                results[name][0].seconds.append(timed(partial(step, client, source)))
                results[name][1].seconds.append(cpu_seconds(server.process.pid) - before)
            server.stop()
            shutil.rmtree(server.folder)
        for name, (wall, cpu) in results.items():
            row(f"{name}, {title}", wall, cpu)
