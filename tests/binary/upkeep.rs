//! `gc`, `fsck`, `backup` and `restore`.

use rustix::process::Signal;
use tusk_pfs::objects::numbered;

use crate::harness::{COPY, Tusk, input, spec};

/// Makes the folder `d` with two large files and many small ones.
const MAKE_DATA: &str = "mkdir -p d/one d/two; head -c 20000000 /dev/urandom >d/one/large; head -c 9000000 /dev/urandom >d/two/large
    for half in one two; do head -c 600000 /dev/urandom | split -b 2000 - d/$half/; done";

pub fn spoil_largest_pack(tusk: &Tusk, spoil: impl FnOnce(&mut Vec<u8>)) {
    let objects = tusk.objects();
    let name = numbered(
        "packs",
        objects.list("packs", 0).unwrap().into_iter().max_by_key(|(_, size)| *size).unwrap().0,
    );
    let mut bytes = objects.get(&name).unwrap().unwrap().to_vec();
    spoil(&mut bytes);
    objects.put(&name, vec![bytes.into()]).unwrap();
}

/// A figure of `gc` or `backup`.
pub fn figure(tusk: &Tusk, command: &str, name: &str) -> u64 {
    tusk.raw(command)[0][name].as_str().map_or(0, |number| number.parse().unwrap())
}

#[test]
fn case_15_copies_and_uploads_outlive_their_source_while_collections_run() {
    let tusk = Tusk::serving();
    tusk.ok(&format!(
        "{MAKE_DATA}; tusk create repo a; tusk create repo b; tusk put file -r a@master:/ -f d"
    ));
    tusk.ok("tusk start commit b@master; tusk copy file a@master:/one b@master:/one; tusk delete repo a");
    let mut collector = tusk.spawn("until test -e done; do tusk gc >/dev/null; done");
    tusk.ok("for round in 1 2 3; do tusk put file -r b@master:/two -f d/two; tusk delete file -r b@master:/two; done");
    tusk.ok("tusk put file -r b@master:/two -f d/two; tusk finish commit b@master; touch done");
    assert!(collector.wait().unwrap().success());
    assert_eq!(
        tusk.ok("tusk gc >/dev/null; tusk get file -r b@master:/ -o got; diff -r d got; tusk fsck"),
        "No errors found."
    );

    tusk.ok("tusk delete repo b; tusk gc");
    assert!(tusk.stored_bytes() < 3000, "{}", tusk.stored_bytes());
}

#[test]
fn case_16_a_truncated_pack_is_named_and_an_upload_heals_old_commits() {
    for loses_disk in [false, true] {
        let mut tusk = Tusk::serving();
        tusk.ok(
            "tusk create repo r; head -c 3000000 /dev/urandom >big; tusk put file r@master -f big",
        );
        let first = tusk.head("r@master");
        tusk.put("r@master:/small", "1");
        let second = tusk.head("r@master");
        tusk.stop(Signal::TERM);
        spoil_largest_pack(&tusk, |pack| pack.truncate(2_000_000));
        tusk.ok(if loses_disk { "rm -r server/sled server/pack-index" } else { "true" });
        tusk.serve("");

        tusk.fails("tusk get file r@master:/big", &["damaged", "/big", "tusk fsck"]);
        let found = tusk.fails(
            "tusk fsck >&2",
            &[
                &format!("file default/r@{first}:/big is damaged"),
                &format!("commit default/r@{second} has 1 damaged file"),
            ],
        );
        assert!(!found.contains("/small"), "{found}");
        // What the check has found outlasts a restart.
        tusk.stop(Signal::KILL);
        tusk.serve("");
        tusk.ok("tusk put file r@master -f big");
        tusk.ok(&format!("tusk get file r@{first}:/big | cmp - big; tusk fsck; tusk gc"));
        assert_eq!(
            tusk.ok("tusk get file r@master:/big | cmp - big; tusk fsck"),
            "No errors found."
        );
        assert!(tusk.stored_bytes() < 3_100_000);
    }
}

#[test]
fn a_store_that_has_lost_blobs_is_not_collected_until_their_repo_goes() {
    let mut tusk = Tusk::serving();
    tusk.ok("tusk create repo r; head -c 3000000 /dev/urandom | tusk put file r@master:/big");
    tusk.stop(Signal::TERM);
    spoil_largest_pack(&tusk, Vec::clear);
    tusk.ok("rm -r server/pack-index");
    tusk.serve("");
    tusk.fails("tusk gc", &["nothing is collected", "tusk fsck"]);
    assert_eq!(tusk.ok("tusk delete repo r; tusk gc >/dev/null; tusk fsck"), "No errors found.");
}

#[test]
fn a_check_rebuilds_a_damaged_checkpoint_from_the_servers_index() {
    let mut tusk = Tusk::serving();
    tusk.ok("for n in $(seq 40); do tusk create repo r$n; done; tusk gc");
    spoil_largest_pack(&tusk, |pack| pack[..2000].fill(0));
    tusk.ok("tusk fsck | grep 'has a new copy'; tusk gc");
    tusk.stop(Signal::KILL);
    tusk.ok("rm -r server/sled server/pack-index");
    tusk.serve("");
    assert_eq!(tusk.raw("tusk list repo").len(), 40);
}

