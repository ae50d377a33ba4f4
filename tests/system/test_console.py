"""The console, in headless Chromium. With TUSK_SCREENSHOTS, each page is saved in that folder."""

import os
import shutil
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from conftest import Gate, spec

MARKUP = "<img src=x onerror=alert(1)>"
SCRIPT = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so the browser reaches nothing but loopback.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[rules])


@pytest.fixture
def page(browser, tusk):
    tusk.serve()
    tusk.url = f"http://{tusk.address}"
    context, troubles = browser.new_context(base_url=tusk.url), []
    page = context.new_page()
    context.on("dialog", lambda dialog: (troubles.append("a script ran"), dialog.dismiss()))
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda request: request.url.startswith(tusk.url) or troubles.append(request))
    page.goto(tusk.ok("tusk console --print"))
    expect(page.get_by_role("button", name="Log out")).to_be_visible()
    yield page
    context.close()
    assert troubles == []


def look(page, name):
    """Checks that the page fits a narrow window."""
    expect(page.locator("main")).to_be_visible()
    for width in [380, 1280]:
        page.set_viewport_size({"width": width, "height": 760})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("TUSK_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png")


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def send_request(tusk, method, path, headers):
    """Sends a request from outside the browser, and returns the status."""
    connection = HTTPConnection(tusk.address)
    connection.request(method, path, headers=headers)
    return connection.getresponse().status


def get_session_header(page):
    return {"tusk-session": page.evaluate("localStorage.getItem('session')") or ""}


class Service(ThreadingHTTPServer):
    """Stands for a pipeline's service: another port of the console's host."""

    def __init__(self, body="", cookies=()):
        self.received_headers = []
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                service.received_headers.append(dict(self.headers))
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                for cookie in cookies:
                    self.send_header("Set-Cookie", cookie)
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def dag(tusk):
    tusk.ok("tusk create repo readings -d 'One file for each station'")
    tusk.put("readings", **{f"{town}.csv": "day,rain" for town in ["oslo", "lima", "pune"]})
    whole = {"pfs": {"repo": "clean", "name": "in", "glob": "/"}}
    check = f"echo checking $name; if [ $name = lima.csv ]; then echo '{MARKUP}'; exit 3; fi"
    tusk.apply(
        spec("clean", "cp $in /pfs/out/", "", "readings", transform={"env": {"UNIT": "mm"}}),
        spec("report", "cat $in/* >/pfs/out/all.txt", "", input=whole),
        spec("check", check, "", "clean", datum_tries=1),
    )
    tusk.ok("tusk wait commit report@master; tusk wait commit check@master || true")


def test_from_the_dag_to_a_failed_datums_log_and_to_lineage(tusk, page):
    dag(tusk)
    page.reload()
    look(page, "dag")
    page.locator(".node.failure").focus()
    page.keyboard.press("Enter")
    expect(page.locator("pre.text")).to_contain_text("datum_tries: 1")
    look(page, "pipeline")
    follow(page, "The last job")
    expect(page.get_by_role("log")).to_contain_text(MARKUP)
    expect(page.get_by_role("log")).not_to_contain_text("oslo")
    look(page, "job")
    follow(page, "success 2")
    expect(page.locator("tbody tr")).to_have_count(2)
    follow(page, "in:/oslo.csv")
    expect(page.get_by_role("log")).to_contain_text("checking oslo.csv")
    follow(page, "in:/oslo.csv")
    follow(page, "Lineage")
    expect(page.locator(".node .name")).to_have_text(
        ["oslo.csv", "clean", "oslo.csv", "report", "all.txt"]
    )
    look(page, "lineage")
    page.get_by_label("Switch between light and dark").click()
    follow(page, "Jobs")
    expect(page.locator("tbody")).to_contain_text("UNIT=mm")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    look(page, "jobs")


def test_files_are_paged_previewed_and_stay_text(tusk, page):
    folder = tusk.folder / "d"
    (folder / "many").mkdir(parents=True)
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="40" height="40">{SCRIPT}</svg>'
    files = {MARKUP: SCRIPT, "a.csv": '\ufeffx,y\r\n1,"2,3"', "a.json": '{"k":[1]}', "a.svg": svg}
    for name, text in (
        files | {"a.html": SCRIPT} | {f"many/{n:02}": "" for n in range(60)}
    ).items():
        (folder / name).write_text(text)
    tusk.ok("tusk create repo r; tusk put file -r r@master:/ -f d")
    for name, selector, text in [
        (MARKUP, "pre", SCRIPT),
        ("a.json", "pre", '"k": ['),
        ("a.csv", "tbody", "2,3"),
    ]:
        page.goto("/projects/default/repos/r")
        follow(page, name)
        expect(page.locator(selector)).to_contain_text(text)
    look(page, "csv")
    for name in ["a.html", "a.svg"]:
        page.goto(f"/projects/default/repos/r?path={name}")
        with page.expect_download() as download:
            follow(page, "Download")
        assert download.value.path().read_text() == (folder / name).read_text()
    expect(page.locator(".picture img")).to_have_js_property("naturalWidth", 40)
    follow(page, "Files")
    look(page, "files")
    for view, rest in [("many/", 10), ("Changes", 15)]:
        follow(page, view)
        follow(page, "Next")
        expect(page.locator("tbody tr")).to_have_count(rest)
    look(page, "changes")
    follow(page, "Commits")
    look(page, "commits")


