//! Merges after commits were removed, against a twin repo that keeps all of its commits.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use object_store::memory::InMemory;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tempfile::TempDir;
use tusk_pfs::{
    Changes, Commit, CommitId, CommitRef, Error, MergeOptions, Merged, Pfs, Removal, Repo, RepoKey,
    Result, Retention, Side, Write,
    journal::Order,
    objects::Objects,
    tree::{self, Item},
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

    fn get_reference(&self, branch: &str) -> CommitRef {
        CommitRef { repo: self.key.clone(), name: branch.into() }
    }

    /// Commits `text` at `path`, or a delete of `path` if `text` is `None`.
    fn commit_file(&self, branch: &str, path: &str, text: Option<&str>) -> CommitId {
        let writer = self.pfs.writer();
        let mut changes = Changes::new(&self.pfs, &writer);
        match text {
            Some(text) => {
                changes.write(path, false, false).unwrap();
                changes.data(text.to_owned().into()).unwrap();
            }
            None => changes.delete(path).unwrap(),
        }
        let write = Write::new(self.get_reference(branch), changes.finish().unwrap());
        let (commits, ()) = self.pfs.write(&writer, &[write], |_, _| Ok::<_, Error>(())).unwrap();
        commits[0].key.id
    }

    fn get_head(&self, branch: &str) -> Commit {
        self.pfs.read(|view| view.head(&self.key.branch(branch))).unwrap()
    }

    fn set_head(&self, branch: &str, id: CommitId) {
        let head = self.key.commit(id);
        self.pfs
            .transact(|txn| txn.create_branch(&self.key.branch(branch), Some(&head), &[]))
            .unwrap();
    }

    fn delete_branch(&self, branch: &str) {
        self.pfs.transact(|txn| txn.delete_branch(&self.key.branch(branch), false)).unwrap();
    }

    fn merge_commit(&self, source: CommitId, into: &str) -> Result<Merged> {
        let source = self.pfs.read(|view| view.commit(&self.key.commit(source)))?;
        let options = MergeOptions {
            prefer: Some(Side::Theirs),
            description: String::new(),
            author: String::new(),
        };
        self.pfs.merge(source, &self.key.branch(into), true, &options)
    }

    fn merge_branch(&self, source: &str, into: &str) -> Result<Merged> {
        self.merge_commit(self.get_head(source).key.id, into)
    }

    fn remove_commit(&self, id: CommitId, removal: Removal) -> Result<()> {
        self.pfs.transact(|txn| txn.remove_commits(&[self.key.commit(id)], removal))
    }

    /// Applies a rule of `commit_count` commits, and checks that a dry run predicts the result.
    fn apply_retention(&self, commit_count: u64) -> u64 {
        let retention = Retention { commits: Some(commit_count), days: None };
        self.pfs.transact(|txn| txn.set_retention(&self.key, retention)).unwrap();
        let predicted_count = self.pfs.collect(Effort::DryRun).unwrap().expired_commits;
        let expired_count = self.pfs.collect(Effort::Routine).unwrap().expired_commits;
        assert_eq!(expired_count, predicted_count);
        expired_count
    }

    fn list_commits(&self) -> Vec<Commit> {
        self.pfs.history(&self.key, None, Order::Ascending).try_collect().unwrap()
    }

    fn list_paths(&self, branch: &str) -> Vec<String> {
        let snapshot = self.pfs.snapshot(&self.get_reference(branch)).unwrap();
        let files = tree::files(snapshot.source(), "/", Item::Directory(snapshot.tree));
        files.map(|file| file.unwrap().0).collect()
    }

    fn list_index_keys(&self) -> Vec<String> {
        self.pfs.read(|view| view.keys("merged/")).unwrap()
    }

    /// Removes the merge index, and gives the head of `branch` the list `merged`, as a store
    /// without that index has it.
    fn write_unindexed_head(&self, branch: &str, merged: Vec<CommitId>) {
        let head = Commit { merged, ..self.get_head(branch) };
        self.pfs
            .transact(|txn| {
                let repo = txn.repo(&self.key)?;
                txn.put_repo(&Repo { has_merge_index: false, ..repo });
                txn.put_commit(&head);
                txn.delete_below("merged/")
            })
            .unwrap();
    }
}

