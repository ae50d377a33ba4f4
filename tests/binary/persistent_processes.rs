//! A persistent process gives each datum the result that a new process would.

use crate::harness::{Tusk, input, spec};

/// Each protocol's spec key, and a loop that sets `$data` and `$model` and calls `process_datum`.
const PROTOCOLS: [(&str, &str); 2] = [
    ("datum_batching", r#"while tusk next datum; do . "$PFS/.env"; process_datum; done"#),
    (
        "datum_stream",
        r#"get_field() { echo "$line" | sed -n "s/.*\"$1\":\"\([^\"]*\)\".*/\1/p"; }
while read -r line; do data=$(get_field data); model=$(get_field model); process_datum; echo ok >"$TUSK_RESULTS"; done <"$TUSK_DATUMS""#,
    ),
];

/// Loads the model for the first datum only, and outputs `DATA-MODEL` with the contents of both.
const LOAD_ONCE: &str = r#"echo >>@HERE@/starts
process_datum() { : "${loaded:=$(cat "$model")}"; echo "$(cat "$data")$loaded" >"$PFS/out/${data##*/}-${model##*/}"; }"#;

const DATA: &str = "{pfs: {repo: data, glob: /*}}";
const MODEL: &str = "{pfs: {repo: model, glob: /*}}";

/// Creates the repos `data` and `model`, in which each file contains its own name.
fn start_server(data_names: &str, model_names: &str) -> Tusk {
    let tusk = Tusk::serving();
    for (repo, names) in [("data", data_names), ("model", model_names)] {
        tusk.ok(&format!(
            "tusk create repo {repo}; mkdir {repo}; for n in {names}; do printf $n >{repo}/$n; done
             tusk put file -r {repo}@master:/ -f {repo}"
        ));
    }
    tusk
}

fn create_pipeline(tusk: &Tusk, inputs: &str, script: &str, key: &str, more: &str) {
    let more = format!("  {key}: true\n{more}\ndatum_tries: 1");
    tusk.create(&spec("p", inputs, &tusk.expand(script), &more));
}

#[track_caller]
fn wait_for_output(tusk: &Tusk) -> String {
    let job = tusk.job("p");
    assert!(job.summary().starts_with("success"), "{}", job.complaint);
    tusk.files("p@master")
}

fn format_expected_output(data_names: &str, model_names: &str) -> String {
    let pairs = itertools::iproduct!(data_names.split(' '), model_names.split(' '));
    pairs.map(|(data, model)| format!("{data}-{model}={data}{model}")).collect::<Vec<_>>().join(" ")
}

fn count_starts(tusk: &Tusk) -> usize {
    tusk.ok("wc -l <starts").trim().parse().unwrap()
}

#[test]
fn models_that_are_added_one_by_one_each_make_their_own_output() {
    for (key, datum_loop) in PROTOCOLS {
        for (data_names, data_input) in [
            ("a b", DATA),
            ("a", "{pfs: {repo: data, glob: /a}}"),
            ("a b", "{union: [{pfs: {repo: data, glob: /a}}, {pfs: {repo: data, glob: /b}}]}"),
        ] {
            let tusk = start_server(data_names, "1");
            let inputs = format!("{{cross: [{MODEL}, {data_input}]}}");
            create_pipeline(&tusk, &inputs, &format!("{LOAD_ONCE}\n{datum_loop}"), key, "");
            for name in ["2", "3", "4", "5"] {
                tusk.put(&format!("model@master:/{name}"), name);
            }
            let expected = format_expected_output(data_names, "1 2 3 4 5");
            assert_eq!(wait_for_output(&tusk), expected, "{key}: {inputs}");
        }
    }
}

#[test]
fn a_model_is_never_reused_for_another_whatever_the_operator() {
    for (key, datum_loop) in PROTOCOLS {
        for inputs in [
            format!("{{cross: [{DATA}, {MODEL}]}}"),
            format!("{{join: [{DATA}, {MODEL}]}}"),
            format!("{{union: [{{cross: [{DATA}, {{cross: [{MODEL}]}}]}}]}}"),
            format!("{{cross: [{DATA}, {{pfs: {{repo: model, glob: /*, lazy: true}}}}]}}"),
        ] {
            let tusk = start_server("a b", "1 2 3");
            create_pipeline(&tusk, &inputs, &format!("{LOAD_ONCE}\n{datum_loop}"), key, "");
            let expected = format_expected_output("a b", "1 2 3");
            assert_eq!(wait_for_output(&tusk), expected, "{key}: {inputs}");
        }
    }
}

#[test]
fn a_model_directory_that_is_partly_read_for_each_datum_is_not_reused() {
    let (key, datum_loop) = PROTOCOLS[0];
    let tusk = start_server("a", "0");
    tusk.ok("tusk delete file model@master:/0
             for n in 1 2 3; do mkdir -p m/$n; printf $n >m/$n/weights; echo >m/$n/config; done
             tusk put file -r model@master:/ -f m");
    let script = r#"process_datum() { cat "$model/config"; : "${loaded:=$(cat "$model/weights")}"
echo "$(cat "$data")$loaded" >"$PFS/out/${data##*/}-${model##*/}"; }"#;
    let inputs = format!("{{cross: [{DATA}, {MODEL}]}}");
    create_pipeline(&tusk, &inputs, &format!("{script}\n{datum_loop}"), key, "");
    assert_eq!(wait_for_output(&tusk), format_expected_output("a", "1 2 3"));

    tusk.put("model@master:/3/weights", "4");
    assert_eq!(wait_for_output(&tusk), "a-1=a1 a-2=a2 a-3=a4");
}

#[test]
fn each_model_is_loaded_once_for_many_data_files() {
    for (key, datum_loop) in PROTOCOLS {
        for (model_names, model_count) in [("1", 1), ("1 2 3", 3)] {
            let tusk = start_server("a b c d e f", model_names);
            let inputs = format!("{{cross: [{DATA}, {MODEL}]}}");
            create_pipeline(&tusk, &inputs, &format!("{LOAD_ONCE}\n{datum_loop}"), key, "");
            assert_eq!(wait_for_output(&tusk), format_expected_output("a b c d e f", model_names));
            assert_eq!(count_starts(&tusk), model_count, "{key}");
        }
    }
}

#[test]
fn streamed_inputs_overrides_the_choice_of_the_largest_operand() {
    let (key, datum_loop) = PROTOCOLS[1];
    let tusk = start_server("a b", "1 2 3");
    let inputs = format!("{{cross: [{DATA}, {MODEL}]}}");
    let script = format!("{LOAD_ONCE}\n{datum_loop}");
    create_pipeline(&tusk, &inputs, &script, key, "  streamed_inputs: [data]");

    assert_eq!(wait_for_output(&tusk), format_expected_output("a b", "1 2 3"));
    assert_eq!(count_starts(&tusk), 3);
}

#[test]
fn streamed_inputs_must_name_inputs_of_a_persistent_process() {
    let tusk = Tusk::new();
    for (more, expected) in [
        ("  datum_stream: true\n  streamed_inputs: [r]", "no input is named r; the inputs are in"),
        ("  streamed_inputs: [in]", "`datum_stream` or `datum_batching`"),
    ] {
        tusk.write("p.yaml", spec("p", &input("r", "/*"), "true", more));
        tusk.fails("tusk validate pipeline -f p.yaml", &["transform.streamed_inputs", expected]);
    }
}

#[test]
fn a_variable_of_an_earlier_datum_is_cleared_by_the_dotenv_file() {
    let (key, datum_loop) = PROTOCOLS[0];
    let tusk = start_server("a b", "a");
    let inputs = "{join: [{pfs: {repo: data, glob: /(*), join_on: $1, outer_join: true}},
                          {pfs: {repo: model, glob: /(*), join_on: $1}}]}";
    let script = r#"process_datum() { echo "${model##*/}" >"$PFS/out/${data##*/}"; }"#;
    create_pipeline(&tusk, inputs, &format!("{script}\n{datum_loop}"), key, "");
    assert_eq!(wait_for_output(&tusk), "a=a b=");
}

