//! Imports and exports time out on inactivity, however long they take in all.

use crate::{
    harness::Tusk,
    outages::mock_bucket::{Fault, MockBucket},
};

/// Starts a server whose requests time out after one second. Also returns the bucket of its own
/// endpoint with its URL, and the same for another host.
fn start_server() -> (Tusk, [(MockBucket, String); 2]) {
    let own_bucket = MockBucket::start();
    let other_bucket = MockBucket::start();
    let other_url = other_bucket.endpoint.replace("http", "minio") + "/data/out";
    let mut tusk = Tusk::on_folder();
    tusk.env = own_bucket.create_tusk().env.clone();
    tusk.env.push(("AWS_TIMEOUT", "1s".into()));
    tusk.serve("--allow-network 127.0.0.1");
    tusk.ok("tusk create repo r");
    (tusk, [(own_bucket, "s3://data/out".into()), (other_bucket, other_url)])
}

#[test]
fn a_slow_export_and_import_transfer_each_object_once() {
    let (tusk, buckets) = start_server();
    // At the throttled rate, a large file takes 1.5 s.
    tusk.ok("mkdir d; head -c 8000000 /dev/urandom >d/a; echo small >d/b; cp d/a d/c");
    tusk.ok("tusk put file -r r@master:/ -f d");

    for (index, (bucket, url)) in buckets.iter().enumerate() {
        bucket.inject_faults(|request| request.target.contains("/out/").then_some(Fault::Throttle));
        tusk.ok(&format!(
            "tusk get file -r r@master:/ -o {url}; tusk put file -r r@copy{index}:/ -f {url}
            tusk get file -r r@copy{index}:/ -o copy{index}; diff -r d copy{index}"
        ));
        assert_eq!(bucket.get_fault_count(), 6, "{url}");
    }
}

#[test]
fn an_export_that_gets_no_response_is_retried() {
    let (tusk, buckets) = start_server();
    tusk.put("r@master:/a", "1");
    for (bucket, url) in buckets {
        bucket.inject_one_fault("PUT", "/out/a", Fault::Hang);
        let start = std::time::Instant::now();
        tusk.ok(&format!("tusk get file r@master:/a -o {url}"));
        assert_eq!(bucket.get_objects()["/data/out/a"], b"1");
        assert!(start.elapsed().as_secs() < 25, "{url} has ignored AWS_TIMEOUT");
    }
}
