//! Reads every stored byte, and names the files and commits that are damaged.

use std::collections::HashMap;

use tusk_format::{Content, Hash, pack};

use super::{census::Census, mark::Marker, repack::Repacker};
use crate::{
    Commit, CommitId, Error, Pfs, Result,
    blobs::packs::{PackId, pack_name},
    content,
    journal::{Basis, Order},
    objects::side_by_side,
    tree::{self, File, Item, Tree},
};

const PACKS_AT_ONCE: usize = 4;

/// What a check finds.
pub enum Checked {
    /// Nothing was lost by it.
    Mended(String),
    Damaged(String),
}

type Report<'a, E> = &'a mut dyn FnMut(Checked) -> Result<(), E>;

impl Pfs {
    /// It also copies what is sound out of damaged packs, and makes writes stop relying on those.
    pub fn check<E: From<Error>>(&self, report: Report<E>) -> Result<(), E> {
        let _alone = self.upkeep.lock();
        self.journal.probe()?;
        let packs = Vec::from_iter(
            self.blobs.packs().into_iter().filter(|(_, pack)| pack.is_recorded()).map(|(id, _)| id),
        );
        let verdicts =
            side_by_side(PACKS_AT_ONCE, &packs, |&pack| Ok((pack, !self.verify(pack)?)))?;
        verdicts.iter().for_each(|&(pack, is_damaged)| self.blobs.set_damaged(pack, is_damaged));
        self.record_damage(verdicts.into_iter())?;
        self.blobs.drop_caches();

        let damaged = self.damaged_packs();
        if !damaged.is_empty() {
            Repacker::new(self).rescue(&Census::take(&self.blobs), &damaged)?;
            self.journal.checkpoint(Basis::Index)?;
        }
        for pack in damaged {
            report(Checked::Mended(format!(
                "{} is damaged or missing; all that could be read of it has a new copy",
                pack_name(pack)
            )))?;
        }

        let rows = self.journal.checkpoint(Basis::Previous)?.rows;
        let mut census = Census::take(&self.blobs);
        census.packs.retain(|_, pack| !pack.is_damaged);
        let mut marker = Marker::new(self, census);
        marker.mark_rows(rows, |_| true)?;
        if marker.lost.is_empty() {
            return Ok(());
        }

        let mut has_named = false;
        for repo in self.read(|view| view.repos())? {
            let mut counts = HashMap::new();
            for commit in self.history(&repo.key, None, Order::Ascending) {
                self.check_commit(&commit?, &mut counts, report)?;
            }
            has_named |= !counts.is_empty();
        }
        for (owner, count) in marker.lost {
            let (table, repo) = owner.split_once('/').unwrap_or_default();
            let name = repo.splitn(3, ',').take(2).collect::<Vec<_>>().join("/");
            // Files are lost from many rows at once, and uploading them again heals all.
            if !has_named || table == "log" {
                report(Checked::Damaged(format!(
                    "the `{table}` records of {name} have lost {count} blobs; restore a backup, or delete {name} and make it again"
                )))?;
            }
        }
        Ok(())
    }

    fn verify(&self, id: PackId) -> Result<bool> {
        self.journal.closed().map_or(Ok(()), Err)?;
        let Some(Ok(table)) =
            self.blobs.objects.get_if_readable(&pack_name(id))?.as_ref().map(pack::verify)
        else {
            return Ok(false);
        };
        // The server's own disk can fail too, and a pack can be put back.
        let is_indexed = |(hash, extent): &(Hash, pack::Extent)| {
            self.blobs.locate(hash).iter().any(|found| {
                (found.pack, found.offset, found.len) == (id, extent.offset, extent.len)
            })
        };
        if !table.iter().all(is_indexed) {
            self.blobs.index.add(id, table)?;
        }
        Ok(true)
    }

    fn is_whole(&self, content: Content) -> Result<bool> {
        for chunk in content::chunks(&*self.blobs, content, 0) {
            match chunk {
                Ok((_, chunk)) if self.blobs.is_sound(&chunk.hash) => {}
                Ok(_) | Err(Error::Damaged(_)) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    /// Names the damaged files that the commit adds. `counts` has how many each earlier commit holds,
    /// or `None` if it cannot even be listed.
    fn check_commit<E: From<Error>>(
        &self,
        commit: &Commit,
        counts: &mut HashMap<CommitId, Option<u64>>,
        report: Report<E>,
    ) -> Result<(), E> {
        let key = &commit.key;
        let mut name =
            |path: &str| report(Checked::Damaged(format!("file {key}:{path} is damaged")));
        let (parent, log) = self.read(|view| {
            let parent =
                commit.parent_key().map(|parent| view.find_commit(&parent)).transpose()?.flatten();
            Ok::<_, Error>((parent, view.all::<Option<File>>(&commit.edit_rows())?))
        })?;
        let inherited = parent.and_then(|parent| {
            Some((parent.tree?, counts.get(&parent.key.id).copied().unwrap_or(Some(0))?))
        });
        let (base, mut count) = inherited.unwrap_or((Tree::default(), 0));

        let mut unlisted = Vec::new();
        for change in tree::diff(&*self.blobs, "/", base, commit.tree.unwrap_or(base)) {
            let change = match change {
                Err(Error::Damaged(why)) => {
                    unlisted.push(why);
                    continue;
                }
                change => change?,
            };
            let [old, new] = [change.old, change.new].map(|item| {
                item.and_then(Item::file).map_or(Ok(true), |file| self.is_whole(file.content))
            });
            count = count.saturating_sub((!old?).into());
            if !new? {
                name(&change.path)?;
                count += 1;
            }
        }
        for (path, file) in log.into_iter().filter_map(|(path, file)| Some((path, file?))) {
            if !self.is_whole(file.content)? {
                name(&path)?;
                count += 1;
            }
        }

        for why in &unlisted {
            report(Checked::Damaged(format!("commit {key} cannot be listed: {why}")))?;
        }
        if count > 0 {
            report(Checked::Damaged(format!(
                "commit {key} has {count} damaged file{}",
                if count == 1 { "" } else { "s" }
            )))?;
        }
        if count > 0 || !unlisted.is_empty() {
            counts.insert(key.id, unlisted.is_empty().then_some(count));
        }
        Ok(())
    }
}
