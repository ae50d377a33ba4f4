use tusk_pps::spec;

const BASE: &str =
    "pipeline: {name: p}\ninput: {pfs: {repo: r, glob: /*}}\ntransform: {cmd: [cat]}\n";

fn refusal(text: &str) -> String {
    spec::parse(text).expect_err(text).to_string()
}

#[test]
fn spellings_give_one_spec() {
    let plain = format!("{BASE}datum_timeout: 300s\nparallelism_spec: {{constant: 4}}");
    let other = format!(
        "{BASE}datumTimeout: 5m\nparallelismSpec: {{constant: '4', $schema: x}}\ndatum_tries: 3\nautoscaling: false\negress:"
    );
    assert_eq!(spec::parse(&plain).unwrap()[0].request, spec::parse(&other).unwrap()[0].request);
}

#[test]
fn a_file_holds_documents_and_lists_and_can_share_parts() {
    let list = "- &first {pipeline: {name: a}, input: {pfs: {repo: r, glob: /}}, transform: {cmd: [sleep, 1.10]}}\n- {<<: *first, pipeline: {name: b}}\n";
    let specs = spec::parse(&format!("{list}---\n{BASE}")).unwrap();
    let names: Vec<_> =
        specs.iter().map(|spec| spec.request.pipeline.clone().unwrap().name).collect();
    assert_eq!(names, ["a", "b", "p"]);
    assert_eq!(specs[1].request.transform.clone().unwrap().cmd, ["sleep", "1.10"]);
}

#[test]
fn what_cannot_work_is_refused_with_the_cause() {
    for (more, why) in [
        ("egress: {sql_database: {url: x}}", "SQL egress is not supported"),
        ("tf_job: {}", "not supported"),
        ("determined: {}", "not supported"),
        ("egress: {}", "needs a `URL`"),
        ("spout: {}", "`input`: spouts cannot have it"),
        ("service: {}", "needs an `external_port`"),
        ("service: {external_port: 70000}", "from 1 to 65535"),
        (
            "service: {external_port: 1}\nparallelism_spec: {constant: 2}",
            "services can only be run with a constant parallelism of 1",
        ),
    ] {
        assert!(refusal(&format!("{BASE}{more}")).contains(why), "{more}");
    }
    for (input, why) in [
        ("cron: {name: c}", "Empty spec string"),
        ("cron: {spec: '@daily'}", "input must specify a name"),
        ("cron: {name: c, spec: '* * * * * *'}", "five fields"),
        ("pfs: {repo: r, glob: /, branch: b, trigger: {size: 1K}}", "must name the branch"),
        ("pfs: {repo: r, glob: /, trigger: {size: much}}", "expected a size"),
    ] {
        assert!(
            refusal(&format!(
                "{{pipeline: {{name: p}}, transform: {{cmd: [x]}}, input: {{{input}}}}}"
            ))
            .contains(why),
            "{input}"
        );
    }
}