#[track_caller]
fn assert_refused(outcome: Result<Merged>) {
    let error = outcome.err().expect("the merge is refused");
    assert!(error.to_string().contains("--no-base"), "{error}");
}

#[derive(Debug, Default)]
struct OutcomeCounts {
    merge_count: u64,
    refusal_count: u64,
    removal_count: u64,
}

/// Makes the same random changes to two repos, and removes commits from only one of them.
fn run_random_history(seed: u64, has_manual_removals: bool, counts: &mut OutcomeCounts) {
    const BRANCHES: [&str; 4] = ["a", "b", "c", "d"];
    let rng = &mut StdRng::seed_from_u64(seed);
    let (pruned, complete) = (TestRepo::new(), TestRepo::new());
    let mut twin_ids = BTreeMap::new();
    for branch in BRANCHES {
        let id = pruned.commit_file(branch, "/0", Some(branch));
        twin_ids.insert(id, complete.commit_file(branch, "/0", Some(branch)));
    }

    for step in 0..120 {
        let branch = *BRANCHES.choose(rng).unwrap();
        let any_id = pruned.list_commits().choose(rng).unwrap().key.id;
        match rng.random_range(0..20) {
            0..8 => {
                let path = format!("/{}", rng.random_range(0..6));
                let text = [None, Some("1"), Some("2")].choose(rng).copied().unwrap();
                let id = pruned.commit_file(branch, &path, text);
                twin_ids.insert(id, complete.commit_file(branch, &path, text));
            }
            8..15 => {
                let other_head_id = pruned.get_head(BRANCHES.choose(rng).unwrap()).key.id;
                let source = if rng.random_bool(0.7) { other_head_id } else { any_id };
                let outcome = pruned.merge_commit(source, branch);
                if has_manual_removals && outcome.is_err() {
                    assert_refused(outcome);
                    counts.refusal_count += 1;
                    continue;
                }
                let actual =
                    outcome.unwrap_or_else(|error| panic!("seed {seed}, step {step}: {error}"));
                let expected = complete.merge_commit(twin_ids[&source], branch).unwrap();
                assert_eq!(
                    (actual.commit.is_some(), &actual.conflicts, pruned.get_head(branch).tree),
                    (
                        expected.commit.is_some(),
                        &expected.conflicts,
                        complete.get_head(branch).tree
                    ),
                    "seed {seed}, step {step}"
                );
                twin_ids.insert(pruned.get_head(branch).key.id, complete.get_head(branch).key.id);
                counts.merge_count += 1;
            }
            // The commits that only the old head leads to are left like those of a deleted branch.
            15 => {
                pruned.set_head(branch, any_id);
                complete.set_head(branch, twin_ids[&any_id]);
            }
            16..19 if has_manual_removals => {
                if BRANCHES.iter().all(|branch| pruned.get_head(branch).key.id != any_id) {
                    let outcome = pruned.remove_commit(any_id, Removal::Squash);
                    outcome.or_else(|_| pruned.remove_commit(any_id, Removal::Drop)).unwrap();
                    counts.removal_count += 1;
                }
            }
            _ => counts.removal_count += pruned.apply_retention(rng.random_range(1..6)),
        }
    }

    pruned.pfs.transact(|txn| txn.delete_repos(std::slice::from_ref(&pruned.key), false)).unwrap();
    assert_eq!(pruned.list_index_keys(), [""; 0], "seed {seed}");
}

#[test]
fn retention_changes_the_result_of_no_merge() {
    let mut counts = OutcomeCounts::default();
    for seed in 0..15 {
        run_random_history(seed, false, &mut counts);
    }
    assert!(counts.merge_count > 400 && counts.removal_count > 400, "{counts:?}");
}

#[test]
fn after_squashes_and_deletes_a_merge_is_right_or_refused() {
    let mut counts = OutcomeCounts::default();
    for seed in 0..20 {
        run_random_history(seed, true, &mut counts);
    }
    assert!(counts.merge_count > 400 && counts.refusal_count > 10, "{counts:?}");
}

