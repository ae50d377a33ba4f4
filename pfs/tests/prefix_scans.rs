//! Prefix scans of journal rows, against a filter over all keys.

use std::{collections::BTreeSet, sync::Arc};

use itertools::Itertools;
use object_store::memory::InMemory;
use tempfile::TempDir;
use tusk_pfs::{
    Error, Pfs,
    journal::{Order, View},
    objects::Objects,
};

/// Characters next to the boundaries of the code space: the surrogates and the last code point.
const ALPHABET: [char; 7] = ['\0', '/', '0', '\u{d7ff}', '\u{e000}', '\u{10fffe}', '\u{10ffff}'];

fn assert_scans_are_exact(view: &View, keys: &BTreeSet<String>) {
    for prefix in keys {
        let expected = keys.iter().filter_map(|key| key.strip_prefix(prefix)).collect_vec();
        assert_eq!(view.keys(prefix).unwrap(), expected, "prefix {prefix:?}");

        for (index, after) in expected.iter().enumerate() {
            let get_next_key = |order| {
                let mut page = view.page::<()>(prefix, Some(after), order, 1).unwrap();
                page.pop().map(|(key, ())| key)
            };
            assert_eq!(get_next_key(Order::Ascending).as_deref(), expected.get(index + 1).copied());
            assert_eq!(
                get_next_key(Order::Descending).as_deref(),
                expected[..index].last().copied()
            );
        }
    }
}

#[test]
fn a_prefix_scan_returns_exactly_the_keys_with_the_prefix() {
    let directory = TempDir::new().unwrap();
    let objects = Objects::new(Arc::new(InMemory::new())).unwrap();
    let pfs = Pfs::open(objects, directory.path(), Default::default()).unwrap();
    let keys: BTreeSet<String> = (0..=3)
        .flat_map(|length| vec![ALPHABET; length].into_iter().multi_cartesian_product())
        .map(|suffix| format!("test{}", String::from_iter(suffix)))
        .collect();

    pfs.transact(|txn| {
        for key in &keys {
            txn.put(key.clone(), &());
        }
        assert_scans_are_exact(txn, &keys);
        Ok::<_, Error>(())
    })
    .unwrap();

    pfs.read(|view| assert_scans_are_exact(view, &keys));
}
