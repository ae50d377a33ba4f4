"""The kubernetes runner, with the server outside the cluster that cluster.py describes."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cluster import BUSYBOX, SMALL, Namespace, control, load_image
from conftest import Gate, fetch, spec, until, visitor

GPU = {"resource_limits": {"gpu": {"type": "nvidia.com/gpu", "number": 1}}}
SCALING = {"autoscaling": True, "idle_timeout": "1s", "parallelism_spec": {"constant": 8}}
COPY = "cp $in /pfs/out"


@pytest.fixture(scope="module", autouse=True)
def busybox(tmp_path_factory):
    load_image(tmp_path_factory.mktemp("image"), BUSYBOX)


def serve(space, flags="--image-pull-policy Never"):
    space.env["TUSK_METRICS_TOKEN"] = "scraper"
    listen = getattr(space, "address", f"{os.environ['TESTBED_HOST_IP']}:0")
    image = os.environ["TUSK_IMAGE"]
    flags += f" --runner kubernetes --worker-image {image} --namespace {space.name}"
    space.serve(flags, listen=listen)


@pytest.fixture
def space(tmp_path):
    space = Namespace(tmp_path)
    serve(space)
    space.ok("tusk create repo r")
    yield space
    space.close()


@pytest.fixture
def gate():
    gate = Gate(os.environ["TESTBED_HOST_IP"])
    yield gate
    gate.close()


def api_calls(space):
    scrape = urllib.request.Request(f"http://{space.address}/metrics")
    scrape.add_header("Authorization", "Bearer scraper")
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(scrape).read().decode()
    return int(page.split("\ntusk_kubernetes_calls_total ")[1].split()[0])


def test_the_specs_keys_reach_the_pod(space):
    space.kubectl("create secret generic db --from-literal password=hushed")
    space.kubectl(f"create priorityclass {space.name} --value 7")
    secrets = [{"name": "db", "key": "password", "env_var": "PASSWORD", "mount_path": "/db"}]
    transform = {"secrets": secrets, "user": "ada", "memory_volume": True}
    script = "echo $PASSWORD $(cat /db/password) $ADDED $(id -u) $(stat -fc %T /pfs) >/pfs/out/a"
    script += "; echo it is $PASSWORD"
    added = {"name": "ADDED", "value": "patched"}
    full = spec(
        "Big_Name", script, BUSYBOX, transform=transform | {"image_pull_secrets": ["pull"] * 2}
    )
    full |= {
        "resource_requests": {"cpu": 0.1, "memory": "32MB", "disk": "1Mi"},
        "resource_limits": {"memory": "1Gi"},
        "scheduling_spec": {
            "node_selector": {"kubernetes.io/hostname": "node2"},
            "priority_class_name": space.name,
        },
        "tolerations": [{"key": "spot", "operator": "EXISTS", "effect": "NO_SCHEDULE"}],
        "metadata": {"labels": {"team": "vision", "app": "mine"}, "annotations": {"note": "a: b"}},
        "pod_spec": json.dumps({"hostname": "merged"}),
        "pod_patch": json.dumps([{"op": "add", "path": "/containers/0/env/-", "value": added}]),
    }
    space.apply(full)
    space.put("r", a=1)
    assert space.output("Big_Name") == {"a": "hushed hushed patched 1234 tmpfs"}
    assert space.ok("tusk logs -p Big_Name") == "it is ***"

    [pod] = space.pods("Big_Name").values()
    labels, pod_spec = pod["metadata"]["labels"], pod["spec"]
    assert (labels["team"], labels["app"], labels["pipelineVersion"]) == ("vision", "pipeline", "1")
    assert pod["metadata"]["annotations"] == {"note": "a: b"}
    assert pod_spec["containers"][0]["resources"] == {
        "requests": {"cpu": "100m", "memory": "32M", "ephemeral-storage": "1Mi"},
        "limits": {"memory": "1Gi"},
    }
    assert {"key": "spot", "operator": "Exists", "effect": "NoSchedule"} in pod_spec["tolerations"]
    placed = [pod_spec[key] for key in ["nodeName", "priority", "hostname", "imagePullSecrets"]]
    assert placed == ["node2", 7, "merged", [{"name": "pull"}]]


def test_a_spec_that_can_give_no_pod_is_refused(space):
    space.kubectl("create secret generic db --from-literal password=hushed")
    cases = {
        "missing Kubernetes secret": {
            "transform": {"secrets": [{"name": "x", "mount_path": "/x"}]}
        },
        "missing key": {"transform": {"secrets": [{"name": "db", "key": "k", "env_var": "K"}]}},
        "outside /pfs": {"transform": {"secrets": [{"name": "db", "mount_path": "/pfs/db"}]}},
        "does not apply": {"pod_patch": [{"op": "remove", "path": "/containers/1"}]},
        "replaces the whole list": {"pod_spec": {"containers": [{"name": "user"}]}},
        "hostNetwerk": {"pod_spec": {"hostNetwerk": True}},
        "metadata.labels": {"metadata": {"labels": {"a": "no spaces"}}},
        "less than or equal": {"resource_requests": {"cpu": 2}, "resource_limits": {"cpu": 1}},
    }
    for fragment, more in cases.items():
        faulty = json.dumps(spec("p", COPY, BUSYBOX, **more))
        assert fragment in space.fails("tusk apply", input=faulty)
    assert space.ok("tusk list pipeline --raw") == ""


def test_pods_follow_the_backlog_and_logs_outlive_them(space, gate):
    gate.held = {"a", "b", "c"}
    script = f"{gate.script}; echo last words of $name; [ $name != c ]"
    space.apply(spec("p", script, BUSYBOX, datum_tries=1, **SCALING, **SMALL))
    space.output("p")
    assert space.pipeline("p")["state"] == "PIPELINE_STANDBY"

    space.put("r", a=1, b=2, c=3)
    workers = [gate.workers_of(datum)[0] for datum in "abc"]
    assert set(space.pods("p")) == set(workers)
    gate.release("a", "b")
    until(lambda: list(space.pods()) == [workers[2]])
    gate.release()
    assert "exit status 1" in space.fails("tusk wait commit p@master")
    until(lambda: not space.pods())
    assert space.pipeline("p")["state"] == "PIPELINE_STANDBY"
    assert "last words of c" in space.ok(f"tusk logs -j {space.head('p')}")
    assert len(gate.calls) == 3


def test_jobs_and_datums_cost_no_call_to_the_cluster(space):
    space.apply(spec("p", COPY, BUSYBOX, parallelism_spec={"constant": 2}, **SMALL))
    space.until_connected("p", 2)
    before = api_calls(space)
    for job in range(10):
        space.put("r", **{f"f{job}_{number}": 1 for number in range(20)})
    assert len(space.output("p")) == 200
    assert api_calls(space) == before


def test_a_job_waits_for_a_gpu_and_says_so(space):
    control("gpu", 2, 0)
    space.put("r", a=1, b=2)
    space.apply(spec("p", COPY, BUSYBOX, **SCALING | {"idle_timeout": "1h"}, **GPU))
    space.until_reason("p", "2 of its 2 workers cannot start")
    assert space.pipeline("p")["state"] == "PIPELINE_CRASHING"
    for command in ["list pipeline", "list job -p p", f"inspect job {space.head('p')}"]:
        assert "Insufficient nvidia.com/gpu" in space.ok(f"tusk {command}")
    pending = set(space.pods("p"))
    try:
        control("gpu", 2, 1)
        assert space.output("p") == {"a": "1", "b": "2"}
        pods = space.pods("p")
        assert set(pods) == pending
        assert {pod["spec"].get("nodeName") for pod in pods.values()} == {"node2", None}
        assert space.pipeline("p")["state"] == "PIPELINE_RUNNING"
    finally:
        control("gpu", 2, 0)


def test_other_reasons_why_pods_cannot_run_need_no_kubectl(space):
    space.put("r", a=1)
    unmountable = [
        {
            "op": "add",
            "path": "/volumes/-",
            "value": {"name": "c", "configMap": {"name": "settings"}},
        },
        {
            "op": "add",
            "path": "/containers/0/volumeMounts/-",
            "value": {"name": "c", "mountPath": "/c"},
        },
    ]
    hungry = "dd if=/dev/zero of=/dev/null bs=300M count=1"
    space.apply(
        spec("absent", COPY, "tusk-test/absent:1", **SMALL),
        spec("starved", COPY, BUSYBOX, resource_limits={"memory": "2Mi"}),
        spec("hungry", hungry, BUSYBOX, resource_limits={"memory": "64Mi"}),
        spec("unmounted", COPY, BUSYBOX, pod_patch=unmountable, **SMALL),
        spec("stranger", COPY, BUSYBOX, transform={"user": "bob"}, **SMALL),
    )
    reasons = {
        "absent": "cannot get the image tusk-test/absent:1",
        "starved": "memory",
        "hungry": "ran out of memory",
        "unmounted": 'configmap "settings" not found',
        "stranger": "cannot become the user bob",
    }
    for name, reason in reasons.items():
        listing = f"tusk list pipeline {name} | grep '{reason}'"
        until(lambda listing=listing: space.run(listing).returncode == 0)
        assert reason in space.ok(f"tusk inspect pipeline {name}").split("User Spec")[0]
        assert reason in space.ok(f"tusk inspect job {space.head(name)}")

    space.kubectl("create quota none --hard pods=0")
    space.apply(spec("rationed", COPY, BUSYBOX, **SMALL))
    space.until_reason("rationed", "quota")
    space.kubectl("delete quota none")
    assert space.output("rationed") == {"a": "1"}


def test_a_version_keeps_to_one_image_and_apply_sees_a_moved_tag(space):
    # With no policy the registry is asked first. This one is each node's own closed port.
    image = f"127.0.0.1:9/{space.name}:1"
    load_image(space.folder, image, "v1")
    space.stop()
    serve(space, "")
    copier = spec("p", "cp /version /pfs/out/$name", image, **SMALL)
    space.put("r", a=1)
    space.apply(copier)
    assert space.output("p") == {"a": "v1"}
    first = space.pipeline("p")["image_id"]
    assert space.apply(copier) == "p: unchanged"

    load_image(space.folder, image, "v2")
    space.kubectl("delete pods -l pipelineName=p")
    space.put("r", b=2)
    assert space.output("p") == {"a": "v1", "b": "v1"}
    assert space.ok(f"tusk list datum {space.head('p')} --raw").count(first) == 2
    assert space.apply(copier) == "p: updated to version 2"
    assert space.output("p") == {"a": "v2", "b": "v2"}
    assert space.pipeline("p")["image_id"] != first


def test_a_datum_that_always_kills_its_worker_fails_after_three_tries(space, gate):
    space.apply(
        spec("p", f"{gate.script}; [ $name != a ] || kill 1; sleep 1; {COPY}", BUSYBOX, **SMALL)
    )
    space.put("r", a=1, b=2)
    assert "its worker died in each of 3 tries" in space.fails("tusk wait commit p@master")
    assert len(set(gate.workers_of("a"))) == 3
    assert "Processed: 1" in space.ok(f"tusk inspect job {space.head('p')}")


def test_the_only_worker_of_a_lost_node_is_replaced_on_another(space, gate):
    gate.held = {"a"}
    space.kubectl("cordon node1")
    try:
        space.apply(spec("p", f"{gate.script}; {COPY}", BUSYBOX, **SMALL))
        space.put("r", a=1)
        gate.workers_of("a")
    finally:
        space.kubectl("uncordon node1")
    control("kill-node", 2)
    try:
        second = gate.workers_of("a", 2)[1]
        gate.release()
        assert space.output("p") == {"a": "1"}
        assert {name: pod["spec"]["nodeName"] for name, pod in space.pods().items()} == {
            second: "node1"
        }
    finally:
        control("start-node", 2)


class Relay:
    """Passes a port on, for as long as it is open."""

    def __init__(self, host, target):
        with socket.create_server((host, 0)) as free:
            self.address = f"{host}:{free.getsockname()[1]}"
        listen = f"TCP-LISTEN:{self.address.split(':')[1]},bind={host},fork,reuseaddr,nodelay"
        self.command = ["socat", listen, f"TCP:{target},nodelay"]
        self.open()

    def open(self):
        self.process = subprocess.Popen(self.command, start_new_session=True)

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def api(space):
    """Puts a relay between the server and the cluster, which the test's kubectl does not use."""
    config = json.loads(space.ok("kubectl config view --raw --minify -o json"))
    cluster = config["clusters"][0]["cluster"]
    relay = Relay("127.0.0.1", cluster["server"].removeprefix("https://"))
    cluster["server"] = f"https://{relay.address}"
    (space.folder / "relayed").write_text(json.dumps(config))
    space.server_env = {"KUBECONFIG": str(space.folder / "relayed")}
    space.stop()
    serve(space)
    yield relay
    relay.close()


