use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tusk_format::{
    Content, Hash, blob,
    chunker::{Chunker, MAX_CHUNK},
    content::ContentHasher,
    pack,
    record::Record,
};

/// Noise that depends on no library's choice of generator.
fn noise(len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes.into()
}

fn chunk_lengths(pieces: impl IntoIterator<Item = Bytes>) -> Vec<usize> {
    let mut lengths = Vec::new();
    let mut emit = |chunk: Bytes| lengths.push(chunk.len());
    let mut chunker = Chunker::default();
    pieces.into_iter().for_each(|piece| chunker.push(piece, &mut emit));
    chunker.finish(&mut emit);
    lengths
}

#[test]
fn chunk_boundaries_and_file_hashes_are_pinned() {
    assert_eq!(chunk_lengths([noise(400_000)]), [70354, 75870, 74623, 86467, 77154, 15532]);
    let mut hasher = ContentHasher::default();
    hasher.update(noise(20 << 20));
    let content = hasher.finish();
    assert_eq!(
        (content.hash.to_string().as_str(), content.height),
        ("12092ff09cd2d1ce7d8feb4e88b89f1b8f224ee3691c62f018886b6a141a9dd7", 2)
    );
}

#[test]
fn boundaries_do_not_depend_on_how_bytes_arrive() {
    let data: Bytes =
        [noise(2 << 20), vec![0; 3 * MAX_CHUNK + 7].into(), noise(99_999)].concat().into();
    let whole = chunk_lengths([data.clone()]);
    assert_eq!(whole.iter().sum::<usize>(), data.len());
    for seed in 0..40 {
        let mut rng = StdRng::seed_from_u64(seed);
        let largest = [100, 40_000, MAX_CHUNK + 1, 1 << 20][seed as usize % 4];
        let mut rest = data.clone();
        let pieces = std::iter::from_fn(|| {
            let len = rng.random_range(0..=largest).min(rest.len());
            (!rest.is_empty()).then(|| rest.split_to(len))
        });
        assert_eq!(chunk_lengths(pieces), whole, "seed {seed}");
    }
}

#[test]
fn a_damaged_blob_is_an_error_and_never_other_bytes() {
    for chunk in [noise(1000), "text ".repeat(200).into()] {
        let hash = Content::of_chunk(&chunk).hash;
        let blob::Encoded { kind, bytes } = blob::Encoded::chunk(chunk.clone());
        let stored = Bytes::from([&[kind], &bytes[..]].concat());
        assert_eq!(blob::decode(&hash, &stored).unwrap(), chunk);
        for at in 0..stored.len() {
            let mut damaged = stored.to_vec();
            damaged[at] ^= 2;
            if let Ok(read) = blob::decode(&hash, &damaged.into()) {
                assert_eq!(read, chunk);
            }
        }
    }
}

#[test]
fn a_pack_lists_its_own_contents() {
    let blobs = [10, 50_000, 1, 300].map(|len| (Hash::of_chunk(&noise(len)), noise(len)));
    let footer = pack::encode_footer(blobs.iter().map(|(hash, blob)| (*hash, blob.len() as u32)));
    let bytes = [blobs.clone().map(|(_, blob)| blob).concat(), footer.into()].concat();
    let table = pack::decode_table(&bytes).unwrap();
    assert!(table.iter().map(|(hash, _)| hash).eq(blobs.iter().map(|(hash, _)| hash)));
    for ((_, blob), (_, extent)) in blobs.iter().zip(&table) {
        assert_eq!(&bytes[extent.offset as usize..][..extent.len as usize], blob);
    }
    assert!(pack::decode_table(&bytes[..bytes.len() - 1]).is_err());
}

#[test]
fn the_record_encoding_is_pinned_and_checked() {
    let rows = vec![("a".into(), Some("1".into())), ("b".into(), None)];
    let (bytes, checksum) = Record { number: 7, rows: rows.clone(), ..Record::default() }.encode();
    assert_eq!(
        checksum.to_string(),
        "72c8e009287e67514af2327fa436bd5bf3a2b6b4d44dd55bc785830e5ece9c42"
    );
    assert_eq!(Record::decode(&bytes).unwrap().0.rows, rows);
    assert!(Record::decode(&bytes[..bytes.len() - 1]).is_err());
}
