//! URL sources, export and egress, against servers and folders of the test's own.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::harness::{COPY, Tusk, input, spec};

/// Returns its address, and a count of its requests.
fn web_server(
    ip: &str,
    answer: impl Fn(&str) -> String + Send + 'static,
) -> (String, Arc<AtomicU64>) {
    let (listener, requests) = (TcpListener::bind((ip, 0)).unwrap(), Arc::<AtomicU64>::default());
    let (address, count) = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            count.fetch_add(1, Relaxed);
            let head: Vec<_> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            write!(client, "HTTP/1.0 {}", answer(head[0].split(' ').nth(1).unwrap())).ok();
        }
    });
    (address, requests)
}

#[test]
fn the_server_fetches_only_from_where_it_may() {
    let (hidden, hidden_requests) = web_server("127.0.0.2", |_| "200 OK\r\n\r\nhidden".into());
    let (web, requests) = web_server("127.0.0.1", move |path| match path {
        "/away" => format!("302 Found\r\nLocation: {hidden}/\r\n\r\n"),
        "/short" => "200 OK\r\nContent-Length: 9\r\n\r\npart".into(),
        "/spec" => format!("200 OK\r\n\r\n{}", spec("p", &input("r", "/*"), COPY, "")),
        "/x/a?signed=1,2" => "200 OK\r\n\r\nweb".into(),
        _ => "404 Not Found\r\n\r\n".into(),
    });
    let closed = Tusk::serving();
    closed.ok("tusk create repo r");
    for url in [format!("{web}/a"), web.replace("127.0.0.1", "localhost") + "/a"] {
        closed.fails(
            &format!("tusk put file r@master -f {url}"),
            &["not a public address", "--allow-network"],
        );
    }
    closed.fails(
        &closed.expand("tusk put file r@master -f file://@HERE@/config.json"),
        &["--allow-folder"],
    );
    assert_eq!(requests.load(Relaxed), 0);

    let mut tusk = Tusk::new();
    tusk.serve("--allow-network 127.0.0.1");
    tusk.ok(&format!("tusk create repo r; tusk create pipeline -f {web}/spec; for flag in '' -a --full-path; do tusk put file r@master $flag -f '{web}/x/a?signed=1,2'; done"));
    for (path, why) in
        [("away", "not a public address"), ("short", "cannot use"), ("nothing", "404")]
    {
        tusk.fails(&format!("tusk put file r@master -f {web}/{path}"), &[why]);
    }
    assert_eq!(
        (tusk.files("r@master"), hidden_requests.load(Relaxed)),
        ("a=webweb x/a=web".into(), 0)
    );
}

fn with_folders() -> Tusk {
    let mut tusk = Tusk::on_folder();
    tusk.serve("--allow-folder .");
    tusk.ok("tusk create repo r; mkdir -p d/s d2; echo 1 >d/a; echo 2 >d/s/b; echo 3 >d2/c");
    tusk
}

#[test]
fn folders_of_objects_are_imported_and_exported_but_never_the_servers_own() {
    let tusk = with_folders();
    tusk.put("r@master:/kept", "0");
    tusk.ok(&tusk.expand("for twice in 1 2; do tusk put file -r r@master:/ -f file://@HERE@/d; done; tusk get file r@master:/s -o file://@HERE@/sent"));
    assert_eq!([tusk.files("r@master"), tusk.folder("sent")], ["a=1 kept=0 s/b=2", "s/b=2"]);
    tusk.ok("ln -s ../server/secrets.key d2/link");
    for command in [
        "put file r@master -f file://@HERE@/server/secrets.key",
        "put file -r r@master -f file://@HERE@/d2",
        "get file r@master:/a -o file://@HERE@/server/store",
    ] {
        tusk.fails(&tusk.expand(&format!("tusk {command}")), &["belongs to the server itself"]);
    }
}

#[test]
fn egress_sends_only_what_changed_and_catches_up_after_a_failure() {
    let tusk = with_folders();
    tusk.ok("tusk put file -r r@master:/ -f d");
    tusk.create(&spec(
        "p",
        &input("r", "/*"),
        COPY,
        &tusk.expand("egress: {URL: 'file://@HERE@/sent'}"),
    ));
    tusk.job("p");
    assert_eq!(tusk.folder("sent"), "a=1 s/b=2");

    tusk.ok("echo untouched >sent/a; mkdir -p sent/z/blocks; rm -r d/s; echo 4 >d/s; echo 5 >d/m; echo 6 >d/z; tusk put file -r --sync r@master:/ -f d");
    tusk.job("p").assert_says(&["egress failed"]);
    tusk.ok("rm -r sent/z d/m; tusk put file -r --sync r@master:/ -f d; tusk gc");
    assert_eq!(tusk.job("p").complaint, "");
    assert_eq!(tusk.folder("sent"), "a=untouched s=4 z=6");
    tusk.ok("tusk rerun pipeline p --reprocess");
    tusk.job("p");
    assert_eq!(tusk.folder("sent"), "a=1 s=4 z=6");
    tusk.write("q.yaml", spec("q", &input("r", "/*"), COPY, "egress: {URL: 'file:///etc'}"));
    tusk.fails("tusk create pipeline -f q.yaml", &["`egress`", "--allow-folder"]);
}
