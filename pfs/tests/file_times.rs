//! The time at which each file last changed, against a model that keeps all history.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use object_store::memory::InMemory;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tempfile::TempDir;
use tusk_pfs::{
    ChangeTime, Changes, Commit, CommitRef, Error, MergeOptions, Pfs, Removal, RepoKey, Retention,
    Side, Time, Write, attached_row,
    journal::Order,
    objects::Objects,
    tree::{self, File, Item},
    upkeep::Effort,
};

/// A store with one repo.
struct TestRepo {
    pfs: Pfs,
    key: RepoKey,
    _directory: TempDir,
}

impl TestRepo {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let objects = Objects::new(Arc::new(InMemory::new())).unwrap();
        let pfs = Pfs::open(objects, directory.path(), Default::default()).unwrap();
        let key = RepoKey::user("default", "r");
        pfs.transact(|txn| txn.create_repo(&key, "")).unwrap();
        Self { pfs, key, _directory: directory }
    }

    fn get_reference(&self, name: &str) -> CommitRef {
        CommitRef { repo: self.key.clone(), name: name.into() }
    }

    /// Writes `text` at each of `paths` in one commit, or deletes them if `text` is `None`.
    fn write_files(&self, branch: &str, paths: &[&str], text: Option<&str>) -> Commit {
        let writer = self.pfs.writer();
        let mut changes = Changes::new(&self.pfs, &writer);
        for path in paths {
            match text {
                Some(text) => {
                    changes.write(path, false, false).unwrap();
                    changes.data(text.to_owned().into()).unwrap();
                }
                None => changes.delete(path).unwrap(),
            }
        }
        let write = Write::new(self.get_reference(branch), changes.finish().unwrap());
        self.pfs.write(&writer, &[write], |_, _| Ok::<_, Error>(())).unwrap().0.remove(0)
    }

    fn get_head(&self, branch: &str) -> Commit {
        self.pfs.read(|view| view.head(&self.key.branch(branch))).unwrap()
    }

    fn list_files(&self, name: &str) -> BTreeMap<String, File> {
        let snapshot = self.pfs.snapshot(&self.get_reference(name)).unwrap();
        tree::files(snapshot.source(), "/", Item::Directory(snapshot.tree)).try_collect().unwrap()
    }

    fn list_times(&self, name: &str) -> BTreeMap<String, ChangeTime> {
        let snapshot = self.pfs.snapshot(&self.get_reference(name)).unwrap();
        let mut times = self.pfs.load_file_times(&snapshot).unwrap();
        let mut get_time = |(path, file): (String, File)| {
            let time = times.get(&path, file).unwrap();
            (path, time)
        };
        self.list_files(name).into_iter().map(&mut get_time).collect()
    }

    fn apply_retention(&self, commit_count: u64) {
        let retention = Retention { commits: Some(commit_count), days: None };
        self.pfs.transact(|txn| txn.set_retention(&self.key, retention)).unwrap();
        self.pfs.collect(Effort::Thorough).unwrap();
    }
}

fn get_commit_time(commit: &Commit) -> ChangeTime {
    ChangeTime { earliest: commit.started, latest: commit.finished }
}

/// Each file of a branch, with the time of the commit that last changed it.
type Model = BTreeMap<String, (File, ChangeTime)>;

fn update_model(model: &mut Model, repo: &TestRepo, branch: &str) {
    let commit_time = get_commit_time(&repo.get_head(branch));
    let files = repo.list_files(branch);
    model.retain(|path, (file, _)| files.get(path) == Some(file));
    for (path, file) in files {
        model.entry(path).or_insert((file, commit_time));
    }
}

fn assert_matches_model(repo: &TestRepo, name: &str, model: &Model, seed: u64) {
    let expected: BTreeMap<_, _> =
        model.iter().map(|(path, (_, time))| (path.clone(), *time)).collect();
    assert_eq!(repo.list_times(name), expected, "seed {seed}, at {name}");
}

#[test]
fn times_match_a_model_through_merges_reverts_and_retention() {
    const BRANCHES: [&str; 2] = ["master", "side"];
    const FILES: [&str; 7] = ["/a", "/b", "/d/a", "/d/b", "/d/e/a", "/d/e/b", "/f/g/a"];
    const DIRECTORIES: [&str; 4] = ["/", "/d/", "/d/e/", "/f/"];
    let options =
        MergeOptions { prefer: Some(Side::Theirs), description: "".into(), author: "".into() };

    for seed in 0..6 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let repo = TestRepo::new();
        let first = repo.write_files("master", &FILES, Some("0"));
        let side = repo.key.branch("side");
        repo.pfs.transact(|txn| txn.create_branch(&side, Some(&first.key), &[])).unwrap();
        let mut models = [Model::new(), Model::new()];
        for (model, branch) in models.iter_mut().zip(BRANCHES) {
            update_model(model, &repo, branch);
        }

        let mut history = Vec::new();
        for _ in 0..150 {
            let branch_index = rng.random_range(0..2);
            let branch = BRANCHES[branch_index];
            let branch_key = repo.key.branch(branch);
            let path = *FILES.choose(rng).unwrap();
            match rng.random_range(0..60) {
                0 => repo.apply_retention(3),
                1..4 => {
                    let source = repo.get_head(BRANCHES[1 - branch_index]);
                    repo.pfs.merge(source, &branch_key, true, &options).unwrap();
                }
                4..7 if !repo.get_head(branch).has_absorbed => {
                    repo.pfs.revert(repo.get_head(branch), &branch_key, &options).unwrap();
                }
                7..11 => _ = repo.write_files(branch, &[DIRECTORIES.choose(rng).unwrap()], None),
                11..16 => _ = repo.write_files(branch, &[path], None),
                _ => _ = repo.write_files(branch, &[path], ["0", "1"].choose(rng).copied()),
            }
            let model = &mut models[branch_index];
            update_model(model, &repo, branch);
            history.push((repo.get_head(branch).key, model.clone()));
            if rng.random_bool(0.05) {
                assert_matches_model(&repo, branch, model, seed);
            }
        }

        for (key, model) in history.iter().rev() {
            if repo.pfs.read(|view| view.find_commit(key)).unwrap().is_some() {
                assert_matches_model(&repo, &key.id.to_string(), model, seed);
            }
        }
    }
}

