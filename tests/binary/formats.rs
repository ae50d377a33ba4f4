//! Every later version must open the stores in `tests/stores`, whole. They are never written again.

use crate::harness::Tusk;

fn open(format: u32) -> Tusk {
    let mut tusk = Tusk::on_folder();
    tusk.ok(&format!(
        "mkdir server; cp -R {}/tests/stores/format-{format}/. .; mv store server",
        env!("CARGO_MANIFEST_DIR")
    ));
    tusk.serve("");
    tusk.env
        .extend([("TUSK_TOKEN", "fixture-root".into()), ("PACHD_ADDRESS", tusk.address.clone())]);
    tusk
}

#[test]
fn format_1_opens_and_its_pipelines_go_on() {
    let tusk = open(1);
    tusk.ok("sh ./show >shown; diff shown expected");
    tusk.ok("tusk gc; tusk fsck; sh ./show | diff - expected");

    // The file goes back to content whose result is in the cache.
    tusk.ok("echo 1 | tusk put file texts@master:/a; tusk finish commit texts@draft");
    assert_eq!(tusk.job("sizes").summary(), "success 3 skipped");
    assert_eq!(
        (tusk.job("pairs").summary(), tusk.files("pairs@master")),
        ("success 3 skipped".into(), "a=2 large=409600 sub=4".into())
    );

    tusk.ok("tusk restore backup --store restored");
    let mut restored = Tusk::on_folder();
    restored.store = tusk.expand("@HERE@/restored");
    restored.env.push(("TUSK_ROOT_TOKEN", "chosen".into()));
    restored.serve("");
    restored.ok("tusk fsck; tusk get file texts@master:/sub/b");
}

#[test]
fn format_1_results_belong_to_the_environment_in_which_the_store_is_first_opened() {
    let mut tusk = open(1);
    tusk.stop(rustix::process::Signal::TERM);
    tusk.prelude = "PATH=$PWD/bin:$PATH";
    tusk.ok("mkdir bin; printf '#!/bin/sh\\necho replaced\\n' >bin/wc; chmod +x bin/wc");
    tusk.serve("");
    tusk.env.push(("PACHD_ADDRESS", tusk.address.clone()));

    tusk.ok("tusk rerun pipeline sizes");
    assert_eq!(tusk.job("sizes").summary(), "success 3 processed");
    tusk.ok("rm bin/wc; tusk rerun pipeline sizes");
    assert_eq!(tusk.job("sizes").summary(), "success 3 skipped");
    assert!(!tusk.files("sizes@master").contains("replaced"));
}
