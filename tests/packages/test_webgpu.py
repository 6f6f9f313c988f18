"""The browser's executor for WebGPU, on Chromium's software adapter."""

from itertools import pairwise

import numpy as np
import pytest
from playwright.sync_api import Error as PlaywrightError

from tests.conformance.test_operations import CASES
from tests.support.browser import bundled, chromium
from tests.support.checkpoints import quiet_engine
from tests.support.executors import load_executor, logits_in_chunks, relative_error, roomy
from tokenmill.backends.wgpu.lowering import lower, refusal

ORIGIN = "http://127.0.0.1:1"
OPEN = """async (contextWindow) => {
  const json = async (name) => (await fetch(name)).json();
  const manifest = await json("tokenmill-package.json");
  async function* shards() {
    for (const name of manifest.webgpu.shards) yield await (await fetch(name)).bytes();
  }
  const lowered = await json(manifest.webgpu.model);
  const adapter = await navigator.gpu.requestAdapter();
  const request = adapter.requestDevice.bind(adapter);
  adapter.requestDevice = async (options) => (window.device = await request(options));
  window.executor = await runtime.openWebGpu(
    adapter, lowered, shards(), contextWindow, manifest.embedding);
  return manifest;
}"""
FEED = "async (tokens) => [...await executor.feed(Int32Array.from(tokens), true)]"
COMPILE = """async (codes) => {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice();
  const infos = codes.map((code) => device.createShaderModule({code}).getCompilationInfo());
  return (await Promise.all(infos)).flatMap(({messages}, index) => messages.map(
    ({message, lineNum}) => `${message}: ${codes[index].split("\\n")[lineNum - 1]}`));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium("--enable-unsafe-webgpu") as own:
        yield own


@pytest.fixture(scope="module")
def script():
    return bundled("runtime/src/webgpu.ts", "runtime")


@pytest.fixture
def page(browser):
    """Its requests never leave the browser."""
    with browser.new_context() as context:
        own = context.new_page()
        own.route(f"{ORIGIN}/", lambda route: route.fulfill(content_type="text/html", body=""))
        own.goto(ORIGIN)
        yield own


@pytest.fixture
def open_package(page, script, package_of, family_folder):
    def run(name, context_window):
        package = package_of(family_folder(name), "--target", "web")
        page.route(
            f"{ORIGIN}/*",
            lambda route: route.fulfill(path=package / route.request.url.rpartition("/")[2]),
        )
        page.add_script_tag(content=script)
        return page.evaluate(OPEN, context_window)

    return run


def test_chromium_accepts_the_shaders_of_every_operation(page):
    """Its compiler is stricter than wgpu's, above all about barriers in divergent code."""
    codes = set()
    for case in CASES:
        if case.parameters.get("format", "f32") in ("f32", "Q4_0"):
            model, trial = case.build(is_emulated=True)
            if refusal(plan := model.plan(trial.result, trial.cache)) is None:
                codes.update(one.code for one in lower(plan, model, roomy(plan)).shaders)
    assert len(codes) > 100
    assert sorted(set(page.evaluate(COMPILE, sorted(codes)))) == []


@pytest.mark.parametrize(
    ("name", "kept"), [("granitemoe", 9), ("qwen3_next", 0), ("gemma3", 9), ("deepseek_v4", 0)]
)
@pytest.mark.slow
def test_logits_in_chunks_and_after_a_rewind(page, open_package, family_folder, name, kept):
    tokens = list(range(5, 45))
    expected = logits_in_chunks(load_executor(family_folder(name)), tokens)
    open_package(name, 40)
    ends = [20, 21, 40]
    logits = [page.evaluate(FEED, tokens[start:stop]) for start, stop in pairwise([0, *ends])]
    assert relative_error(np.array(logits), expected[np.array(ends) - 1]) < 2e-3
    with pytest.raises(PlaywrightError, match="context window has only 40"):
        page.evaluate(FEED, [5])
    assert page.evaluate("executor.rewind(9)") == kept
    assert page.evaluate(FEED, tokens[kept:21]) == logits[1]


@pytest.mark.parametrize("name", ["bert", "qwen3 embedder"])
@pytest.mark.slow
def test_an_embedding(page, open_package, family_folder, name):
    settings = open_package(name, 34)["embedding"]
    tokens = [*settings["opening_tokens"], *range(5, 35), *settings["closing_tokens"]]
    with quiet_engine(family_folder(name)) as engine:
        (expected,) = engine.embeddings.create(input=[tokens]).data
    embed = "async (tokens) => [...await executor.embed(Int32Array.from(tokens), 0)]"
    actual = page.evaluate(embed, tokens)
    assert relative_error(np.array([actual]), np.array([expected.embedding])) < 2e-3


@pytest.mark.slow
def test_failures_are_named(page, open_package):
    with pytest.raises(PlaywrightError, match="Use a smaller context"):
        open_package("granitemoe", 2**30)
    page.evaluate(OPEN, 16)
    page.evaluate("device.destroy()")
    with pytest.raises(PlaywrightError, match="The GPU was lost"):
        page.evaluate(FEED, [5])
