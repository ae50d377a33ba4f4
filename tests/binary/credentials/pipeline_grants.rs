//! A pipeline's grants and tokens belong to that pipeline, and not to its name.

use tusk_pfs::{RepoKey, attached_row};

use super::{create_mock_cluster, create_robot, edit_store, write_container_spec};
use crate::harness::{COPY, Tusk, input, spec};

const SUBJECT: &str = "pipeline:default/p";
/// Saves the code's client config, which has its token, and waits until the file `release` exists
/// if `hold` does.
const SAVE_CONFIG: &str = r#"[ ! -e @HERE@/hold ] || { cp "$PACH_CONFIG" @HERE@/c; mv @HERE@/c @HERE@/code.json
until [ -e @HERE@/release ]; do sleep 0.02; done; }"#;

fn get_roles(tusk: &Tusk, subject: &str) -> String {
    let report = tusk.ok(&format!("tusk auth check repo private {subject}"));
    report.lines().next().unwrap().into()
}

/// Starts a server with the repos `r` and `private`.
fn start_server() -> Tusk {
    let mut tusk = create_mock_cluster();
    tusk.serve("");
    tusk.ok("tusk create repo r; tusk create repo private");
    tusk
}

fn create_pipeline(tusk: &Tusk) {
    tusk.create(&spec("p", &input("r", "/*"), COPY, ""));
}

#[test]
fn a_deleted_pipelines_grants_are_not_inherited() {
    for delete_script in [
        "tusk delete pipeline p",
        "tusk delete pipeline p --keep-repo; tusk delete repo p",
        "yes | tusk delete all; tusk create repo r; tusk create repo private",
    ] {
        let tusk = start_server();
        create_pipeline(&tusk);
        tusk.ok(&format!(
            "tusk auth set repo private repoReader {SUBJECT}
            tusk auth set project default repoWriter {SUBJECT}
            tusk auth set cluster repoOwner {SUBJECT}"
        ));
        assert_eq!(get_roles(&tusk, SUBJECT), "Roles: [repoOwner repoReader repoWriter]");

        tusk.ok(delete_script);
        create_pipeline(&tusk);
        assert_eq!(get_roles(&tusk, SUBJECT), "Roles: []", "{delete_script}");
    }
}

#[test]
fn deleting_a_project_deletes_its_pipelines_grants_elsewhere() {
    let tusk = start_server();
    tusk.write("p.yaml", spec("p, project: {name: team}", &input("r", "/*"), COPY, ""));
    tusk.ok("tusk create project team; tusk create repo r --project team; tusk apply -f p.yaml");
    tusk.ok("tusk auth set repo private repoReader pipeline:team/p");

    tusk.ok("yes | tusk delete project team");
    assert_eq!(get_roles(&tusk, "pipeline:team/p"), "Roles: []");
}

#[test]
fn a_grant_made_in_advance_applies_to_the_granters_pipeline() {
    let mut tusk = start_server();
    tusk.ok(&format!("tusk auth set repo private repoReader {SUBJECT}"));
    edit_store(&mut tusk, |_| ());
    create_pipeline(&tusk);
    assert_eq!(get_roles(&tusk, SUBJECT), "Roles: [repoReader]");
}

#[test]
fn a_grant_made_in_advance_is_not_inherited_by_another_users_pipeline() {
    let tusk = start_server();
    let login = create_robot(&tusk, "ann");
    tusk.ok("tusk auth set repo r repoReader robot:ann");
    tusk.ok(&format!("tusk auth set repo private repoReader {SUBJECT}"));
    write_container_spec(&tusk, "");

    let output = tusk.ok(&format!("{login} tusk apply -f p.yaml 2>&1"));
    assert_eq!(get_roles(&tusk, SUBJECT), "Roles: []");
    assert!(output.contains("on repo default/private was deleted"), "{output}");
}

#[test]
fn a_stale_grant_in_a_released_store_is_deleted_at_startup() {
    let mut tusk = start_server();
    edit_store(&mut tusk, |txn| {
        let grants = serde_json::json!({SUBJECT: ["repoReader"], "robot:ann": ["repoReader"]});
        txn.put(attached_row(&RepoKey::user("default", "private"), "grants"), &grants);
    });
    assert_eq!(tusk.ok("tusk auth get repo private"), "robot:ann: [repoReader]");
}

/// Runs `change_script` while a job of `p` is being verified, and asserts that the verifying code's
/// token cannot read `private` afterwards. `spec.yaml` is then a pipeline `p` over `private`.
fn assert_old_token_is_denied_after(change_script: &str) {
    let tusk = Tusk::with_pipeline(SAVE_CONFIG, "");
    tusk.ok("tusk create repo private");
    tusk.put("private@master:/a", "secret");
    tusk.put("r@master:/a", "1");
    let job_id = tusk.job("p").id;
    tusk.write("hold", "");
    let mut verification = tusk.spawn(&format!("tusk verify p@{job_id}"));
    tusk.until("[ -e code.json ]");
    let token = tusk.ok(r#"sed -n 's/.*"session_token": *"\([^"]*\)".*/\1/p' code.json"#);
    assert_eq!(tusk.ok(&format!("TUSK_TOKEN={token} tusk get file r@master:/a")), "1");

    tusk.write("spec.yaml", spec("p", &input("private", "/*"), COPY, ""));
    tusk.ok(change_script);
    let output = tusk.output(&format!("TUSK_TOKEN={token} tusk get file private@master:/a"));
    tusk.write("release", "");
    verification.wait().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("not authorized"), "{output:?}");
}

#[test]
fn a_deleted_pipelines_token_does_not_act_for_a_new_one_of_its_name() {
    assert_old_token_is_denied_after(&format!(
        "tusk delete pipeline p; tusk apply -f spec.yaml
        tusk auth set repo private repoReader {SUBJECT}"
    ));
}

#[test]
fn an_old_versions_token_does_not_read_a_later_versions_input() {
    assert_old_token_is_denied_after("tusk apply -f spec.yaml");
}

#[test]
fn a_new_pipeline_does_not_own_the_transactions_of_a_deleted_one() {
    let script = r#"tusk start transaction; tusk stop transaction
tusk list transaction --raw | grep -c '"id"' >"$PFS/out/count""#;
    let tusk = Tusk::with_pipeline(script, "");
    tusk.put("r@master:/a", "1");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "count=1");

    tusk.ok("tusk delete pipeline p; tusk create pipeline -f spec.yaml");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "count=1");
}
