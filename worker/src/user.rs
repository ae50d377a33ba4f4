//! `transform.user`. The whole worker becomes that user, so that it can read nothing that the code cannot.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use rustix::process::{Gid, Uid, getegid, geteuid};

/// The lines of `/etc/passwd` or `/etc/group`, in fields. A static binary has no other way to them.
fn table(path: &str) -> Vec<Vec<String>> {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.lines()
        .map(|line| line.split(':').map(String::from).collect::<Vec<_>>())
        .filter(|fields| fields.len() >= 4)
        .collect()
}

/// The ID that a name or number stands for, and its line if it has one.
fn find<'a>(table: &'a [Vec<String>], given: &str) -> Option<(u32, Option<&'a Vec<String>>)> {
    let line = table.iter().find(|fields| fields[0] == given || fields[2] == given);
    Some((line.map_or(given, |fields| &fields[2]).parse().ok().filter(|id| *id != u32::MAX)?, line))
}

/// Takes `USER` or `USER:GROUP`, and returns the home folder if the user is now another. The
/// process must have no other thread.
pub fn assume(given: &str, folders: &[PathBuf]) -> Result<Option<String>> {
    let (users, groups) = (table("/etc/passwd"), table("/etc/group"));
    let (user, group) =
        given.split_once(':').map_or((given, None), |(user, group)| (user, Some(group)));
    let (uid, line) = find(&users, user).context("it is not in /etc/passwd")?;
    let gid = match group {
        Some(group) => find(&groups, group).context("the group is not in /etc/group")?.0,
        None => line.and_then(|fields| fields[3].parse().ok()).unwrap_or(uid),
    };
    if (geteuid().as_raw(), getegid().as_raw()) == (uid, gid) {
        return Ok(None);
    }
    folders.iter().try_for_each(|folder| std::os::unix::fs::chown(folder, Some(uid), Some(gid)))?;
    let has_user = |fields: &&Vec<String>| {
        line.is_some_and(|line| fields[3].split(',').any(|member| member == line[0]))
    };
    let more: Vec<_> = groups
        .iter()
        .filter(has_user)
        .filter_map(|fields| fields[2].parse().ok())
        .map(Gid::from_raw)
        .collect();
    set_ids(Uid::from_raw(uid), Gid::from_raw(gid), &more)?;
    Ok(Some(line.and_then(|fields| fields.get(5)).map_or("/".into(), String::clone)))
}

#[cfg(target_os = "linux")]
fn set_ids(uid: Uid, gid: Gid, groups: &[Gid]) -> Result<()> {
    rustix::thread::set_thread_groups(groups)?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(rustix::thread::set_thread_res_uid(uid, uid, uid)?)
}

#[cfg(not(target_os = "linux"))]
fn set_ids(_: Uid, _: Gid, _: &[Gid]) -> Result<()> {
    anyhow::bail!("that needs Linux")
}
