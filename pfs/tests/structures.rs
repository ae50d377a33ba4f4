//! The immutable structures, each against a simple model.

use std::collections::BTreeMap;

use bytes::Bytes;
use itertools::Itertools;
use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;
use tusk_pfs::{
    Changes, Pfs,
    blobs::Writer,
    content,
    glob::Glob,
    map::{self, Editor, Map},
    objects::Objects,
    sorter::Sorter,
    tree::{self, Item, Tree},
};

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

fn open() -> (Pfs, TempDir) {
    let folder = TempDir::new().unwrap();
    let objects = Objects::new(std::sync::Arc::new(object_store::memory::InMemory::new())).unwrap();
    (Pfs::open(objects, folder.path(), Default::default()).unwrap(), folder)
}

fn build(writer: &Writer, rows: &Model) -> Map {
    let mut editor = Editor::new(writer, Map::default()).unwrap();
    rows.iter().for_each(|(key, value)| editor.set(key, Some(value)).unwrap());
    editor.finish().unwrap()
}

#[test]
fn an_edited_map_is_the_one_that_a_fresh_build_gives() {
    let (pfs, _folder) = open();
    for seed in 0..12 {
        let (rng, writer) = (&mut StdRng::seed_from_u64(seed), pfs.writer());
        let (mut map, mut model) = (Map::default(), Model::new());
        for _ in 0..25 {
            // Runs of neighbours, so that whole subtrees come and go, at the ends too.
            let (start, len) = (
                rng.random_range(-500..4000i32),
                *[1, 3, 40, 700, 4500].get(rng.random_range(0..5)).unwrap(),
            );
            let (deletes, value_len) =
                (rng.random_bool(0.45), if len < 50 && rng.random_bool(0.3) { 3000 } else { 3 });
            let edits = (start.max(0)..start + len)
                .map(|key| {
                    (
                        format!("{key:04}").into_bytes(),
                        (!deletes).then(|| vec![rng.random_range(0..2); value_len]),
                    )
                })
                .collect_vec();

            let (old, before) = (map, model.clone());
            let mut editor = Editor::new(&writer, map).unwrap();
            for (key, value) in edits {
                editor.set(&key, value.as_deref()).unwrap();
                match value {
                    Some(value) => model.insert(key, value),
                    None => model.remove(&key),
                };
            }
            map = editor.finish().unwrap();
            assert_eq!(map, build(&writer, &model), "seed {seed}");

            let prefix = &format!("{:04}", start.max(0)).into_bytes()[..rng.random_range(0..5)];
            let within = |rows: &Model| {
                rows.iter()
                    .filter(|(key, _)| key.starts_with(prefix))
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect::<Model>()
            };
            let scanned: Model = map::scan(&writer, map, prefix)
                .map_ok(|row| (row.key.into(), row.value.into()))
                .try_collect()
                .unwrap();
            assert_eq!(map::count(&writer, map, prefix).unwrap(), scanned.len() as u64);
            assert_eq!(scanned, within(&model));
            let changed = within(&before)
                .into_keys()
                .merge(scanned.into_keys())
                .dedup()
                .filter(|key| before.get(key) != model.get(key));
            assert_eq!(
                map::diff(&writer, old, map, prefix)
                    .map(|change| change.unwrap().key().to_vec())
                    .collect_vec(),
                changed.collect_vec()
            );
        }
    }
}

#[test]
fn the_root_hash_of_a_tree_is_pinned() {
    let (pfs, _folder) = open();
    let writer = pfs.writer();
    let mut changes = Changes::new(&pfs, &writer);
    for number in 0..5000 {
        changes.write(&format!("d{}/f{number}", number % 3), number % 7 == 0, false).unwrap();
        changes.data(number.to_string().into()).unwrap();
    }
    let tree = changes.finish().unwrap().apply(&writer, Tree::default()).unwrap();
    assert_eq!(
        (tree.hash.to_string().as_str(), tree.weight),
        ("6addda81d14b600ab9842965b0bce78871372b33eb17455362430bca5a6ba62e", 18890)
    );
}

#[test]
fn a_stream_of_changes_acts_in_order() {
    let (pfs, _folder) = open();
    for seed in 0..200 {
        let (rng, writer) = (&mut StdRng::seed_from_u64(seed), pfs.writer());
        let (mut tree, mut model) = (Tree::default(), BTreeMap::<String, String>::new());
        for _ in 0..3 {
            let (mut changes, stored) = (Changes::new(&pfs, &writer), model.clone());
            for text in (0..12).map(|number| format!("{number},")) {
                let [directory, other] =
                    [(); 2].map(|()| ["/", "/d/", "/d/d/", "/e/"][rng.random_range(0..4)]);
                let (path, append) = (
                    format!("{directory}{}", ["d.txt", "f"][rng.random_range(0..2)]),
                    rng.random(),
                );
                let mut write = |path: String, text: &str| {
                    let old = model.remove(&path).filter(|_| append);
                    model.insert(path, old.unwrap_or_default() + text);
                };
                match rng.random_range(0..8) {
                    0 => changes.delete(&path).map(|()| _ = model.remove(&path)),
                    1 => changes
                        .delete(directory)
                        .map(|()| model.retain(|path, _| !path.starts_with(directory))),
                    2 => {
                        stored
                            .iter()
                            .filter_map(|(path, text)| Some((path.strip_prefix(other)?, text)))
                            .for_each(|(rest, text)| write(format!("{directory}{rest}"), text));
                        changes.copy(
                            directory,
                            Item::Directory(tree::directory(&writer, tree, other).unwrap()),
                            append,
                        )
                    }
                    _ => {
                        write(path.clone(), &text);
                        changes.write(&path, false, append).and_then(|()| changes.data(text.into()))
                    }
                }
                .unwrap();
            }
            tree = changes.finish().unwrap().apply(&writer, tree).unwrap();
            let read = |(path, file): (String, tree::File)| {
                (
                    path,
                    String::from_utf8(content::read_all(&writer, file.content).unwrap().into())
                        .unwrap(),
                )
            };
            let files =
                tree::files(&writer, "/", Item::Directory(tree)).map(Result::unwrap).map(read);
            assert_eq!(files.collect_vec(), model.clone().into_iter().collect_vec(), "seed {seed}");
        }
    }
}

