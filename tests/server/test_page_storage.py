"""The web page loses nothing that a person wrote or received, in Chromium."""

import base64
import json
import random
import re

import pytest
from playwright.sync_api import expect

from tests.support.chat_page import (
    attach,
    box,
    button,
    expect_messages,
    expect_titles,
    open_version_1,
    picker,
    sample,
    say,
    second_tab,
    send,
    stored,
    turns,
    upload,
)
from tests.support.faults import Gate, core_of, wait_until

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
FULL_DISK = """() => {
  const put = IDBObjectStore.prototype.put;
  IDBObjectStore.prototype.put = () => { throw new DOMException("Full.", "QuotaExceededError"); };
  window.makeRoom = () => (IDBObjectStore.prototype.put = put);
}"""


def delete(page, title):
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator(".history li", has_text=title).hover()
    button(page, f"Delete: {title}").click()


def test_two_tabs_stay_in_step(theatre, page):
    theatre.will_write("Yes")
    say(page, "One")
    other = second_tab(page)
    expect_messages(other, "One", "Yes")
    say(other, "Two")
    expect_messages(page, "One", "Yes", "Two", "Yes")
    button(page, "Settings").click()
    page.get_by_label("Seed").fill("7")
    button(page, "Done").click()
    expect(other.locator(".in-force")).to_have_text("Seed 7")

    theatre.will_write("word " * 150)
    gate = Gate(theatre.engine("puppet"))
    gate.allow(20)
    send(page, "Three")
    expect(other.locator(".assistant[aria-busy=true]")).to_contain_text("word")
    button(other, "Stop").click()
    expect(page.locator(".speed").last).to_have_text("stopped")
    wait_until(lambda: theatre.metric("tokenmill_open_requests") == 0)
    gate.open()
    wait_until(lambda: not core_of(theatre.engine("puppet")).has_work)
    expect_messages(other, "One", "Yes", "Two", "Yes", "Three", re.compile("^word"))

    delete(other, "One")
    expect_titles(page)
    assert stored(page) == []


@pytest.mark.slow
def test_a_tab_that_has_missed_a_change_neither_overwrites_nor_revives(theatre, own_page):
    page = own_page
    theatre.will_write("Yes")
    say(page, "One")
    page.context.add_init_script("BroadcastChannel = class { postMessage() {} }")
    deaf = second_tab(page)
    expect_messages(deaf, "One", "Yes")
    say(page, "Here")
    say(deaf, "There")
    wait_until(lambda: sum("role" in record for _, record in stored(page)) == 6)
    page.reload()
    expect_messages(page, "One", "Yes", "There", "Yes")
    button(page, "Previous version").click()
    expect_messages(page, "One", "Yes", "Here", "Yes")

    delete(page, "One")
    wait_until(lambda: stored(page) == [])
    say(deaf, "Too late")
    button(deaf, "New chat").click()
    box(deaf).fill("Written after that")
    wait_until(lambda: "Written after that" in str(stored(page)))
    page.reload()
    expect_titles(page, "Written after that")


def test_retries_and_edits_are_branches(theatre, page):
    open_version_1(page, turns(2))
    theatre.will_write("Again")
    button(page, "Retry").first.click()
    expect_messages(page, "Question 0", "Again")
    expect(box(page)).to_be_focused()
    button(page, "Previous version").click()
    expect_messages(page, "Question 0", "Answer 0", "Question 1", "Answer 1")
    expect(button(page, "Previous version")).to_be_focused()

    button(page, "Edit").last.click()
    editor = page.get_by_label("Edited message")
    expect(editor).to_be_focused()
    expect(button(page, "Edit")).to_be_disabled()
    editor.fill("  ")
    editor.press("Enter")
    expect(button(page, "Send again")).to_be_disabled()
    editor.fill("Changed")
    page.reload()
    expect(editor).to_have_value("Changed")
    editor.press("Enter")
    expect_messages(page, "Question 0", "Answer 0", "Changed", "Again")
    assert "Question 1" not in theatre.puppet.prompt
    expect(page.locator(".branches")).to_have_text(["1 / 2", "2 / 2"])
    button(page.locator(".user"), "Previous version").click()
    expect_messages(page, "Question 0", "Answer 0", "Question 1", "Answer 1")


def test_a_reply_goes_on_in_the_background_and_outlasts_a_reload_with_the_drafts(theatre, page):
    theatre.will_write("word " * 150)
    gate = Gate(theatre.engine("puppet"))
    send(page, "Go on")
    box(page).fill("First draft")
    button(page, "New chat").click()
    expect(box(page)).to_have_value("")
    expect(page.locator(".history small").first).to_have_text("Replying…")
    box(page).fill("Second draft")
    gate.allow(20)
    wait_until(lambda: "word" in str(stored(page)))
    page.keyboard.type(", to its last letter")
    page.reload()
    expect(box(page)).to_have_value("Second draft, to its last letter")
    button(page, "Go on").click()
    expect(box(page)).to_have_value("First draft")
    expect_messages(page, "Go on", re.compile("^word"))
    expect(page.locator(".speed")).to_have_text("unfinished")
    wait_until(lambda: theatre.metric("tokenmill_open_requests") == 0)
    gate.open()
    wait_until(lambda: not core_of(theatre.engine("puppet")).has_work)


@pytest.mark.slow
def test_storage_that_is_slow_or_full_loses_nothing(theatre, own_page):
    page = own_page
    old = sample("conversation-1.json")
    stored(page, [[old["id"], old]])
    page.add_init_script(SLOW_STORAGE)
    page.reload()
    wait_until(lambda: page.evaluate("'answerLate' in window"), 60)
    theatre.will_write("Early")
    say(page, "Hello")
    page.evaluate(FULL_DISK)
    page.evaluate("window.answerLate()")
    expect_titles(page, "Hello", "What is this?")
    expect(page.get_by_role("alert")).to_contain_text("cannot store conversations")
    other = second_tab(page)
    assert "What is this?" in str(stored(other))
    page.evaluate("() => void window.makeRoom()")
    box(page).fill("a")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect_messages(other, "Hello", "Early")


