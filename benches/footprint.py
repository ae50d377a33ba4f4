"""What doing nothing costs, and memory with a large file."""

import json
from functools import partial

import inputs
from harness import GIB, Bench, header, peak_mib, pfs, ratio, row, spec, timed


def run(bench: Bench) -> None:
    header("Work", "Result")
    shell, files = bench.shell(), inputs.small_files(bench)
    counter = spec("p", pfs("r"), 'ls "$in" | wc -l > "$PFS/out/${in##*/}"')
    (shell.folder / "p.json").write_text(json.dumps(counter))
    commands = [
        f"tusk run -f p.json --in r={files} --out p=out",
        f"find {files} -printf '%s %T@\\n'",
    ]
    shell.run(commands[0])
    own, find = bench.in_turns(partial(timed, partial(shell.run, command)) for command in commands)
    row(
        "`tusk run` with nothing changed, 100,000 files",
        f"{own}; `find`: {find}; **{ratio(own, find)}**",
    )

    server = bench.server()
    row("peak memory of an idle server", f"{peak_mib(server.process.pid):.0f} MiB")

    # Each copy is shifted by a different XOR, so that no chunk repeats.
    block = inputs.noise(bench).read_bytes()
    with (server.folder / "large").open("wb") as file:
        for copy in range(10):
            file.write(block.translate(bytes(byte ^ copy for byte in range(256))))
        assert file.tell() == 10 * GIB
    put = server.peak_mib("tusk put file r@master -f large")
    server.run("rm large")
    get = server.peak_mib("tusk get file r@master:/large")
    server.apply(spec("p", pfs("r"), 'ln -s "$in" "$PFS/out/copy"'))
    server.run("tusk wait commit p@master")
    worker, own_peak = peak_mib(server.workers()[0]), peak_mib(server.process.pid)
    row(
        "peak memory with a 10 GiB file: put, get, and a datum that outputs it",
        f"server {own_peak:.0f} MiB, CLI {max(put, get):.0f} MiB, worker {worker:.0f} MiB",
    )