def test_a_delete_while_the_cluster_is_unreachable_leaves_nothing(space, api):
    def left():
        return space.kubectl("get pods,secrets -o name").split()

    space.apply(spec("p", COPY, BUSYBOX, **SMALL), spec("q", COPY, BUSYBOX, **SMALL))
    space.until_connected("p", 1)
    space.until_connected("q", 1)
    api.close()
    space.ok("tusk delete pipeline p")
    space.put("r", a=1)
    assert space.output("q") == {"a": "1"}
    api.open()
    until(lambda: len(left()) == 2 and len(space.pods("q")) == 1)

    # This time the server that took the delete never reaches the cluster again.
    api.close()
    space.ok("tusk delete pipeline q")
    space.stop(kill=True)
    serve(space)
    api.open()
    until(lambda: left() == [])


def test_a_worker_that_comes_back_late_publishes_nothing(space, gate, api):
    path = Relay(os.environ["TESTBED_HOST_IP"], space.address)
    space.stop()
    serve(space, f"--image-pull-policy Never --worker-address {path.address}")
    gate.held = {"a"}
    script = f"{gate.script}; echo $PPS_POD_NAME >/pfs/out/a"
    space.apply(spec("p", script, BUSYBOX, **SMALL))
    space.put("r", a=1)
    [first] = gate.workers_of("a")
    try:
        # The server can neither hear the worker nor delete its pod, and the datum ends meanwhile.
        api.close()
        os.killpg(path.process.pid, signal.SIGSTOP)
        gate.release()
        space.until_reason("p", "cannot reach the cluster")
        os.killpg(path.process.pid, signal.SIGCONT)
        until(lambda: "no use for this worker" in space.kubectl(f"logs {first}"))
        api.open()
        assert space.output("p") == {"a": gate.workers_of("a", 2)[1]}
        assert "Processed: 1" in space.ok(f"tusk inspect job {space.head('p')}")
    finally:
        path.close()


