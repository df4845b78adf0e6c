"""A real browser, for the pages."""

import functools
import http.server
import json
import os
import shutil
import threading

import pytest


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver):
        stop = pytest.fail if os.environ.get("JAXUNLEARN_REQUIRE_BROWSER") else pytest.skip
        stop("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")
    flags = ["headless", "no-first-run", "no-proxy-server", *(f"disable-{name}" for name in quiet)]
    flags.append(f"user-data-dir={tmp_path_factory.mktemp('profile')}")
    flags.append("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")  # or it looks up its maker's hosts
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # Chromium does not start as root with it
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given the driver's path, Selenium never starts its manager, which downloads and reports usage.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a file of `tmp_path` from a local server, and gives every address that the page asked for."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        root = f"http://127.0.0.1:{server.server_port}"

        def visit(name):
            browser.get("about:blank")
            browser.get_log("performance"), browser.get_log("browser")
            browser.get(f"{root}/{name}")
            events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
            urls = [each["params"]["request"]["url"] for each in events if each["method"].endswith("requestWillBeSent")]
            return [url.removeprefix(root) for url in urls if not url.startswith("data:")]

        yield visit
        server.shutdown()
