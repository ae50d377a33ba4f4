//! From a commit to a directory, which may also hold files that are not Tusk's.
//!
//! A pull is planned first, which changes nothing in the directory and fails if data would be lost.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use itertools::{Itertools, izip};
use tusk_format::Hash;
use tusk_proto::{BATCH_BYTES, pfs::Commit};

use super::{
    LedgerStore,
    conflict::{LocalState, check_obstruction_is_removed, get_local_state},
    earlier_outputs::{EarlierVersions, match_local_file},
    ledger::{Entry, Ledger, NewLedger},
    pair_up,
};
use crate::{
    Client, Error, Progress, Result, download::check_no_link, resolve_path::resolve_path,
    run_directories::DirectoryRole, stamp::Stamp, walk::Walk,
};

/// The files of one request. Their paths must fit in a message.
const WINDOW: usize = 4096;

/// The hash of a ledger whose entries are no commit's listing.
const NO_DIRECTORY: Hash = Hash([0xff; 32]);

/// A directory below an output directory that has another purpose, and is never written to.
pub struct ReservedDirectory {
    /// From the output directory.
    pub relative_path: PathBuf,
    /// Completes "which is …" in an error message.
    pub description: String,
}

/// The files of an output directory that would otherwise be read as input or code.
pub struct NestedSource {
    /// The role of the directory around the output directory.
    pub role: DirectoryRole,
    pub walk: Walk,
}

pub struct Pull<'a> {
    pub commit: Commit,
    /// Whether this run has made `commit`, so that no ledger can have been written for it.
    pub is_new_commit: bool,
    pub directory: &'a Path,
    pub ledgers: &'a LedgerStore,
    pub reserved_directories: Vec<ReservedDirectory>,
    pub nested_source: Option<NestedSource>,
    /// Whether files that Tusk did not write may be replaced.
    pub overwrite: bool,
}

pub struct PullPlan<'a> {
    pull: Pull<'a>,
    canonical_directory: PathBuf,
    commit_hash: Hash,
    old_ledger: Ledger,
    /// One entry for each file of the commit, which describes the local file until that is written.
    interim_ledger: NewLedger,
    /// For each file of the commit, whether it has to be downloaded.
    needs_write: Vec<bool>,
    removals: Vec<Entry>,
}

pub struct Pulled {
    pub files: u64,
    pub written: u64,
    pub removed: u64,
}

impl Pull<'_> {
    fn find_reserved_directory(&self, path: &str) -> Option<&ReservedDirectory> {
        let contains_path =
            |reserved: &&ReservedDirectory| Path::new(path).starts_with(&reserved.relative_path);
        self.reserved_directories.iter().find(contains_path)
    }

    /// Returns whether the file of `known` is still as Tusk wrote it, and is in this directory.
    fn is_removable(&self, known: &Entry) -> bool {
        let parent = Path::new(&known.path).parent().expect("a file has a parent");
        let state = get_local_state(&self.directory.join(&known.path), known, Some(known));
        matches!(state, Ok(LocalState::Current(_)))
            && self.find_reserved_directory(&known.path).is_none()
            && check_no_link(self.directory, parent).is_ok()
    }

    /// Also removes the directories that this empties.
    fn remove_file(&self, relative_path: &str) -> Result<()> {
        let path = self.directory.join(relative_path);
        fs::remove_file(&path).map_err(Error::writing(&path))?;
        let mut parents = path.ancestors().skip(1).take(relative_path.matches('/').count());
        parents.try_for_each(fs::remove_dir).ok();
        Ok(())
    }

    fn format_paths(&self, paths: &[String]) -> String {
        const MAX_LISTED_PATHS: usize = 5;
        let listed_paths = paths.iter().take(MAX_LISTED_PATHS);
        let mut list =
            listed_paths.map(|path| self.directory.join(path).display().to_string()).join(", ");
        if paths.len() > MAX_LISTED_PATHS {
            list += &format!(" and {} more", paths.len() - MAX_LISTED_PATHS);
        }
        list
    }

    /// `edited_paths` are the files that Tusk is known to have written.
    fn build_overwrite_error(&self, paths: Vec<String>, edited_paths: &BTreeSet<String>) -> Error {
        let (edited, unknown): (Vec<_>, Vec<_>) =
            paths.into_iter().partition(|path| edited_paths.contains(path));
        let mut descriptions = Vec::new();
        if !edited.is_empty() {
            let list = self.format_paths(&edited);
            descriptions.push(format!("content that was edited after Tusk wrote it, in {list}"));
        }
        if !unknown.is_empty() {
            let list = self.format_paths(&unknown);
            descriptions.push(format!("content that Tusk has no record of writing, in {list}"));
        }
        Error::Invalid(format!(
            "the output would replace {}; move that away, choose another output directory, or add \
             --overwrite",
            descriptions.join(", and ")
        ))
    }
}

