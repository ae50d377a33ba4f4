"""Service pipelines on the host."""

import itertools
import os
import select
import signal
import socket
import tempfile

import pytest

from conftest import fetch, free_port, spec, until, visitor

WHOLE = {"pfs": {"repo": "r", "name": "in", "glob": "/"}}
SERVE = """grep -q broken $in/index.html && exit 7; echo $$ >{folder}/pid; sleep 0.3
exec python3 -m http.server --bind 127.0.0.1 --directory $in $PORT 2>/dev/null"""


@pytest.fixture
def folder():
    # The code has a /tmp of its own.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield folder


@pytest.mark.parametrize("has_fixed_port", [False, True])
def test_a_service_moves_to_each_commit_that_works_and_drops_no_request(
    tusk, folder, has_fixed_port
):
    tusk.serve()
    ports = {"external_port": free_port(), "internal_port": free_port() if has_fixed_port else 0}
    address = f"127.0.0.1:{ports['external_port']}"
    tusk.ok("tusk create repo r")
    tusk.apply(spec("web", SERVE.format(folder=folder), "", service=ports, input=WHOLE))

    def publish(text):
        tusk.put("r", **{"index.html": text})
        return tusk.head("web")

    first = publish("one")
    until(lambda: fetch(address) == "one")
    with visitor(address) as answers:
        second = publish("two")
        tusk.ok(f"tusk wait job {first}")
        assert "did not start" in tusk.fails(f"tusk wait job {publish('broken')}")
        assert fetch(address) == "two"
        publish("three")
        tusk.ok(f"tusk wait job {second}")
        until(lambda: answers[-1] == "three")
    assert [answer for answer, _ in itertools.groupby(answers)] in (
        ["one", "two", "three"],
        ["two", "three"],
    )

    with open(f"{folder}/pid") as pid:
        os.kill(int(pid.read()), signal.SIGKILL)
    until(lambda: "killed by signal 9" in tusk.ok("tusk logs -p web --worker"))
    assert fetch(address) == "three"
    tusk.stop()
    tusk.serve()
    assert until(lambda: fetch(address)) == "three"
    assert f"Service: {address}" in tusk.ok("tusk inspect pipeline web")
    tusk.ok("tusk stop pipeline web")
    until(lambda: fetch(address) is None)


def test_a_service_says_why_it_cannot_serve(tusk):
    tusk.serve()
    tusk.ok("tusk create repo r")
    tusk.put("r", a=1, b=2)
    tusk.apply(spec("web", "exit 3", "", service={"external_port": free_port()}))
    assert "needs one datum" in tusk.fails("tusk wait commit web@master")
    tusk.ok("tusk delete file r@master:/b")
    until(lambda: "exit status 3" in tusk.ok("tusk check status"))
    assert tusk.pipeline("web")["state"] == "PIPELINE_CRASHING"


def start(tusk, folder, name="web", script=SERVE, internal_port=0, **more):
    ports = {"external_port": free_port(), "internal_port": internal_port}
    tusk.apply(spec(name, script.format(folder=folder), "", service=ports, input=WHOLE, **more))
    return f"127.0.0.1:{ports['external_port']}"


def test_a_port_that_is_anothers_never_answers_for_a_service(tusk, folder):
    tusk.serve()
    tusk.ok("tusk create repo r")
    tusk.put("r", **{"index.html": "one"})
    port = free_port()
    first = start(tusk, folder, internal_port=port)
    until(lambda: fetch(first) == "one")
    second = start(tusk, folder, "twin", internal_port=port)
    until(lambda: "another service has the port" in tusk.ok("tusk inspect pipeline twin"))
    assert fetch(second) is None
    with socket.create_server(("127.0.0.1", 0)) as other:
        start(tusk, folder, "late", internal_port=other.getsockname()[1])
        until(lambda: "another process listens" in tusk.ok("tusk inspect pipeline late"))


def test_a_model_that_is_still_loading_outlasts_bad_ones_and_keeps_its_gpu(tusk, folder):
    tusk.server_env["TUSK_GPU_LOCKS"] = folder
    tusk.serve("--gpus 0")
    gpu = {"resource_limits": {"gpu": {"type": "nvidia.com/gpu", "number": 1}}}
    tusk.ok("tusk create repo r")
    tusk.put("r", **{"index.html": "good"})
    script = "grep -q broken $in/index.html || while [ -e {folder}/slow ]; do sleep 0.02; done; "
    address = start(tusk, folder, script=script + SERVE, **gpu)
    until(lambda: fetch(address) == "good")
    tusk.apply(spec("rival", "sleep 999", "", **gpu))
    until(lambda: "waiting for free GPUs" in tusk.ok("tusk list job -p rival"))
    tusk.ok(f"touch {folder}/slow")
    for text in ["broken", "broken too"]:
        tusk.put("r", **{"index.html": text})
        assert "did not start" in tusk.fails("tusk wait commit web@master")
    os.remove(f"{folder}/slow")
    assert fetch(address) == "good"


def test_a_request_that_is_under_way_ends_on_the_old_model(tusk, folder):
    tusk.serve()
    tusk.ok("tusk create repo r")
    tusk.put("r", **{"index.html": "one"})
    address = start(tusk, folder)
    until(lambda: fetch(address) == "one")
    with socket.create_connection(address.split(":")) as slow:
        assert fetch(address) == "one"
        tusk.put("r", **{"index.html": "two"})
        until(lambda: fetch(address) == "two")
        assert select.select([slow], [], [], 6)[0] == []
        slow.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert slow.makefile().read().split()[-1] == "one"
