//! What backups and restored stores share with the original: endpoints, credentials and outside effects.

use rustix::process::Signal;

use crate::{
    harness::{COPY, Tusk, input, spec},
    outages::mock_bucket::MockBucket,
};

/// Returns the targets and header values of all requests that `bucket` has received.
fn format_requests(bucket: &MockBucket) -> String {
    format!("{:?}", bucket.list_requests())
}

/// Asserts that `bucket` has received `expected_fragment`, and none of the store's credentials.
#[track_caller]
fn assert_only_backup_credentials(bucket: &MockBucket, expected_fragment: &str) {
    let requests = format_requests(bucket);
    assert!(requests.contains(expected_fragment), "{requests}");
    assert!(!requests.contains("store-key") && !requests.contains("store-token"), "{requests}");
}

#[test]
fn a_backup_goes_to_its_own_endpoint_with_its_own_credentials() {
    let (store_bucket, backup_bucket) = (MockBucket::start(), MockBucket::start());
    let mut tusk = store_bucket.create_tusk();
    tusk.env.extend([
        ("AWS_ENDPOINT_URL_S3", store_bucket.endpoint.clone()),
        ("AWS_SESSION_TOKEN", "store-token".into()),
        ("TUSK_BACKUP_AWS_ENDPOINT_URL", backup_bucket.endpoint.clone()),
        ("TUSK_BACKUP_AWS_ACCESS_KEY_ID", "backup-key".into()),
        ("TUSK_BACKUP_AWS_SECRET_ACCESS_KEY", "backup-secret".into()),
    ]);
    tusk.serve("");

    tusk.ok("tusk create repo r; tusk backup s3://bucket/copy");
    tusk.ok("tusk restore s3://bucket/copy --store s3://bucket/restored");

    assert_only_backup_credentials(&backup_bucket, "backup-key");
    assert!(backup_bucket.get_objects().keys().all(|path| path.starts_with("/bucket/copy/")));
    assert!(store_bucket.get_objects().contains_key("/bucket/restored/tusk.json"));
    assert!(!format_requests(&store_bucket).contains("backup-key"));
}

/// Runs `tusk restore --list` on an empty location with `variables`, and returns its stderr.
fn list_snapshots(tusk: &Tusk, scheme: &str, variables: &str) -> String {
    tusk.fails(&format!("{variables} tusk restore {scheme}://bucket/copy --list"), &[])
}

#[test]
fn a_backups_keys_replace_every_alias_of_the_stores_session_token() {
    for token_variable in ["AWS_SESSION_TOKEN", "AWS_TOKEN"] {
        let bucket = MockBucket::start();
        let variables = format!(
            "{token_variable}=store-token TUSK_BACKUP_AWS_ACCESS_KEY_ID=backup-key TUSK_BACKUP_AWS_SECRET_ACCESS_KEY=x"
        );

        list_snapshots(&bucket.create_tusk(), "s3", &variables);

        assert_only_backup_credentials(&bucket, "backup-key");
    }
}

#[test]
fn a_backup_at_the_stores_endpoint_uses_the_stores_credentials() {
    let bucket = MockBucket::start();
    let variables =
        format!("TUSK_BACKUP_AWS_ENDPOINT={}/ TUSK_BACKUP_AWS_REGION=other", bucket.endpoint);

    list_snapshots(&bucket.create_tusk(), "s3", &variables);

    let requests = format_requests(&bucket);
    assert!(requests.contains("store-key") && requests.contains("/other/s3/"), "{requests}");
}

