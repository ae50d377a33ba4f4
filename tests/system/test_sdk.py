"""Pachyderm's own SDK, unmodified, against the real server."""

import io
import json
import os
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pachyderm_sdk import Client
from pachyderm_sdk.api import auth, pfs, pps

REPO = pfs.Repo(name="r")
MASTER = pfs.Branch.from_uri("r@master")


@pytest.fixture
def client(tusk):
    tusk.serve()
    client = Client.from_config(tusk.config)
    client.pfs.create_repo(repo=REPO)
    return client


def read(client, uri):
    with client.pfs.pfs_file(pfs.File.from_uri(uri)) as file:
        return file.read()


def create_counter(client, **more):
    client.pps.create_pipeline(
        pipeline=pps.Pipeline(name="p"),
        input=pps.Input(pfs=pps.PfsInput(repo="r", glob="/*")),
        transform=pps.Transform(
            cmd=["sh"], stdin=['echo counting; wc -c < "$r" > "$PFS/out/${r##*/}"']
        ),
        **more,
    )


def test_put_files_create_a_pipeline_wait_and_read_the_output(client, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for number in range(30):
        (source / f"f{number}").write_text("x" * number)
    create_counter(client)
    with client.pfs.commit(branch=MASTER) as commit:
        commit.put_files(source=source, path="/")
        commit.put_file_from_bytes(path="/f3", data=b"more", append=True)
        commit.delete_file(path="/f4")
    assert {info.commit.repo.name for info in commit.wait_all()} == {"r", "p"}

    job = pps.Job(pipeline=pps.Pipeline(name="p"), id=commit.id)
    info = client.pps.inspect_job(job=job, wait=True)
    assert (info.state, info.data_processed) == (pps.JobState.JOB_SUCCESS, 29)
    assert read(client, "p@master:/f3").strip() == b"7"
    assert not client.pfs.path_exists(pfs.File.from_uri("p@master:/f4"))
    assert len(list(client.pps.list_datum(job=job))) == 29
    assert [line.message for line in client.pps.get_logs(job=job) if line.user] == ["counting"] * 29
    assert all(line.master for line in client.pps.get_logs(job=job, master=True))


def test_a_file_of_several_messages_comes_back_whole(client):
    data = os.urandom(45 << 20)
    with client.pfs.commit(branch=MASTER) as commit:
        file = commit.put_file_from_file(path="/large", file=io.BytesIO(data))
        commit.copy_file(src=file, dst="/copy")
    assert read(client, "r@master:/copy") == data


def test_a_cancelled_stream_changes_nothing(client):
    def add(path):
        return pfs.ModifyFileRequest(add_file=pfs.AddFile(path=path, raw=b"x" * 100_000))

    for _ in range(30):
        sent, cancelled = threading.Event(), threading.Event()

        def messages(sent=sent, cancelled=cancelled):
            yield pfs.ModifyFileRequest(set_commit=pfs.Commit(branch=MASTER))
            yield from (add(f"/{name}") for name in "abc")
            sent.set()
            cancelled.wait()

        call = client._channel.stream_unary(
            "/pfs_v2.API/ModifyFile", request_serializer=bytes, response_deserializer=bytes
        ).future(messages())
        sent.wait()
        call.cancel()
        cancelled.set()

    client.pfs.put_file_from_bytes(commit=pfs.Commit(branch=MASTER), path="/whole", data=b"1")
    assert len(list(client.pfs.list_commit(repo=REPO))) == 1


def test_a_file_at_a_directorys_path_discards_the_whole_stream(client):
    head = pfs.Commit(branch=MASTER)
    client.pfs.put_file_from_bytes(commit=head, path="/d/kept", data=b"1")
    with pytest.raises(grpc.RpcError, match="names a directory"):
        client.pfs.put_file_from_bytes(commit=head, path="/d/", data=b"2")
    walked = client.pfs.walk_file(file=pfs.File.from_uri("r@master:/"))
    assert [info.file.path for info in walked] == ["/", "/d/", "/d/kept"]


def test_a_commit_with_an_error_drops_out_and_stops_its_job(client, tusk):
    create_counter(client)
    commit = client.pfs.start_commit(branch=MASTER)
    client.pfs.put_file_from_bytes(commit=commit, path="/spoilt", data=b"1")
    client.pfs.finish_commit(commit=commit, error="gave up")
    job = pps.Job(pipeline=pps.Pipeline(name="p"), id=commit.id)
    assert client.pps.inspect_job(job=job, wait=True).state == pps.JobState.JOB_UNRUNNABLE

    tusk.ok("mkdir d; printf 1 >d/spoilt; tusk put file -r --sync r@master:/ -f d")
    assert read(client, "r@master:/spoilt") == b"1"


def test_missing_things_and_versions_read_as_the_sdk_expects(client):
    assert client.get_version().major == 2
    assert client.admin.inspect_cluster().warnings_ok
    assert client.pfs.project_exists(pfs.Project(name="default"))
    assert not client.pfs.repo_exists(pfs.Repo(name="nope"))
    assert not client.pfs.branch_exists(MASTER)
    assert not client.pfs.delete_repo(repo=pfs.Repo(name="nope")).deleted
    assert not client.pps.pipeline_exists(pps.Pipeline(name="p"))

    create_counter(client)
    create_counter(client, update=True, reprocess=True)
    info = client.pps.inspect_pipeline(pipeline=pps.Pipeline(name="p"), details=True)
    assert (info.version, info.details.input.pfs.branch) == (2, "master")
    assert json.loads(info.effective_spec_json)["outputBranch"] == "master"
    assert len(list(client.pps.list_job(history=-1))) == 2
    assert {info.commit.repo.type for info in client.pfs.list_commit()} == {"user", "spec"}


def test_only_health_and_version_answer_without_a_token(client, tusk):
    with grpc.insecure_channel(tusk.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    stranger = Client.from_pachd_address(tusk.address)
    assert stranger.get_version().minor == 12
    with pytest.raises(grpc.RpcError) as refusal:
        stranger.pfs.inspect_repo(repo=REPO)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_robot_gets_roles_and_a_token_through_the_sdk(client, tusk):
    client.pfs.put_file_from_bytes(commit=pfs.Commit(branch=MASTER), path="/a", data=b"1")
    robot = Client.from_pachd_address(tusk.address)
    robot.auth_token = client.auth.get_robot_token(robot="ci", ttl=60).token
    assert robot.auth.who_am_i().username == "robot:ci"
    with pytest.raises(grpc.RpcError, match="not authorized to perform this operation"):
        robot.pfs.inspect_repo(repo=REPO)

    resource = auth.Resource(type=auth.ResourceType.REPO, name="default/r")
    client.auth.modify_role_binding(resource=resource, principal="robot:ci", roles=["repoReader"])
    assert read(robot, "r@master:/a") == b"1"
    assert robot.pfs.inspect_repo(repo=REPO).auth_info.roles == ["repoReader"]
    wanted = [auth.Permission.REPO_READ, auth.Permission.REPO_WRITE]
    assert robot.auth.authorize(resource=resource, permissions=wanted).missing == wanted[1:]
    assert client.auth.revoke_auth_token(token=robot.auth_token).number == 1
