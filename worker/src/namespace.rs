//! A view of the host's files in which `/pfs`, `/tmp` and the secrets' folders are the worker's own.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rustix::{
    mount::{
        MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive,
        mount_change, unmount,
    },
    process::{Pid, WaitOptions, getegid, geteuid, pivot_root, waitpid},
    thread::{UnshareFlags, unshare_unsafe},
};
use tusk_proto::DATA_FOLDER;

use crate::sandbox::{TEMPORARY_FOLDER, TOOL_FOLDER};

pub const SCRATCH: &str = "/.tusk";

fn mount_memory(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    Ok(mount("tmpfs", folder, "tmpfs", MountFlags::empty(), c"mode=755,size=16m")?)
}

/// Makes `copy` a folder in memory that shows the entries of `original`, and can take more.
fn mirror(original: &Path, copy: &Path, left_out: &[&str]) -> io::Result<()> {
    mount_memory(copy)?;
    mount_change(copy, MountPropagationFlags::UNBINDABLE)?;
    for entry in fs::read_dir(original)? {
        let entry = entry?;
        let (kind, inside) = (entry.file_type()?, copy.join(entry.file_name()));
        if left_out.iter().any(|name| entry.file_name() == *name) {
            continue;
        } else if kind.is_symlink() {
            std::os::unix::fs::symlink(fs::read_link(entry.path())?, inside)?;
            continue;
        } else if kind.is_dir() {
            fs::create_dir(&inside)?;
        } else {
            fs::File::create(&inside)?;
        }
        mount_bind_recursive(entry.path(), inside)?;
    }
    Ok(mount_change(copy, MountPropagationFlags::PRIVATE)?)
}

/// The host has no `/pfs` to mount on, so this builds a new root that shows the host's top-level
/// entries. A failure before the last step leaves the process seeing the host as before.
pub fn enter(scratch: &Path) -> io::Result<()> {
    unshare_mounts()?;
    let (root, own) = (
        scratch.join("root"),
        [(DATA_FOLDER, "pfs"), (TEMPORARY_FOLDER, "tmp"), ("", &SCRATCH[1..])],
    );
    mirror("/".as_ref(), &root, &own.map(|(_, name)| name))?;
    for (folder, name) in own {
        fs::create_dir(root.join(name))?;
        mount_bind(scratch.join(folder), root.join(name))?;
    }
    // The binary may lie in the host's /tmp, or where the code's user cannot go.
    let program = root.join(&SCRATCH[1..]).join(TOOL_FOLDER).join("tusk");
    fs::File::create(&program)?;
    mount_bind(std::env::current_exe()?, program)?;
    std::env::set_current_dir(&root)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}

/// Gives each path an empty folder in memory, and leaves no trace of it on the host.
pub fn add_private(folders: &[PathBuf]) -> io::Result<()> {
    for (number, folder) in folders.iter().enumerate() {
        let existing =
            folder.ancestors().find_map(|above| above.canonicalize().ok()).unwrap_or_default();
        if !folder.exists() && existing.parent().is_some() && !existing.starts_with("/tmp") {
            let copy = PathBuf::from(format!("/.tusk-{number}"));
            mirror(&existing, &copy, &[])?;
            mount_bind_recursive(copy, existing)?;
        }
        mount_memory(folder)?;
    }
    Ok(())
}

/// Enters a new mount namespace. Without the right to mount, a user namespace gives it.
fn unshare_mounts() -> io::Result<()> {
    // SAFETY: the danger is in unsharing file descriptors, which this flag does not.
    if unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.is_ok() {
        return stop_mount_propagation();
    }
    if !probe_user_namespace()? {
        return Err(io::Error::other("user namespaces are unavailable or restricted"));
    }
    enter_user_namespace()
}

fn stop_mount_propagation() -> io::Result<()> {
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Enters new user and mount namespaces, in which the user keeps their own IDs.
fn enter_user_namespace() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: the danger is in unsharing file descriptors, which these flags do not.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    stop_mount_propagation()
}

/// Returns whether [`enter_user_namespace`] succeeds in a child process.
///
/// AppArmor on Ubuntu 24.04 lets a process create a user namespace, but not map its IDs. The
/// process cannot leave that namespace, and would stay `nobody`.
fn probe_user_namespace() -> io::Result<bool> {
    // SAFETY: the process has a single thread, so the child inherits no locked mutex.
    let pid = unsafe { libc::fork() };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(child) = Pid::from_raw(pid) else {
        let exit_code = i32::from(enter_user_namespace().is_err());
        // SAFETY: `_exit` has no preconditions, and runs none of the parent's exit handlers.
        unsafe { libc::_exit(exit_code) }
    };

    let status = waitpid(Some(child), WaitOptions::empty())?;
    Ok(status.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}
