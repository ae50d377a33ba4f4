//! Cron, lazy and reference inputs, previews, and the meta view.

use rustix::process::Signal;

use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn case_19_a_cron_backlog_is_one_commit_and_no_tick_comes_twice() {
    let mut tusk = Tusk::serving();
    let start = humantime::format_rfc3339_seconds(
        std::time::SystemTime::now() - std::time::Duration::from_secs(365 * 86_400 + 43_200),
    );
    tusk.create(&spec(
        "yearly",
        &format!("{{cron: {{name: in, spec: '@every 24h', start: {start}}}}}"),
        COPY,
        "",
    ));
    tusk.create(&spec("often", "{cron: {name: in, spec: '@every 1s', overwrite: true}}", COPY, ""));
    let ticks =
        |tusk: &Tusk, repo: &str| tusk.raw(&format!("tusk list commit {repo} --origin user")).len();
    for round in 1..=3 {
        tusk.until(&format!("[ $(tusk list commit often_in --origin user | wc -l) -gt {round} ]"));
        tusk.stop(Signal::KILL);
        tusk.serve("");
    }
    tusk.ok("tusk stop pipeline often");
    assert_eq!(ticks(&tusk, "yearly_in"), 1);
    let names = tusk.ok("for id in $(tusk list commit often_in --origin user | awk 'NR > 1 { print $3 }'); do tusk list file often_in@$id | grep :; done | sort -u");
    assert_eq!(names.lines().count(), ticks(&tusk, "often_in"));

    tusk.ok("tusk run cron yearly");
    assert_eq!(tusk.job("yearly").summary(), "success 1 processed 365 skipped");
    tusk.fails("tusk run cron often", &["is stopped"]);
    tusk.ok("tusk delete pipeline --all");
    assert!(tusk.raw("tusk list repo").is_empty());
}

#[test]
fn lazy_files_stream_when_they_are_opened_and_link_without_moving() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; mkdir d; seq 500000 >d/a; seq 500000 | rev >d/b; head -c 30000000 /dev/urandom >d/big; tusk put file -r r@master:/ -f d");
    let script = r#"cd "$in"; [ -p a ]; head -n 1 a >"$PFS/out/first"; paste a b | cksum >"$PFS/out/sum"; ln -s "$in/big" "$PFS/out/big""#;
    tusk.create(&spec(
        "p",
        "{pfs: {repo: r, name: in, glob: /, lazy: true}}",
        script,
        "datum_tries: 1",
    ));
    let job = tusk.job("p");
    assert_eq!(job.summary(), "success 1 processed", "{}", job.complaint);
    assert!(job.info["stats"]["upload_bytes"].as_str().unwrap().len() < 4);
    tusk.ok("tusk get file -r p@master:/ -o got; cmp got/big d/big; paste d/a d/b | cksum | cmp - got/sum; echo 1 | cmp - got/first");
}

#[test]
fn a_lazy_file_that_cannot_be_read_fails_the_datum_instead_of_ending_early() {
    let mut tusk = Tusk::on_folder();
    tusk.serve("");
    tusk.ok("tusk create repo r; head -c 9000000 /dev/urandom | tusk put file r@master:/a");
    crate::upkeep::spoil_largest_pack(&tusk, |bytes| bytes[8_000_000] ^= 1);
    tusk.create(&spec(
        "p",
        "{pfs: {repo: r, name: in, glob: /*, lazy: true}}",
        r#"wc -c <"$in" >"$PFS/out/n""#,
        "datum_tries: 1",
    ));
    tusk.job("p").assert_says(&["cannot stream /pfs/in/a", "damaged"]);
}

