//! Faults that users of similar tools have reported.

use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn a_recovered_datum_is_tried_in_every_job_until_the_code_is_fixed() {
    let recover = "  err_cmd: ['true']\ndatum_tries: 1";
    let tusk = Tusk::with_pipeline(&format!(r#"[ "${{in##*/}}" != bad ]; {COPY}"#), recover);
    tusk.put("r@master:/bad", "1");
    assert_eq!(tusk.job("p").summary(), "success 1 recovered");
    tusk.put("r@master:/good", "2");
    assert_eq!(tusk.job("p").summary(), "success 1 processed 1 recovered");
    assert_eq!(tusk.files("p@master"), "good=2");

    tusk.write("fixed.yaml", spec("p", &input("r", "/*"), COPY, recover));
    assert!(tusk.ok("tusk update pipeline -f fixed.yaml 2>&1").contains("kept for 1 datum,"));
    assert_eq!(tusk.job("p").summary(), "success 1 processed 1 skipped");
    assert_eq!(tusk.files("p@master"), "bad=1 good=2");
}

#[test]
fn a_worker_that_is_killed_mid_datum_loses_no_output() {
    let script = format!(
        r#"{COPY}; if [ "${{in##*/}}" = c ] && mkdir @HERE@/once; then exec 3>@HERE@/alive; echo $PPID >@HERE@/worker; sleep 600; fi"#
    );
    let tusk = Tusk::with_pipeline(&script, "parallelism_spec: {constant: 2}");
    tusk.ok("mkfifo alive worker; mkdir d; for f in a b c d e; do echo $f >d/$f; done; tusk put file -r r@master:/ -f d");
    // The read of `alive` ends only when the killed worker's code is gone too.
    tusk.ok("exec 3<alive; kill -9 $(cat worker); cat <&3");
    assert_eq!(tusk.job("p").summary(), "success 5 processed");
    assert_eq!(tusk.files("p@master"), "a=a b=b c=c d=d e=e");
}

#[test]
fn reprocess_runs_every_datum_by_each_command_that_has_it() {
    let script = |version| format!(r#"echo {version} > "$PFS/out/${{in##*/}}""#);
    for command in ["tusk update pipeline", "tusk apply"] {
        let tusk = Tusk::with_pipeline(&script("v1"), "");
        tusk.put("r@master:/a", "");
        tusk.put("r@master:/b", "");
        tusk.job("p");
        tusk.write("v2.yaml", spec("p", &input("r", "/*"), &script("v2"), ""));
        for _same_code_too in 0..2 {
            tusk.ok(&format!("{command} -f v2.yaml --reprocess"));
            assert_eq!(tusk.job("p").summary(), "success 2 processed");
        }
        assert_eq!(tusk.files("p@master"), "a=v2 b=v2");
        tusk.put("r@master:/c", "");
        assert_eq!(tusk.job("p").summary(), "success 1 processed 2 skipped");
    }

    let tusk = Tusk::new();
    tusk.write("p.yaml", spec("p", &input("r", "/*"), &script("v2"), ""));
    tusk.ok("mkdir d; touch d/a d/b; tusk run -f p.yaml --in r=d");
    assert_eq!(tusk.ok("tusk run -f p.yaml --in r=d --reprocess"), "p: 2 ran, 0 skipped");
    assert_eq!(tusk.ok("touch d/c; tusk run -f p.yaml --in r=d"), "p: 1 ran, 2 skipped");
}

#[test]
fn apply_changes_only_what_differs() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    tusk.put("r@master:/a", "1");
    let first = "pipeline: {name: one}\ninput: {pfs: {repo: r, name: in, glob: /*}}\ntransform: {env: {A: a, B: b}, cmd: [sh, -c, 'cp $in $PFS/out']}";
    let reordered = "transform: {cmd: [sh, -c, 'cp $in $PFS/out'], env: {B: b, A: a}}\ninput: {pfs: {glob: /*, name: in, repo: r}}\npipeline: {name: one}";
    let second = |script| spec("two", &input("one", "/*"), script, "");
    tusk.write("p.yaml", format!("{first}\n---\n{}", second(COPY)));
    assert_eq!(tusk.ok("tusk apply -f p.yaml"), "one: created\ntwo: created");
    let (one, two) = (tusk.job("one"), tusk.job("two"));
    assert_eq!(one.id, two.id);
    let sets = tusk.raw("tusk list commit");

    tusk.write("p.yaml", format!("{}---\n{reordered}", second(COPY)));
    assert_eq!(tusk.ok("tusk apply -f p.yaml"), "two: unchanged\none: unchanged");
    assert_eq!(tusk.raw("tusk list commit"), sets);

    tusk.write("p.yaml", format!("{first}\n---\n{}", second("echo new > $PFS/out/a")));
    assert_eq!(tusk.ok("tusk apply -f p.yaml"), "one: unchanged\ntwo: updated to version 2");
    assert_eq!(tusk.job("two").summary(), "success 1 processed");
    assert_eq!(tusk.job("one").id, one.id);
    assert_eq!(tusk.files("two@master"), "a=new");
}

#[test]
fn two_datums_that_write_one_path_fail_the_job_until_one_goes() {
    let tusk = Tusk::with_pipeline(r#"cp "$in" "$PFS/out/result""#, "");
    tusk.put("r@master:/a", "A");
    tusk.job("p");
    tusk.put("r@master:/b", "B");
    let job = tusk.job("p");
    assert_eq!(job.summary(), "failure 1 processed 1 skipped");
    job.assert_says(&["duplicate path output by different datums (/result)", "in:/a", "in:/b"]);
    assert_eq!(tusk.files("p@master"), "result=A");
    tusk.ok("tusk delete file r@master:/b");
    assert_eq!(tusk.job("p").summary(), "success 1 skipped");
    assert_eq!(tusk.files("p@master"), "result=A");
}

#[test]
fn a_join_on_directories_pairs_them_with_or_without_a_trailing_slash() {
    let tusk = Tusk::serving();
    tusk.ok("for k in k1 k2 k3; do mkdir -p d/$k; echo $k >d/$k/f; done; for r in a b; do tusk create repo $r; tusk put file -r $r@master:/ -f d; done");
    for (name, glob) in [("slash", "/(*)/"), ("bare", "/(*)")] {
        let arm = |repo| format!("{{pfs: {{repo: {repo}, glob: '{glob}', join_on: $1}}}}");
        let script = r#"cat "$a/f" "$b/f" | tr -d '\n' > "$PFS/out/$PACH_DATUM_a_JOIN_ON""#;
        tusk.create(&spec(name, &format!("{{join: [{}, {}]}}", arm("a"), arm("b")), script, ""));
        assert_eq!(tusk.job(name).summary(), "success 3 processed");
        assert_eq!(tusk.files(&format!("{name}@master")), "k1=k1k1 k2=k2k2 k3=k3k3");
    }
}

#[test]
fn names_with_glob_characters_and_accents_are_just_names() {
    let tusk = Tusk::with_pipeline(COPY, "");
    let names = [
        "r[1].txt",
        "r1.txt",
        "scan (2).png",
        "a+b@c",
        "größe.csv",
        r"back\slash",
        "[",
        "$HOME;x:y",
    ];
    names.iter().for_each(|name| tusk.put(&format!("r@master:/{name}"), name));
    tusk.job("p");
    names
        .iter()
        .for_each(|name| assert_eq!(tusk.ok(&format!("tusk get file 'p@master:/{name}'")), *name));
    tusk.ok("tusk delete file 'r@master:/r[1].txt'");
    assert_eq!(tusk.job("p").summary(), "success 7 skipped");
    let left = tusk.files("p@master");
    assert!(left.contains("r1.txt=r1.txt") && !left.contains("r[1]"), "{left}");
}

#[test]
fn a_put_to_a_directory_adds_and_removes_nothing() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; echo n >n.txt");
    tusk.put("r@master:/old", "1");
    tusk.put("r@master:/d/old", "2");
    tusk.ok("tusk put file r@master:/ -f n.txt; tusk put file r@master:/d/ -f n.txt; tusk put file -r r@master:/ -f n.txt");
    assert_eq!(tusk.files("r@master"), "d/n.txt=n d/old=2 n.txt=n old=1");
}

#[test]
fn a_file_below_a_file_is_refused_at_once() {
    for (before, after, commits) in
        [("true", "true", 3), ("tusk start commit r@master", "tusk finish commit r@master", 1)]
    {
        let tusk = Tusk::serving();
        tusk.ok(&format!("tusk create repo r; {before}"));
        tusk.put("r@master:/a", "1");
        tusk.fails("echo 2 | tusk put file r@master:/a/b", &["path collision", "/a"]);
        tusk.put("r@master:/c/d", "3");
        tusk.put("r@master:/c.txt", "4");
        tusk.fails("echo 5 | tusk put file r@master:/c", &["path collision", "/c"]);
        tusk.ok(after);
        let all = tusk.raw("tusk list commit r");
        assert!(all.len() == commits && all.iter().all(|commit| commit["finished"].is_string()));
        assert_eq!(tusk.files("r@master"), "a=1 c.txt=4 c/d=3");
    }
}

#[test]
fn links_in_the_output_are_stored_as_content() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    tusk.put("r@master:/d/f", "real");
    let empty = "{pfs: {repo: r, name: in, glob: /*, empty_files: true}}";
    let scratch = r#"mkdir -p "$TMPDIR/s"; cp "$in/f" "$TMPDIR/s"; ln -s "$TMPDIR/s" "$PFS/out/l""#;
    let linking = [
        ("empty-file", empty, r#"[ ! -s "$in/f" ]; ln -s "$in/f" "$PFS/out/l""#, "l=real"),
        ("empty-folder", empty, r#"ln -s "$in" "$PFS/out/l""#, "l/f=real"),
        ("folder", &input("r", "/*"), r#"ln -s "$in" "$PFS/out/l""#, "l/f=real"),
        ("scratch", &input("r", "/*"), scratch, "l/f=real"),
        (
            "sibling",
            &input("r", "/*"),
            r#"cd "$PFS/out"; echo x >a; ln -s a b; mkfifo pipe; mkdir nothing"#,
            "a=x b=x",
        ),
    ];
    for (name, input, script, files) in linking {
        tusk.create(&spec(name, input, script, ""));
        assert_eq!(tusk.job(name).summary(), "success 1 processed");
        assert_eq!(tusk.files(&format!("{name}@master")), files);
    }
    for (name, target) in [("dangling", "/nowhere"), ("circular", ".")] {
        tusk.create(&spec(
            name,
            &input("r", "/*"),
            &format!(r#"touch "$PFS/out/a"; ln -s {target} "$PFS/out/broken""#),
            "",
        ));
        let job = tusk.job(name);
        assert_eq!(job.summary(), "failure 1 failed");
        job.assert_says(&["out/broken"]);
    }
}

#[test]
fn an_empty_file_is_a_datum_and_an_empty_commit_is_a_job() {
    let tusk = Tusk::with_pipeline(COPY, "");
    tusk.ok("tusk start commit r@master; tusk finish commit r@master");
    assert_eq!(tusk.job("p").summary(), "success");
    assert_eq!(tusk.files("p@master"), "");
    tusk.put("r@master:/empty", "");
    assert_eq!(tusk.job("p").summary(), "success 1 processed");
    assert_eq!(tusk.ok("tusk get file p@master:/empty | wc -c").trim(), "0");
}

#[test]
fn no_process_outlives_its_datum() {
    let escape = if cfg!(target_os = "linux") { "setsid sleep 600 &" } else { "" };
    for (ending, outcome) in [("exit 0", "success 1 processed"), ("sleep 600", "failure 1 failed")]
    {
        let script = format!("exec 3>@HERE@/alive; sleep 600 & {escape} {ending}");
        let timeout = if ending == "exit 0" { "" } else { "datum_timeout: 1s\ndatum_tries: 1" };
        let tusk = Tusk::with_pipeline(&script, timeout);
        // The read ends when the last process that holds the pipe has.
        tusk.ok("mkfifo alive; cat alive & echo | tusk put file r@master:/a; wait");
        let job = tusk.job("p");
        assert_eq!(job.summary(), outcome);
        assert_eq!(job.complaint.contains("timed out"), !timeout.is_empty());
    }
}

#[test]
fn a_finished_commit_never_changes() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    tusk.put("r@master:/a", "1");
    let id = tusk.head("r@master");
    tusk.fails(&format!("echo 2 | tusk put file r@{id}:/b"), &["has already finished"]);
    tusk.fails(&format!("tusk delete file r@{id}:/a"), &["has already finished"]);
    tusk.fails(&format!("tusk copy file r@master:/a r@{id}:/b"), &["has already finished"]);
    assert_eq!((tusk.head("r@master"), tusk.files("r@master")), (id, "a=1".into()));
}

#[test]
fn a_faulty_spec_is_refused_with_its_key_and_line() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    let good = spec("good", &input("r", "/*"), COPY, "---");
    let (name, read, run) = (
        "pipeline:\n  name: p\n",
        "input:\n  pfs:\n    repo: r\n    glob: /*\n",
        "transform:\n  cmd: [cat]\n",
    );
    let faulty = [
        (format!("{name}{read}{run}  cmd: [ls]\n"), ["line 14", "`transform.cmd`", "duplicate"]),
        (
            format!("{name}{read}{run}datum_tries: 1\ndatumTries: 2"),
            ["line 15", "`datum_tries`", "duplicate"],
        ),
        (
            format!("{name}{read}{run}paralelism_spec: {{}}"),
            ["line 14", "`paralelism_spec`", "`parallelism_spec`"],
        ),
        (format!("{name}{run}"), ["line 6", "`input`", "no input set"]),
        (format!("{name}{read}{run}pod_patch: '[{{'"), ["line 14", "`pod_patch`", "JSON Patch"]),
        (
            format!("{name}{}{run}", read.replace("/*", "/([")),
            ["line 11", "`input.pfs.glob`", "never closed"],
        ),
    ];
    for (text, fragments) in faulty {
        tusk.write("p.yaml", format!("{good}{text}"));
        tusk.fails("tusk create pipeline -f p.yaml", &fragments);
    }
    assert_eq!(
        (tusk.raw("tusk list pipeline").len(), tusk.raw("tusk list repo --all").len()),
        (0, 1)
    );
}
