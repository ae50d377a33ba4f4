"""The Helm chart, on the cluster that cluster.py describes."""

import json
import os
import signal
import time
import urllib.request

import pytest

from cluster import BUSYBOX, SMALL, Namespace, control, load_image
from conftest import ROOT, Gate, spec, until


@pytest.fixture(scope="module", autouse=True)
def busybox(tmp_path_factory):
    load_image(tmp_path_factory.mktemp("image"), BUSYBOX)


@pytest.fixture
def space(tmp_path):
    space = Namespace(tmp_path)
    yield space
    space.close()


@pytest.fixture
def gate():
    gate = Gate(os.environ["TESTBED_HOST_IP"])
    yield gate
    gate.close()


def start_dag(space, gate, **more):
    """Six datums, of which a, b and c are done and d, e and f held, and a stage that sums them."""
    space.helm(store=space.bucket())
    space.until_served()
    space.ok("tusk create repo r")
    gate.held = {"d", "e", "f"}
    script = f"echo $name begins; {gate.script}; echo $(($(cat $in) * 2)) >/pfs/out/$name"
    script += "; echo $name ends"
    total = spec("total", "cat $in/* | awk '{n += $1} END {print n}' >/pfs/out/sum", BUSYBOX)
    total |= SMALL | {"input": {"pfs": {"repo": "double", "name": "in", "glob": "/"}}}
    space.apply(spec("double", script, BUSYBOX, parallelism_spec={"constant": 3}, **more), total)
    space.until_connected("double", 3)
    space.until_connected("total", 1)
    space.put("r", a=1, b=2, c=3, d=4, e=5, f=6)
    workers = {datum: gate.workers_of(datum)[0] for datum in "def"}
    job = space.head("double")
    until(lambda: "Processed: 3" in space.ok(f"tusk inspect job {job}"))
    return job, workers


def assert_dag_ends_whole(space, gate, job):
    gate.release()
    assert space.output("total") == {"sum": "42"}
    assert space.output("double") == dict(zip("abcdef", map(str, range(2, 13, 2)), strict=True))
    lines = space.ok(f"tusk logs -j {job}").splitlines()
    assert set(lines) == {f"{name} {word}" for name in "abcdef" for word in ["begins", "ends"]}
    assert [len(gate.workers_of(datum)) for datum in "abc"] == [1, 1, 1]


def test_a_lost_node_loses_nothing_and_its_datums_move_within_seconds(space, gate):
    # Three of these do not fit on one node.
    job, workers = start_dag(space, gate, resource_requests={"cpu": 0.7})
    pods = space.pods("double")
    doomed = [name for name in "def" if pods[workers[name]]["spec"]["nodeName"] == "node2"]
    assert 0 < len(doomed) < 3
    control("kill-node", 2)
    try:
        killed = time.monotonic()
        gate.release()
        for datum in doomed:
            assert gate.workers_of(datum, 2)[1] != workers[datum]
        print(f"the datums moved after {time.monotonic() - killed:.1f} s")
        ready = "{.status.conditions[?(@.type=='Ready')].status}"
        assert space.kubectl(f'get node node2 -o jsonpath="{ready}"') == "True", "it was noticed"
        assert_dag_ends_whole(space, gate, job)
    finally:
        control("start-node", 2)


@pytest.mark.parametrize("how", ["--grace-period=0 --force", "--wait"], ids=["killed", "stopped"])
def test_workers_and_their_running_datums_ride_out_the_loss_of_the_server(space, gate, how):
    job, workers = start_dag(space, gate, **SMALL)
    pods = set(space.pods())
    if "force" in how:
        # A forced delete still sends SIGTERM first.
        os.kill(int(space.ok(f"pgrep -f '[w]orker-address=tusk.{space.name}'")), signal.SIGKILL)
    space.kubectl(f"delete pod -l app.kubernetes.io/name=tusk {how}")
    # This one ends while there may be no server to tell.
    gate.release("d")
    space.kubectl("rollout status deployment tusk")
    space.until_served()
    assert_dag_ends_whole(space, gate, job)
    assert set(space.pods()) == pods
    assert [gate.workers_of(datum) for datum in "ef"] == [[workers["e"]], [workers["f"]]]


