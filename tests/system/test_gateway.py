"""The S3 gateway, with unmodified clients."""

import base64
import random
import sys
import time
import urllib.error
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor

import boto3
import botocore
import pandas as pd
import pytest
from botocore.config import Config

from conftest import spec, until

MIB = 1 << 20


def keys_of(tusk, prefix=""):
    lines = tusk.ok(f"{prefix} tusk auth s3-keys").splitlines()
    return [line.split("=")[1] for line in lines]


def client(tusk, key, secret, **config):
    return boto3.client(
        "s3",
        endpoint_url=tusk.gateway,
        aws_access_key_id=key,
        aws_secret_access_key=secret,
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}, **config),
    )


@pytest.fixture
def s3(tusk):
    tusk.server_env["TUSK_ROOT_TOKEN"] = "root-token"
    tusk.serve()
    s3 = client(tusk, "root-token", "root-token")
    s3.create_bucket(Bucket="master.r")
    return s3


def code(call, **arguments):
    with pytest.raises(botocore.exceptions.ClientError) as caught:
        call(**{"Bucket": "r"} | arguments)
    return caught.value.response["Error"]["Code"]


def read(s3, key, **more):
    return s3.get_object(**{"Bucket": "r", "Key": key} | more)["Body"].read()


def test_objects_are_files_of_commits(tusk, s3):
    first = s3.put_object(Bucket="r", Key="d/a", Body=b"0123456789")
    s3.put_object(Bucket="r", Key="d/", Body=b"")
    s3.put_object(Bucket="r", Key="d/a", Body=b"new", IfMatch=first["ETag"])
    assert tusk.ok("tusk get file r@master:/d/a") == "new"
    assert read(s3, "d/a", VersionId=first["VersionId"], Range="bytes=2-4") == b"234"
    assert (
        read(s3, "d/a", Bucket=f"{first['VersionId']}.master.r.default", Range="bytes=-2") == b"89"
    )
    head = s3.head_object(Bucket="r", Key="d/a")
    assert code(s3.get_object, Key="d/a", IfNoneMatch=head["ETag"]) == "304"
    assert code(s3.get_object, Key="d/a", IfModifiedSince=head["LastModified"]) == "304"
    assert code(s3.get_object, Key="d/a", IfMatch=first["ETag"]) == "PreconditionFailed"
    assert code(s3.get_object, Key="d/a", Range="bytes=9-") == "InvalidRange"
    assert code(s3.get_object, Key="d") == "NoSuchKey"
    assert code(s3.get_object, Key="a", Bucket="none.r") == "NoSuchBucket"
    for key in ["d", "d/a/b", "x//y", "x/../y"]:
        assert code(s3.put_object, Key=key, Body=b"1") == "InvalidFilePath"
    assert code(s3.put_object, Key="b", Body=b"1", ChecksumCRC32="AAAAAA==") == "BadDigest"
    assert code(s3.put_object, Key="b", Body=b"1", ContentMD5="A" * 22 + "==") == "BadDigest"
    assert code(s3.get_object_acl, Key="d/a") == "NotImplemented"

    s3.copy_object(Bucket="r", Key="c", CopySource={"Bucket": "r", "Key": "d/a"})
    s3.delete_object(Bucket="r", Key="d/")
    assert (read(s3, "c"), read(s3, "d/a")) == (b"new", b"new")
    assert code(s3.delete_bucket) == "BucketNotEmpty"
    assert code(s3.create_bucket) == "BucketAlreadyOwnedByYou"
    assert [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]] == ["master.r.default"]
    s3.delete_objects(Bucket="r", Delete={"Objects": [{"Key": key} for key in ["c", "d/a", "no"]]})
    s3.delete_bucket(Bucket="r")
    assert tusk.ok(f"tusk get file r@{first['VersionId']}:/d/a") == "0123456789"


