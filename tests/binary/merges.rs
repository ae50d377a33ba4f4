//! Merges and reverts, by hand and against a model on random histories.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tusk_client::Client;
use tusk_proto::{
    pfs,
    v1::{FetchRequest, MergeRequest, Piece, Side, SubmitOptions, Target},
};

use crate::harness::{COPY, Tusk};

type Files = BTreeMap<String, String>;

#[derive(Default)]
struct History {
    /// Each commit's files, and its ancestors with itself.
    commits: Vec<(Files, BTreeSet<usize>)>,
}

/// Also returns the paths that both sides changed, which get what `settle` says.
fn three_way(
    [base, ours, theirs]: [&Files; 3],
    settle: impl Fn(&String) -> Option<String>,
) -> (Files, Vec<String>) {
    let (mut files, mut conflicts) = (Files::new(), Vec::new());
    for path in base.keys().chain(ours.keys()).chain(theirs.keys()).sorted().dedup() {
        let text = match [base, ours, theirs].map(|files| files.get(path).cloned()) {
            [base, ours, theirs] if ours == theirs || theirs == base => ours,
            [base, ours, theirs] if ours == base => theirs,
            _ => {
                conflicts.push(path.clone());
                settle(path)
            }
        };
        files.extend(text.map(|text| (path.clone(), text)));
    }
    (files, conflicts)
}

impl History {
    fn add(&mut self, files: Files, parents: &[usize]) -> usize {
        let ancestors = parents.iter().flat_map(|parent| self.commits[*parent].1.clone());
        self.commits.push((files, ancestors.chain([self.commits.len()]).collect()));
        self.commits.len() - 1
    }

    /// The merge of the newest commits that both sets of ancestors have.
    fn base(&self, one: &BTreeSet<usize>, other: &BTreeSet<usize>) -> Files {
        let common = one & other;
        let is_newest = |commit: &&usize| {
            common.iter().all(|other| other == *commit || !self.commits[*other].1.contains(commit))
        };
        let (mut files, mut seen) = (Files::new(), BTreeSet::new());
        for commit in common.iter().rev().filter(is_newest) {
            let (theirs, ancestors) = &self.commits[*commit];
            let marker = |_: &String| Some(format!("{seen:?} or {commit}"));
            files = three_way([&self.base(&seen, ancestors), &files, theirs], marker).0;
            seen.extend(ancestors);
        }
        files
    }
}

fn write(client: &Client, commit: pfs::Commit, piece: Piece) {
    let mut submission = client.submit(SubmitOptions::default(), false, &|_, _| ()).unwrap();
    submission.target(Target { commit: Some(commit), create_repo: true, mirror: None }).unwrap();
    submission.piece(piece).unwrap();
    submission.finish().unwrap();
}

fn read(client: &Client, commit: pfs::Commit) -> Files {
    let request = FetchRequest { commit: Some(commit), paths: vec!["/".into()] };
    let pieces = client
        .stream(client.tusk().fetch(request))
        .unwrap()
        .flat_map(|message| message.unwrap().pieces);
    pieces.map(|piece| (piece.path, String::from_utf8(piece.data.into()).unwrap())).collect()
}

#[test]
fn merges_agree_with_a_model_on_random_histories() {
    let tusk = Tusk::serving();
    let (client, mut outcomes) = (tusk.client(), BTreeMap::new());
    for seed in 0..30 {
        let (rng, mut history) = (&mut StdRng::seed_from_u64(seed), History::default());
        let repo = pfs::Repo::new("default", &format!("r{seed}"), "user");
        // The branches start unrelated. Merges of older commits make them cross.
        let mut branches: [Vec<usize>; 3] = Default::default();
        for step in 0..40 {
            let (into, from) =
                (if step < 3 { step } else { rng.random_range(0..3) }, rng.random_range(0..3));
            let (name, head) = (format!("b{into}"), branches[into].last().copied());
            let mut files = head.map(|head| history.commits[head].0.clone()).unwrap_or_default();
            if step < 3 || into == from || rng.random_bool(0.3) {
                let path = ["/a", "/b", "/d/e", "/d/f"].choose(rng).unwrap().to_string();
                let piece = if rng.random_bool(0.3) && files.remove(&path).is_some() {
                    Piece::delete(path)
                } else {
                    let text = rng.random_range(0..3).to_string();
                    files.insert(path.clone(), text.clone());
                    Piece { path, data: text.into(), ..Default::default() }
                };
                write(&client, repo.branch(&name).head(), piece);
                branches[into].push(history.add(files, head.as_slice()));
                continue;
            }
            let back = rng.random_range(0..branches[from].len().min(3));
            let (head, source) = (head.unwrap(), *branches[from].iter().nth_back(back).unwrap());
            let prefer = *[Side::Neither, Side::Ours, Side::Theirs].choose(rng).unwrap();
            let (ours, theirs) = (&history.commits[head], &history.commits[source]);
            let winner = if prefer == Side::Theirs { &theirs.0 } else { &ours.0 };
            let (wanted, conflicts) =
                three_way([&history.base(&ours.1, &theirs.1), &ours.0, &theirs.0], |path| {
                    winner.get(path).cloned()
                });
            let commits =
                !ours.1.contains(&source) && (conflicts.is_empty() || prefer != Side::Neither);

            let reference = pfs::Commit {
                id: format!("b{from}{}", "^".repeat(back)),
                branch: None,
                ..repo.branch(&name).head()
            };
            let request = MergeRequest {
                source: Some(reference),
                into: name.clone(),
                prefer: prefer.into(),
                ..Default::default()
            };
            let merged = client.call(client.tusk().merge(request)).unwrap();
            *outcomes.entry((commits, conflicts.is_empty())).or_insert(0) += 1;
            assert_eq!(
                (merged.commit.is_some(), merged.conflicts),
                (commits, conflicts),
                "seed {seed}, step {step}"
            );
            if commits {
                files = wanted;
                branches[into].push(history.add(files.clone(), &[head, source]));
            }
            assert_eq!(read(&client, repo.branch(&name).head()), files, "seed {seed}, step {step}");
        }
    }
    assert!(outcomes.len() == 4 && outcomes.values().all(|count| *count > 10), "{outcomes:?}");
}

