"""The S3 gateway beside MinIO, through curl. TESTBED_S3_* and AWS_* name MinIO, on loopback."""

import os
import uuid
from functools import partial

import inputs
from harness import Bench, Shell, Timing, header, ratio, row, warm

SMALL_FILES = 2000


def curl(keys: str, shell: Shell, words: str) -> float:
    signing = f"--aws-sigv4 aws:amz:us-east-1:s3 -u {keys} -H x-amz-content-sha256:UNSIGNED-PAYLOAD"
    return shell.time(f"curl --noproxy * -fsS --no-progress-meter --fail-early {signing} {words}")


def run(bench: Bench) -> None:
    large, small = inputs.noise(bench), inputs.flat_files(bench, SMALL_FILES)
    warm(large)
    names = f"f000[0000-{SMALL_FILES - 1}]"
    at_once = "-Z --parallel-immediate --parallel-max 16"
    steps = {
        "PUT 1 GiB": f"-T {large} URL/PREFIX/large",
        "GET 1 GiB": "URL/PREFIX/large",
        f"{SMALL_FILES:,} small PUTs, one at a time": f"-T {small}/{names} URL/PREFIX/one/",
        f"{SMALL_FILES:,} small PUTs, 16 at a time": f"{at_once} -T {small}/{names} URL/PREFIX/m/",
        "20 listings of 1,000 keys": "URL?list-type=2&prefix=PREFIX%2Fone%2F&start-after=[10-29]",
    }
    times = {title: [Timing([]), Timing([])] for title in steps}
    minio = f"{os.environ['TESTBED_S3_ENDPOINT']}/{os.environ['TESTBED_S3_BUCKET']}"
    minio_keys = f"{os.environ['AWS_ACCESS_KEY_ID']}:{os.environ['AWS_SECRET_ACCESS_KEY']}"
    for _ in range(bench.runs):
        # A new store each time, or it would have the content already.
        server, prefix = bench.server(env={"TUSK_ROOT_TOKEN": "bench"}), uuid.uuid4().hex
        server.run("tusk create branch r@master")
        peers = [
            (partial(curl, "bench:bench", server), f"{server.gateway}/r"),
            (partial(curl, minio_keys, server), minio),
        ]
        for title, words in steps.items():
            for (ask, url), timing in zip(peers, times[title], strict=True):
                timing.seconds.append(ask(words.replace("URL", url).replace("PREFIX", prefix)))
        curl(minio_keys, server, f"-X DELETE {minio}/{prefix}/large")
        server.stop()
    header("Requests", "tusk", "MinIO", "MinIO's time")
    for title, (own, peer) in times.items():
        row(title, own, peer, f"**{ratio(peer, own)}**")
