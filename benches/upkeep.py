"""Collections, checks and backups, beside restic's where it has the same."""

from pathlib import Path

import inputs
from harness import MIB, Bench, Timing, folder_bytes, header, peak_mib, ratio, row


def million(bench: Bench) -> None:
    server = bench.server()
    server.run("tusk create repo kept")
    server.run(f"tusk put file -r kept@master:/ -f {inputs.flat_files(bench, 1_000_000)}")
    server.run(f"tusk put file -r r@master:/ -f {inputs.small_files(bench, 100_000)}")
    server.run("tusk delete repo r")
    header("1,000,000 files", "Time", "Server's peak memory", "Store afterwards")
    for step in ["gc", "fsck", "delete repo kept; tusk gc"]:
        server.stop()
        server.start()
        seconds = Timing([server.time(f"sh -ec 'tusk {step}'")])
        stored = f"{folder_bytes(server.store) / MIB:.2f} MiB"
        row(f"`tusk {step}`", seconds, f"{peak_mib(server.process.pid):.0f} MiB", stored)


def beside_restic(bench: Bench, source: Path) -> list[list[float]]:
    """Each tool holds the folder and one half of it, and then forgets the whole."""
    server, restic = bench.server(), bench.shell()
    half = sorted(source.iterdir())[::2]
    server.run("tusk create repo half")
    server.run(f"tusk put file -r r@master:/ -f {source}")
    server.sh("; ".join(f"tusk copy file r@master:/{d.name} half@master:/{d.name}" for d in half))
    restic.sh(f"restic -r a init; restic -r b init; restic -r a backup --tag all {source}")
    restic.run(f"restic -r a backup {' '.join(map(str, half))}")

    ours = [server.time("tusk fsck"), server.time("tusk backup saved")]
    ours.append(server.time("tusk restore saved --store restored"))
    server.run("tusk delete repo r")
    ours.append(server.time("tusk gc"))
    restic.env["RESTIC_FROM_PASSWORD"] = restic.env["RESTIC_PASSWORD"]
    theirs = [restic.time("restic -r a check --read-data")]
    theirs += [restic.time_with_sync("restic -r b copy --from-repo a")] * 2
    restic.run("restic -r a forget --tag all --unsafe-allow-remove-all")
    theirs.append(restic.time_with_sync("restic -r a prune --max-unused 0"))
    return [ours, theirs]


def run(bench: Bench) -> None:
    source = inputs.small_files(bench, 100_000)
    runs = [beside_restic(bench, source) for _ in range(bench.runs)]
    header("100,000 small files", "tusk", "restic")
    for step, name in enumerate(["check", "back up", "restore", "free half"]):
        ours, theirs = (Timing([times[tool][step] for times in runs]) for tool in (0, 1))
        row(name, ours, f"{theirs}, **{ratio(theirs, ours)}**")
    print()
    million(bench)
