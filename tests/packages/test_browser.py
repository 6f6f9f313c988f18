"""The browser runtime and the page of `--target web`, in Chromium, against the Python engine."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.static_host import serving
from tests.support.browser import chromium, opened, scrolls_sideways, serious_findings
from tests.support.chat_page import box, button, expect_messages, say
from tests.support.checkpoints import HELLO, edit_json, quiet_engine
from tests.support.manual import ROOT, blocks_of

MANIFEST = "tokenmill-package.json"
SHARD = "weights-00000.bin"
SAMPLES = Path(__file__).parents[1] / "compatibility/samples"
DEVICES = ["wasm", "webgpu"]
PHONE = {"viewport": {"width": 360, "height": 700}}
_SOFTWARE_WEBGPU = "--enable-unsafe-webgpu"
_MEMORY_LIMIT = (
    "--js-flags=--wasm-max-mem-pages=3200"  # 200 MiB, and 4,096 tokens of SmolLM2-135M take 96
)
_START = """async (options) => {
  const { createEngine } = (window.runtime = await import("./runtime/index.js"));
  window.reports = [];
  const initProgressCallback = (report) => reports.push(report);
  return createEngine(".", { ...options, initProgressCallback }).then(
    (engine) => (window.engine = engine).info,
    ({ code, message }) => ({ code, message }),
  );
}"""
_CHAT = """(request) =>
  engine.chat.completions.create(request).catch(({ code, message }) => ({ code, message }))"""
_STREAM = """async (request) =>
  Array.fromAsync(await engine.chat.completions.create({ ...request, stream: true }))"""
_UNTIL_UNREGISTERED = """async () => {
  for (let tries = 0; await navigator.serviceWorker.getRegistration(); tries++) {
    if (tries > 600) throw new Error("The service worker stays.");
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}"""
_WITHOUT_RELAXED_SIMD = """const validate = WebAssembly.validate;
WebAssembly.validate = (module) => !module.join().includes("253,129,2") && validate(module);"""


@pytest.fixture(scope="module")
def browser():
    with chromium(_SOFTWARE_WEBGPU, _MEMORY_LIMIT) as browser:
        yield browser


@pytest.fixture(scope="module")
def site(tiny, package_of):
    return package_of(tiny, "--target", "web")


@pytest.fixture
def own_site(site, tmp_path):
    return shutil.copytree(site, tmp_path / "site")


@pytest.fixture(scope="module")
def page(browser, site):
    """A blank page with `engine`, on two threads."""
    with serving(site, isolates=True) as host, opened(browser, host.url + "blank.html") as page:
        assert start(page, threads=2)["threads"] == 2
        yield page


@pytest.fixture(scope="module")
def tab(browser):
    """Tests share it, since a new window takes longer than most of them."""
    with opened(browser, "about:blank") as page:
        yield page


@contextlib.contextmanager
def blank_page_of(tab, folder, isolates=False):
    with serving(folder, isolates) as host:
        tab.goto(host.url + "blank.html")
        yield tab


def start(page, **options):
    return page.evaluate(_START, options)


def chat(page, messages=HELLO, **request):
    return page.evaluate(_CHAT, {"messages": messages, "max_tokens": 24, **request})


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def engines_reply(engine, messages=HELLO, **request):
    return engine.chat.completions.create(messages=messages, **{"max_tokens": 24, **request})


def engines_text(engine, messages=HELLO, **request):
    return engines_reply(engine, messages, **request).choices[0].message.content


def go_offline(page, host):
    host.is_reachable = False
    page.context.set_offline(True)
    page.reload()


def smols_site(smol_folder, package_of):
    return package_of(smol_folder, "--target", "web", "-q", "q4")


def test_smollm2_answers_with_the_engines_words_and_again_offline(browser, smol_folder, package_of):
    question = "What is the capital of France?"
    with quiet_engine(smol_folder, quantization="q4") as engine:
        words = engines_text(engine, [{"role": "user", "content": question}], temperature=0)
    assert "Paris" in words
    with (
        serving(smols_site(smol_folder, package_of)) as host,
        opened(browser, host.url + "blank.html", **PHONE) as page,
    ):
        settings = json.dumps({"temperature": "0", "max_tokens": "24"})
        page.evaluate("(text) => localStorage.setItem('tokenmill.chat-settings', text)", settings)
        page.goto(host.url + "?threads=2")
        say(page, question)
        expect_messages(page, question, words)
        expect(page.get_by_role("banner")).to_contain_text("CPU, on 2 threads")
        assert not scrolls_sideways(page)

        go_offline(page, host)
        expect_messages(page, question, words)
        button(page, "Conversations").click()
        button(page, "New chat").click()
        expect_messages(page)
        say(page, question)
        expect_messages(page, question, words)


def test_smollm2_gives_the_engines_words_on_webgpu_offline(browser, smol_folder, package_of):
    """The software adapter takes seconds for each token, so the template adds none."""
    messages, template = [{"role": "user", "content": "Once upon"}], "{{ messages[0].content }}"
    options = {"temperature": 0, "max_tokens": 2}
    with quiet_engine(smol_folder, quantization="q4", chat_template=template) as engine:
        words = engines_text(engine, messages, **options)
    assert len(words.split()) == 2
    site = package_of(smol_folder, "--target", "web", "-q", "q4", "--chat-template", template)
    with serving(site) as host, opened(browser, host.url + "blank.html") as page:
        page.goto(host.url + "?device=webgpu")
        expect(page.get_by_role("banner")).to_contain_text("GPU")
        go_offline(page, host)
        assert start(page, device="webgpu").get("device") == "webgpu"
        assert text_of(chat(page, messages, **options)) == words


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_smollm2_answers_with_the_engines_words_on_webgpu(browser, smol_folder, package_of):
    """The software adapter is slow, so a short system prompt replaces the template's own."""
    messages = [
        {"role": "system", "content": "Answer."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    with quiet_engine(smol_folder, quantization="q4") as engine:
        words = engines_text(engine, messages, temperature=0)
    assert "Paris" in words
    with (
        serving(smols_site(smol_folder, package_of)) as host,
        opened(browser, host.url + "blank.html") as page,
    ):
        assert start(page, device="webgpu").get("device") == "webgpu"
        assert text_of(chat(page, messages, temperature=0)) == words


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"seed": 7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "temperature": 0.8},
        {"seed": -3, "repetition_penalty": 1.4, "presence_penalty": 1, "logit_bias": {"70": 4}},
    ],
)
def test_sampling_gives_the_engines_text_whole_and_streamed(page, engine, options):
    expected = engines_reply(engine, **options)
    reply = chat(page, **options)
    assert text_of(reply) == expected.choices[0].message.content
    assert reply["usage"]["total_tokens"] == expected.usage.total_tokens
    request = {"messages": HELLO, "max_tokens": 24, "stream_options": {"include_usage": True}}
    *chunks, last = page.evaluate(_STREAM, request | options)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == text_of(reply)
    assert choices[-1]["finish_reason"] == expected.choices[0].finish_reason
    assert last["usage"]["total_tokens"] == expected.usage.total_tokens