def test_a_service_with_a_stored_secret_moves_without_dropping_a_request(space):
    secret = {"metadata": {"name": "word"}, "stringData": {"word": "stored"}}
    space.ok("tusk create secret", input=json.dumps(secret))
    script = "grep -q broken $in/a && exit 7; mkdir /.tusk/www; cd /.tusk/www"
    script += "; echo $(pachctl get file r@$in_COMMIT:/a) $(cat /word/word) >index.html"
    script += "; exec httpd -f -p 8000"
    web = spec(
        "web",
        script,
        BUSYBOX,
        transform={"secrets": [{"name": "word", "mount_path": "/word"}]},
        **SMALL,
    )
    web["input"]["pfs"]["glob"] = "/"
    space.put("r", a="one")
    space.apply(
        web | {"service": {"type": "ClusterIP", "internal_port": 8000, "external_port": 80}}
    )
    address = until(lambda: space.pipeline("web")["details"]["service"].get("ip"))
    until(lambda: fetch(address) == "one stored")
    first = space.head("web")
    with visitor(address) as answers:
        space.put("r", a="broken")
        assert "exit status 7" in space.fails("tusk wait commit web@master")
        space.stop()
        serve(space)
        until(lambda: space.pipeline("web")["details"].get("workers_available"))
        space.put("r", a="two")
        space.ok(f"tusk wait job {first}")
    assert set(answers) == {"one stored", "two stored"}

    space.ok("tusk delete pipeline web; tusk delete secret word")
    until(lambda: not space.kubectl("get pods,services,secrets -o name"))