#[test]
fn each_write_to_an_open_commit_keeps_its_own_time() {
    const FILES: [&str; 5] = ["/a", "/b", "/d/a", "/d/e/a", "/f/g/a"];
    // More files than the edit log takes in one write.
    let many_paths = (0..12).map(|index| format!("/d/many/{index}")).collect_vec();
    let many_paths = many_paths.iter().map(String::as_str).collect_vec();

    for seed in 0..20 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let repo = TestRepo::new();
        let master = repo.key.branch("master");
        let mut intervals = BTreeMap::new();
        let assert_times = |intervals: &BTreeMap<String, (Time, Time)>| {
            let times = repo.list_times("master");
            assert!(times.keys().eq(intervals.keys()), "seed {seed}");
            for (path, time) in times {
                let (before, after) = intervals[&path];
                assert!((before..=after).contains(&time.earliest), "seed {seed}, {path}");
            }
        };

        for commit_index in 0..3 {
            let open = repo.pfs.transact(|txn| txn.start_commit(&master, None, "")).unwrap();
            for write_index in 0..10 {
                let paths = match rng.random_range(0..4) {
                    0 => many_paths.clone(),
                    _ => vec![*FILES.choose(rng).unwrap()],
                };
                if rng.random_bool(0.25) {
                    repo.write_files("master", &paths, None);
                    intervals.retain(|path: &String, _| !paths.contains(&path.as_str()));
                    continue;
                }
                let before = Time::now();
                repo.write_files("master", &paths, Some(&format!("{commit_index}.{write_index}")));
                let after = Time::now();
                intervals.extend(paths.iter().map(|path| (path.to_string(), (before, after))));
                if rng.random_bool(0.3) {
                    assert_times(&intervals);
                }
            }
            repo.pfs.finish_commit(&open.key, "", "").unwrap();
            repo.pfs.collect(Effort::Thorough).unwrap();
            assert_times(&intervals);
        }
        repo.apply_retention(1);
        assert_times(&intervals);
    }
}

#[test]
fn a_long_history_is_indexed_once() {
    let repo = TestRepo::new();
    let first = repo.write_files("master", &["/first"], Some("1"));
    for index in 0..600 {
        repo.write_files("master", &["/counter"], Some(&index.to_string()));
    }
    let count_indexed_commits = || {
        let history = repo.pfs.history(&repo.key, None, Order::Ascending);
        history.filter(|commit| commit.as_ref().unwrap().file_times.is_some()).count()
    };
    assert_eq!(count_indexed_commits(), 0);

    assert_eq!(repo.list_times("master")["/first"], get_commit_time(&first));
    assert!(repo.get_head("master").file_times.is_some());
    assert_eq!(count_indexed_commits(), 3);

    repo.write_files("master", &["/counter"], Some("last"));
    assert_eq!(repo.list_times("master")["/first"], get_commit_time(&first));
    assert_eq!(count_indexed_commits(), 3);
}

#[test]
fn a_new_directory_is_one_index_entry() {
    let repo = TestRepo::new();
    repo.write_files("master", &["/first"], Some("1"));
    let paths = (0..1000).map(|index| format!("/directory/{index}")).collect_vec();
    let commit =
        repo.write_files("master", &paths.iter().map(String::as_str).collect_vec(), Some(""));

    repo.pfs.index_file_times(&commit.key).unwrap();
    assert_eq!(repo.get_head("master").file_times.unwrap().count, 2);
    assert_eq!(repo.list_times("master")["/directory/7"], get_commit_time(&commit));
}

#[test]
fn a_put_time_from_the_released_gateway_outlives_its_unindexed_commit() {
    let repo = TestRepo::new();
    let first = repo.write_files("master", &["/put", "/replaced"], Some("1"));
    let put_time = Time(first.started.0);
    let hash = repo.list_files("master")["/put"].content.hash;
    let row_value = (u64::from_le_bytes(*hash.0.first_chunk().unwrap()), put_time);
    let second = repo.write_files("master", &["/replaced"], Some("2"));
    repo.pfs
        .transact(|txn| {
            for name in ["put/master/put", "put/master/replaced"] {
                txn.put(attached_row(&repo.key, name), &row_value);
            }
            txn.remove_commits(&[first.key], Removal::Squash)
        })
        .unwrap();

    let times = repo.list_times("master");
    assert_eq!(times["/put"].earliest, put_time);
    assert_eq!(times["/replaced"], get_commit_time(&second));
}
