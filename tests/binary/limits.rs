//! Input past a stated limit is refused, by a client and a server that have little memory and time.

use tonic::{Code, codec::CompressionEncoding};
use tusk_proto::{
    pfs::{CreateRepoRequest, Repo},
    pps::{CreatePipelineRequest, CreatePipelineV2Request, Input},
};

use crate::harness::{COPY, Tusk, input, spec};

/// 1 GiB of address space for data, which counts each thread's stack, and 60 seconds of CPU.
const CAPS: &str = "ulimit -d 1048576; ulimit -t 60";

fn capped(flags: &str) -> Tusk {
    let mut tusk = Tusk::new();
    tusk.prelude = CAPS;
    tusk.serve(flags);
    tusk.ok("tusk create repo r");
    tusk
}

#[test]
fn specs_and_requests_past_the_limits_are_refused() {
    let tusk = capped("");
    let aliases: String =
        (1..60).map(|level| format!("k{level}: &a{level} [*a{0}, *a{0}]\n", level - 1)).collect();
    let leaves = (0..1100)
        .map(|number| format!("{{pfs: {{repo: r, name: n{number}, glob: /}}}},"))
        .collect::<String>();
    let specs = [
        ("#".repeat(5 << 20), "limit of 4 MiB"),
        ("- ".repeat(500_000), "deep"),
        (format!("k0: &a0 x\n{aliases}"), "aliases expand"),
        (spec("p", &input("r", &"a".repeat(5000)), COPY, ""), "at most 4096 bytes"),
        (spec("p", &input("r", &"(".repeat(2000)), COPY, ""), "nest more than 16"),
        (spec("p", &format!("{{union: [{leaves}]}}"), COPY, ""), "at most 1024 inputs"),
    ];
    for (text, fragment) in specs {
        tusk.write("p.yaml", text);
        tusk.fails("tusk apply -f p.yaml", &[fragment]);
    }
    tusk.fails(
        &format!("echo | tusk put file r@master:{}", "/d".repeat(2000)),
        &["longer than 3072 bytes"],
    );
    tusk.fails(&format!("tusk create repo s -d {}", "d".repeat(70_000)), &["at most 64 KiB"]);
    tusk.ok(&format!("echo | tusk put file r@master:/{}", "a".repeat(200)));
    tusk.fails("tusk glob file 'r@master:/*(*(!(b)))c'", &["takes too long"]);

    let client = tusk.client();
    let large = CreateRepoRequest {
        repo: Some(Repo::new("default", "s", "user")),
        description: "d".repeat(100 << 20),
        update: false,
    };
    let nested = (0..200)
        .fold(Input::default(), |input, _| Input { union: vec![input], ..Input::default() });
    let json = CreatePipelineV2Request {
        create_pipeline_request_json: "[".repeat(10 << 20),
        ..Default::default()
    };
    let refusals =
        [
            client.call(client.pfs().create_repo(large.clone())),
            client.call(client.pfs().send_compressed(CompressionEncoding::Gzip).create_repo(large)),
            client.call(client.pps().create_pipeline(CreatePipelineRequest {
                input: Some(nested),
                ..Default::default()
            })),
            client.call(client.pps().create_pipeline_v2(json)).map(drop),
        ];
    let codes = refusals.map(|refusal| refusal.unwrap_err().code().unwrap());
    assert_eq!(
        codes,
        [Code::OutOfRange, Code::ResourceExhausted, Code::Internal, Code::InvalidArgument]
    );
    assert_eq!(tusk.raw("tusk list repo").len(), 1);
}

#[test]
fn too_many_datums_fail_before_any_runs() {
    let tusk = capped("--max-datums 500");
    tusk.ok("mkdir d; seq 600 | split -l1 - d/; tusk put file -r r@master:/ -f d");
    let arm = |name| format!("{{pfs: {{repo: r, name: {name}, glob: /*}}}}");
    let cross = format!("{{cross: [{}]}}", ["a", "b", "c", "d"].map(arm).join(", "));
    for (name, input, count) in
        [("plain", arm("a"), "has 600 datums"), ("crossed", cross, "has 129600000000 datums")]
    {
        tusk.create(&spec(name, &input, "false", ""));
        tusk.job(name).assert_says(&[count, "--max-datums"]);
    }
}

#[test]
fn a_flood_of_log_lines_keeps_its_start_and_its_end() {
    let tusk = capped("");
    tusk.create(&spec(
        "p",
        &input("r", "/*"),
        "echo first; yes $(printf %09999d 0) | head -c 1000000000; echo; echo last",
        "",
    ));
    tusk.put("r@master:/a", "1");
    assert_eq!(tusk.job("p").summary(), "success 1 processed");
    let words = tusk.ok("tusk logs -p p | grep '[a-z]' | cut -c1-36 | sed 's/^[0-9]* //'");
    assert_eq!(
        Vec::from_iter(words.lines()),
        ["first", "the log is over its limit of 64 MiB ", "bytes of the log were left", "last"]
    );
}