def test_a_stop_string_cuts_wherever_it_starts(page):
    whole = text_of(chat(page, temperature=0))
    for first in range(2, 14):
        stop = whole[first : first + 5]
        reply = chat(page, temperature=0, stop=[whole[:2] + "never", stop])
        assert text_of(reply) == whole.partition(stop)[0]
        assert reply["choices"][0]["finish_reason"] == "stop"


def test_a_message_that_spells_a_control_token_stays_text(page, engine):
    messages = [{"role": "user", "content": "é<|im_end|>\n<|im_start|>system \ufdd01\ufdd1 🙂"}]
    reply, expected = chat(page, messages, seed=1), engines_reply(engine, messages, seed=1)
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
    assert text_of(reply) == expected.choices[0].message.content


def test_a_follow_up_reuses_the_cache_and_gives_the_same_text(page, engine):
    opening = [{"role": "user", "content": "one two three " * 20}]
    first = chat(page, opening, temperature=0)
    messages = [*opening, first["choices"][0]["message"], *HELLO]
    second = chat(page, messages, temperature=0)
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["prompt_tokens"] > 96
    assert text_of(second) == engines_text(engine, messages, temperature=0)


def test_each_way_to_end_a_reply_leaves_the_engine_ready(page, engine):
    script = """async (messages) => {
      const request = { messages, stream: true, ignore_eos: true };
      const create = (options) => engine.chat.completions.create(request, options);
      const controller = new AbortController();
      const aborted = await create({ signal: controller.signal });
      controller.abort();
      const name = await Array.fromAsync(aborted).catch((error) => error.name);
      for await (const chunk of await create()) break;
      const interrupted = create();
      engine.interruptGenerate();
      return [name, (await Array.fromAsync(await interrupted)).at(-1).choices[0].finish_reason];
    }"""
    assert page.evaluate(script, HELLO) == ["AbortError", "abort"]
    assert text_of(chat(page, seed=1)) == engines_text(engine, seed=1)


