//! Keeps each pipeline version to one image, whatever becomes of its tag.

use std::time::{Duration, Instant};

use itertools::Itertools;
use tusk_pfs::RepoKey;

use crate::{
    Error, Pipelines, Pps, Proposal, Result, Version,
    apply::code_digest,
    pipeline::version_row,
    run::Board,
    runner::{Image, Place, image_name},
};

/// How long `apply` waits to learn whether a tag has moved. It may take a pull.
const APPLY_PATIENCE: Duration = Duration::from_secs(600);

/// Whether the version's image, or its lack of one, fits the runner that this server has.
pub(crate) fn is_pinned(pps: &Pps, version: &Version) -> bool {
    version.image.as_ref().map_or(Place::Host, |image| image.place)
        == pps.runner.place(&version.spec)
}

/// Resolves the version's image and records it. Gives up quietly if the version is no longer wanted.
pub(crate) fn pin(pps: &Pps, board: &Board, key: &RepoKey, version: &Version) -> Result<()> {
    let is_wanted = || {
        let current = pps.pfs.read(|view| {
            let pipeline = view.pipeline(key).ok().filter(|pipeline| !pipeline.stopped)?;
            view.version(key, pipeline.version).ok()
        });
        current.is_some_and(|current| current.spec_commit == version.spec_commit)
            && !board.lock().stopping
    };
    let show = |waiting, obstacle: Option<&str>| {
        let mut posted = board.lock();
        (posted.waiting, posted.roster.obstacle) = (waiting, obstacle.map(String::from));
        drop(posted);
        pps.announce_status();
    };
    let waiting = format!("waiting for the image {}", image_name(&version.spec));
    let image = match pps.runner.place(&version.spec) {
        Place::Host => None,
        place => {
            let resolved = pps.runner.resolve_image(&version.spec, &mut |obstacle| {
                show(Some(waiting.clone()), obstacle);
                is_wanted()
            });
            show(None, None);
            match resolved {
                Ok(id) => Some(Image { place, id }),
                Err(_) if !is_wanted() => return Ok(()),
                Err(why) => return Err(Error::refused(why)),
            }
        }
    };
    let digest = code_digest(&version.spec, version.code, image.as_ref())?;
    pps.pfs.transact(|txn| {
        if txn
            .version(key, version.number)
            .is_ok_and(|stored| stored.spec_commit == version.spec_commit)
        {
            txn.put(
                version_row(key, version.number),
                &Version { image, digest, ..version.clone() },
            );
        }
        Ok(())
    })
}

/// Resolves again the image of each proposal that could differ from its pipeline in nothing else.
pub(crate) fn look_for_moved_tags(pps: &Pps, proposals: &mut [Proposal]) -> Result<()> {
    let may_be_same = |proposal: &Proposal| {
        let key = proposal.key();
        let current = pps.pfs.read(|view| view.version(&key, view.pipeline(&key)?.version));
        current.is_ok_and(|current| {
            current.image.is_some()
                && is_pinned(pps, &current)
                && current.spec == proposal.stored_spec()
        })
    };
    let by_image = proposals
        .iter_mut()
        .filter(|proposal| may_be_same(proposal))
        .into_group_map_by(|proposal| image_name(&proposal.spec.request).to_owned());
    let deadline = Instant::now() + APPLY_PATIENCE;
    let resolve = |(name, proposals): (String, Vec<&mut Proposal>)| {
        let spec = &proposals[0].spec.request;
        let id = pps
            .runner
            .resolve_image(spec, &mut |obstacle| obstacle.is_none() && Instant::now() < deadline);
        let id = id.map_err(|why| {
            Error::refused(format!("cannot tell whether the image {name} has changed: {why}"))
        })?;
        let image = Image { place: pps.runner.place(spec), id };
        proposals.into_iter().for_each(|proposal| proposal.image = Some(image.clone()));
        Ok(())
    };
    std::thread::scope(|scope| {
        let lookups =
            by_image.into_iter().map(|group| scope.spawn(move || resolve(group))).collect_vec();
        lookups.into_iter().try_for_each(|lookup| lookup.join().expect("a lookup does not panic"))
    })
}