# Rank 1 tells rank 0 its name.
TALK = """if [ $RANK = 0 ]; then nc -l -p $MASTER_PORT -e sh -c 'cat >/pfs/out/heard'
else until echo $PPS_POD_NAME | nc $MASTER_ADDR $MASTER_PORT; do sleep 0.1; done
echo $PPS_POD_NAME >/pfs/out/said; fi"""


def test_a_gang_across_nodes_talks_and_survives_a_killed_rank(space, gate):
    gate.held.add("a")
    space.put("r", a=1)
    try:
        control("gpu", 1, 1)
        control("gpu", 2, 1)
        space.apply(spec("p", f"{gate.script}; {TALK}", BUSYBOX, gang=2, **GPU))
        victim = gate.workers_of("a", 2)[0]
        assert len({pod["spec"]["nodeName"] for pod in space.pods("p").values()}) == 2
        space.kubectl(f"delete pod {victim}")
        assert victim not in gate.workers_of("a", 4)[2:]
        gate.release()
        output = space.output("p")
        assert output["heard"] == output["said"] != victim

        space.apply(*(spec(name, TALK, BUSYBOX, gang=2, **GPU) for name in "qs"))
        assert [set(space.output(name)) for name in "qs"] == [{"heard", "said"}] * 2
    finally:
        control("gpu", 1, 0)
        control("gpu", 2, 0)


