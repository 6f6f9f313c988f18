"""Chromium, which can reach loopback only."""

import contextlib
import shutil
import subprocess
from functools import cache
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_PATIENCE_MS = 60_000
_WEB = Path(__file__).parents[2] / "web"
_SERIOUS_FINDINGS = """async () => (await axe.run({resultTypes: ["violations"]})).violations
  .filter(({impact}) => ["serious", "critical"].includes(impact))
  .flatMap(({id, nodes}) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`))"""


@contextlib.contextmanager
def chromium(*flags):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "The web page's tests need chromium on PATH."
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_FLAGS, *flags])


@contextlib.contextmanager
def opened(browser, url, **options):
    """Fails if a script throws, or breaks the content security policy."""
    problems = []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(_PATIENCE_MS)
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.goto(url)
        yield page
    assert not problems


@cache
def _axe():
    script = _WEB / "node_modules/axe-core/axe.min.js"
    if not script.exists():
        subprocess.run(["npm", "ci", "--ignore-scripts"], cwd=_WEB, check=True)
    return script.read_text()


def serious_findings(page):
    """What axe-core finds in the visible part of the page, in the light and the dark theme."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(_axe())
    findings = []
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        findings += [f"{theme}: {finding}" for finding in page.evaluate(_SERIOUS_FINDINGS)]
    return findings


def scrolls_sideways(page):
    boxes = "[...document.querySelectorAll('html, .view, dialog')]"
    return page.evaluate(f"{boxes}.some((box) => box.scrollWidth > box.clientWidth)")
