"""Every public method of the SDK's four clients, in the default project and in another."""

import io
import json
import queue
import re
import tarfile
from datetime import timedelta
from pathlib import Path

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from pachyderm_sdk import Client
from pachyderm_sdk.api import logs, metadata, pfs, pps, transaction

from conftest import ROOT, until

LEFT_OUT = {
    "pfs": "check_storage clear_cache egress forget_commit get_cache list_task put_cache",
    "pps": "get_kube_events list_task query_loki run_load_test run_load_test_default"
    " run_pipeline update_job_state",
}
COPY = pps.Transform(cmd=["sh", "-ec", 'echo "copying ${r##*/}"; cp -R "$PFS/r/." "$PFS/out"'])


class Place:
    """A project with the repo `r`."""

    def __init__(self, client, name):
        self.client, self.name, self.project = client, name, pfs.Project(name=name)
        self.picker = pfs.ProjectPicker(name=name)
        self.repo, self.master = self.repo_of("r"), self.branch("r@master")
        self.head = pfs.Commit(branch=self.master)
        self.pipeline = pps.Pipeline(project=self.project, name="p")
        self.input = pps.Input(pfs=pps.PfsInput(project=name, repo="r", glob="/*"))

    def repo_of(self, name):
        return pfs.Repo(project=self.project, name=name)

    def branch(self, uri):
        return pfs.Branch.from_uri(f"{self.name}/{uri}")

    def file(self, uri):
        return pfs.File.from_uri(f"{self.name}/{uri}")

    def put(self, *paths):
        with self.client.pfs.commit(branch=self.master) as commit:
            for path in paths:
                commit.put_file_from_bytes(path=path, data=path.encode())
        return commit

    def read(self, uri):
        with self.client.pfs.pfs_file(self.file(uri)) as file:
            return file.read()

    def job(self, commit):
        return pps.Job(pipeline=self.pipeline, id=commit.id)

    def create(self, transform=COPY, **more):
        self.client.pps.create_pipeline(
            pipeline=self.pipeline, transform=transform, **({"input": self.input} | more)
        )


@pytest.fixture
def client(tusk):
    tusk.serve("--allow-folder .")
    return Client.from_config(tusk.config)


@pytest.fixture(params=["default", "other"])
def at(request, client):
    place = Place(client, request.param)
    if place.name != "default":
        client.pfs.create_project(project=place.project)
    client.pfs.create_repo(repo=place.repo)
    return place


def paths(infos):
    return [info.file.path for info in infos]


def ids(infos):
    return [info.commit.id for info in infos]


def refused(fragment):
    return pytest.raises(grpc.RpcError, match=fragment)


def test_each_method_is_called_here_or_is_left_out_and_says_so(client):
    source, documented = Path(__file__).read_text(), (ROOT / "docs/pachyderm.md").read_text()
    for service in ["pfs", "pps", "transaction", "metadata"]:
        stub, left_out = getattr(client, service), LEFT_OUT.get(service, "").split()
        methods = {name for name in dir(stub) if name[0] != "_" and callable(getattr(stub, name))}
        assert methods - set(re.findall(rf"client\.{service}\.(\w+)\(", source)) == set(left_out)
        for name in left_out:
            assert f"`{name.title().replace('_', '')}`" in documented
            with refused("not supported"):
                list(getattr(stub, name)())


def test_projects_and_repos(client, at):
    client.pfs.create_project(project=at.project, description="mine", update=True)
    assert client.pfs.inspect_project(project=at.project).description == "mine"
    assert client.pfs.inspect_project_v2(project=at.project).defaults_json == "{}"
    assert [info.project.name for info in client.pfs.list_project()][-1] == at.name
    client.pfs.create_repo(repo=at.repo_of("s"))
    at.put("/abc")
    assert client.pfs.inspect_repo(repo=at.repo).details.size_bytes == 4
    page = pfs.RepoPage(page_size=1, page_index=1)
    assert [info.repo.name for info in client.pfs.list_repo(projects=[at.project], page=page)] == [
        "s"
    ]
    (summary,) = client.pfs.repos_summary(projects=[at.picker]).summaries
    assert (summary.user_repo_count, summary.size_bytes) == (2, 4)
    assert list(client.pfs.fsck()) == []

    with refused("while it has repos"):
        client.pfs.delete_project(project=at.project, force=True)
    assert client.pfs.delete_repo(repo=at.repo_of("s")).deleted
    assert len(client.pfs.delete_repos(projects=[at.project]).repos) == 1
    assert not client.pfs.repo_exists(at.repo)
    client.pfs.delete_project(project=at.project)
    assert not client.pfs.project_exists(at.project)
    client.pfs.delete_all()
    client.pfs.activate_auth()
    client.pps.activate_auth()
    assert [info.project.name for info in client.pfs.list_project()] == ["default"]


