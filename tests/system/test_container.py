"""The container runner, on Podman and on images that are made here. It needs root and busybox."""

import concurrent.futures
import json
import shutil
import socket
import subprocess

import pytest

from conftest import Gate, Tusk, fetch, free_port, spec, until, visitor

WHOLE = {"pfs": {"repo": "r", "name": "in", "glob": "/"}}


@pytest.fixture
def podman(tusk):
    """Gives the test's server a Podman with storage of its own."""
    # A container cannot have limits above those of the machine that runs the tests.
    ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
    (tusk.folder / "containers.conf").write_text(
        f"[containers]\ndefault_ulimits = {json.dumps(ulimits)}\n"
        '[engine]\ncgroup_manager = "cgroupfs"\nruntime = "runc"\nevents_logger = "none"\n'
        f'[network]\nnetwork_backend = "netavark"\nnetwork_config_dir = "{tusk.folder}/networks"\n'
    )
    (tusk.folder / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{tusk.folder}/storage"\n'
        f'runroot = "/run/tusk-test-{abs(hash(tusk.folder))}"\n'
    )
    tusk.env |= {
        "CONTAINERS_CONF": str(tusk.folder / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(tusk.folder / "storage.conf"),
        "TUSK_CONTAINER_ENGINE": "podman",
    }
    yield
    tusk.stop()
    until(lambda: tusk.ok("podman ps -aq; podman volume ls -q") == "")
    tusk.ok("podman system reset -f")


def make_image(tusk: Tusk, version, *changes):
    """Tags as box:1 an image with nothing but a static busybox."""
    tusk.ok(
        f"""rm -rf root; mkdir -p root/bin root/etc root/app; mkdir -m 1777 root/tmp
        cp /bin/busybox root/bin; for name in $(busybox --list); do
          [ $name = busybox ] || ln -s busybox root/bin/$name; done
        echo ada:x:1234:99::/home/ada:/bin/sh >root/etc/passwd; echo {version} >root/app/version
        tar -C root -c . | podman import -q {" ".join(f"-c '{c}'" for c in changes)} - box:1"""
    )


def test_code_gets_the_images_files_variables_folder_and_user(tusk, podman):
    make_image(tusk, "v1", "ENV FLAVOUR=plain", "WORKDIR /app", "USER ada", "ENTRYPOINT /bin/false")
    tusk.ok("mkdir d; echo 1 >d/a")
    script = (
        'echo $(cat $in version) $FLAVOUR $(id -u):$(id -g) $HOME "$TUSK_WORKER_TOKEN" >/pfs/out/a'
    )
    root = {"user": "0", "memory_volume": True}
    specs = [
        spec("p", script, "box:1"),
        spec("q", "echo $(id -u) $(stat -fc %T /pfs) >/pfs/out/a", "box:1", transform=root),
    ]
    (tusk.folder / "p.json").write_text(json.dumps(specs))
    tusk.ok("tusk run -f p.json --in r=d --out p=p --out q=q")
    assert tusk.ok("cat p/a q/a").splitlines() == ["1 v1 plain 1234:99 /home/ada ", "0 tmpfs"]


def test_temporary_directories_are_emptied_except_for_the_images_files(tusk, podman):
    make_image(tusk, "v1")
    tusk.ok(
        """mkdir -p root/tmp/shipped root/var/tmp d; echo image >root/tmp/shipped/file
        tar -C root -c . | podman import -q - box:1; touch d/a d/b"""
    )
    logs = "$TMPDIR/log /tmp/shipped/log /var/tmp/log /dev/shm/log"
    script = f"""echo ${{in##*/}} | tee -a {logs} $TUSK_CACHE/log
        echo $(cat /tmp/shipped/file {logs} $TUSK_CACHE/log) >/pfs/out/${{in##*/}}"""
    (tusk.folder / "p.json").write_text(json.dumps(spec("p", script, "box:1")))
    tusk.ok("tusk run -j 1 -f p.json --in r=d --out p=p")
    assert tusk.ok("cat p/a p/b").splitlines() == ["image a a a a a", "image b b b b a b"]


def test_a_version_keeps_to_one_image_and_apply_sees_a_moved_tag(tusk, podman):
    make_image(tusk, "v1")
    tusk.serve()
    tusk.ok("tusk create repo r")
    copier = spec("p", "cp /app/version /pfs/out/$name", "box:1")
    tusk.put("r", a=1)
    tusk.apply(copier)
    assert tusk.output("p") == {"a": "v1"}
    assert tusk.apply(copier) == "p: unchanged"

    make_image(tusk, "v2")
    tusk.stop(kill=True)
    tusk.serve()
    tusk.put("r", b=2)
    assert tusk.output("p") == {"a": "v1", "b": "v1"}
    assert tusk.apply(copier) == "p: updated to version 2"
    assert tusk.output("p") == {"a": "v2", "b": "v2"}
    assert tusk.pipeline("p")["image_id"] in tusk.ok("podman images --no-trunc box:1")


def test_a_job_says_why_its_container_cannot_run(tusk, podman):
    make_image(tusk, "v1")
    tusk.serve()
    tusk.ok("tusk create repo r")
    tusk.put("r", a=1)
    hungry = "dd if=/dev/zero of=/dev/null bs=300M count=1"
    tusk.apply(
        spec("absent", "true", "127.0.0.1:9/absent:1"),
        spec("stranger", "true", "box:1", transform={"user": "bob"}),
        spec("hungry", hungry, "box:1", resource_limits={"memory": "64Mi"}),
    )
    assert "cannot pull the image" in tusk.fails("tusk wait commit absent@master")
    assert "cannot become the user bob" in tusk.fails("tusk wait commit stranger@master")
    assert "ran out of memory" in tusk.fails("tusk wait commit hungry@master")


def test_containers_follow_the_backlog(tusk, podman):
    make_image(tusk, "v1")
    tusk.server_env["TUSK_CONTAINER_NETWORK"] = "host"
    tusk.serve()
    tusk.ok("tusk create repo r")
    gate = Gate("127.0.0.1")
    gate.held = {"a", "b"}
    scaling = {"autoscaling": True, "idle_timeout": "0.5s", "parallelism_spec": {"constant": 5}}
    tusk.apply(spec("p", f"{gate.script}; cp $in /pfs/out", "box:1", **scaling))
    tusk.put("r", a=1, b=2)
    assert gate.workers_of("a") != gate.workers_of("b")
    assert len(tusk.ok("podman ps -q").split()) == 2
    gate.close()
    assert tusk.output("p") == {"a": "1", "b": "2"}
    until(lambda: tusk.ok("podman ps -aq") == "")


def test_the_docker_client_works_too(tusk, podman):
    """No Docker daemon runs here, so Podman serves Docker's API to the real client."""
    assert shutil.which("docker")
    make_image(tusk, "v1")
    socket_path = tusk.folder / "api.sock"
    command = ["podman", "system", "service", "--time=0", f"unix://{socket_path}"]
    with subprocess.Popen(command, env=tusk.env) as service:
        try:
            until(socket_path.exists)
            tusk.env |= {"DOCKER_HOST": f"unix://{socket_path}", "TUSK_CONTAINER_ENGINE": "docker"}
            tusk.serve()
            tusk.ok("tusk create repo r")
            tusk.put("r", a=1)
            tusk.apply(spec("p", "cp /app/version /pfs/out/$name", "localhost/box:1"))
            assert tusk.output("p") == {"a": "v1"}
            tusk.stop()
            until(lambda: tusk.ok("podman ps -aq") == "")
        finally:
            service.terminate()


def test_debug_and_verify_run_in_the_datums_image(tusk, podman):
    make_image(tusk, "v1")
    tusk.serve()
    tusk.ok("tusk create repo r")
    tusk.put("r", a=1)
    tusk.apply(spec("p", "cat /app/version $in >/pfs/out/a", "box:1"))
    assert tusk.output("p") == {"a": "v1\n1"}
    make_image(tusk, "v2")
    job = tusk.head("p")
    datum = tusk.raw(f"tusk list datum {job}")["datum"]["id"]
    tusk.ok(f"tusk verify {job}; tusk debug datum {job} {datum} --run --dir here </dev/null")
    assert tusk.ok("cat here/pfs/out/a") == "v1\n1"


def serve_with_input(tusk, flags=""):
    make_image(tusk, "v1")
    tusk.serve(flags)
    tusk.ok("tusk create repo r")
    tusk.put("r", a=1)


def test_a_container_reaches_the_api_and_no_other_port_of_the_hosts_loopback(tusk, podman):
    serve_with_input(tusk)
    with socket.create_server(("127.0.0.1", 0)) as database:
        port = database.getsockname()[1]
        script = f"nc 127.0.0.1 {port} -e true && echo open >/pfs/out/database"
        script += "; pachctl get file r@master:/a >/pfs/out/a"
        pipeline = spec("p", script, "box:1", transform={"user": "ada"})
        applied = tusk.run("tusk apply", input=json.dumps(pipeline))
        assert tusk.output("p") == {"a": "1"}
    assert "TUSK_CONTAINER_NETWORK=host" in applied.stderr


def test_a_container_works_for_a_tls_server_in_a_deep_directory(tmp_path, tusk, podman):
    tusk.ok(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tusk"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        " -keyout tls.key -out tls.crt"
    )
    deep_directory = tmp_path / ("d" * 150)
    deep_directory.mkdir(mode=0o700)
    (tmp_path / "server").symlink_to(deep_directory)
    serve_with_input(tusk, "--tls-cert tls.crt --tls-key tls.key")
    tusk.apply(spec("p", "pachctl get file r@master:/a >/pfs/out/a", "box:1"))
    assert tusk.output("p") == {"a": "1"}


def test_services_share_an_internal_port_and_move_without_dropping_a_request(tusk, podman):
    serve_with_input(tusk)
    addresses = {}
    for name in ["first", "second"]:
        ports = {"external_port": free_port(), "internal_port": 8000}
        script = (
            f"echo {name} $(cat $in/a) >/tmp/index.html; exec httpd -f -p 127.0.0.1:8000 -h /tmp"
        )
        tusk.apply(spec(name, script, "box:1", service=ports, input=WHOLE))
        addresses[name] = f"127.0.0.1:{ports['external_port']}"
    until(lambda: [fetch(address) for address in addresses.values()] == ["first 1", "second 1"])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(fetch, [addresses["second"]] * 200)) == {"second 1"}

    first_job = tusk.head("first")
    with visitor(addresses["first"]) as answers:
        until(lambda: answers)
        tusk.put("r", a=2)
        tusk.ok(f"tusk wait job {first_job}")
        until(lambda: answers[-1] == "first 2")
    assert set(answers) == {"first 1", "first 2"}


