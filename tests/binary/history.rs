//! Squashing, deleting and expiring commits.

use crate::{
    harness::{COPY, Tusk, input, spec},
    upkeep::figure,
};

/// Returns the ID of each of the commits, which write their number to the file `n`.
fn commit<const N: usize>(tusk: &Tusk) -> [String; N] {
    std::array::from_fn(|number| {
        tusk.put("r@master:/n", &number.to_string());
        tusk.head("r@master")
    })
}

#[test]
fn a_squash_keeps_the_data_and_a_delete_rewinds_the_whole_dag() {
    let tusk = Tusk::with_pipeline(COPY, "");
    let created = tusk.job("p").id;
    tusk.put("r@master:/kept", "1");
    let [first, second, third] = commit(&tusk);
    tusk.job("p");

    tusk.fails(
        &format!("tusk squash commit {third}"),
        &["cannot squash a commit that has no children"],
    );
    tusk.fails(
        &format!("tusk delete commit {second}"),
        &["cannot drop a commit that has children"],
    );
    tusk.fails(&format!("tusk squash commit {created}"), &["created or updated the pipeline p"]);
    tusk.fails(&format!("tusk squash commit r@{first}"), &["--recursive"]);
    tusk.fails("tusk delete commit 0123456789ab4def0123456789abcdef", &["no commits found"]);
    tusk.ok(&format!("tusk create branch r@tag --head {first}"));
    tusk.fails(&format!("tusk squash commit {first}"), &["head of default/r@tag"]);

    tusk.ok(&format!("tusk delete branch r@tag; tusk squash commit {first}; tusk squash commitV2 -r r@{second}^; tusk delete commit {third}; tusk gc"));
    tusk.fails(&format!("tusk inspect job p@{first}"), &["not found"]);
    assert_eq!([tusk.head("r@master"), tusk.head("p@master")], [second.clone(), second]);
    assert_eq!(
        [tusk.files("r@master"), tusk.files("p@master"), tusk.files("r@master^")],
        ["kept=1 n=1", "kept=1 n=1", ""]
    );
    tusk.put("r@master:/new", "1");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 processed 2 skipped".into(), "kept=1 n=1 new=1".into())
    );
}

#[test]
fn a_set_that_another_was_made_from_stays() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    let [_, read] = commit(&tusk);
    tusk.create(&spec("p", &input("r", "/*"), COPY, ""));
    let job = tusk.job("p").id;
    tusk.fails(
        &format!("tusk delete commit {read}"),
        &[&format!("because it has subvenant commit sets: {job}")],
    );
    // The pipeline's only commit goes, so it gets one of what is left.
    tusk.ok(&format!("tusk delete commit -r r@{read}"));
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 processed".into(), "n=0".into())
    );
}

#[test]
fn an_open_commit_can_be_abandoned_and_holds_its_parent_in_place() {
    let tusk = Tusk::serving();
    let only = tusk.ok("tusk create repo r; tusk start commit r@master");
    tusk.ok(&format!("echo 1 | tusk put file r@master:/a; tusk delete commit {only}"));
    assert_eq!(tusk.files("r@master"), "");
    let [parent] = commit(&tusk);
    tusk.ok("tusk start commit r@master");
    tusk.fails(&format!("tusk squash commit {parent}"), &["is open"]);
}

#[test]
fn removing_a_running_jobs_commit_stops_its_code_and_keeps_later_jobs_right() {
    for verb in ["squash", "delete"] {
        let script =
            format!(r#"{COPY}; if grep -q slow "$in"; then exec 3>@HERE@/alive; sleep 600; fi"#);
        let tusk = Tusk::with_pipeline(&script, "");
        tusk.ok("mkfifo alive gone; mkdir d; echo 1 >d/a; echo slow >d/z; tusk put file -r r@master:/ -f d");
        let running = tusk.head("p@master");
        tusk.ok("exec 3<alive; (cat <&3; echo >gone) >/dev/null 2>&1 &");
        tusk.until(&format!("tusk inspect job p@{running} | grep -q 'Processed: 1'"));
        if verb == "squash" {
            tusk.put("r@master:/z", "quick");
        }
        tusk.ok(&format!("tusk {verb} commit {running}; tusk gc; cat gone"));
        tusk.put("r@master:/z", "2");
        tusk.job("p");
        assert_eq!(tusk.files("p@master"), tusk.files("r@master"));
        tusk.ok("tusk gc; tusk fsck");
    }
}

#[test]
fn a_retention_rule_keeps_the_last_commits_and_all_heads() {
    let tusk = Tusk::with_pipeline(r#"tr a b <"$in" >"$PFS/out/f""#, "");
    tusk.ok("for n in 1 2 3 4 5; do head -c 500000 /dev/urandom >$n; tusk put file r@master:/f -f $n; tusk wait commit p@master; done");
    tusk.ok("tusk create branch r@tag --head master^3; tusk update repo r -d words");
    tusk.ok("tusk update repo r --keep-commits 2 --keep-days 1; tusk update repo p --keep-commits 1; tusk update repo p --keep-all");
    assert_eq!(figure(&tusk, "tusk gc", "expired_commits"), 0);

    tusk.ok("tusk update repo r --keep-all; tusk update repo r --keep-commits 2; tusk update repo p --keep-days 0");
    tusk.ok("tusk inspect repo r | grep -c -e 'Keeps: the last 2 commits' -e words | grep 2");
    assert!(figure(&tusk, "tusk gc --dry-run", "freed_bytes") > 2_900_000);
    assert_eq!(figure(&tusk, "tusk gc", "expired_commits"), 3 + 5);
    assert_eq!(
        (tusk.raw("tusk list commit r").len(), tusk.raw("tusk list job -p p").len()),
        (3, 1)
    );
    assert!(tusk.stored_bytes() < 2_100_000);
    tusk.ok("tusk get file r@master^:/f | cmp - 4; tusk get file r@tag:/f | cmp - 2");

    // The cached result went with its job, so it is made again.
    tusk.ok("tusk put file r@master:/f -f 1");
    assert_eq!(tusk.job("p").summary(), "success 1 processed");
    tusk.ok("tr a b <1 >wanted; tusk get file p@master:/f | cmp - wanted");
}

#[test]
fn branches_that_a_reader_causes_do_not_push_commits_out() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; tusk create repo mine; tusk update repo r --keep-commits 2");
    let [first, _] = commit(&tusk);
    tusk.ok("tusk create branch mine@master -p r@a -p r@b -p r@c; tusk gc");
    assert_eq!(tusk.files(&format!("r@{first}")), "n=0");
}

#[test]
fn the_last_good_output_outlives_its_commit_and_its_pipeline() {
    let script = format!(r#"if grep -q bad "$in"; then cat @HERE@/go; exit 1; fi; {COPY}"#);
    let tusk = Tusk::with_pipeline(&script, "datum_tries: 1");
    tusk.ok("mkfifo go; tusk update repo p --keep-commits 1");
    tusk.put("r@master:/a", "1");
    tusk.job("p");
    tusk.put("r@master:/b", "bad");
    tusk.ok("tusk gc");
    assert_eq!(tusk.files("p@master"), "a=1");
    tusk.ok("echo >go");
    assert_eq!(tusk.job("p").summary(), "failure 1 skipped 1 failed");
    tusk.ok("tusk gc; tusk delete pipeline p --keep-repo");
    tusk.put("p@master:/c", "2");
    assert_eq!(tusk.files("p@master"), "a=1 c=2");
}
