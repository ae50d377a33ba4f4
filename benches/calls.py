"""The less common calls through the SDK, on a store and on one ten times its size."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice

from pachyderm_sdk import Client
from pachyderm_sdk.api import logs, metadata, pfs, pps

import inputs
from harness import Bench, Server, Timing, header, ratio, repeat, row, spec
from harness import pfs as reads

FILES, COMMITS = 2000, 200
PAGE = 20
Calls = dict[str, Callable[[], object]]


def file_calls(client: Client, server: Server) -> Calls:
    api, head, root = client.pfs, pfs.Commit.from_uri("r@master"), pfs.File.from_uri("r@master:/")
    paths = [info.file.path for info in api.list_file(file=root)]
    middle, end = paths[len(paths) // 2], paths[len(paths) // 2 + PAGE]
    marker, part = pfs.File(path=middle), pfs.PathRange(lower=middle, upper=end)
    whole, names = api.get_file_set(commit=head).file_set_id, map(str, count())
    side, picker = pfs.Commit.from_uri("side@master"), pfs.CommitPicker.from_uri("r@master")
    edit = metadata.Edit(commit=picker, edit_key=metadata.EditEditKey(key="k", value="v"))
    parent = pfs.Commit.from_uri("r@master^")
    add = pfs.ModifyFileRequest(add_file=pfs.AddFile(path="/a", raw=b"1"))
    sent = f"file://{server.folder}/sent"

    def transact() -> None:
        with client.transaction.transaction():
            api.create_repo(repo=pfs.Repo(name=next(names)))

    return {
        "`ListFile`, a page backwards": lambda: api.list_file(
            file=root, pagination_marker=marker, number=PAGE, reverse=True
        ),
        "`WalkFile`, a page": lambda: api.walk_file(
            file=root, pagination_marker=marker, number=PAGE
        ),
        "`GlobFile`, a range": lambda: api.glob_file(commit=head, pattern="*", path_range=part),
        "`GetFileTAR`, a range": lambda: api.get_file_tar(file=root, path_range=part),
        "`GetFileTAR`, all": lambda: api.get_file_tar(file=root),
        "export of a range": lambda: api.get_file(file=root, path_range=part, url=sent),
        "import of those files": lambda: api.put_file_from_url(
            commit=side, path="/", url=sent, recursive=True
        ),
        "`FindCommits`, the last change": lambda: api.find_commits(
            start=head, file_path="/n", limit=1
        ),
        "`FindCommits`, all history": lambda: api.find_commits(start=head, file_path=middle),
        "`SubscribeCommit`, from the parent": lambda: islice(
            api.subscribe_commit(repo=head.repo, from_=parent), 1
        ),
        "`WalkCommitSubvenance`": lambda: api.walk_commit_subvenance(start=[picker]),
        "`WalkBranchProvenance`": lambda: api.walk_branch_provenance(
            start=[pfs.BranchPicker.from_uri("p@master")]
        ),
        "`CreateFileSet`": lambda: api.create_file_set(iter([add])),
        "`GetFileSet`, all files": lambda: api.get_file_set(commit=head),
        "`ComposeFileSet`": lambda: api.compose_file_set(file_set_ids=[whole, whole]),
        "`AddFileSet`, all files": lambda: api.add_file_set(
            commit=pfs.Commit.from_uri("side@set"), file_set_id=whole
        ),
        "`EditMetadata`": lambda: client.metadata.edit_metadata(edits=[edit]),
        "`ReposSummary`": lambda: api.repos_summary(projects=[pfs.ProjectPicker(name="default")]),
        "`CreateProject`": lambda: api.create_project(project=pfs.Project(name=next(names))),
        "a transaction": transact,
    }


def job_calls(client: Client) -> Calls:
    api, pipeline = client.pps, pps.Pipeline(name="p")
    jobs = list(api.list_job(pipeline=pipeline))
    last, marker, names = jobs[0].job, jobs[len(jobs) // 2].created, map(str, count())
    datum = next(api.list_datum(job=last, number=1)).datum.id
    each = pps.Input(pfs=pps.PfsInput(repo="r", glob="/*"))
    query = logs.LogQuery(user=logs.UserLogQuery(job=last.id))
    meta = pfs.Commit(repo=pfs.Repo(name="p", type="meta"), id=last.id)
    defaults = json.dumps({"create_pipeline_request": {"datum_tries": 3}})
    return {
        "`ListJob`, a page": lambda: api.list_job(pagination_marker=marker, number=PAGE),
        "`ListJob`, a page through jq": lambda: api.list_job(jq_filter=".state", number=PAGE),
        "`ListJob`, by input commit": lambda: api.list_job(
            input_commit=[pfs.Commit.from_uri("r@master")]
        ),
        "`ListJobSet`, a page": lambda: api.list_job_set(pagination_marker=marker, number=PAGE),
        "`ListDatum`, a page backwards": lambda: api.list_datum(
            job=last, number=PAGE, reverse=True
        ),
        "`ListDatum`, a page of a preview": lambda: api.list_datum(input=each, number=PAGE),
        "a page of `p.meta`": lambda: client.pfs.list_file(
            file=pfs.File(commit=meta, path="/pfs"), number=PAGE
        ),
        "a file of `p.meta`": lambda: client.pfs.get_file(
            file=pfs.File(commit=meta, path=f"/meta/{datum}/meta")
        ),
        "`logs.API`, one job": lambda: client.logs.get_logs(query=query),
        "`RenderTemplate`": lambda: api.render_template(template="[]"),
        "`CreateSecret`": lambda: api.create_secret(name=next(names), data={"k": "v"}),
        "`SetClusterDefaults`": lambda: api.set_cluster_defaults(
            cluster_defaults_json=defaults, regenerate=True
        ),
        "`CheckStatus`": lambda: api.check_status(all=True),
        "`RunCron`": lambda: api.run_cron(pipeline=pps.Pipeline(name="clock")),
        "`RerunPipeline`": lambda: api.rerun_pipeline(pipeline=pipeline),
    }


def drain(call: Callable[[], object]) -> None:
    if isinstance(answer := call(), Iterator):
        deque(answer, maxlen=0)


def measure(bench: Bench, scale: int) -> dict[str, Timing]:
    server = bench.server(f"--allow-folder {bench.scratch}")
    client = Client.from_config(server.folder / ".pachyderm/config.json")
    server.run("tusk create repo side")
    server.run(f"tusk put file -r r@master:/ -f {inputs.flat_files(bench, FILES * scale)}")
    server.apply(spec("p", reads("r")), spec("clock", {"cron": {"name": "in", "spec": "@never"}}))
    for number in range(COMMITS * scale):
        client.pfs.put_file_from_bytes(
            commit=pfs.Commit.from_uri("r@master"), path="/n", data=b"%d" % number
        )
    server.run("tusk wait commit p@master")
    calls = file_calls(client, server) | job_calls(client)
    times = {name: repeat(9, partial(drain, call)) for name, call in calls.items()}
    server.stop()
    return times


def run(bench: Bench) -> None:
    small, large = measure(bench, 1), measure(bench, 10)
    header("Call", f"{FILES:,} files, {COMMITS} jobs", "Ten times as many", "Ratio")
    for name in small:
        row(name, small[name], large[name], ratio(large[name], small[name]))
