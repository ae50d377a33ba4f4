//! The parsers of what users write, on random text. None may panic.
//!
//! `TUSK_SEEDS=N` runs more rounds.

use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tusk_pfs::{
    Changes, CommitRef, Error, Pfs, RepoKey,
    glob::Glob,
    objects::Objects,
    tree::{self, Tree},
};
use tusk_pps::spec;

fn rounds() -> usize {
    std::env::var("TUSK_SEEDS").map_or(5000, |rounds| rounds.parse().unwrap())
}

/// Runs of the words, which spaces divide.
fn texts(words: &str, most: usize) -> impl Iterator<Item = String> {
    let (words, mut rng) = (words.split(' ').collect_vec(), StdRng::seed_from_u64(0));
    (0..rounds()).map(move |_| {
        (0..rng.random_range(0..=most)).map(|_| words.choose(&mut rng).unwrap()).join("")
    })
}

fn open() -> (Pfs, tempfile::TempDir) {
    let (folder, store) =
        (tempfile::tempdir().unwrap(), std::sync::Arc::new(object_store::memory::InMemory::new()));
    (Pfs::open(Objects::new(store).unwrap(), folder.path(), tusk_pps::HOOKS).unwrap(), folder)
}

#[test]
fn a_globs_walk_skips_nothing_that_it_matches() {
    let (pfs, _folder) = open();
    let writer = pfs.writer();
    let mut changes = Changes::new(&pfs, &writer);
    for path in ["/a/a/a/a", "/a/a/b", "/a/b", "/ab", "/b/é", "/b/,/|", "/é-]", "/^"] {
        changes.write(path, false, false).unwrap();
    }
    let root = changes.finish().unwrap().apply(&writer, Tree::default()).unwrap();
    let paths = ["/".into()]
        .into_iter()
        .chain(tree::walk(&writer, "/", root).map(|item| item.unwrap().0))
        .collect_vec();

    for pattern in texts(
        r"a a b é / / / * * ** ? ( ) ) | { , } [ ] ! ^ - @ + \ !( *( [[:alpha:]] $1 $ (a|b) {a,a/b} [!a]",
        7,
    ) {
        let Ok(glob) = Glob::new(&pattern) else { continue };
        let walked = glob
            .changes(&writer, Tree::default(), root)
            .unwrap()
            .map(|change| change.unwrap().path)
            .collect_vec();
        let matching = paths
            .iter()
            .filter(|path| glob.matches(path).unwrap() && (*path != "/" || glob.as_str() == "/"));
        assert_eq!(walked, matching.cloned().collect_vec(), "{pattern}");
        walked.iter().for_each(|path| _ = glob.expand(&pattern, path).unwrap());
    }
}

#[test]
fn a_reference_names_a_commit_or_is_refused() {
    let ((pfs, _folder), repo) = (open(), RepoKey::user("default", "r"));
    pfs.transact(|txn| txn.create_repo(&repo, "")).unwrap();
    let ids = [(); 3].map(|()| {
        pfs.transact(|txn| txn.commit_tree(&repo.branch("m"), Tree::default())).unwrap().key.id
    });
    for name in texts(&format!("m m m {} ^ ^ ~ . 0 1 2 é - + / 18446744073709551615", ids[1]), 5) {
        match pfs.read(|view| view.resolve(&CommitRef { repo: repo.clone(), name: name.clone() })) {
            Ok(commit) => assert!(ids.contains(&commit.key.id)),
            Err(error) => assert!(
                matches!(
                    error,
                    Error::Invalid(_) | Error::BranchNotFound(_) | Error::AncestorNotFound(_)
                ),
                "{name}: {error}"
            ),
        }
    }
}

#[test]
fn a_mangled_spec_is_refused_or_reads_back_the_same() {
    let good = "pipeline: {name: p}\ninput:\n  cross:\n  - pfs: &a {repo: r, glob: /*}\n  - pfs: {<<: *a, name: b}\ntransform:\n  cmd: [sh]\n  env: {N: 1}\ndatum_timeout: 5m\nresource_limits: {cpu: 1, memory: 1Gi}\n";
    let mut rng = StdRng::seed_from_u64(0);
    for noise in texts("\n : - [ ] { } , & *a ! | > ' \" # é 9 999999999999 e . \t --- ~ s", 3) {
        let at = rng.random_range(0..good.len());
        let text =
            [&good[..at], &noise, &good[good.len().min(at + rng.random_range(0..4))..]].concat();
        for spec in spec::parse(&text).unwrap_or_default() {
            assert_eq!(
                spec::parse_request(&spec.written.to_string(), &|_| Default::default())
                    .expect(&text)
                    .request,
                spec.request,
                "{text}"
            );
        }
    }
}
