//! Removes temporary files when a signal terminates the process.
//!
//! The first call to [`defer_termination`] installs the handlers. After the cleanup the signal is
//! raised again with its default action, so the parent process sees the usual exit status.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    sync::{Mutex, Once, RwLock, RwLockReadGuard},
};

use tokio::signal::unix::{SignalKind, signal};

const TERMINATION_SIGNALS: [libc::c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

static TERMINATION_LOCK: RwLock<()> = RwLock::new(());
static TEMPORARY_PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// Delays termination by a signal until the guard is dropped. Calls must not be nested.
pub fn defer_termination() -> RwLockReadGuard<'static, ()> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| install_handlers().expect("signal handlers can be installed"));
    TERMINATION_LOCK.read().expect("the write lock is held only until the process ends")
}

/// Schedules `path` for removal on termination. The caller holds a [`defer_termination`] guard
/// from before it creates the file.
pub fn register_temporary_file(path: &Path) {
    TEMPORARY_PATHS.lock().expect("set operations do not panic").insert(path.into());
}

pub fn unregister_temporary_file(path: &Path) {
    TEMPORARY_PATHS.lock().expect("set operations do not panic").remove(path);
}

/// The handlers get a runtime of their own, because they must outlive every client.
fn install_handlers() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    for signal_number in TERMINATION_SIGNALS {
        if is_ignored(signal_number) {
            continue;
        }
        let _context = runtime.enter();
        let mut deliveries = signal(SignalKind::from_raw(signal_number))?;
        runtime.spawn(async move {
            deliveries.recv().await;
            terminate_process(signal_number);
        });
    }
    std::thread::Builder::new()
        .name("signals".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(())
}

/// Returns whether the process was started with the signal ignored, as `nohup` does.
fn is_ignored(signal_number: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal_number, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn terminate_process(signal_number: libc::c_int) -> ! {
    let _exclusive = TERMINATION_LOCK.write();
    for path in TEMPORARY_PATHS.lock().expect("set operations do not panic").iter() {
        fs::remove_file(path).ok();
    }

    // SAFETY: neither call takes a pointer, and the default action runs no code of this process.
    unsafe {
        libc::signal(signal_number, libc::SIG_DFL);
        libc::raise(signal_number);
    }
    // PID 1 of a container is not terminated by a default action.
    std::process::exit(128 + signal_number)
}
