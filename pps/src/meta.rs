//! `PIPELINE.meta`: a job's datums as files. It is built for each read, and never stored.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use tusk_pfs::{
    Changes, CommitRef, Root, Snapshot,
    journal::Order,
    tree::{Item, Tree},
};
use tusk_proto::{
    json::{Keys, to_json},
    pps::{DatumState, ProcessStats},
};

use crate::{DatumFile, DatumId, DatumView, Pps, Result};

/// The type of those repos.
pub const META: &str = "meta";

/// The datums that a read needs, where that is not all.
#[derive(Clone, Copy)]
pub struct Window {
    pub after: Option<DatumId>,
    pub order: Order,
    pub count: usize,
}

impl Window {
    pub const ALL: Self = Self { after: None, order: Order::Ascending, count: usize::MAX };

    /// The datum that a path is about.
    pub fn datum_in(path: &str) -> Option<DatumId> {
        path.split('/').filter(|name| !name.is_empty()).nth(1)?.parse().ok()
    }
}

fn record(datum: &DatumView) -> String {
    let inputs = datum.files.iter().map(|DatumFile { input, path, item, .. }| {
        let (size, hash) = (item.size().to_string(), BASE64_STANDARD.encode(item.hash().0));
        json!({"name": input, "fileInfo": {"file": {"path": path}, "sizeBytes": size, "hash": hash}})
    });
    let job = datum.job.as_ref().map(|job| {
        let pipeline = json!({"project": {"name": job.repo.project}, "name": job.repo.name});
        json!({"pipeline": pipeline, "id": job.id.to_string()})
    });
    let has_failed = matches!(datum.state, DatumState::Failed | DatumState::Recovered);
    let stats = datum.stats.and_then(|stats| to_json(&ProcessStats::from(stats), Keys::Camel).ok());
    let mut record = json!({
        "job": job,
        "inputs": Vec::from_iter(inputs),
        "hash": datum.fingerprint.to_string(),
        "state": has_failed.then(|| datum.state.as_str_name()),
        "reason": datum.reason,
        "stats": stats,
        "imageId": datum.image_id,
    });
    record
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|_, value| !value.is_null() && value != ""));
    record.to_string()
}

impl Pps {
    /// `reference` is to the output repo. Only what lies at or below `path`, in the window, is sure to be there.
    pub fn meta_snapshot(
        self: &Arc<Self>,
        reference: &CommitRef,
        path: &str,
        window: Window,
    ) -> Result<Snapshot> {
        let mut commit = self.pfs.read(|view| view.resolve(reference))?;
        let datums = self.datums(&commit.key)?;
        let writer = &*datums.writer;
        self.pfs.read(|view| {
            let inputs = commit.provenance.iter().map(|pin| view.commit(&pin.commit()));
            inputs.into_iter().try_for_each(|input| {
                input.map(|input| writer.hold.keep(Root::files(input.tree.unwrap_or_default())))
            })
        })?;
        let chosen: Box<dyn Iterator<Item = _>> = match Window::datum_in(path) {
            Some(id) => Box::new(datums.find(id).transpose().into_iter()),
            None => Box::new(datums.list(window.after, window.order).take(window.count)),
        };
        let top = path.trim_start_matches('/');
        let mut changes = Changes::new(&self.pfs, writer);
        for datum in chosen {
            let datum = datum?;
            changes.write(&format!("/meta/{}/meta", datum.id), false, false)?;
            changes.data(record(&datum).into())?;
            if !top.starts_with(META) {
                datum.files.iter().try_for_each(|file| {
                    changes.copy(
                        &format!("/pfs/{}/{}{}", datum.id, file.input, file.path),
                        file.item,
                        false,
                    )
                })?;
                changes.copy(
                    &format!("/pfs/{}/out", datum.id),
                    Item::Directory(datum.run.map(|run| run.output).unwrap_or_default()),
                    false,
                )?;
            }
        }
        let tree = changes.finish()?.apply(writer, Tree::default())?;
        commit.key.repo.kind = META.into();
        Ok(Snapshot::new(datums.writer.clone(), commit, tree, self.pfs.hold()))
    }
}
