//! The decoders, on mutations of good input. None may panic, or give wrong bytes for a hash.
//!
//! `TUSK_SEEDS=N` runs more rounds.

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tusk_format::{
    Content, Hash,
    blob::{self, Encoded},
    content::decode_list,
    node::{Entry, Map, Node, NodeBuilder},
    pack,
    record::Record,
};

fn mutations(good: &[u8]) -> impl Iterator<Item = Bytes> {
    let rounds = std::env::var("TUSK_SEEDS").map_or(20_000, |rounds| rounds.parse().unwrap());
    let mut rng = StdRng::seed_from_u64(0);
    (0..rounds).map(move |_| {
        let mut bytes = good.to_vec();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..=bytes.len());
            let end = bytes.len().min(at + rng.random_range(0..10));
            match rng.random_range(0..5) {
                0 => bytes.truncate(at),
                1 => bytes[at..end].fill(0xff),
                2 => drop(bytes.drain(at..end)),
                3 => bytes.insert(at, rng.random()),
                _ => bytes[at..end].iter_mut().for_each(|byte| *byte = rng.random()),
            }
        }
        bytes.into()
    })
}

fn stored(chunk: &'static [u8]) -> (Hash, Vec<u8>) {
    let Encoded { kind, bytes } = Encoded::chunk(chunk.into());
    (Hash::of_chunk(chunk), [&[kind], &bytes[..]].concat())
}

#[test]
fn blobs() {
    for chunk in [&b"plain"[..], &[7; 5000]] {
        let (hash, blob) = stored(chunk);
        assert!(
            mutations(&blob)
                .filter_map(|blob| blob::decode(&hash, &blob).ok())
                .all(|bytes| bytes == chunk)
        );
    }
}

#[test]
fn packs() {
    let blobs = [stored(b"one"), stored(&[2; 900]), stored(b"three")];
    let footer = pack::encode_footer(blobs.iter().map(|(hash, blob)| (*hash, blob.len() as u32)));
    let body = blobs.iter().flat_map(|(_, blob)| blob.clone()).collect::<Vec<_>>();
    let good = Bytes::from([&body[..], &footer].concat());
    let table = pack::verify(&good).unwrap();
    assert!(
        mutations(&good).filter_map(|pack| pack::verify(&pack).ok()).all(|found| found == table)
    );

    // A table that is wrong, but has the right checksum.
    for rows in mutations(&footer[..footer.len() - pack::TRAILER_BYTES]) {
        let rows = rows
            .as_chunks::<{ pack::ROW_BYTES }>()
            .0
            .iter()
            .map(|[hash @ .., a, b, c, d]| (Hash(*hash), u32::from_le_bytes([*a, *b, *c, *d])));
        let found = pack::verify(&[&body[..], &pack::encode_footer(rows)].concat().into());
        assert!(found.is_err() || found.is_ok_and(|found| table.starts_with(&found)));
    }
    assert!(
        pack::decode_table(&pack::encode_footer([(Hash::default(), u32::MAX); 2].into_iter()))
            .is_err()
    );
}

#[test]
fn nodes_and_lists() {
    let (mut leaf, mut parent) = (NodeBuilder::new(0), NodeBuilder::new(1));
    for key in [b"a", b"b", b"c"] {
        leaf.push(Entry { key, weight: 300, spilled: false, value: b"value" }, 1);
        parent.push_child(key, Map { hash: Hash::of_node(key), count: 200, weight: 1 << 40 });
    }
    for node in [leaf.take().bytes, parent.take().bytes]
        .iter()
        .flat_map(|good| mutations(good))
        .filter_map(|bytes| Node::decode(bytes).ok())
    {
        // A cursor rests on the first entry.
        assert!(node.position(node.entry(0).key) <= node.entry_count());
        (0..node.entry_count()).for_each(|index| drop(node.child(index)));
    }
    assert!(Node::decode(vec![0].into()).is_err());

    let list = [vec![0xff], tusk_format::encode(&vec![Content::of_chunk(b"part"); 3])].concat();
    assert!(
        mutations(&list)
            .all(|bytes| decode_list(&bytes).map_or(true, |parts| parts.len() < bytes.len()))
    );
}

#[test]
fn records() {
    let rows = vec![("set".into(), Some("1".into())), ("gone".into(), None)];
    let (good, checksum) = Record {
        number: 3,
        rows,
        blobs: vec![(Hash::default(), "blob".into())],
        ..Record::default()
    }
    .encode();
    assert!(
        mutations(&good)
            .filter_map(|bytes| Record::decode(&bytes).ok())
            .all(|(_, found)| found == checksum)
    );
    for body in mutations(&good[40..]) {
        let record = Record::decode(&[&good[..8], &Hash::of_chunk(&body).0, &body].concat());
        assert!(
            record.is_err()
                || record
                    .is_ok_and(|(record, _)| record.rows.len() + record.blobs.len() < body.len())
        );
    }
}
