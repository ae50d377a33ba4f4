"""Many datums, and one change among many, beside xargs and Snakemake."""

import itertools
import shlex
import time
from collections.abc import Callable
from functools import partial

import inputs
from harness import (
    Bench,
    Server,
    Shell,
    Timing,
    header,
    peak_mib,
    pfs,
    ratio,
    row,
    spec,
    streaming,
    timed,
)

SNAKEFILE = """
NAMES = glob_wildcards("in/{name}").name
rule all:
    input: expand("out/{name}", name=NAMES)
rule count:
    input: "in/{name}"
    output: "out/{name}"
    shell: "wc -c {input} > {output}"
"""
SNAKEMAKE = "sh -c 'snakemake --cores 2 --quiet all 2>log'"

# A shell's own commands, so that the first job over many files takes less time.
NOTE = 'read -r text < "$in"; echo "$text" > "$PFS/out/${in##*/}"'
SHAPES: dict[str, list[dict[str, object]]] = {
    "one input": [spec("p", pfs("r"), NOTE)],
    "join": [
        spec(
            "p",
            {"join": [pfs("r", "/(*)", join_on="$1"), pfs("twin", "/(*)", "twin", join_on="$1")]},
            NOTE,
        )
    ],
    "group of ten": [spec("p", {"group": [pfs("r", "/(*)?", group_by="$1")]}, NOTE)],
    "cross with one file": [
        spec("p", {"cross": [pfs("r"), pfs("twin", "/f0000000", "twin")]}, NOTE)
    ],
    "five stages": [spec(name, pfs(source), NOTE) for source, name in itertools.pairwise("rabcdp")],
}


def first_job(server: Server, specs: list[dict[str, object]]) -> None:
    server.apply(*specs)
    server.run("tusk wait commit p@master")


def loaded(bench: Bench, count: int, shape: list[dict[str, object]]) -> Server:
    server = bench.server()
    server.run(f"tusk put file -r r@master:/ -f {inputs.flat_files(bench, count)}")
    server.sh("tusk create repo twin; tusk copy file r@master:/ twin@master:/")
    first_job(server, shape)
    return server


def changer(server: Server, count: int) -> Callable[[], float]:
    """Each call changes another file, so that no cache holds its part of the trees."""
    numbers = itertools.count(1, 7919)
    return lambda: server.change(f"/f{next(numbers) % count:07}", "p")


def snakemake_rerun(shell: Shell) -> float:
    (shell.folder / "in/f0001000").write_text(str(time.time_ns()))
    return shell.time_with_sync(SNAKEMAKE)


def datums(bench: Bench) -> None:
    header("Work", "tusk", "Peer", "Peer's time")
    files = inputs.flat_files(bench, 10_000)
    script = shlex.quote('wc -c "$0" > "out/${0##*/}"')
    xargs = f"find {files} -type f | xargs -P2 -n1 sh -c {script}"
    own, looped, bare = Timing([]), Timing([]), Timing([])
    for _ in range(bench.runs):
        for timing, each in [(own, spec("p", pfs("r"))), (looped, streaming("p", pfs("r")))]:
            server = bench.server()
            server.run(f"tusk put file -r r@master:/ -f {files}")
            timing.seconds.append(timed(partial(first_job, server, [each])))
            server.stop()
        server.run("mkdir out")
        bare.seconds.append(server.time_with_sync(f"sh -c {shlex.quote(xargs)}"))
    row("10,000 datums of `wc -c`", own, "xargs -P2", f"{bare}, **{ratio(bare, own)}**")
    row(
        "The same in a Python loop, with `datum_stream`",
        looped,
        "xargs -P2",
        f"**{ratio(bare, looped)}**",
    )

    if "snakemake" in bench.skipped:
        return
    shell = bench.shell()
    shell.run(f"cp -r {inputs.flat_files(bench, 2000)} in")
    (shell.folder / "Snakefile").write_text(SNAKEFILE)
    first = Timing([shell.time_with_sync(SNAKEMAKE)])
    rerun = Timing([snakemake_rerun(shell) for _ in range(bench.runs)])
    server = bench.server()
    server.run(f"tusk put file -r r@master:/ -f {shell.folder}/in")
    own = Timing([timed(partial(first_job, server, [spec("p", pfs("r"))]))])
    row("2,000 such datums", own, "Snakemake", f"{first}, **{ratio(first, own)}**")
    (own,) = bench.in_turns([changer(server, 2000)])
    row("One of those 2,000 changed", own, "Snakemake", f"{rerun}, **{ratio(rerun, own)}**")

    def restart() -> float:
        server.stop()
        return timed(server.start)

    (own,) = bench.in_turns([restart])
    row("That server's start", own, "Snakemake's rerun", f"**{ratio(rerun, own)}**")


def compare(
    bench: Bench, title: str, small: Callable[[], float], large: Callable[[], float]
) -> None:
    before, after = bench.in_turns([small, large])
    row(title, before, after, f"**{ratio(after, before)}**")


def change(bench: Bench) -> None:
    header("One file changed", "2,000 files", "20,000 files", "Ratio")
    for title, shape in SHAPES.items():
        compare(
            bench, title, *(changer(loaded(bench, count, shape), count) for count in (2000, 20_000))
        )
        bench.stop_servers()

    young, old = (changer(loaded(bench, 2000, SHAPES["one input"]), 2000) for _ in range(2))
    for _ in range(10_000):
        old()
    compare(bench, "2,000 files, before and after 10,000 commits", young, old)


def million(bench: Bench) -> None:
    count, shape = 1_000_000, SHAPES["one input"]
    header("1,000,000 files in one folder", "Result")
    server = bench.server()
    put = f"tusk put file -r --sync r@master:/ -f {inputs.flat_files(bench, count)}"
    row("peak memory of `put file -r --sync`", f"{server.peak_mib(put):.0f} MiB")
    row("first job", Timing([timed(partial(first_job, server, shape))]))
    small, large = bench.in_turns(
        [changer(loaded(bench, 2000, shape), 2000), changer(server, count)]
    )
    row("one file changed", f"{large}; among 2,000: {small}; **{ratio(large, small)}**")
    row("peak memory of each worker", f"{max(map(peak_mib, server.workers())):.0f} MiB")
    get = "tusk get file -r p@master:/ -o got"
    row("peak memory of `get file -r`", f"{server.peak_mib(get):.0f} MiB")
    first_job(server, [spec("p", pfs("r", "/"), 'ls -f "$in" | wc -l > "$PFS/out/count"')])
    row(
        "peak memory of a worker with all files as one datum",
        f"{max(map(peak_mib, server.workers())):.0f} MiB",
    )
    row("peak memory of the server through all of it", f"{peak_mib(server.process.pid):.0f} MiB")
    server.stop()
    row("restart", Timing([timed(server.start)]))
