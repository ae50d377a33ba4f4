//! The GPUs of one machine. A file lock holds each, so that no two servers share one.

use std::{
    collections::HashMap,
    fs::{self, File, Permissions},
    io,
    mem::take,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
    sync::{Arc, OnceLock, Weak},
};

use itertools::Itertools;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use tusk_pfs::RepoKey;
use tusk_proto::pps::CreatePipelineRequest;

use crate::spec::SpecError;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
/// The same for every user, and so not `$TMPDIR`.
const LOCK_FOLDER: &str = "/tmp/tusk-gpus";
/// Whoever waits for a GPU holds a shared lock on this.
const WAITING: &str = ".waiting";
/// Held while GPUs are taken, so that two gangs never get half each.
const TURN: &str = ".turn";

pub struct Gpus {
    chosen: Option<Vec<String>>,
    found: OnceLock<Vec<String>>,
    devices: OnceLock<Vec<Device>>,
    folder: PathBuf,
    kept: Mutex<HashMap<RepoKey, Weak<Kept>>>,
}

/// The GPUs that a pipeline's workers have left for its next ones.
pub type Kept = Mutex<Vec<Held>>;

/// A GPU that is held until this is dropped.
pub struct Held {
    pub id: String,
    _lock: File,
}

/// A GPU as `nvidia-smi` lists it.
struct Device {
    index: String,
    uuid: String,
}

/// Returns no devices if `nvidia-smi` is missing or fails.
fn query_devices() -> Vec<Device> {
    let output = Command::new("nvidia-smi")
        .args(["--query-gpu=index,uuid", "--format=csv,noheader"])
        .output();
    let listing = match output {
        Ok(output) if output.status.success() => output.stdout,
        _ => return Vec::new(),
    };
    String::from_utf8_lossy(&listing)
        .lines()
        .filter_map(|line| line.split_once(", "))
        .map(|(index, uuid)| Device { index: index.into(), uuid: uuid.trim().into() })
        .collect()
}

/// How many GPUs each worker of a spec gets.
pub fn per_worker(spec: &CreatePipelineRequest) -> usize {
    let asked = spec
        .resource_requests
        .iter()
        .chain(&spec.resource_limits)
        .filter_map(|resources| resources.gpu.as_ref());
    asked.map(|gpu| gpu.number.max(0) as usize).max().unwrap_or(0)
}

impl Gpus {
    /// Without `chosen`, they are those in `CUDA_VISIBLE_DEVICES`, or else all that `nvidia-smi` lists.
    pub fn new(chosen: Option<Vec<String>>) -> Self {
        let visible = || Some(std::env::var(VISIBLE).ok()?.split(',').map(String::from).collect());
        let folder = std::env::var_os("TUSK_GPU_LOCKS").map_or(LOCK_FOLDER.into(), PathBuf::from);
        Self {
            chosen: chosen.or_else(visible),
            found: OnceLock::new(),
            devices: OnceLock::new(),
            folder,
            kept: Mutex::default(),
        }
    }

    /// Returns the IDs that workers get: the index where `nvidia-smi` gives one.
    pub fn ids(&self) -> &[String] {
        self.found.get_or_init(|| {
            let devices = self.get_devices();
            let Some(chosen) = &self.chosen else {
                return devices.iter().map(|device| device.index.clone()).collect();
            };
            let valid_ids = chosen
                .iter()
                .map(|id| id.trim())
                .filter(|id| tusk_pfs::check_name(id).is_ok() && *id != "-1");
            let to_index =
                |id: &str| match devices.iter().find(|device| device.uuid.starts_with(id)) {
                    Some(device) => device.index.clone(),
                    None => id.to_owned(),
                };
            valid_ids.map(to_index).unique().collect()
        })
    }

    fn get_devices(&self) -> &[Device] {
        self.devices.get_or_init(query_devices)
    }

