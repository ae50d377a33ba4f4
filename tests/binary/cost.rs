//! What work costs, in counts that do not depend on the clock.

use std::time::Instant;

use tusk_proto::{
    pfs::Repo,
    v1::{Counters, Piece, SubmitOptions, Target},
};

use crate::harness::{Tusk, input, spec};

const NOTE: &str = r#"read -r text <"$in"; echo "$text" >"$PFS/out/${in##*/}""#;

fn cost(tusk: &Tusk, work: impl FnOnce()) -> Counters {
    let client = tusk.client();
    let count = || client.call(client.tusk().inspect_counters(())).unwrap();
    let before = count();
    work();
    let after = count();
    Counters {
        store_reads: after.store_reads - before.store_reads,
        store_writes: after.store_writes - before.store_writes,
        nodes_read: after.nodes_read - before.nodes_read,
    }
}

/// Puts files named from `f00000` into one directory of the repo `r`.
fn put_many(tusk: &Tusk, count: usize) {
    let client = tusk.client();
    let mut submission = client.submit(SubmitOptions::default(), false, &|_, _| ()).unwrap();
    let commit = Repo::new("default", "r", "user").branch("master").head();
    submission.target(Target { commit: Some(commit), create_repo: true, mirror: None }).unwrap();
    for number in 0..count {
        submission
            .piece(Piece {
                path: format!("f{number:05}"),
                data: format!("{number}\n").into(),
                ..Piece::default()
            })
            .unwrap();
    }
    submission.finish().unwrap();
}

/// A job also logs its progress, at most four times a second: a record, and perhaps two packs.
fn progress_writes(started: Instant) -> u64 {
    3 * (started.elapsed().as_millis() as u64 / 250)
}

#[test]
fn bulk_transfers_make_requests_by_the_byte_and_not_by_the_file() {
    let tusk = Tusk::serving();
    let put = cost(&tusk, || put_many(&tusk, 20_000));
    assert_eq!(
        (put.store_reads, put.store_writes),
        (0, 3),
        "a pack of chunks, one of nodes, and a record"
    );
    let get = cost(&tusk, || _ = tusk.ok("tusk get file -r r@master:/ -o got"));
    assert!(get.store_reads <= 5, "{get:?}");

    let put = cost(&tusk, || {
        _ = tusk.ok("head -c 50000000 /dev/urandom | tusk put file r@master:/large")
    });
    assert_eq!(put.store_writes, 4, "three packs and one record");
    assert_eq!(cost(&tusk, || tusk.put("r@master:/small", "1")).store_writes, 1);
}

#[test]
fn one_changed_file_costs_the_same_among_few_and_many() {
    let keyed = |name, key| format!("{{pfs: {{repo: r, name: {name}, glob: '/(*)', {key}: $1}}}}");
    let shapes = [
        (input("r", "/*"), 120),
        (format!("{{join: [{}, {}]}}", keyed("in", "join_on"), keyed("twin", "join_on")), 300),
        (format!("{{group: [{}]}}", keyed("in", "group_by")), 200),
        (format!("{{cross: [{}, {{pfs: {{repo: r, glob: /f00000}}}}]}}", input("r", "/*")), 200),
    ];
    for (shape, most_nodes) in shapes {
        let [few, many] = [40, 1200].map(|count| {
            let tusk = Tusk::serving();
            put_many(&tusk, count);
            let started = Instant::now();
            let first = cost(&tusk, || {
                tusk.create(&spec("p", &shape, NOTE, "parallelism_spec: {constant: 2}"));
                assert_eq!(tusk.job("p").summary(), format!("success {count} processed"));
            });
            assert!(first.store_writes <= 5 + progress_writes(started), "{first:?}");

            let started = Instant::now();
            let change = cost(&tusk, || {
                tusk.put("r@master:/f00017", "new\n");
                assert_eq!(
                    tusk.job("p").summary(),
                    format!("success 1 processed {} skipped", count - 1)
                );
            });
            assert!(
                change.store_writes <= 2 + progress_writes(started) && change.store_reads <= 40,
                "{change:?}"
            );
            change.nodes_read
        });
        // Thirty times the files is one more level in each map.
        assert!(many <= 2 * few && many <= most_nodes, "{shape}: {few} and {many} nodes");
    }
}
