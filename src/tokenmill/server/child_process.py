"""A server in a child process, for programs and tests that want one of their own."""

import dataclasses
import json
import os
import queue
import subprocess
import threading
from collections.abc import Mapping
from typing import Any

from typing_extensions import Self

from tokenmill.config.engine import EngineConfig, Mode, merge_arguments
from tokenmill.config.option import from_environment, validate
from tokenmill.contracts.errors import EngineDeadError, ModelLoadError
from tokenmill.server.settings import ServerSettings
from tokenmill.system.processes import ask_to_end, module_command

_SECONDS_TO_DRAIN = 5


class ChildServer:
    """A server of one model in a child process, which ends with this one, however that ends."""

    def __init__(self, entry: Mapping[str, Any], settings: ServerSettings) -> None:
        """`entry` is its one model, as in a model file."""
        self._order = json.dumps({"entry": entry, "settings": dataclasses.asdict(settings)})
        self._process: subprocess.Popen[str] | None = None
        self.base_url = f"http://{settings.host}:{settings.port}"

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def openai_v1_base_url(self) -> str:
        return f"{self.base_url}/v1"

    def start(self, timeout: float | None = None) -> None:
        """Returns when the server answers. Raises ModelLoadError with the cause if it cannot."""
        if self._process is not None:
            raise EngineDeadError("The server has been started already.")
        command = module_command("tokenmill.server.child_main")
        pipe = subprocess.PIPE
        process = self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        try:
            self.base_url = self._hand_over(process, timeout)
        except BaseException:
            process.kill()
            self.terminate()
            raise

    def terminate(self) -> None:
        """Stop the server. Calling it again does nothing."""
        process, self._process = self._process, None
        if process is None:
            return
        with process:
            ask_to_end(process)
            try:
                process.wait(3 * _SECONDS_TO_DRAIN)
            except subprocess.TimeoutExpired:
                process.kill()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def _hand_over(self, process: "subprocess.Popen[str]", timeout: float | None) -> str:
        """Send the settings, and return the server's URL."""
        output = process.stdout
        assert output is not None
        print(self._order, file=process.stdin, flush=True)
        lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=lambda: lines.put(output.readline()), daemon=True).start()
        try:
            answer = json.loads(lines.get(timeout=timeout) or "{}")
        except queue.Empty:
            raise ModelLoadError(f"The server was not ready within {timeout:g} seconds.") from None
        if "url" not in answer:
            raise ModelLoadError(
                answer.get("error") or f"The server exited with code {process.wait()}."
            )
        return str(answer["url"])


class PopenServer(ChildServer):
    """A child server with MLC LLM's arguments. It ends with this process."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        *,
        model_lib: str | None = None,
        mode: Mode | None = None,
        engine_config: EngineConfig | None = None,
        enable_debug: bool = True,
        enable_tracing: bool = False,
        host: str = "127.0.0.1",
        port: int = 8082,
        quantization: str | None = None,
        threads: int | None = None,
        allow_no_key: bool = False,
    ) -> None:
        """Port 0 takes any free one. The keys come from the environment, as for `serve`."""
        self.model = os.fspath(model)
        config = merge_arguments(engine_config, model=self.model, model_lib=model_lib, mode=mode)
        given = {
            "host": host,
            "port": port,
            "allow_no_key": allow_no_key,
            "drain_seconds": _SECONDS_TO_DRAIN,
            "enable_debug": enable_debug,
            "enable_tracing": enable_tracing,
        }
        settings = ServerSettings(
            **from_environment(ServerSettings), **validate(ServerSettings, given)
        )
        entry = {
            "model": self.model,
            "device": device,
            "quantization": quantization,
            "threads": threads,
            "engine": json.loads(config.asjson(with_secrets=True)),
        }
        super().__init__(entry, settings)
