"""Runs the benchmarks, and prints each section as a Markdown table."""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path

import bucket
import calls
import footprint
import gateway
import jobs
import lineage
import operations
import plain_api
import pods
import transfer
import upkeep
from harness import Bench

SECTIONS: dict[str, Callable[[Bench], None]] = {
    "transfer": transfer.run,
    "datums": jobs.datums,
    "change": jobs.change,
    "million": jobs.million,
    "footprint": footprint.run,
    "operations": operations.run,
    "api": plain_api.run,
    "calls": calls.run,
    "lineage": lineage.run,
    "gateway": gateway.run,
    "bucket": bucket.run,
    "upkeep": upkeep.run,
    "pods": pods.latency,
    "swarm": pods.swarm,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--dir", type=Path, default=Path("target/bench"), help="needs 30 GiB")
    parser.add_argument(
        "--runs", type=int, default=5, help="of each slow step; quick ones get more"
    )
    parser.add_argument("--skip", nargs="*", default=[], metavar="PEER", help="peers to leave out")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")

    for name in options.sections or SECTIONS:
        bench = Bench(options.dir.resolve(), options.runs, set(options.skip))
        print(f"\n### {name}\n", flush=True)
        try:
            SECTIONS[name](bench)
        finally:
            bench.stop_servers()
            shutil.rmtree(bench.scratch)


if __name__ == "__main__":
    main()
