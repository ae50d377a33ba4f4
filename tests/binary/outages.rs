//! A bucket that is slow, that fails for a while, or that lacks create-only puts.

pub mod mock_bucket;
mod panics;
mod readiness;

use std::time::{Duration, Instant};

use rustix::process::Signal;

use self::mock_bucket::{Fault, MockBucket};
use crate::harness::Tusk;

/// Returns a server on `bucket` with the repo `r`, whose requests time out after one second.
fn serve_with_short_timeout(bucket: &MockBucket) -> Tusk {
    let mut tusk = bucket.create_tusk();
    tusk.env.push(("AWS_TIMEOUT", "1s".into()));
    tusk.serve("");
    tusk.ok("tusk create repo r");
    tusk
}

/// Restarts the server without its indexes, so that it has only what the bucket has.
fn restart_from_bucket(tusk: &mut Tusk) {
    tusk.stop(Signal::KILL);
    tusk.ok("rm -r server");
    tusk.serve("");
}

fn count_requests(bucket: &MockBucket, method: &str, target_fragment: &str) -> usize {
    bucket.list_requests().iter().filter(|request| request.matches(method, target_fragment)).count()
}

#[test]
fn an_upload_that_takes_longer_than_the_timeout_is_not_interrupted() {
    let bucket = MockBucket::start();
    let tusk = serve_with_short_timeout(&bucket);
    bucket.inject_faults(|request| request.matches("PUT", "/packs/").then_some(Fault::Throttle));

    tusk.ok("head -c 16000000 /dev/urandom >large; tusk put file r@master -f large");

    let pack_count = bucket.get_objects().keys().filter(|path| path.contains("/packs/")).count();
    assert_eq!(count_requests(&bucket, "PUT", "/packs/"), pack_count);
    tusk.ok("tusk get file r@master:/large | cmp - large");
}

#[test]
fn a_download_that_takes_longer_than_the_timeout_is_not_interrupted() {
    let bucket = MockBucket::start();
    let tusk = serve_with_short_timeout(&bucket);
    tusk.ok("head -c 10000000 /dev/urandom >large; tusk put file r@master -f large");
    bucket.inject_faults(|request| request.matches("GET", "/packs/").then_some(Fault::Throttle));

    // A backup reads each pack with one request.
    tusk.ok("tusk backup copy");

    let pack_count = bucket.get_objects().keys().filter(|path| path.contains("/packs/")).count();
    assert_eq!(bucket.get_fault_count(), pack_count);
}

#[test]
fn a_download_that_stalls_is_resumed() {
    let bucket = MockBucket::start();
    let tusk = serve_with_short_timeout(&bucket);
    tusk.ok("head -c 1000000 /dev/urandom >large; tusk put file r@master -f large");
    bucket.inject_one_fault("GET", "/packs/", Fault::HangInResponseBody);

    tusk.ok("tusk get file r@master:/large | cmp - large");

    assert_eq!(bucket.get_fault_count(), 1);
}

#[test]
fn a_put_with_no_response_is_retried_and_commits_once() {
    for target_fragment in ["/journal/", "/packs/"] {
        for fault in [Fault::Hang, Fault::HangAfterApplying] {
            let bucket = MockBucket::start();
            let mut tusk = serve_with_short_timeout(&bucket);
            bucket.inject_one_fault("PUT", target_fragment, fault);

            tusk.ok("head -c 400000 /dev/urandom >data; tusk put file r@master -f data");

            assert_eq!(bucket.get_fault_count(), 1);
            restart_from_bucket(&mut tusk);
            assert_eq!(tusk.raw("tusk list commit r").len(), 1);
            tusk.ok("tusk get file r@master:/data | cmp - data");
        }
    }
}

