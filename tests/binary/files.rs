use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::harness::Tusk;

fn with_repo() -> Tusk {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; mkdir -p x/dir/s y/e; echo a >x/a; echo b >x/dir/s/b; echo c >y/c; echo f >y/e/.f");
    tusk
}

#[test]
fn sources_land_where_pachctl_puts_them() {
    let tusk = with_repo();
    let forms = [
        ("", "-f x/a", "a=a"),
        ("", "-f x/a --full-path", "x/a=a"),
        (":/p", "-f x/a --full-path", "p=a"),
        (":/p/", "-f x/a --full-path", "p/x/a=a"),
        (":/p", "-f x/a,y/c", "p/a=a p/c=c"),
        (":p", "-c <x/a", "p=a"),
        ("", "-r -f x/dir/", "dir/s/b=b"),
        (":/p", "-r -f x/dir", "p/s/b=b"),
        (":/p", "-r -f x/dir --full-path", "p/x/dir/s/b=b"),
        (":/", "-r -f x/dir", "s/b=b"),
        (":/p", "-r -f x/dir -f y/e", "p/dir/s/b=b p/e/.f=f"),
        ("", "-r -f y/e/../e/..", "c=c e/.f=f"),
        ("", "-i list", "a=a c=c"),
    ];
    tusk.write("list", "\u{feff}x/a\r\n\r\ny/c\r\n");
    for (branch, (path, flags, files)) in forms.into_iter().enumerate() {
        tusk.ok(&format!("tusk put-file r@b{branch}{path} {flags}"));
        assert_eq!(tusk.files(&format!("r@b{branch}")), files, "{path} {flags}");
    }
    tusk.ok("cd y/e; tusk put file -r r@dot -f .");
    assert_eq!(tusk.files("r@dot"), ".f=f");
}

#[test]
fn a_large_file_comes_back_whole_and_an_append_gives_the_same_hash() {
    let tusk = with_repo();
    let mut bytes = vec![0; 40 << 20];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    tusk.write("whole", &bytes);
    tusk.write("head", &bytes[..30_000_001]);
    tusk.write("tail", &bytes[30_000_001..]);
    tusk.ok("tusk put file r@master -f whole; tusk put file r@master:/joined -f head; tusk put file -a r@master:/joined -f tail");
    tusk.ok("tusk get file r@master:/joined | cmp - whole; tusk get file r@master:/whole --offset 30000001 -o got; cmp got tail");
    let files = tusk.raw("tusk list files r@master");
    assert_eq!(files[0]["hash"], files[1]["hash"]);
    let stored: u64 = tusk.stored_bytes();
    assert!(stored < 42 << 20, "the same content was stored again: {stored}");
}

#[test]
fn listings_globs_and_diffs_are_in_path_order() {
    let tusk = with_repo();
    tusk.ok("mkdir -p d/a; echo 1 >d/a.txt; echo 22 >d/a/b; echo 3 >d/a0; tusk put file -r r@master:/ -f d");
    assert_eq!(tusk.ok("tusk list file r@master"), "SIZE\tNAME\n2B\t/a.txt\n3B\t/a/\n2B\t/a0");
    assert_eq!(tusk.ok("tusk glob file 'r@master:/**b'"), "SIZE\tNAME\n3B\t/a/b");
    assert_eq!(tusk.ok("tusk get file 'r@master:/*.txt'"), "1");
    tusk.fails("tusk get file 'r@master:/a?*'", &["several files", "-r"]);
    assert!(tusk.ok("tusk inspect file r@master:/a").starts_with("Path: /a/\nType: dir\nSize: 3B"));

    tusk.ok("echo 23 >d/a/b; rm d/a0; tusk put file -r --sync r@master:/ -f d");
    let changed = "OP\tSIZE\tNAME\n-\t7B\t/\n+\t5B\t/\n-\t3B\t/a/\n+\t3B\t/a/\n-\t3B\t/a/b\n+\t3B\t/a/b\n-\t2B\t/a0";
    assert_eq!(tusk.ok("tusk diff file r@master --name-only"), changed);
    assert!(!tusk.ok("tusk diff file r@master --name-only --shallow").contains("/a/b"));
    assert_eq!(
        tusk.ok("tusk diff file r@master:/a r@master^:/a"),
        "--- a/a/b\n+++ b/a/b\n@@ -1 +1 @@\n-22\n+23"
    );
}