#[test]
fn a_backup_that_lacks_secrets_of_its_own_is_refused_before_any_request() {
    let (store_bucket, backup_bucket) = (MockBucket::start(), MockBucket::start());
    let tusk = store_bucket.create_tusk();
    let endpoint = format!("TUSK_BACKUP_AWS_ENDPOINT_URL={}", backup_bucket.endpoint);
    let keys = "TUSK_BACKUP_AWS_ACCESS_KEY_ID=backup-key TUSK_BACKUP_AWS_SECRET_ACCESS_KEY=x";
    let encryption = "AWS_SERVER_SIDE_ENCRYPTION=sse-c AWS_SSE_CUSTOMER_KEY_BASE64=c3RvcmU=";

    for (variables, expected_fragment) in [
        (endpoint.clone(), "TUSK_BACKUP_AWS_ACCESS_KEY_ID"),
        ("TUSK_BACKUP_AWS_ACCESS_KEY_ID=backup-key".into(), "TUSK_BACKUP_AWS_SECRET_ACCESS_KEY"),
        (format!("{endpoint} {keys} {encryption}"), "encryption key"),
    ] {
        let stderr = list_snapshots(&tusk, "s3", &variables);
        assert!(stderr.contains(expected_fragment), "{stderr}");
    }

    assert!(store_bucket.list_requests().is_empty() && backup_bucket.list_requests().is_empty());
}

#[test]
fn a_gcs_backups_credentials_replace_the_stores() {
    let (store_bucket, backup_bucket) = (MockBucket::start(), MockBucket::start());
    let tusk = Tusk::on_folder();
    let account =
        r#"{"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true}"#;
    tusk.write("account.json", account);
    let variables = format!(
        "GOOGLE_ALLOW_HTTP=true GOOGLE_BASE_URL={} GOOGLE_BEARER_TOKEN=store-token \
         TUSK_BACKUP_GOOGLE_BASE_URL={} TUSK_BACKUP_GOOGLE_SERVICE_ACCOUNT=account.json",
        store_bucket.endpoint, backup_bucket.endpoint
    );

    list_snapshots(&tusk, "gs", &variables);

    assert_only_backup_credentials(&backup_bucket, "/bucket/copy");
    assert!(store_bucket.list_requests().is_empty());
}

#[test]
fn an_azure_backups_endpoint_and_credentials_replace_the_stores() {
    let (store_bucket, backup_bucket) = (MockBucket::start(), MockBucket::start());
    let variables = format!(
        "AZURE_ALLOW_HTTP=true AZURE_STORAGE_ACCOUNT_NAME=account AZURE_STORAGE_TOKEN=store-token \
         AZURE_STORAGE_USE_EMULATOR=true AZURITE_BLOB_STORAGE_URL={} \
         TUSK_BACKUP_AZURE_ENDPOINT={} TUSK_BACKUP_AZURE_STORAGE_SAS_TOKEN=sig=backup-signature",
        store_bucket.endpoint, backup_bucket.endpoint
    );

    list_snapshots(&Tusk::on_folder(), "az", &variables);

    assert_only_backup_credentials(&backup_bucket, "backup-signature");
    assert!(store_bucket.list_requests().is_empty());
}

/// Restores the backup in the directory `copy` of `original`, and returns a test directory for it.
fn restore_copy(original: &Tusk) -> Tusk {
    let mut restored = Tusk::on_folder();
    restored.env.push(("TUSK_ROOT_TOKEN", "chosen".into()));
    original.ok(&format!("tusk restore copy --store {}", restored.store));
    restored
}

fn get_pipeline_field(tusk: &Tusk, pipeline: &str, field: &str) -> String {
    let info = &tusk.raw(&format!("tusk inspect pipeline {pipeline}"))[0];
    info[field].as_str().unwrap_or_default().into()
}

