//! Finds the process of the user's code at the other end of a loopback TCP connection.

use std::{fs, net::SocketAddrV4, os::unix::fs::MetadataExt, path::PathBuf};

use rustix::process::{Pid, getpid};

struct Socket {
    owner_uid: u32,
    inode: u64,
}

/// Returns the descendant of the worker that connected from `client` to `server`, if one did.
pub fn find_peer_process(client: SocketAddrV4, server: SocketAddrV4) -> Option<Pid> {
    // gRPC's C core connects to IPv4 addresses from IPv6 sockets.
    let socket = ["/proc/net/tcp6", "/proc/net/tcp"]
        .into_iter()
        .find_map(|path| find_socket(&fs::read_to_string(path).ok()?, client, server))?;
    tusk_os::list_descendants(getpid()).into_iter().find(|pid| has_socket(*pid, &socket))
}

fn find_socket(table: &str, client: SocketAddrV4, server: SocketAddrV4) -> Option<Socket> {
    const ESTABLISHED: &str = "01";

    for line in table.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        if let [_, local, remote, ESTABLISHED, _, _, _, uid, _, inode, ..] = fields[..]
            && is_address(local, client)
            && is_address(remote, server)
        {
            return Some(Socket { owner_uid: uid.parse().ok()?, inode: inode.parse().ok()? });
        }
    }
    None
}

/// Returns whether a field of the socket table is `address`, as IPv4 or as IPv4-mapped IPv6.
fn is_address(field: &str, address: SocketAddrV4) -> bool {
    let Some((ip, port)) = field.split_once(':') else { return false };
    u16::from_str_radix(port, 16) == Ok(address.port())
        && (ip == format_ip(&address.ip().octets())
            || ip == format_ip(&address.ip().to_ipv6_mapped().octets()))
}

/// The kernel prints an address as 32-bit words in native byte order.
fn format_ip(octets: &[u8]) -> String {
    let (words, _) = octets.as_chunks();
    words.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect()
}

fn has_socket(pid: Pid, socket: &Socket) -> bool {
    let process_directory = PathBuf::from(format!("/proc/{}", pid.as_raw_pid()));
    // The descriptors of code that has switched to another user cannot be inspected.
    if fs::read_link(process_directory.join("cwd")).is_err() {
        let is_other_user = socket.owner_uid != rustix::process::geteuid().as_raw();
        return is_other_user
            && fs::metadata(process_directory).is_ok_and(|own| own.uid() == socket.owner_uid);
    }

    let link_target = PathBuf::from(format!("socket:[{}]", socket.inode));
    let Ok(descriptors) = fs::read_dir(process_directory.join("fd")) else { return false };
    descriptors
        .flatten()
        .any(|descriptor| fs::read_link(descriptor.path()).is_ok_and(|path| path == link_target))
}
