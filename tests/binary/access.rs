use tusk_client::Client;
use tusk_proto::v1::{RestoreRequest, workers_client::WorkersClient};

use crate::harness::Tusk;

#[test]
fn the_server_wants_the_root_token_and_keeps_only_its_hash() {
    let tusk = Tusk::serving();
    assert!(tusk.ok("ls -l config.json").starts_with("-rw-------"));
    let token =
        tusk.ok(r#"tusk config get context local | sed -n 's/.*"session_token": "\(.*\)".*/\1/p'"#);
    tusk.ok(&format!("tusk create repo r; ! grep -r {token} server"));

    let stranger = format!("PACH_CONFIG=other.json PACHD_ADDRESS={}", tusk.address);
    tusk.fails(&format!("{stranger} tusk list repo"), &["no authentication token"]);
    tusk.fails(&format!("{stranger} tusk list job"), &["no authentication token"]);
    tusk.fails(
        &format!("echo | {stranger} tusk put file r@master:/a"),
        &["no authentication token"],
    );
    tusk.fails(
        &format!("{stranger} TUSK_TOKEN=guess tusk list repo"),
        &["corrupted or has expired"],
    );
    tusk.ok(&format!("{stranger} tusk version; {stranger} TUSK_TOKEN={token} tusk list repo"));
}

#[test]
fn the_workers_service_takes_no_other_token() {
    let mut tusk = Tusk::new();
    tusk.serve("--no-auth");
    let client = Client::new(tusk.address.parse().unwrap(), "guess").unwrap();
    let refused = client.call(async {
        let mut workers = WorkersClient::new(
            tusk_client::service(&tusk.address.parse().unwrap(), "guess").unwrap(),
        );
        workers.restore(RestoreRequest::default()).await
    });
    assert_eq!(refused.unwrap_err().code(), Some(tonic::Code::Unauthenticated));
}

#[test]
fn no_auth_is_for_loopback_only() {
    let mut tusk = Tusk::new();
    tusk.fails("tusk serve --no-auth --listen 0.0.0.0:0", &["loopback"]);
    tusk.serve("--no-auth");
    tusk.ok(&format!("PACH_CONFIG=other.json PACHD_ADDRESS={} tusk create repo r", tusk.address));
    tusk.fails("tusk auth whoami", &["the auth service is not activated"]);
}

#[test]
fn contexts_are_kept_with_what_other_tools_wrote() {
    let mut tusk = Tusk::new();
    tusk.write("config.json", r#"{"v2": {"active_context": "work", "metrics": false, "contexts": {"work": {"pachd_address": "127.0.0.1:1", "namespace": "n"}}}}"#);
    tusk.serve("");
    assert_eq!(tusk.ok("tusk config list context"), "ACTIVE\tNAME\n\tlocal\n*\twork");
    tusk.fails(
        "tusk list repo",
        &["cannot reach a Tusk server at grpc://127.0.0.1:1", "tusk serve"],
    );
    tusk.ok(&format!(
        "tusk connect {} --alias again; tusk list repo; tusk config delete context local",
        tusk.address
    ));
    assert_eq!(tusk.ok("tusk config get active-context"), "again");
    tusk.ok("grep '\"namespace\": \"n\"' config.json; grep '\"metrics\": false' config.json");
    tusk.ok("tusk config update context --project other");
    tusk.fails("tusk create repo r", &["project \"other\" not found"]);
}

#[test]
fn a_robot_has_what_it_is_granted_until_its_token_ends() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; echo 1 | tusk put file r@master:/a");
    let robot = |flags: &str| {
        format!("export TUSK_TOKEN={};", tusk.ok(&format!("tusk auth get-robot-token -q {flags}")))
    };
    let (ci, second, brief) = (robot("ci"), robot("robot:ci --ttl 30d"), robot("ci --ttl 1s"));
    assert!(
        tusk.ok(&format!("{second} tusk auth whoami"))
            .starts_with("You are \"robot:ci\"\nsession expires: ")
    );
    tusk.fails(
        &format!("{ci} tusk get file r@master:/a"),
        &["robot:ci is not authorized", "repoReader", "tusk auth set"],
    );
    tusk.fails(
        "tusk auth set repo r projectOwner robot:ci",
        &["is no role on repo default/r", "repoOwner"],
    );
    tusk.fails("tusk auth set repo r repoReader ci", &["robot:NAME"]);

    tusk.ok("tusk auth set project default repoReader,projectWriter allClusterUsers");
    tusk.ok(&format!(
        "{ci} tusk get file r@master:/a; tusk create repo own; echo 1 | tusk put file own@master:/a"
    ));
    tusk.fails(
        &format!("{ci} echo | tusk put file nope@master:/a"),
        &["repo default/nope not found"],
    );
    assert_eq!(tusk.ok("tusk auth get repo own"), "robot:ci: [repoOwner]");
    assert!(
        tusk.ok("tusk auth check repo r robot:ci")
            .starts_with("Roles: [projectWriter repoReader]\nPermissions: [REPO_READ ")
    );
    // A new repo of the same name has none of the old one's grants.
    tusk.ok(&format!("({ci} tusk delete repo own); tusk create repo own; tusk auth set project default none allClusterUsers"));
    tusk.fails(&format!("{ci} tusk inspect repo own"), &["not authorized"]);

    tusk.until(&format!("! ({brief} tusk auth whoami)"));
    assert_eq!(
        tusk.ok(&format!("{ci} echo $TUSK_TOKEN | tusk auth revoke --token -")),
        "1 token revoked"
    );
    tusk.fails(&format!("{ci} tusk list repo"), &["corrupted or has expired"]);
    assert_eq!(tusk.ok("tusk auth revoke --user robot:ci"), "1 token revoked");
    tusk.fails(&format!("{second} tusk list repo"), &["corrupted or has expired"]);

    let old = tusk.ok("tusk auth rotate-root-token");
    tusk.ok("echo chosen | tusk auth rotate-root-token --supply-token; tusk list repo; TUSK_TOKEN=chosen tusk list repo");
    tusk.fails(&format!("TUSK_TOKEN={old} tusk list repo"), &["corrupted or has expired"]);
    tusk.fails("tusk auth revoke --token chosen", &["cannot revoke the root token"]);
}

#[test]
fn an_upload_that_outlasts_its_token_does_not_land() {
    let tusk = Tusk::serving();
    let token = tusk.ok("tusk create repo r; tusk auth set repo r repoWriter robot:ci; tusk auth get-robot-token ci -q");
    let source = "head -c 40000000 /dev/zero; tusk auth revoke --user robot:ci >&2; echo";
    tusk.fails(
        &format!("({source}) | TUSK_TOKEN={token} tusk put file r@master:/a"),
        &["not authorized"],
    );
    assert_eq!(tusk.ok("tusk list commit r --raw"), "");
}

#[test]
fn logs_and_datums_need_the_inputs_too_and_the_host_needs_an_admin() {
    let tusk = Tusk::with_pipeline(r#"cat "$in"; cp "$in" "$PFS/out""#, "");
    tusk.put("r@master:/a", "private");
    let id = tusk.job("p").id;
    let robot = format!(
        "export TUSK_TOKEN={};",
        tusk.ok("tusk auth set repo p repoOwner robot:ci; tusk auth get-robot-token ci -q")
    );
    tusk.ok(&format!("{robot} tusk inspect job p@{id}"));
    for command in [
        "tusk logs -p p".into(),
        format!("tusk list datum p@{id}"),
        "tusk update pipeline -f spec.yaml".into(),
        format!("tusk delete commit {id}"),
    ] {
        tusk.fails(&format!("{robot} {command}"), &["on repo default/r"]);
    }
    tusk.ok("tusk auth set repo r repoReader robot:ci");
    assert_eq!(tusk.ok(&format!("{robot} tusk logs -p p")), "private");
    tusk.fails(
        &format!("{robot} tusk update pipeline -f spec.yaml"),
        &["only a clusterAdmin may run code on the server's own machine"],
    );
}

#[test]
fn a_workers_token_reaches_only_its_inputs_and_its_output() {
    let tusk = Tusk::with_pipeline(crate::harness::COPY, "");
    tusk.ok("tusk create repo other; echo 1 | tusk put file other@master:/a; echo 1 | tusk put file r@master:/a");
    tusk.ok("tusk auth set cluster repoOwner allClusterUsers");
    tusk.job("p");
    let client = tusk.client();
    let store = client.call(
        client.admin().inspect_cluster(tusk_proto::admin_v2::InspectClusterRequest::default()),
    );
    let subject = (
        store.unwrap().id,
        tusk_pfs::RepoKey::user("default", "p"),
        tusk_pfs::CommitId::parse(&tusk.head("p.spec@master")).unwrap(),
    );
    let worker = format!(
        "export TUSK_TOKEN={};",
        tusk_pps::Key::new(&tusk.ok("cat server/secrets.key")).derive("worker token", &subject)
    );

    tusk.ok(&format!("{worker} tusk get file r@master:/a; tusk get file p@master:/a; echo | tusk put file p@side:/a"));
    assert_eq!(tusk.raw(&format!("{worker} tusk list repo")).len(), 2);
    for command in [
        "get file other@master:/a",
        "delete file r@master:/a",
        "stop pipeline p",
        "update pipeline -f spec.yaml",
        "create repo x",
        "auth get-robot-token x",
    ] {
        tusk.fails(&format!("{worker} tusk {command}"), &["pipeline:default/p is not authorized"]);
    }
    tusk.ok("tusk stop pipeline p");
    tusk.until(&format!("! ({worker} tusk list repo)"));
}

#[test]
fn a_stopped_pipeline_does_not_reach_a_new_repo_of_its_inputs_name() {
    let tusk = Tusk::with_pipeline(crate::harness::COPY, "");
    let robot = format!("export TUSK_TOKEN={};", tusk.ok("tusk auth get-robot-token -q ann"));
    tusk.ok("tusk auth set repo p repoWriter robot:ann; tusk auth set repo r repoReader robot:ann");
    tusk.ok(&format!("{robot} tusk stop pipeline p; tusk start pipeline p; tusk stop pipeline p"));
    tusk.ok("tusk delete repo r; tusk create repo r");
    tusk.fails(&format!("{robot} tusk start pipeline p"), &["not authorized", "default/r"]);
    tusk.fails(&format!("{robot} tusk delete pipeline p --keep-repo"), &["repoOwner"]);
}