def test_empty_pages_teach_and_a_running_job_is_live(tusk, page):
    expect(page.locator(".empty")).to_contain_text("tusk create repo")
    look(page, "empty")
    tusk.ok("tusk create repo r")
    for path in ["jobs", "repos/r", "repos/r/commits", "repos/r/changes"]:
        page.goto(f"/projects/default/{path}")
        expect(page.locator(".empty pre")).to_contain_text("tusk ")
        look(page, "empty-" + path.split("/")[-1])
    gate = Gate("127.0.0.1")
    gate.held.add("a")
    tusk.put("r", a=1)
    tusk.apply(spec("p", f"echo before; {gate.script}; echo after", ""))
    page.goto(f"/projects/default/pipelines/p/jobs/{tusk.head('p')[2:]}")
    expect(page.get_by_role("log")).to_contain_text("before")
    gate.close()
    expect(page.get_by_role("log")).to_contain_text("after")
    expect(page.locator("h1")).to_contain_text("success")
    follow(page, "p")
    for button, state in [
        ("Stop", "PIPELINE_PAUSED"),
        ("Start", "PIPELINE_RUNNING"),
        ("Rerun", "PIPELINE_RUNNING"),
    ]:
        with page.expect_navigation():
            page.get_by_role("button", name=button).click()
        assert tusk.pipeline("p")["state"] == state
    assert tusk.pipeline("p")["version"] == "2"


def test_grants_hold_and_other_sites_cannot_act(tusk, page):
    dag(tusk)

    def post(path, origin):
        return send_request(tusk, "POST", path, get_session_header(page) | origin)

    stop = "/projects/default/pipelines/report/stop"
    assert [post(stop, origin) for origin in [{}, {"Origin": "http://127.0.0.1:1"}]] == [403, 403]
    entrance = tusk.ok("tusk console --print")
    page.goto(entrance)
    expect(page.get_by_role("button", name="Log out")).to_be_visible()
    assert page.goto(entrance).status == 401
    look(page, "login")

    token = tusk.ok("tusk auth set repo report repoReader robot:x; tusk auth get-robot-token x -q")
    page.get_by_label("Or paste a token").fill(token)
    page.get_by_role("button", name="Log in").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    assert post(stop, {"Origin": tusk.url}) == 403
    job = tusk.head("clean").split("@")[1]
    views = ["", "/commits", "/changes", "/lineage?path=oslo.csv", "/raw?path=oslo.csv"]
    closed = [f"repos/clean{view}" for view in views]
    for path in closed + [f"pipelines/clean{view}" for view in ["", "/jobs", f"/jobs/{job}"]]:
        page.goto(f"/projects/default/{path}")
        expect(page.get_by_role("heading"), path).to_have_text("Not allowed")
    page.goto("/projects/default/jobs")
    page.locator("tbody a").first.click()
    expect(page.locator("main .notice")).to_contain_text("may read the job's inputs")
    tusk.ok("tusk auth revoke --user robot:x")
    page.reload()
    expect(page.locator("h1")).to_have_text("Log in")


def test_what_another_port_receives_opens_nothing(tusk, page):
    tusk.ok("tusk create repo r")
    tusk.put("r", a=1)
    with Service() as service:
        page.context.new_page().goto(f"{service.url}/projects/default/repos/r")
    forged_headers = {
        "Host": tusk.address,
        "Origin": tusk.url,
        "Referer": f"{tusk.url}/projects/default",
        "Sec-Fetch-Site": "same-origin",
    }
    headers = service.received_headers[0] | forged_headers
    for method, path in [
        ("GET", "/projects/default/repos/r"),
        ("GET", "/projects/default/repos/r/raw?path=a"),
        ("POST", "/projects/default/pipelines/p/stop"),
    ]:
        assert send_request(tusk, method, path, headers) == 401, path


def test_another_ports_cookies_do_not_change_the_login(tusk, page):
    cookie_names = [cookie["name"] for cookie in page.context.cookies()]
    cookies = [f"{name}=other; Path=/" for name in [*cookie_names, "session", "tusk-session"]]
    with Service(cookies=cookies) as service:
        page.context.new_page().goto(service.url)
    page.reload()
    expect(page.locator(".account")).to_contain_text("pach:root")


