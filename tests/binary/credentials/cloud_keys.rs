//! Who may use the server's cloud credentials, and which hosts receive them.

use super::{create_mock_cluster, create_robot, write_container_spec};
use crate::{
    harness::{Tusk, input, spec},
    outages::mock_bucket::MockBucket,
};

const SESSION_TOKEN: &str = "test-session-token";

/// Gives the server static keys, with `bucket` as their endpoint.
pub fn set_cloud_keys(tusk: &mut Tusk, bucket: &MockBucket) {
    tusk.env.extend(bucket.create_tusk().env.clone());
    tusk.env.push(("AWS_SESSION_TOKEN", SESSION_TOKEN.into()));
}

fn format_minio_url(bucket: &MockBucket, path: &str) -> String {
    bucket.endpoint.replace("http", "minio") + path
}

/// Starts a server with cloud keys and the file `r@master:/a`. Also returns the keys' endpoint, and
/// the login of a robot that may write `r`.
fn start_server(flags: &str) -> (Tusk, MockBucket, String) {
    let mut tusk = create_mock_cluster();
    let bucket = MockBucket::start();
    set_cloud_keys(&mut tusk, &bucket);
    tusk.serve(&format!("--allow-network 127.0.0.1 {flags}"));
    tusk.ok("tusk create repo r; tusk auth set repo r repoWriter robot:ann");
    tusk.put("r@master:/a", "1");
    let login = create_robot(&tusk, "ann");
    (tusk, bucket, login)
}

#[test]
fn a_robot_cannot_import_export_or_egress_with_the_servers_keys() {
    let (tusk, bucket, login) = start_server("");
    for url in ["s3://other/x".into(), format_minio_url(&bucket, "/other/x")] {
        write_container_spec(&tusk, &format!("egress: {{URL: '{url}'}}"));
        for command in [
            format!("get file r@master:/a -o {url}"),
            format!("put file r@master:/b -f {url}"),
            "apply -f p.yaml".into(),
        ] {
            tusk.fails(&format!("{login} tusk {command}"), &["clusterAdmin", "--allow-bucket"]);
        }
    }
    assert!(bucket.list_requests().is_empty());
}

#[test]
fn an_admins_pipeline_token_cannot_export_with_the_servers_keys() {
    let (tusk, bucket, _) = start_server("");
    let script = format!(
        r#"{} get file r@master:/a -o s3://other/x 2>"$PFS/out/error" || true"#,
        crate::harness::get_binary_path().display()
    );
    tusk.create(&spec("p", &input("r", "/*"), &script, ""));
    tusk.job("p");
    assert!(bucket.list_requests().is_empty());
    assert!(tusk.files("p@master").contains("pipeline:default/p is not authorized"));
}

#[test]
fn an_admin_uses_the_servers_keys_at_their_endpoint() {
    let (tusk, bucket, _) = start_server("");
    let url = format_minio_url(&bucket, "/other/out/a");
    tusk.ok(&format!(
        "tusk get file r@master:/a -o s3://other/out; tusk put file r@master:/b -f {url}"
    ));

    assert_eq!(tusk.files("r@master"), "a=1 b=1");
    for request in bucket.list_requests() {
        assert_eq!(request.headers["x-amz-security-token"], SESSION_TOKEN);
    }
}

#[test]
fn allow_bucket_opens_only_its_prefix_to_robots() {
    let (tusk, bucket, login) = start_server("--allow-bucket s3://shared/team");
    write_container_spec(&tusk, "egress: {URL: 's3://shared/team/egress'}");
    tusk.ok(&format!(
        "{login} tusk get file r@master:/a -o s3://shared/team/out
        tusk put file r@master:/b -f s3://shared/team/out/a; tusk apply -f p.yaml"
    ));
    assert_eq!(bucket.get_objects()["/shared/team/out/a"], b"1");

    tusk.fails(
        &format!("{login} tusk put file r@master:/c -f s3://shared/teams"),
        &["--allow-bucket"],
    );
}

#[test]
fn another_minio_host_receives_no_credentials() {
    let (tusk, _, _) = start_server("");
    let other_host = MockBucket::start();
    let url = format_minio_url(&other_host, "/public/x");
    tusk.ok(&format!("tusk get file r@master:/a -o {url}; tusk put file r@master:/b -f {url}/a"));

    assert_eq!(tusk.files("r@master"), "a=1 b=1");
    for request in other_host.list_requests() {
        for name in ["authorization", "x-amz-security-token"] {
            assert!(!request.headers.contains_key(name), "{request:?}");
        }
    }
}
