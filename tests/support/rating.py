"""A run with the ratings reward in a process of its own, and a browser to rate it in."""

import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def running(*arguments, log=Path("printed.txt"), program=(sys.executable, "-m", "diffusion_rl")):
    """The command's process, and the address that it prints."""
    with log.open("w") as file:
        process = subprocess.Popen([*program, *map(str, arguments)], stderr=file)
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+/\S+/", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield process, address[0]
    finally:
        process.kill()
        process.wait()


@contextmanager
def browser():
    """The Chromium on the PATH, or else Playwright's own."""
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET).new_context()
        context.set_default_timeout(120_000)
        yield context


def wait_for_round(page):
    page.wait_for_selector("#send:enabled:visible")
    page.wait_for_timeout(600)  # the page ignores a send that follows a new round at once
    return page.locator(".picture")


def send(page, press=lambda page: page.click("#send")):
    with page.expect_response(lambda reply: reply.request.method == "POST") as reply:
        press(page)
    assert reply.value.ok
    page.wait_for_timeout(100)


def finish_after_one_round(*arguments, **options):
    """Like the first picture of the command's first round, and finish. Returns the command's exit code."""
    with browser() as context, running(*arguments, **options) as (process, address):
        page = context.new_page()
        page.goto(address)
        wait_for_round(page).first.click()
        send(page)
        wait_for_round(page)
        page.click("#finish")
        page.wait_for_selector("text=Your model is ready")
        return process.wait(60)
