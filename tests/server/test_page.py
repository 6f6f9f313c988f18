"""The web page's Chat and Compare views, in Chromium and Firefox."""

import base64
import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import opened, serious_findings
from tests.support.chat_page import (
    attach,
    box,
    button,
    expect_messages,
    open_version_1,
    picker,
    say,
    send,
    turns,
)
from tests.support.faults import Gate, core_of, wait_until
from tests.support.firefox import ENTER, firefox
from tests.support.images import file_of, noise
from tests.support.servers import running_server, server_in_thread

HOSTILE = (
    "<script>window.hit = 1</script> <img src=x onerror='window.hit = 1'>\n\n"
    "[link](javascript:window.hit=1) ![secret](http://127.0.0.1:9/a.png)\n\n"
    r"$\href{javascript:window.hit=1}{x}$ $\text{<img src=x>}$"
)
MARKDOWN = r"""2*3*4 and x**2 + y**2, *but* **this** costs $5 or $10.

1. Run $a_1 * b_2$ and \(\sqrt{2}\):
   ```python
   def f():
       pass
   ```
2. Keep `$x$` and $\nonsense$.

So:
$$
\frac{1}{2}
- x
$$

| Planet | Mass | Distance | Period | Radius |
|---|--:|---|---|---|
| Jupiter | 1898187000000 | 778479000 | 4332.589 | 69911.000 |
"""
WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
PICTURE = ("a.png", file_of(noise(0)), "image/png")
HAND_OVER_FILE = """(element, [how, name]) => {
  const data = new DataTransfer();
  data.items.add(new File(["A text"], name));
  const options = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
  element.dispatchEvent(new (how === "paste" ? ClipboardEvent : DragEvent)(how, options));
}"""
RATES = """async () => {
  const {collectReply} = await import("./assets/chunks.js");
  const realNow = performance.now;
  const rateAfter = async (milliseconds) => {
    function* chunks() {
      performance.now = () => 0;
      yield {choices: [{text: "a"}]};
      performance.now = () => milliseconds;
      yield {choices: [], usage: {completion_tokens: 11}};
    }
    return (await collectReply("a", chunks(), null, () => {})).speed.rate;
  };
  const rates = [await rateAfter(500), await rateAfter(1)];
  performance.now = realNow;
  return rates;
}"""
LINE_COUNT = """(element) => {
  const range = new Range();
  range.selectNodeContents(element);
  return range.getClientRects().length;
}"""


def change_settings(page, **typed):
    button(page, "Settings").click()
    for name, text in typed.items():
        page.locator(f"dialog [name={name}]").fill(text)
    button(page, "Done").click()


