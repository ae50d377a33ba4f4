//! Resets the temporary directories, so that no attempt sees the files of an earlier one.
//!
//! Whatever is in them before any code has run is preserved: the files of an image, secrets, and
//! mounted volumes, which are never entered.

use std::{
    collections::HashSet,
    fs::{self, File, Metadata, Permissions},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use rustix::fs::{StatVfsMountFlags, statvfs};
use tusk_os::remove_tree;
use tusk_proto::v1::Setup;

use crate::{
    disk::{BACKDATING, Stamp},
    sandbox::Sandbox,
};

/// A modification time that is at least this old differs from that of any later change.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(2);

pub struct ScratchSpace {
    /// Each directory precedes its subdirectories.
    directories: Vec<ScratchDirectory>,
    preserved_paths: HashSet<PathBuf>,
}

struct ScratchDirectory {
    path: PathBuf,
    permissions: Permissions,
    /// While the directory has this stamp it has no new entries, so an unused one costs one `lstat`.
    clean_stamp: Option<Stamp>,
}

impl ScratchSpace {
    /// Records the initial contents of the temporary directories. No code may have run yet.
    pub fn scan(sandbox: &Sandbox, setup: &Setup) -> Self {
        let mut scratch_space = Self {
            directories: Vec::new(),
            preserved_paths: setup.secret_files.keys().map(PathBuf::from).collect(),
        };

        let mount_table = fs::read("/proc/self/mountinfo").unwrap_or_default();
        let mount_points = parse_mount_points(&String::from_utf8_lossy(&mount_table));
        let roots: HashSet<_> = sandbox
            .list_temporary_directories(setup)
            .iter()
            .filter_map(|path| path.canonicalize().ok())
            .filter(|path| is_on_writable_file_system(path))
            .collect();
        for root in roots {
            scratch_space.add_tree(root, &mount_points);
        }
        scratch_space
    }

    fn add_tree(&mut self, root: PathBuf, mount_points: &HashSet<PathBuf>) {
        let mut pending_paths = vec![root];
        while let Some(path) = pending_paths.pop() {
            // The code has the worker's user, so it cannot list such a directory either.
            let Ok(entries) = fs::read_dir(&path).and_then(Iterator::collect::<io::Result<Vec<_>>>)
            else {
                continue;
            };
            let Ok(metadata) = fs::metadata(&path) else { continue };

            for entry in entries {
                let is_plain_directory = !mount_points.contains(&entry.path())
                    && entry
                        .metadata()
                        .is_ok_and(|child| child.is_dir() && child.dev() == metadata.dev());
                if is_plain_directory {
                    pending_paths.push(entry.path());
                }
                self.preserved_paths.insert(entry.path());
            }
            self.directories.push(ScratchDirectory {
                path,
                permissions: metadata.permissions(),
                clean_stamp: get_reliable_stamp(&metadata),
            });
        }
    }

    /// Removes all that code has added. No process of the code may be running.
    pub fn reset(&mut self) -> Result<()> {
        for directory in &mut self.directories {
            directory
                .reset(&self.preserved_paths)
                .with_context(|| format!("cannot empty {}", directory.path.display()))?;
        }
        Ok(())
    }
}

impl ScratchDirectory {
    fn reset(&mut self, preserved_paths: &HashSet<PathBuf>) -> io::Result<()> {
        match fs::symlink_metadata(&self.path) {
            Ok(metadata) if self.clean_stamp == Some(Stamp::of(&metadata)) => return Ok(()),
            Ok(metadata) if metadata.is_dir() => {
                if metadata.permissions() != self.permissions {
                    fs::set_permissions(&self.path, self.permissions.clone())?;
                }
            }
            _ => {
                remove_tree(&self.path)?;
                fs::create_dir(&self.path)?;
                fs::set_permissions(&self.path, self.permissions.clone())?;
            }
        }

        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if !preserved_paths.contains(&path) {
                remove_tree(&path)?;
            }
        }

        // Only the owner can set the time. Another user's directory is listed again next time.
        let directory = File::open(&self.path)?;
        directory.set_modified(SystemTime::now() - BACKDATING).ok();
        self.clean_stamp = get_reliable_stamp(&directory.metadata()?);
        Ok(())
    }
}

/// Returns `None` if a change within the current clock tick could leave the stamp as it is.
fn get_reliable_stamp(metadata: &Metadata) -> Option<Stamp> {
    let age = metadata.modified().ok()?.elapsed().ok()?;
    if age < TIMESTAMP_RESOLUTION {
        return None;
    }
    Some(Stamp::of(metadata))
}

/// Kubernetes rotates the files of a secret's volume, which is mounted read-only.
fn is_on_writable_file_system(path: &Path) -> bool {
    statvfs(path).is_ok_and(|status| !status.f_flag.contains(StatVfsMountFlags::RDONLY))
}

fn parse_mount_points(mount_table: &str) -> HashSet<PathBuf> {
    const ESCAPES: [(&str, &str); 4] =
        [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];

    let mut mount_points = HashSet::new();
    for field in mount_table.lines().filter_map(|line| line.split(' ').nth(4)) {
        let mut path = field.to_owned();
        for (escape, character) in ESCAPES {
            path = path.replace(escape, character);
        }
        mount_points.insert(path.into());
    }
    mount_points
}