#[test]
fn joined_content_is_the_content_of_the_joined_bytes() {
    let (pfs, _folder) = open();
    let (rng, writer) = (&mut StdRng::seed_from_u64(0), pfs.writer());
    let mut bytes = vec![0; 9 << 20];
    rng.fill_bytes(&mut bytes[..8 << 20]);
    let bytes = Bytes::from(bytes);
    for _ in 0..30 {
        let scale = [100, 300_000, bytes.len()][rng.random_range(0..3)];
        let end = rng.random_range(0..=scale);
        let seam = if rng.random() { rng.random_range(0..=end) } else { end.saturating_sub(5) };
        let [first, second, whole] = [0..seam, seam..end, 0..end]
            .map(|range| content::write_all(&writer, bytes.slice(range)).unwrap());
        assert_eq!(content::concat(&writer, first, second).unwrap(), whole, "{seam} of {end}");
    }
}

#[test]
fn the_sorter_is_stable_across_spills() {
    let folder = TempDir::new().unwrap();
    let rng = &mut StdRng::seed_from_u64(0);
    let pairs =
        (0..30_000u32).map(|number| (rng.random_range(0..5000).to_string(), number)).collect_vec();
    for memory in [100, 70_000, usize::MAX] {
        let mut sorter = Sorter::with_memory(folder.path().into(), memory);
        pairs.iter().for_each(|(key, number)| sorter.push(key.as_bytes(), number).unwrap());
        let sorted = sorter.finish().unwrap();
        let decode = |(key, value): (Bytes, Bytes)| {
            (String::from_utf8(key.into()).unwrap(), tusk_format::decode::<u32>(&value).unwrap())
        };
        assert!(sorted.pairs().map(Result::unwrap).map(decode).eq(pairs.iter().cloned().sorted()));
        assert!(
            sorted
                .latest()
                .map(Result::unwrap)
                .map(decode)
                .eq(pairs.iter().cloned().collect::<BTreeMap<_, _>>())
        );
    }
}

#[test]
fn globs_match_as_pachyderms_do() {
    let (pfs, _folder) = open();
    let writer = pfs.writer();
    let mut changes = Changes::new(&pfs, &writer);
    ["/a.txt", "/d1/x", "/d1/y", "/d2/s/z", "/.z*"]
        .iter()
        .for_each(|path| changes.write(path, false, false).unwrap());
    let tree = changes.finish().unwrap().apply(&writer, Tree::default()).unwrap();
    let cases = [
        ("/", "/"),
        ("*/", "/.z* /a.txt /d1/ /d2/"),
        ("/*/*", "/d1/x /d1/y /d2/s/"),
        ("/**", "/.z* /a.txt /d1/ /d1/x /d1/y /d2/ /d2/s/ /d2/s/z"),
        ("/**/z", "/d2/s/z"),
        ("/**/a.txt", ""),
        ("/d2/**", "/d2/s/ /d2/s/z"),
        ("//d1", "/d1/"),
        ("/d?/[x-y]", "/d1/x /d1/y"),
        ("/d[!1]", "/d2/"),
        ("/d1[^a]x", "/d1/x"),
        ("/[[:alpha:]][[:digit:]]", "/d1/ /d2/"),
        ("/{a*,d{1/x,2/s/z}}", "/a.txt /d1/x /d2/s/z"),
        ("/@(d1|d2)/?(x)s", "/d2/s/"),
        ("/+([a-z0-9]/|d)z", "/d2/s/z"),
        ("/*(d)1", "/d1/"),
        ("/!(d1|a)", "/.z* /a.txt /d2/"),
        ("/!(d)/x", ""),
        (r"/.z\*", "/.z*"),
    ];
    for (pattern, matches) in cases {
        let glob = Glob::new(pattern).unwrap();
        assert_eq!(
            glob.changes(&writer, Tree::default(), tree)
                .unwrap()
                .map(|change| change.unwrap().path)
                .join(" "),
            matches,
            "{pattern}"
        );
    }
    let glob = Glob::new("/((*)-+([0-9]))?(x).{csv,tsv}").unwrap();
    assert_eq!(
        glob.expand("$2_x ${3}0 $4 $9 $$1 $0 $", "/a-12.csv").unwrap(),
        "a_x 120   $1 /a-12.csv $"
    );
    for wrong in [
        "/([",
        "/(a",
        "/a)",
        "/{a",
        "/a\\",
        "/[z-a]",
        "/[[:no:]]",
        &"(".repeat(99),
        &"a".repeat(5000),
    ] {
        assert!(Glob::new(wrong).is_err(), "{wrong}");
    }
}
