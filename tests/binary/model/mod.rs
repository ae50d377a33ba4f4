//! Random histories under random nested inputs. Each job, its plan and its lineage must be what a
//! from-scratch model gives, whatever the projects, the execution mode and the retention.
//!
//! `TUSK_SEEDS=N` runs more seeds.

mod code;
mod inputs;
mod lineage;

use std::collections::BTreeMap;

use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom, seq::IteratorRandom};
use serde_json::{Value, json};
use tusk_client::Client;
use tusk_proto::{
    pfs::{self, CommitState, InspectCommitRequest},
    pps::{InspectJobRequest, Pipeline},
    v1::{
        CollectGarbageRequest, FetchRequest, Piece, SetRetentionRequest, SubmitOptions,
        SubmitResponse, Target,
    },
};

use self::{
    code::{ExecutionMode, build_transform, expected},
    inputs::Input,
    lineage::check_lineage,
};
use crate::harness::Tusk;

/// Each repo's project and name. The first two differ only in their projects.
const REPO_NAMES: [(&str, &str); 3] = [("default", "r0"), ("other", "r0"), ("default", "r1")];
const REPOS: usize = REPO_NAMES.len();
const STEPS: usize = 10;
/// A step that would give more datums than this is not taken, to keep the test quick.
const MAX_DATUMS: usize = 40;

type Files = BTreeMap<String, String>;
type Repos = [Files; REPOS];

fn random_path(rng: &mut StdRng) -> String {
    (0..*[1, 2, 2, 3].choose(rng).unwrap())
        .map(|_| *["/a", "/b", "/c"].choose(rng).unwrap())
        .collect()
}

fn place(files: &mut Files, path: String, text: String) {
    files.retain(|other, _| {
        !other.starts_with(&format!("{path}/")) && !path.starts_with(&format!("{other}/"))
    });
    files.insert(path, text);
}

fn mutate(rng: &mut StdRng, history: &[Repos]) -> Repos {
    let mut repos = history.last().unwrap().clone();
    if rng.random_bool(0.15) {
        return history.choose(rng).unwrap().clone();
    }
    if rng.random_bool(0.7) {
        repos.iter_mut().for_each(|files| files.retain(|_, text| text.len() == 1));
    }
    for _ in 0..rng.random_range(1..=5) {
        let files = &mut repos[rng.random_range(0..REPOS)];
        let text = if rng.random_bool(0.12) {
            ["bad", "file", "folder"].choose(rng)
        } else {
            ["1", "2", "3"].choose(rng)
        }
        .unwrap()
        .to_string();
        match (rng.random_range(0..6), files.keys().choose(rng).cloned()) {
            (0, Some(deleted)) => _ = files.remove(&deleted),
            (1, Some(changed)) => place(files, changed, text),
            (2, Some(renamed)) => files
                .remove(&renamed)
                .into_iter()
                .for_each(|text| place(files, random_path(rng), text)),
            _ => place(files, random_path(rng), text),
        }
    }
    repos
}

/// Commits the difference to all repos at once, perhaps with a spec.
fn submit(
    client: &Client,
    old: &Repos,
    new: &Repos,
    spec: Option<&Value>,
    plan: bool,
) -> SubmitResponse {
    let options = SubmitOptions { mode: 2, dry_run: plan, plan, ..Default::default() };
    let mut submission = client.submit(options, false, &|_, _| ()).unwrap();
    for (repo, (old, new)) in old.iter().zip(new).enumerate() {
        let commit = head(repo);
        submission
            .target(Target { commit: Some(commit), create_repo: true, mirror: None })
            .unwrap();
        old.keys()
            .filter(|path| !new.contains_key(*path))
            .for_each(|path| submission.piece(Piece::delete(path.clone())).unwrap());
        for (path, text) in new.iter().filter(|(path, text)| old.get(*path) != Some(text)) {
            submission
                .piece(Piece {
                    path: path.clone(),
                    data: format!("{text}\n").into(),
                    ..Default::default()
                })
                .unwrap();
        }
    }
    spec.into_iter().for_each(|spec| submission.spec(spec.to_string()).unwrap());
    submission.finish().unwrap()
}

fn head(repo: usize) -> pfs::Commit {
    let (project, name) = REPO_NAMES[repo];
    pfs::Repo::new(project, name, "user").branch("master").head()
}

/// Removes all but the newest commits of the inputs and of `pipeline`, with their jobs and content.
fn expire_history(client: &Client, pipeline: &Pipeline, commit_count: u64) {
    let input_repos = (0..REPOS).map(|repo| head(repo).repo);
    for repo in input_repos.chain([Some(pipeline.output_repo())]) {
        let retention = Some(pfs::Retention { commits: Some(commit_count), days: None });
        client.call(client.tusk().set_retention(SetRetentionRequest { repo, retention })).unwrap();
    }
    client.call(client.tusk().collect_garbage(CollectGarbageRequest::default())).unwrap();
}

