//! What the user's code sees of the file system.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use tusk_proto::{
    CODE_FOLDER, DATA_FOLDER, NO_NAMESPACE_VARIABLE, WORKER_CERTIFICATE_VARIABLE,
    WORKER_TOKEN_VARIABLE, is_inherited, v1::Setup,
};

#[cfg(target_os = "linux")]
use crate::namespace;
use crate::process::Environment;

pub const TEMPORARY_FOLDER: &str = "tmp";
/// `$TUSK_CACHE`, which is kept for as long as the worker lives.
const CACHE_DIRECTORY: &str = "cache";
const CACHE_VARIABLE: &str = "TUSK_CACHE";
/// Holds `tusk` and `pachctl`.
pub const TOOL_FOLDER: &str = "bin";

pub struct Sandbox {
    /// The scratch folder, as this process now reaches it.
    pub root: PathBuf,
    /// `$PFS`
    pub data: PathBuf,
    /// The same folder, in the code's own mount if it is there too, so that files can be renamed between them.
    pub data_beside_code: PathBuf,
    /// The variables that the code inherits.
    pub env: Environment,
    /// Those that the spec cannot replace.
    pub fixed_env: Environment,
    /// The image's `WORKDIR`, if the worker runs in an image.
    pub image_folder: Option<PathBuf>,
    pub is_namespace: bool,
    /// Whether other pipelines and programs have the same ports, as they do off a cluster.
    pub shares_network: bool,
}

fn add_tools(scratch: &Path, is_in_image: bool) -> io::Result<()> {
    let (folder, program) = (scratch.join(TOOL_FOLDER), std::env::current_exe()?);
    tusk_os::remove_tree(&folder).and_then(|()| fs::create_dir(&folder))?;
    for path in ["tusk", "pachctl"].map(|name| folder.join(name)) {
        // A binary that is not static was started through the loader that came with it.
        match program
            .parent()
            .filter(|_| is_in_image && program.ends_with("ld.so"))
            .map(Path::display)
        {
            Some(own) => {
                fs::write(
                    &path,
                    format!("#!/bin/sh\nexec {own}/ld.so --library-path {own} {own}/tusk \"$@\"\n"),
                )?;
                fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
            }
            None => symlink(&program, path)?,
        }
    }
    Ok(())
}

impl Sandbox {
    pub fn enter(scratch: &Path, secret_folders: &[PathBuf]) -> io::Result<Self> {
        for folder in [CODE_FOLDER, DATA_FOLDER, TEMPORARY_FOLDER, TOOL_FOLDER, CACHE_DIRECTORY] {
            fs::create_dir_all(scratch.join(folder))?;
        }
        let scratch = scratch.canonicalize()?;
        #[cfg(target_os = "linux")]
        if std::env::var_os(NO_NAMESPACE_VARIABLE).is_none_or(|value| value.is_empty())
            && namespace::enter(&scratch).is_ok()
        {
            namespace::add_private(secret_folders)?;
            symlink("tusk", Path::new(namespace::SCRATCH).join(TOOL_FOLDER).join("pachctl"))?;
            return Ok(Self {
                is_namespace: true,
                shares_network: false,
                ..Self::on_host(namespace::SCRATCH.into(), "/".as_ref())
            });
        }
        if !secret_folders.is_empty() {
            return Err(io::Error::other("a secret's `mount_path` needs mount namespaces"));
        }
        add_tools(&scratch, false)?;
        Ok(Self::on_host(scratch.clone(), &scratch))
    }

    /// The code finds its data and its temporary folder in `visible`.
    fn on_host(root: PathBuf, visible: &Path) -> Self {
        let mut env: Environment = std::env::vars_os()
            .filter(|(name, _)| name.to_str().is_some_and(is_inherited))
            .collect();
        env.insert("TMPDIR".into(), visible.join(TEMPORARY_FOLDER).into());
        Self {
            data: visible.join(DATA_FOLDER),
            data_beside_code: root.join(DATA_FOLDER),
            fixed_env: [(CACHE_VARIABLE.into(), root.join(CACHE_DIRECTORY).into())].into(),
            root,
            env,
            image_folder: None,
            is_namespace: false,
            shares_network: false,
        }
    }

    pub fn in_image(scratch: &Path) -> io::Result<Self> {
        for directory in [CODE_FOLDER, TEMPORARY_FOLDER, CACHE_DIRECTORY] {
            fs::create_dir_all(scratch.join(directory))?;
        }
        add_tools(scratch, true)?;
        let is_own = |name: &OsString| {
            [WORKER_TOKEN_VARIABLE, WORKER_CERTIFICATE_VARIABLE].iter().any(|own| name == own)
        };
        let mut env: Environment = std::env::vars_os().filter(|(name, _)| !is_own(name)).collect();
        let temporary_directory =
            if Path::new("/tmp").is_dir() { "/tmp".into() } else { scratch.join(TEMPORARY_FOLDER) };
        env.entry("TMPDIR".into()).or_insert(temporary_directory.into());

        let data = Path::new("/").join(DATA_FOLDER);
        Ok(Self {
            root: scratch.into(),
            data_beside_code: data.clone(),
            data,
            env,
            fixed_env: [(CACHE_VARIABLE.into(), scratch.join(CACHE_DIRECTORY).into())].into(),
            image_folder: Some(std::env::current_dir()?),
            is_namespace: false,
            shares_network: false,
        })
    }

    pub fn working_folder(&self, transform: &tusk_proto::pps::Transform) -> PathBuf {
        let image_folder = self.image_folder.clone().filter(|_| transform.code.is_empty());
        image_folder.unwrap_or_else(|| self.root.join(CODE_FOLDER)).join(&transform.working_dir)
    }

    /// The folders that the worker writes in.
    pub fn own_folders(&self) -> Vec<PathBuf> {
        let mut directories = vec![self.root.clone(), self.data.clone()];
        for name in [CODE_FOLDER, TEMPORARY_FOLDER, CACHE_DIRECTORY] {
            directories.push(self.root.join(name));
        }
        directories
    }

    /// Returns the temporary directories that only this worker's code writes to.
    pub fn list_temporary_directories(&self, setup: &Setup) -> Vec<PathBuf> {
        if self.is_namespace {
            // The namespace's root is the worker's own too, and code can create directories in it.
            return vec!["/tmp".into(), "/".into()];
        }

        let mut directories = vec![self.root.join(TEMPORARY_FOLDER)];
        if self.image_folder.is_some() {
            directories.extend(setup.image_temporary_directories.iter().map(PathBuf::from));
        }
        directories
    }

    /// How many processes of the container the kernel has killed for want of memory.
    pub fn memory_kills(&self) -> Option<u64> {
        self.image_folder.as_ref()?;
        let read = |file| fs::read_to_string(Path::new("/sys/fs/cgroup").join(file)).ok();
        let counters = ["memory.events", "memory/memory.oom_control"].into_iter().find_map(read)?;
        counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }
}
