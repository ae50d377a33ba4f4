//! Removes directory trees that user code made.
//!
//! Such a tree can be deeper than the stack, `PATH_MAX` and the descriptor limit allow, and its
//! directories can have any mode. The traversal is therefore iterative, keeps one directory open,
//! and ascends through `..`.

use std::{
    ffi::CString,
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, chmodat, openat, unlinkat},
    io::Errno,
    path::Arg,
};

/// A directory between the root of the tree and the open directory.
struct Ancestor {
    inode: u64,
    /// The subdirectory through which the traversal descended.
    child_name: CString,
    remaining_subdirectories: Vec<CString>,
}

/// Removes a file, a symbolic link or a directory tree. A missing `path` is not an error.
///
/// Never follows a link. Fails at a mount point without entering it, because `rmdir` is tried
/// before each descent and reports a mount point as busy.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Ok(metadata) if metadata.is_dir() => {}
        _ => return fs::remove_file(path),
    }

    if !remove_if_empty(CWD, path)? {
        remove_contents(open_directory(CWD, path)?)?;
        fs::remove_dir(path)?;
    }
    Ok(())
}

fn remove_contents(mut directory: File) -> io::Result<()> {
    let mut ancestors = Vec::new();
    let mut subdirectories = remove_leaves(&directory)?;
    loop {
        if let Some(child_name) = subdirectories.pop() {
            let inode = directory.metadata()?.ino();
            directory = open_directory(directory.as_fd(), child_name.as_c_str())?;
            ancestors.push(Ancestor {
                inode,
                child_name,
                remaining_subdirectories: subdirectories,
            });
            subdirectories = remove_leaves(&directory)?;
            continue;
        }

        let Some(parent) = ancestors.pop() else { return Ok(()) };
        directory = open_without_following(directory.as_fd(), c"..")?;
        if directory.metadata()?.ino() != parent.inode {
            return Err(io::Error::other("a directory was moved while its tree was being removed"));
        }
        unlinkat(&directory, &parent.child_name, AtFlags::REMOVEDIR)?;
        subdirectories = parent.remaining_subdirectories;
    }
}

/// Removes the files and empty subdirectories of `directory`. Returns the other subdirectories.
fn remove_leaves(directory: &File) -> io::Result<Vec<CString>> {
    let entries: Vec<_> = Dir::read_from(directory)?.collect::<Result<_, _>>()?;
    let mut subdirectories = Vec::new();
    for entry in entries {
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        if entry.file_type() != FileType::Directory {
            match unlinkat(directory, name, AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT) => continue,
                // Some file systems report no type in directory entries.
                Err(_) if entry.file_type() == FileType::Unknown => {}
                Err(error) => return Err(error.into()),
            }
        }
        if !remove_if_empty(directory.as_fd(), name)? {
            subdirectories.push(name.into());
        }
    }
    Ok(subdirectories)
}

/// Returns whether the directory `name` is gone.
fn remove_if_empty(parent: BorrowedFd, name: impl Arg) -> io::Result<bool> {
    match unlinkat(parent, name, AtFlags::REMOVEDIR) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Opens the directory `name`, and gives its owner the permissions needed to empty it.
fn open_directory(parent: BorrowedFd, name: impl Arg + Copy) -> io::Result<File> {
    let directory = match open_without_following(parent, name) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
            open_without_following(parent, name)?
        }
        result => result?,
    };
    if directory.metadata()?.mode() & 0o700 != 0o700 {
        directory.set_permissions(Permissions::from_mode(0o700))?;
    }
    Ok(directory)
}

fn open_without_following(parent: BorrowedFd, name: impl Arg) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?.into())
}
