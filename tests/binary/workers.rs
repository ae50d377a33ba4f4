//! Workers come and go with the backlog, and may fall silent.

use crate::harness::{COPY, Tusk, input, spec};

/// Each datum says which worker has it, and goes on once a line is written to its pipe.
const HELD: &str = r#"name=${in##*/}; echo $PPID >@HERE@/$name.new; mv @HERE@/$name.new @HERE@/$name.worker; read line <@HERE@/$name.go; echo $line >"$PFS/out/$name""#;

fn put_held(tusk: &Tusk, names: &str) {
    tusk.ok(&format!("mkdir d; for f in {names}; do mkfifo $f.go; echo >d/$f; done; tusk put file -r r@master:/ -f d"));
}

fn until_shown(tusk: &Tusk, line: &str) {
    tusk.until(&format!("tusk inspect pipeline p | grep -qx '{line}'"));
}

#[test]
fn workers_follow_the_backlog_up_down_and_to_zero() {
    let tusk = Tusk::with_pipeline(
        HELD,
        "autoscaling: true\nidle_timeout: 0.2s\nparallelism_spec: {constant: 8}",
    );
    until_shown(&tusk, "State: standby");
    put_held(&tusk, "a b c");
    tusk.until("[ -e a.worker -a -e b.worker -a -e c.worker ]");
    until_shown(&tusk, "Workers Available: 3/3");

    tusk.ok("echo 1 >a.go; echo 2 >b.go");
    until_shown(&tusk, "Workers Available: 1/1");
    let busy = tusk.ok("kill -0 $(cat c.worker); cat c.worker");
    tusk.ok("echo 3 >c.go");
    assert_eq!(tusk.job("p").summary(), "success 3 processed");
    assert_eq!((tusk.files("p@master"), tusk.ok("cat c.worker")), ("a=1 b=2 c=3".into(), busy));
    until_shown(&tusk, "State: standby");
    tusk.until("! kill -0 $(cat c.worker) 2>/dev/null");
}

#[test]
fn idle_workers_stay_for_the_next_job() {
    let tusk =
        Tusk::with_pipeline(r#"echo $PPS_POD_NAME >"$PFS/out/${in##*/}""#, "autoscaling: true");
    for file in ["a", "b"] {
        tusk.put(&format!("r@master:/{file}"), "");
        tusk.job("p");
    }
    assert_eq!(tusk.ok("tusk get file p@master:/a"), tusk.ok("tusk get file p@master:/b"));
}

#[test]
fn the_logs_of_a_failed_job_outlive_its_workers() {
    let tusk = Tusk::with_pipeline(
        "echo the last words; false",
        "autoscaling: true\nidle_timeout: 0s\ndatum_tries: 1",
    );
    tusk.put("r@master:/a", "");
    let job = tusk.job("p");
    until_shown(&tusk, "State: standby");
    assert_eq!(tusk.ok(&format!("tusk logs -j p@{}", job.id)), "the last words");
}

#[test]
fn a_silent_worker_is_replaced() {
    let tusk = Tusk::with_pipeline(HELD, "");
    put_held(&tusk, "a");
    tusk.until("[ -e a.worker ]");
    tusk.ok("mv a.worker first; kill -STOP $(cat first)");
    tusk.until("[ -e a.worker ]");
    tusk.ok("echo second >a.go; ! kill -0 $(cat first) 2>/dev/null");
    assert_eq!(tusk.job("p").summary(), "success 1 processed");
    assert_eq!(tusk.files("p@master"), "a=second");
}

#[test]
fn a_stopped_job_ends_its_code_and_keeps_its_worker() {
    let tusk = Tusk::with_pipeline(&format!("echo $$ >@HERE@/code; {HELD}"), "");
    put_held(&tusk, "a");
    tusk.until("[ -e a.worker ]");
    tusk.ok(&format!("mv a.worker first; tusk stop job p@{}", tusk.head("p@master")));
    tusk.until("! kill -0 $(cat code) 2>/dev/null");
    tusk.put("r@master:/a", "again");
    tusk.ok("echo done >a.go");
    assert_eq!(tusk.job("p").summary(), "success 1 processed");
    assert_eq!(tusk.ok("cat a.worker"), tusk.ok("cat first"));
}

#[test]
fn code_goes_on_while_the_server_is_suspended_for_longer_than_a_worker_waits() {
    let script = format!("echo try >>@HERE@/tries; echo before; {HELD}; echo after");
    let tusk = Tusk::with_pipeline(&script, "");
    put_held(&tusk, "a");
    tusk.until("[ -e a.worker ]");
    tusk.until("tusk logs -p p | grep -q before");
    // Nothing outside shows that the worker has given its session up, so this outlasts its patience.
    let server = "$(cut -d' ' -f4 /proc/$(cat a.worker)/stat)";
    tusk.ok(&format!("kill -STOP {server}; sleep 8; echo done >a.go; kill -CONT {server}"));
    let job = tusk.job("p");
    assert_eq!((tusk.files("p@master"), tusk.ok("cat tries")), ("a=done".into(), "try".into()));
    assert_eq!(tusk.ok(&format!("tusk logs -j p@{}", job.id)), "before\nafter");
}

#[test]
fn keys_for_a_cluster_are_noted_or_refused_on_the_host() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    let with = |more: &str| tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, more));
    with("resource_requests: {cpu: 2}\nscheduling_spec: {node_selector: {disk: ssd}}");
    let said = tusk.ok("tusk apply -f p.yaml 2>&1");
    assert!(said.contains("p: `scheduling_spec` has no effect on the host runner."), "{said}");
    with("pod_spec: {hostNetwork: true}");
    tusk.fails("tusk apply -f p.yaml", &["`pod_spec`", "only the kubernetes runner"]);
    with("  image: python:3.13");
    tusk.fails("tusk apply -f p.yaml", &["Docker or Podman", "--runner host"]);
}

#[test]
fn a_server_for_pods_says_which_flag_it_lacks() {
    let tusk = Tusk::new();
    tusk.fails("tusk serve --runner kubernetes", &["--worker-image"]);
    tusk.fails(
        "tusk serve --runner kubernetes --worker-image tusk:1",
        &["pods cannot reach", "--worker-address"],
    );
    tusk.fails("tusk serve --worker-image tusk:1", &["--runner kubernetes"]);
}

#[test]
fn no_process_outlives_a_server_that_stops_while_deleting_a_pipeline() {
    for signal in [rustix::process::Signal::TERM, rustix::process::Signal::KILL].repeat(5) {
        let script = "echo $$ $PPID >>@HERE@/pids; exec sleep 600";
        let mut tusk = Tusk::with_pipeline(script, "parallelism_spec: {constant: 4}");
        tusk.ok("mkdir d; touch pids d/a d/b d/c d/d; tusk put file -r r@master:/ -f d");
        tusk.until("[ $(wc -l <pids) -eq 4 ]");

        let client = tusk.client();
        let pipeline = tusk_proto::pps::Pipeline { name: "p".into(), ..Default::default() };
        let request = tusk_proto::pps::DeletePipelineRequest {
            pipeline: Some(pipeline),
            ..Default::default()
        };
        client.call(client.pps().delete_pipeline(request)).unwrap();
        tusk.stop(signal);

        // A process that is still there after 10 seconds is killed, and fails the test.
        tusk.ok(r#"pids=$(xargs <pids | tr ' ' ,)
for _ in $(seq 500); do ps -o stat= -p $pids | grep -qv Z || exit 0; sleep 0.02; done
ps -o pid=,stat= -p $pids | while read pid state; do kill -9 $pid; done; exit 1"#);
    }
}