#[test]
fn pipelines_with_outside_effects_are_restored_stopped_and_say_why() {
    let mut original = Tusk::on_folder();
    original.serve("--allow-folder .");
    original.ok("tusk create repo r; echo '{metadata: {name: db}, stringData: {key: x}}' | tusk create secret");
    let files = input("r", "/");
    let egress = original.expand("egress: {URL: 'file://@HERE@/sent'}");
    let secrets = "  secrets: [{name: db, key: key, env_var: KEY}]";
    let cases = [
        ("sends", spec("sends", &files, COPY, &egress), "has an egress target"),
        (
            "ticks",
            spec("ticks", "{cron: {name: in, spec: '@yearly'}}", COPY, ""),
            "has a cron input",
        ),
        (
            "serves",
            spec("serves", &files, "sleep 1000", "service: {internal_port: 8000}"),
            "is a service",
        ),
        ("spouts", spec("spouts", "null", "sleep 1000", "spout: {}"), "is a spout"),
        ("signs", spec("signs", &files, COPY, secrets), "uses secrets"),
    ];
    for (_, pipeline_spec, _) in &cases {
        original.create(pipeline_spec);
    }
    original.create(&spec("plain", &files, COPY, ""));
    original.ok("tusk backup copy");
    original.stop(Signal::TERM);

    let mut restored = restore_copy(&original);
    restored.serve("");

    for (name, _, expected_effect) in cases {
        assert_eq!(get_pipeline_field(&restored, name, "state"), "PIPELINE_PAUSED", "{name}");
        let reason = get_pipeline_field(&restored, name, "reason");
        assert!(reason.contains(expected_effect), "{reason}");
        assert!(reason.contains(&format!("tusk start pipeline {name}")), "{reason}");
    }
    assert_ne!(get_pipeline_field(&restored, "plain", "state"), "PIPELINE_PAUSED");
}

/// Returns a server whose pipeline `p` has sent `a=new` to the directory `sent`, and a server on a
/// backup that was taken while the job for `a=old` was unfinished.
fn serve_original_and_restored() -> (Tusk, Tusk) {
    let mut original = Tusk::on_folder();
    let flags = original.expand("--allow-folder @HERE@");
    original.serve(&flags);
    original.ok("tusk create repo r; touch go");
    let script = original.expand(&format!("until test -e @HERE@/go; do sleep 0.02; done; {COPY}"));
    let egress = original.expand("egress: {URL: 'file://@HERE@/sent'}");
    original.create(&spec("p", &input("r", "/*"), &script, &egress));
    original.put("r@master:/b", "old");
    original.job("p");
    original.ok("rm go; echo old | tusk put file r@master:/a; tusk backup copy; touch go");
    original.put("r@master:/a", "new");
    original.put("r@master:/b", "new");
    original.job("p");

    let mut restored = restore_copy(&original);
    restored.serve(&flags);
    (original, restored)
}

#[test]
fn a_restored_store_sends_nothing_to_the_live_egress_target() {
    let (original, restored) = serve_original_and_restored();

    restored.job("p").assert_says(&["restored from a backup"]);

    assert_eq!(original.folder("sent"), "a=new b=new");
}

#[test]
fn a_restored_pipeline_sends_its_whole_output_once_it_is_started() {
    let (original, restored) = serve_original_and_restored();

    restored.ok("tusk start pipeline p; tusk wait commit p@master");

    assert_eq!(original.folder("sent"), "a=old b=old");
}

#[test]
fn a_restored_pipeline_that_was_started_is_like_any_other() {
    let (original, mut restored) = serve_original_and_restored();
    restored.ok("tusk start pipeline p; tusk wait commit p@master");

    restored.stop(Signal::TERM);
    restored.serve(&original.expand("--allow-folder @HERE@"));

    assert_ne!(get_pipeline_field(&restored, "p", "state"), "PIPELINE_PAUSED");
    restored.ok("tusk stop pipeline p");
    assert_eq!(get_pipeline_field(&restored, "p", "reason"), "");
}

#[test]
fn a_restore_says_which_pipelines_stay_stopped() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; tusk backup copy");

    let output = tusk.ok("tusk restore copy --store restored 2>&1");

    assert!(output.contains("egress") && output.contains("tusk start pipeline"), "{output}");
}

#[test]
fn a_backup_replaces_a_corrupt_copy_within_thirty_days() {
    let tusk = Tusk::serving();
    tusk.ok("head -c 900000 /dev/urandom >f; tusk create repo r; tusk put file r@master -f f; tusk backup copy");
    tusk.ok("printf rot | dd of=$(ls -S copy/packs/* | head -1) bs=1 seek=1000 conv=notrunc");
    // A snapshot's name is its time in microseconds.
    tusk.ok("mv copy/snapshots/* copy/snapshots/$(printf %016x $((($(date +%s) - 30 * 86400) * 1000000)))");

    tusk.ok("tusk backup copy");

    tusk.ok("tusk restore copy --store restored");
}