#[test]
fn deleting_a_repo_frees_its_bytes_at_once_even_from_shared_packs() {
    let tusk = Tusk::serving();
    tusk.ok(&format!(
        "{MAKE_DATA}; tusk create repo keep; tusk create repo r; tusk put file -r r@master:/ -f d"
    ));
    tusk.create(&spec(
        "p",
        &input("r", "/*"),
        r#"tr a b <"$in/large" >"$PFS/out/${in##*/}"; echo logged"#,
        "",
    ));
    tusk.job("p");
    tusk.ok("tusk copy file r@master:/two/aa keep@master:/aa; tusk delete pipeline p; tusk delete repo r");

    let before = tusk.stored_bytes();
    let foretold = figure(&tusk, "tusk gc --dry-run", "freed_bytes");
    assert!(tusk.stored_bytes() > before - 100_000);
    let freed = figure(&tusk, "tusk gc", "freed_bytes");
    let left = tusk.stored_bytes();
    assert!(
        left < 10_000
            && freed.abs_diff(before - left) < 100_000
            && freed.abs_diff(foretold) < 100_000,
        "{before} {foretold} {freed} {left}"
    );
    tusk.ok("tusk get file keep@master:/aa | cmp - d/two/aa");
}

#[test]
fn collections_start_by_themselves_and_merge_small_packs() {
    let mut tusk = Tusk::new();
    tusk.serve("--gc-interval 0s");
    tusk.ok("tusk create repo r; for n in $(seq 20); do head -c 300000 /dev/urandom >$n; tusk put file r@master -f $n; done");
    let packs = |tusk: &Tusk| tusk.objects().list("packs", 0).unwrap().len();
    assert_eq!(packs(&tusk), 20);
    tusk.stop(Signal::TERM);
    tusk.serve("--gc-interval 50ms");
    while packs(&tusk) > 4 {
        tusk.ok("tusk get file r@master:/7 | cmp - 7");
    }
    tusk.ok("tusk delete repo r");
    while tusk.stored_bytes() > 10_000 {
        tusk.ok("tusk list repo");
    }
}

#[test]
fn what_crashes_leave_is_swept_and_a_store_without_its_journal_is_refused() {
    let mut tusk = Tusk::on_folder();
    tusk.serve("");
    tusk.ok("tusk create repo r; head -c 300000 /dev/urandom >f; tusk put file r@master -f f; tusk create repo gone; echo private | tusk put file gone@master:/a");
    tusk.stop(Signal::KILL);
    tusk.ok("cd server/store; cp ../../f packs/00000000000000aa; cp ../../f 'packs/00000000000000bb#1'; cp ../../f 'journal/0000000000000002#1'");
    tusk.serve("");
    assert!(figure(&tusk, "tusk delete repo gone; tusk gc", "freed_bytes") > 900_000);
    tusk.ok("! grep -r private server/store; test $(cat server/store/*/* | wc -c) -lt 310000; tusk get file r@master:/f | cmp - f");

    tusk.stop(Signal::TERM);
    tusk.fails(
        "rm -r server/store/journal; tusk serve --dir server --listen 127.0.0.1:0",
        &["has packs but no journal"],
    );
}

#[test]
fn a_backup_taken_during_writes_restores_and_the_next_sends_only_what_is_new() {
    let tusk = Tusk::with_pipeline(&format!("echo ran; {COPY}"), "");
    let [backups, mut old, mut new] = [(); 3].map(|()| Tusk::new());
    let backup = format!("tusk backup {}", backups.store);
    tusk.ok(&format!("{MAKE_DATA}; tusk put file -r r@master:/ -f d; tusk wait commit p@master; tusk create repo busy"));
    let robot =
        tusk.ok("tusk auth set repo p repoReader robot:ci; tusk auth get-robot-token ci -q");
    let mut writer = tusk.spawn(
        "until test -e done; do date +%N | tusk put file busy@master:/n; tusk gc >/dev/null; done",
    );
    let first = &tusk.raw(&backup)[0];
    tusk.ok("touch done");
    assert!(writer.wait().unwrap().success());

    tusk.ok("echo 1 | tusk put file r@master:/later; tusk wait commit p@master");
    let everything = "tusk list commit -x --raw; tusk list job -x --raw; tusk logs -p p";
    let before = tusk.ok(everything);
    assert!(figure(&tusk, &backup, "copied_bytes") < 4_500_000);

    let restore = format!("tusk restore {} --store", backups.store);
    tusk.ok(&format!("{restore} {} --at {}; {restore} {}", old.store, first["time"], new.store));
    for restored in [&mut old, &mut new] {
        restored.env.push(("TUSK_ROOT_TOKEN", "chosen".into()));
        restored.serve("");
        restored.ok(&tusk.expand(&format!("TUSK_TOKEN={robot} tusk get file -r p@master:/ -o got; diff -r -x later @HERE@/d got; tusk fsck")));
    }
    old.fails("tusk inspect file r@master:/later", &["not found"]);
    assert!(new.ok(everything) == before);
    new.put("r@master:/more", "1");
    assert_eq!(new.job("p").summary(), "success 1 processed 3 skipped");

    tusk.fails(&format!("{restore} {}", new.store), &["holds a store"]);
    tusk.fails(&format!("tusk backup {}", new.store), &["holds a store"]);
    tusk.fails(
        &format!("tusk serve --dir other --listen 127.0.0.1:0 --store {}", backups.store),
        &["tusk restore"],
    );
    tusk.ok(&format!("tusk delete pipeline p; tusk delete repo r; tusk gc; {backup} --keep 1"));
    assert_eq!(tusk.ok(&format!("tusk restore {} --list | wc -l", backups.store)), "1");
    assert!(backups.stored_bytes() < 1_000_000);
}

