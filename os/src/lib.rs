//! Cleans up after user code: its processes and its files. The worker does so after each try, and
//! the host runner after each worker.

mod removal;

use std::{collections::HashSet, fs, io};

use rustix::process::{Pid, Signal, kill_process};

pub use self::removal::remove_tree;

struct Process {
    pid: i32,
    parent: i32,
    session: i32,
}

/// The live processes. There are none to be seen on a system without `/proc`.
fn processes() -> Vec<Process> {
    let read = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The command's name may hold anything, so fields are counted from its closing bracket.
        let [state, parent, _group, session, ..] =
            stat.rsplit_once(") ")?.1.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        (state != "Z").then_some(Process {
            pid,
            parent: parent.parse().ok()?,
            session: session.parse().ok()?,
        })
    };
    fs::read_dir("/proc").into_iter().flatten().filter_map(read).collect()
}

/// Kills what `pick` selects, again and again, since a process may fork while it is being found.
fn kill_all(pick: impl Fn(&[Process]) -> Vec<i32>) {
    let mut killed = HashSet::new();
    loop {
        let before = killed.len();
        for pid in pick(&processes())
            .into_iter()
            .filter(|pid| killed.insert(*pid))
            .filter_map(Pid::from_raw)
        {
            kill_process(pid, Signal::KILL).ok();
        }
        if killed.len() == before {
            return;
        }
    }
}

/// Kills the session that `leader` led.
pub fn kill_session(leader: Pid) {
    kill_all(|all| {
        all.iter()
            .filter(|process| process.session == leader.as_raw_pid())
            .map(|process| process.pid)
            .collect()
    });
}

fn select_descendants(processes: &[Process], ancestor: Pid) -> Vec<i32> {
    let mut pids = vec![ancestor.as_raw_pid()];
    let mut index = 0;
    while let Some(&parent) = pids.get(index) {
        let children = processes.iter().filter(|process| process.parent == parent);
        pids.extend(children.map(|process| process.pid));
        index += 1;
    }
    pids.split_off(1)
}

/// Returns the live descendants of `ancestor`, each after its parent.
pub fn list_descendants(ancestor: Pid) -> Vec<Pid> {
    select_descendants(&processes(), ancestor).into_iter().filter_map(Pid::from_raw).collect()
}

pub fn kill_descendants(ancestor: Pid) {
    kill_all(|processes| select_descendants(processes, ancestor));
}