def test_the_ranks_of_a_gang_reach_each_other(tusk, podman):
    serve_with_input(tusk)
    script = """if [ $RANK = 0 ]; then nc -l -p $MASTER_PORT -e sh -c 'cat >/pfs/out/heard'
    else until echo hello | nc $MASTER_ADDR $MASTER_PORT; do sleep 0.1; done; fi"""
    tusk.apply(spec("p", script, "box:1", gang=2, datum_timeout="30s", datum_tries=1))
    assert tusk.output("p") == {"heard": "hello"}


def test_shared_memory_follows_the_memory_limit(tusk, podman):
    serve_with_input(tusk)
    script = "df -m /dev/shm | awk 'END {print $2}' >/pfs/out/mebibytes"
    tusk.apply(
        spec("limited", script, "box:1", resource_limits={"memory": "300Mi"}),
        spec("unlimited", script, "box:1"),
    )
    assert tusk.output("limited") == {"mebibytes": "300"}
    assert int(tusk.output("unlimited")["mebibytes"]) > 300


def test_a_job_gives_the_engines_error_and_not_its_usage_hint(tusk, podman):
    """Docker's real client prints the hint, here after a flag that the wrapper adds."""
    engine = tusk.folder / "engine"
    engine.write_text(
        '#!/bin/sh\n[ "$1" != run ] || exec docker run --no-such-flag\nexec podman "$@"\n'
    )
    engine.chmod(0o755)
    tusk.env["TUSK_CONTAINER_ENGINE"] = str(engine)
    serve_with_input(tusk)
    tusk.apply(spec("p", "true", "box:1"))
    assert "unknown flag: --no-such-flag" in tusk.fails("tusk wait commit p@master")