def test_commits(client, at):
    commits = [at.put(path) for path in ["/a", "/b", "/c", "/d", "/e"]]
    known = [commit.id for commit in commits]
    assert ids(client.pfs.list_commit(repo=at.repo, number=2, reverse=True)) == known[:2]
    assert ids(client.pfs.list_commit(repo=at.repo, from_=commits[2], to=at.head)) == known[:2:-1]
    assert len(list(client.pfs.list_commit_set(project=at.project))) == 5
    found = list(client.pfs.find_commits(start=at.head, file_path="b"))
    assert (found[0].found_commit.id, found[1].last_searched_commit.id) == (known[1], known[0])

    news = client.pfs.subscribe_commit(
        repo=at.repo, branch="master", from_=commits[3], state=pfs.CommitState.FINISHED
    )
    opened = client.pfs.start_commit(branch=at.master, description="more")
    client.pfs.put_file_from_bytes(commit=opened, path="/gone", data=b"1")
    client.pfs.clear_commit(commit=opened)
    client.pfs.finish_commit(commit=opened)
    assert ids([next(news), next(news)]) == [known[4], opened.id]
    assert client.pfs.wait_commit(opened).description == "more"
    assert client.pfs.inspect_commit(commit=opened).created_by == "pach:root"
    assert not client.pfs.path_exists(at.file("r@master:/gone"))
    whole = pfs.CommitSet(id=opened.id)
    assert (
        ids(client.pfs.inspect_commit_set(commit_set=whole))
        == ids(client.pfs.wait_commit_set(whole))
        == [opened.id]
    )

    client.pfs.drop_commit_set(commit_set=whole)
    client.pfs.drop_commit(commit=commits[4])
    client.pfs.squash_commit_set(commit_set=pfs.CommitSet(id=known[0]))
    client.pfs.squash_commit(commit=commits[1])
    assert not client.pfs.commit_exists(commits[1])
    assert ids(client.pfs.list_commit(repo=at.repo)) == known[3:1:-1]


def test_branches_and_walks(client, at):
    made = at.branch("s@master")
    client.pfs.create_repo(repo=made.repo)
    client.pfs.create_branch(branch=made, provenance=[at.master])
    client.pfs.create_branch(
        branch=at.branch("r@slow"), trigger=pfs.Trigger(branch="master", commits=1)
    )
    commit = at.put("/a")
    assert client.pfs.inspect_branch(branch=at.branch("r@slow")).head.id == commit.id
    assert [info.branch.name for info in client.pfs.list_branch(repo=at.repo)] == ["slow", "master"]

    source, result = (f"{at.name}/{name}@master" for name in "rs")
    down = client.pfs.walk_branch_subvenance(start=[pfs.BranchPicker.from_uri(source)])
    up = client.pfs.walk_branch_provenance(start=[pfs.BranchPicker.from_uri(result)])
    assert [info.branch.repo.name for info in [*down, *up]] == ["s", "r"]
    down = client.pfs.walk_commit_subvenance(start=[pfs.CommitPicker.from_uri(source)])
    up = client.pfs.walk_commit_provenance(start=[pfs.CommitPicker.from_uri(result)])
    assert [(info.commit.repo.name, info.commit.id) for info in [*down, *up]] == [
        ("s", commit.id),
        ("r", commit.id),
    ]
    client.pfs.delete_branch(branch=made)
    assert not client.pfs.branch_exists(made)


