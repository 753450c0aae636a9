"""Drives the page in Chromium."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import read_csv


def chromium():
    """Yields a browser, for a fixture."""
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        # So that the browser itself looks up no host.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[rules])


def offline_page(browser):
    """Yields a tab with empty storage. Any error in its script, or any request, fails the test."""
    with browser.new_context(offline=True) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda sent: sent.is_navigation_request() or faults.append(sent.url))
        yield page
    assert not faults


def visit(page, folder):
    page.goto(Path(folder, "report.html").resolve().as_uri())
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def label(page, text):
    press(page, "Enter")
    page.keyboard.insert_text(text)
    press(page, "Enter")


def saved(page):
    with page.expect_download() as download:
        press(page, "Control+s")
    download.value.save_as("labels.csv")
    return {row["id"]: row["label"] for row in read_csv("labels.csv")}


def load(page, content):
    page.set_input_files("#file", {"name": "l.csv", "mimeType": "text/csv", "buffer": content})
