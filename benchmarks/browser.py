"""tokenmill's WebAssembly against wllama's, in one run of Chromium, and against native AVX2.

wllama is llama.cpp's WebAssembly build. It comes from npm, into the benchmarks' cache. All have
4-bit weights with a 16-bit scale for each 32, and take turns in each round.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks import llama_cpp, tables
from benchmarks.machine import WITHOUT_DRAFTS
from benchmarks.static_host import serving
from benchmarks.tables import spread
from tokenmill import Engine
from tokenmill.loaders.sources.locate import locate
from tokenmill.system import host

# The newer binary lacks ggml's SIMD kernels for quantized weights: it has no `i32x4.dot_i16x8_s`
# instruction. The older one has them, and is several times as fast.
NEW_WLLAMA, OLD_WLLAMA = "3.13.0", "2.3.1"
IN_BROWSER = {"tokenmill": "ours", f"wllama {OLD_WLLAMA}": "old", f"wllama {NEW_WLLAMA}": "new"}
NATIVE = "Native AVX2"
CONTEXT_TOKENS = 2048
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_WARM_UP_WORDS = 8
_WORDS = ["the", "river", "turns", "a", "wheel", "and", "grain", "falls", "into", "sacks"]
_LOAD = """async ({ threads, context }) => {
  const { createEngine } = await import("./site/runtime/index.js");
  const options = { device: "wasm", threads, contextWindow: context, cache: false };
  const ours = await createEngine("site", options);

  const model = await (await fetch("model.gguf")).blob();
  const url = (path) => new URL(path, location).href;
  async function load(folder, binaries) {
    const { Wllama } = await import(`./${folder}/index.js`);
    const peer = new Wllama(binaries, { suppressNativeLog: true });
    const settings = { n_threads: threads, n_ctx: context, n_gpu_layers: 0, n_parallel: 1 };
    await peer.loadModel([model], settings);
    if (peer.isMultithread() !== threads > 1) throw new Error("wllama has other threads.");
    return peer;
  }
  const newer = await load("new", { default: url("new/wasm/wllama.wasm") });
  const builds = ["single-thread/wllama.wasm", "multi-thread/wllama.wasm"];
  const older = await load("old", Object.fromEntries(builds.map((b) => [b, url(`old/${b}`)])));

  // Each gives its rates of prefill and decoding, and the number of tokens that it wrote.
  window.engines = {
    async ours(request) {
      const { usage } = await ours.chat.completions.create(request);
      const { prefill_tokens_per_s, decode_tokens_per_s } = usage.extra;
      return [prefill_tokens_per_s, decode_tokens_per_s, usage.completion_tokens];
    },
    async new(request) {
      const { timings } = await newer.createChatCompletion(request);
      return [timings.prompt_per_second, timings.predicted_per_second, timings.predicted_n];
    },
    // This version reports no timings, so only its calls of the model are timed.
    async old({ messages, max_tokens }) {
      const prompt = await older.tokenize(await older.formatChat(messages, true), true);
      await older.kvClear();
      await older.samplingInit({ temp: 0 });
      async function seconds(tokens) {
        const start = performance.now();
        await older.decode(tokens, {});
        return (performance.now() - start) / 1000;
      }
      const prefill = await seconds(prompt);
      let decode = 0;
      for (let count = 0; count < max_tokens; count++) {
        decode += await seconds([(await older.samplingSample()).token]);
      }
      return [prompt.length / prefill, max_tokens / decode, max_tokens];
    },
  };
}"""

Rates = tuple[float, float]
"""Tokens a second of prefill, and of decoding."""


def wllama_folder(version: str) -> Path:
    folder = llama_cpp.CACHE / f"wllama-{version}"
    package = f"@wllama/wllama@{version}"
    if not folder.exists():
        llama_cpp.run("npm", "install", "--ignore-scripts", "--prefix", folder, package)
    return folder / "node_modules/@wllama/wllama/esm"


def lay_out(folder: Path, model: str, site: Path | None) -> None:
    (folder / "new").symlink_to(wllama_folder(NEW_WLLAMA))
    (folder / "old").symlink_to(wllama_folder(OLD_WLLAMA))
    (folder / "model.gguf").symlink_to(llama_cpp.make_gguf(locate(model), "Q4_0", pure=True))
    if site is None:
        options = ["--target", "web", "-q", "q4", "-o", folder / "site"]
        llama_cpp.run(sys.executable, "-m", "tokenmill", "package", model, *options)
    else:
        (folder / "site").symlink_to(site.resolve())


def new_messages(words: int) -> list[dict[str, str]]:
    """The first message differs from its start, so that almost no prefix is cached."""
    text = " ".join([str(random.randrange(10_000)), *random.choices(_WORDS, k=words)])
    return [{"role": "system", "content": text}, {"role": "user", "content": "Go on."}]


def in_browser(page: Page, name: str, messages: list[dict[str, str]], tokens: int) -> Rates:
    request = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    prefill, decode, count = page.evaluate(
        f"(request) => engines.{IN_BROWSER[name]}(request)", request
    )
    assert count == tokens, f"{name} wrote {count} tokens"
    return prefill, decode


def natively(engine: Engine, messages: list[dict[str, str]], tokens: int) -> Rates:
    def timed(count: int) -> tuple[float, int]:
        start = time.perf_counter()
        usage = engine.chat.completions.create(
            messages=messages, max_tokens=count, temperature=0, ignore_eos=True
        ).usage
        seconds = time.perf_counter() - start
        return seconds, usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens

    (prefill, prompt_tokens), (cached_prefill, _), (whole, _) = timed(1), timed(1), timed(tokens)
    return prompt_tokens / prefill, (tokens - 1) / (whole - cached_prefill)


def report(rates: dict[str, list[Rates]]) -> None:
    tables.header(
        "Engine",
        "Prefill, tokens/s",
        "tokenmill's rate over it",
        "Decode, tokens/s",
        "tokenmill's rate over it",
    )
    ours = list(zip(*rates["tokenmill"], strict=True))
    for name, rounds in rates.items():
        cells = []
        for own, theirs in zip(ours, zip(*rounds, strict=True), strict=True):
            lead = "" if name == "tokenmill" else spread(tables.ratios(own, theirs), 2)
            cells += [spread(theirs, int(max(theirs) < 50)), lead]
        tables.row(name, *cells)


def measure(page: Page, native: Engine, arguments: argparse.Namespace) -> dict[str, list[Rates]]:
    rates: dict[str, list[Rates]] = {name: [] for name in (*IN_BROWSER, NATIVE)}
    for words in [_WARM_UP_WORDS] + [arguments.prefill] * arguments.rounds:
        messages = new_messages(words)
        for name in IN_BROWSER:
            rates[name].append(in_browser(page, name, messages, arguments.decode))
        rates[NATIVE].append(natively(native, messages, arguments.decode))
    # In the first round, the browser still optimizes the code.
    return {name: rounds[1:] for name, rounds in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--site", type=Path, help="a package of that model, with -q q4")
    parser.add_argument("--threads", type=int, default=host.thread_budget().count)
    parser.add_argument("--prefill", type=int, default=64, help="words of the prompt")
    parser.add_argument("--decode", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    os.environ["TOKENMILL_ISA"] = "avx2"
    threads = arguments.threads
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        lay_out(Path(folder), arguments.model, arguments.site)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        options = {"quantization": "q4", "threads": threads, "engine_config": WITHOUT_DRAFTS}
        with serving(Path(folder), True) as site, Engine(arguments.model, **options) as native:
            page = browser.new_page()
            page.goto(site.url + "blank.html")
            page.evaluate(_LOAD, {"threads": threads, "context": CONTEXT_TOKENS})
            rates = measure(page, native, arguments)
    tables.peer("wllama", f"{OLD_WLLAMA} and {NEW_WLLAMA}, in Chromium {browser.version}")
    report(rates)


if __name__ == "__main__":
    main()