/// Returns the number of datums in all jobs. With `expires`, history is removed after random jobs.
fn check_history(client: &Client, seed: u64, mode: ExecutionMode, expires: bool) -> usize {
    let rng = &mut StdRng::seed_from_u64(seed);
    let (name, recovers) = (format!("p{seed}"), rng.random_bool(0.3));
    let pipeline = Pipeline::new("default", &name);
    let (mut history, mut last_good, mut total) = (vec![Repos::default()], Vec::new(), 0);
    let mut input = None;

    for step in 0..STEPS {
        let other = (input.is_none() || rng.random_bool(0.08)).then(|| match mode {
            ExecutionMode::OneShot => Input::generate(rng),
            _ => Input::generate_with_retained_input(rng),
        });
        let repos = mutate(rng, &history);
        let datums = other.as_ref().or(input.as_ref()).unwrap().datums(&repos);
        if datums.len() > MAX_DATUMS {
            continue;
        }
        let spec = other.as_ref().map(|input| {
            let transform = build_transform(mode, input, recovers);
            json!({"pipeline": {"name": name}, "input": input.spec(), "transform": transform, "datum_tries": 1, "parallelism_spec": {"constant": 2}})
        });
        input = other.or(input);
        let [plan, _] = [true, false]
            .map(|plan| submit(client, history.last().unwrap(), &repos, spec.as_ref(), plan));

        let request = InspectCommitRequest {
            commit: Some(pipeline.output_repo().branch("master").head()),
            wait: CommitState::Finished.into(),
        };
        let commit = client.call(client.pfs().inspect_commit(request)).unwrap().commit.unwrap();
        let job = client
            .call(client.pps().inspect_job(InspectJobRequest {
                job: Some(pipeline.job(&commit.id)),
                ..Default::default()
            }))
            .unwrap();
        let messages = client
            .stream(
                client
                    .tusk()
                    .fetch(FetchRequest { commit: Some(commit.clone()), paths: vec!["/".into()] }),
            )
            .unwrap();
        let output = messages
            .flat_map(|message| message.unwrap().pieces)
            .map(|piece| String::from_utf8(piece.data.into()).unwrap())
            .sorted()
            .collect_vec();

        let context = format!(
            "seed {seed}, step {step}: {} over {repos:?}: {}",
            input.as_ref().unwrap().spec(),
            job.reason
        );
        let wanted = expected(&datums, &repos, recovers);
        assert_eq!(
            (job.reason.is_empty(), job.data_total as usize),
            (wanted.is_some(), datums.len()),
            "{context}"
        );
        assert_eq!(
            job.data_processed + job.data_skipped + job.data_failed + job.data_recovered,
            job.data_total,
            "{context}"
        );
        let forecast = plan.forecasts.iter().exactly_one().expect(&context);
        assert_eq!(
            (forecast.to_run, forecast.from_cache + forecast.unchanged),
            ((job.data_total - job.data_skipped) as u64, job.data_skipped as u64),
            "{context}"
        );
        // Expired commits leave gaps in the lineage.
        if !expires && wanted.as_ref().is_some_and(|files| !files.is_empty()) {
            check_lineage(client, &commit, &datums, &repos, &context);
        }
        last_good = wanted.unwrap_or(last_good);
        assert_eq!(output, last_good, "{context}");
        total += datums.len();
        history.push(repos);
        if expires && rng.random_bool(0.5) {
            expire_history(client, &pipeline, rng.random_range(1..=2));
        }
    }
    total
}

/// Checks `default_seed_count` histories, or `TUSK_SEEDS`.
fn check_histories(default_seed_count: u64, mode: ExecutionMode, expires: bool) {
    let tusk = Tusk::serving();
    tusk.ok("tusk create project other");
    let seed_count =
        std::env::var("TUSK_SEEDS").map_or(default_seed_count, |count| count.parse().unwrap());
    let mut datum_count = 0;
    for seed in 0..seed_count {
        datum_count += check_history(&tusk.client(), seed, mode, expires);
        tusk.ok("tusk delete pipeline --all; echo y | tusk delete repo --all -A");
    }
    assert!(
        datum_count > 10 * seed_count as usize,
        "the histories are too thin to test much: {datum_count} datums"
    );
}

#[test]
fn incremental_jobs_equal_a_from_scratch_model() {
    check_histories(60, ExecutionMode::OneShot, false);
}

#[test]
fn jobs_of_a_persistent_process_equal_the_model() {
    check_histories(12, ExecutionMode::Persistent, false);
}

#[test]
fn jobs_of_a_persistent_process_with_declared_inputs_equal_the_model() {
    check_histories(8, ExecutionMode::PersistentWithDeclaredInputs, false);
}

#[test]
fn jobs_after_retention_and_garbage_collection_equal_the_model() {
    check_histories(12, ExecutionMode::OneShot, true);
}