def test_files(client, at, tmp_path):
    long = "/d/" + "n" * 200
    at.put("/a.txt", "/d/b", long, "/z")
    root, d = at.file("r@master:/"), at.file("r@master:/d/")
    assert paths(client.pfs.list_file(file=root, pagination_marker=d)) == ["/z"]
    assert paths(client.pfs.list_file(file=root, number=2, reverse=True)) == ["/z", "/d/"]
    everything = ["/", "/a.txt", "/d/", "/d/b", long, "/z"]
    assert paths(client.pfs.walk_file(file=root)) == everything
    for at_index, path in enumerate(everything):
        marker = pfs.File(path=path)
        assert (
            paths(client.pfs.walk_file(file=root, pagination_marker=marker, number=2))
            == everything[at_index + 1 :][:2]
        )
        assert (
            paths(client.pfs.walk_file(file=root, pagination_marker=marker, number=2, reverse=True))
            == everything[:at_index][::-1][:2]
        )
    part = pfs.PathRange(lower="/d/b", upper="/z")
    assert paths(client.pfs.glob_file(commit=at.head, pattern="/**", path_range=part)) == [
        "/d/b",
        long,
    ]
    assert (
        b"".join(
            chunk.value for chunk in client.pfs.get_file(file=at.file("r@master:/*.txt"), offset=2)
        )
        == b".txt"
    )
    archive = b"".join(chunk.value for chunk in client.pfs.get_file_tar(file=root))
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.extractfile(long).read() == long.encode()
        assert len(tar.getnames()) == len(everything)
    with client.pfs.pfs_tar_file(d) as tar:
        tar.extractall(tmp_path / "got")
    assert (tmp_path / "got/d/b").read_text() == "/d/b"

    with client.pfs.commit(branch=at.master) as commit:
        client.pfs.put_files(commit=commit, source=tmp_path / "got/d", path="/local")
        client.pfs.put_file_from_url(
            commit=commit, path="/", url=f"file://{tmp_path}/got/d", recursive=True
        )
        client.pfs.put_file_from_file(commit=commit, path="/z", file=io.BytesIO(b"!"), append=True)
        client.pfs.copy_file(commit=commit, src=at.file("r@master:/a.txt"), dst="/copy")
        client.pfs.delete_file(commit=commit, path="/d/")
    client.pfs.modify_file(iter([pfs.ModifyFileRequest(set_commit=at.head), add("/raw")]))
    assert [at.read(f"r@master:/{path}") for path in ["local/b", "b", "z", "copy"]] == [
        b"/d/b",
        b"/d/b",
        b"/z!",
        b"/a.txt",
    ]
    assert client.pfs.inspect_file(file=at.file("r@master:/raw")).file.datum == "default"
    assert [pair.new_file.file.path for pair in client.pfs.diff_file(new_file=root)] == [
        "/",
        "/raw",
    ]
    assert (
        list(client.pfs.get_file(file=at.file("r@master:/local"), url=f"file://{tmp_path}/sent"))
        == []
    )
    assert (tmp_path / "sent/local/b").read_text() == "/d/b"


def add(path):
    return pfs.ModifyFileRequest(add_file=pfs.AddFile(path=path, raw=b"+"))


def test_file_sets(client, at, tusk):
    def listed(made):
        return paths(client.pfs.list_file(file=pfs.File.from_uri(f"__filesets__@{made}:/")))

    at.put("/a", "/b")
    at.put("/c")
    delete = pfs.ModifyFileRequest(delete_file=pfs.DeleteFile(path="/b"))
    parts = [
        client.pfs.create_file_set(iter(changes)).file_set_id
        for changes in ([add("/a"), delete], [add("/a"), add("/n")])
    ]
    both = client.pfs.compose_file_set(file_set_ids=parts, ttl_seconds=60).file_set_id
    tusk.ok("tusk gc")
    assert listed(both) == ["/a", "/n"]
    assert listed(client.pfs.get_file_set(commit=at.head).file_set_id) == ["/a", "/b", "/c"]
    assert listed(
        client.pfs.get_file_set(
            commit=at.head, type=pfs.GetFileSetRequestFileSetType.DIFF
        ).file_set_id
    ) == ["/c"]
    assert [
        shard.lower for shard in client.pfs.shard_file_set(file_set_id=both, num_files=1).shards
    ] == ["", "/n"]
    with client.pfs.commit(branch=at.master) as commit:
        client.pfs.add_file_set(commit=commit, file_set_id=both)
    assert paths(client.pfs.list_file(file=at.file("r@master:/"))) == ["/a", "/c", "/n"]
    assert at.read("r@master:/a") == b"/a++"
    client.pfs.renew_file_set(file_set_id=both, ttl_seconds=1)
    until(lambda: tusk.run(f"tusk list file __filesets__@{both}").returncode)


def test_transactions(client, at):
    with client.transaction.transaction() as queued:
        client.pfs.create_repo(repo=at.repo_of("s"))
        at.create()
        assert not client.pps.pipeline_exists(at.pipeline)
        assert len(client.transaction.inspect_transaction(transaction=queued).requests) == 2
    assert client.pps.pipeline_exists(at.pipeline)
    assert not client.transaction.transaction_exists(queued)

    queued = client.transaction.start_transaction()
    client.transaction_id = queued.id
    commit = client.pfs.start_commit(branch=at.master)
    assert (
        client.transaction.finish_transaction(transaction=queued).responses[0].commit.id
        == commit.id
        == queued.id
    )
    client.pfs.put_file_from_bytes(commit=commit, path="/a", data=b"1")
    finish = transaction.TransactionRequest(finish_commit=pfs.FinishCommitRequest(commit=commit))
    with refused("request 2 of 2"):
        client.transaction.batch_transaction(requests=[finish, finish])
    client.transaction.batch_transaction(requests=[finish])
    assert client.pps.inspect_job(job=at.job(commit), wait=True).data_processed == 1

    client.transaction.delete_transaction(transaction=client.transaction.start_transaction())
    client.transaction.start_transaction()
    assert len(client.transaction.list_transaction().transaction_info) == 1
    client.transaction.delete_all()
    assert client.transaction.list_transaction().transaction_info == []


