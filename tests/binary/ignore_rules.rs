//! Which local files are uploaded as code and as data.

use crate::harness::{COPY, Tusk, input, spec};

const TOOL_STATE_FILES: [&str; 14] = [
    ".git/config",
    ".dvc/config.local",
    ".env",
    "sub/.env.production",
    ".aws/credentials",
    "id_ed25519",
    "sub/__pycache__/a.pyc",
    "environment/pyvenv.cfg",
    "environment/lib/site.py",
    "state/tusk.lock",
    "state/secrets.key",
    ".DS_Store",
    "sub/.a.swp",
    "sub/a~",
];

fn serve_with_files(directory: &str, paths: &[&str]) -> Tusk {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    create_files(&tusk, directory, paths);
    tusk
}

fn create_files(tusk: &Tusk, directory: &str, paths: &[&str]) {
    for path in paths {
        tusk.write(&format!("{directory}/{path}"), "");
    }
}

/// Returns the sorted paths of a commit's files, separated by spaces.
fn list_paths(tusk: &Tusk, commit: &str) -> String {
    tusk.ok(&format!("rm -rf .got; tusk get file -r {commit}:/ -o .got"));
    tusk.ok("cd .got; find . -type f | cut -c 3- | LC_ALL=C sort").replace('\n', " ")
}

/// Applies a spec whose `transform.code` is `directory`, and returns the paths of its code.
fn apply_code(tusk: &Tusk, directory: &str, flags: &str) -> String {
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, &format!("  code: {directory}")));
    tusk.ok(&format!("tusk apply -f p.yaml {flags}"));
    list_paths(tusk, "p.spec@master")
}

/// Mirrors `data` with `flags`, and returns the paths in the repo.
fn sync_data(tusk: &Tusk, flags: &str) -> String {
    tusk.ok(&format!("tusk put file -r --sync r@master:/ -f data {flags}"));
    list_paths(tusk, "r@master")
}

#[test]
fn tool_state_is_excluded_from_data_and_code() {
    let tusk = serve_with_files("data", &TOOL_STATE_FILES);
    create_files(&tusk, "data", &["sub/a", ".env.example", ".hidden"]);
    tusk.ok("ln -s lib data/environment/lib64; ln -s environment data/linked-environment");
    let expected_paths = ".env.example .hidden sub/a";

    tusk.ok("tusk put file -r r@put:/ -f data");
    assert_eq!(list_paths(&tusk, "r@put"), expected_paths);
    assert_eq!(sync_data(&tusk, ""), expected_paths);
    assert_eq!(apply_code(&tusk, "data", ""), expected_paths);

    tusk.write("q.yaml", spec("q", &input("s", "/*"), COPY, ""));
    tusk.ok("tusk run -f q.yaml --in s=data --dir server");
    assert_eq!(list_paths(&tusk, "s@master"), expected_paths);
}

#[test]
fn the_config_file_is_excluded_under_any_name() {
    let tusk = serve_with_files("data", &["a"]);
    tusk.ok("cp config.json data/client.json");
    tusk.ok("PACH_CONFIG=data/client.json tusk put file -r r@master:/ -f data");
    assert_eq!(list_paths(&tusk, "r@master"), "a");
}

#[test]
fn the_command_names_what_it_excluded() {
    let tusk = serve_with_files("data", &["a", ".tuskignore"]);
    let put = "tusk put file -r r@master:/ -f data 2>&1";
    assert_eq!(tusk.ok(put), "");

    create_files(&tusk, "data", &[".env", ".git/a", ".git/b"]);
    assert_eq!(tusk.ok(put), "Excluded from data: .env, .git/ (to upload: --include PATTERN)");

    create_files(&tusk, "data", &["1~", "2~", "3~", "4~", "5~"]);
    assert!(tusk.ok(put).contains("1~, 2~, 3~ and 2 more"));
}

#[test]
fn tool_state_can_be_included_by_a_flag_or_by_tuskignore() {
    let tusk = serve_with_files("data", &[".env", ".git/config", "environment/pyvenv.cfg"]);
    assert_eq!(
        sync_data(&tusk, "--include .git --include environment"),
        ".git/config environment/pyvenv.cfg"
    );
    assert_eq!(sync_data(&tusk, "--include '*'"), ".env .git/config environment/pyvenv.cfg");

    tusk.write("data/.tuskignore", "!.env\n");
    assert_eq!(sync_data(&tusk, ""), ".env");
    assert_eq!(sync_data(&tusk, "--exclude .env"), "");
}

#[test]
fn an_allowlist_does_not_include_tool_state() {
    let tusk =
        serve_with_files("data", &["sub/a.csv", "sub/b.txt", ".git/c.csv", "all/.env", "all/d"]);
    tusk.write("data/.tuskignore", "*\n!*/\n!*.csv\n!all/**\n");
    assert_eq!(sync_data(&tusk, ""), "all/d sub/a.csv");
}

