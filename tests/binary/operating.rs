//! What an operator sees and sets: metrics, the server's log, and TLS.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::Value;

use crate::harness::{COPY, Tusk, input, spec};

fn http_get(tusk: &Tusk, path: &str, token: &str) -> String {
    let mut connection = TcpStream::connect(tusk.address.trim_start_matches("grpc://")).unwrap();
    write!(connection, "GET {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
    let mut answer = String::new();
    connection.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn metrics_count_the_work_and_want_a_token() {
    let mut tusk = Tusk::new();
    tusk.env.push(("TUSK_METRICS_TOKEN", "scraper".into()));
    tusk.serve("");
    tusk.ok("tusk create repo r; echo 12345 | tusk put file r@master:/a");
    tusk.create(&spec("p", &input("r", "/*"), COPY, ""));
    tusk.job("p");
    assert!(http_get(&tusk, "/healthz", "").contains("200 OK"));
    assert!(http_get(&tusk, "/metrics", "wrong").contains("401"));
    tusk.fails("TUSK_TOKEN=scraper tusk list repo", &["auth token"]);

    let page = http_get(&tusk, "/metrics", "scraper");
    for line in [
        r#"tusk_datums_total{project="default",pipeline="p",state="processed"} 1"#,
        r#"tusk_worker_bytes_total{project="default",pipeline="p",direction="upload"} 6"#,
        r#"tusk_workers{project="default",pipeline="p",state="connected"} 1"#,
        r#"tusk_pipeline_state{project="default",pipeline="p",state="running"} 1"#,
        r#"tusk_call_seconds_count{method="pfs_v2.API/CreateRepo",code="Ok"} 1"#,
    ] {
        assert!(page.lines().any(|found| found == line), "{line} is not in {page}");
    }
    tusk.ok("tusk delete pipeline p");
    assert!(!http_get(&tusk, "/metrics", "scraper").contains(r#"pipeline="p""#));
}

#[test]
fn the_json_log_has_a_line_for_each_job() {
    let tusk = Tusk::new();
    tusk.write("d/a", "1");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    let log = tusk.ok("tusk run -f p.yaml --in r=d --log-format json 2>&1 >/dev/null");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let ended = lines.iter().find(|line| line["message"] == "job ended").unwrap();
    assert_eq!(
        [&ended["pipeline"], &ended["state"], &ended["processed"]],
        [&"default/p".into(), &"success".into(), &Value::from(1)]
    );
}

fn issue_certificate(tusk: &Tusk, copy: &str) {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    tusk.write("tls.key", issued.signing_key.serialize_pem());
    tusk.write("tls.crt", issued.cert.pem());
    tusk.write(copy, issued.cert.pem());
}

#[test]
fn with_tls_clients_check_the_certificate_and_workers_need_no_setup() {
    let mut tusk = Tusk::new();
    issue_certificate(&tusk, "first.crt");
    tusk.fails(
        "tusk serve --listen 127.0.0.1:0 --tls-cert tls.crt --tls-key tls.crt",
        &["cannot use tls.crt for TLS"],
    );
    tusk.serve("--tls-cert tls.crt --tls-key tls.key");
    tusk.ok("tusk create repo r; echo 1 | tusk put file r@master:/a");
    tusk.create(&spec("p", &input("r", "/*"), COPY, ""));
    assert_eq!(tusk.job("p").summary(), "success 1 processed");
    tusk.fails(
        &format!("PACHD_ADDRESS={} tusk list repo", tusk.address.replace("grpcs", "grpc")),
        &["cannot reach"],
    );

    issue_certificate(&tusk, "renewed.crt");
    tusk.fails("tusk list repo", &["certificate"]);
    tusk.ok(&format!("tusk connect {} --ca renewed.crt; tusk inspect repo r", tusk.address));
}
