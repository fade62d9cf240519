"""`colmlm app` with the starter, in Chromium. COLMLM_SCREENSHOTS names a folder to keep the pictures in."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from training_helpers import free_port

pytestmark = [pytest.mark.slow, pytest.mark.starter]
expect.set_options(timeout=90_000)

OBSERVATORY = "Halloway Observatory\n\nThe Halloway Observatory was built in 1926 by Ottilie Brandvold.\n"
SCRIPT = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    port, home = free_port(), tmp_path_factory.mktemp("app")
    command = [sys.executable, "-u", "-m", "colmlm_hf.cli", "app", "--port", str(port), "--separate-visitors"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "TMPDIR": str(home)}) as app:
        try:
            assert any(f":{port}" in line for line in app.stdout)
            sockets = psutil.Process(app.pid).net_connections()
            assert [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
            yield f"http://127.0.0.1:{port}"
        finally:
            app.terminate()


@pytest.fixture
def visit(address):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    elsewhere = []

    def only_here(route):
        if route.request.url.startswith(address):
            return route.continue_()
        elsewhere.append(route.request.url)
        return route.abort()

    def new_visitor():
        page = browser.new_context(viewport={"width": 1100, "height": 720}).new_page()
        page.route("**/*", only_here)
        page.goto(address)
        expect(page.locator("#contents textarea")).to_have_value(re.compile("in 4 documents"))
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield new_visitor
        browser.close()
    assert not elsewhere


def keep_picture(page, name):
    if folder := os.environ.get("COLMLM_SCREENSHOTS"):
        page.wait_for_timeout(6000)  # for the guess, and the fading of its border
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def upload(page, path, text):
    path.write_text(text)
    page.locator("#files input[type=file]").set_input_files(path)
    expect(page.locator("#contents textarea")).to_have_value(re.compile("Added"))


def submit(page, text):
    page.locator("#text textarea, #text input").fill(text)
    page.get_by_role("button", name="Go").click()


def open_citation(page, value):
    page.locator("#answer").get_by_text(value).click()
    expect(page.locator("#value textarea, #value input")).to_have_value(value)
    return page.locator("#source textarea").input_value()


def correct(page, value):
    page.locator("#value textarea, #value input").fill(value)
    page.get_by_role("button", name="Correct it").click()
    expect(page.locator("#answer")).to_contain_text(value)


def test_upload_ask_cite_correct_and_forget(tmp_path, visit):
    page, question = visit(), "Who built the Halloway Observatory?"
    upload(page, tmp_path / "observatory.txt", OBSERVATORY)
    submit(page, question)
    source = open_citation(page, "Ottilie Brandvold")
    assert "was built in 1926 by Ottilie Brandvold." in source and "observatory.txt" in source
    assert re.search(r"Score: (0\.\d\d|1\.00)", source)
    expect(page.locator("#guess")).not_to_contain_text("Brandvold")
    keep_picture(page, "asked")
    correct(page, "Imre Falk")
    assert "is a correction" in open_citation(page, "Imre Falk")

    other = visit()
    submit(other, question)
    expect(other.locator("#guess")).to_contain_text(re.compile(r"alone\s*\w"))
    expect(other.locator("#answer")).not_to_contain_text(re.compile("Brandvold|Falk"))

    page.get_by_role("button", name="Forget it").click()
    expect(page.locator("#copies textarea")).to_have_value(re.compile("^Imre Falk: "))
    keep_picture(page, "forgetting")
    page.get_by_role("button", name="Erase").click()
    expect(page.locator("#answer")).not_to_contain_text("Imre Falk")


def test_a_continuation_streams_with_its_facts_marked(visit):
    page = visit()
    page.get_by_text("Continue a text").click()
    submit(page, "The Brennick Viaduct was designed by")
    expect(page.locator("#answer")).to_contain_text("Henrietta Voss")
    early = page.locator("#answer").inner_text()
    expect(page.locator("#guess")).to_contain_text("designed by")
    assert len(page.locator("#answer").inner_text()) > len(early)
    page.locator("#answer").get_by_text("Henrietta Voss").first.click()
    expect(page.locator("#source textarea")).to_have_value(re.compile("designed by Henrietta Voss and opened in 1907"))
    keep_picture(page, "continued")


def test_markup_in_a_document_is_shown_as_text(tmp_path, visit):
    page = visit()
    upload(
        page, tmp_path / "ferry.txt", f"Corrin ferry\n\nThe Corrin ferry is run by Anselm Krogh {SCRIPT} these days."
    )
    submit(page, "Who runs the Corrin ferry?")
    assert SCRIPT in open_citation(page, "Anselm Krogh")
    correct(page, SCRIPT)
    keep_picture(page, "markup")
    assert page.evaluate("window.ran") is None