def test_markdown_formulas_and_a_narrow_screen(page):
    reply = {"role": "assistant", "model": "puppet", "content": MARKDOWN}
    open_version_1(page, [{"role": "user", "content": "Hello"}, reply])
    text = page.locator(".markdown")
    first = "2*3*4 and x**2 + y**2, but this costs $5 or $10."
    expect(text.locator("p").first).to_have_text(first)
    expect(text.locator("em, strong")).to_have_text(["but", "this"])
    expect(text.locator("math")).to_have_text(["a1∗b2", "2", "12−x"])
    expect(text.locator("li").last).to_have_text(r"Keep $x$ and \nonsense.")
    assert text.locator("li pre").text_content() == "def f():\n    pass"
    expect(text.locator("li .hljs-keyword")).to_have_text(["def", "pass"])
    expect(button(text.locator("li"), "Copy code")).to_be_visible()

    page.set_viewport_size({"width": 320, "height": 640})
    assert [cell.evaluate(LINE_COUNT) for cell in text.locator("td").all()] == [1] * 5
    for selector in ("html", "#view-chat", ".messages"):
        excess = page.locator(selector).evaluate("(one) => one.scrollWidth - one.clientWidth")
        assert excess == 0, selector
    expect(page.locator(".toolbar .picker > span")).to_be_in_viewport(ratio=1)
    assert serious_findings(page) == []
    button(page, "Conversations").click()
    expect(button(page, "New chat")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Conversations")).to_be_focused()


def test_markdown_that_is_nested_without_end_stays_plain(page):
    texts = [">" * 20_000 + " deep", "- " * 100 + "deep"]
    open_version_1(page, [{"role": "assistant", "content": text} for text in texts])
    expect_messages(page, *texts)


def test_reasoning_is_folded_and_text_stays_text(theatre, page):
    theatre.will_write(f"<think>\nHm.</think>\n\n{HOSTILE}")
    reply = say(page, HOSTILE)
    expect(reply).to_contain_text("<script>window.hit = 1</script>")
    expect(page.locator(".user")).to_contain_text("<script>window.hit = 1</script>")
    assert page.locator("main script, .message img, [href^=javascript]").count() == 0
    assert page.evaluate("window.hit") is None
    assert "default-src 'none'" in theatre.http.get("/").headers["content-security-policy"]
    expect(reply.locator(".speed")).to_contain_text(re.compile(r"\d tokens"))
    assert page.evaluate(RATES) == [20, None]
    expect(reply.get_by_text("Hm.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Hm.")).to_be_visible()


@pytest.mark.slow
def test_settings_are_checked_shown_and_not_inherited_unasked(theatre, page):
    change_settings(page, system="Be brief.", seed="7", top_p="1.5", tools="[1]")
    expect(page.locator("dialog [aria-invalid=true]")).to_have_count(2)
    page.keyboard.press("Escape")
    expect(page.locator(".in-force")).to_have_text("Seed 7 · System prompt: Be brief.")
    theatre.will_write("Yes")
    with page.expect_request("**/chat/completions") as request:
        say(page, "One")
    assert request.value.post_data_json["seed"] == 7
    assert "Be brief." in theatre.puppet.prompt
    button(page, "New chat").click()
    say(page, "Two")
    assert "Be brief." not in theatre.puppet.prompt

    button(page, "Settings").click()
    page.get_by_label("Start new chats with these settings").check()
    page.get_by_label("Seed").fill("8")
    page.keyboard.press("Enter")
    button(page, "New chat").click()
    expect_messages(page)
    expect(page.locator(".in-force")).to_have_text("Seed 8")


def test_a_tool_call_is_shown_and_takes_its_result(theatre, page):
    change_settings(page, tools=json.dumps(WEATHER))
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    theatre.will_write(f"<tool_call>\n{call}\n</tool_call>")
    reply = say(page, "Is it cold?")
    expect(reply.locator("figcaption")).to_have_text("Tool call: weather")
    expect(reply.locator("pre")).to_have_text('{"city": "Oslo"}')
    theatre.will_write("Yes")
    page.get_by_label("Result of weather").fill("-3 degrees")
    button(page, "Send the results").click()
    expect_messages(page, "Is it cold?", "", "Yes")
    assert re.search("Oslo.*-3 degrees", theatre.puppet.prompt, re.S)


def test_a_full_context_offers_to_go_on(theatre, page):
    window = theatre.http.get("/describe/puppet").json()["context_window"]
    open_version_1(page, turns(10, answer="Answer {} " + "§" * (window // 10)))
    theatre.will_write("Yes")
    expect(say(page, "More").get_by_role("alert")).to_contain_text("maximum context length")
    button(page, "Go on without the oldest turns").click()
    reply = page.locator(".assistant").last
    expect(reply.locator(".speed")).to_contain_text("tokens")
    left_out = int(re.search(r"first (\d+) messages", reply.locator(".left-out").inner_text())[1])
    sent = re.findall(r"Question (\d)", theatre.puppet.prompt)
    assert sent == [str(number) for number in range(left_out // 2, 10)] != []
    expect(page.locator(".branches")).to_have_count(0)
    meter = page.get_by_role("progressbar", name="Context")
    expect(meter).to_have_attribute("max", str(window))
    assert window // 5 < int(meter.get_attribute("value")) < window

    expect(say(page, "§" * window)).to_contain_text("This turn alone fills the context")
    expect(say(page, "Shorter").locator(".markdown")).to_have_text("Yes")
    expect(page.locator(".user")).to_have_count(13)

    assert "§" not in theatre.puppet.prompt
    theatre.will_write("§" * window)
    cut = say(page, "§" * (window // 3))
    expect(cut.locator(".speed")).to_contain_text("cut off")
    expect(button(cut, "Go on without the oldest turns")).to_be_visible()
    expect(meter).to_have_attribute("value", str(window))


def test_attachments_are_refused_at_once_or_left_out_with_a_note(theatre, page):
    problem = page.locator(".composer").get_by_role("alert")
    expect(button(page, "Attach a text file")).to_be_visible()
    attach(page, *PICTURE)
    expect(problem).to_have_text("a.png is an image, and the model takes none.")
    picker(page).select_option("seeing")
    for name, content, kind, cause in [
        ("b.svg", b"<svg xmlns='http://www.w3.org/2000/svg'/>", "image/svg+xml", "is not a PNG"),
        ("c.heic", b"\0\0\0\x18ftypheic", "", "is not a PNG"),
        ("d.png", PICTURE[1][:60], "image/png", "is damaged"),
        ("e.bin", bytes(range(256)), "", "is neither"),
    ]:
        attach(page, name, content, kind)
        expect(problem).to_contain_text(f"{name} {cause}")
    attach(page, *PICTURE)
    expect(page.locator(".attached span")).to_have_count(1)
    seen = say(page, "this")
    expect(seen.locator(".speed")).to_contain_text("tokens")
    expect(seen.locator(".left-out")).to_have_count(0)

    picker(page).select_option("puppet")
    theatre.will_write("Yes")
    attach(page, "notes.txt", "Blåbær\r\n```".encode("utf-16"), "text/plain")
    expect(page.locator(".attached")).to_have_text("notes.txt")
    expect(say(page, "again")).to_contain_text("An image was left out")
    assert "notes.txt:\n````\nBlåbær\n```\n````\n\nagain" in theatre.puppet.prompt
    expect(page.locator(".author")).to_have_text(["seeing", "puppet"])

    box(page).evaluate(HAND_OVER_FILE, ["paste", "<b>pasted"])
    expect(page.locator(".attached")).to_have_text("<b>pasted")
    box(page).evaluate(HAND_OVER_FILE, ["drop", "dropped"])
    expect(page.locator(".attached .file")).to_have_text(["<b>pasted", "dropped"])


@pytest.mark.slow
def test_an_old_conversation_with_a_bad_picture_and_a_lost_model_goes_on(page):
    damaged = "data:image/png;base64," + base64.b64encode(PICTURE[1][:60]).decode()
    open_version_1(page, [{"role": "user", "content": "this", "images": [damaged]}], model="gone")
    expect(page.get_by_role("alert")).to_contain_text("This server does not offer gone.")
    send(page, "Hello")
    expect(box(page)).to_have_value("Hello")
    picker(page).select_option("seeing")
    button(page, "Edit").click()
    button(page, "Send again").click()
    expect(page.locator(".assistant").get_by_role("alert")).to_contain_text("is damaged")
    attach(page, *PICTURE)
    expect(page.locator(".attached span")).to_have_count(1)
    reply = say(page, "Hello")
    expect(reply).to_contain_text("An image was left out")
    expect(reply.locator(".speed")).to_contain_text("tokens")


@pytest.mark.slow
def test_a_double_click_sends_esc_stops_and_the_view_stays(theatre, page):
    open_version_1(page, turns(10))
    theatre.will_write("word " * 150)
    engine = theatre.engine("puppet")
    gate = Gate(engine)
    box(page).fill("Go on")
    button(page, "Send").dblclick()
    gate.allow(20)
    reply = page.locator(".assistant").last
    expect(reply).to_contain_text("word")
    expect(reply).to_be_in_viewport()
    page.locator(".user").first.click()
    expect(reply).not_to_be_in_viewport()
    expect(reply).to_have_attribute("aria-busy", "true")
    page.keyboard.press("Escape")
    expect(reply.locator(".speed")).to_have_text("stopped")
    wait_until(lambda: theatre.metric("tokenmill_open_requests") == 0)
    gate.open()
    wait_until(lambda: not core_of(engine).has_work)
    expect(reply).to_contain_text("word")
    expect(page.locator(".user").first).to_be_in_viewport()


@pytest.mark.slow
def test_500_turns_stream_without_dropped_input(theatre, page):
    open_version_1(page, turns(500, answer="**Answer** {}\n\n- a\n- b"))
    button(page, "Show earlier messages (900)").click()
    expect(page.locator(".message")).to_have_count(200)
    button(page, "Settings").click()
    page.get_by_label("Leave out the oldest turns").check()
    button(page, "Done").click()
    written, typed = "word " * 30, "The quick brown fox jumps over the lazy dog."
    theatre.will_write(written)
    gate = Gate(theatre.engine("puppet"))
    send(page, "Go on")
    reply = page.locator(".assistant").last
    while "word" not in reply.inner_text():
        gate.allow(1)
    for letter in typed:
        gate.allow(1)
        page.keyboard.type(letter)
    expect(reply).to_contain_text("word word word")
    expect(reply).to_have_attribute("aria-busy", "true")
    gate.open()
    expect(reply.locator(".markdown")).to_have_text(written)
    expect(reply.locator(".speed")).to_be_in_viewport()
    expect(box(page)).to_have_value(typed)


@pytest.mark.slow
def test_a_frozen_and_then_a_dead_server(browser, tiny):
    with running_server(tiny, slowed=True) as server, opened(browser, server.url) as page:
        change_settings(page, max_tokens="100", temperature="0")
        send(page, "Hello")
        reply = page.locator(".assistant")
        expect(reply.locator(".markdown")).not_to_be_empty()
        server.process.send_signal(signal.SIGSTOP)
        expect(reply.get_by_role("alert")).to_contain_text("The server does not answer.")
        button(reply, "Try again").click()
        server.process.send_signal(signal.SIGCONT)
        expect(reply.locator(".speed")).to_contain_text("100 tokens")
        expect(reply.locator(".branches")).to_have_text("2 / 2")

        change_settings(page, max_tokens="")
        button(reply, "Retry").click()
        expect(reply.locator(".branches")).to_have_text("3 / 3")
        expect(reply.locator(".markdown")).not_to_be_empty()
        server.process.kill()
        expect(reply.get_by_role("alert")).to_contain_text("connection to the server broke")
        expect(reply.locator(".markdown")).not_to_be_empty()


def test_a_retry_that_cannot_reach_the_server_keeps_the_reply(theatre, page):
    open_version_1(page, turns(2))
    page.context.set_offline(True)
    button(page, "Retry").first.click()
    reply = page.locator(".assistant").first
    expect(reply.get_by_role("alert")).to_contain_text("The server cannot be reached.")
    expect_messages(page, "Question 0", "Answer 0", "Question 1", "Answer 1")
    expect(page.locator(".branches")).to_have_count(0)
    page.context.set_offline(False)
    theatre.will_write("Back")
    button(reply, "Try again").click()
    expect_messages(page, "Question 0", "Back")


@pytest.mark.slow
def test_an_odd_character_in_a_key_is_named_and_can_be_right(browser, tiny):
    entries = [{"model": str(tiny)}]
    with server_in_thread(entries, api_key="ключ") as server, opened(browser, server.url) as page:
        page.get_by_label("API key").fill("it\u2019s")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("\u2019 (U+2019)")
        page.get_by_label("API key").fill("ключ")
        page.keyboard.press("Enter")
        expect(box(page)).to_be_visible()


def test_compare_keeps_each_reply_under_its_model(theatre, page):
    theatre.will_write("From the puppet")
    page.get_by_role("link", name="Compare").click()
    first, second, third = (page.get_by_label(f"Column {number}") for number in (1, 2, 3))
    page.get_by_label("Model 2").select_option("seeing")
    page.get_by_label("Model 3").select_option("broken")
    attach(page, *PICTURE)
    expect(page.get_by_alt_text("Image 1")).to_be_visible()
    page.get_by_label("Prompt").fill("A prompt that fills a page of the cache")
    page.keyboard.press("Enter")
    expect(third).to_contain_text("broken cannot be loaded")
    expect(first).to_contain_text(re.compile("An image was left out.*From the puppet"))
    expect(second).to_contain_text("First token")
    expect(second).not_to_contain_text("left out")

    page.get_by_label("Model 1").select_option("tiny")
    expect(first).not_to_contain_text("From the puppet")
    expect(second).to_contain_text("First token")
    page.get_by_label("Model 3").select_option("puppet")
    button(third, "Ask this model too").click()
    expect(third).to_contain_text("From the puppet")
    expect(third).to_contain_text(re.compile(r"\* \d+ of \d+ prompt tokens came from the cache"))
    page.get_by_label("Model 1").select_option("puppet")
    page.reload()
    expect(first).to_contain_text("From the puppet")


def test_the_main_path_in_firefox(theatre, tmp_path):
    message, texts = "[aria-label=Message]", ".user .plain, .assistant[aria-busy=false] strong"
    with firefox(tmp_path) as browser:
        browser.command("Navigate", url=theatre.url)
        theatre.will_write("**First** $x^2$")
        browser.type(message, "Hello" + ENTER)
        browser.expect(texts, ["Hello", "First"])
        browser.expect("math msup", ["x2"])
        theatre.will_write("**Second**")
        browser.click(".assistant [aria-label=Retry]")
        browser.expect(texts, ["Hello", "Second"])
        browser.click("[aria-label='Previous version']")
        browser.type(message, "A draft")
        browser.command("Refresh")
        browser.expect(texts, ["Hello", "First"])
        browser.expect(message, ["A draft"], "value")

        first_tab = browser.command("GetWindowHandle")["value"]
        browser.command("SwitchToWindow", handle=browser.command("NewWindow", type="tab")["handle"])
        browser.command("Navigate", url=theatre.url)
        browser.expect(message, ["A draft"], "value")
        browser.type(message, ENTER)
        browser.command("SwitchToWindow", handle=first_tab)
        browser.expect(texts, ["Hello", "First", "A draft", "Second"])