#[test]
fn a_reference_changes_no_datum_and_an_unfollowed_input_opens_no_job() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo data; tusk create repo table; printf 1 | tusk put file table@master:/t; printf a | tusk put file data@master:/a");
    let inputs = "{cross: [{pfs: {repo: data, glob: /*}}, {pfs: {repo: table, glob: /t, reference: true, propagation_spec: {never: true}}}]}";
    tusk.create(&spec("p", inputs, r#"cat "$data" "$table" >"$PFS/out/${data##*/}""#, ""));
    let first = tusk.job("p").id;
    tusk.put("table@master:/t", "2");
    assert_eq!(tusk.head("p@master"), first);
    tusk.put("data@master:/b", "b");
    assert_eq!(
        (tusk.job("p").summary(), tusk.files("p@master")),
        ("success 1 processed 1 skipped".into(), "a=a1 b=b2".into())
    );
}

#[test]
fn a_preview_names_the_datums_that_the_meta_view_and_the_output_then_show() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; mkdir -p d/s; echo 1 >d/a; echo 2 >d/s/b; tusk put file -r r@master:/ -f d");
    tusk.write("p.yaml", spec("p", &crate::harness::input("r", "/*"), COPY, ""));
    let preview = tusk.raw("tusk list datum -f p.yaml");
    let id = preview.iter().find(|datum| datum["data"][0]["file"]["path"] == "/s/").unwrap()["datum"]["id"].as_str().unwrap();
    tusk.ok("tusk create pipeline -f p.yaml");
    let job = tusk.job("p").id;
    assert_eq!(
        (preview.len(), &tusk.raw("tusk inspect file p@master:/s/b")[0]["file"]["datum"]),
        (2, &id.into())
    );
    tusk.ok(&format!("tusk get file -r p.meta@{job}:/pfs/{id} -o state; tusk get file p.meta@master:/meta/{id}/meta | grep {job}; tusk list repo --all | grep p.meta"));
    assert_eq!(
        (tusk.folder("state"), tusk.raw("tusk list file p.meta@master:/meta").len()),
        ("in/s/b=2 out/s/b=2".into(), 2)
    );
    tusk.fails("tusk copy file p.meta@master:/meta r@master:/m", &["not supported"]);
    tusk.fails("echo | tusk put file p.meta@master:/x", &["not found"]);
}

fn run_lazy_pipeline(script: &str) -> Tusk {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; mkdir d; for n in $(seq 10); do seq $n 100000 >d/$n; done");
    tusk.ok("tusk put file -r r@master:/ -f d");
    let input = "{pfs: {repo: r, name: in, glob: /*, lazy: true}}";
    tusk.create(&spec("p", input, script, "datum_tries: 1"));
    assert_eq!(tusk.job("p").summary(), "success 10 processed");
    tusk.ok("tusk get file -r p@master:/ -o output");
    tusk
}

#[test]
fn two_readers_at_once_each_get_the_whole_lazy_file() {
    let tusk = run_lazy_pipeline(
        r#"[ $(ls "$PFS/in" | wc -l) -eq 1 ]; mkdir "$PFS/out/x" "$PFS/out/y"
cat "$in" >"$PFS/out/x/${in##*/}" & cat "$in" >"$PFS/out/y/${in##*/}"; wait"#,
    );
    tusk.ok("diff -r d output/x; diff -r d output/y");
}

#[test]
fn a_reader_that_does_not_block_gets_the_whole_lazy_file() {
    let tusk = run_lazy_pipeline(r#"dd if="$in" of="$PFS/out/${in##*/}" iflag=nonblock"#);
    tusk.ok("diff -r d output");
}

#[cfg(target_os = "linux")]
#[test]
fn lazy_readers_that_take_turns_are_still_served_through_pipes() {
    let tusk =
        run_lazy_pipeline(r#"[ -p "$in" ]; head -n 1 "$in"; cat <"$in" >"$PFS/out/${in##*/}""#);
    tusk.ok("diff -r d output");
}

#[test]
fn a_name_that_starts_with_the_last_code_point_leaves_the_worker_with_its_datum() {
    let tusk = Tusk::serving();
    for directory in ["a", "b", "c"] {
        tusk.write(&format!("data/{directory}/\u{10ffff}x"), "1");
    }
    tusk.ok("tusk create repo r; tusk put file -r r@master:/ -f data");

    let script = r#"ls "$PFS/in" >"$PFS/out/${in##*/}""#;
    tusk.create(&spec("p", &input("r", "/*"), script, ""));

    assert_eq!(tusk.job("p").summary(), "success 3 processed");
    assert_eq!(tusk.files("p@master"), "a=a b=b c=c");
}
