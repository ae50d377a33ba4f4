use crate::harness::{COPY, Tusk, input, spec};

#[test]
fn bad_requests_say_why_and_change_nothing() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r; echo 1 | tusk put file r@master:/a; mkdir d loop; echo 1 >d/a; ln -s nowhere d/z; ln -s . loop/self");
    let good = spec("good", &input("r", "/*"), COPY, "---");
    tusk.write("missing.yaml", good.clone() + &spec("p", &input("nope", "/*"), COPY, ""));
    tusk.write(
        "cycle.yaml",
        spec("a", &input("b", "/*"), COPY, "---") + &spec("b", &input("a", "/*"), COPY, ""),
    );
    tusk.write("image.yaml", spec("p", &input("r", "/*"), COPY, "  image: ubuntu:24.04"));
    tusk.write("code.yaml", spec("p", &input("r", "/*"), COPY, "  code: ./nope"));
    tusk.write("taken.yaml", good + &spec("r", &input("good", "/*"), COPY, ""));
    let state = "tusk list commit -x --raw; tusk list repo --all --raw; tusk list pipeline --raw";
    let before = tusk.ok(state);

    let refusals: &[(&str, &[&str])] = &[
        ("tusk create repo 'a b'", &["only alphanumeric"]),
        ("tusk create repo r", &["already exists"]),
        ("tusk delete repo r@master", &["more than a repo"]),
        ("tusk list file r", &["REPO@master"]),
        ("tusk list file @master", &["REPO@BRANCH"]),
        ("tusk list file r@nope", &["branch \"nope\" not found"]),
        ("tusk get file r@master:/nope -o got; test -e got", &["file /nope not found"]),
        ("tusk glob file 'r@master:/{a'", &["never closed"]),
        ("tusk put file nope@master -f d/a", &["repo default/nope not found", "tusk create repo"]),
        ("tusk put file r@master:/../x -f d/a", &["relative file paths"]),
        ("tusk put file \"r@master:/$(printf 'a\\tb')\" -f d/a", &["not allowed in path"]),
        ("tusk put file r@master -f d/a,nope", &["cannot read nope"]),
        ("tusk put file r@master -f d/a,./d/a", &["both become /a"]),
        ("tusk put file r@master -f d", &["add -r"]),
        ("tusk put file -r r@master -f d", &["d/z"]),
        ("tusk put file -r r@master -f loop", &["loop/self", "link to a folder"]),
        ("tusk put file -r --sync r@master:/ -f nope", &["cannot read nope"]),
        ("tusk put file r@master", &["-f"]),
        ("tusk inspect job good", &["PIPELINE@ID"]),
        ("tusk logs -p nope", &["could not get", "not found"]),
        ("tusk list nonsense", &["unrecognized"]),
        ("tusk apply -f missing.yaml", &["repo default/nope not found"]),
        ("tusk apply -f cycle.yaml", &["cycle"]),
        ("tusk apply -f image.yaml", &["transform.image", "--runner host"]),
        ("tusk apply -f code.yaml", &["transform.code", "nope"]),
        ("tusk apply -f taken.yaml", &["repo default/r already exists"]),
        ("tusk apply -f /dev/zero", &["limit"]),
    ];
    for (command, fragments) in refusals {
        tusk.fails(command, fragments);
    }
    assert!(
        tusk.ok("head -n 4 missing.yaml | tusk create pipeline --dry-run")
            .contains("\"datumTries\": \"3\"")
    );
    assert_eq!(tusk.ok(state), before);
    tusk.ok("! test -e got");
}

#[test]
fn a_store_that_cannot_be_written_refuses_the_change_and_recovers() {
    let mut tusk = Tusk::on_folder();
    tusk.serve("");
    tusk.ok("tusk create repo r; head -c 1000000 /dev/urandom >large; tusk put file r@master:/a -f /dev/null");
    for folder in ["packs", "journal"] {
        tusk.ok(&format!("cd server/store; mkdir -p {folder}; mv {folder} away; touch {folder}"));
        tusk.fails("tusk put file r@master -f large", &["the object store failed"]);
        tusk.ok(&format!("cd server/store; rm {folder}; mv away {folder}"));
        assert_eq!(tusk.files("r@master"), "a=");
    }
    tusk.ok("tusk put file r@master -f large; tusk get file r@master:/large | cmp - large");
}

#[test]
fn specs_saved_on_other_systems_mean_the_same() {
    let tusk = Tusk::serving();
    tusk.ok("tusk create repo r");
    let clean = "pipeline:\n  name: p\ninput:\n  pfs: {repo: r, glob: /*}\ntransform:\n  cmd: [sh]\n  stdin:\n    - |\n      echo é😀\n      true\n";
    tusk.write("p.yaml", clean);
    tusk.ok("tusk apply -f p.yaml");
    let utf16 =
        "\u{feff}".encode_utf16().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let json = "{\n\t\"$schema\": \"x\",\n\t\"pipeline\": {\"name\": \"p\"},\n\t\"input\": {\"pfs\": {\"repo\": \"r\", \"glob\": \"\\/*\"}},\n\t\"transform\": {\"cmd\": [\"sh\"], \"stdin\": [\"echo \\u00e9\\ud83d\\ude00\\ntrue\\n\"]}\n}";
    for saved in [
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('\n', "\r\n").into(),
        format!("\n\n---\n{clean}---\n").into(),
        format!("# why\n{}\n---\n# nothing\n...\n", clean.replace("[sh]", "&shell [sh] # how"))
            .into(),
        utf16,
        json.into(),
    ] {
        tusk.write("p.yaml", saved);
        assert_eq!(tusk.ok("tusk apply -f p.yaml"), "p: unchanged");
    }
}