#[test]
fn a_source_that_is_named_explicitly_is_put() {
    let tusk = serve_with_files(".", &[".env", ".git/config", "environment/pyvenv.cfg", "listed"]);
    tusk.write(".tuskignore", "listed\nenvironment/\n");
    tusk.ok("tusk put file -r r@master -f .env -f .git -f environment -f listed");
    assert_eq!(list_paths(&tusk, "r@master"), ".env .git/config environment/pyvenv.cfg listed");
}

#[test]
fn tuskignore_files_apply_from_parents_and_subdirectories() {
    let paths = ["a.log", "raw/b", "sub/raw/c", "sub/kept.log", "sub/d.tmp", "tail/e.tmp"];
    let tusk = serve_with_files("data", &paths);
    tusk.write(".tuskignore", "*.log\n/data/raw/\n");
    tusk.write("data/sub/.tuskignore", "!kept.log\n*.tmp\n");
    assert_eq!(sync_data(&tusk, ""), "sub/kept.log sub/raw/c tail/e.tmp");
}

#[test]
fn exclude_takes_gitignore_patterns() {
    let tusk = serve_with_files("data", &["a.log", "raw/b", "sub/c.log", "sub/raw/d"]);
    let flags = "--exclude '*.log' --exclude ./raw";
    assert_eq!(sync_data(&tusk, flags), "sub/raw/d");
    assert_eq!(apply_code(&tusk, "data", flags), "sub/raw/d");
}

#[test]
fn excluded_entries_need_not_be_uploadable() {
    let tusk = serve_with_files("data", &["a"]);
    tusk.ok(r"cd data; mkfifo fifo.tmp; ln -s missing dangling.tmp; touch $(printf '\377').tmp");
    assert_eq!(sync_data(&tusk, "--exclude '*.tmp'"), "a");
}

#[test]
fn data_does_not_honour_gitignore() {
    let tusk = serve_with_files(".", &[".git/config", "data/a.csv"]);
    tusk.write(".gitignore", "*.csv\n");
    tusk.write("data/.gitignore", "*\n");
    assert_eq!(sync_data(&tusk, ""), ".gitignore a.csv");
}

#[test]
fn code_honours_the_gitignore_files_of_its_repository_only() {
    let paths = ["main.py", "key.pem", "build/a", "sub/b.log", "sub/public.pem", "c.log", "d.txt"];
    let tusk = serve_with_files("project/code", &paths);
    tusk.write(".gitignore", "*.py\n");
    tusk.write(".config/git/ignore", "*.txt\n");
    tusk.write("project/.git/info/exclude", "*.txt\n");
    tusk.write("project/.gitignore", "*.pem\n/code/build\n");
    tusk.write("project/code/sub/.gitignore", "*.log\n!public.pem\n");

    let expected_paths = "c.log d.txt main.py sub/.gitignore sub/public.pem";
    assert_eq!(apply_code(&tusk, "project/code", ""), expected_paths);
}

#[test]
fn code_that_git_ignores_as_a_whole_is_uploaded() {
    let tusk = serve_with_files(".", &[".git/config", "build/main.py", "build/key.pem"]);
    tusk.write(".gitignore", "build/\n*.pem\n");
    assert_eq!(apply_code(&tusk, "build", ""), "main.py");

    tusk.write(".gitignore", "*\n");
    assert_eq!(apply_code(&tusk, "build", ""), "key.pem main.py");
}

#[test]
fn tuskignore_overrides_gitignore() {
    let tusk = serve_with_files("code", &["model.bin", "other.bin"]);
    tusk.write("code/.gitignore", "*.bin\n");
    tusk.write("code/.tuskignore", "!model.bin\n");
    assert_eq!(apply_code(&tusk, "code", ""), ".gitignore model.bin");
}

#[test]
fn new_tool_state_in_code_reruns_nothing() {
    let tusk = Tusk::new();
    create_files(&tusk, ".", &["code/main.py", "data/a"]);
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, "  code: code"));
    let run = "tusk run -f p.yaml --in r=data";
    tusk.ok(run);

    create_files(&tusk, "code", &TOOL_STATE_FILES);

    assert_eq!(tusk.ok(run), "p: 0 ran, 1 skipped");
}

