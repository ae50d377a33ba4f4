//! Secrets stay out of what is stored and shown, and files stay where they belong.

use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn no_token_or_key_is_stored_logged_or_given_to_code() {
    let mut tusk = Tusk::on_folder();
    let secrets = [
        ("TUSK_ROOT_TOKEN", "hush-root"),
        ("TUSK_SECRETS_KEY", "hush-key-of-at-least-32-characters"),
        ("AWS_SECRET_ACCESS_KEY", "hush-bucket"),
    ];
    tusk.env.extend(secrets.map(|(name, value)| (name, value.into())));
    tusk.serve("");
    let robot = tusk.ok(
        "tusk create repo r; echo 1 | tusk put file r@master:/a; tusk auth get-robot-token ci -q",
    );
    // Code that runs as root can read the worker's variables, and so its token.
    let script = r#"env; tr '\0' '\n' </proc/$PPID/environ || echo TUSK_WORKER_TOKEN='***'"#;
    tusk.create(&spec("p", &input("r", "/*"), script, ""));
    tusk.job("p");
    let shown = tusk.ok("tusk logs -p p --raw; tusk inspect pipeline p --raw; tusk list job -x --raw; tusk auth get cluster");
    assert!(shown.contains("TUSK_WORKER_TOKEN=***") && !shown.contains("hush"), "{shown}");
    tusk.ok(&format!("! grep -r -e hush -e {robot} server/store"));
    let refusal = tusk.fails(
        "tusk serve --dir other --listen 127.0.0.1:0 --store s3://key:hush@bucket/x",
        &["password"],
    );
    assert!(!refusal.contains("hush"));
}

#[cfg(target_os = "linux")]
#[test]
fn an_output_link_cannot_make_the_worker_read_its_own_process() {
    for target in
        ["/proc/self/environ", "/proc/self/task", "../../../../../../../../../../proc/self/cmdline"]
    {
        let tusk =
            Tusk::with_pipeline(&format!(r#"ln -s {target} "$PFS/out/stolen""#), "datum_tries: 1");
        tusk.put("r@master:/a", "1");
        tusk.job("p").assert_says(&["stolen"]);
        assert_eq!(tusk.files("p@master"), "");
    }
}

#[test]
fn a_download_never_follows_a_link_out_of_its_folder() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; echo new | tusk put file r@master:/d/e/f; echo new | tusk put file r@master:/a");
    tusk.ok("mkdir -p got outside/e; echo old >outside/a; ln -s ../outside got/d; ln -s ../outside/a got/a");
    tusk.fails("tusk get file -r r@master:/ -o got", &["got/d is a link"]);
    tusk.ok("rm got/d; tusk get file -r r@master:/ -o got");
    assert_eq!(
        (tusk.folder("outside"), tusk.folder("got")),
        ("a=old".into(), "a=new d/e/f=new".into())
    );

    tusk.write("in/d/f", "1");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    let run = "tusk run -f p.yaml --in r=in --out p=out";
    tusk.ok(&format!("{run}; mv out/d moved; ln -s ../moved out/d; rm in/d/f; {run}"));
    assert_eq!(tusk.folder("moved"), "f=1");
}
