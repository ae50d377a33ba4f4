"""Uploads and downloads, beside restic, DVC, Oxen and a plain copy."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import inputs
from harness import GIB, MIB, Bench, Shell, Timing, folder_bytes, header, ratio, row, warm

# One round with one tool: seconds for "put" and "get", bytes for "stored" and "grown".
Round = dict[str, float]
# A peer this many times slower than restic gets one run: more would not change the verdict.
HOPELESS = 4


def with_insertion(shell: Shell, source: Path) -> Path:
    edited = shell.folder / "edited" / source.name
    edited.parent.mkdir()
    with source.open("rb") as old, edited.open("wb") as new:
        new.write(old.read(GIB // 2))
        new.write(b"x" * 1024)
        shutil.copyfileobj(old, new)
    return edited


def tusk(bench: Bench, source: Path, edited: Path | None) -> tuple[Shell, Round]:
    server = bench.server()
    result = {"put": server.time(f"tusk put file -r r@master -f {source}")}
    result["stored"] = folder_bytes(server.store)
    result["get"] = server.time_with_sync("tusk get file -r r@master:/ -o got")
    server.run(f"diff -r {source} got/{source.name}")
    if edited:
        server.run(f"tusk put file r@master -f {edited}")
        result["grown"] = folder_bytes(server.store) - result["stored"]
    server.stop()
    return server, result


def restic(bench: Bench, source: Path, edited: Path | None) -> tuple[Shell, Round]:
    shell = bench.shell()
    shell.run("restic -r repo init")
    result = {"put": shell.time_with_sync(f"restic -r repo backup {source}")}
    result["stored"] = folder_bytes(shell.folder / "repo")
    result["get"] = shell.time_with_sync("restic -r repo restore latest --target got")
    if edited:
        shell.run(f"restic -r repo backup {edited}")
        result["grown"] = folder_bytes(shell.folder / "repo") - result["stored"]
    return shell, result


def copy(bench: Bench, source: Path, _: Path | None) -> tuple[Shell, Round]:
    shell = bench.shell()
    seconds = shell.time_with_sync(f"cp -r --reflink=never {source} got")
    return shell, {"put": seconds, "get": seconds}


def dvc(bench: Bench, source: Path, _: Path | None) -> tuple[Shell, Round]:
    shell = bench.shell()
    shell.sh(f"cp -r {source} data; dvc init -q --no-scm")
    shell.sh("dvc config core.analytics false; dvc config core.check_update false")
    return shell, {"put": shell.time_with_sync("dvc add -q data")}


def oxen(bench: Bench, source: Path, _: Path | None) -> tuple[Shell, Round]:
    shell = bench.shell()
    shell.sh(f"mkdir repo; cp -r {source} repo/data")
    start = "import oxen, oxen.user; repo = oxen.Repo('repo');"
    shell.run(
        f"python3 -c \"{start} oxen.user.config_user('bench', 'bench@example.com'); repo.init()\""
    )
    # Python's start and the import are no part of Oxen's work.
    idle = shell.time(f'python3 -c "{start}"')
    work = shell.time_with_sync(f"python3 -c \"{start} repo.add('data'); repo.commit('data')\"")
    return shell, {"put": work - idle}


TOOLS: list[Callable[[Bench, Path, Path | None], tuple[Shell, Round]]] = [
    tusk,
    restic,
    copy,
    dvc,
    oxen,
]


def measure(bench: Bench, source: Path, edited: Path | None) -> dict[str, dict[str, Timing]]:
    results: dict[str, dict[str, Timing]] = defaultdict(lambda: defaultdict(lambda: Timing([])))
    tools = [tool for tool in TOOLS if tool.__name__ not in bench.skipped]
    for number in range(bench.runs):
        for tool in tools:
            warm(source)
            shell, result = tool(bench, source, edited if number == 0 else None)
            for key, value in result.items():
                results[key][tool.__name__].seconds.append(value)
            # ext4 avoids inodes that were just freed, which would slow the next tool down.
            if source.is_file():
                shutil.rmtree(shell.folder)
        puts = results["put"]
        limit = HOPELESS * puts.get("restic", puts["tusk"]).median
        tools = [tool for tool in tools if tool is copy or puts[tool.__name__].median < limit]
    return results


def run(bench: Bench) -> None:
    names = [tool.__name__ for tool in TOOLS]
    header("Work", *names)
    noise = inputs.noise(bench)
    works = [
        ("100,000 small files", inputs.small_files(bench), None),
        ("1 GiB of noise", noise, with_insertion(bench.shell(), noise)),
        ("1 GiB of CSV", inputs.csv(bench), None),
    ]
    for title, source, edited in works:
        results = measure(bench, source, edited)
        for key in ("put", "get"):
            own, *peers = (results[key].get(name) for name in names)
            assert own
            row(
                f"{key} {title}",
                own,
                *(f"{peer}, **{ratio(peer, own)}**" if peer else "" for peer in peers),
            )
        for key, label, unit, scale in [
            ("stored", "stored", "MiB", MIB),
            ("grown", "growth after inserting 1 KiB", "KiB", 1024),
        ]:
            if key in results:
                sizes = (results[key].get(name) for name in names)
                row(
                    label, *(f"{size.median / scale:,.0f} {unit}" if size else "" for size in sizes)
                )
