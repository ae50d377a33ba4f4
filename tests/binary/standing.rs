//! One process for many datums: `datum_batching` and `datum_stream`.

use crate::harness::{Tusk, input, spec};

/// Each manner's key, and a loop that runs `work` for each datum and reports its failure.
const LOOPS: [(&str, &str); 2] = [
    (
        "datum_batching",
        r#"while tusk next datum --error "$why"; do . "$PFS/.env"; why=; work || why=spoilt; done"#,
    ),
    (
        "datum_stream",
        r#"while read -r line; do in=$(echo "$line" | sed 's/.*"in":"\([^"]*\)".*/\1/'); why=ok; work || why=spoilt; echo $why >"$TUSK_RESULTS"; done <"$TUSK_DATUMS""#,
    ),
];

fn serve(key: &str, script: &str, reads: &str, more: &str) -> Tusk {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; tusk create repo model");
    tusk.create(&spec("p", reads, &tusk.expand(script), &format!("  {key}: true\n{more}")));
    tusk
}

#[test]
fn one_process_serves_all_jobs_until_a_shared_input_changes() {
    for (key, each) in LOOPS {
        let work = r#"echo >>@HERE@/starts; work() { model=${model_text:=$(cat "$PFS/model/m")}; echo "doing ${in##*/}"; echo "$model_text" >"$PFS/out/${in##*/}"; }"#;
        let reads =
            format!("{{cross: [{}, {{pfs: {{repo: model, glob: /m*}}}}]}}", input("r", "/*"));
        let tusk = serve(key, &format!("{work}; {each}"), &reads, "");
        tusk.ok("mkdir d; touch d/a d/b; tusk put file -r r@master:/ -f d");
        tusk.put("model@master:/m", "old");
        for name in ["a", "b", "c"] {
            tusk.put(&format!("r@master:/{name}"), "1");
            tusk.job("p");
        }
        assert_eq!(
            (tusk.files("p@master"), tusk.ok("wc -l <starts")),
            ("a=old b=old c=old".into(), "1".into()),
            "{key}"
        );
        tusk.put("model@master:/m", "new");
        let job = tusk.job("p").id;
        assert_eq!(
            (tusk.files("p@master"), tusk.ok("wc -l <starts")),
            ("a=new b=new c=new".into(), "2".into()),
            "{key}"
        );
        assert_eq!(tusk.ok(&format!("tusk logs -j p@{job} --inputs /b")), "doing b");
    }
}

#[test]
fn errors_exits_and_time_outs_fail_a_try_and_loading_has_no_limit() {
    for (key, each) in LOOPS {
        let work = r#"[ -e @HERE@/loaded ] || sleep 1.2; touch @HERE@/loaded
work() { n=${in##*/}; echo >"$PFS/out/$n"; echo >>@HERE@/$n; [ $(wc -l <@HERE@/$n) = 2 ] && [ $n != never ] && return; case $n in exits) exit 0;; hangs) sleep 99;; esac; return 1; }"#;
        let tusk = serve(
            key,
            &format!("{work}; {each}"),
            &input("r", "/*"),
            "datum_timeout: 1s\ndatum_tries: 2",
        );
        tusk.ok("mkdir d; touch d/errs d/exits d/hangs; tusk put file -r r@master:/ -f d");
        let job = tusk.job("p");
        assert_eq!(job.summary(), "success 3 processed", "{key}: {}", job.complaint);
        tusk.put("r@master:/never", "");
        tusk.job("p").assert_says(&["in:/never", "spoilt"]);
    }
}

#[test]
fn code_that_does_not_follow_its_manner_fails_with_the_reason() {
    for (key, script, why) in [
        ("datum_batching", "true", "ended without an answer"),
        ("datum_stream", "true", "ended without an answer"),
        (
            "datum_stream",
            r#"while read -r l; do printf 'ok\nok\n' >"$TUSK_RESULTS"; done <"$TUSK_DATUMS""#,
            "more than one line",
        ),
        ("debug", "tusk next datum", "datum batching not enabled"),
    ] {
        let tusk = serve(key, script, &input("r", "/*"), "datum_tries: 1");
        tusk.ok("mkdir d; touch d/a d/b; tusk put file -r r@master:/ -f d");
        tusk.job("p").assert_says(&[why]);
    }
}

#[test]
fn what_follows_an_answer_is_no_fault_of_the_next_datum() {
    let script = r#"read -r line <"$TUSK_DATUMS"; case $line in *in/b\"*) printf 'one\ntwo\n';; *) echo ok;; esac >"$TUSK_RESULTS"; sleep 0.1"#;
    let tusk = serve("datum_stream", script, &input("r", "/*"), "datum_tries: 1");
    tusk.ok("mkdir d; touch d/a d/b d/c d/d; tusk put file -r r@master:/ -f d");
    let job = tusk.job("p");
    assert_eq!(job.summary(), "failure 3 processed 1 failed");
    job.assert_says(&["in:/b", "two"]);
}
