//! Which input made which output. Backwards, a job's owner map tells. Forwards, its operators do.

mod impact;
mod rerun;
mod why;

use std::sync::Arc;

use tusk_format::Hash;
use tusk_pfs::CommitKey;

pub use self::{impact::Effect, rerun::Recipe, why::Origin};
use crate::{DatumId, DatumView, Datums, Error, Pipelines, Pps, Result, Version};

/// The run that made a datum's output.
pub struct Maker {
    pub datum: DatumId,
    pub job: CommitKey,
    /// The code digest or, if the job is gone, the result digest.
    pub digest: Hash,
    /// The fingerprint of the host's environment, if the job recorded one.
    pub environment: Option<Hash>,
    /// `None` if the job is gone.
    pub version: Option<Version>,
}

impl Pps {
    /// A job's datums, or `None` if it is gone.
    fn find_datums(self: &Arc<Self>, job: &CommitKey) -> Result<Option<Datums>> {
        match self.datums(job) {
            Err(Error::JobNotFound(_)) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Also returns the datum as the job that ran it had it, with that job's datums, unless it is gone.
    fn maker(
        self: &Arc<Self>,
        job: &CommitKey,
        datum: &DatumView,
    ) -> Result<(Maker, Option<(DatumView, Datums)>)> {
        let job = datum.job.clone().unwrap_or(job.clone());
        let datums = self.find_datums(&job)?;
        let version = datums
            .iter()
            .flat_map(|datums| &datums.job)
            .next()
            .map(|job| self.pfs.read(|view| view.version(&job.key.repo, job.version)))
            .transpose()?;
        let digest = version
            .as_ref()
            .map(|version| version.digest)
            .or(datum.run.as_ref().map(|run| run.digest))
            .unwrap_or_default();
        let environment = datums
            .as_ref()
            .and_then(|datums| datums.job.as_ref()?.environment.as_ref())
            .map(|environment| environment.fingerprint);
        let then = datums.as_ref().map(|datums| datums.find(datum.id)).transpose()?.flatten();
        Ok((Maker { datum: datum.id, job, digest, environment, version }, then.zip(datums)))
    }
}
