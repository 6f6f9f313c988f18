"""The web page, in Chromium."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, opened
from tests.support.faults import Gate, core_of, wait_until
from tests.support.images import file_of, noise
from tests.support.servers import server_in_thread

HOSTILE = (
    "<script>window.hit = 1</script> <img src=x onerror='window.hit = 1'>\n\n"
    "[link](javascript:window.hit=1) ![secret](http://127.0.0.1:9/a.png)"
)
SAMPLE = Path(__file__).parents[1] / "compatibility/samples/conversation-1.json"
# Through the browser's own interface, so that the names of the database and the store are pinned.
STORE_AND_LIST = """async (records) => {
  const done = (request) => new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  const opening = indexedDB.open("tokenmill");
  opening.onupgradeneeded = () => opening.result.createObjectStore("conversations");
  const database = await done(opening);
  const store = database.transaction("conversations", "readwrite").objectStore("conversations");
  for (const record of records) store.put(record, record.id);
  return done(store.getAll());
}"""
# The page learns what is stored only when `answerLate` is called.
SLOW_STORAGE = """
const getAll = IDBObjectStore.prototype.getAll;
IDBObjectStore.prototype.getAll = function () {
  const [request, late] = [getAll.call(this), {}];
  request.onsuccess = () => {
    late.result = request.result;
    window.answerLate = () => late.onsuccess();
  };
  return late;
};"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, theatre):
    with opened(browser, theatre.url) as page:
        yield page


def say(page, text):
    replies = page.locator(".assistant footer")
    before = replies.count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(replies).to_have_count(before + 1)
    return page.locator(".assistant").last


def test_markdown_reasoning_and_speed(theatre, page):
    theatre.will_write("<think>\nHm.</think>\n\n**Bold**\n\n```python\ndef f(): pass\n```")
    reply = say(page, "Hello")
    expect(reply.locator("strong")).to_have_text("Bold")
    expect(reply.locator("pre .hljs-keyword").first).to_have_text("def")
    expect(reply.locator(".speed")).to_contain_text(re.compile(r"\d tokens/s"))
    expect(reply.get_by_text("Hm.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Hm.")).to_be_visible()


def test_model_and_user_text_stays_text(theatre, page):
    theatre.will_write(HOSTILE)
    reply = say(page, HOSTILE)
    expect(reply).to_contain_text("<script>window.hit = 1</script>")
    expect(page.locator(".user")).to_contain_text("<script>window.hit = 1</script>")
    assert page.locator("main script, .message img, a[href^=javascript]").count() == 0
    assert page.evaluate("window.hit") is None
    assert "default-src 'none'" in theatre.http.get("/").headers["content-security-policy"]


def test_settings_retry_edit_and_a_reload(theatre, page):
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Seed").fill("7")
    page.keyboard.press("Enter")
    theatre.will_write("First")
    with page.expect_request("**/chat/completions") as request:
        say(page, "One")
    assert request.value.post_data_json["seed"] == 7
    assert "Be brief." in theatre.puppet.prompt
    theatre.will_write("Second")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".assistant:has(footer) .markdown")).to_have_text(["Second"])
    say(page, "Two")
    theatre.will_write("Third")
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("Changed")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant:has(footer) .markdown")).to_have_text(["Third"])
    page.reload()
    expect(page.locator(".message p")).to_have_text(["Changed", "Third"])
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".message")).to_have_count(0)
    page.get_by_role("button", name="Changed", exact=True).click()
    expect(page.locator(".message")).to_have_count(2)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.locator(".history li")).to_have_count(0)


