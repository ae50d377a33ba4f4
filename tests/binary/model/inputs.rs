//! Random nested inputs, and the datums that they have.

use std::collections::BTreeSet;

use itertools::Itertools;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use super::{REPO_NAMES, REPOS, Repos};

/// The input that a persistent process loads only once.
pub const RETAINED_INPUT: &str = "in0";

/// A glob, and what it means: the key of a path that it matches.
type Pattern = (&'static str, fn(&str) -> Option<&str>);

fn names(path: &str) -> Vec<&str> {
    path.split('/').filter(|name| !name.is_empty()).collect()
}

const PATTERNS: [Pattern; 6] = [
    ("/", |path| (path == "/").then_some("")),
    ("/(*)", |path| names(path).into_iter().exactly_one().ok()),
    ("/(*)/*", |path| names(path).into_iter().collect_tuple().map(|(first, _)| first)),
    ("/*/(*)", |path| names(path).into_iter().collect_tuple().map(|(_, second)| second)),
    ("/**(a|b)", |path| names(path).pop().filter(|name| ["a", "b"].contains(name))),
    ("/(!(a))", |path| names(path).into_iter().exactly_one().ok().filter(|name| *name != "a")),
];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub name: String,
    pub repo: usize,
    pub path: String,
    key: String,
    outer: bool,
}

pub enum Input {
    Leaf { name: String, repo: usize, pattern: Pattern, outer: bool },
    Combined(&'static str, Vec<Input>),
}

impl Input {
    pub fn generate(rng: &mut StdRng) -> Self {
        Self::generate_operand(rng, 3, false, &mut 0)
    }

    /// Returns a `cross` of [`RETAINED_INPUT`] with a random input. Either may have more datums.
    pub fn generate_with_retained_input(rng: &mut StdRng) -> Self {
        let repo = rng.random_range(0..REPOS);
        let retained = Self::generate_leaf(rng, RETAINED_INPUT.into(), repo);
        Self::Combined("cross", vec![retained, Self::generate_operand(rng, 1, false, &mut 0)])
    }

    fn generate_leaf(rng: &mut StdRng, name: String, repo: usize) -> Self {
        let pattern = *PATTERNS.choose(rng).unwrap();
        Self::Leaf { name, repo, pattern, outer: rng.random_bool(0.3) }
    }

    fn generate_operand(
        rng: &mut StdRng,
        depth: u32,
        is_in_group: bool,
        name_count: &mut usize,
    ) -> Self {
        if depth == 0 || rng.random_bool(0.2) {
            *name_count += 1;
            let name = format!("in{name_count}");
            // In a group, the files of two inputs with one name could hide each other.
            if !is_in_group && rng.random_bool(0.3) {
                let namesakes = [0, 1].map(|repo| Self::generate_leaf(rng, name.clone(), repo));
                return Self::Combined("union", namesakes.into());
            }
            let repo = rng.random_range(0..REPOS);
            return Self::generate_leaf(rng, name, repo);
        }
        let kind = *["union", "cross", "join", "join", "group"].choose(rng).unwrap();
        let is_in_group = is_in_group || kind == "group";
        let depths = (0..rng.random_range(1..=3)).map(|_| rng.random_range(0..depth)).collect_vec();
        let operands = depths
            .into_iter()
            .map(|depth| Self::generate_operand(rng, depth, is_in_group, name_count));
        Self::Combined(kind, operands.collect())
    }

    pub fn list_names(&self) -> BTreeSet<&str> {
        match self {
            Self::Leaf { name, .. } => [name.as_str()].into(),
            Self::Combined(_, operands) => operands.iter().flat_map(Self::list_names).collect(),
        }
    }

    pub fn spec(&self) -> Value {
        match self {
            Self::Leaf { name, repo, pattern, outer } => {
                let (project, repo) = REPO_NAMES[*repo];
                json!({"pfs": {"name": name, "project": project, "repo": repo, "glob": pattern.0, "join_on": "$1", "group_by": "${1}", "outer_join": outer}})
            }
            Self::Combined(kind, arms) => {
                json!({ *kind: arms.iter().map(Self::spec).collect_vec() })
            }
        }
    }

    pub fn datums(&self, repos: &Repos) -> BTreeSet<Vec<Entry>> {
        let (kind, arms) = match self {
            Self::Leaf { name, repo, pattern, outer } => {
                let paths = repos[*repo].keys().flat_map(|file| {
                    file.match_indices('/').map(|(at, _)| &file[..=at]).chain([file.as_str()])
                });
                let entry = |path: &str| {
                    Some(Entry {
                        name: name.clone(),
                        repo: *repo,
                        path: path.into(),
                        key: pattern.1(path)?.into(),
                        outer: *outer,
                    })
                };
                return paths.filter_map(entry).map(|entry| vec![entry]).collect();
            }
            Self::Combined(kind, arms) => {
                (*kind, arms.iter().map(|arm| arm.datums(repos)).collect_vec())
            }
        };
        let keys: BTreeSet<_> = arms.iter().flatten().flatten().map(|entry| &entry.key).collect();
        let buckets = |key: &String| {
            arms.iter()
                .map(|arm| {
                    arm.iter()
                        .flatten()
                        .filter(|entry| entry.key == *key)
                        .cloned()
                        .collect::<BTreeSet<_>>()
                })
                .collect_vec()
        };
        let joined = |key: &String| {
            let present = buckets(key)
                .into_iter()
                .filter(|bucket| !bucket.is_empty())
                .map(Vec::from_iter)
                .collect_vec();
            let is_whole = present.len() == arms.len();
            present.into_iter().multi_cartesian_product().map(move |datum| {
                datum.into_iter().filter(|entry| is_whole || entry.outer).collect_vec()
            })
        };
        match kind {
            "union" => arms.iter().flatten().cloned().collect(),
            "cross" => arms
                .iter()
                .multi_cartesian_product()
                .map(|parts| parts.into_iter().flatten().cloned().collect())
                .collect(),
            "join" => keys.into_iter().flat_map(joined).filter(|datum| !datum.is_empty()).collect(),
            _ => keys.into_iter().map(|key| buckets(key).into_iter().flatten().collect()).collect(),
        }
    }
}
