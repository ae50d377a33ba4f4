"""Other operations, each at two sizes ten times apart."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import inputs
from harness import (
    MIB,
    Bench,
    Server,
    Timing,
    header,
    peak_mib,
    pfs,
    ratio,
    repeat,
    row,
    spec,
    timed,
)
from jobs import NOTE, first_job

# Each yields a title and its time at one scale, which is 1 or 10.
Timings = Iterator[tuple[str, Timing]]


def command(runs: int, server: Server, line: str) -> Timing:
    return repeat(runs, partial(server.run, line))


def files(bench: Bench, scale: int) -> Timings:
    server = bench.server()
    quick, slow = partial(command, bench.quick_runs, server), partial(command, bench.runs, server)
    server.run(f"tusk put file -r r@master:/d -f {inputs.flat_files(bench, 10_000 * scale)}")
    server.run("tusk put file r@master:/d/f0000007", stdin="changed")
    yield "`diff file`, one changed of 10,000 files", quick("tusk diff file r@master")
    yield "`list file`, 10,000 files", slow("tusk list file r@master:/d")
    yield "`list file --raw`, 10,000 files", slow("tusk list file r@master:/d --raw")
    yield "`glob file` by prefix, 10,000 files", quick("tusk glob file r@master:/d/f000001*")
    yield "`glob file` by suffix, 10,000 files", slow("tusk glob file r@master:/**0017")
    yield "`copy file`, 10,000 files", quick("tusk copy file r@master:/d r@copy:/e")


def large_files(bench: Bench, scale: int) -> Timings:
    server, size = bench.server(), 100 * MIB * scale
    quick = partial(command, bench.quick_runs, server)
    server.run(f"tusk put file r@master:/large -f {inputs.noise(bench, size)}")
    yield (
        "read the last 4 KiB of 100 MiB",
        quick(f"tusk get file r@master:/large --offset {size - 4096}"),
    )

    def reprocess(reads: dict[str, object], script: str) -> Timing:
        # A new script makes a new version, whose new workers start with nothing on their disks.
        versions = iter(range(bench.runs))
        return repeat(
            bench.runs, lambda: first_job(server, [spec("p", reads, f"{script} #{next(versions)}")])
        )

    yield "a datum that copies 100 MiB", reprocess(pfs("r"), 'cp "$in" "$PFS/out"')
    server.sh(
        f"tusk create repo many; tusk put file -r many@master:/ -f {inputs.flat_files(bench, 2000)}"
    )
    yield (
        "100 MiB crossed with 2,000 files",
        reprocess({"cross": [pfs("r", name="model"), pfs("many")]}, NOTE),
    )
    server.sh("tusk delete pipeline p; echo one more line >line")
    yield "append a line to 100 MiB", quick("tusk put file -a r@master:/large -f line")


def history(bench: Bench, scale: int) -> Timings:
    server = bench.server()
    quick, slow = partial(command, bench.quick_runs, server), partial(command, bench.runs, server)
    server.run(f"tusk put file -r r@master:/ -f {inputs.flat_files(bench, 2000 * scale)}")
    first_job(server, [spec("p", pfs("r"), NOTE)])
    for _ in range(300 * scale):
        server.change("/f0000007", "p")
    job = server.sh("tusk inspect commit p@master").split()[1]
    yield "`list commit -n 20`, 300 commits", quick("tusk list commit r -n 20")
    yield "`list commit`, 300 commits", slow("tusk list commit r")
    yield "`list job`, 300 jobs", slow("tusk list job -p p")
    yield "`list datum`, 2,000 datums", slow(f"tusk list datum {job}")

    def restart(mishap: str) -> float:
        server.stop()
        server.sh(mishap)
        return timed(server.start)

    for title, mishap in [("", "true"), (" with no indexes", "rm -r .tusk/sled .tusk/pack-index")]:
        yield f"restart{title}, 300 jobs", Timing([restart(mishap) for _ in range(bench.runs)])


def crowds(bench: Bench, scale: int) -> Timings:
    server = bench.server()

    def client(number: int) -> None:
        server.sh(
            f"for n in $(seq {2 * scale}); do echo $n | tusk put file r@master:/{number}/$n; done"
        )

    with ThreadPoolExecutor(64) as pool:
        yield (
            "64 clients at once, 2 commits each",
            repeat(bench.runs, lambda: list(pool.map(client, range(64)))),
        )

    server = bench.server()
    server.sh("tusk create repo other; echo | tusk put file other@master:/f")
    idle = [spec(f"idle{number}", pfs("other"), NOTE) for number in range(20 * scale)]
    first_job(server, [*idle, spec("p", pfs("r"), NOTE)])
    server.run(f"tusk wait job {server.sh('tusk inspect commit p@master').split()[1][2:]}")
    (change,) = bench.in_turns([partial(server.change, "/f", "p")])
    yield "one file changed beside 20 idle pipelines", change
    if scale == 10:
        memory = f"{peak_mib(server.process.pid):.0f} MiB"
        row("peak memory of the server with 200 pipelines and their workers", "", memory, "")


def run(bench: Bench) -> None:
    header("Work", "As stated", "Ten times the size", "Ratio")
    groups: list[Callable[[Bench, int], Timings]] = [files, large_files, history, crowds]
    for group in groups:
        small = list(group(bench, 1))
        bench.stop_servers()
        for (title, before), (_, after) in zip(small, group(bench, 10), strict=True):
            row(title, before, after, ratio(after, before))
        bench.stop_servers()
