"""A headless Chromium in which no host name resolves."""

import os
import shutil
from contextlib import contextmanager

FLAGS = [
    "headless",
    "disable-gpu",
    "host-resolver-rules=MAP * ~NOTFOUND",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
    "disable-quic",
    "no-first-run",
]


@contextmanager
def open_page(path):
    """Load the file `path`, and yield the Selenium driver, which records the `browser` and `performance` logs."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in [*FLAGS, "no-sandbox"] if os.geteuid() == 0 else FLAGS:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(path.as_uri())
        yield browser