#[test]
fn repeated_merges_under_retention_keep_a_bounded_history() {
    let repo = TestRepo::new();
    repo.set_head("side", repo.commit_file("master", "/a", Some("0")));
    for round in 0..100 {
        repo.commit_file("side", "/b", Some(&round.to_string()));
        repo.merge_branch("side", "master").unwrap();
    }

    repo.apply_retention(1);

    assert_eq!(repo.list_commits().len(), 2);
    assert_eq!(repo.get_head("master").merged, [repo.get_head("side").key.id]);
    assert_eq!(repo.list_index_keys().len(), 1);
}

#[test]
fn a_merge_base_expires_after_its_branch_is_deleted() {
    let repo = TestRepo::new();
    repo.set_head("side", repo.commit_file("master", "/a", Some("0")));
    repo.commit_file("side", "/b", Some("0"));
    repo.commit_file("master", "/c", Some("0"));
    assert_eq!(repo.apply_retention(1), 0);

    repo.delete_branch("side");

    assert_eq!(repo.apply_retention(1), 2);
}

/// Returns a repo whose branches `master` and `side` diverged at a commit that was then squashed.
fn create_repo_with_squashed_base() -> TestRepo {
    let repo = TestRepo::new();
    let base_id = repo.commit_file("master", "/a", Some("0"));
    repo.set_head("side", base_id);
    repo.commit_file("side", "/b", Some("0"));
    repo.commit_file("master", "/a", None);
    repo.remove_commit(base_id, Removal::Squash).unwrap();
    repo
}

#[test]
fn a_squashed_base_is_refused_after_many_other_merges_have_expired() {
    let repo = create_repo_with_squashed_base();
    for round in 0..70 {
        repo.set_head("topic", repo.get_head("master").key.id);
        repo.commit_file("topic", "/c", Some(&round.to_string()));
        repo.merge_branch("topic", "master").unwrap();
    }
    repo.apply_retention(1);

    assert_refused(repo.merge_branch("side", "master"));
}

#[test]
fn an_unindexed_repo_whose_list_of_ancestors_was_truncated_is_refused() {
    let repo = create_repo_with_squashed_base();
    repo.write_unindexed_head("master", (0..64).map(|_| CommitId::generate()).collect());

    assert_refused(repo.merge_branch("side", "master"));
    repo.commit_file("master", "/c", Some("0"));
    repo.apply_retention(1);
    assert_refused(repo.merge_branch("side", "master"));
}

#[test]
fn an_unindexed_repo_that_lost_the_link_to_a_merged_branch_is_refused() {
    let repo = TestRepo::new();
    repo.set_head("side", repo.commit_file("master", "/a", Some("0")));
    repo.commit_file("side", "/b", Some("0"));
    // The head of master merged a child of the head of side, and that child is gone.
    let removed_id = CommitId::generate();
    repo.commit_file("master", "/c", Some("0"));
    repo.write_unindexed_head("master", vec![removed_id]);
    repo.commit_file("side", "/b", None);

    assert_refused(repo.merge_branch("side", "master"));
}

#[test]
fn an_unindexed_repo_merges_branches_that_diverged_after_its_lost_links() {
    let repo = create_repo_with_squashed_base();
    repo.write_unindexed_head("master", (0..64).map(|_| CommitId::generate()).collect());
    repo.set_head("topic", repo.commit_file("master", "/b", Some("0")));
    repo.commit_file("topic", "/b", None);
    repo.commit_file("master", "/c", Some("0"));
    repo.apply_retention(1);

    repo.merge_branch("topic", "master").unwrap();

    assert_eq!(repo.list_paths("master"), ["/c"]);
}

#[test]
fn retention_keeps_the_base_of_a_merge_that_was_made_without_the_index() {
    let repo = TestRepo::new();
    repo.commit_file("master", "/a", Some("0"));
    let source_id = repo.commit_file("side", "/b", Some("0"));
    repo.merge_branch("side", "master").unwrap();
    repo.write_unindexed_head("master", vec![source_id]);
    repo.commit_file("side", "/b", None);
    repo.apply_retention(1);

    repo.merge_branch("side", "master").unwrap();

    assert_eq!(repo.list_paths("master"), ["/a"]);
}