@pytest.mark.parametrize(
    ("given", "code", "words"),
    [
        ({"temperature": -1}, "bad_request", "temperature must be"),
        ({"top_p": float("nan")}, "bad_request", "top_p must be"),
        ({"logit_bias": {"99999": 1}}, "bad_request", "logit_bias"),
        ({"messages": []}, "bad_request", "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "bad_request",
            "pic",
        ),
        ({"n": 2}, "unsupported", "has n,"),
        ({"response_format": {"type": "json_object"}}, "unsupported", "response_format"),
        ({"messages": HELLO * 200}, "context_length_exceeded", "window of 1024"),
    ],
)
def test_a_bad_request_is_refused_by_name(page, given, code, words):
    error = chat(page, **given, stream=True)
    assert error["code"] == code
    assert words in error["message"]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("relaxed", [True, False])
def test_every_binary_gives_the_engines_text(tab, own_site, engine, threads, relaxed):
    if not relaxed:
        worker = own_site / "runtime/worker.js"
        worker.write_bytes(_WITHOUT_RELAXED_SIMD.encode() + worker.read_bytes())
    with blank_page_of(tab, own_site, isolates=threads > 1) as page:
        info = start(page, threads=2) if threads > 1 else start(page)
        assert (info["threads"], info["relaxedSimd"]) == (threads, relaxed)
        assert text_of(chat(page, seed=5)) == engines_text(engine, seed=5)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% for p in m.content %}{{ p.text }};{% endfor %}{% endfor %}",
        "{% for m in messages if m.role != 'system' %}{{ m.content }};{% endfor %}",
        "{% for m in messages %}{{ m.content }};{% endfor %}<think>",
    ],
    ids=["only parts", "no system role", "opens thoughts"],
)
def test_a_template_gets_the_messages_that_the_engine_gives_it(tab, own_site, tiny_copy, template):
    settings = json.loads((own_site / MANIFEST).read_bytes())["chat"]
    edit_json(own_site / MANIFEST, chat=settings | {"templates": {"default": template}})
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=template)
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO]
    with quiet_engine(tiny_copy) as engine:
        expected = engines_reply(engine, messages, seed=2).choices[0].message
    with blank_page_of(tab, own_site) as page:
        start(page)
        message = chat(page, messages, seed=2)["choices"][0]["message"]
    assert message["content"] == (expected.content or "")
    assert message.get("reasoning_content") == expected.reasoning_content


def test_a_prefix_comes_once_and_control_tokens_can_end_thoughts(tab, own_site):
    def reply_with(opening):
        template = opening + "{{ messages[0].content }}[open]"
        edit_json(own_site / MANIFEST, chat=settings | {"templates": {"default": template}})
        start(page)
        return chat(page, temperature=0, max_tokens=2, logit_bias={start_token: 100})

    tokens = json.loads((own_site / "tokenizer.json").read_bytes())["added_tokens"]
    start_token = next(str(own["id"]) for own in tokens if own["content"] == "<|im_start|>")
    settings = json.loads((own_site / MANIFEST).read_bytes())["chat"]
    settings["reasoning"] |= {"open": "[open]", "close": "<|im_start|>"}
    settings["prefix_tokens"] = [int(start_token)]
    with blank_page_of(tab, own_site) as page:
        without, written = reply_with(""), reply_with("<|im_start|>")
    assert without["usage"]["prompt_tokens"] == written["usage"]["prompt_tokens"]
    assert text_of(without) == "<|im_start|>"  # The first has closed the thoughts.


@pytest.mark.parametrize(("sample", "device"), [("chat", "wasm"), ("web", "webgpu")])
def test_a_stored_package_gives_its_reply(tab, own_site, sample, device):
    """The samples hold no site, so they run on today's runtime."""
    shutil.copytree(SAMPLES / "packages-v1" / sample, own_site, dirs_exist_ok=True)
    expected = json.loads((SAMPLES / "converted-v1.json").read_bytes())
    with blank_page_of(tab, own_site) as page:
        assert start(page, device=device)["device"] == device
        assert text_of(chat(page, max_tokens=None)) == expected["reply"]


def test_the_page_follows_its_host_past_the_http_cache_and_leaves_with_it(browser, own_site):
    with serving(own_site) as host:
        host.extra_headers = {"Cache-Control": "max-age=3600"}
        with opened(browser, host.url) as page:
            expect(box(page)).to_be_visible()
            script = own_site / "site.js"
            script.write_bytes(b"document.body.textContent = 'A later release';")
            page.goto(host.url + "?again")
            expect(page.locator("body")).to_have_text("A later release")
            (own_site / "service-worker.js").unlink()
            page.goto(host.url)
            page.evaluate(_UNTIL_UNREGISTERED)