    /// Returns the UUID of the GPU `id`, or `id` itself if `nvidia-smi` does not list it.
    ///
    /// An index depends on which GPUs a process may see, so only the UUID identifies one on the machine.
    pub fn get_uuid<'a>(&'a self, id: &'a str) -> &'a str {
        match self.get_devices().iter().find(|device| device.index == id) {
            Some(device) => &device.uuid,
            None => id,
        }
    }

    /// If they are not, the code is left to find its own.
    pub fn are_known(&self) -> bool {
        self.chosen.is_some() || !self.ids().is_empty()
    }

    pub fn check(&self, spec: &CreatePipelineRequest) -> Result<(), SpecError> {
        let needed = per_worker(spec).saturating_mul(spec.gang.max(1) as usize);
        let refuse = |why| Err(SpecError::new("resource_limits.gpu", why));
        if needed > 0 && needed > self.ids().len() {
            return refuse(format!(
                "a datum needs {needed} GPUs, and this server has {}; ask for fewer, or name its GPUs with --gpus",
                self.ids().len()
            ));
        }
        match (needed > 0).then(|| self.open(TURN)) {
            Some(Err(why)) => refuse(format!(
                "cannot lock GPUs in {}: {why}; set TUSK_GPU_LOCKS to another folder",
                self.folder.display()
            )),
            _ => Ok(()),
        }
    }

    /// For reading only, which is enough for a lock and works on another user's file.
    fn open(&self, name: &str) -> io::Result<File> {
        if fs::create_dir(&self.folder).is_ok() {
            fs::set_permissions(&self.folder, Permissions::from_mode(0o1777))?;
        }
        let open = |more| {
            rustix::fs::open(
                self.folder.join(name),
                OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | more,
                Mode::empty(),
            )
        };
        if let Ok(new) = open(OFlags::CREATE | OFlags::EXCL) {
            rustix::fs::fchmod(new, Mode::from_raw_mode(0o444))?;
        }
        Ok(open(OFlags::empty())?.into())
    }

    /// For as long as the result lives, the pipeline's GPUs go to nobody else.
    pub fn keep_for(&self, pipeline: &RepoKey) -> Arc<Kept> {
        let (kept, mut all) = (Arc::default(), self.kept.lock());
        all.retain(|_, kept| kept.strong_count() > 0);
        all.insert(pipeline.clone(), Arc::downgrade(&kept));
        kept
    }

    fn kept(&self, pipeline: &RepoKey) -> Option<Arc<Kept>> {
        self.kept.lock().get(pipeline)?.upgrade()
    }

    pub fn release(&self, pipeline: &RepoKey, held: Vec<Held>) {
        if let Some(kept) = self.kept(pipeline) {
            kept.lock().extend(held);
        }
    }

    /// Locks up to `most` free GPUs. Of those that are found, `keeps` says how many are of use.
    pub fn take(
        &self,
        pipeline: &RepoKey,
        most: usize,
        keeps: impl FnOnce(usize) -> usize,
    ) -> Vec<Held> {
        let lock = |name: &str| self.open(name).ok().filter(|file| file.try_lock().is_ok());
        let Some(_turn) = lock(TURN) else { return Vec::new() };
        let mut held = self.kept(pipeline).map(|kept| take(&mut *kept.lock())).unwrap_or_default();
        let free = self
            .ids()
            .iter()
            .filter_map(|id| Some(Held { id: id.clone(), _lock: lock(self.get_uuid(id))? }));
        held.extend(free.take(most.saturating_sub(held.len())));
        let useful = keeps(held.len().min(most));
        self.release(pipeline, held.split_off(useful));
        held
    }

    /// Idle workers give up their GPUs for as long as the file is open.
    pub fn wait(&self) -> Option<File> {
        self.open(WAITING).ok().filter(|file| file.try_lock_shared().is_ok())
    }

    pub fn are_awaited(&self) -> bool {
        // In turn, since another that looks would seem to be waiting.
        let turn = self.open(TURN).ok().filter(|file| file.try_lock().is_ok());
        turn.is_some() && self.open(WAITING).is_ok_and(|file| file.try_lock().is_err())
    }
}