#[test]
fn mistakes_are_named() {
    let two = "{cross: [{pfs: {repo: r, glob: /}}, {pfs: {repo: r, glob: /}}]}";
    let cases = [
        (String::new(), "it is empty"),
        ("just words".into(), "line 1: syntax error"),
        ("a: [".into(), "syntax error"),
        (format!("{BASE}---\n{BASE}"), "line 5: `pipeline.name`: an earlier spec"),
        (BASE.replace("pipeline:", "Pipeline:"), "did you mean `pipeline`?"),
        (
            BASE.replace("name: p", &format!("name: {}", "p".repeat(53))),
            "2 characters longer than the 51 max",
        ),
        (BASE.replace("[cat]", "cat"), "line 3: `transform.cmd`: syntax error: expected a list"),
        (BASE.replace("[cat]", "[]"), "nothing to run"),
        (
            BASE.replace("[cat]", "[cat], env: {N: [3]}"),
            "`transform.env.N`: the value must be text",
        ),
        (
            BASE.replace("[cat]", "[cat], image: --privileged"),
            "`transform.image`: it is no image's name",
        ),
        (BASE.replace("[cat]", "[cat], secrets: [{name: s, env_var: V}]"), "needs the `key`"),
        (format!("{BASE}resource_limits: {{memory: 512m}}"), "write `M` or `Mi`"),
        (
            format!("{BASE}resource_limits: {{memory: lots}}"),
            "line 4: `resource_limits.memory`: expected a size",
        ),
        (format!("{BASE}resource_limits: {{cpu: NaN}}"), "a number such as"),
        (format!("{BASE}resource_limits: {{gpu: {{number: 1}}}}"), "needs a `type`"),
        (format!("{BASE}tolerations: [{{key: k}}]"), "`EQUAL` or `EXISTS`"),
        (format!("{BASE}tolerations: [{{operator: maybe}}]"), "one of EXISTS, EQUAL"),
        (format!("{BASE}pod_spec: '[]'"), "not a JSON object"),
        (format!("{BASE}idle_timeout: 5s"), "needs `autoscaling: true`"),
        (BASE.replace(", glob: /*", ""), "input must specify a glob"),
        (BASE.replace("repo: r", "repo: out"), "input cannot be named out"),
        (
            BASE.replace("{pfs: {repo: r, glob: /*}}", two),
            "`input.cross[1]`: name \"r\" was used more than once",
        ),
        (BASE.replace("{pfs:", "{union: [{}], pfs:"), "multiple input types set"),
        (format!("{BASE}datum_timeout: 30"), "a duration such as"),
        (format!("{BASE}datum_tries: -1"), "not negative"),
        (format!("{BASE}reprocess_spec: always"), "`until_success` or `every_job`"),
    ];
    for (text, fragment) in cases {
        assert!(refusal(&text).contains(fragment), "{fragment:?} is not in {:?}", refusal(&text));
    }
}

#[test]
fn files_past_the_limits_are_refused() {
    assert!(refusal(&"[".repeat(100_000)).contains("line 1"));
    assert!(refusal(&"- ".repeat(100_000)).contains("deep"));
    let doubling: String =
        (1..60).map(|level| format!("k{level}: &a{level} [*a{0}, *a{0}]\n", level - 1)).collect();
    assert!(refusal(&format!("k0: &a0 x\n{doubling}")).contains("aliases expand"));
}

#[test]
fn sizes_are_read_as_people_write_them() {
    let cases = [
        ("512Mi", 512 << 20, "512Mi"),
        ("256MB", 256_000_000, "256M"),
        ("1.5 GiB", 3 << 29, "1.5Gi"),
        ("2g", 2_000_000_000, "2G"),
        ("10KB", 10_000, "10k"),
        ("1e3", 1000, "1000"),
    ];
    for (written, bytes, text) in cases {
        assert_eq!(written.parse(), Ok(tusk_pfs::Quantity { bytes, text: text.into() }));
    }
    let notes =
        &spec::parse(&format!("{BASE}resource_requests: {{memory: 256MB}}")).unwrap()[0].notes;
    assert_eq!(notes, &["`resource_requests.memory`: 256MB is read as 256M"]);
}

#[test]
fn pod_keys_take_kubernetes_spelling_too() {
    let request = |more: &str| spec::parse(&format!("{BASE}{more}")).unwrap().remove(0).request;
    assert_eq!(
        request(
            "resource_limits: {cpu: 500m}\ntolerations: [{operator: Exists, effect: NoSchedule}]\npod_patch: [{op: add, path: /a, value: {b: 1, c: '1'}}]"
        ),
        request(
            "resource_limits: {cpu: 0.5}\ntolerations: [{operator: EXISTS, effect: 1}]\npod_patch: '[{\"op\":\"add\",\"path\":\"/a\",\"value\":{\"b\":1,\"c\":\"1\"}}]'"
        ),
    );
}
