//! The buckets that a running job's code has: its `s3` inputs, and with `s3_out` its output.

use std::sync::Arc;

use tusk_format::Hash;
use tusk_pfs::{CommitKey, Error, Pfs, Result, Root, Snapshot, Staged, blobs::Writer, tree::Tree};

use super::work::Context;
use crate::{Pps, input::Mode};

pub enum JobBucket {
    Input(CommitKey),
    Output(Outlet),
}

/// The output of one try of one datum.
pub struct Outlet {
    context: Arc<Context>,
    name: String,
}

impl Pps {
    /// Returns the token of the running pipeline code that `token_hash` identifies.
    pub fn find_code_token(&self, token_hash: Hash) -> Option<String> {
        Some(self.desks.find_by_hash(token_hash)?.code_token().into())
    }

    /// `outlet` is the name that the worker has given to the try.
    pub fn job_bucket(&self, token: &str, outlet: &str, bucket: &str) -> Option<JobBucket> {
        let context = self.desks.find(token)?.board.lock().work.as_ref()?.context.clone();
        if bucket == "out" && context.version.spec.s3_out && !outlet.is_empty() {
            return Some(JobBucket::Output(Outlet { context, name: outlet.into() }));
        }
        let leaf = context
            .inputs
            .leaves
            .iter()
            .find(|leaf| leaf.mode == Mode::Bucket && leaf.name == bucket)?;
        Some(JobBucket::Input(context.pins.iter().find(|pin| pin.branch == leaf.branch)?.commit()))
    }
}

impl Outlet {
    pub fn snapshot(&self, pfs: &Pfs) -> Result<Snapshot> {
        let (tree, hold) =
            (self.context.outlets.lock().get(&self.name).copied().unwrap_or_default(), pfs.hold());
        hold.keep(Root::files(tree));
        Ok(Snapshot::new(
            pfs.blobs.clone(),
            pfs.read(|view| view.commit(&self.context.job))?,
            tree,
            hold,
        ))
    }

    /// Applies the changes, if the files as they are pass `check`.
    pub fn write<E: From<Error>>(
        &self,
        pfs: &Pfs,
        writer: &Writer,
        changes: &Staged,
        check: impl Fn(Tree) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut outlets = self.context.outlets.lock();
        let before = outlets.get(&self.name).copied().unwrap_or_default();
        check(before)?;
        let (tree, sealed) = (changes.apply(writer, before)?, writer.seal()?);
        self.context.writer.hold.keep(Root::files(tree));
        pfs.transact(|txn| {
            txn.attach(sealed);
            Ok::<_, Error>(())
        })?;
        outlets.insert(self.name.clone(), tree);
        Ok(())
    }
}
