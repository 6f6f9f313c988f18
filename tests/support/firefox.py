"""Firefox, which resolves no names, driven over its Marionette protocol."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

from tests.support.faults import wait_until

ENTER = "\ue007"
_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.1
_PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,",
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
    "dom.ipc.processCount": 1,
    "browser.newtab.preload": False,
    "browser.newtabpage.enabled": False,
    "layout.frame_rate": 10,
    "ui.prefersReducedMotion": 1,
}


class Firefox:
    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self._receive()  # The greeting.
        self.command("NewSession")
        self.command("SetTimeouts", implicit=1000 * _PATIENCE_SECONDS)

    def _receive(self):
        """A message is its length, a colon and JSON."""
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def command(self, name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result

    def _find(self, selector):
        found = self.command("FindElement", using="css selector", value=selector)
        (element,) = found["value"].values()
        return element

    def click(self, selector):
        self.command("ElementClick", id=self._find(selector))

    def type(self, selector, text):
        self.command("ElementSendKeys", id=self._find(selector), text=text)

    def expect(self, selector, values, name="textContent"):
        """Waits until the matching elements have these values of a property."""
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e[arguments[1]])"

        def read():
            time.sleep(_POLL_SECONDS)
            return self.command("ExecuteScript", script=script, args=[selector, name])["value"]

        with contextlib.suppress(AssertionError):
            wait_until(lambda: read() == values, _PATIENCE_SECONDS)
        assert read() == values, read()


@contextlib.contextmanager
def firefox(profile):
    """`profile` is an empty folder."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "The web page's tests need firefox-esr or firefox on PATH."
    lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile)}, **quiet) as process:
        try:
            port = profile / "MarionetteActivePort"
            wait_until(lambda: port.exists() and port.read_text(), _PATIENCE_SECONDS)
            with socket.create_connection(("127.0.0.1", int(port.read_text()))) as connection:
                yield Firefox(connection)
        finally:
            process.terminate()