def test_what_is_not_supported_changes_nothing(tusk, s3):
    for key in "ab":
        s3.put_object(Bucket="r", Key=key, Body=key)
    head = tusk.head("r")
    for call, more in [
        (s3.rename_object, {"RenameSource": "r/b"}),
        (s3.put_object, {"Body": b"1", "ChecksumSHA512": "AAAA"}),
        (s3.put_object, {"Body": b"1", "SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k"}),
    ]:
        assert code(call, Key="a", **more) == "NotImplemented"
    for condition in [{"IfNoneMatch": "*"}, {"IfMatch": '"00"'}]:
        assert code(s3.copy_object, Key="a", CopySource="r/b", **condition) == "PreconditionFailed"
    s3.put_object(Bucket="r", Key="a", Body=b"a")
    assert tusk.head("r") == head
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(f"http://{tusk.address}/r/a")


UNSUPPORTED_WRITE_OPTIONS = [
    {"ServerSideEncryption": "aws:kms"},
    {"ServerSideEncryption": "AES256"},
    {"SSEKMSKeyId": "key"},
    {"ObjectLockMode": "COMPLIANCE", "ObjectLockRetainUntilDate": "2040-01-01"},
    {"ObjectLockLegalHoldStatus": "ON"},
    {"ACL": "public-read"},
    {"GrantRead": "id=someone"},
    {"Tagging": "expires=soon"},
    {"StorageClass": "GLACIER"},
    {"WebsiteRedirectLocation": "/b"},
    {"ExpectedBucketOwner": "123456789012"},
]


def test_a_write_with_an_unsupported_guarantee_is_refused(tusk, s3):
    s3.put_object(Bucket="r", Key="source", Body=b"1")
    head = tusk.head("r")
    for options in UNSUPPORTED_WRITE_OPTIONS:
        assert code(s3.put_object, Key="a", Body=b"1", **options) == "NotImplemented"
        assert code(s3.copy_object, Key="a", CopySource="r/source", **options) == "NotImplemented"
        assert code(s3.create_multipart_upload, Key="a", **options) == "NotImplemented"
    assert code(s3.create_bucket, Bucket="b", ObjectLockEnabledForBucket=True) == "NotImplemented"
    assert code(s3.delete_object, Key="source", IfMatchSize=9) == "NotImplemented"
    assert code(s3.delete_objects, Delete={"Objects": [{"Key": "source", "Size": 9}]})
    assert tusk.head("r") == head


def test_an_unsupported_option_in_the_query_is_refused(tusk):
    tusk.serve("--no-auth")
    tusk.ok("tusk create repo r; tusk create branch r@master")
    url = f"{tusk.gateway}/r/a?X-Amz-Server-Side-Encryption=aws%3Akms"
    with pytest.raises(urllib.error.HTTPError, match="501"):
        urllib.request.urlopen(urllib.request.Request(url, b"1", method="PUT"))


def test_options_that_ask_for_the_default_are_accepted(s3):
    options = {"ACL": "private", "StorageClass": "STANDARD", "Metadata": {"mtime": "1"}}
    s3.put_object(Bucket="r", Key="a", Body=b"1", ContentType="text/plain", **options)
    assert read(s3, "a") == b"1"


def test_a_read_of_a_second_part_is_refused(s3):
    s3.put_object(Bucket="r", Key="a", Body=b"1")
    assert read(s3, "a", PartNumber=1) == b"1"
    assert code(s3.get_object, Key="a", PartNumber=2) == "InvalidRange"


