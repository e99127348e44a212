"""Opens report pages in headless Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

# Viewport widths in CSS pixels. PAPER is the width of an A4 page between the report's margins.
DESKTOP_WIDTH, PHONE_WIDTH, PAPER_WIDTH = 1200, 360, 703


def set_viewport(browser, width):
    """Emulate a viewport of `width`, with print media at PAPER. A real window cannot be as narrow as PHONE."""
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print" if width == PAPER_WIDTH else "screen"})


@contextmanager
def open_in_browser(page, width=DESKTOP_WIDTH):
    """Yield a WebDriver that has loaded the file `page`."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "hide-scrollbars"]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        set_viewport(browser, width)
        browser.get(page.as_uri())
        yield browser


def get_texts(browser, selector):
    """Return the rendered text of each element that matches the CSS `selector`."""
    return browser.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)


def find_undefined_abbreviations(browser):
    """Return the abbreviations that are not defined before or in the section of their first use."""
    browser.execute_script(
        """document.querySelectorAll('.glossary, .save').forEach(element => element.remove());
        document.querySelectorAll('h2, h3').forEach(element => element.prepend('§'));
        document.querySelectorAll('dt').forEach(element => element.append('¶'));"""
    )
    defined, undefined = set(), set()
    for section in get_texts(browser, "main")[0].split("§"):
        defined |= set(re.findall(r"([\w-]+)¶", section))
        undefined |= {word.removesuffix("s") for word in re.findall(r"\b[a-z]?[A-Z][A-Z\d][\w-]*", section)} - defined
    return undefined
