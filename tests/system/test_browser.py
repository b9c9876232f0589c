"""The status page and /docs, in Chromium."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.servers import Server
from tests.service.support import eventually, get, metric, post
from tests.system.cluster.balancer import HAPROXY

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
expect = playwright.expect

TOKEN = "s3cret <b>&"
MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE_MS = 60_000
PERIOD_MS = 2000
QUIET = ["background-networking", "component-update", "gpu", "quic", "sync"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        flags = [f"--disable-{feature}" for feature in QUIET]
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """It may ask only its own host, break no policy, and leave no error uncaught."""
    with browser.new_context(permissions=["clipboard-read"]) as context:
        page, urls, faults = context.new_page(), [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield page
    assert not faults
    assert len({url.split("/")[2] for url in urls if not url.startswith("data:")}) == 1
    assert not any("s3cret" in url for url in urls)


@pytest.fixture(scope="module")
def guarded(cache_dir):
    with Server(device="cpu", cache_dir=cache_dir, token=TOKEN) as server:
        yield server


@pytest.fixture(scope="module")
def unsaved(tmp_path_factory):
    """Its cache's folder cannot be made, and has markup in its name."""
    (file := tmp_path_factory.mktemp("cache") / MARKUP).touch()
    with Server(device="cpu", cache_dir=file / "cache") as server:
        yield server


def watch(page, server):
    """Open the status page, with a clock that only `tick` moves."""
    page.clock.install(time=0)
    page.clock.pause_at(1e6)
    page.goto(server.url)
    expect(page.locator("main")).to_be_visible()


def tick(page, ms=PERIOD_MS):
    """Let the page take its next reading, which ends by setting the class of `main`."""
    page.evaluate("""() => { window.drawn = new Promise((done) =>
        new MutationObserver(done).observe(document.querySelector("main"), { attributes: true })
    ).then(() => {}) }""")
    page.clock.fast_forward(ms)
    page.evaluate("window.drawn")


def rows(page, section):
    return [row.split("\t") for row in page.locator(f"#{section} tbody tr").all_inner_texts()]


def figure(page, section):
    return page.locator(f"#{section} output").inner_text()


def seconds(text):
    number, unit = text.split()
    return float(number.replace(",", "")) / {"s": 1, "ms": 1000}[unit]


def state(page):
    return page.inner_text("#state")


def enter(page, token):
    page.get_by_label("token").fill(token)
    page.keyboard.press("Enter")


def try_out(page, body):
    """Send a body to /v1/reduce from /docs, and give the place of the reply."""
    page.locator("#operations-kernelserve-post_v1_reduce").click()
    page.get_by_role("button", name="Try it out").click()
    page.locator("textarea.body-param__text").fill(json.dumps(body))
    page.get_by_role("button", name="Execute").click()
    return page.locator(".live-responses-table .highlight-code")


def test_the_status_follows_the_work(page, start_server, tmp_path):
    server = start_server(cache_dir=tmp_path, max_queue=7, replica="first")
    watch(page, server)
    [row] = rows(page, "devices")
    assert (*row[:3], row[5]) == ("cpu", "ready", "first", "0 of 7")
    assert rows(page, "requests") == [["None yet."]]

    with server.client() as ks:
        kept = [ks.put(np.zeros((512, 1024), np.float32)) for _ in range(3)]
        for _ in range(4):
            ks.reduce(kept[0], "max")
        assert post(f"{server.url}/v1/reduce", json={}).status_code == 422
        tick(page)
        assert figure(page, "rate") == "4"
        assert figure(page, "memory") == "6 MiB"
        assert rows(page, "tensors") == [["float32 [512, 1024]", "3", "6 MiB"]]
        assert rows(page, "cache") == [
            ["in memory", "3", "75%"],
            ["on disk", "0", "0%"],
            ["compiled", "1", "25%"],
        ]
        entries = ks.cache()["disk"]["entries"]
        expect(page.locator("#cache small")).to_contain_text(re.compile(f"^{entries} kernels? on"))
        [route, rate, mean, under, total, failed], puts = rows(page, "requests")
        assert (route, rate, total, failed) == ("/v1/reduce", "2.5", "5", "1")
        assert puts[:2] == ["/v1/tensors", "1.5"]
        spent = metric(server, "request_seconds_sum", route=route)
        assert seconds(mean) == pytest.approx(spent / 5, rel=0.05)
        assert metric(server, "request_seconds_bucket", route=route, le=str(seconds(under))) == 5

        tick(page)
        assert (figure(page, "rate"), figure(page, "time")) == ("0", "\N{EN DASH}")
        assert rows(page, "requests")[0][1] == "1.25"
        tick(page, 60_000)
        assert rows(page, "requests")[0][1] == "0"

        kept += [ks.put(np.zeros(length, np.uint8)) for length in range(1, 41)]
        tick(page)
        assert rows(page, "tensors")[-2:] == [
            ["uint8 [34]", "1", "34 B"],
            ["others", "33", "561 B"],
        ]