def test_metadata(client, at):
    commit, pair = at.put("/a"), metadata.EditAddKey(key="k", value="v")
    uri = f"{at.name}/r@master"
    targets = {
        "cluster": metadata.ClusterPicker(),
        "project": at.picker,
        "repo": pfs.RepoPicker.from_uri(f"{at.name}/r"),
        "branch": pfs.BranchPicker.from_uri(uri),
        "commit": pfs.CommitPicker.from_uri(uri),
    }
    client.metadata.edit_metadata(
        edits=[metadata.Edit(add_key=pair, **{kind: picker}) for kind, picker in targets.items()]
    )
    infos = [
        client.admin.inspect_cluster(),
        client.pfs.inspect_project(project=at.project),
        client.pfs.inspect_repo(repo=at.repo),
        client.pfs.inspect_branch(branch=at.master),
        client.pfs.inspect_commit(commit=commit),
    ]
    assert [info.metadata for info in infos] == [{"k": "v"}] * 5


def test_jobs_datums_and_logs(client, at):
    at.create()
    news = client.pps.subscribe_job(pipeline=at.pipeline)
    first = client.pfs.start_commit(branch=at.master)
    assert first.id in (next(news).job.id for _ in range(2))
    for path in "abc":
        client.pfs.put_file_from_bytes(commit=first, path=path, data=b"1")
    client.pfs.finish_commit(commit=first)
    job = at.job(first)
    (info,) = client.pps.inspect_job_set(job_set=pps.JobSet(id=first.id), wait=True, details=True)
    assert (info.state, info.details.input.pfs.commit) == (pps.JobState.JOB_SUCCESS, first.id)

    datums = [info.datum.id for info in client.pps.list_datum(job=job)]
    assert [info.datum.id for info in client.pps.list_datum(input=at.input)] == datums
    assert [
        info.datum.id
        for info in client.pps.list_datum(
            job=job, pagination_marker=datums[2], number=5, reverse=True
        )
    ] == datums[1::-1]
    assert [
        len(batch)
        for batch in client.pps.generate_datums(input_spec=at.input, batch_size=2)
        if batch
    ] == [2, 1]
    requests = queue.Queue()
    requests.put(
        pps.CreateDatumRequest(start=pps.StartCreateDatumRequest(input=at.input, number=5))
    )
    assert len(list(client.pps.create_datum(iter(requests.get, None)))) == 3
    requests.put(None)
    state = client.pps.inspect_datum(datum=pps.Datum(job=job, id=datums[0])).pfs_state
    assert [Path(path).name for path in paths(client.pfs.list_file(file=state))] == ["out", "r"]

    assert [
        line.message for line in client.pps.get_logs(job=job, data_filters=["/b"], follow=True)
    ] == ["copying b"]
    query = logs.LogQuery(user=logs.UserLogQuery(project=at.name))
    first_two = logs.LogFilter(limit=2, regex=logs.RegexLogFilter(pattern="^copying"))
    *page, last = client.logs.get_logs(query=query, filter=first_two, want_paging_hint=True)
    page += client.logs.get_logs(query=query, filter=last.paging_hint.newer.filter)
    assert [line.log.pps_log_message.message[-1] for line in page] == list("abc")

    at.create(pps.Transform(cmd=["sleep", "600"]), update=True)
    slow = at.job(at.put("/slow"))
    until(lambda: client.pps.inspect_job(job=slow, details=True).details.worker_status)
    client.pps.restart_datum(job=slow, data_filters=["/slow"])
    client.pps.stop_job(job=slow, reason="enough")
    killed = '.state == "JOB_KILLED" and (.reason | test("^en"))'
    assert [
        info.job.id for info in client.pps.list_job(projects=[at.project], jq_filter=killed)
    ] == [slow.id]
    assert [
        info.job_set.id for info in client.pps.list_job_set(projects=[at.project], jq_filter=killed)
    ] == [slow.id]
    assert len(list(client.pps.list_job(input_commit=[first], history=-1))) == 2
    jobs = list(client.pps.list_job(history=-1))
    assert (
        list(client.pps.list_job(history=-1, pagination_marker=jobs[0].created, number=2))
        == jobs[1:3]
    )
    assert [
        info.job_set.id
        for info in client.pps.list_job_set(pagination_marker=jobs[0].created, number=1)
    ] == [jobs[1].job.id]
    for endless in ["def f: f; f", "[range(1e12)]", "nonsense("]:
        with refused("jqFilter"):
            list(client.pps.list_job(jq_filter=endless))
    client.pps.delete_job(job=slow)
    assert not client.pps.job_exists(slow)