#[test]
fn copies_merge_and_deletes_want_to_be_told_of_directories() {
    let tusk = with_repo();
    tusk.ok("tusk create repo s; tusk put file -r r@master:/ -f x; tusk put file s@master:/to/s/kept -f y/c");
    tusk.ok("tusk copy file r@master:/dir s@master:/to; tusk copy file r@master:/a s@master:/; tusk copy file -a r@master:/a s@master:/a");
    assert_eq!(tusk.files("s@master"), "a=a\na to/s/b=b to/s/kept=c");
    tusk.fails("tusk copy file r@master:/missing s@master:/m", &["file /missing not found"]);
    tusk.fails("tusk delete file s@master:/to", &["add -r"]);
    tusk.ok("tusk delete repo r; tusk delete file -r s@master:/a");
    assert_eq!(tusk.files("s@master"), "to/s/b=b to/s/kept=c");
    tusk.ok("tusk delete file s@master:/");
    assert_eq!(tusk.files("s@master"), "");
}

#[test]
fn sync_makes_one_directory_equal_to_the_folder() {
    let tusk = with_repo();
    let sync = "tusk put file -r --sync r@master:/d -f x";
    tusk.put("r@master:/outside", "o");
    tusk.put("r@master:/d/stale", "s");
    tusk.ok(sync);
    assert_eq!(tusk.files("r@master"), "d/a=a d/dir/s/b=b outside=o");
    let head = tusk.head("r@master");
    tusk.ok(sync);
    assert_eq!(tusk.head("r@master"), head);

    // Same size and the same mtime; a file and a directory that swap kinds; the executable bit.
    tusk.ok(&format!("cp -p x/a old; echo A >x/a; touch -r old x/a; rm -r x/dir; echo d >x/dir; chmod +x x/dir; {sync}"));
    assert_eq!(tusk.files("r@master"), "d/a=A d/dir=d outside=o");
    tusk.ok("test -x .got/d/dir && ! test -x .got/d/a");
    tusk.put("r@master:/d/a", "changed by someone else");
    tusk.ok(sync);
    assert_eq!(tusk.files("r@master"), "d/a=A d/dir=d outside=o");
}

#[cfg(target_os = "linux")]
#[test]
fn sync_reads_only_changed_files() {
    let tusk = with_repo();
    tusk.write("x/large", vec![7; 8 << 20]);
    // A shell counts the reads of the children that it has waited for.
    let bytes_read = |script: &str| -> u64 {
        let counts =
            tusk.ok(&format!("{script} tusk put file -r --sync r@master:/ -f x; cat /proc/$$/io"));
        counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
    };
    assert!(bytes_read("") > 8 << 20);
    // The first may have come too soon after the write for the file's stamp to be trusted.
    bytes_read("");
    assert!(bytes_read("echo new >x/a;") < 1 << 20);
    assert_eq!(tusk.ok("tusk get file r@master:/a"), "new");
}

#[test]
fn writers_at_once_all_land() {
    let tusk = with_repo();
    tusk.ok("for n in 1 2 3 4 5 6 7 8; do (for m in a b c; do echo $n | tusk put file -a r@master:/$m; done) & done; wait");
    assert_eq!(tusk.raw("tusk list commit r@master").len(), 24);
    assert_eq!(tusk.ok("tusk get file r@master:/c | sort | tr -d '\n'"), "12345678");
}
