//! The pipeline's code, and the output that it must give.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::{Value, json};

use super::{
    Repos,
    inputs::{Entry, Input, RETAINED_INPUT},
};

/// Writes all that a datum sees, in `$seen`, to a file named for the datum. Also writes a file whose
/// path is in its input, so that paths move between datums and collide. Fails on the content `bad`.
const WRITE_OUTPUT: &str = r#"write_output() {
echo "$seen" > "out/$PACH_DATUM_ID"
case $seen in *:bad*) return 1;; *:file*) echo > out/x;; *:folder*) mkdir out/x; echo > out/x/y;; esac
}"#;

/// Appends to its scratch space, and so would also see what an earlier datum left there.
const ONE_SHOT: &str = r#"cd "$PFS"; grep -r '' in* >> "$TMPDIR/seen"
seen=$(LC_ALL=C sort "$TMPDIR/seen"); write_output"#;

/// Reads the retained input, `in0`, for its first datum only.
const PERSISTENT: &str = r#"while read -r line; do
id=${line#*'"PACH_DATUM_ID":"'}; PACH_DATUM_ID=${id%%'"'*}; cd "$PFS"
: "${retained:=$(grep -r '' in0)}"
seen=$({ echo "$retained"; grep -r '' in[1-9]*; } | LC_ALL=C sort)
if write_output; then echo ok; else echo bad; fi > "$TUSK_RESULTS"
done < "$TUSK_DATUMS""#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExecutionMode {
    OneShot,
    Persistent,
    /// Persistent, with `streamed_inputs` in its spec.
    PersistentWithDeclaredInputs,
}

/// `recovers` gives it an `err_cmd` that succeeds.
pub fn build_transform(mode: ExecutionMode, input: &Input, recovers: bool) -> Value {
    let is_persistent = mode != ExecutionMode::OneShot;
    let main = if is_persistent { PERSISTENT } else { ONE_SHOT };
    let mut transform = json!({
        "cmd": ["sh", "-c", format!("{WRITE_OUTPUT}\n{main}")],
        "err_cmd": [recovers.to_string()],
        "datum_stream": is_persistent,
    });
    if mode == ExecutionMode::PersistentWithDeclaredInputs {
        let names = input.list_names().into_iter().filter(|name| *name != RETAINED_INPUT);
        transform["streamed_inputs"] = names.collect();
    }
    transform
}

/// The sorted contents of the output, or `None` if the job must fail.
pub fn expected(
    datums: &BTreeSet<Vec<Entry>>,
    repos: &Repos,
    recovers: bool,
) -> Option<Vec<String>> {
    let (mut contents, mut claims) = (Vec::new(), 0);
    for datum in datums {
        let lines = datum.iter().flat_map(|entry| {
            let files = repos[entry.repo].iter().filter(|(path, _)| {
                **path == entry.path || (entry.path.ends_with('/') && path.starts_with(&entry.path))
            });
            files.map(|(path, text)| format!("{}{path}:{text}\n", entry.name))
        });
        let seen = lines.sorted().dedup().join("");
        match seen.contains(":bad") {
            true if recovers => continue,
            true => return None,
            false => claims += usize::from(seen.contains(":file") || seen.contains(":folder")),
        }
        contents.push(seen);
    }
    contents.extend((claims == 1).then(|| "\n".into()));
    (claims <= 1).then(|| contents.into_iter().sorted().collect())
}