#[test]
fn a_server_starts_although_its_first_record_gets_no_response() {
    let bucket = MockBucket::start();
    bucket.inject_one_fault("PUT", "/journal/", Fault::HangAfterApplying);

    let tusk = serve_with_short_timeout(&bucket);

    assert_eq!(bucket.get_fault_count(), 1);
    tusk.ok("tusk inspect repo r");
}

#[test]
fn a_retried_journal_put_does_not_overwrite_the_next_server() {
    let bucket = MockBucket::start();
    let mut first = serve_with_short_timeout(&bucket);
    let mut second = bucket.create_tusk();
    second.env.push(("TUSK_ROOT_TOKEN", "chosen".into()));
    second.env.push(("AWS_ACCESS_KEY_ID", "second-key".into()));
    let marker_path = first.path().join("put-started");
    bucket.inject_faults(move |request| {
        let is_first = request.headers["authorization"].contains("store-key");
        if !is_first || !request.matches("PUT", "/journal/") {
            return None;
        }
        std::fs::write(&marker_path, "").unwrap();
        Some(Fault::Hang)
    });
    let mut writer = first.spawn("tusk create repo lost");
    first.until("test -e put-started");

    second.serve("");
    bucket.inject_faults(|_| None);

    assert!(!writer.wait().unwrap().success());
    assert!(!first.wait_for_server());
    restart_from_bucket(&mut second);
    assert_eq!(second.raw("tusk list repo").len(), 1);
}

#[test]
fn a_write_outlasts_ten_seconds_of_503_responses() {
    let bucket = MockBucket::start();
    let tusk = serve_with_short_timeout(&bucket);
    let outage_end = Instant::now() + Duration::from_secs(10);
    bucket.inject_faults(move |_| (Instant::now() < outage_end).then_some(Fault::Unavailable));

    tusk.put("r@master:/a", "1");

    assert_eq!(tusk.files("r@master"), "a=1");
}

#[test]
fn an_idle_server_stops_during_an_outage_without_waiting_for_its_end() {
    let bucket = MockBucket::start();
    let mut tusk = serve_with_short_timeout(&bucket);
    bucket.inject_faults(|_| Some(Fault::Unavailable));
    let started = Instant::now();

    assert!(tusk.stop(Signal::TERM));

    assert!(started.elapsed() < Duration::from_secs(30));
}

const SERVE_BRIEFLY: &str =
    "timeout 20 tusk serve --dir server --listen 127.0.0.1:0 --store s3://bucket/store";

#[test]
fn a_new_store_in_a_bucket_without_create_only_puts_is_refused_and_leaves_nothing() {
    let bucket = MockBucket::start();
    bucket.inject_faults(|_| Some(Fault::IgnoreCondition));

    bucket.create_tusk().fails(SERVE_BRIEFLY, &["ignores create-only puts"]);

    assert!(bucket.get_objects().is_empty());
}

#[test]
fn an_existing_store_in_a_bucket_without_create_only_puts_is_refused_unchanged() {
    let bucket = MockBucket::start();
    let mut tusk = serve_with_short_timeout(&bucket);
    tusk.stop(Signal::TERM);
    let expected_objects = bucket.get_objects();
    bucket.inject_faults(|_| Some(Fault::IgnoreCondition));

    tusk.fails(SERVE_BRIEFLY, &["ignores create-only puts"]);

    assert!(bucket.get_objects() == expected_objects);
}

#[test]
fn a_bucket_without_create_only_puts_takes_a_backup_but_no_restore() {
    let bucket = MockBucket::start();
    bucket.inject_faults(|_| Some(Fault::IgnoreCondition));
    let mut tusk = bucket.create_tusk();
    tusk.store = tusk.expand("@HERE@/server/store");
    tusk.serve("");
    tusk.ok("tusk create repo r; tusk backup s3://bucket/backup");
    let expected_objects = bucket.get_objects();

    tusk.fails(
        "tusk restore s3://bucket/backup --store s3://bucket/new",
        &["ignores create-only puts"],
    );

    assert!(bucket.get_objects() == expected_objects);
}
