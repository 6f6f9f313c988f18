"""The web page's form for a speech model, in a Chromium whose microphone plays a file."""

import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, opened, scrolls_sideways, serious_findings
from tests.support.servers import server_in_thread

HEARD = re.compile("morning|weather", re.IGNORECASE)
WATCH_MICROPHONE = """
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => (window.microphone = await open(wanted));"""


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    file = tmp_path_factory.mktemp("speech") / "speech.wav"
    text = "Good morning, my friend. The weather is very nice today."
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", file, text], check=True)
    return file


@pytest.fixture(scope="module")
def page(speech):
    flags = ["--use-fake-device-for-media-stream"]
    flags.append(f"--use-file-for-fake-audio-capture={speech}%noloop")
    options = {"permissions": ["microphone"], "viewport": {"width": 320, "height": 640}}
    with (
        server_in_thread([{"model": "openai/whisper-tiny", "quantization": "q8"}]) as server,
        chromium(*flags) as browser,
        opened(browser, f"{server.url}/#tasks", **options) as page,
    ):
        yield page


def transcribe(page):
    page.get_by_role("button", name="Transcribe").click()


def test_a_file_is_transcribed_and_errors_name_their_field(page, speech):
    chooser, problem = page.locator("#view-tasks input[type=file]"), page.get_by_role("alert")
    transcribe(page)
    expect(problem).to_contain_text("Choose a file")
    chooser.set_input_files({"name": "a.mp3", "mimeType": "audio/mpeg", "buffer": b"no sound"})
    transcribe(page)
    expect(problem).to_contain_text("Recording is not audio")
    chooser.set_input_files(speech)
    page.get_by_label("Language").fill("xx")
    transcribe(page)
    expect(problem).to_contain_text("Language 'xx' is not one")
    page.get_by_label("Language").fill("en")
    transcribe(page)
    expect(page.get_by_label("Result")).to_contain_text(HEARD)
    assert not serious_findings(page)
    assert not scrolls_sideways(page)


def test_the_microphone_is_transcribed_and_then_let_go(page):
    page.add_init_script(WATCH_MICROPHONE)
    page.reload()
    page.get_by_role("button", name="Record").click()
    stop = page.get_by_role("button", name="Stop recording")
    expect(stop).to_be_visible()
    page.wait_for_timeout(4000)  # The file plays in real time.
    stop.click()
    expect(page.get_by_label("Play the recording")).to_be_visible()
    assert not page.evaluate("window.microphone.active")
    transcribe(page)
    expect(page.get_by_label("Result")).to_contain_text(HEARD)
