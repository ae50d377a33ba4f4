//! Decides which temporary directories of an image a worker may empty between attempts.

use tusk_proto::pps::CreatePipelineRequest;

const SHARED_MEMORY_DIRECTORY: &str = "/dev/shm";
const TEMPORARY_DIRECTORIES: [&str; 3] = ["/tmp", "/var/tmp", SHARED_MEMORY_DIRECTORY];

/// Returns the directories that `pod_spec` and `pod_patch` do not name. One that they name can be
/// a volume, to which a sidecar, another pod or the node writes too.
pub fn list_private_directories(spec: &CreatePipelineRequest) -> Vec<String> {
    let patches = format!("{}{}", spec.pod_spec, spec.pod_patch).replace("\\/", "/");
    let is_shared = |path: &str| {
        patches.contains(&format!("\"{path}\""))
            || patches.contains(&format!("\"{path}/\""))
            || (path == SHARED_MEMORY_DIRECTORY && patches.contains("hostIPC"))
    };
    TEMPORARY_DIRECTORIES.into_iter().filter(|path| !is_shared(path)).map(String::from).collect()
}

#[test]
fn a_directory_that_a_patch_may_share_is_not_private() {
    for (pod_patch, expected) in [
        ("", &["/tmp", "/var/tmp", "/dev/shm"][..]),
        (r#"[{"value": {"mountPath": "/tmp/data"}}]"#, &["/tmp", "/var/tmp", "/dev/shm"]),
        (r#"[{"value": {"mountPath": "/var/tmp/"}}]"#, &["/tmp", "/dev/shm"]),
        (r#"[{"value": {"mountPath": "\/tmp"}}]"#, &["/var/tmp", "/dev/shm"]),
        (r#"[{"path": "/hostIPC", "value": true}]"#, &["/tmp", "/var/tmp"]),
    ] {
        let spec = CreatePipelineRequest { pod_patch: pod_patch.into(), ..Default::default() };
        assert_eq!(list_private_directories(&spec), expected, "{pod_patch}");
    }
}
