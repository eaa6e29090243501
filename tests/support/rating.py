"""A run with the ratings reward in a process of its own, and a browser to rate it in."""

import io
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from torchvision.transforms.v2.functional import pil_to_tensor

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def running(*arguments, log=Path("printed.txt"), program=(sys.executable, "-m", "diffusion_rl")):
    """The command's process, and the address that it prints."""
    with log.open("w") as file:
        process = subprocess.Popen([*program, *map(str, arguments)], stderr=file)
    try:
        while not (address := re.search(r"https?://\S+/[\w-]{32}/", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield process, address[0]
    finally:
        process.kill()
        process.wait()


@contextmanager
def browser(**options):
    """The Chromium on the PATH, or else Playwright's own."""
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET).new_context(
            **options
        )
        context.set_default_timeout(120_000)
        yield context


def wait_for_round(page):
    page.wait_for_selector("#send:enabled:visible")
    page.wait_for_timeout(450)  # the page ignores a send that follows a new round at once
    return page.locator("#grid .picture")


def send(page, press=lambda page: page.click("#send")):
    number = page.get_attribute("#grid", "data-key")
    with page.expect_response(lambda reply: reply.url.endswith("/send")) as reply:
        press(page)
    assert reply.value.ok
    page.wait_for_selector(f'#grid:not([data-key="{number}"])', state="attached")


def pixels_of(page, images):
    """[N, 3, H, W] in [0, 1], for a locator of `img` elements."""
    files = [page.context.request.get(image.evaluate("image => image.src")).body() for image in images.all()]
    return torch.stack([pil_to_tensor(Image.open(io.BytesIO(file))) for file in files]) / 255


def rate(page, is_liked):
    """Send a round, in which a function of the pictures says which are liked. Returns those likes."""
    buttons = wait_for_round(page)
    likes = is_liked(pixels_of(page, buttons.locator("img")))
    for row in likes.nonzero().flatten().tolist():
        buttons.nth(row).click()
    send(page)
    return likes


def make_lora(page):
    """Returns the downloaded file."""
    number = page.locator(".download").count() + 1
    page.click("#make")
    with page.expect_download() as download:
        page.click(f'.download[href="loras/{number}"]')
    download.value.save_as(download.value.suggested_filename)
    return Path(download.value.suggested_filename)


def finish_after_one_round(*arguments, **options):
    """Like the first picture of the command's first round, make a LoRA and end. Returns the command's exit code."""
    with browser() as context, running(*arguments, **options) as (process, address):
        page = context.new_page()
        page.goto(address)
        wait_for_round(page).first.click()
        send(page)
        make_lora(page).unlink()
        page.click("#done")
        page.wait_for_selector("text=You are done")
        return process.wait(60)
