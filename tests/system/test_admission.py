"""Namespaces whose admission rules refuse Tusk's own choices, on the cluster of cluster.py."""

import base64
import json
import os
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cluster import BUSYBOX, SMALL, Namespace, load_image
from conftest import spec, until

ASSIGNED_USER_ID = 1000620000
COPY = "cp $in /pfs/out"


@pytest.fixture(scope="module", autouse=True)
def busybox(tmp_path_factory):
    load_image(tmp_path_factory.mktemp("image"), BUSYBOX)


@pytest.fixture
def space(tmp_path):
    space = Namespace(tmp_path)
    yield space
    space.close()


def create_limit_range(space, limit):
    limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "limits"}}
    space.kubectl("apply -f -", input=json.dumps(limit_range | {"spec": {"limits": [limit]}}))


def create_input(space):
    space.until_served()
    space.ok("tusk create repo r")
    space.put("r", a=1)


def test_pipelines_start_under_a_containers_minimum_and_default_limit(space):
    space.helm()
    create_input(space)
    # The default limit is below the one CPU that a spec without resources requests.
    bounds = {"min": {"cpu": "50m", "memory": "160Mi"}, "default": {"cpu": "200m", "memory": "1Gi"}}
    create_limit_range(space, {"type": "Container"} | bounds)

    space.apply(spec("own", COPY, BUSYBOX, **SMALL), spec("default", COPY, BUSYBOX))

    assert [space.output("own"), space.output("default")] == [{"a": "1"}] * 2
    [pod] = space.pods("own").values()
    assert pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "50m"


def test_a_pipeline_starts_under_a_pods_minimum_and_keeps_its_own_resources(space):
    space.helm()
    create_input(space)
    create_limit_range(space, {"type": "Pod", "min": {"cpu": "50m"}})

    space.apply(spec("p", COPY, BUSYBOX, **SMALL))
    space.apply(spec("tiny", COPY, BUSYBOX, resource_requests={"cpu": 0.01}))

    assert space.output("p") == {"a": "1"}
    space.until_reason("tiny", "minimum cpu usage per Pod is 50m")


def review_pod(pod_spec):
    """Assigns a user ID and refuses any other, as OpenShift's restricted constraint does."""
    owners = [pod_spec, *pod_spec["containers"], *pod_spec.get("initContainers", [])]
    user_ids = {owner.get("securityContext", {}).get("runAsUser") for owner in owners}
    if user_ids - {None, ASSIGNED_USER_ID}:
        return {"allowed": False, "status": {"code": 403, "message": "runAsUser: Invalid value"}}
    assigned = {"runAsUser": ASSIGNED_USER_ID, "runAsGroup": 0, "fsGroup": ASSIGNED_USER_ID}
    context = pod_spec.get("securityContext", {}) | assigned
    patch = json.dumps([{"op": "add", "path": "/spec/securityContext", "value": context}])
    encoded_patch = base64.b64encode(patch.encode()).decode()
    return {"allowed": True, "patchType": "JSONPatch", "patch": encoded_patch}


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        review["response"] = {"uid": request["uid"]} | review_pod(request["object"]["spec"])
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def user_id_webhook(space):
    host = os.environ["TESTBED_HOST_IP"]
    space.ok(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=webhook"
        f" -addext subjectAltName=IP:{host} -keyout tls.key -out tls.crt"
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(space.folder / "tls.crt", space.folder / "tls.key")
    server = ThreadingHTTPServer((host, 0), WebhookHandler)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    webhook = {
        "name": "user-ids.tusk.dev",
        "clientConfig": {
            "url": f"https://{host}:{server.server_port}",
            "caBundle": space.ok("base64 -w0 tls.crt"),
        },
        "rules": [rule | {"resources": ["pods"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    configuration = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": space.name},
        "webhooks": [webhook],
    }
    space.kubectl("apply -f -", input=json.dumps(configuration))
    dry_run = f"kubectl -n {space.name} run trial --image {BUSYBOX} --dry-run=server -o json"
    until(lambda: str(ASSIGNED_USER_ID) in space.run(dry_run).stdout)
    yield
    space.kubectl(f"delete mutatingwebhookconfiguration {space.name}")
    server.shutdown()
    server.server_close()


def test_the_server_and_pipelines_start_where_user_ids_are_assigned(space, user_id_webhook):
    space.helm(server={"clusterAssignsUserIds": True}, store=space.bucket())
    create_input(space)

    space.apply(spec("p", "id -u >/pfs/out/a", BUSYBOX, **SMALL))

    assert space.output("p") == {"a": str(ASSIGNED_USER_ID)}
