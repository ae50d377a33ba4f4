//! A server that signals readiness accepts its root token.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Child,
};

use serde_json::Value;

use super::mock_bucket::{Fault, MockBucket};
use crate::harness::Tusk;

/// A server on a new store, whose root token takes two seconds to become durable.
struct StartingServer {
    tusk: Tusk,
    process: Child,
}

impl StartingServer {
    /// Returns once the server has saved its context, which it does before it stores the token.
    fn spawn() -> Self {
        let bucket = MockBucket::start();
        bucket.inject_one_fault("PUT", "/journal/0000000000000002", Fault::Hang);
        let tusk = bucket.create_tusk();
        let process = tusk.spawn(
            "AWS_TIMEOUT=2s TUSK_ROOT_TOKEN=chosen exec tusk serve --dir server --listen 127.0.0.1:0 --store s3://bucket/store",
        );
        tusk.until("grep -qs chosen config.json");
        Self { tusk, process }
    }

    fn get_address(&self) -> String {
        let config: Value = serde_json::from_str(&self.tusk.ok("cat config.json")).unwrap();
        let address = config["v2"]["contexts"]["local"]["pachd_address"].as_str().unwrap();
        address.trim_start_matches("grpc://").into()
    }
}

impl Drop for StartingServer {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn the_root_token_is_valid_once_the_health_check_succeeds() {
    let server = StartingServer::spawn();
    let mut connection = TcpStream::connect(server.get_address()).unwrap();
    write!(connection, "GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();

    connection.read_to_string(&mut response).unwrap();

    assert!(response.contains("200 OK"), "{response}");
    assert!(server.tusk.ok("tusk auth whoami").contains("pach:root"));
}

#[test]
fn a_saved_context_works_at_once() {
    let server = StartingServer::spawn();

    assert!(server.tusk.ok("tusk auth whoami").contains("pach:root"));
}