impl PullPlan<'_> {
    pub fn get_removal_count(&self) -> usize {
        self.removals.len()
    }
}

impl Client {
    /// Works out how to make the directory hold the commit's files. The plan removes only files that
    /// Tusk wrote and that are unchanged, and replaces only such files unless `overwrite` is set.
    pub fn plan_pull<'a>(&self, pull: Pull<'a>) -> Result<PullPlan<'a>> {
        let canonical_directory = resolve_path(pull.directory)?;
        let old_ledger = pull.ledgers.open_output_ledger(&canonical_directory);
        let mut plan = PullPlan {
            commit_hash: self.directory_hash(&pull.commit, "/")?,
            interim_ledger: old_ledger.rewrite()?,
            needs_write: Vec::new(),
            removals: Vec::new(),
            pull,
            canonical_directory,
            old_ledger,
        };

        let mut conflicts = self.compare_files(&mut plan)?;
        self.adopt_earlier_outputs(&mut plan, &mut conflicts)?;
        let PullPlan { pull, removals, old_ledger, .. } = &plan;
        let removed_paths: BTreeSet<_> = removals.iter().map(|entry| entry.path.as_ref()).collect();
        for path in &conflicts.obstructed_paths {
            check_obstruction_is_removed(pull.directory, path.as_ref(), &removed_paths)?;
        }
        if pull.overwrite {
            return Ok(plan);
        }

        let foreign_paths = conflicts.foreign_paths;
        let lost_paths =
            self.find_unversioned_files(&pull.commit, pull.directory, foreign_paths, old_ledger)?;
        if !lost_paths.is_empty() {
            return Err(pull.build_overwrite_error(lost_paths, &conflicts.edited_paths));
        }
        self.check_no_source_files(&mut plan)?;
        Ok(plan)
    }

    fn list_output_files(&self, plan: &PullPlan) -> Result<super::Entries<'_>> {
        self.listing(&plan.pull.commit, "/", plan.commit_hash, &plan.old_ledger)
    }

    /// Fills in the writes and removals of `plan`, with one `lstat` for each unchanged file.
    fn compare_files(&self, plan: &mut PullPlan) -> Result<Conflicts> {
        let mut conflicts = Conflicts::default();
        let mut checked_parent = PathBuf::new();
        let outputs = self.list_output_files(plan)?;
        let pull = &plan.pull;

        for pair in pair_up(outputs, plan.old_ledger.entries(), |a, b| a.path.cmp(&b.path)) {
            let (output, known) = pair?;
            let Some(output) = output else {
                plan.removals.extend(known.filter(|known| pull.is_removable(known)));
                continue;
            };
            let path = pull.directory.join(&output.path);
            if let Some(reserved) = pull.find_reserved_directory(&output.path) {
                return Err(Error::Invalid(format!(
                    "the output file {} would be written to {}, which is {}; choose another output \
                     directory",
                    path.display(),
                    pull.directory.join(&reserved.relative_path).display(),
                    reserved.description
                )));
            }

            match get_local_state(&path, &output, known.as_ref())? {
                LocalState::Current(stamp) => {
                    plan.interim_ledger.differs |= stamp != known.and_then(|known| known.stamp);
                    plan.interim_ledger.push(&Entry { stamp, ..output })?;
                    plan.needs_write.push(false);
                    continue;
                }
                LocalState::Absent | LocalState::Outdated => {}
                LocalState::Foreign => {
                    conflicts.foreign_paths.push(output.path.clone());
                    // The ledger of an interrupted pull also lists files that were never written.
                    if known.is_some() && plan.old_ledger.directory != NO_DIRECTORY {
                        conflicts.edited_paths.insert(output.path.clone());
                    }
                }
                LocalState::Obstructed => conflicts.obstructed_paths.push(output.path.clone()),
            }
            let parent = Path::new(&output.path).parent().expect("a file has a parent");
            if parent != checked_parent {
                check_no_link(pull.directory, parent)?;
                parent.clone_into(&mut checked_parent);
            }
            plan.interim_ledger.push(&known.unwrap_or(output))?;
            plan.needs_write.push(true);
        }
        Ok(conflicts)
    }

    /// Treats local files that equal an earlier output as written by Tusk, although the ledger does
    /// not list them: they are replaced, or removed if the commit has no file at their path.
    fn adopt_earlier_outputs(&self, plan: &mut PullPlan, conflicts: &mut Conflicts) -> Result<()> {
        let PullPlan { pull, old_ledger, .. } = &*plan;
        let is_ledger_current =
            old_ledger.exists() && old_ledger.directory == plan.commit_hash && !pull.is_new_commit;
        if is_ledger_current || !pull.directory.exists() {
            return Ok(());
        }
        let mut versions: EarlierVersions =
            self.list_earlier_versions(&pull.commit, pull.directory, old_ledger.directory)?;
        for removal in &plan.removals {
            versions.remove(&removal.path);
        }
        if versions.is_empty() {
            return Ok(());
        }

        let mut replaceable_paths = BTreeSet::new();
        let mut removals = Vec::new();
        let outputs = self.list_output_files(plan)?;
        let versions = versions.into_iter().map(Ok);
        for pair in pair_up(versions, outputs, |(path, _), output| path.cmp(&output.path)) {
            let (Some((path, hashes)), output) = pair? else { continue };
            if output.is_none() {
                let entry = match_local_file(pull.directory, &path, &hashes)?;
                removals.extend(entry.filter(|entry| pull.is_removable(entry)));
            } else if conflicts.foreign_paths.binary_search(&path).is_ok()
                && match_local_file(pull.directory, &path, &hashes)?.is_some()
            {
                replaceable_paths.insert(path);
            }
        }
        conflicts.foreign_paths.retain(|path| !replaceable_paths.contains(path));
        plan.removals.extend(removals);
        Ok(())
    }

    /// An output directory is not read as part of the input or code around it. This fails if one
    /// that is used for the first time has files that are not output, since those were to be read.
    fn check_no_source_files(&self, plan: &mut PullPlan) -> Result<()> {
        let Some(NestedSource { role, walk }) = plan.pull.nested_source.take() else {
            return Ok(());
        };
        if plan.old_ledger.exists() {
            return Ok(());
        }
        let outputs = self.list_output_files(plan)?;
        let removed_paths: BTreeSet<_> = plan.removals.iter().map(|entry| &entry.path).collect();
        for pair in pair_up(walk, outputs, |file, output| file.relative.cmp(&output.path)) {
            // A placeholder such as `.gitkeep` is not data.
            if let (Some(file), None) = pair?
                && !file.relative.starts_with('.')
                && !removed_paths.contains(&file.relative)
            {
                return Err(Error::Invalid(format!(
                    "{} is inside {role}, but was not read because it is also in the \
                     output directory {}; choose another output directory, or add --overwrite if \
                     that has no input data or code",
                    plan.pull.directory.join(file.relative).display(),
                    plan.pull.directory.display()
                )));
            }
        }
        Ok(())
    }

    pub fn execute_pull(&self, plan: PullPlan, progress: Progress) -> Result<Pulled> {
        let outputs = if plan.needs_write.contains(&true) {
            Some(self.list_output_files(&plan)?)
        } else {
            None
        };
        let PullPlan { pull, canonical_directory, mut interim_ledger, needs_write, .. } = plan;
        fs::create_dir_all(pull.directory).map_err(Error::writing(pull.directory))?;

        // Removals go first, since a new file may take the path of an old directory.
        let mut removed = 0;
        for entry in plan.removals.iter().filter(|entry| pull.is_removable(entry)) {
            pull.remove_file(&entry.path)?;
            removed += 1;
        }
        let written = needs_write.iter().filter(|needs_write| **needs_write).count() as u64;
        let pulled = Pulled { files: needs_write.len() as u64, written, removed };

        interim_ledger.differs |= outputs.is_some() || !plan.old_ledger.exists();
        let has_changed = interim_ledger.differs || plan.commit_hash != plan.old_ledger.directory;
        if let Some(outputs) = outputs {
            // New paths enter the ledger before they are written, so that an interrupted pull
            // leaves none unknown.
            interim_ledger.save(NO_DIRECTORY)?;
            let interim_ledger = pull.ledgers.open_output_ledger(&canonical_directory);
            let mut ledger = interim_ledger.rewrite()?;
            let files = izip!(outputs, interim_ledger.entries(), needs_write);
            for window in &files.chunks(WINDOW) {
                let entries = window.map(|(output, interim, needs_write)| {
                    Ok((if needs_write { output? } else { interim? }, needs_write))
                });
                self.write_window(&pull, entries.collect::<Result<_>>()?, &mut ledger, progress)?;
            }
            ledger.save(plan.commit_hash)?;
        } else {
            interim_ledger.save(plan.commit_hash)?;
        }
        pull.ledgers.copy_output_ledger(&canonical_directory, has_changed);
        Ok(pulled)
    }

    /// Downloads the entries that are marked true, and adds all entries to `ledger`.
    fn write_window(
        &self,
        pull: &Pull,
        entries: Vec<(Entry, bool)>,
        ledger: &mut NewLedger,
        progress: Progress,
    ) -> Result<()> {
        let paths = entries
            .iter()
            .filter(|(_, needs_write)| *needs_write)
            .map(|(entry, _)| entry.path.clone())
            .collect_vec();

        // Each stamp is taken at once, or an edit during the download would pass for Tusk's write.
        let stamps = Mutex::new(HashMap::new());
        let record_stamp = |path: PathBuf| {
            if let Ok(metadata) = fs::symlink_metadata(&path) {
                stamps.lock().expect("an insert does not panic").insert(path, Stamp::of(&metadata));
            }
        };
        if !paths.is_empty() {
            let Pull { commit, directory, .. } = pull;
            self.download_with_observer(commit, paths, "/", directory, progress, &record_stamp)?;
        }

        let stamps = stamps.into_inner().expect("an insert does not panic");
        for (mut entry, needs_write) in entries {
            if needs_write {
                let stamp = stamps.get(&pull.directory.join(&entry.path));
                // A file without a stamp is hashed by the next pull, which costs more than this wait.
                if let Some(stamp) = stamp
                    && entry.size >= BATCH_BYTES as u64
                {
                    stamp.wait_until_reliable();
                }
                entry.stamp = stamp.and_then(|stamp| stamp.keep_if_reliable());
            }
            ledger.push(&entry)?;
        }
        Ok(())
    }
}

/// The paths of output files whose [`LocalState`] needs a further check, in path order.
#[derive(Default)]
struct Conflicts {
    foreign_paths: Vec<String>,
    /// Those of `foreign_paths` that the ledger lists.
    edited_paths: BTreeSet<String>,
    obstructed_paths: Vec<String>,
}