def test_an_upgrade_keeps_the_data_the_keys_and_the_workers(space):
    space.kubectl(f"label namespace {space.name} pod-security.kubernetes.io/enforce=restricted")
    space.helm()
    space.until_served()
    space.ok("tusk create repo r")
    space.apply(spec("p", "cp $in /pfs/out", BUSYBOX, transform={"user": "1000"}, **SMALL))
    space.put("r", a=1)
    assert space.output("p") == {"a": "1"}
    keys, pods = space.get("secret tusk-auth")["data"], set(space.pods("p"))

    space.helm(server={"logLevel": "debug"})
    space.until_served()
    space.put("r", b=2)
    assert space.output("p") == {"a": "1", "b": "2"}
    assert (space.get("secret tusk-auth")["data"], set(space.pods("p"))) == (keys, pods)
    log = [json.loads(line) for line in space.kubectl("logs deployment/tusk").splitlines()]
    assert "worker connected" in [line["message"] for line in log]

    token = space.kubectl("get secret tusk-auth -o jsonpath='{.data.metrics-token}' | base64 -d")
    scrape = urllib.request.Request(f"http://{space.address}/metrics")
    scrape.add_header("Authorization", f"Bearer {token}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"tusk_kubernetes_calls_total" in direct.open(scrape).read()

    space.ok(f"helm -n {space.name} uninstall tusk")
    until(lambda: not space.pods() and not space.get("secrets -l tusk.dev/store")["items"])
    space.config.unlink()
    space.helm()
    space.until_served()
    assert space.output("p") == {"a": "1", "b": "2"}


def test_rendering_without_the_cluster_keeps_the_keys(space):
    """Argo CD applies what `helm template` renders, at each sync."""
    repository, tag = os.environ["TUSK_IMAGE"].rsplit(":", 1)
    values = json.dumps({"image": {"repository": repository, "tag": tag, "pullPolicy": "Never"}})
    render = f"helm -n {space.name} template tusk {ROOT}/deploy/helm -f -"

    def sync_and_get_keys():
        space.kubectl("apply -f -", input=space.ok(render, input=values))
        space.kubectl("rollout restart deployment tusk")
        space.kubectl("rollout status deployment tusk")
        return space.get("secret tusk-auth")["data"]

    keys = sync_and_get_keys()
    assert set(keys) == {"root-token", "secrets-key", "metrics-token"}
    assert sync_and_get_keys() == keys


def test_pipelines_get_nothing_of_the_servers_own(space):
    space.helm(store=space.bucket())
    space.until_served()
    space.ok("tusk create repo r")
    mount = {"secrets": [{"name": "tusk-store", "mount_path": "/keys"}]}
    env = [
        {
            "op": "add",
            "path": "/containers/0/envFrom",
            "value": [{"secretRef": {"name": "tusk-auth"}}],
        }
    ]
    for more in [
        {"transform": mount},
        {"pod_patch": env},
        {"pod_spec": {"serviceAccountName": "tusk"}},
    ]:
        greedy = json.dumps(spec("p", "true", BUSYBOX, **more))
        assert "is the server's own" in space.fails("tusk apply", input=greedy)
    space.apply(spec("p", "(env; ls /var/run/secrets/* || true) >/pfs/out/a", BUSYBOX, **SMALL))
    space.put("r", a=1)
    seen = space.output("p")["a"].replace("TUSK_CACHE=", "")
    assert "PPS_WORKER_IP=" in seen
    assert not [word for word in ["AWS_", "TUSK_", "serviceaccount"] if word in seen]
    account = f"--as system:serviceaccount:{space.name}:tusk"
    for right in ["list secrets", "create pods --subresource exec", "get nodes", "list pods -A"]:
        assert space.run(f"kubectl -n {space.name} auth can-i {right} {account}").returncode == 1


def test_with_tls_the_certificate_need_not_name_the_service(space):
    space.helm()
    space.ok(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tusk"
        f" -addext subjectAltName=IP:{space.address.split(':')[0]}"
        " -addext basicConstraints=CA:FALSE -keyout tls.key -out tls.crt"
    )
    space.kubectl("create secret tls cert --cert tls.crt --key tls.key")
    space.config.unlink()
    space.helm(tls={"secretName": "cert"}, ingress={"enabled": True, "host": "tusk.example"})
    space.ok(f"tusk connect grpcs://{space.address} --ca tls.crt")
    space.until_served()
    space.ok("tusk create repo r")
    space.apply(spec("p", "cp $in /pfs/out", BUSYBOX, **SMALL))
    space.put("r", a=1)
    assert space.output("p") == {"a": "1"}
    assert space.get("ingress tusk")["spec"]["rules"][0]["host"] == "tusk.example"


def test_a_misspelt_value_is_refused(space):
    assert "storr" in space.fails(f"helm template {ROOT}/deploy/helm --set storr.url=s3://b")


def test_the_pipeline_resource(space):
    def apply(name, body):
        del body["pipeline"]
        resource = {"apiVersion": "tusk.dev/v1", "kind": "Pipeline", "metadata": {"name": name}}
        space.kubectl("apply -f -", input=json.dumps(resource | {"spec": body | SMALL}))

    def until_shown(name, pattern):
        table = f"kubectl -n {space.name} get pipelines {name} | grep -E '{pattern}'"
        until(lambda: space.run(table).returncode == 0)

    space.helm(store=space.bucket())
    space.until_served()
    apply("a-second", spec("", "cp $in /pfs/out", BUSYBOX, repo="first"))
    apply("first", spec("", "cp $in /pfs/out", BUSYBOX))
    until_shown("first", "refused .* repo default/r not found")
    space.ok("tusk create repo r")
    space.put("r", a=1)
    until_shown("a-second", "running +success")
    assert space.output("a-second") == {"a": "1"}

    apply("first", spec("", "exit 7", BUSYBOX, datum_trys=1))
    until_shown("first", "refused .* did you mean `datum_tries`")
    apply("first", spec("", "exit 7", BUSYBOX))
    until_shown("first", "running +failure .* exit status 7")

    # One is deleted while no server can see it.
    space.kubectl("delete pipeline first")
    until(lambda: space.pipeline("first")["state"] == "PIPELINE_PAUSED")
    space.kubectl("scale deployment tusk --replicas 0")
    space.kubectl("wait --for delete pod -l app.kubernetes.io/name=tusk")
    space.kubectl("delete pipeline a-second")
    space.kubectl("scale deployment tusk --replicas 1")
    space.until_served()
    until(lambda: space.pipeline("a-second")["state"] == "PIPELINE_PAUSED")
    until(lambda: not space.pods())
    assert space.ok("tusk get file a-second@master:/a") == "1"

    apply("first", spec("", "echo back >/pfs/out/$name", BUSYBOX))
    until_shown("first", "running +success")
    assert space.output("first") == {"a": "back"}
