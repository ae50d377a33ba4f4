"""Lineage, merges and the console's pages, at 1,000 files and at 1,000,000."""

import json
import re
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import inputs
from harness import Bench, Server, header, pfs, ratio, row, streaming, timed

Actions = dict[str, Callable[[], float]]


def merge(server: Server, rounds: Iterator[int]) -> float:
    changed = server.folder / "ten"
    changed.mkdir(exist_ok=True)
    for name in range(10):
        (changed / str(name)).write_text(str(next(rounds)))
    server.run("tusk put file -r r@side:/ -f ten")
    return timed(lambda: server.run("tusk merge branch r@side --into other"))


def pages(server: Server, name: str) -> Actions:
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    login_page = browser.open(server.run("tusk console --print", capture=True)).read().decode()
    [session] = re.findall(r'data-session="(\w+)"', login_page)
    browser.addheaders = [("tusk-session", session)]
    whole, failed = (
        json.loads(server.sh(f"tusk inspect commit p@{at} --raw"))["commit"]["id"]
        for at in ["master^", "master"]
    )
    paths = {
        "the DAG": "",
        "a pipeline": "/pipelines/p",
        "a job": f"/pipelines/p/jobs/{whole}",
        "a job with one failed datum": f"/pipelines/p/jobs/{failed}",
        "a folder": f"/repos/r?after=/{name}",
        "a commit's changes": f"/repos/r/changes?at=master%5E&after=/{name}",
        "a file's lineage": f"/repos/p/lineage?at={whole}&path={name}",
    }

    def load(path: str) -> float:
        return timed(lambda: browser.open(f"http://{server.address}/projects/default{path}").read())

    return {f"console: {title}": partial(load, path) for title, path in paths.items()}


def prepare(bench: Bench, files: int) -> Actions:
    server, name = bench.server(), f"f{files // 2:07}"
    server.run(f"tusk put file -r r@master:/ -f {inputs.flat_files(bench, files)}")
    server.apply(streaming("p", pfs("r")))
    server.run("tusk wait commit p@master")
    server.sh("for name in side other; do tusk create branch r@$name --head master; done")
    server.sh("printf fail | tusk put file r@master:/bad; ! tusk wait commit p@master 2>&1")
    return {
        "`why`": partial(timed, lambda: server.run(f"tusk why p@master^:/{name}")),
        "`impact`": partial(timed, lambda: server.run(f"tusk impact r@master^:/{name}")),
        "`merge branch`, ten files": partial(merge, server, count()),
    } | pages(server, name)


def run(bench: Bench) -> None:
    stores = [prepare(bench, files) for files in (1000, 1_000_000)]
    header("", "1,000 files", "1,000,000 files", "Ratio")
    for name in stores[0]:
        small, large = bench.in_turns(store[name] for store in stores)
        row(name, small, large, ratio(large, small))
