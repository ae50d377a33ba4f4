"""Tusk's pods beside a pod for each step, and a server with 1,000 simulated workers.

Both need a cluster in KUBECONFIG whose nodes have TUSK_IMAGE and TESTBED_BASE_IMAGE, and reach this
machine at TESTBED_HOST_IP.
"""

import base64
import contextlib
import json
import os
import random
import socket
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import inputs
from harness import GIB, MIB, Bench, Server, header, peak_mib, pfs, ratio, row, settle, spec, timed

SMALL = {"resource_requests": {"cpu": 0.05}}


@contextlib.contextmanager
def cluster_server(bench: Bench) -> Iterator[Server]:
    """A server outside the cluster, whose kubectl is set to a namespace of its own."""
    namespace, shell = f"bench-{uuid.uuid4().hex[:8]}", bench.shell()
    config = shell.folder / "kubeconfig"
    config.write_text(Path(os.environ["KUBECONFIG"]).read_text())
    shell.env["KUBECONFIG"] = str(config)
    shell.run(f"kubectl create namespace {namespace}")
    shell.run(f"kubectl config set-context --current --namespace {namespace}")
    flags = (
        f"--runner kubernetes --worker-image {os.environ['TUSK_IMAGE']} --image-pull-policy Never"
    )
    env = {"KUBECONFIG": str(config), "TUSK_METRICS_TOKEN": "bench"}
    try:
        yield bench.server(flags, env, listen=os.environ["TESTBED_HOST_IP"])
    finally:
        bench.stop_servers()
        shell.run(f"kubectl delete namespace {namespace}")


def in_pods(name: str, source: str, **more: object) -> dict[str, object]:
    plain = spec(name, pfs(source))
    assert isinstance(transform := plain["transform"], dict)
    return (
        plain
        | SMALL
        | {"transform": transform | {"image": os.environ["TESTBED_BASE_IMAGE"]}}
        | more
    )


def until(look: Callable[[], bool]) -> None:
    while not look():
        time.sleep(0.1)


def metric(server: Server, start: str) -> float:
    scrape = urllib.request.Request(f"http://{server.address}/metrics")
    scrape.add_header("Authorization", "Bearer bench")
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(scrape).read().decode()
    return sum(float(line.split()[-1]) for line in page.splitlines() if line.startswith(start))


class BarePods:
    """Runs pods through one `kubectl proxy`, so that no start of kubectl is in their times."""

    def __init__(self, server: Server, stack: contextlib.ExitStack) -> None:
        command = ["kubectl", "proxy", "--port", "0"]
        proxy = subprocess.Popen(command, env=server.env, stdout=subprocess.PIPE, text=True)
        stack.callback(proxy.terminate)
        assert proxy.stdout
        namespace = server.sh("kubectl config view --minify -o jsonpath={..namespace}")
        address = proxy.stdout.readline().split()[-1]
        self.url = f"http://{address}/api/v1/namespaces/{namespace}/pods"
        self.http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.listener = stack.enter_context(
            socket.create_server((os.environ["TESTBED_HOST_IP"], 0))
        )

    def create(self, name: str, script: str, has_init: bool) -> None:
        image = {"image": os.environ["TESTBED_BASE_IMAGE"], "imagePullPolicy": "Never"}
        init = [image | {"name": "init", "command": ["true"]}] if has_init else []
        pod = {
            "containers": [image | {"name": "main", "command": ["bash", "-c", script]}],
            "initContainers": init,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
        }
        body = json.dumps({"metadata": {"name": name}, "spec": pod}).encode()
        self.http.open(urllib.request.Request(self.url, body, {"Content-Type": "application/json"}))

    def until_it_runs(self, has_init: bool) -> float:
        """From the create until the pod's command connects to this machine."""
        host, port = self.listener.getsockname()
        start = time.perf_counter()
        self.create(uuid.uuid4().hex, f"echo >/dev/tcp/{host}/{port}", has_init)
        self.listener.accept()[0].close()
        return time.perf_counter() - start


