//! GPUs on one machine, which here are only names.

use crate::harness::{Tusk, input, spec};

/// Fails if another process has one of its GPUs, and holds them while the file `hold` is there.
const USE: &str = r#"ids=$(echo $CUDA_VISIBLE_DEVICES | tr , ' '); cd @HERE@; for id in $ids; do mkdir gpu$id; done
while [ -e hold ]; do sleep 0.01; done; sleep 0.1; echo $ids | wc -w >"$PFS/out/${in##*/}$RANK"; for id in $ids; do rmdir gpu$id; done"#;

/// Two servers with the same two GPUs.
fn servers() -> [Tusk; 2] {
    let mut servers = [Tusk::new(), Tusk::new()];
    let locks = servers[0].expand("@HERE@/locks");
    for tusk in &mut servers {
        tusk.env.push(("TUSK_GPU_LOCKS", locks.clone()));
        tusk.serve("--gpus 0,1");
        tusk.ok("tusk create repo r; mkdir d; touch d/a d/b; tusk put file -r r@master:/ -f d");
    }
    servers
}

fn asking(first: &Tusk, name: &str, gpus: u32, more: &str) -> String {
    let more = format!(
        "resource_limits: {{gpu: {{type: nvidia.com/gpu, number: {gpus}}}}}\ndatum_tries: 1\n{more}"
    );
    spec(name, &input("r", "/*"), &first.expand(USE), &more)
}

#[test]
fn two_servers_never_share_a_gpu_and_idle_workers_give_theirs_up() {
    let [one, other] = servers();
    one.write("hold", "");
    one.create(&asking(&one, "p", 1, "parallelism_spec: {constant: 2}"));
    one.until("[ -e gpu0 -a -e gpu1 ]");
    other.create(&asking(&one, "q", 2, ""));
    other.until("tusk list job -p q | grep -q 'waiting for free GPUs'");
    one.ok("rm hold");
    assert_eq!([one.job("p").summary(), other.job("q").summary()], ["success 2 processed"; 2]);
    assert_eq!([one.files("p@master"), other.files("q@master")], ["a=1 b=1", "a=2 b=2"]);

    one.create(&spec(
        "none",
        &input("r", "/"),
        r#"echo "[${CUDA_VISIBLE_DEVICES-all}]" >"$PFS/out/seen""#,
        "",
    ));
    one.job("none");
    assert_eq!(one.files("none@master"), "seen=[]");
    for (gpus, more) in [(3, ""), (1, "gang: 3")] {
        one.write("more.yaml", asking(&one, "more", gpus, more));
        one.fails("tusk apply -f more.yaml", &["needs 3 GPUs, and this server has 2"]);
    }
}

#[test]
fn gangs_that_compete_for_too_few_gpus_take_turns() {
    let servers = servers();
    let specs = ["p", "q"].map(|name| asking(&servers[0], name, 1, "gang: 2")).join("---\n");
    servers.iter().for_each(|tusk| tusk.create(&specs));
    for (tusk, name) in itertools::iproduct!(&servers, ["p", "q"]) {
        assert_eq!(tusk.job(name).summary(), "success 2 processed");
        assert_eq!(tusk.files(&format!("{name}@master")), "a0=1 a1=1 b0=1 b1=1");
    }
}

#[test]
fn a_pipeline_with_more_jobs_to_do_lets_another_go_first() {
    let [one, other] = servers();
    one.write("hold", "");
    one.create(&asking(&one, "p", 2, ""));
    one.until("[ -e gpu0 ]");
    one.ok("for name in c d e; do echo | tusk put file r@master:/$name; done");
    other.create(&asking(&one, "q", 2, ""));
    other.until("tusk list job -p q | grep -q 'waiting for free GPUs'");
    one.ok("rm hold");
    let ends = [other.job("q"), one.job("p")].map(|job| job.info["finished"].to_string());
    assert!(ends[0] < ends[1], "{ends:?}");
}

#[test]
fn a_server_that_is_given_no_gpu_shows_none() {
    let mut tusk = Tusk::new();
    tusk.env.push(("CUDA_VISIBLE_DEVICES", String::new()));
    tusk.serve("");
    tusk.ok("tusk create repo r; echo | tusk put file r@master:/a");
    tusk.create(&spec(
        "p",
        &input("r", "/"),
        r#"echo "[${CUDA_VISIBLE_DEVICES-all}]" >"$PFS/out/seen""#,
        "",
    ));
    tusk.job("p");
    assert_eq!(tusk.files("p@master"), "seen=[]");
}

#[test]
fn servers_that_see_different_gpus_as_index_0_use_both_at_once() {
    let mut servers = [Tusk::new(), Tusk::new()];
    let shared_directory = servers[0].expand("@HERE@");
    for (index, tusk) in servers.iter_mut().enumerate() {
        tusk.write("bin/nvidia-smi", format!("#!/bin/sh\necho '0, GPU-{index}'\n"));
        tusk.ok("chmod +x bin/nvidia-smi");
        tusk.prelude = "PATH=$HOME/bin:$PATH";
        tusk.env.push(("TUSK_GPU_LOCKS", format!("{shared_directory}/locks")));
        tusk.serve("");
        tusk.ok("tusk create repo r; echo | tusk put file r@master:/a");
        let script = format!(
            r#"cd {shared_directory}; touch started{index}
until [ -e started0 -a -e started1 ]; do sleep 0.01; done; echo $CUDA_VISIBLE_DEVICES >"$PFS/out/id""#
        );
        let limits = "resource_limits: {gpu: {type: nvidia.com/gpu, number: 1}}
datum_timeout: 1m
datum_tries: 1";
        tusk.create(&spec("p", &input("r", "/*"), &script, limits));
    }

    for tusk in &servers {
        assert_eq!(tusk.job("p").summary(), "success 1 processed");
        assert_eq!(tusk.files("p@master"), "id=0");
    }
}
