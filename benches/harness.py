"""Timing, servers and tables."""

import json
import mmap
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30
COUNT_BYTES = 'wc -c "$in" > "$PFS/out/${in##*/}"'

# The same in a loop. A file that says `fail` fails.
STREAM = """
import json, os
with open(os.environ["TUSK_DATUMS"]) as datums, open(os.environ["TUSK_RESULTS"], "w") as results:
    for datum in map(json.loads, datums):
        with open(datum["in"]) as source:
            text = source.read()
        with open(datum["PFS"] + "/out/" + os.path.basename(datum["in"]), "w") as out:
            out.write(str(len(text)))
        print("bad" if text == "fail" else "ok", file=results, flush=True)
"""


@dataclass
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        scale, unit, digits = (1, "s", 2) if self.median >= 0.5 else (1000, "ms", 1)
        median, low, high = (
            f"{value * scale:.{digits}f}"
            for value in (self.median, min(self.seconds), max(self.seconds))
        )
        spread = f"{low}–{high}" if len(self.seconds) > 1 else "one run"
        return f"{median} {unit} ({spread})"


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def settle() -> None:
    """Makes each timed run start alike: nothing to write back, and free memory that is ready.

    A virtual machine may hand free pages back to its host, and then pays for each on first use.
    """
    os.sync()
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    mmap.mmap(-1, 3 * GIB, flags=flags).close()


def warm(source: Path) -> None:
    """Brings a file or a folder's files into the page cache."""
    subprocess.run(
        ["find", source, "-type", "f", "-exec", "cat", "{}", "+"], stdout=subprocess.DEVNULL
    )


def repeat(runs: int, action: Callable[[], object]) -> Timing:
    settle()
    return Timing([timed(action) for _ in range(runs)])


def ratio(slower: Timing, faster: Timing) -> str:
    return f"{slower.median / faster.median:.2f}x"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


class Shell:
    """Runs commands in a folder of its own, which is also their home."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "RESTIC_PASSWORD": "bench",
            "DVC_NO_ANALYTICS": "1",
            "DVC_SITE_CACHE_DIR": str(folder / "dvc-site"),
        }

    def run(self, command: str, stdin: str = "", capture: bool = False) -> str:
        """Runs one program with no shell around it."""
        return subprocess.run(
            shlex.split(command),
            cwd=self.folder,
            env=self.env,
            input=stdin,
            text=True,
            stdout=subprocess.PIPE if capture else subprocess.DEVNULL,
            check=True,
        ).stdout

    def sh(self, script: str) -> str:
        return self.run(f"sh -ec {shlex.quote(script)}", capture=True)

    def time(self, command: str) -> float:
        settle()
        return timed(lambda: self.run(command))

    def time_with_sync(self, command: str) -> float:
        return self.time(command) + timed(os.sync)

    def peak_mib(self, command: str) -> float:
        """The peak memory of one command. GNU time's own is too small to show in it."""
        self.run(f"time -o peak -f %M {command}")
        return int((self.folder / "peak").read_text()) / 1024


def pfs(repo: str, glob: str = "/*", name: str = "in", **more: str) -> dict[str, object]:
    return {"pfs": {"repo": repo, "glob": glob, "name": name, **more}}


def spec(name: str, reads: dict[str, object], script: str = COUNT_BYTES) -> dict[str, object]:
    return {
        "pipeline": {"name": name},
        "input": reads,
        "transform": {"cmd": ["sh", "-c", script]},
        "parallelism_spec": {"constant": 2},
    }


def streaming(name: str, reads: dict[str, object]) -> dict[str, object]:
    return spec(name, reads) | {
        "transform": {"cmd": [sys.executable, "-c", STREAM], "datum_stream": True}
    }


class Server(Shell):
    """A `tusk serve` with default settings, and the repo `r`."""

    def __init__(self, folder: Path, flags: str, env: dict[str, str], listen: str) -> None:
        super().__init__(folder)
        self.env |= env
        self.flags = f"--listen {listen}:0 {flags}"
        self.store = folder / ".tusk/store"
        self.start()
        self.run("tusk create repo r")

    def start(self) -> None:
        command = shlex.split(f"tusk serve {self.flags}")
        self.process = subprocess.Popen(command, env=self.env, stderr=subprocess.PIPE, text=True)
        assert self.process.stderr
        self.gateway = self.process.stderr.readline().split()[-1]
        self.address = self.process.stderr.readline().split("listening on grpc://")[1].strip()
        threading.Thread(target=shutil.copyfileobj, args=(self.process.stderr, sys.stderr)).start()

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def apply(self, *specs: dict[str, object]) -> None:
        self.run("tusk apply", stdin=json.dumps(specs))

    def workers(self) -> list[int]:
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for children in threads for pid in children.read_text().split()]

    def requests(self) -> int:
        """How many requests the server has made of its store."""
        counters = json.loads(self.run("tusk inspect counters --raw", capture=True))
        return sum(int(counters.get(f"store_{kind}", 0)) for kind in ("reads", "writes"))

    def change(self, path: str, output: str) -> float:
        """Gives one file new content, and waits for a pipeline's output."""
        (self.folder / "changed").write_text(str(time.time_ns()))
        put = timed(lambda: self.run(f"tusk put file r@master:{path} -f changed"))
        return put + timed(lambda: self.run(f"tusk wait commit {output}@master"))


class Bench:
    def __init__(self, folder: Path, runs: int, skipped: set[str]) -> None:
        self.inputs = folder / "inputs"
        self.inputs.mkdir(parents=True, exist_ok=True)
        self.scratch = Path(tempfile.mkdtemp(dir=folder))
        self.runs = runs
        self.quick_runs = 6 * runs + 1
        self.skipped = skipped
        self.servers: list[Server] = []

    def shell(self) -> Shell:
        return Shell(Path(tempfile.mkdtemp(dir=self.scratch)))

    def server(
        self, flags: str = "", env: dict[str, str] | None = None, listen: str = "127.0.0.1"
    ) -> Server:
        self.servers.append(Server(self.shell().folder, flags, env or {}, listen))
        return self.servers[-1]

    def stop_servers(self) -> None:
        while self.servers:
            self.servers.pop().stop()

    def in_turns(self, actions: Iterable[Callable[[], float]]) -> list[Timing]:
        """Times quick actions in turns, so that drift in the machine's speed hits all alike."""
        all_actions = list(actions)
        os.sync()
        rounds = [[action() for action in all_actions] for _ in range(self.quick_runs)]
        return [Timing(list(seconds)) for seconds in zip(*rounds, strict=True)]
