//! A pipeline runs only while its author has the rights that it needs.

use tusk_pfs::{RepoKey, attached_row};
use tusk_proto::auth::DeactivateRequest;

use super::{
    cloud_keys::set_cloud_keys, create_mock_cluster, create_robot, edit_store,
    format_container_spec, write_container_spec,
};
use crate::{
    harness::{COPY, Tusk, input, spec},
    outages::mock_bucket::MockBucket,
};

/// Starts a server with the repo `r`. Also returns the login of the robot `ann`.
fn start_server() -> (Tusk, String) {
    let mut tusk = create_mock_cluster();
    tusk.serve("");
    tusk.ok("tusk create repo r");
    tusk.put("r@master:/a", "1");
    let login = create_robot(&tusk, "ann");
    (tusk, login)
}

/// Starts a server on which `ann` may read `r`, and has applied `p.yaml`.
fn start_with_pipeline() -> (Tusk, String) {
    let (tusk, login) = start_server();
    write_container_spec(&tusk, "");
    tusk.ok(&format!("tusk auth set repo r repoReader robot:ann; {login} tusk apply -f p.yaml"));
    (tusk, login)
}

fn is_stopped(tusk: &Tusk) -> bool {
    tusk.raw("tusk inspect pipeline p")[0]["stopped"] == true
}

/// Asserts that `p` is stopped for a reason that has `expected_reason`, and gets no new job.
#[track_caller]
fn assert_lost_access(tusk: &Tusk, expected_reason: &str) {
    assert!(is_stopped(tusk), "the pipeline still runs");
    let info = tusk.raw("tusk inspect pipeline p").remove(0);
    let reason = info["reason"].as_str().unwrap_or_default();
    assert!(reason.contains("robot:ann") && reason.contains(expected_reason), "{reason}");

    let last_job_id = tusk.head("p@master");
    tusk.put("r@master:/new", "secret");
    assert_eq!(tusk.head("p@master"), last_job_id);
}

#[test]
fn revoking_an_input_at_any_level_stops_the_pipeline() {
    for (resource, subject) in [
        ("repo r", "robot:ann"),
        ("project default", "allClusterUsers"),
        ("cluster", "robot:ann"),
        ("repo r", "allClusterUsers"),
    ] {
        let (tusk, login) = start_server();
        write_container_spec(&tusk, "");
        tusk.ok(&format!("tusk auth set {resource} repoReader {subject}"));
        tusk.ok(&format!("{login} tusk apply -f p.yaml"));

        tusk.ok(&format!("tusk auth set {resource} none {subject}"));
        assert_lost_access(&tusk, "repo default/r");
    }
}

#[test]
fn the_unfinished_job_is_killed_with_the_reason() {
    let (tusk, _) = start_with_pipeline();
    tusk.ok("tusk auth set repo r none robot:ann");
    assert!(is_stopped(&tusk));
    tusk.job("p").assert_says(&["author has lost access", "repo default/r"]);
}

#[test]
fn deactivating_auth_stops_a_robots_pipeline() {
    let (tusk, _) = start_with_pipeline();
    let client = tusk.client();
    client.call(client.auth().deactivate(DeactivateRequest {})).unwrap();
    assert_lost_access(&tusk, "repo default/r");
}

#[test]
fn a_pipeline_keeps_running_while_another_grant_covers_its_input() {
    let (tusk, _) = start_with_pipeline();
    tusk.ok("tusk auth set cluster repoReader allClusterUsers");
    tusk.ok("tusk auth set repo r none robot:ann; tusk auth revoke --user robot:ann");
    assert!(!is_stopped(&tusk));
}

#[test]
fn losing_write_access_stops_a_pipeline_with_a_trigger_or_cron_input() {
    for input in [
        "{pfs: {repo: r, glob: /, branch: batch, trigger: {branch: master, commits: 1}}}",
        "{cron: {name: tick, repo: r, spec: '@every 1h'}}",
    ] {
        let (tusk, login) = start_server();
        tusk.write("p.yaml", format_container_spec(input, ""));
        tusk.ok(&format!(
            "tusk auth set repo r repoWriter robot:ann; {login} tusk apply -f p.yaml"
        ));

        tusk.ok("tusk auth set repo r repoReader robot:ann");
        assert_lost_access(&tusk, "repoWriter");
    }
}

