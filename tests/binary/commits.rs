use crate::harness::Tusk;

#[test]
fn ancestry_suffixes_name_commits() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; for n in 1 2 3; do echo $n | tusk put file r@master:/n; done");
    let head = tusk.head("r@master");
    for (name, n) in [
        ("master^", "2"),
        ("master^^", "1"),
        ("master~2", "1"),
        ("master.1", "1"),
        ("master.3^1", "2"),
        (&format!("{head}^"), "2"),
        (&format!("master={head}"), "3"),
    ] {
        assert_eq!(tusk.ok(&format!("tusk get file 'r@{name}:/n'")), n, "{name}");
    }
    for name in ["master^3", "master.0", "master.4", "master.2^2"] {
        tusk.fails(&format!("tusk inspect commit 'r@{name}'"), &["not found", "invalid offset"]);
    }
    for name in ["master^^2", "master^~", "master.-1", "a/b"] {
        tusk.fails(&format!("tusk inspect commit 'r@{name}'"), &["not a commit reference"]);
    }
    assert_eq!(tusk.raw("tusk list commit r@master --from master.1").len(), 2);
    assert_eq!(tusk.raw("tusk list commit r -n 1")[0]["commit"]["id"], head);
}

#[test]
fn an_open_commit_gathers_writes_and_can_be_read() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    tusk.put("r@master:/old", "0");
    let id = tusk.ok("tusk start commit r@master -m first");
    tusk.fails("tusk start commit r@master", &["has not been finished", "tusk finish commit"]);
    tusk.put("r@master:/a", "1");
    tusk.ok(&format!("printf 2 | tusk put file -a r@{id}:/a"));
    assert_eq!(tusk.files("r@master"), "a=12 old=0");
    tusk.ok("tusk delete file r@master:/old; printf 3 | tusk put file -a r@master:/a");
    tusk.ok("tusk wait commit r@master & tusk finish commit r@master; wait $!");
    assert_eq!((tusk.head("r@master"), tusk.files("r@master")), (id, "a=123".into()));
    assert!(tusk.ok("tusk inspect commit r@master").contains("Description: first"));
    tusk.fails("tusk finish commit r@master", &["has already finished"]);

    tusk.ok("tusk start commit r@other --parent master^; tusk finish commit r@other");
    assert_eq!(tusk.files("r@other"), "old=0");
}

#[test]
fn branches_move_and_carry_provenance() {
    let tusk = Tusk::serving();
    tusk.ok("for r in a b c; do tusk create repo $r; done");
    tusk.put("a@master:/f", "1");
    tusk.put("b@master:/f", "2");
    tusk.ok("tusk create branch c@master -p a@master -p b@master; tusk finish commit c@master");
    tusk.put("a@master:/f", "3");
    let id = tusk.head("a@master");
    assert_eq!(tusk.head("c@master"), id);
    assert_eq!(tusk.head(&format!("b@{id}")), tusk.head("b@master"));
    assert_eq!(tusk.raw(&format!("tusk list commit {id}")).len(), 3);

    tusk.fails("tusk start commit c@master", &["cannot start a commit on an output branch"]);
    tusk.fails("tusk create branch a@master -p c@master", &["cycle"]);
    tusk.fails("tusk create branch a@other -p c@master", &["multiple branches from the same repo"]);
    tusk.fails("tusk delete repo a", &["c@master", "--force"]);
    tusk.ok("tusk create branch a@master --head master");
    assert_eq!(tusk.head("c@master"), id);
    tusk.ok("tusk create branch a@master --head master^");
    assert_ne!(tusk.head("c@master"), id);

    tusk.ok("tusk delete repo a -f; tusk create branch b@new; tusk delete branch b@new");
    assert_eq!(
        tusk.raw("tusk inspect branch c@master")[0]["provenance"].as_array().unwrap().len(),
        1
    );
    assert_eq!(tusk.raw("tusk list branches b").len(), 1);
    tusk.fails("tusk delete repo a", &["No repo deleted."]);
    tusk.fails("tusk delete repo --all", &["nothing was deleted"]);
    tusk.ok("echo y | tusk delete repo --all");
    assert_eq!((tusk.raw("tusk list repo").len(), tusk.raw("tusk list commit").len()), (0, 0));
}

#[test]
fn output_has_pachctls_shape() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r -d 'two\nlines'; head -c 1536 /dev/zero | tusk put file r@master:/a.png");
    let table = tusk.ok("tusk list repos");
    let words = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>();
    assert_eq!(words[0], "PROJECT NAME CREATED SIZE (MASTER) ACCESS_LEVEL DESCRIPTION");
    assert!(
        words.len() == 2
            && words[1].starts_with("default r ")
            && words[1].ends_with(" ago ≤ 1.5KiB [clusterAdmin] two lines"),
        "{table}"
    );

    let file = &tusk.raw("tusk list file r@master")[0];
    let repo = serde_json::json!({"name": "r", "type": "user", "project": {"name": "default"}});
    assert_eq!(
        file["file"],
        serde_json::json!({"commit": {"repo": repo, "id": tusk.head("r@master")}, "path": "/a.png", "datum": "default"})
    );
    assert_eq!((&file["file_type"], &file["size_bytes"]), (&"FILE".into(), &"1536".into()));
    assert!(tusk.ok("tusk inspect repo r --raw -o yaml").contains("  name: r\n"));
}

#[test]
fn a_name_that_starts_with_the_last_code_point_is_replaced_in_an_open_commit() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; tusk start commit r@master");
    tusk.put("r@master:/\u{10ffff}a", "old");
    tusk.write("new/\u{10ffff}a", "new");
    // A write of this many files goes to the tree, and has to clear the edit log.
    tusk.ok("seq 20 | split -l 1 - new/");

    tusk.ok("tusk put file -r r@master:/ -f new");

    // Another small write makes the finish apply the edit log again.
    tusk.put("r@master:/other", "1");
    tusk.ok("tusk finish commit r@master");

    assert_eq!(tusk.ok("tusk get file r@master:/\u{10ffff}a"), "new");
}