def test_a_multipart_uploads_object_checksum_is_verified(s3):
    def compute_crc32(data):
        return zlib.crc32(data).to_bytes(4, "big")

    bodies = [b"a" * 5 * MIB, b"b"]
    full_object = base64.b64encode(compute_crc32(b"".join(bodies))).decode()
    composite = base64.b64encode(compute_crc32(b"".join(map(compute_crc32, bodies)))).decode()
    for checksum in [full_object, f"{composite}-2"]:
        upload = {"Bucket": "r", "Key": "a"}
        upload["UploadId"] = s3.create_multipart_upload(**upload)["UploadId"]
        for number, body in enumerate(bodies, 1):
            s3.upload_part(**upload, PartNumber=number, Body=body)
        upload["MultipartUpload"] = {"Parts": [{"PartNumber": 1}, {"PartNumber": 2}]}
        assert code(s3.complete_multipart_upload, **upload, ChecksumCRC32="AAAAAA==") == "BadDigest"
        s3.complete_multipart_upload(**upload, ChecksumCRC32=checksum)


@pytest.mark.parametrize("signature_version", ["s3", "s3v4"])
def test_a_url_presigned_with_a_token_is_refused(tusk, s3, signature_version):
    s3.put_object(Bucket="r", Key="a", Body=b"1")
    signer = client(tusk, "root-token", "root-token", signature_version=signature_version)
    url = signer.generate_presigned_url("get_object", {"Bucket": "r", "Key": "a"})
    with pytest.raises(urllib.error.HTTPError, match="403") as caught:
        urllib.request.urlopen(url)
    assert b"tusk auth s3-keys" in caught.value.read()


def wait_for_next_second():
    """S3's dates have whole seconds."""
    second = int(time.time())
    until(lambda: time.time() > second + 1.05)


def list_times(s3, bucket="r"):
    objects = s3.list_objects_v2(Bucket=bucket)["Contents"]
    return {each["Key"]: each["LastModified"] for each in objects}


def test_an_object_keeps_its_time_through_later_commits(tusk, s3):
    s3.put_object(Bucket="r", Key="a", Body=b"1")
    first = list_times(s3)["a"]
    wait_for_next_second()
    tusk.put("r", b=1)
    tusk.ok("tusk start commit r@master")
    assert list_times(s3)["a"] == first < list_times(s3)["b"]
    tusk.ok("tusk finish commit r@master")
    tusk.put("r", a=2)
    assert list_times(s3)["a"] > first


def test_a_sync_uploads_an_edit_of_the_same_size(tusk, s3):
    tusk.ok("mkdir d; echo old >d/a; tusk put file -r r@master:/ -f d")
    wait_for_next_second()
    tusk.ok("echo new >d/a")
    wait_for_next_second()
    tusk.put("r", other=1)
    tusk.ok(
        f"""eval "$(tusk auth s3-keys)"
        aws --region us-east-1 --endpoint-url {tusk.gateway} s3 sync d s3://master.r/"""
    )
    assert read(s3, "a") == b"new\n"


@pytest.mark.parametrize("setup_script", ["true", "tusk start commit r@master"])
def test_a_sync_downloads_each_of_rapid_edits_of_the_same_size(tusk, s3, setup_script):
    copies = tusk.ok(
        f"""{setup_script} >/dev/null; eval "$(tusk auth s3-keys)"
        for version in 1 2 3 4 5; do
          echo $version | tusk put file r@master:/a
          rclone --s3-provider Other --s3-env-auth --s3-endpoint {tusk.gateway} sync :s3:master.r d
          cat d/a
        done"""
    )
    assert copies.split() == list("12345")


def test_an_outputs_time_and_date_conditions_go_by_the_job_that_changed_it(tusk, s3):
    tusk.put("r", a=1)
    tusk.apply(spec("p", "cp $in /pfs/out/", ""))
    tusk.output("p")
    first = list_times(s3, "p")["a"]
    wait_for_next_second()
    tusk.put("r", b=1)
    tusk.output("p")

    assert s3.head_object(Bucket="p", Key="a")["LastModified"] == first.replace(microsecond=0)
    assert first < list_times(s3, "p")["b"]
    assert code(s3.get_object, Bucket="p", Key="a", IfModifiedSince=first) == "304"
    assert read(s3, "a", Bucket="p", IfUnmodifiedSince=first) == b"1\n"
    assert code(s3.get_object, Bucket="p", Key="b", IfUnmodifiedSince=first) == "PreconditionFailed"


