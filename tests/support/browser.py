"""Chromium, which can reach loopback only."""

import contextlib
import shutil
import subprocess
from functools import cache
from pathlib import Path
from urllib.parse import urljoin

from playwright.sync_api import expect, sync_playwright

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--force-prefers-reduced-motion",
]
_WITHOUT_GPU = ["--disable-gpu", "--disable-software-rasterizer"]
_PATIENCE_MS = 60_000
_WEB = Path(__file__).parents[2] / "web"
_CLEAR_STORAGE = """async () => {
  localStorage.clear();
  sessionStorage.clear();
  for (const {name} of await indexedDB.databases()) {
    await new Promise((resolve) => (indexedDB.deleteDatabase(name).onsuccess = resolve));
  }
}"""
# Colours are all that the themes differ in.
_RULES_BY_THEME = {"dark": {"runOnly": ["color-contrast", "link-in-text-block"]}, "light": {}}
_SERIOUS_FINDINGS = """async (rules) =>
  (await axe.run({resultTypes: ["violations"], ...rules})).violations
  .filter(({impact}) => ["serious", "critical"].includes(impact))
  .flatMap(({id, nodes}) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`))"""


@contextlib.contextmanager
def chromium(*flags):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "The web page's tests need chromium on PATH."
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        gpu = [] if "--enable-unsafe-webgpu" in flags else _WITHOUT_GPU
        yield playwright.chromium.launch(executable_path=program, args=[*_FLAGS, *gpu, *flags])


@contextlib.contextmanager
def opened(browser, url, **options):
    with browser.new_context(**options) as context, _visiting(context.new_page(), url) as page:
        yield page


@contextlib.contextmanager
def reopened(page, url):
    """The same in a tab that tests share, since a new window takes longer than most of them.

    Init scripts and a mocked clock cannot be taken back, so a test that has them needs `opened`.
    """
    size = page.viewport_size
    try:
        with _visiting(page, url):
            yield page
    finally:
        for other in page.context.pages[1:]:
            other.close()
        page.unroute_all(behavior="ignoreErrors")
        page.context.set_offline(False)
        page.set_viewport_size(size)
        page.goto(urljoin(url, "/assets/icon.svg"))
        page.evaluate(_CLEAR_STORAGE)


@contextlib.contextmanager
def _visiting(page, url):
    """Fails if a script throws, or breaks the content security policy."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda line: "Security Policy" in line.text and problems.append(line),
    }
    page.set_default_timeout(_PATIENCE_MS)
    for event, listener in listeners.items():
        page.on(event, listener)
    page.goto(url)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not problems


def _installed(name):
    path = _WEB / "node_modules" / name
    if not path.exists():
        subprocess.run(["npm", "ci", "--ignore-scripts"], cwd=_WEB, check=True)
    return path


def bundled(module, name):
    """A script that gives a module under web/ a global name."""
    command = [_installed(".bin/esbuild"), _WEB / module, "--bundle", f"--global-name={name}"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@cache
def _axe():
    return _installed("axe-core/axe.min.js").read_text()


def serious_findings(page):
    """What axe-core finds in the visible part of the page, in the light and the dark theme."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(_axe())
    findings = []
    for theme, rules in _RULES_BY_THEME.items():
        page.emulate_media(color_scheme=theme)
        findings += [f"{theme}: {finding}" for finding in page.evaluate(_SERIOUS_FINDINGS, rules)]
    return findings


def scrolls_sideways(page):
    boxes = "[...document.querySelectorAll('html, .view, dialog')]"
    return page.evaluate(f"{boxes}.some((box) => box.scrollWidth > box.clientWidth)")
