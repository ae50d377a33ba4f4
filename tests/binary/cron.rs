//! The ticks that a cron input has missed.

use std::time::{Duration, SystemTime};

use itertools::Itertools;

use crate::harness::{Tusk, spec};

const DAY: Duration = Duration::from_secs(86_400);

/// Writes `p.yaml`, whose cron input has the repo `p_in` and the further `keys`.
fn write_spec(tusk: &Tusk, schedule: &str, keys: &str) {
    let input = format!("{{cron: {{name: in, spec: '{schedule}', {keys}}}}}");
    tusk.write("p.yaml", spec("p", &input, "true", ""));
}

fn format_start(age: Duration) -> String {
    format!("start: {}", humantime::format_rfc3339_seconds(SystemTime::now() - age))
}

fn wait_for_commits(tusk: &Tusk, commit_count: usize) {
    tusk.until(&format!("[ $(tusk list commit p_in --origin user | wc -l) -gt {commit_count} ]"));
}

fn list_ticks(tusk: &Tusk) -> Vec<SystemTime> {
    let files = tusk.raw("tusk list file p_in@master");
    let names = files.iter().map(|info| &info["file"]["path"].as_str().unwrap()[1..]);
    names.map(|name| humantime::parse_rfc3339(name).unwrap()).collect()
}

fn list_intervals(ticks: &[SystemTime]) -> Vec<Duration> {
    ticks.iter().tuple_windows().map(|(first, next)| next.duration_since(*first).unwrap()).collect()
}

#[test]
fn one_commit_has_a_file_for_each_missed_tick() {
    let tusk = Tusk::serving();
    write_spec(&tusk, "0 0 * * *", &format_start(3 * DAY));
    tusk.ok("tusk create pipeline -f p.yaml");
    wait_for_commits(&tusk, 1);
    assert_eq!(list_intervals(&list_ticks(&tusk)), [DAY, DAY]);
    assert_eq!(tusk.job("p").summary(), "success 3 processed");
}

#[test]
fn overwrite_keeps_only_the_last_of_any_number_of_missed_ticks() {
    let tusk = Tusk::serving();
    write_spec(&tusk, "@every 1s", &format!("overwrite: true, {}", format_start(1000 * DAY)));
    tusk.ok("tusk create pipeline -f p.yaml");
    wait_for_commits(&tusk, 1);
    let tick = list_ticks(&tusk).into_iter().exactly_one().unwrap();
    assert!(tick > SystemTime::now() - DAY);
}

#[test]
fn a_start_with_millions_of_missed_ticks_is_refused() {
    let tusk = Tusk::serving();
    write_spec(&tusk, "@every 1s", &format_start(1000 * DAY));
    tusk.fails("tusk create pipeline -f p.yaml", &["more than 100000 ticks", "a later `start`"]);
    assert!(tusk.raw("tusk list repo").is_empty());
}

#[test]
fn an_update_of_a_stopped_pipeline_loses_no_tick() {
    let tusk = Tusk::serving();
    write_spec(&tusk, "@every 1s", "overwrite: false");
    tusk.ok("tusk create pipeline -f p.yaml");
    wait_for_commits(&tusk, 1);
    tusk.ok("tusk stop pipeline p");
    let commit_count = tusk.raw("tusk list commit p_in --origin user").len();

    // Only the clock can make it miss ticks.
    tusk.ok("sleep 2; tusk update pipeline -f p.yaml; tusk start pipeline p");
    wait_for_commits(&tusk, commit_count + 1);
    let intervals = list_intervals(&list_ticks(&tusk));
    assert_eq!(intervals.into_iter().dedup().collect_vec(), [Duration::from_secs(1)]);
}

#[test]
fn a_tick_of_a_stopped_pipeline_is_refused_with_the_remedy() {
    let tusk = Tusk::serving();
    write_spec(&tusk, "@never", "");
    tusk.ok("tusk create pipeline -f p.yaml; tusk stop pipeline p");
    tusk.fails("tusk run cron p", &["is stopped;", "`tusk start pipeline p`"]);
    tusk.ok("tusk start pipeline p; tusk run cron p");
}

#[test]
fn a_tick_after_the_cron_repo_was_deleted_is_refused_with_the_remedy() {
    let tusk = Tusk::serving();
    write_spec(&tusk, "@never", "");
    tusk.ok("tusk create pipeline -f p.yaml; tusk delete repo p_in --force");
    tusk.fails("tusk run cron p", &["p_in"]);
    tusk.ok("tusk create repo p_in");
    tusk.fails("tusk run cron p", &["was deleted", "`tusk update pipeline -f SPEC`"]);
    tusk.ok("tusk update pipeline -f p.yaml; tusk run cron p");
}

#[test]
fn a_local_run_says_that_it_makes_no_ticks() {
    let tusk = Tusk::new();
    write_spec(&tusk, "@daily", "");
    let summary = tusk.ok("tusk run -f p.yaml");
    assert!(summary.contains("`tusk run` makes no ticks"), "{summary}");
}
