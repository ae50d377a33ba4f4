"""Each example, with the command that its README gives."""

import json
import re
import shutil

from conftest import ROOT, fetch, free_port, until


def run(tusk, name):
    shutil.copytree(ROOT / "examples" / name, tusk.folder, dirs_exist_ok=True)
    row = re.search(rf"^\| `{name}` .* `(.*)` \|$", (ROOT / "examples/README.md").read_text(), re.M)
    port = free_port()
    tusk.ok(f"sed -i s/30080/{port}/ *.*")
    return tusk.ok(row[1]), port


def printed(output):
    return {path: text.split() for path, text in re.findall(r"==> \w+:/(\S+) <==([^=]*)", output)}


def test_join(tusk):
    assert printed(run(tusk, "join")[0]) == {"north.txt": ["31"], "south.txt": ["44", "41"]}


def test_group(tusk):
    assert printed(run(tusk, "group")[0]) == {"pears.txt": ["7"], "plums.txt": ["5"]}


def test_cron(tusk):
    tusk.serve()
    run(tusk, "cron")
    assert "load average" in tusk.output("uptime").popitem()[1]


def test_spout(tusk):
    tusk.serve()
    run(tusk, "spout")
    assert "UTC" in until(lambda: tusk.output("shout")).popitem()[1]


def test_service(tusk):
    tusk.serve()
    port = run(tusk, "service")[1]
    assert until(lambda: fetch(f"127.0.0.1:{port}")) == "hello"


def test_wine_and_its_notebook(tusk):
    tusk.serve()
    said, port = run(tusk, "wine")
    assert json.loads(said.splitlines()[-1])["accuracy"] > 0.9
    until(lambda: fetch(f"127.0.0.1:{port}"))
    # The SDK looks only in the home folder.
    tusk.ok("mkdir -p .pachyderm; cp config.json .pachyderm; jupyter execute --inplace tour.ipynb")
    cells = json.loads((tusk.folder / "tour.ipynb").read_text())["cells"]
    shown = json.dumps([cell.get("outputs") for cell in cells])
    assert "sweep JOB_SUCCESS 3 processed" in shown and "'variety': 0" in shown
    assert f"{tusk.head('wine')}:/wine.csv" in shown
