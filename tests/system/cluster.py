"""A real cluster of two nodes, named node1 and node2, and a bucket.

KUBECONFIG and the TESTBED_ variables name them. TESTBED_CLUSTER is a command that loads images and
switches nodes, and TUSK_IMAGE an image with a static tusk that the nodes have already.
"""

import json
import os
import shlex
import subprocess
import uuid

from conftest import ROOT, Tusk, until

BUSYBOX = "tusk-test/busybox:1"
SMALL = {"resource_requests": {"cpu": 0.05}}


def control(*words):
    subprocess.run([*shlex.split(os.environ["TESTBED_CLUSTER"]), *map(str, words)], check=True)


def load_image(folder, name, version=""):
    """An image with nothing but a static busybox, and a file that tells it from others."""
    script = f"""rm -rf root; mkdir -p root/bin root/etc; cp /bin/busybox root/bin
      for name in $(busybox --list); do [ $name = busybox ] || ln -s busybox root/bin/$name; done
      echo ada:x:1234:99::/home/ada:/bin/sh >root/etc/passwd; echo {version} >root/version"""
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    control("image", "--scratch", name, folder / "root")


class Namespace(Tusk):
    """A namespace of its own, and a client for the server that works in it."""

    def __init__(self, folder):
        super().__init__(folder)
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.env["KUBECONFIG"] = os.environ["KUBECONFIG"]
        self.ok(f"kubectl create namespace {self.name}")

    def kubectl(self, words, **options):
        return self.ok(f"kubectl -n {self.name} {words}", **options)

    def get(self, words):
        return json.loads(self.kubectl(f"get {words} -o json"))

    def pods(self, pipeline=None):
        """Those that a server has made, by name."""
        labels = f"pipelineName={pipeline}" if pipeline else "tusk.dev/store"
        return {pod["metadata"]["name"]: pod for pod in self.get(f"pods -l {labels}")["items"]}

    def until_connected(self, pipeline, count):
        details = f"Workers Available: {count}/{count}"
        until(lambda: details in self.ok(f"tusk inspect pipeline {pipeline}"))

    def until_reason(self, pipeline, fragment):
        until(lambda: fragment in self.pipeline(pipeline).get("reason", ""))

    def bucket(self):
        keys = {name: os.environ[name] for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]}
        env = {"AWS_ENDPOINT_URL": os.environ["TESTBED_S3_POD_ENDPOINT"], "AWS_ALLOW_HTTP": True}
        return {
            "url": f"s3://{os.environ['TESTBED_S3_BUCKET']}/{self.name}",
            "env": env | {"AWS_REGION": os.environ["AWS_REGION"]},
            "secretEnv": keys,
        }

    def helm(self, server=(), **values):
        """Installs or upgrades, and connects as the chart's notes say."""
        repository, tag = os.environ["TUSK_IMAGE"].rsplit(":", 1)
        values |= {
            "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
            "workers": {"imagePullPolicy": "Never"},
            "server": {"nodeSelector": {"kubernetes.io/hostname": "node1"}} | dict(server),
        }
        upgrade = f"helm -n {self.name} upgrade --install tusk {ROOT}/deploy/helm -f - --wait"
        self.ok(upgrade, input=json.dumps(values))
        self.address = f"{self.get('service tusk')['spec']['clusterIP']}:1650"
        if not self.config.exists():
            scheme = "grpcs://" if "tls" in values else ""
            self.ok(f"tusk connect {scheme}{self.address}")
            self.kubectl(
                "get secret tusk-auth -o jsonpath='{.data.root-token}' | base64 -d"
                " | tusk auth use-auth-token"
            )

    def until_served(self):
        until(lambda: self.run("tusk list repo").returncode == 0)

    def close(self):
        self.stop()
        self.ok(f"kubectl delete namespace {self.name} --wait=false")
        self.kubectl("delete deployments,pods --all --grace-period=0 --force")
