//! Processes that die, and clients that vanish or stall.

use std::{collections::BTreeSet, fs, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{
    harness::{COPY, Tusk},
    upkeep::figure,
};

/// A file's name says how long it is. Each round's names are noted once the server has answered.
const LOAD: &str = r#"for n in $(seq 999); do
    name=$ROUND-$n-$(( n % 3 * 150000 + 10 )); seq -f "$name %g" 99999 | head -c ${name##*-} >load/$name
    tusk put file r@master -f load/$name; echo $name >>acknowledged
    tusk put file scratch@master:/f -f load/$name
done 2>/dev/null"#;

fn workers(tusk: &Tusk) -> Vec<Pid> {
    let threads =
        fs::read_dir(format!("/proc/{}/task", tusk.server_id())).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists
        .flat_map(|list| {
            Vec::from_iter(list.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?)))
        })
        .collect()
}

/// `TUSK_KILLS=N` kills the server so many times.
#[test]
fn kills_at_random_moments_under_load_lose_nothing() {
    const KILLS_PER_STORE: u64 = 10;
    let kills = std::env::var("TUSK_KILLS").map_or(KILLS_PER_STORE, |kills| kills.parse().unwrap());
    let (mut acknowledged, mut worker_kills) = (0, 0);
    for seed in 0..kills / KILLS_PER_STORE {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut tusk =
            Tusk::with_pipeline(COPY, "parallelism_spec: {constant: 2}\ndatum_tries: 20");
        tusk.ok("mkdir load; touch acknowledged; tusk create repo scratch --keep-commits 1");
        for round in 0..KILLS_PER_STORE {
            let loads = [
                tusk.spawn(&format!("ROUND={round}; {LOAD}")),
                tusk.spawn("while tusk gc; do :; done >/dev/null 2>&1"),
            ];
            for _ in 0..2 {
                // The moment is the point here, so this waits for no event.
                std::thread::sleep(Duration::from_millis(rng.random_range(0..200)));
                worker_kills += workers(&tusk)
                    .into_iter()
                    .choose(rng)
                    .map_or(0, |worker| kill_process(worker, Signal::KILL).is_ok().into());
            }
            std::thread::sleep(Duration::from_millis(rng.random_range(0..30)));
            tusk.stop(Signal::KILL);
            loads.into_iter().for_each(|mut load| _ = load.wait().unwrap());
            tusk.ok(if rng.random_bool(0.2) {
                "rm -r server/sled server/pack-index"
            } else {
                "true"
            });
            tusk.serve("");
        }

        assert!(tusk.job("p").summary().starts_with("success"), "seed {seed}");
        tusk.ok("tusk gc; tusk fsck; tusk get file -r r@master:/ -o in; tusk get file -r p@master:/ -o out; diff -r in out");
        tusk.ok("for name in $(ls in); do cmp in/$name load/$name; done");
        let [stored, wanted] = ["ls in", "cat acknowledged"]
            .map(|list| BTreeSet::from_iter(tusk.ok(list).lines().map(String::from)));
        assert!(wanted.is_subset(&stored), "seed {seed}: lost {:?}", wanted.difference(&stored));
        assert_eq!(tusk.ok("tusk list job -p p --state failure,killed --raw"), "", "seed {seed}");
        acknowledged += wanted.len();
    }
    println!(
        "{kills} kills of the server and {worker_kills} of workers, among {acknowledged} acknowledged files"
    );
    assert!(acknowledged > 0);
}

#[test]
fn a_client_that_stalls_or_vanishes_holds_up_nobody_and_leaves_nothing() {
    let mut tusk = Tusk::serving();
    tusk.ok("tusk create repo r; tusk create repo old; head -c 40000000 /dev/urandom >large; tusk put file old@master -f large; mkfifo resume");
    let mut uploader = tusk.spawn(
        "(head -c 50000000 /dev/urandom; touch sent; sleep 600) | tusk put file r@master:/never",
    );
    let mut reader = tusk.spawn("tusk get file old@master:/large | (dd bs=1 count=1 status=none; touch begun; cat resume -) | cmp - large");
    tusk.until("test -e sent -a -e begun");

    tusk.put("r@master:/a", "1");
    assert!(figure(&tusk, "tusk delete repo old; tusk gc", "freed_bytes") < 100_000);
    tusk.ok(": >resume");
    assert!(reader.wait().unwrap().success(), "a read outlives its repo");
    kill_process_group(Pid::from_child(&uploader), Signal::KILL).unwrap();
    uploader.wait().unwrap();
    while tusk.stored_bytes() > 10_000 {
        tusk.ok("tusk gc");
    }

    let mut uploader = tusk.spawn("(head -c 9000000 /dev/zero; touch again; cat resume) | tusk put file r@master:/never 2>/dev/null");
    tusk.until("test -e again");
    assert!(tusk.stop(Signal::TERM));
    tusk.ok(": >resume");
    assert!(!uploader.wait().unwrap().success());
    tusk.serve("");
    assert_eq!(tusk.files("r@master"), "a=1");
}

#[test]
fn a_stalled_server_that_wakes_after_its_records_are_collected_is_still_fenced() {
    let mut first = Tusk::serving();
    first.ok("tusk create repo r");
    let stalled = Pid::from_raw(first.server_id() as i32).unwrap();
    kill_process(stalled, Signal::STOP).unwrap();

    let mut second = Tusk::new();
    second.env.push(("TUSK_ROOT_TOKEN", "chosen".into()));
    second.store.clone_from(&first.store);
    second.serve("");
    second.ok("head -c 900000 /dev/urandom >f; tusk put file r@master -f f; tusk gc; tusk gc");
    kill_process(stalled, Signal::CONT).unwrap();
    assert!(!first.output("tusk gc || tusk create repo late").status.success());
    assert!(!first.wait_for_server());
    second.ok("tusk get file r@master:/f | cmp - f; tusk fsck; ! tusk inspect repo late");
}