/// Runs `body` for each line of `$TUSK_DATUMS`, with `$name` and `$id` set from that line.
fn run_stream(body: &str) -> Tusk {
    let tusk = start_server("a b c d", "1");
    let script = format!(
        r#"exec 3>"$TUSK_RESULTS"; while read -r line; do
name=${{line##*/pfs/data/}}; name=${{name%%\"*}}; id=${{line##*DATUM_ID\":\"}}; id=${{id%%\"*}}
{body}
done <"$TUSK_DATUMS""#
    );
    create_pipeline(&tusk, DATA, &script, "datum_stream", "");
    tusk
}

#[test]
fn a_late_second_answer_fails_its_own_datum() {
    let tusk = run_stream(
        r#"touch "$PFS/out/$name"; echo ok >&3; if [ $name = b ]; then sleep 0.2; echo ok >&3; fi"#,
    );
    let job = tusk.job("p");
    assert_eq!(job.summary(), "failure 3 processed 1 failed");
    job.assert_says(&["data:/b", "more than one line"]);
}

#[test]
fn output_that_is_written_after_the_answer_belongs_to_the_answered_datum() {
    let tusk = run_stream(r#"echo ok >&3; sleep 0.1; echo $name >"$PFS/out/$name""#);
    assert_eq!(wait_for_output(&tusk), "a=a b=b c=c d=d");
}

#[test]
fn an_answer_that_names_another_datum_is_refused() {
    let tusk =
        run_stream(r#"if [ $name = b ]; then id=$previous; fi; previous=$id; echo "ok $id" >&3"#);
    let job = tusk.job("p");
    assert_eq!(job.summary(), "failure 3 processed 1 failed");
    job.assert_says(&["data:/b", "it answered for datum"]);
}

#[test]
fn a_process_that_reads_ahead_is_waited_for() {
    let tusk = start_server("a b c", "1");
    let script = r#"cat "$TUSK_DATUMS" | while read -r line; do
sleep 0.05; cp "$PFS"/data/* "$PFS/out"; echo ok >"$TUSK_RESULTS"; done"#;
    create_pipeline(&tusk, DATA, script, "datum_stream", "");
    assert_eq!(wait_for_output(&tusk), "a=a b=b c=c");
}

#[test]
fn an_answer_without_reading_the_datum_does_not_count() {
    let tusk = start_server("a", "1");
    create_pipeline(&tusk, DATA, r#"echo ok >"$TUSK_RESULTS""#, "datum_stream", "");
    tusk.job("p").assert_says(&["ended without an answer"]);
}

#[test]
fn lines_and_errors_may_be_larger_than_a_pipe() {
    let tusk = start_server("a b", "1");
    let script = r#"while read -r line; do echo "$line" | grep -q 'xxx",'
case $line in *data/a*) seq 100000;; *) echo ok;; esac >"$TUSK_RESULTS"; done <"$TUSK_DATUMS""#;
    let env = format!("  env: {{LONG: {}}}", "x".repeat(70_000));
    create_pipeline(&tusk, DATA, script, "datum_stream", &env);
    assert_eq!(tusk.job("p").summary(), "failure 1 processed 1 failed");
}

#[test]
fn next_datum_from_a_second_process_fails_the_datum() {
    let tusk = start_server("a", "1");
    let script = "tusk next datum; (tusk next datum; true); sleep 60";
    create_pipeline(&tusk, DATA, script, "datum_batching", "");
    tusk.job("p").assert_says(&["NextDatum from two processes"]);
}

#[test]
fn next_datum_from_outside_the_worker_is_refused() {
    let tusk = start_server("a", "1");
    let script = r#"while tusk next datum; do echo $PPS_WORKER_GRPC_PORT >@HERE@/port
until [ -e @HERE@/proceed ]; do sleep 0.02; done; cp "$PFS"/data/* "$PFS/out"; done"#;
    create_pipeline(&tusk, DATA, script, "datum_batching", "");
    tusk.until("[ -s port ]");

    let call =
        "PPS_WORKER_GRPC_PORT=$(cat port) TUSK_BATCHING_TOKEN=other timeout 10 tusk next datum";
    tusk.fails(call, &["only a process that this worker started"]);
    tusk.ok("touch proceed");
    assert_eq!(wait_for_output(&tusk), "a=a");
}

#[cfg(target_os = "linux")]
#[test]
fn next_datum_without_a_token_is_accepted_from_the_code() {
    let tusk = start_server("a b", "1");
    let script =
        r#"unset TUSK_BATCHING_TOKEN; while tusk next datum; do cp "$PFS"/data/* "$PFS/out"; done"#;
    create_pipeline(&tusk, DATA, script, "datum_batching", "");
    assert_eq!(wait_for_output(&tusk), "a=a b=b");
}
