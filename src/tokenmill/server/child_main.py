"""The process that `PopenServer` starts. It reads one line of settings, and answers with one."""

import json
import os
import sys
import threading

from tokenmill.catalog.reading import entry_of
from tokenmill.contracts.errors import TokenmillError
from tokenmill.server import runner
from tokenmill.server.registry.local import LocalModels
from tokenmill.server.settings import ServerSettings, TransferSettings
from tokenmill.system.logs import log_to_stderr
from tokenmill.system.out_of_memory import plain_message
from tokenmill.system.processes import terminate_at_end_of_input


def main() -> None:
    order = json.loads(sys.stdin.readline())
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Nothing that a library prints may pass for the answer.
    log_to_stderr()
    threading.Thread(target=terminate_at_end_of_input, daemon=True).start()

    def answer(**fields: str) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    fields = order["settings"]
    transfer = fields["transfer"] and TransferSettings(**fields["transfer"])
    settings = ServerSettings(**fields | {"transfer": transfer})
    try:
        entry = entry_of(order["entry"] | {"preload": True})
        models = LocalModels(
            [entry], None, "never", settings.enable_tracing, needs_all=True, transfer=transfer
        )
        runner.serve(models, settings, lambda url: answer(url=url))
    except Exception as error:
        if (message := plain_message(error, TokenmillError, OSError)) is None:
            raise
        answer(error=message)
        sys.exit(1)


if __name__ == "__main__":
    main()
