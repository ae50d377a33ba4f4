"""Seeded inputs. Each is made once, and kept for later runs."""

import random
import shutil
import string
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import GIB, MIB, Bench


def cached(bench: Bench, name: str, make: Callable[[Path, random.Random], None]) -> Path:
    path, partial = bench.inputs / name, bench.inputs / "partial"
    if not path.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        make(partial / name, random.Random(name))
        (partial / name).rename(path)
    return path


def csv_blocks(rng: random.Random) -> Iterator[bytes]:
    """Rows of an ID, a time, words, numbers and a code."""
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(3000)]
    prices = [f"{rng.lognormvariate(3, 1):.2f}" for _ in range(50_000)]
    weights = [sum(1 / rank for rank in range(1, n + 2)) for n in range(len(words))]
    for start in range(0, 1 << 60, 20_000):
        ids = range(start, start + 20_000)
        columns = [
            map(str, ids),
            (f"2024-03-{1 + n // 700_000 % 28:02}T{n // 60 % 24:02}:{n % 60:02}:00Z" for n in ids),
            *(rng.choices(words, cum_weights=weights, k=len(ids)) for _ in range(3)),
            *(rng.choices(prices, k=len(ids)) for _ in range(2)),
            rng.choices(["new", "paid", "shipped", "returned"], k=len(ids)),
        ]
        yield "".join(",".join(cells) + "\n" for cells in zip(*columns, strict=True)).encode()


def noise(bench: Bench, size: int = GIB) -> Path:
    def make(path: Path, rng: random.Random) -> None:
        with path.open("wb") as file:
            file.writelines(rng.randbytes(MIB) for _ in range(size // MIB))

    return cached(bench, f"noise-{size // MIB}", make)


def csv(bench: Bench) -> Path:
    def make(path: Path, rng: random.Random) -> None:
        with path.open("wb") as file:
            for block in csv_blocks(rng):
                file.write(block[: GIB - file.tell()])
                if file.tell() == GIB:
                    return

    return cached(bench, "csv", make)


def small_files(bench: Bench, count: int = 100_000) -> Path:
    """Files of 0.5 to 8 KiB, a thousand to a folder. Half are text and half are noise."""

    def make(path: Path, rng: random.Random) -> None:
        blocks, text = csv_blocks(rng), memoryview(b"")
        for number in range(count):
            size = rng.randint(512, 8192)
            if len(text) < size:
                text = memoryview(next(blocks))
            folder = path / f"d{number // 1000:03}"
            if number % 1000 == 0:
                folder.mkdir(parents=True)
            (folder / f"f{number:06}").write_bytes(
                text[:size] if number % 2 else rng.randbytes(size)
            )
            text = text[size:] if number % 2 else text

    return cached(bench, f"small-{count}", make)


def flat_files(bench: Bench, count: int) -> Path:
    """One folder of tiny files, named from f0000000."""

    def make(path: Path, rng: random.Random) -> None:
        path.mkdir()
        for number in range(count):
            (path / f"f{number:07}").write_text(rng.randbytes(rng.randint(8, 50)).hex())

    return cached(bench, f"flat-{count}", make)