#[test]
fn a_conflict_changes_nothing_and_a_squashed_base_is_refused() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; for f in a b c; do echo 0 | tusk put file r@master:/$f; done; tusk create branch r@side --head master");
    let base = tusk.head("r@master");
    tusk.ok("tusk delete file r@side:/a; tusk delete file r@side:/b; echo 1 | tusk put file r@side:/b/in; echo 2 | tusk put file r@master:/b");
    let said = tusk.output("tusk merge branch r@side --into master");
    assert!(
        !said.status.success() && String::from_utf8_lossy(&said.stdout).contains("\n  /b\n  /b/in")
    );
    assert_eq!(tusk.files("r@master"), "a=0 b=2 c=0");

    tusk.ok(
        "tusk create branch r@other --head master; tusk merge branch r@side --into other --theirs",
    );
    assert_eq!(tusk.files("r@other"), "b/in=1 c=0");
    tusk.ok(&format!("tusk squash commit r@{base}"));
    tusk.fails("tusk merge branch r@side --into master --ours", &["was squashed", "--no-base"]);
    tusk.ok("tusk merge branch r@side --into master --ours --no-base");
    assert_eq!(tusk.files("r@master"), "a=0 b=2 c=0");
    tusk.fails("tusk merge branch r@nowhere --into master", &["nowhere", "not found"]);
}

#[test]
fn pipelines_follow_a_revert_from_the_cache() {
    let tusk = Tusk::with_pipeline(COPY, "");
    for (path, text) in [("a", "1"), ("a", "2"), ("b", "3")] {
        tusk.put(&format!("r@master:/{path}"), text);
        tusk.job("p");
    }
    tusk.ok("tusk revert commit r@master^");
    assert_eq!(tusk.job("p").summary(), "success 2 skipped");
    assert_eq!(tusk.files("p@master"), "a=1 b=3");
    tusk.fails("tusk revert commit p@master", &["output"]);
}

/// Returns a server whose repo `r` keeps 5 commits, and has one file deleted on each of two branches.
fn serve_diverged_branches() -> Tusk {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r --keep-commits 5
        for name in a b c; do echo 0 | tusk put file r@master:/$name; done
        tusk create branch r@side --head master
        tusk delete file r@side:/a
        tusk delete file r@master:/b");
    tusk
}

#[test]
fn retention_keeps_the_merge_base_of_two_branches() {
    let tusk = serve_diverged_branches();
    tusk.ok("for n in $(seq 6); do echo $n | tusk put file r@master:/c; done; tusk gc");

    tusk.ok("tusk merge branch r@side --into master");

    assert_eq!(tusk.files("r@master"), "c=6");
}

#[test]
fn a_deleted_file_stays_deleted_after_many_other_merges_have_expired() {
    let tusk = serve_diverged_branches();
    tusk.ok("for n in $(seq 70); do
            tusk create branch r@topic --head master
            echo $n | tusk put file r@topic:/c
            tusk merge branch r@topic --into master
        done
        tusk delete branch r@topic
        tusk gc");

    tusk.ok("tusk merge branch r@side --into master --ours");

    assert_eq!(tusk.files("r@master"), "c=70");
}

#[test]
fn deleting_a_merged_commit_keeps_its_parent_as_a_merge_base() {
    let tusk = serve_diverged_branches();
    tusk.put("r@side:/d", "0");
    tusk.put("r@side:/e", "0");
    tusk.ok("tusk merge branch r@side --into master; tusk delete commit r@side");
    tusk.ok("tusk delete file r@side:/d");

    tusk.ok("tusk merge branch r@side --into master");

    assert_eq!(tusk.files("r@master"), "c=0 e=0");
}
