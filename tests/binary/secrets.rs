//! Secrets, and the code's own way to the server.

use rustix::process::Signal;

use crate::harness::{Tusk, input, spec};

#[test]
fn a_secret_reaches_the_code_and_nothing_else() {
    let mut tusk = Tusk::on_folder();
    tusk.serve("");
    let keys = tusk.expand("  env: {URL: 'db://$(PASSWORD)@host'}\n  secrets: [{name: db, key: password, env_var: PASSWORD, mount_path: @HERE@/not/there}]");
    let script = tusk
        .expand(r#"echo "$URL"; { echo "$URL"; cat @HERE@/not/there/*; } | cksum >"$PFS/out/sum""#);
    tusk.write("p.yaml", spec("p", &input("r", "/"), &script, &keys));
    tusk.ok("tusk create repo r; echo | tusk put file r@master:/a");
    tusk.fails(
        "tusk create pipeline -f p.yaml",
        &["missing Kubernetes secret db", "tusk create secret"],
    );
    tusk.ok("echo '{metadata: {name: db}, stringData: {password: hushhush}, data: {user: YWRh}}' | tusk create secret");
    tusk.ok("tusk create pipeline -f p.yaml; tusk list secret | grep 'db *Opaque'");
    tusk.job("p");
    assert_eq!(
        tusk.ok("tusk get file p@master:/sum"),
        tusk.ok("printf 'db://hushhush@host\\nhushhushada' | cksum")
    );
    assert_eq!(tusk.ok("tusk logs -p p"), "db://***@host");
    tusk.ok("[ ! -e not ]; ! grep -rq -e hushhush -e aHVzaGh1c2 server/store");

    tusk.stop(Signal::TERM);
    tusk.ok("rm server/secrets.key");
    tusk.serve("");
    tusk.put("r@master:/a", "2");
    tusk.job("p").assert_says(&["another secrets key"]);
    tusk.fails(
        "echo '{metadata: {name: x}, data: {k: hush!}}' | tusk create secret",
        &["not base64"],
    );
}

#[test]
fn code_finds_pachctl_connected_with_its_pipelines_rights() {
    for namespace in ["", "1"] {
        let mut tusk = Tusk::new();
        tusk.env.push(("TUSK_NO_NAMESPACE", namespace.into()));
        tusk.serve("");
        tusk.ok("tusk create project b; tusk config update context --project b; tusk create repo r; tusk create repo other; echo 1 | tusk put file r@master:/a");
        let script = r#"pachctl get file "r@$in_COMMIT:/a" >"$PFS/out/a"; if pachctl list commit other; then exit 3; fi"#;
        tusk.create(&spec("p", &input("r", "/"), script, ""));
        assert_eq!(
            (tusk.job("p").complaint, tusk.files("p@master")),
            (String::new(), "a=1".into())
        );
    }
}

#[test]
fn a_spout_commits_by_itself_and_is_started_again_until_it_ends_well() {
    let tusk = Tusk::serving();
    let script = tusk.expand("echo >>@HERE@/runs; n=$(wc -l <@HERE@/runs); echo run $n; echo $n | pachctl put file s@master:/$n; [ $n = 3 ]");
    tusk.create(
        &[
            spec("s", "null", &script, "spout: {}"),
            spec("p", &input("s", "/*"), crate::harness::COPY, ""),
        ]
        .join("---\n"),
    );
    tusk.ok("tusk subscribe commit s@master --origin user >seen 2>/dev/null & tusk logs -p s -f >logged 2>/dev/null &");
    tusk.until("grep -q 3 logged && [ $(wc -l <seen) = 4 ]");
    tusk.job("p");
    assert_eq!(
        (tusk.files("p@master"), tusk.ok("cat logged")),
        ("1=1 2=2 3=3".into(), "run 1\nrun 2\nrun 3".into())
    );
    tusk.ok("grep -c pipeline:default/s seen | grep 3");
    assert!(tusk.raw("tusk list job -p s").is_empty());
    tusk.fails("tusk run -f spec.yaml", &["never ends"]);
}

const SECRETS: &str = "  env: {URL: 'db://$(PIN)@host', PLAIN: visible}
  secrets: [{name: db, key: password, env_var: PASSWORD}, {name: db, key: pin, env_var: PIN}]";

/// Copies the files below `$PFS` to `files`, and the code's token to `token`.
const SNAPSHOT: &str = r#"[ "$PASSWORD $URL" = 'hushhush db://z9q@host' ]
echo "$PACH_TOKEN" >@HERE@/token; find -L "$PFS/" -type f -exec cat {} + >@HERE@/partial; mv @HERE@/partial @HERE@/files"#;

#[test]
fn no_file_below_pfs_contains_a_secret_or_a_token() {
    let datum_input = input("r", "/");
    let batching_script = format!(r#"while tusk next datum; do . "$PFS/.env"; {SNAPSHOT}; done"#);
    let resident_script = format!("{SNAPSHOT}; sleep 600");
    for (input, script, mode) in [
        (datum_input.as_str(), SNAPSHOT, ""),
        (&datum_input, SNAPSHOT, "s3_out: true"),
        (&datum_input, &batching_script, "  datum_batching: true"),
        (&datum_input, &resident_script, "service: {internal_port: 1}"),
        ("null", &resident_script, "spout: {}"),
    ] {
        let tusk = Tusk::serving();
        tusk.ok("tusk create repo r; echo | tusk put file r@master:/a");
        tusk.ok("echo '{metadata: {name: db}, stringData: {password: hushhush, pin: z9q}}' | tusk create secret");
        tusk.create(&spec("p", input, &tusk.expand(script), &format!("{SECRETS}\n{mode}")));
        tusk.until("[ -e files ]");

        let files = tusk.ok("cat files");
        assert!(files.contains("PLAIN='visible'"), "{mode}: {files}");
        for secret in ["hushhush", "PIN=", "db://", &tusk.ok("cat token")] {
            assert!(!files.contains(secret), "{mode}: {secret} is in {files}");
        }
    }
}