@pytest.mark.slow
def test_what_exceeds_the_quota_holds_up_nothing_and_is_stored_once_there_is_room(own_page):
    page, origin = own_page, own_page.url.rstrip("/")
    quota = {"origin": origin, "quotaSize": 2_000_000}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)

    def draft_with_a_file(title):
        button(page, "New chat").click()
        box(page).fill(title)
        attach(page, f"{title}.txt", base64.b64encode(random.Random(title).randbytes(900_000)))
        expect(page.locator(".attached")).to_have_text(f"{title}.txt")

    def names_stored():
        return [file["name"] for _, record in stored(page) for file in record.get("files", [])]

    draft_with_a_file("First")
    wait_until(lambda: names_stored() == ["First.txt"], 60)
    draft_with_a_file("Second")
    expect(page.get_by_role("alert")).to_contain_text("Its storage is full.")
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    delete(page, "First")
    wait_until(lambda: "First.txt" not in names_stored(), 60)
    wait_until(lambda: box(page).press("a") or names_stored() == ["Second.txt"], 60)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_tab_of_version_1_that_writes_after_the_migration_adds_a_branch(theatre, page):
    open_version_1(page, turns(1))
    theatre.will_write("Yes")
    say(page, "In the new tab")
    box(page).fill("A draft")
    wait_until(lambda: "A draft" in str(stored(page)), 60)

    open_version_1(page, turns(2), updated=2)
    expect_messages(page, "Question 0", "Answer 0", "In the new tab", "Yes")
    expect(box(page)).to_have_value("A draft")
    button(page, "Previous version").click()
    expect_messages(page, "Question 0", "Answer 0", "Question 1", "Answer 1")
    wait_until(lambda: all(isinstance(key, list) for key, _ in stored(page)), 60)
    assert sum("role" in record for _, record in stored(page)) == 6


def test_version_1_opens_whole_and_a_later_version_is_left_alone(page):
    old, later = sample("conversation-1.json"), [["0", "head"], {"version": 3, "id": "0"}]
    stored(page, [[old["id"], old], later])
    page.reload()
    expect_titles(page, "What is this?")
    wait_until(lambda: all(isinstance(key, list) for key, _ in stored(page)))
    first, *migrated = stored(page)
    assert first == later
    added = {"version", "id", "parent", "created"}
    messages = [record for _, record in migrated if "role" in record]
    assert [{k: v for k, v in one.items() if k not in added} for one in messages] == old["messages"]

    page.reload()
    page.locator(".history .title").click()
    expect(page.locator(".user p")).to_have_text(["What is this?", "And now?"])
    expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 2)
    answered, failed = page.locator(".assistant").all()
    expect(answered.locator(".markdown")).to_have_text(["Red, then blue.", "Two dots."])
    speed = r"^20.* tokens/s · 9 tokens · first after 500 ms · 16 of 30 .* · cut off"
    expect(answered.locator(".speed")).to_have_text(re.compile(speed))
    expect(failed.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(picker(page)).to_have_value("seeing")
    expect(page.locator(".in-force")).to_have_text("Seed 7 · System prompt: Be brief.")


def test_version_2_opens_whole_and_is_searched_renamed_exported_and_imported(page):
    entries, archive = sample("conversation-2.json"), sample("conversations-export-2.json")
    stored(page, entries)
    page.reload()
    button(page, "A trip").click()
    expect_messages(page, "Where is this?", "", "In Oslo.")
    expect(page.locator(".author")).to_have_text(["seeing", "tiny"])
    expect(page.locator(".calls pre")).to_have_text(['{"month": "May"}', "59.9, 10.8"])
    expect(page.locator(".file")).to_have_text(["notes.txtTaken in May.", "more.txt"])
    expect(box(page)).to_have_value("And when?")
    with page.expect_download() as download:
        button(page, "Export all conversations").click()
    assert json.loads(download.value.path().read_bytes()) == archive

    page.get_by_label("Search").fill("(nowhere")
    expect_titles(page)
    page.get_by_label("Search").fill("in  BERGEN")
    page.locator(".history .title").click()
    expect_messages(page, "Where is this?", "In Bergen.")
    button(page, "Rename: A trip").click()
    page.keyboard.type("Norway\n")
    page.reload()
    expect_titles(page, "Norway")
    delete(page, "Norway")

    history, whole = page.locator(".history"), json.dumps(archive)
    for bad, cause in [
        (whole[:-9], "is not a whole export"),
        (json.dumps(archive | {"version": 3}), "has version 3"),
        (whole.replace('"parent": null', '"parent": "5-0-0-0"'), "is damaged in conversation 1"),
        (whole.replace('"In Bergen."', "7"), "is damaged in conversation 1"),
    ]:
        upload(history, "a.json", bad.encode())
        expect(history.get_by_role("alert")).to_contain_text(f"a.json {cause}")
    upload(history, "b.json", whole.replace("Bergen", "Tromsø").encode("cp1252"))
    expect(history.get_by_role("alert")).to_contain_text(re.compile("b.json .* in UTF-8"))
    expect_titles(page)
    for encoding in ("utf-8-sig", "utf-8"):
        upload(history, "a.json", whole.encode(encoding))
        expect(history.get_by_role("status")).to_have_text("Imported 1 conversation.")
    wait_until(lambda: stored(page) == entries)