@pytest.mark.parametrize(
    "removal_script",
    [
        "tusk update repo r --keep-commits 1; tusk gc",
        "tusk squash commit r@master^",
        "tusk squash commit {id}",
    ],
)
def test_an_object_keeps_its_time_when_its_commit_is_removed(tusk, s3, removal_script):
    tusk.put("r", a=1)
    commit_id = tusk.head("r").removeprefix("r@")
    first = list_times(s3)["a"]
    wait_for_next_second()
    tusk.put("r", b=1)

    tusk.ok(removal_script.format(id=commit_id))
    assert "not found" in tusk.fails(f"tusk inspect commit r@{commit_id}")
    tusk.ok("tusk gc; tusk fsck")
    assert list_times(s3)["a"] == first < list_times(s3)["b"]


def test_an_output_is_read_while_jobs_are_queued(tusk, s3):
    tusk.put("r", a=1)
    tusk.apply(spec("p", "[ $name = a ] || sleep 999; cp $in /pfs/out/", ""))
    assert tusk.output("p") == {"a": "1"}
    for key in "bc":
        s3.put_object(Bucket="r", Key=key, Body=b"")
    assert read(s3, "a", Bucket="p").strip() == b"1"


def test_a_branch_with_provenance_is_read_as_it_is_written(tusk, s3):
    tusk.ok("tusk create repo d; tusk create branch d@master --provenance r@master")
    tusk.ok("tusk finish commit d@master")
    tusk.put("r", a=1)
    s3.put_object(Bucket="d", Key="x", Body=b"1", IfNoneMatch="*")
    assert read(s3, "x", Bucket="d") == b"1"


def test_listings_agree_with_a_model(s3):
    rng = random.Random(1)
    names = ["a", "a b", "a+", "a-", "b", "é%"]
    keys = sorted({"/".join(rng.choices(names, k=rng.randint(1, 3))) + ".x" for _ in range(60)})
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda key: s3.put_object(Bucket="r", Key=key, Body=b"1"), keys))
    for _ in range(60):
        prefix, delimiter = rng.choice(keys)[: rng.randrange(6)], rng.choice(["", "/"])
        wanted = set()
        for key in (key for key in keys if key.startswith(prefix)):
            cut = key.find("/", len(prefix)) + 1 if delimiter else 0
            wanted.add(key[:cut] or key)
        pages = s3.get_paginator(rng.choice(["list_objects", "list_objects_v2"])).paginate(
            Bucket="r", Prefix=prefix, Delimiter=delimiter, PaginationConfig={"PageSize": 4}
        )
        found = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
        assert sorted(filter(None, found)) == sorted(wanted)


def test_only_one_of_racing_conditional_puts_lands(s3):
    def claim(number):
        try:
            return s3.put_object(Bucket="r", Key="lock", Body=b"%d" % number, IfNoneMatch="*")
        except botocore.exceptions.ClientError as error:
            assert error.response["Error"]["Code"] == "PreconditionFailed"

    with ThreadPoolExecutor(8) as pool:
        [winner] = [number for number, won in enumerate(pool.map(claim, range(8))) if won]
    assert read(s3, "lock") == b"%d" % winner


