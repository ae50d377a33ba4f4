use rustix::process::Signal;

use crate::harness::{COPY, Tusk};

#[test]
fn a_restart_loses_nothing_whatever_became_of_the_servers_disk() {
    let mut tusk = Tusk::with_pipeline(&format!("echo ran; {COPY}"), "");
    tusk.write("large", "0123456789".repeat(100_000));
    // Enough records for a checkpoint, and an open commit with an edit log.
    tusk.ok("tusk put file r@master -f large; for n in $(seq 130); do echo $n | tusk put file r@master:/n; done; tusk wait commit p@master");
    tusk.ok("tusk start commit r@open; echo 1 | tusk put file r@open:/logged");
    let everything = "tusk list commit -x --raw; tusk list job -x --raw; tusk logs -p p; tusk get file p@master:/large; tusk get file r@master.9:/n";
    let before = tusk.ok(everything);
    tusk.ok("cp -R server/sled old-sled");

    let mishaps = [
        "true",
        "rm -r server/sled",
        "rm -r server/sled server/pack-index server/secrets.key",
        "for file in server/sled/db server/pack-index/*; do echo rubbish >$file; done",
        "rm -r server/sled; cp -R old-sled server/sled",
    ];
    for (mishap, signal) in
        mishaps.into_iter().zip([Signal::KILL, Signal::TERM].into_iter().cycle())
    {
        assert_eq!(tusk.stop(signal), signal == Signal::TERM);
        tusk.ok(mishap);
        tusk.serve("");
        assert!(tusk.ok(everything) == before, "after `{mishap}`");
    }
    assert_eq!(tusk.files("r@open"), "logged=1");
    tusk.put("r@master:/n", "new");
    assert_eq!(tusk.job("p").summary(), "success 1 processed 1 skipped");
}

#[test]
fn an_interrupted_job_goes_on_without_running_finished_datums_again() {
    for signal in [Signal::KILL, Signal::TERM] {
        let script = format!(
            r#"echo "${{in##*/}}" >>@HERE@/ran; {COPY}; if [ "${{in##*/}}" = c ] && mkdir @HERE@/once; then exec 3>@HERE@/alive; sleep 600; fi"#
        );
        let mut tusk = Tusk::with_pipeline(&script, "");
        tusk.ok("mkfifo alive gone; mkdir d; for f in a b c d; do echo $f >d/$f; done; tusk put file -r r@master:/ -f d");
        tusk.ok("exec 3<alive; (cat <&3; echo >gone) >/dev/null 2>&1 &");
        // Progress shows only what is durable, and no call waits for a count.
        let id = tusk.head("p@master");
        tusk.ok(&format!("until tusk inspect job p@{id} | grep -q 'Processed: 2'; do :; done"));
        assert_eq!(tusk.ok(&format!("tusk list datum p@{id} | grep -c starting")), "2");
        tusk.stop(signal);
        tusk.ok("cat gone");

        tusk.serve("");
        let job = tusk.job("p");
        assert_eq!(
            (job.summary(), &job.id, &job.info["restart"]),
            ("success 4 processed".into(), &id, &"1".into())
        );
        assert_eq!(
            (tusk.files("p@master"), tusk.ok("xargs <ran")),
            ("a=a b=b c=c d=d".into(), "a b c c d".into())
        );
    }
}

#[test]
fn a_second_server_on_the_store_fences_the_first() {
    let mut first = Tusk::serving();
    first.ok("tusk create repo r");
    first.fails("tusk serve --dir server --listen 127.0.0.1:0", &["another Tusk process"]);
    let mut second = Tusk::new();
    second.env.push(("TUSK_ROOT_TOKEN", "chosen".into()));
    second.store.clone_from(&first.store);
    second.serve("");

    assert!(!first.output("tusk create repo late").status.success());
    assert!(!first.wait_for_server());
    assert_eq!(second.raw("tusk list repo").len(), 1);
}

#[test]
fn damage_is_an_error_that_names_the_file_until_it_is_put_again() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; head -c 3000000 /dev/urandom >big; tusk put file r@master -f big; echo keep >got");
    crate::upkeep::spoil_largest_pack(&tusk, |pack| pack[2_500_000] ^= 1);
    tusk.fails("tusk get file r@master:/big -o got", &["damaged", "/big"]);
    assert_eq!(tusk.ok("cat got"), "keep");
    tusk.ok("tusk put file r@master:/again -f big; tusk get file r@master^:/big | cmp - big");
}

#[test]
fn a_store_of_a_newer_format_is_refused_untouched() {
    let tusk = Tusk::new();
    tusk.write("store/tusk.json", r#"{"format":99}"#);
    tusk.fails("tusk serve --store store --listen 127.0.0.1:0", &["format 99", "upgrade"]);
    assert_eq!(tusk.folder("store"), r#"tusk.json={"format":99}"#);
}