def latency(bench: Bench) -> None:
    with cluster_server(bench) as server, contextlib.ExitStack() as stack:
        bare = BarePods(server, stack)
        server.run(f"tusk put file -r r@master:/ -f {inputs.flat_files(bench, 2000)}")
        server.apply(in_pods("p", "r"))
        server.run("tusk wait commit p@master")

        def calm(action: Callable[[], float]) -> Callable[[], float]:
            def run() -> float:
                # The nodes are still taking the last pod down.
                time.sleep(3)
                return action()

            return run

        calls = metric(server, "tusk_kubernetes_calls_total")
        warm, step = bench.in_turns(
            [calm(lambda: server.change("/f0000001", "p")), calm(lambda: bare.until_it_runs(False))]
        )
        server.run(f"tusk put file -r r@master:/ -f {inputs.flat_files(bench, 20_000)}")
        server.run("tusk wait commit p@master")
        calls = metric(server, "tusk_kubernetes_calls_total") - calls

        server.apply(in_pods("p", "r", autoscaling=True, idle_timeout="0s"))
        server.run("tusk wait commit p@master")
        cold, with_init = bench.in_turns(
            [calm(lambda: server.change("/f0000001", "p")), calm(lambda: bare.until_it_runs(True))]
        )
        header("Commit to finished output", "tusk", "A bare pod, until its command runs")
        row("with warm pods", warm, f"{step}, **{ratio(step, warm)}**")
        row(
            "from zero pods",
            cold,
            f"with an init container {with_init}, **{ratio(with_init, cold)}**",
        )
        row(f"API calls in {bench.quick_runs + 1} jobs and 18,000 datums", int(calls), "")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def swarm(bench: Bench) -> None:
    """The server makes 1,000 real pods that no node takes, and `swarm` connects in their names."""
    workers = 1000
    with cluster_server(bench) as server:
        nowhere = {"node_selector": {"bench": "nowhere"}}
        server.apply(
            in_pods("p", "r", parallelism_spec={"constant": workers}, scheduling_spec=nowhere)
        )
        names = "kubectl get pods -l pipelineName=p -o name | cut -d/ -f2"
        until(lambda: len(server.sh(names).split()) == workers)
        secret = json.loads(server.sh("kubectl get secrets -o json"))["items"][0]
        [token] = [base64.b64decode(token).decode() for token in secret["data"].values()]
        command = ["swarm", server.address]
        with subprocess.Popen(command, env=server.env, stdin=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdin
                process.stdin.write(f"{token}\n{server.sh(names)}")
                process.stdin.close()
                connected = 'tusk_workers{project="default",pipeline="p",state="connected"}'
                until(lambda: metric(server, connected) == workers)
                measure_swarm(bench, server)
                assert process.poll() is None, "a worker was dropped"
            finally:
                process.kill()


def measure_swarm(bench: Bench, server: Server) -> None:
    pid = server.process.pid
    large = server.folder / "large"
    large.mkdir()
    for number in range(1000):
        (large / str(number)).write_bytes(random.Random(number).randbytes(4 * MIB))

    header("1,000 workers", "Time", "Datums/s", "Server's CPU", "Server's peak memory")
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    spent = cpu_seconds(pid)
    time.sleep(10)
    row(
        "idle",
        "",
        "",
        f"{(cpu_seconds(pid) - spent) * 10:.0f}% of a core",
        f"{peak_mib(pid):.0f} MiB",
    )
    loads = [("200,000 small datums", inputs.flat_files(bench, 200_000), 200_000, 0)]
    loads.append(("1,000 datums of 4 MiB in and 4 MiB out", large, 1000, 8000 * MIB))
    for name, folder, datums, moved in loads:
        server.sh(f"tusk start commit r@master; tusk put file -r --sync r@master:/ -f {folder}")
        settle()
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        spent = cpu_seconds(pid)
        seconds = timed(lambda: server.sh("tusk finish commit r@master; tusk wait commit p@master"))
        spent = cpu_seconds(pid) - spent
        cpu = (
            f"{spent / moved * GIB:.2f} s per GiB moved"
            if moved
            else f"{spent / datums * 1e6:.0f} µs per datum"
        )
        row(name, f"{seconds:.1f} s", f"{datums / seconds:,.0f}", cpu, f"{peak_mib(pid):.0f} MiB")