#[test]
fn the_folder_of_tusk_run_is_looked_after_with_no_server() {
    let tusk = Tusk::new();
    tusk.write("d/a", "1");
    tusk.write("p.yaml", spec("p", &input("r", "/*"), COPY, ""));
    let run = "tusk run -f p.yaml --in r=d";
    tusk.ok(&format!(
        "{run}; tusk gc --dir .tusk; tusk fsck --dir .tusk; tusk backup saved --dir .tusk"
    ));
    assert_eq!(
        tusk.ok(&format!("rm -r .tusk; tusk restore saved --store .tusk/store >&2; {run}")),
        "p: 0 ran, 1 skipped"
    );
    tusk.fails("tusk gc --dir d", &["holds no store"]);
    // A run that stops cleanly leaves no record behind for good.
    assert_eq!(tusk.ok(&format!("for n in 1 2 3 4; do {run} >&2; done; tusk gc --dir .tusk >&2; find .tusk/store/journal -empty")), "");
}

#[test]
fn a_backup_replaces_its_copy_of_a_pack_that_was_put_back() {
    let mut tusk = Tusk::on_folder();
    tusk.serve("");
    tusk.ok("head -c 900000 /dev/urandom >f; tusk create repo r; tusk put file r@master:/f -f f");
    let flip = |bytes: &mut Vec<u8>| bytes[1000] ^= 1;
    spoil_largest_pack(&tusk, flip);
    tusk.fails(&tusk.expand("tusk backup @HERE@/copy"), &["damaged"]);
    spoil_largest_pack(&tusk, flip);
    tusk.ok(&tusk
        .expand("tusk fsck; tusk backup @HERE@/copy; tusk restore @HERE@/copy --store restored"));
}

#[test]
fn a_backup_is_verified_and_mended_and_keeps_out_of_other_files() {
    let mut tusk = Tusk::on_folder();
    tusk.serve("");
    tusk.ok("head -c 900000 /dev/urandom >f; tusk create repo r; tusk put file r@master:/f -f f; tusk backup copy");
    tusk.ok("printf rot | dd of=$(ls -S copy/packs/* | head -1) bs=1 seek=1000 conv=notrunc");
    tusk.fails("tusk restore copy --store spoilt", &["damaged"]);
    tusk.ok("tusk backup copy --verify; tusk restore copy --store sound");
    tusk.fails("tusk backup .", &["has other files"]);
    tusk.fails("tusk restore copy --store .", &["has other files"]);
    tusk.fails("tusk backup server/copy", &["lost with the store"]);
}

#[test]
fn no_command_comes_to_another_store_unasked() {
    let mut tusk = Tusk::on_folder();
    tusk.serve("");
    tusk.ok("tusk create repo r; tusk backup copy; tusk restore copy --store drill; tusk create repo later");
    let mut drill = tusk.spawn("exec tusk serve --dir other --store drill --listen 127.0.0.1:0");
    tusk.until("tusk config list context | grep -q local-");
    tusk.ok("tusk inspect repo later");
    tusk.fails("PACH_CONTEXT=$(tusk config list context | grep -o 'local-[0-9a-f]*') tusk inspect repo later", &["not found"]);
    drill.kill().unwrap();
    drill.wait().unwrap();
    tusk.fails(
        "tusk serve --dir other --listen 127.0.0.1:0",
        &["last used with another store", "/drill"],
    );

    tusk.fails("echo wrong | tusk auth use-auth-token", &["not kept"]);
    tusk.ok("tusk auth get-robot-token x -q | tusk auth use-auth-token");
    assert!(tusk.ok("PACH_CONTEXT=local-root tusk auth whoami").contains("pach:root"));
}

#[test]
fn one_retention_flag_leaves_the_other_as_it_was() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r --keep-days 30; for name in a b c; do echo | tusk put file r@master:/$name; done");
    assert_eq!(tusk.ok("tusk update repo r --keep-commits 1; tusk gc >&2; tusk list commit r --raw | grep -c '^}'"), "3");
}
