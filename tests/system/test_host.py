"""What needs root to set up: a small disk, and a user with no privileges."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from conftest import BINARY, ROOT, Tusk

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}


def on_small_disk(folder, megabytes):
    mount = f'mkdir -p {folder}; mount -t tmpfs -o size={megabytes}m tmpfs {folder}; exec "$@"'
    return ["unshare", "--mount", "sh", "-ec", mount, "sh"]


def test_a_full_disk_refuses_the_write_and_gets_its_space_back(tusk):
    tusk.serve(wrapper=on_small_disk("server", 100))
    tusk.ok("tusk create repo r; echo 1 | tusk put file r@master:/a")
    done = tusk.run("head -c 200000000 /dev/urandom | tusk put file r@master:/large")
    assert done.returncode == 1
    assert "No space left" in done.stderr
    assert tusk.ok("tusk list file r@master") == "SIZE\tNAME\n2B\t/a"
    tusk.ok("head -c 30000000 /dev/urandom | tusk put file r@master:/fits")


def test_a_store_that_has_filled_its_disk_can_be_collected(tusk):
    tusk.serve(wrapper=on_small_disk("server", 100))
    tusk.ok("tusk create repo r; tusk create repo keep; echo 1 | tusk put file keep@master:/a")
    put = "head -c 2000000 /dev/urandom | tusk put file r@master:/f"
    tusk.ok(f"while {put}; do :; done")
    assert "No space left" in tusk.fails(put)
    tusk.ok(f"tusk delete repo r; tusk gc; tusk create repo r; {put}; tusk fsck")


def test_a_disk_that_something_else_fills_to_the_brim_loses_nothing(tusk):
    tusk.serve(wrapper=on_small_disk("server", 60))
    filler = f"/proc/{tusk.server.pid}/root{tusk.folder}/server/filler"
    tusk.ok("tusk create repo r; echo 1 | tusk put file r@master:/a")
    tusk.run(f"cat /dev/zero >{filler}")
    assert "No space left" in tusk.fails("echo 2 | tusk put file r@master:/b")
    tusk.ok(f"rm {filler}; cp -R $(dirname {filler})/store saved")
    tusk.stop()
    tusk.serve("--store saved")
    assert tusk.ok("tusk list file r@master; tusk fsck") == "SIZE\tNAME\n2B\t/a\nNo errors found."


def test_a_datum_too_big_for_the_disk_fails_before_its_download(tusk):
    tusk.serve("--store store", wrapper=on_small_disk("server", 40))
    tusk.ok("tusk create repo r; head -c 60000000 /dev/zero | tusk put file r@master:/large")
    spec = "pipeline: {name: p}\ninput: {pfs: {repo: r, glob: /*}}\ntransform: {cmd: [cat]}"
    done = tusk.run("tusk apply; tusk wait commit p@master", input=spec)
    assert done.returncode == 1
    assert "60000000 bytes" in done.stderr and "lazy" in done.stderr


def test_a_download_to_a_full_disk_leaves_no_part_of_a_file(tusk):
    tusk.serve()
    tusk.ok("tusk create repo r; head -c 3000000 /dev/zero | tusk put file r@master:/large")
    script = "tusk get file -r r@master:/ -o small || ls -A small"
    done = tusk.run(
        f"mkdir small; unshare --mount sh -c 'mount -t tmpfs -o size=1m x small; {script}'"
    )
    assert "No space left" in done.stderr
    assert done.stdout == ""


@pytest.fixture
def unprivileged():
    with tempfile.TemporaryDirectory() as folder:
        tusk = Tusk(Path(folder))
        shutil.copytree(ROOT / "examples/wordcount", folder, dirs_exist_ok=True)
        shutil.copy(BINARY, folder)
        tusk.env["PATH"] = f"{folder}:/usr/bin:/bin"
        tusk.ok("chown -R 65534:65534 .")
        yield tusk


def test_a_user_with_no_privileges_gets_pfs_and_clear_errors(unprivileged):
    tusk = unprivileged
    tusk.ok("sed -i 's,$PFS/out/top,/pfs/out/top,' pipelines.yaml", **NOBODY)
    run = "tusk run -f pipelines.yaml --in texts=texts --out top=out"
    assert tusk.ok(f"{run}; cat out/top.txt", **NOBODY).endswith("4 of\n3 and")

    done = tusk.run(f"echo more >texts/secret.txt; chmod 0 texts/secret.txt; {run}", **NOBODY)
    assert done.returncode == 1
    assert "cannot read texts/secret.txt: Permission denied" in done.stderr
    assert tusk.ok(f"rm -f texts/secret.txt; {run}", **NOBODY).startswith("count: 0 ran, 3 skipped")


def test_directories_without_permissions_are_removed(unprivileged):
    tusk = unprivileged
    script = """for directory in "$TMPDIR" . "$PFS"; do [ ! -e "$directory/locked" ]; done
    cp "$in" "$PFS/out"
    for directory in "$TMPDIR" "$TUSK_CACHE/${in##*/}" . "$PFS"; do
      mkdir -p "$directory/locked/inner"; touch "$directory/locked/inner/file"
      chmod 500 "$directory/locked/inner"; chmod 0 "$directory/locked"
    done
    chmod 0 "$TMPDIR" ."""
    write_spec(tusk, script)
    tusk.ok("tusk run -j 1 -f p.json --in texts=texts --out p=out; diff -r texts out", **NOBODY)
    assert tusk.ok("ls .tusk/tusk-workers") == ""


def test_code_keeps_its_user_where_user_namespaces_cannot_be_mapped(unprivileged):
    """A read-only /proc refuses the write to uid_map, as AppArmor does on Ubuntu 24.04."""
    tusk = unprivileged
    write_spec(tusk, 'id -u >"$PFS/out/${in##*/}"')
    tusk.ok(
        """chown -R 1234:1234 .
        unshare --mount sh -ec 'mount -o remount,bind,ro /proc
          setpriv --reuid 1234 --regid 1234 --clear-groups \\
            tusk run -f p.json --in texts=texts --out p=out'"""
    )
    assert tusk.ok("cat out/* | sort -u") == "1234"


def test_deleting_a_pipeline_ends_its_code_without_proc(tusk):
    """As on macOS. The link is all that the server needs in order to find its own binary."""
    mount = (
        f'mount -t tmpfs tmpfs /proc; mkdir /proc/self; ln -s {BINARY} /proc/self/exe; exec "$@"'
    )
    tusk.env["TUSK_NO_NAMESPACE"] = "1"
    tusk.serve(wrapper=["unshare", "--mount", "sh", "-ec", mount, "sh"])
    write_spec(tusk, f"sleep 120 & echo $! >{tusk.folder}/pid; wait")
    tusk.ok("tusk create repo texts; echo | tusk put file texts@master:/a; tusk apply -f p.json")
    tusk.ok("until [ -s pid ]; do sleep 0.02; done; tusk delete pipeline p")
    tusk.stop()
    assert tusk.ok("ps -o stat= -p $(cat pid) || true") in ("", "Z")


def write_spec(tusk, script):
    spec = {
        "pipeline": {"name": "p"},
        "input": {"pfs": {"repo": "texts", "name": "in", "glob": "/*"}},
        "transform": {"cmd": ["sh", "-ec", script]},
        "datum_tries": 1,
    }
    (tusk.folder / "p.json").write_text(json.dumps(spec))