def test_parts_outlast_a_crash_and_a_collection(tusk, s3):
    data = random.Random(2).randbytes(11 * MIB)
    upload = {"Bucket": "r", "Key": "big"}
    upload["UploadId"] = s3.create_multipart_upload(**upload)["UploadId"]
    for number, part in enumerate([data[: 6 * MIB], data[6 * MIB :], b"x", b"y"], 1):
        s3.upload_part(**upload, PartNumber=number, Body=part)
    tusk.stop(kill=True)
    tusk.serve()
    tusk.ok("tusk gc")
    s3 = client(tusk, *keys_of(tusk))
    parts = [
        {key: part[key] for key in ["PartNumber", "ETag"]}
        for part in s3.list_parts(**upload)["Parts"]
    ]
    for chosen, why in [
        (parts, "EntityTooSmall"),
        (parts[::-1], "InvalidPartOrder"),
        ([parts[0] | {"ETag": parts[1]["ETag"]}], "InvalidPart"),
    ]:
        assert (
            code(s3.complete_multipart_upload, **upload, MultipartUpload={"Parts": chosen}) == why
        )
    assert len(s3.list_multipart_uploads(Bucket="r")["Uploads"]) == 1
    joined = s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts[:2]})
    assert joined["ETag"] == s3.put_object(Bucket="r", Key="whole", Body=data)["ETag"]
    assert code(s3.abort_multipart_upload, **upload) == "NoSuchUpload"
    s3.copy({"Bucket": "r", "Key": "big"}, "r", "copy")
    assert read(s3, "copy") == data
    assert read(s3, "big", Range="bytes=70001-9000000") == data[70001:9000001]


def test_keys_do_what_their_token_does(tusk, s3):
    s3.put_object(Bucket="r", Key="a", Body=b"1")
    s3.create_bucket(Bucket="private")
    token = tusk.ok("tusk auth set repo r repoReader robot:x; tusk auth get-robot-token x -q")
    keys = keys_of(tusk, f"TUSK_TOKEN={token}")
    robot = client(tusk, *keys)
    assert len(robot.list_buckets()["Buckets"]) == 1
    assert code(robot.put_object, Key="b", Body=b"") == "AccessDenied"
    assert code(robot.list_objects_v2, Bucket="private") == "AccessDenied"
    assert code(client(tusk, keys[0], keys[0]).list_objects_v2) == "SignatureDoesNotMatch"
    assert (
        code(client(tusk, *keys, signature_version=botocore.UNSIGNED).list_objects)
        == "AccessDenied"
    )
    for version in ["s3", "s3v4"]:
        signer = client(tusk, *keys, signature_version=version)
        url = signer.generate_presigned_url("get_object", {"Bucket": "r", "Key": "a"})
        assert urllib.request.urlopen(url).read() == b"1"
        assert token not in url and keys[1] not in url
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(url.replace("/a?", "/b?"))
    tusk.ok("tusk auth revoke --user robot:x")
    assert code(robot.list_objects_v2) == "InvalidAccessKeyId"


def test_without_auth_any_keys_will_do(tusk):
    tusk.serve("--no-auth")
    s3 = client(tusk, "any.one", "other")
    s3.create_bucket(Bucket="r")
    s3.put_object(Bucket="r", Key="a", Body=b"1")
    assert urllib.request.urlopen(f"{tusk.gateway}/r/a").read() == b"1"
    url = s3.generate_presigned_url("get_object", {"Bucket": "r", "Key": "a"})
    assert urllib.request.urlopen(url).read() == b"1"
    for header in ["Host", "Origin"]:
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(
                urllib.request.Request(f"{tusk.gateway}/r/a", headers={header: "other.test"})
            )


