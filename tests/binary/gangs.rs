//! One datum on several workers.

use crate::harness::{Tusk, input, spec};

/// Waits until all three ranks of this try have come.
const MEET: &str = r#"try=@HERE@/try-$MASTER_ADDR-$MASTER_PORT; mkdir -p $try; touch $try/$RANK; until [ $(ls $try | wc -l) = $WORLD_SIZE ]; do sleep 0.01; done"#;

#[test]
fn ranks_run_at_once_and_the_output_is_their_union() {
    let script = format!(r#"{MEET}; cp "$in" "$PFS/out/"; cp "$in" "$PFS/out/${{in##*/}}$RANK""#);
    let tusk = Tusk::with_pipeline(&script, "gang: 3\nparallelism_spec: {constant: 2}");
    tusk.ok("mkdir d; for n in a b c; do echo $n >d/$n; done; tusk put file -r r@master:/ -f d");
    assert_eq!(tusk.job("p").summary(), "success 3 processed");
    assert_eq!(tusk.files("p@master"), "a0=a a1=a a2=a a=a b0=b b1=b b2=b b=b c0=c c1=c c2=c c=c");
    tusk.create(&spec("q", &input("r", "/"), r#"echo $RANK >"$PFS/out/same""#, "gang: 2"));
    tusk.job("q").assert_says(&["ranks wrote different things to /same"]);
    tusk.write("bad.yaml", spec("bad", &input("r", "/"), "true", "  datum_stream: true\ngang: 2"));
    tusk.fails("tusk apply -f bad.yaml", &["cannot be combined with `gang`"]);
}

#[test]
fn a_rank_that_fails_or_is_lost_stops_all_and_the_try_starts_again() {
    let script = format!(
        r#"{MEET}; n=$(ls -d @HERE@/try-* | wc -l); echo $n >"$PFS/out/$RANK"
case $n-$RANK-$(cat "$in") in *-1-bad | 1-1-*) exit 4;; 2-2-*) kill -9 $PPID;; 3-*) exit 0;; esac; exec sleep 999"#
    );
    let tusk = Tusk::with_pipeline(&script, "gang: 3\ndatum_tries: 2");
    tusk.put("r@master:/a", "good");
    let job = tusk.job("p");
    assert_eq!(job.summary(), "success 1 processed", "{}", job.complaint);
    assert_eq!(tusk.files("p@master"), "0=3 1=3 2=3");
    tusk.put("r@master:/a", "bad");
    tusk.job("p").assert_says(&["rank 1: exit status 4"]);
    assert_eq!(tusk.ok("ls -d try-* | wc -l"), "5");
}

#[test]
fn the_rank_at_fault_is_heard_though_another_ends_first() {
    let script = r#"[ $RANK = 1 ] || { touch @HERE@/ended; exit 1; }; until [ -e @HERE@/ended ]; do sleep 0.01; done; sleep 0.1; echo the cause; exit 5"#;
    let tusk = Tusk::with_pipeline(script, "gang: 2\ndatum_tries: 1");
    tusk.put("r@master:/a", "");
    tusk.job("p").assert_says(&["rank 0: exit status 1; rank 1: exit status 5", "the cause"]);
}

#[test]
fn a_failure_counts_though_a_worker_is_lost_after_it() {
    let script = r#"echo >>@HERE@/runs; [ $RANK = 1 ] || exit 3; until tusk logs -p p --worker | grep -q 'try failed'; do sleep 0.02; done; kill -9 $PPID"#;
    let tusk = Tusk::with_pipeline(script, "gang: 2\ndatum_tries: 1");
    tusk.put("r@master:/a", "");
    tusk.job("p").assert_says(&["rank 0: exit status 3"]);
    assert_eq!(tusk.ok("wc -l <runs"), "2");
}