@pytest.mark.skipif(not HAPROXY, reason="haproxy is not installed")
def test_the_status_adds_up_a_whole_node(page, start_server):
    server = start_server(device="cpu,cpu,hip:99")
    with server.client() as ks:
        eventually(lambda: sum(each["ready"] for each in ks.replicas()["replicas"]) == 2)
    watch(page, server)
    for number, count in enumerate([2, 4]):
        for _ in range(count):
            headers = {"kernelserve-replica": f"kernelserve-{number}"}
            post(f"{server.url}/v1/tensors", json={"x": [1, 2]}, headers=headers)
    tick(page)
    assert state(page) == "2 of 3 devices ready"
    assert [(row[0], row[1], row[6]) for row in rows(page, "devices")] == [
        ("cpu", "ready", "1"),
        ("cpu", "ready", "2"),
        ("hip:99", "not ready", ""),
    ]
    assert figure(page, "rate") == "3"
    assert rows(page, "tensors") == [["float64 [2]", "6", "96 B"]]


def test_a_phone_shows_each_table_whole(page, unsaved):
    page.set_viewport_size({"width": 360, "height": 640})
    with unsaved.client() as ks, ks.put(np.zeros((0, 10**15, *[1] * 10))):
        get(f"{unsaved.url}/v1/tensors/none/summary")
        watch(page, unsaved)
    too_wide = "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.id)"
    assert page.locator("html, section:has(table)").evaluate_all(too_wide) == []
    assert page.locator("#state").bounding_box()["height"] < 30


def test_watching_leaves_no_lines_in_the_log(page, unsaved):
    def log_until(mark):
        get(f"{unsaved.url}/v2", headers={"x-request-id": mark})
        eventually(lambda: mark in unsaved.log)
        return unsaved.log.splitlines()

    watch(page, unsaved)
    before = log_until("first-mark")
    for _ in range(3):
        tick(page)
    news = log_until("second-mark")[len(before) :]
    # The icon may come late, even after the mark.
    assert [line for line in news if not re.search('"other"|"second-mark"', line)] == []


def test_a_hidden_tab_takes_no_readings(page, unsaved):
    watch(page, unsaved)
    page.evaluate("""() => {
        Object.defineProperty(document, "hidden", { value: true });
        window.fetched = [];
        window.fetch = (path) => new Promise(() => fetched.push(path));
    }""")
    page.clock.run_for(10 * PERIOD_MS)
    assert page.evaluate("fetched") == []
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    assert page.evaluate("fetched") == ["v1/replicas"]


def test_the_status_outlives_a_restart(page, start_server):
    server = start_server(replica="only")
    for _ in range(5):
        get(f"{server.url}/v2")
    watch(page, server)
    server.stop()
    tick(page)
    assert state(page) == "The service does not answer"
    server = start_server(replica="only", port=server.port)
    for _ in range(2):
        get(f"{server.url}/v2")
    tick(page)
    assert state(page) == "1 of 1 device ready"
    assert figure(page, "rate") == "0.5"


def sign_in(page, url):
    """The page may fetch and show no data until the token is right."""
    answered = []
    page.on("response", lambda reply: reply.ok and answered.append(reply.url))
    page.goto(url)
    enter(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
    expect(page.locator("main")).to_be_hidden()
    assert [url for url in answered if re.search("/v1/|openapi", url)] == []
    enter(page, f" {TOKEN} ")


def test_the_status_asks_for_the_token(page, guarded):
    sign_in(page, guarded.url)
    expect(page.locator("main")).to_contain_text("cpu")
    assert "s3cret" not in page.content()


def test_docs_asks_for_the_token_calls_the_service_and_shows_its_reply_as_text(page, guarded):
    """One test, since Swagger UI takes seconds to start."""
    sign_in(page, f"{guarded.url}/docs")
    expect(page.locator("main")).to_contain_text("/v1/layernorm")
    assert "s3cret" not in page.content()
    reply = try_out(page, {"x": [1], "op": MARKUP})
    expect(reply).to_contain_text("invalid_request")
    expect(reply).to_contain_text(MARKUP)
    expect(page.locator("main img[src=x]")).to_have_count(0)
    page.locator("header a").click()  # The other page does not ask again.
    expect(page.locator("#devices")).to_contain_text("cpu")


@pytest.mark.parametrize(("choice", "language"), [("curl", "sh"), ("Python", "python")])
def test_the_copied_snippet_runs(page, guarded, run_example, choice, language):
    page.goto(guarded.url)
    enter(page, TOKEN)
    page.get_by_label("Language").select_option(choice)
    page.get_by_role("button", name="Copy").click()
    snippet = page.evaluate("navigator.clipboard.readText()")
    setting = {
        "sh": f"KERNELSERVE_TOKEN='{TOKEN}'",
        "python": f"import os; os.environ['KERNELSERVE_TOKEN'] = '{TOKEN}'",
    }
    assert re.search(
        r"\[5\.0?,? ?7\.0?\]", run_example(language, f"{setting[language]}\n{snippet}")
    )


def test_the_status_shows_text_as_text(page, unsaved):
    get(f"{unsaved.url}/{MARKUP}")
    with unsaved.client() as ks:
        ks.reduce([1], "max")
    watch(page, unsaved)
    expect(page.locator("#cache p")).to_contain_text(MARKUP)

    def with_markup(route):
        status = route.fetch().json()
        group = {"dtype": MARKUP, "shape": [MARKUP], "count": 1, "bytes": 1}
        route.fulfill(json=status | {"model": MARKUP, "version": MARKUP, "tensors": [group]})

    page.route("**/v1/status", with_markup)
    tick(page)
    assert page.inner_text("body").count(MARKUP) == 5
    expect(page.locator("img[src=x]")).to_have_count(0)
