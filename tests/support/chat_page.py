"""Steps in the web page's Chat view."""

import json
from pathlib import Path

from playwright.sync_api import expect

SAMPLES = Path(__file__).parents[1] / "compatibility/samples"
# Through the browser's own interface, so that the names of the database and the store are pinned.
_STORE_AND_LIST = """async (entries) => {
  const done = (request) => new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  const opening = indexedDB.open("tokenmill");
  opening.onupgradeneeded = () => opening.result.createObjectStore("conversations");
  const database = await done(opening);
  const store = database.transaction("conversations", "readwrite").objectStore("conversations");
  for (const [key, record] of entries) store.put(record, key);
  const [keys, records] = await Promise.all([done(store.getAllKeys()), done(store.getAll())]);
  return keys.map((key, index) => [key, records[index]]);
}"""


def sample(name):
    return json.loads((SAMPLES / name).read_text("utf-8"))


def stored(page, entries=()):
    """Puts [key, record] pairs in the page's database, and returns all that it then has."""
    return page.evaluate(_STORE_AND_LIST, list(entries))


def open_version_1(page, messages, model="puppet", updated=1):
    """Stores a conversation as the first release did, and opens it."""
    record = {"version": 1, "id": "1", "updated": updated, "model": model, "settings": {}}
    stored(page, [["1", record | {"messages": messages}]])
    page.reload()
    page.locator(".history .title").click()


def turns(count, question="Question {}", answer="Answer {}"):
    return [
        message
        for number in range(count)
        for message in (
            {"role": "user", "content": question.format(number)},
            {"role": "assistant", "model": "puppet", "content": answer.format(number)},
        )
    ]


def second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def picker(page):
    return page.locator("#view-chat").get_by_label("Model", exact=True)


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def say(page, text):
    """Returns the reply, once it has ended."""
    send(page, text)
    expect(box(page)).to_have_value("")
    reply = page.locator(".assistant").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def expect_messages(page, *texts):
    expect(page.locator(".user .plain, .assistant > .markdown")).to_have_text(list(texts))
    expect(page.locator(".assistant[aria-busy=true]")).to_have_count(0)


def expect_titles(page, *titles):
    expect(page.locator(".history .title span")).to_have_text(list(titles))


def upload(scope, name, content, kind=""):
    file = {"name": name, "mimeType": kind, "buffer": content}
    scope.locator("input[type=file]").set_input_files(file)


def attach(page, name, content, kind=""):
    upload(page.locator(".composer:visible"), name, content, kind)