def test_another_ports_page_cannot_stop_a_pipeline(tusk, page):
    dag(tusk)
    stop_url = f"{tusk.url}/projects/default/pipelines/report/stop"
    with Service(f'<form method="post" action="{stop_url}"><button>Go</button></form>') as service:
        service_page = page.context.new_page()
        service_page.goto(service.url)
        with service_page.expect_response(stop_url) as response:
            service_page.get_by_role("button").click()
    assert response.value.status == 403
    assert tusk.pipeline("report")["state"] == "PIPELINE_RUNNING"


def test_links_open_in_new_tabs_and_after_another_users_login(tusk, page, browser):
    tusk.ok("tusk create repo raw; tusk auth set repo raw repoReader robot:x")
    tusk.put("raw", a="content")
    page.goto("/projects/default/repos/raw")
    follow(page, "a")
    download_url = page.get_by_role("link", name="Download").evaluate("link => link.href")

    new_tab = page.context.new_page()
    new_tab.goto(page.url)
    expect(new_tab.locator("pre")).to_contain_text("content")
    with new_tab.expect_download() as download:
        new_tab.goto(download_url, wait_until="commit")
    assert download.value.path().read_text() == "content\n"

    with browser.new_context() as other_context:
        other_page = other_context.new_page()
        other_page.goto(page.url)
        token = tusk.ok("tusk auth get-robot-token x -q")
        other_page.get_by_label("Or paste a token").fill(token)
        other_page.get_by_role("button", name="Log in").click()
        expect(other_page.locator("pre")).to_contain_text("content")


def test_a_download_ticket_opens_only_its_own_file(tusk, page):
    tusk.ok("tusk create repo r")
    tusk.put("r", a=1, b=2)
    page.goto("/projects/default/repos/r?path=a")
    with page.expect_download() as download:
        follow(page, "Download")
    path = download.value.url.removeprefix(tusk.url)
    assert send_request(tusk, "GET", path, {}) == 200
    assert send_request(tusk, "GET", path.replace("%2Fa&", "%2Fb&"), {}) == 403


def test_logging_out_ends_the_session(tusk, page):
    session_header = get_session_header(page)
    assert send_request(tusk, "GET", "/projects/default", session_header) == 200
    page.get_by_role("button", name="Log out").click()
    expect(page.locator("h1")).to_have_text("Log in")
    assert send_request(tusk, "GET", "/projects/default", session_header) == 401


def test_a_reload_keeps_the_scroll_position(tusk, page):
    tusk.ok("tusk create repo r")
    tusk.put("r", **{f"file{index}": index for index in range(50)})
    page.goto("/projects/default/repos/r")
    page.get_by_role("link", name="file9", exact=True).scroll_into_view_if_needed()
    page.reload()
    expect(page.get_by_role("link", name="file9", exact=True)).to_be_in_viewport()


def test_no_two_of_200_pipelines_overlap(tusk, page):
    tusk.ok("tusk create repo r")
    tusk.apply(*(spec(f"p{n}", "true", "", f"p{(n - 1) // 3}" if n else "r") for n in range(200)))
    page.reload()
    look(page, "large")
    boxes = page.locator(".node .box").evaluate_all(
        "all => all.map(box => box.getBoundingClientRect())"
    )
    assert len(boxes) == 201 and min(box["width"] for box in boxes) >= 140
    for at, one in enumerate(boxes):
        assert all(
            abs(one["x"] - other["x"]) > 140 or abs(one["y"] - other["y"]) > 26
            for other in boxes[:at]
        )
    page.get_by_role("searchbox").fill("p199")
    page.keyboard.press("Enter")
    expect(page.locator(".node")).to_have_count(7)


def test_lineage_joins_only_the_files_that_were_read(tusk, page):
    tusk.ok("tusk create repo r")
    tusk.put("r", a=1)
    train = {"pfs": {"repo": "split", "name": "in", "glob": "/train"}}
    tusk.apply(
        spec("split", "cd /pfs/out; touch test train $(seq -f x%g 150)", ""),
        spec("fit", "touch /pfs/out/model", "", input=train),
    )
    tusk.output("fit")
    page.goto("/projects/default/repos/r/lineage?path=a")
    expect(page.locator(".node .name").last).to_have_text("model")
    assert page.locator(".edge").count() == page.locator(".node").count() - 1


def test_without_auth_previews_and_actions_need_no_login(tusk, browser):
    tusk.serve("--no-auth")
    (tusk.folder / "a.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="40"/>')
    tusk.ok("tusk create repo r; tusk put file r@master:/a.svg -f a.svg")
    tusk.apply(spec("p", "true", ""))
    with browser.new_context(base_url=f"http://{tusk.address}") as context:
        page = context.new_page()
        page.goto("/projects/default/repos/r?path=a.svg")
        expect(page.locator(".picture img")).to_have_js_property("naturalWidth", 40)
        page.goto("/projects/default/pipelines/p")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Start")).to_be_visible()