def test_services_with_similar_or_long_names_each_answer_for_themselves(space):
    names = ["my_svc", "my-svc", "my-svc_", "s" * 50]
    script = "mkdir /.tusk/www; echo $PPS_PIPELINE_NAME >/.tusk/www/index.html"
    script += "; exec httpd -f -p 8000 -h /.tusk/www"
    ports = {"type": "ClusterIP", "internal_port": 8000, "external_port": 80}
    whole = {"pfs": {"repo": "r", "name": "in", "glob": "/"}}
    space.apply(
        *(spec(name, script, BUSYBOX, service=ports, input=whole, **SMALL) for name in names)
    )
    space.put("r", a=1)

    def get_addresses():
        return [
            until(lambda name=name: space.pipeline(name)["details"]["service"].get("ip"))
            for name in names
        ]

    addresses = get_addresses()
    assert len(set(addresses)) == len(names)
    for name, address in zip(names, addresses, strict=True):
        until(lambda address=address: fetch(address))
        assert {fetch(address) for _ in range(10)} == {name}
    assert space.get("service default-my-svc-v1-user")["spec"]["clusterIP"] in addresses[:2]

    space.stop()
    serve(space)
    assert get_addresses() == addresses


def test_shared_memory_follows_the_memory_limit_unless_a_patch_mounts_it(space):
    script = "df -m /dev/shm | awk 'END {print $2}' >/pfs/out/mebibytes"
    limits = {"resource_limits": {"memory": "300Mi"}}
    volume = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "100Mi"}}
    mount = {"name": "shm", "mountPath": "/dev/shm"}
    patch = [
        {"op": "add", "path": "/volumes/-", "value": volume},
        {"op": "add", "path": "/containers/0/volumeMounts/-", "value": mount},
    ]
    space.put("r", a=1)
    space.apply(
        spec("plain", script, BUSYBOX, **limits),
        spec("patched", script, BUSYBOX, pod_patch=patch, **limits),
    )
    assert space.output("plain") == {"mebibytes": "300"}
    assert space.output("patched") == {"mebibytes": "100"}


class ConnectHandler(BaseHTTPRequestHandler):
    """An HTTP proxy that tunnels to loopback ports only, and records each target."""

    def do_CONNECT(self):
        self.server.targets.append(self.path)
        with socket.create_connection(("127.0.0.1", self.path.rsplit(":", 1)[1])) as upstream:
            self.send_response(200)
            self.end_headers()
            peers = {self.connection: upstream, upstream: self.connection}
            with contextlib.suppress(OSError):
                while True:
                    source = select.select(peers, [], [])[0][0]
                    if not (data := source.recv(65536)):
                        break
                    peers[source].sendall(data)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.1"])
def test_the_server_reaches_the_cluster_as_the_proxy_variables_say(space, no_proxy):
    with ThreadingHTTPServer(("127.0.0.1", 0), ConnectHandler) as proxy:
        proxy.targets = []
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        proxy_url = f"http://127.0.0.1:{proxy.server_port}"
        space.server_env = {"HTTPS_PROXY": proxy_url, "NO_PROXY": no_proxy}
        space.stop()
        serve(space)

        space.put("r", a=1)
        space.apply(spec("p", COPY, BUSYBOX, **SMALL))

        assert space.output("p") == {"a": "1"}
        assert bool(proxy.targets) == (no_proxy == "")
        space.stop()
        proxy.shutdown()


def test_apply_runs_again_for_a_patched_variable_and_not_for_other_patches(space):
    def apply_patch(mode, hostname):
        patch = [
            {"op": "add", "path": "/containers/0/env/-", "value": {"name": "MODE", "value": mode}},
            {"op": "add", "path": "/hostname", "value": hostname},
        ]
        script = "echo $MODE $(hostname) >/pfs/out/a"
        space.apply(spec("p", script, BUSYBOX, pod_patch=patch, **SMALL))
        return space.output("p")["a"]

    space.put("r", a=1)
    assert apply_patch("draft", "first") == "draft first"
    assert apply_patch("draft", "second") == "draft first"
    assert apply_patch("final", "second") == "final second"


@pytest.mark.parametrize("user", ["", "1000"])
def test_datums_share_a_secret_below_tmp_but_no_scratch_files(space, user):
    space.kubectl("create secret generic db --from-literal password=hushed")
    secret = {"name": "db", "key": "password", "env_var": "PASSWORD", "mount_path": "/tmp/db"}
    script = "echo $name | tee -a /tmp/names >>/dev/shm/names"
    script += "; echo $(cat /tmp/names /dev/shm/names /tmp/db/password) >/pfs/out/$name"
    script += "; ! grep -q -e hushed -e $PACH_TOKEN /pfs/.env"
    space.put("r", a=1, b=2)

    space.apply(spec("p", script, BUSYBOX, transform={"secrets": [secret], "user": user}, **SMALL))

    assert space.output("p") == {"a": "a a hushed", "b": "b b hushed"}