#[test]
fn losing_a_cluster_role_stops_a_pipeline_that_needs_it() {
    for (role, extra_yaml, expected_reason) in [
        ("secretAdmin", "  secrets: [{name: db, key: k, env_var: K}]", "secretAdmin"),
        ("clusterAdmin", "egress: {URL: 's3://elsewhere/out'}", "--allow-bucket"),
    ] {
        let mut tusk = create_mock_cluster();
        // The jobs never reach their egress.
        set_cloud_keys(&mut tusk, &MockBucket::start());
        tusk.serve("");
        let login = create_robot(&tusk, "ann");
        tusk.ok("tusk create repo r; tusk auth set repo r repoReader robot:ann");
        tusk.ok("echo '{metadata: {name: db}, stringData: {k: v}}' | tusk create secret");
        write_container_spec(&tusk, extra_yaml);
        tusk.ok(&format!("tusk auth set cluster {role} robot:ann; {login} tusk apply -f p.yaml"));

        tusk.ok("tusk auth set cluster none robot:ann");
        assert_lost_access(&tusk, expected_reason);
    }
}

#[test]
fn a_former_admins_code_no_longer_runs_on_the_host() {
    let (tusk, login) = start_server();
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    tusk.ok(
        "tusk auth set repo r repoReader robot:ann; tusk auth set cluster clusterAdmin robot:ann",
    );
    tusk.ok(&format!("{login} tusk apply -f p.yaml"));
    let job_id = tusk.job("p").id;

    tusk.ok("tusk auth set cluster none robot:ann");
    assert_lost_access(&tusk, "the server's own machine");
    assert_eq!(tusk.files("p@master"), "a=1");
    tusk.fails(&format!("{login} tusk verify p@{job_id}"), &["author has lost access"]);
}

#[test]
fn a_pipeline_can_be_started_only_once_its_author_has_access_again() {
    let (tusk, _) = start_with_pipeline();
    tusk.ok("tusk auth set repo r none robot:ann");
    tusk.fails("tusk start pipeline p", &["author has lost access", "robot:ann"]);

    tusk.ok("tusk auth set repo r repoReader robot:ann; tusk start pipeline p");
    assert!(!is_stopped(&tusk));
}

#[test]
fn applying_the_same_spec_takes_over_from_an_author_without_access() {
    let (tusk, _) = start_with_pipeline();
    tusk.ok("tusk auth set repo r none robot:ann");
    assert!(is_stopped(&tusk));

    tusk.ok("tusk apply -f p.yaml; tusk start pipeline p");
    tusk.ok("tusk auth set project default none robot:ann");
    assert!(!is_stopped(&tusk));
}

#[test]
fn a_rerun_by_an_admin_keeps_the_author() {
    let (tusk, _) = start_with_pipeline();
    tusk.ok("tusk rerun pipeline p; tusk auth set repo r none robot:ann");
    assert_lost_access(&tusk, "repo default/r");
}

#[test]
fn a_released_pipeline_whose_creator_lost_access_stops_at_startup() {
    let (mut tusk, _) = start_with_pipeline();
    tusk.ok("tusk rerun pipeline p");
    edit_store(&mut tusk, |txn| {
        txn.delete_below("author/").unwrap();
        txn.delete(attached_row(&RepoKey::user("default", "r"), "grants"));
    });
    assert_lost_access(&tusk, "repo default/r");
}

#[test]
fn a_released_host_pipeline_that_a_robot_reran_keeps_running() {
    let (mut tusk, login) = start_server();
    tusk.create(&spec("p", &input("r", "/*"), COPY, ""));
    tusk.ok("tusk auth set cluster repoWriter robot:ann");
    tusk.ok(&format!("{login} tusk rerun pipeline p"));
    edit_store(&mut tusk, |txn| txn.delete_below("author/").unwrap());

    tusk.put("r@master:/b", "2");
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "a=1 b=2");
}

#[test]
fn applying_an_unchanged_spec_reports_the_change_of_author() {
    let (tusk, _) = start_with_pipeline();
    tusk.ok("tusk auth set repo r none robot:ann");

    let output = tusk.ok("tusk apply -f p.yaml 2>&1");

    assert!(output.contains("instead of robot:ann, who keeps any role on its output"), "{output}");
}
