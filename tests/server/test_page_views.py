"""The web page's frame, and its Tasks and Status views, in Chromium."""

import asyncio
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser import opened, reopened, scrolls_sideways, serious_findings
from tests.support.chat_page import second_tab
from tests.support.servers import server_in_thread
from tokenmill.server.registry.status import NodeStatus

PHONE = {"width": 320, "height": 640}
LONG_NAME = "an-organization/A-Model-With-A-Long-Name-Instruct-GGUF:Q4_K_M"
SERIES = """async (samples) => {
  const {levels, rate} = (await import("./assets/series.js")).seriesOf(samples);
  return [levels(({memory}) => memory.used), rate("decode_tokens")];
}"""


@pytest.fixture
def page(shared_tab, theatre):
    with reopened(shared_tab, f"{theatre.url}/#tasks") as page:
        yield page


def choose(page, model):
    page.locator("#view-tasks").get_by_label("Model").select_option(model)


def field(page, label):
    return page.get_by_role("textbox", name=label, exact=True)


def test_each_task_has_its_form(page):
    for model, action, result in [
        ("embedder", "Embed", r"384 dimensions.*mat\.1\.000\.6"),
        ("reranker", "Rank", r"^Berlin has 3\.7.*Seine\.0\.00[1-9]\d?%"),
        ("classifier", "Classify", r"^POSITIVE99\.9\d%NEGATIVE0\.0\d+%"),
        ("translator", "Run", r"^Das Haus ist"),
    ]:
        choose(page, model)
        page.get_by_role("button", name=action).click()
        expect(page.get_by_label("Result")).to_contain_text(re.compile(result))


@pytest.mark.slow
def test_a_token_classifier_has_its_form(browser):
    entries = [{"name": "tagger", "model": "dslim/bert-base-NER"}]
    with server_in_thread(entries) as server, opened(browser, f"{server.url}/#tasks") as page:
        page.get_by_role("button", name="Label").click()
        expect(page.get_by_label("Result")).to_contain_text(re.compile("Anna: B-PER.*Oslo: B-LOC"))


def test_typed_text_outlasts_another_model_a_restart_and_a_reload(theatre, page):
    def restarted(route):
        status = route.fetch().json()
        route.fulfill(json=status | {"models": [one | {"facts": None} for one in status["models"]]})

    other = second_tab(page)
    choose(other, "reranker")
    choose(page, "embedder")
    field(page, "Texts").fill("Mine")
    field(other, "Query").fill("Theirs")
    other.close()
    page.get_by_role("button", name="Embed").click()
    expect(page.get_by_label("Result")).to_contain_text("1. Mine")
    choose(page, "reranker")
    expect(field(page, "Query")).to_have_value("Theirs")
    choose(page, "embedder")
    with page.expect_response("**/describe/embedder"):
        page.route("**/status", restarted, times=1)
    expect(field(page, "Texts")).to_have_value("Mine")
    expect(page.get_by_label("Result")).to_contain_text("1. Mine")
    page.reload()
    expect(field(page, "Texts")).to_have_value("Mine")


def test_an_error_names_its_field_in_the_words_of_the_form(page):
    long = "word " * 600
    for model, label, text, message in [
        ("embedder", "Texts", f"a\n\nb\n{long}", "Line 4 of Texts is too long. .* 256 tokens.$"),
        ("reranker", "Documents", " \n ", "Documents is empty"),
        ("reranker", "Documents", f"a\n{long}", "Line 2 of Documents is too long"),
        ("reranker", "Query", long, "Query is too long"),
        ("classifier", "Text", "   ", "Text is empty"),
        ("tiny", "Beginning", long * 20, "Beginning is too long"),
    ]:
        choose(page, model)
        field(page, label).fill(text)
        page.locator("#view-tasks .primary").click()
        expect(field(page, label)).to_have_accessible_description(re.compile(f"^{message}"))
        expect(field(page, label)).to_be_focused()
        expect(page.get_by_label("Result")).to_have_count(0)


def test_esc_stops_a_task_and_the_focus_stays_in_the_form(page):
    page.route("**/v1/embeddings", lambda route: None)
    choose(page, "embedder")
    stop = page.get_by_role("button", name="Stop")
    page.get_by_role("button", name="Embed").click()
    stop.focus()
    page.keyboard.press("Escape")
    expect(stop).to_have_count(0)
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Embed")).to_be_focused()
    page.keyboard.press("Enter")
    stop.click()
    expect(page.locator("#view-tasks form :focus")).to_have_count(1)


def test_status_follows_the_traffic_and_shows_a_failure_first(theatre, page):
    page.get_by_role("link", name="Status").click()
    expect(page.get_by_role("row", name="puppet")).to_contain_text("ready")
    latency = page.get_by_label("Latency").locator("dd").first
    expect(latency).to_have_text("–")
    theatre.client.embeddings.create(model="embedder", input="a")
    expect(latency).to_contain_text(re.compile(r"\d m?s"))
    theatre.http.post("/tokenize", json={"model": "broken", "prompt": "a"})
    expect(page.locator("#view-status tbody tr").first).to_contain_text("broken cannot be loaded")
    expect(page.get_by_text("models loaded")).to_contain_text("1 failed")

    page.route("**/status", lambda route: route.abort())
    expect(page.locator(".banner")).to_contain_text("cannot be reached")
    expect(page.get_by_role("row", name="puppet")).to_contain_text("unknown")
    assert set(page.locator(".chart dd").all_inner_texts()) == {"–"}
    page.unroute("**/status")
    expect(page.get_by_label("Memory").locator("dd").first).to_contain_text("B")
    expect(latency).to_have_text("–")