#[test]
fn ignore_files_are_read_in_the_encodings_that_editors_write() {
    let tusk = serve_with_files("data", &["first", "kept", "zweite-ä"]);
    let utf16 = "\u{feff}first\r\nzweite-ä\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    let variants: [Vec<u8>; 4] = [
        "\u{feff}first\r\n\r\nzweite-ä  \r\n".into(),
        "first\rzweite-ä\r".into(),
        utf16.collect(),
        [b"# Latin-1 \xe4\n", "first\nzweite-ä".as_bytes()].concat(),
    ];
    for content in variants {
        tusk.write("data/.tuskignore", &content);
        assert_eq!(sync_data(&tusk, ""), "kept", "{content:?}");
    }
}

#[test]
fn an_unusable_pattern_fails_with_its_location() {
    let tusk = serve_with_files("data", &["a"]);
    let put = "tusk put file -r r@master:/ -f data";
    tusk.fails(&format!("{put} --exclude '[z-a]'"), &["--exclude [z-a]"]);

    tusk.write("data/.tuskignore", b"a\nsecret-\xe4\n");
    tusk.fails(put, &[".tuskignore, line 2", "UTF-8"]);
    assert_eq!(tusk.ok("tusk list commit r --raw"), "");
}

#[test]
fn sync_removes_files_that_are_now_excluded_and_says_so() {
    let tusk = serve_with_files("data", &[".env", "a"]);
    assert_eq!(sync_data(&tusk, "--include .env"), ".env a");

    let notes = tusk.ok("tusk put file -r --sync r@master:/ -f data 2>&1");

    assert!(notes.contains("omits 1 excluded file"), "{notes}");
    assert_eq!(list_paths(&tusk, "r@master"), "a");
}

#[test]
fn untar_excludes_members_by_name() {
    let tusk = serve_with_files("data", &["a", "._a", "b.log", "sub/.git/config", "sub/.env"]);
    tusk.ok("ln -s config data/sub/.git/link; tar czf data.tgz -C data .");

    tusk.ok("tusk put file --untar r@master -f data.tgz --exclude '*.log' --include .env");

    assert_eq!(list_paths(&tusk, "r@master"), "a sub/.env");
}

#[test]
fn a_datum_output_is_not_filtered() {
    let tusk = Tusk::with_pipeline(r#"cd "$PFS/out"; echo '*' >.tuskignore; touch .env"#, "");
    tusk.put("r@master:/a", "");
    tusk.job("p");
    assert_eq!(list_paths(&tusk, "p@master"), ".env .tuskignore");
}

#[test]
fn credential_names_are_excluded_in_any_letter_case() {
    let credentials = [
        "prod.env",
        ".ENV",
        ".Env.local",
        "ID_RSA",
        ".Renviron",
        ".docker/config.json",
        "sub/.streamlit/secrets.toml",
    ];
    let tusk = serve_with_files("data", &credentials);
    let expected_paths = [".streamlit/config.toml", "config.json", "example.env", "xenv", "日本"];
    create_files(&tusk, "data", &expected_paths);
    assert_eq!(sync_data(&tusk, ""), expected_paths.join(" "));
}

#[test]
fn a_symlink_to_a_credential_is_excluded_and_reported() {
    let targets = [".env", ".aws/sso/token", ".docker/config.json", "vault/blob", "data/a"];
    let tusk = serve_with_files(".", &targets);
    tusk.ok("ln -s vault/blob prod.env; ln -s vault .kube; ln -s .aws/sso alias");

    for target in [
        "../.env",
        "$PWD/.env",
        "../.aws",
        "../.aws/sso/token",
        "../.docker/config.json",
        "../prod.env",
        "../.kube/blob",
        "../alias/token",
    ] {
        tusk.ok(&format!("ln -sfn {target} data/link"));
        let notes = tusk.ok("tusk put file -r r@master:/ -f data 2>&1");
        assert!(notes.contains("Excluded from data: link"), "{target}: {notes}");
        assert_eq!(list_paths(&tusk, "r@master"), "a");
    }
    assert_eq!(apply_code(&tusk, "data", ""), "a");
    assert_eq!(sync_data(&tusk, ""), "a");
    assert_eq!(sync_data(&tusk, "--include link"), "a link");
}

#[test]
fn a_symlink_into_a_cache_is_uploaded() {
    let targets = [".cache/hub/blobs/1", "data/.git/annex/objects/2", "data/.dvc/cache/3"];
    let tusk = serve_with_files(".", &targets);
    tusk.ok("ln -s ../.cache/hub/blobs/1 .git/annex/objects/2 .dvc/cache/3 data");
    assert_eq!(sync_data(&tusk, ""), "1 2 3");
}

#[test]
fn a_symlink_within_a_named_credential_directory_is_uploaded() {
    let tusk = serve_with_files(".aws", &["a"]);
    tusk.ok("ln -s a .aws/link; tusk put file -r r@master:/ -f .aws");
    assert_eq!(list_paths(&tusk, "r@master"), "a link");
}