def test_a_stored_conversation_opens_whole_and_a_later_version_is_left_alone(page):
    sample, later = json.loads(SAMPLE.read_text()), {"version": 2, "id": "0-0-0-0"}
    page.evaluate(STORE_AND_LIST, [sample, later])
    page.reload()
    expect(page.locator(".history .title")).to_have_text(["What is this?"])
    page.locator(".history .title").click()
    expect(page.locator(".user p")).to_have_text(["What is this?", "And now?"])
    expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 2)
    answered, failed = page.locator(".assistant").all()
    expect(answered.locator(".markdown")).to_have_text(["Red, then blue.", "Two dots."])
    speed = r"^20.* tokens/s · 9 tokens · first after 500 ms · 16 of 30 .* · cut off"
    expect(answered.locator(".speed")).to_have_text(re.compile(speed))
    expect(failed.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(page.get_by_label("Model")).to_have_value("seeing")
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(page.get_by_label("Seed")).to_have_value("7")
    assert page.evaluate(STORE_AND_LIST, []) == [later, sample]


def test_a_chat_begun_before_the_stored_ones_are_read_stays(theatre, page):
    page.evaluate(STORE_AND_LIST, [json.loads(SAMPLE.read_text())])
    page.add_init_script(SLOW_STORAGE)
    page.reload()
    wait_until(lambda: page.evaluate("'answerLate' in window"), 60)
    theatre.will_write("Early")
    say(page, "Hello")
    page.evaluate("window.answerLate()")
    expect(page.locator(".history .title")).to_have_text(["Hello", "What is this?"])
    expect(page.locator(".assistant .markdown")).to_have_text(["Early"])


def test_stop_keeps_the_text_and_frees_the_engine(theatre, page):
    theatre.will_write("word " * 150)
    engine = theatre.engine("puppet")
    gate = Gate(engine)
    gate.allow(20)
    page.get_by_label("Message", exact=True).fill("Go on")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant")).to_contain_text("word")
    page.keyboard.press("Escape")
    expect(page.locator(".speed")).to_have_text("stopped")
    wait_until(lambda: theatre.metric("tokenmill_open_requests") == 0)
    gate.open()
    wait_until(lambda: not core_of(engine).has_work)
    expect(page.locator(".assistant")).to_contain_text("word")


def test_an_image_and_an_error(page):
    page.get_by_label("Model").select_option("seeing")
    picture = {"name": "a.png", "mimeType": "image/png", "buffer": file_of(noise(0))}
    page.locator("input[type=file]").set_input_files(picture)
    expect(page.get_by_alt_text("Image 1")).to_be_visible()
    expect(say(page, "this").locator(".speed")).to_contain_text("tokens")
    page.get_by_label("Model").select_option("tiny")
    expect(say(page, "again").get_by_role("alert")).to_contain_text("takes no images")


def test_compare(theatre, page):
    theatre.will_write("From the puppet")
    page.get_by_role("link", name="Compare").click()
    page.get_by_label("Model 3").select_option("broken")
    page.get_by_label("Prompt").fill("Hello")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Column 3")).to_contain_text("broken cannot be loaded")
    expect(page.get_by_label("Column 1")).to_contain_text("From the puppet")
    expect(page.get_by_text("First token")).to_have_count(2)


@pytest.mark.parametrize(
    ("model", "action", "result"),
    [
        ("embedder", "Embed", r"384 dimensions.*mat\.1\.000\.6"),
        ("reranker", "Rank", r"^Berlin has 3\.7"),
        ("classifier", "Classify", r"^POSITIVE(99|100)"),
        ("translator", "Run", r"^Das Haus ist"),
    ],
)
def test_each_task_has_its_form(page, model, action, result):
    page.get_by_role("link", name="Tasks").click()
    page.locator("#view-tasks").get_by_label("Model").select_option(model)
    page.get_by_role("button", name=action).click()
    expect(page.get_by_label("Result")).to_contain_text(re.compile(result))


@pytest.mark.slow
def test_a_token_classifier_has_its_form(browser):
    entries = [{"name": "tagger", "model": "dslim/bert-base-NER"}]
    with server_in_thread(entries) as server, opened(browser, server.url) as page:
        page.get_by_role("link", name="Tasks").click()
        page.get_by_role("button", name="Label").click()
        expect(page.get_by_label("Result")).to_contain_text(re.compile("Anna: B-PER.*Oslo: B-LOC"))


def test_status_follows_the_traffic(theatre, page):
    page.get_by_role("link", name="Status").click()
    expect(page.get_by_role("row", name="puppet")).to_contain_text("ready")
    expect(page.locator(".chart canvas")).to_have_count(5)
    latency = page.get_by_label("Latency").locator("dd").first
    expect(latency).not_to_contain_text("s")
    theatre.will_write("Hello")
    theatre.client.completions.create(model="puppet", prompt="a")
    expect(latency).to_contain_text(re.compile(r"\d m?s"))
    theatre.http.post("/tokenize", json={"model": "broken", "prompt": "a"})
    expect(page.get_by_role("row", name="broken")).to_contain_text("cannot be loaded")


def test_phone_width_and_themes(browser, theatre):
    phone = {"viewport": {"width": 340, "height": 640}, "color_scheme": "dark"}
    overflow = (
        "[...document.querySelectorAll('html, .view')].some(e => e.scrollWidth > e.clientWidth)"
    )
    with opened(browser, theatre.url, **phone) as page:
        for view in ("Compare", "Tasks", "Status", "Chat"):
            page.get_by_role("link", name=view, exact=True).click()
            expect(page.locator(f"#view-{view.lower()} > div")).to_be_visible()
            assert not page.evaluate(overflow)
        page.get_by_role("button", name="Conversations").click()
        expect(page.get_by_role("button", name="New chat")).to_be_visible()
        expect(page.locator("body")).to_have_css("background-color", "rgb(23, 22, 20)")
        page.get_by_label("Switch the theme").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(251, 250, 247)")


def test_the_key_is_asked_for_and_the_keyboard_is_enough(browser, tiny):
    entries = [{"model": str(tiny), "defaults": {"max_tokens": 4}}]
    with server_in_thread(entries, api_key="sesame") as server, opened(browser, server.url) as page:
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("sesam\n")
        expect(page.get_by_role("alert")).to_contain_text("does not accept")
        page.keyboard.type("e\n")
        expect(page.get_by_label("Message", exact=True)).to_be_focused()
        page.keyboard.type("Hello\n")
        expect(page.locator(".speed")).to_contain_text("4 tokens")
        page.keyboard.press("Shift+Tab")
        expect(page.get_by_role("button", name="Retry")).to_be_focused()