def test_pipelines_defaults_and_secrets(client, at):
    client.pps.create_secret(name="db", data={"password": "hushhush"})
    assert client.pps.inspect_secret(secret=pps.Secret(name="db")).type == "Opaque"
    template = """function(project) {
        pipeline: {name: "p", project: {name: project}}, datumTimeout: "9s",
        input: {cron: {name: "tick", spec: "@never"}}, maximum_expected_uptime: "0.001s",
        transform: {cmd: ["sh", "-c", "echo ${#P} >$PFS/out/n"],
                    secrets: [{name: "db", key: "password", env_var: "P"}]}}"""
    rendered = client.pps.render_template(template=template, args={"project": at.name})
    assert rendered.specs[0].datum_timeout == timedelta(seconds=9)
    for harmful in ['importstr "/etc/passwd"', "local f(n) = f(n + 1) tailstrict; f(0)"]:
        with refused("cannot render"):
            client.pps.render_template(template=harmful)

    tries = '{{"createPipelineRequest": {{"datumTries": {}}}}}'.format
    client.pps.set_cluster_defaults(cluster_defaults_json=tries(7))
    assert client.pps.get_cluster_defaults().cluster_defaults_json == tries(7)
    made = client.pps.create_pipeline_v2(create_pipeline_request_json=rendered.json)
    assert json.loads(made.effective_create_pipeline_request_json)["datumTries"] == "7"
    changed = client.pps.set_project_defaults(
        project=at.project, project_defaults_json=tries(8), regenerate=True
    )
    assert [pipeline.name for pipeline in changed.affected_pipelines] == ["p"]
    assert client.pps.get_project_defaults(project=at.project).created_by == "pach:root"
    client.pps.rerun_pipeline(pipeline=at.pipeline)
    assert client.pps.inspect_pipeline(pipeline=at.pipeline, details=True).details.datum_tries == 8
    assert [
        info.version for info in client.pps.list_pipeline(history=-1, jq_filter='.version != "2"')
    ] == [3, 1]

    client.pps.run_cron(pipeline=at.pipeline)
    output = client.pfs.wait_commit(pfs.Commit(branch=at.branch("p@master")))
    assert at.read("p@master:/n") == b"8\n"
    assert [
        info.version
        for info in client.pps.list_pipeline(commit_set=pfs.CommitSet(id=output.commit.id))
    ] == [3]
    assert "maximum_expected_uptime" in next(client.pps.check_status(project=at.project)).alerts[0]
    client.pps.stop_pipeline(pipeline=at.pipeline)
    assert client.pps.pipelines_summary(projects=[at.picker]).summaries[0].paused_pipelines == 1
    client.pps.start_pipeline(pipeline=at.pipeline)
    client.pps.delete_pipeline(pipeline=at.pipeline)
    at.create()
    assert len(client.pps.delete_pipelines(projects=[at.project]).pipelines) == 1
    client.pps.delete_secret(secret=pps.Secret(name="db"))
    client.pps.create_secret(name="other", data={})
    client.pps.delete_all()
    assert client.pps.list_secret().secret_info == []


def test_code_uses_the_sdk_as_it_does_in_a_cluster(client, at):
    code = f"""from pachyderm_sdk import Client; from pachyderm_sdk.api import pfs
head = pfs.Commit.from_uri("{at.name}/p@master")
Client.new_in_cluster().pfs.put_file_from_bytes(commit=head, path="/a", data=b"1")"""
    at.create(pps.Transform(cmd=["python3", "-c", code]), input=None, spout=pps.Spout())
    until(lambda: client.pfs.path_exists(at.file("p@master:/a")))


def test_reflection_lists_the_services(client, tusk):
    with grpc.insecure_channel(tusk.address) as channel:
        assert {"pfs_v2.API", "tusk.v1.API"} <= set(
            ProtoReflectionDescriptorDatabase(channel).get_services()
        )