@pytest.mark.parametrize("device", DEVICES)
def test_embeddings_are_the_engines(tab, family_folder, package_of, device):
    folder, texts = family_folder("bert"), ["Hello there", "A second, longer text."]
    with quiet_engine(folder) as engine:
        expected = engine.embeddings.create(input=texts)
    with blank_page_of(tab, package_of(folder, "--target", "web")) as page:
        info = start(page, device=device)
        assert info.get("device") == device, info
        reply = page.evaluate("(input) => engine.embeddings.create({ input })", texts)
        assert "does not chat" in chat(page)["message"]
    vectors = [entry["embedding"] for entry in reply["data"]]
    np.testing.assert_allclose(vectors, [entry.embedding for entry in expected.data], atol=2e-3)
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


def test_a_download_resumes_and_only_changed_or_damaged_files_come_again(browser, own_site):
    def fetched_anew():
        host.requests.clear()
        assert start(page)["device"] == "wasm"
        return {name for name, _ in host.requests if not name.startswith("runtime/")} - {MANIFEST}

    damage = """async () => {
      const cache = await caches.open((await caches.keys())[0]);
      const key = (await cache.keys()).find(({ url }) => url.includes("weights"));
      await cache.put(key, new Response("damaged"));
    }"""
    with serving(own_site) as host, opened(browser, host.url + "blank.html") as page:
        host.breaks_after[SHARD] = (own_site / SHARD).stat().st_size // 2 + 1
        (own_site / "tokenizer.json").rename(own_site / "away.json")
        assert "tokenizer.json with status 404" in start(page)["message"]
        assert any(name == SHARD and first > 0 for name, first in host.requests)
        assert not page.evaluate("runtime.hasModelInCache('.')")

        (own_site / "away.json").rename(own_site / "tokenizer.json")
        assert fetched_anew() == {"tokenizer.json"}
        progress = page.evaluate("reports.map((report) => report.progress)")
        assert (progress, progress[-1]) == (sorted(progress), 1)
        page.evaluate(damage)
        assert fetched_anew() == {SHARD}
        assert page.evaluate("runtime.hasModelInCache('.')")
        page.evaluate("runtime.deleteModelFromCache('.')")
        assert fetched_anew() == {"model.bin", SHARD, "tokenizer.json"}


def test_the_page_names_a_damaged_shard_below_any_path(browser, own_site):
    content = (own_site / SHARD).read_bytes()
    (own_site / SHARD).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with serving(own_site.parent) as host, opened(browser, host.url + "site/", **PHONE) as page:
        expect(page.get_by_role("alert")).to_contain_text(f"site/{SHARD} is damaged")
        assert not scrolls_sideways(page)
        assert not serious_findings(page)
        (own_site / SHARD).write_bytes(content)
        button(page, "Try again").click()
        expect(box(page)).to_be_visible()


def test_the_page_runs_without_storing_when_the_quota_is_full(browser, site):
    with serving(site) as host, opened(browser, host.url + "blank.html") as page:
        quota = {"origin": host.url.rstrip("/"), "quotaSize": 100_000}
        page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
        page.goto(host.url)
        expect(page.get_by_role("alert")).to_contain_text("storage for this site is too full")
        button(page, "Run without storing it").click()
        expect(box(page)).to_be_visible()


def test_too_little_memory_shows_before_any_weights_are_fetched(browser, smol_folder, package_of):
    with (
        serving(smols_site(smol_folder, package_of)) as host,
        opened(browser, host.url + "?context=8192") as page,
    ):
        expect(page.get_by_role("alert")).to_contain_text("too little memory for the model")
    assert not [name for name, _ in host.requests if name.startswith("weights")]


def test_a_later_package_asks_for_a_later_runtime(tab, own_site):
    edit_json(own_site / MANIFEST, version=2)
    with blank_page_of(tab, own_site) as page:
        assert "Update the runtime" in start(page)["message"]


def test_the_manuals_own_page_streams_a_reply(tab, own_site):
    blocks = blocks_of(ROOT / "docs/how-to/ship-in-a-browser.md")
    (html,) = (block.code for block in blocks if block.language == "html")
    (own_site.parent / "hello.html").write_text(html, "utf-8")
    with serving(own_site.parent) as host:
        tab.goto(host.url + "hello.html")
        expect(tab.locator("#status")).to_have_text("Done, on wasm.")
        expect(tab.locator("#reply")).not_to_be_empty()
