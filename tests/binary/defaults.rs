//! Documents that are empty, or are more than one, where a command takes one value.

use tusk_proto::{
    pfs::Project,
    pps::{SetClusterDefaultsRequest, SetProjectDefaultsRequest},
};

use crate::harness::Tusk;

const LEVELS: [&str; 2] = ["--cluster", "--project default"];
const DEFAULTS: &str = r#"{"create_pipeline_request":{"description":"kept"}}"#;

fn start_server() -> Tusk {
    let tusk = Tusk::serving();
    for level in LEVELS {
        tusk.ok(&format!("echo '{DEFAULTS}' | tusk create defaults {level}"));
    }
    tusk
}

fn assert_defaults_are_unchanged(tusk: &Tusk) {
    for level in LEVELS {
        assert_eq!(tusk.ok(&format!("tusk inspect defaults {level}")), DEFAULTS);
    }
}

#[test]
fn the_cli_refuses_empty_defaults() {
    let tusk = start_server();
    for text in ["", "#oops\n", "---\n", "null", "[]", "create_pipeline_request:\n# a: b\n"] {
        tusk.write("defaults.yaml", text);
        for level in LEVELS {
            let command = format!("tusk update defaults {level} <defaults.yaml");
            tusk.fails(&command, &["the defaults are empty", "tusk delete defaults"]);
        }
    }
    assert_defaults_are_unchanged(&tusk);
}

#[test]
fn the_api_refuses_defaults_that_are_not_a_json_object() {
    let tusk = start_server();
    let client = tusk.client();
    for text in ["", "#oops", "null", "[{}]", "create_pipeline_request: {datum_tries: 1}"] {
        let request =
            SetClusterDefaultsRequest { cluster_defaults_json: text.into(), ..Default::default() };
        assert!(client.call(client.pps().set_cluster_defaults(request)).is_err(), "{text}");
        let request = SetProjectDefaultsRequest {
            project: Some(Project::new("default")),
            project_defaults_json: text.into(),
            ..Default::default()
        };
        assert!(client.call(client.pps().set_project_defaults(request)).is_err(), "{text}");
    }
    assert_defaults_are_unchanged(&tusk);
}

#[test]
fn a_second_document_of_defaults_is_refused() {
    let tusk = start_server();
    tusk.write("defaults.yaml", format!("{{}}\n---\n{DEFAULTS}"));
    tusk.fails("tusk update defaults --cluster -f defaults.yaml", &["line 3", "one document"]);
    assert_defaults_are_unchanged(&tusk);
}

#[test]
fn a_second_secret_in_one_file_is_refused() {
    let tusk = Tusk::serving();
    let secrets =
        ["a", "b"].map(|name| format!("metadata: {{name: {name}}}\nstringData: {{k: v}}\n"));
    tusk.write("secrets.yaml", secrets.join("---\n"));
    tusk.fails("tusk create secret -f secrets.yaml", &["one document"]);
    assert!(tusk.raw("tusk list secret").is_empty());
}

#[test]
fn empty_text_does_not_replace_metadata() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; tusk edit metadata repo r add owner=vision");
    tusk.fails("tusk edit metadata repo r replace ''", &["{}"]);
    assert_eq!(tusk.raw("tusk inspect repo r")[0]["metadata"]["owner"], "vision");
}
