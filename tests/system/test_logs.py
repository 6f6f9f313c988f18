import logging
import subprocess
import sys

from tokenmill.system import logs

FAILING = r"""
import logging
from tokenmill.system.logs import log_to_stderr
log_to_stderr()
text = "é 100%\r\ntokenmill: forged\x1b[31m\x9b\u202e"
logging.error("Got %s", text, exc_info=ValueError(text))
"""


def test_neither_a_message_nor_a_traceback_can_forge_a_line():
    log = subprocess.run([sys.executable, "-X", "utf8", "-c", FAILING], capture_output=True).stderr
    assert log.decode().splitlines() == [
        r"tokenmill: Got é 100%\r\ntokenmill: forged\x1b[31m\x9b\u202e",
        r"  ValueError: é 100%\r",
        r"  tokenmill: forged\x1b[31m\x9b\u202e",
    ]


def test_a_repeated_warning_is_counted(caplog, monkeypatch):
    log = logs.ThrottledLog(logging.getLogger(__name__))
    for number in range(3):
        log.warning("Fault %d.", number)
    log.warning("Another.")
    monkeypatch.setattr(logs, "_SECONDS_BETWEEN_REPEATS", 0)
    log.warning("Fault %d.", 3)
    assert caplog.messages == ["Fault 0.", "Another.", "Fault 3. (2 more since the last such line)"]
