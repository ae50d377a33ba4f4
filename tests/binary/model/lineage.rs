//! Compares `why` and `impact` with the model's datums.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use tusk_client::Client;
use tusk_proto::{pfs, v1::WhyRequest};

use super::{Repos, head, inputs::Entry};

/// Each datum's own file must lead back to its inputs, and each input forward to those files.
pub fn check_lineage(
    client: &Client,
    output: &pfs::Commit,
    datums: &BTreeSet<Vec<Entry>>,
    repos: &Repos,
    context: &str,
) {
    let request = WhyRequest { file: Some(output.file("/")), fan_in: 0 };
    let mut made = BTreeMap::<String, BTreeSet<_>>::new();
    let mut current = String::new();
    for node in client.stream(client.tusk().why(request)).unwrap().map(Result::unwrap) {
        assert_eq!(node.gap, "", "{context}");
        let path = node.file.unwrap().path;
        match node.depth {
            // The datum's other file would show its inputs only as a repeat.
            1 => current = node.maker.unwrap().datum.unwrap().id,
            2 => _ = made.entry(format!("/{current}")).or_default().insert((node.input, path)),
            _ => {}
        }
    }
    let covers = |input: &str, path: &str| {
        input == path || (input.ends_with('/') && path.starts_with(input))
    };
    let is_bad = |entry: &Entry| {
        repos[entry.repo].iter().any(|(path, text)| text == "bad" && covers(&entry.path, path))
    };
    let good = datums.iter().filter(|datum| !datum.iter().any(is_bad)).collect_vec();
    let inputs = |datum: &[Entry]| -> BTreeSet<_> {
        datum.iter().map(|entry| (entry.name.clone(), entry.path.clone())).collect()
    };
    let wanted = good.iter().map(|datum| inputs(datum)).sorted().collect_vec();
    assert_eq!(made.values().cloned().sorted().collect_vec(), wanted, "{context}");

    for (repo, path) in repos
        .iter()
        .enumerate()
        .flat_map(|(repo, files)| files.keys().map(move |path| (repo, path)))
    {
        let effects = client.stream(client.tusk().impact(head(repo).file(path))).unwrap();
        let found = effects
            .map(|effect| effect.unwrap().file.unwrap().path)
            .filter(|path| !path.starts_with("/x"));
        let wanted = good.iter().filter(|datum| {
            datum.iter().any(|entry| entry.repo == repo && covers(&entry.path, path))
        });
        assert_eq!(
            found.map(|path| made[&path].clone()).sorted().collect_vec(),
            wanted.map(|datum| inputs(datum)).sorted().collect_vec(),
            "the impact of r{repo}:{path}, {context}"
        );
    }
}
