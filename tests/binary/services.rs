//! The input of a service.

use crate::harness::{Tusk, spec};

const JOIN: &str = "{join: [{pfs: {repo: a, glob: '/(*)', join_on: $1}}, {pfs: {repo: b, glob: '/(*)', join_on: $1}}]}";

/// Starts the service `p` over `input`. Its code lists its files, and never listens.
fn start_service(input: &str) -> Tusk {
    let tusk = Tusk::serving();
    tusk.ok("touch 1 2; for repo in a b; do tusk create repo $repo; tusk put file $repo@master:/ -f 1 -f 2; done");
    let script = tusk.expand(r#"cd "$PFS"; echo a/* b/* >@HERE@/files; exec sleep 600"#);
    tusk.create(&spec("p", input, &script, "service: {internal_port: 1}"));
    tusk
}

#[test]
fn a_service_runs_over_a_group_that_has_all_rows_of_a_join() {
    let tusk = start_service(&format!("{{group: [{JOIN}]}}"));
    tusk.until("[ -s files ] || tusk list job -p p | grep -q failure");
    assert_eq!(tusk.ok("cat files"), "a/1 a/2 b/1 b/2");
}

#[test]
fn a_service_over_several_datums_fails_its_job() {
    start_service(JOIN).job("p").assert_says(&["a service needs one datum"]);
}