def test_checksums_in_trailers_over_tls(tusk):
    tusk.ok(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=tusk "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    tusk.serve("--tls-cert cert --tls-key key")
    tusk.ok(
        f"""eval "$(tusk auth s3-keys)"; head -c 20000000 /dev/urandom >big
        export AWS_DEFAULT_REGION=us-east-1 AWS_ENDPOINT_URL={tusk.gateway} AWS_CA_BUNDLE=cert
        aws s3 mb s3://master.r; aws s3 cp big s3://master.r/; aws s3 cp cert s3://master.r/
        tusk get file r@master:/big | cmp - big; tusk get file r@master:/cert | cmp - cert"""
    )


@pytest.mark.parametrize("program", ["aws", "rclone"])
def test_a_folder_syncs_both_ways(tusk, s3, program):
    sync, remote = {
        "aws": (
            f"aws --region us-east-1 --endpoint-url {tusk.gateway} s3 sync --delete",
            "s3://master.r/d",
        ),
        "rclone": (
            f"rclone --s3-provider Other --s3-env-auth --s3-endpoint {tusk.gateway} "
            "--s3-upload-cutoff 6M --retries 1 sync",
            ":s3:master.r/d",
        ),
    }[program]
    tusk.ok(
        f"""eval "$(tusk auth s3-keys)"; mkdir -p d/sub; head -c 20000000 /dev/urandom >d/big
        for n in $(seq 30); do echo $n >"d/sub/file $n+"; done; touch d/empty
        {sync} d {remote}; rm "d/sub/file 7+"; echo more >>d/empty; {sync} d {remote}
        {sync} {remote} back; diff -r d back; tusk get file -r r@master:/d -o got; diff -r d got"""
    )
    if program == "rclone":
        tusk.ok(f'eval "$(tusk auth s3-keys)"; {sync.replace("sync", "purge")} {remote}')
        assert s3.list_objects_v2(Bucket="r")["KeyCount"] == 0


def test_pandas_writes_and_reads_parquet(tusk, s3):
    key, secret = keys_of(tusk)
    options = {"key": key, "secret": secret, "endpoint_url": tusk.gateway}
    frame = pd.DataFrame({"n": range(200_000), "kind": ["a", "b"] * 100_000})
    frame.to_parquet("s3://master.r/t.parquet", storage_options=options)
    assert pd.read_parquet("s3://master.r/t.parquet", storage_options=options).equals(frame)
    frame.to_parquet("s3://master.r/parts", partition_cols=["kind"], storage_options=options)
    assert pd.read_parquet("s3://master.r/parts", storage_options=options).n.sum() == frame.n.sum()


CODE = """
import http.client, os, boto3
s3 = boto3.client("s3", endpoint_url=os.environ["S3_ENDPOINT"], region_name="us-east-1")
assert os.listdir(os.environ["table"]) == []
name, marker = os.path.basename(os.environ["in"]), os.environ["TUSK_CACHE"] + "/tried"
if not os.path.exists(marker):
    open(marker, "w")
    s3.put_object(Bucket="out", Key="partial", Body=b"")
    raise SystemExit(1)
url = s3.generate_presigned_url("put_object", {"Bucket": "out", "Key": name})
assert os.environ["AWS_SECRET_ACCESS_KEY"] not in url
_, _, host, path = url.split("/", 3)
gateway = http.client.HTTPConnection(host)
gateway.request("PUT", "/" + path, s3.get_object(Bucket="table", Key="t")["Body"].read())
assert gateway.getresponse().status == 200
"""


@pytest.mark.parametrize("flags", ["", "--no-auth"])
def test_a_pipeline_reads_and_writes_buckets(tusk, flags):
    tusk.serve(flags)
    s3 = client(tusk, *keys_of(tusk))
    tusk.ok("tusk create repo r; tusk create repo table")
    tusk.put("table", t="one")
    tusk.put("r", a=1, b=2)
    each = spec("p", "", "", transform={"cmd": [sys.executable, "-c", CODE]}, s3_out=True)
    each["input"] = {"cross": [each["input"], {"pfs": {"repo": "table", "glob": "/", "s3": True}}]}
    tusk.apply(each)
    assert tusk.output("p") == {"a": "one", "b": "one"}
    tusk.ok("tusk delete file r@master:/a")
    tusk.put("table", t="two")
    assert tusk.output("p") == {"b": "two"}
    assert "← r@" in tusk.ok("tusk gc; tusk fsck; tusk why p@master:/b")
    assert code(s3.put_object, Bucket="p", Key="a", Body=b"") == "WriteToOutputBranch"