def test_an_outage_breaks_the_lines_of_a_chart(page):
    def sample(time, tokens):
        models = [{"name": "a", "counters": {"decode_tokens": tokens}}]
        return {"time": time, "status": {"models": models, "memory": {"used": 7}}}

    samples = [sample(0, 0), sample(1, 9), {"time": 2}, sample(3, 50), sample(5, 54)]
    memory, rate = page.evaluate(SERIES, samples)
    assert memory == {"values": [7, 7, None, 7, 7], "current": 7}
    assert rate == {"values": [None, 9, None, None, 2], "current": 2}


def test_a_frozen_server_gets_a_notice_and_a_retry(own_page):
    page = own_page
    page.clock.install()
    with page.expect_request("**/status"):
        page.route("**/status", lambda route: None, times=1)
        page.reload()
    page.clock.run_for(6000)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.get_by_role("button", name="Try now").click()
    expect(page.get_by_role("heading", name="Ask anything")).to_be_visible()
    expect(page.locator(".banner")).to_have_count(0)


def test_a_deploy_and_a_stop_finish_despite_esc(shared_tab, tiny, monkeypatch):
    """On a single server that reports a node. tests/cluster has the page on a real cluster."""
    node = NodeStatus(id="a", address="127.0.0.1", is_alive=True, resources={})
    may_change = threading.Semaphore(0)

    def held(change):
        async def run(argument):
            await asyncio.to_thread(may_change.acquire, timeout=60)
            await change(argument)

        return run

    def confirm_and_leave(title):
        page.get_by_label("Admin key").press("Enter")
        page.keyboard.press("Escape")
        outcome = page.get_by_role("region", name=title)
        expect(outcome).to_contain_text("Working")
        return outcome

    with server_in_thread([], admin_key="root") as server:
        models = server.service.models

        async def status(real=models.status):
            return (await real()).model_copy(update={"nodes": [node]})

        monkeypatch.setattr(models, "status", status)
        monkeypatch.setattr(models, "put", held(models.put))
        monkeypatch.setattr(models, "remove", held(models.remove))
        text = f"version: 1\nmodels: [{{name: bad, model: {tiny}/no}}, {{name: ok, model: {tiny}}}]"
        with reopened(shared_tab, f"{server.url}/#status") as page:
            page.set_viewport_size(PHONE)
            deploy = page.get_by_role("button", name="Deploy")
            deploy.click()
            page.get_by_label("Model file").fill(text)
            page.keyboard.press("Escape")
            expect(deploy).to_be_focused()
            deploy.click()
            expect(page.get_by_label("Model file")).to_have_value(text)
            page.get_by_label("Admin key").fill("root")
            outcome = confirm_and_leave("Deploy")
            may_change.release(2)
            expect(outcome).to_contain_text(re.compile("Deployed: ok.*Not deployed: bad"))

            page.get_by_label("Stop ok").click()
            outcome = confirm_and_leave("Stop ok")
            assert not serious_findings(page)
            assert not scrolls_sideways(page)
            may_change.release()
            expect(outcome).to_contain_text("Stopped: ok")
            assert not models.entries


def test_every_view_suits_a_phone_and_has_no_serious_finding(theatre, page):
    theatre.http.post("/tokenize", json={"model": "broken", "prompt": "a"})
    page.set_viewport_size(PHONE)
    choose(page, "embedder")
    page.get_by_role("button", name="Embed").click()
    expect(page.get_by_label("Result")).to_contain_text("dimensions")
    for view in ("Tasks", "Compare", "Models", "Status", "Chat"):
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.locator(f"#view-{view.lower()}")).to_contain_text(re.compile("pup|embed"))
        assert not scrolls_sideways(page), view
        assert not serious_findings(page), view
    expect(page.locator("body")).to_have_css("background-color", "rgb(251, 250, 247)")
    page.get_by_label("Switch the theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 22, 20)")


def test_the_key_is_asked_for_and_the_keyboard_is_enough(shared_tab, tiny):
    entries = [{"name": LONG_NAME, "model": str(tiny), "defaults": {"max_tokens": 4}}]
    with (
        server_in_thread(entries, api_key="sesame") as server,
        reopened(shared_tab, server.url) as page,
    ):
        page.set_viewport_size(PHONE)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("sesam’\n")
        expect(page.get_by_role("alert")).to_contain_text("It contains ’")
        page.keyboard.press("Backspace")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("does not accept")
        page.keyboard.type("e\n")
        expect(page.get_by_label("Message", exact=True)).to_be_focused()
        page.keyboard.type("Hello\n")
        expect(page.locator(".speed")).to_contain_text("4 tokens")
        name = page.locator("#view-chat .picker > span")
        expect(name).to_have_text(LONG_NAME)
        expect(name).to_be_in_viewport(ratio=1)
        assert name.evaluate("(text) => text.scrollWidth <= text.clientWidth")
