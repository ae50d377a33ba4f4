"""The SDK's batching, and PyTorch, on the host. TUSK_TORCH is a Python that has PyTorch."""

import os
import sys

from conftest import spec

BATCHED = """
import os
from pachyderm_sdk import batch_all_datums
seen = []

@batch_all_datums
def main():
    name = os.path.basename(os.environ["in"])
    seen.append(name)
    if name == "bad":
        raise ValueError("no good")
    open(f"/pfs/out/{name}", "w").write(str(len(seen)))

main()
"""

TRAIN = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
# Each rank sees only one of the two weights, so only together can they learn both.
x, y = torch.eye(2)[rank], float(open(os.environ["in"]).read().split()[rank])
for _ in range(50):
    optimizer.zero_grad()
    ((model(x) - y) ** 2).sum().backward()
    optimizer.step()
open(f"/pfs/out/rank{rank}", "w").write(str([round(w) for w in model.module.weight[0].tolist()]))
dist.barrier()
dist.destroy_process_group()
"""


def test_the_sdks_batching_keeps_one_process_across_jobs(tusk):
    tusk.serve()
    tusk.ok("tusk create repo r")
    tusk.put("r", a=1, b=1)
    transform = {"cmd": [sys.executable, "-c", BATCHED], "datum_batching": True}
    tusk.apply(spec("p", "", "", transform=transform, datum_tries=1))
    assert tusk.output("p") == {"a": "1", "b": "2"}
    tusk.put("r", c=1)
    assert tusk.output("p")["c"] == "3"
    tusk.put("r", bad=1)
    assert "ValueError('no good')" in tusk.fails("tusk wait commit p@master")


def test_pytorch_trains_as_a_gang_of_two(tusk):
    tusk.serve()
    tusk.ok("tusk create repo r")
    tusk.put("r", weights="3 7")
    transform = {
        "cmd": [os.environ["TUSK_TORCH"], "-c", TRAIN],
        "env": {"GLOO_SOCKET_IFNAME": "lo"},
    }
    tusk.apply(spec("p", "", "", transform=transform, gang=2))
    assert tusk.output("p") == {"rank0": "[3, 7]", "rank1": "[3, 7]"}
