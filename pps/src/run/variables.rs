//! The variables that the server gives to a version's code, to a job's and to a datum's.

use std::collections::BTreeMap;

use tusk_pfs::{CommitId, Pin, RepoKey, Result};
use tusk_proto::v1::RunDatum;

use crate::{DatumId, Version, datum::Entry, input::Inputs};

fn variables<const N: usize>(pairs: [(&str, String); N]) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

pub fn of_version(pipeline: &RepoKey, version: &Version) -> BTreeMap<String, String> {
    variables([
        ("PPS_PIPELINE_NAME", pipeline.name.clone()),
        ("PPS_PROJECT_NAME", pipeline.project.clone()),
        ("PPS_SPEC_COMMIT", version.spec_commit.to_string()),
    ])
}

pub fn of_job(id: CommitId) -> BTreeMap<String, String> {
    variables([("PACH_JOB_ID", id.to_string()), ("PACH_OUTPUT_COMMIT_ID", id.to_string())])
}

pub fn of_rank(rank: usize, size: usize, address: &str, port: u16) -> BTreeMap<String, String> {
    variables([
        ("RANK", rank.to_string()),
        ("WORLD_SIZE", size.to_string()),
        ("LOCAL_RANK", "0".into()),
        ("LOCAL_WORLD_SIZE", "1".into()),
        ("MASTER_ADDR", address.into()),
        ("MASTER_PORT", port.to_string()),
    ])
}

pub fn of_datum(inputs: &Inputs, pins: &[Pin], id: DatumId, entries: &[Entry]) -> Result<RunDatum> {
    let mut order = RunDatum {
        id: id.0.to_vec().into(),
        env: variables([("PACH_DATUM_ID", id.to_string())]),
        ..RunDatum::default()
    };
    // Of several entries of one input, the variables tell of the last.
    for entry in entries.iter().rev() {
        let leaf = inputs.leaf(entry);
        let name = &leaf.name;
        if order.paths.contains_key(name) {
            continue;
        }
        order.paths.insert(name.clone(), format!("{name}{}", entry.path.trim_end_matches('/')));
        let pin = pins.iter().find(|pin| pin.branch == leaf.branch);
        order.env.extend(pin.map(|pin| (format!("{name}_COMMIT"), pin.id.to_string())));
        for (suffix, key) in ["JOIN_ON", "GROUP_BY"].into_iter().zip(inputs.keys(entry)?) {
            order
                .env
                .extend((!key.is_empty()).then(|| (format!("PACH_DATUM_{name}_{suffix}"), key)));
        }
    }
    Ok(order)
}
