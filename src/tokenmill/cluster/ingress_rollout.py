"""Deploys the ingress. It is apart from `deploying`, which the ingress itself uses for models."""

import time
from collections.abc import Mapping
from typing import Any

from tokenmill.cluster.apps import ingress_app, ingress_version
from tokenmill.cluster.deploying import (
    POLL_SECONDS,
    START_SECONDS,
    as_submitted,
    forget_failure,
    has_failed,
    ingress_handle,
    is_settled,
    run_apps,
    start_serve,
)
from tokenmill.cluster.naming import INGRESS_APP
from tokenmill.cluster.serve_state import read_apps
from tokenmill.contracts.errors import ClusterError
from tokenmill.server.settings import ingress_settings


class IngressRollout:
    def __init__(self, given: Mapping[str, Any]) -> None:
        """Settings that are not given keep their values, so a later deploy drops no API key."""
        self._earlier = app = read_apps().get(INGRESS_APP)
        self._settings = {**({} if app is None else app.config), **given}
        # What is kept and what is given must be right together, before anything changes.
        ingress_settings(self._settings)

    def submit(self) -> None:
        start_serve()
        if not is_settled(self._earlier, self._settings):
            forget_failure(INGRESS_APP, self._earlier, ingress_version(self._settings))
            run_apps({INGRESS_APP: ingress_app(self._settings)})

    def finish(self) -> str:
        """Wait until the ingress knows the models, and return its URL."""
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            app = as_submitted(read_apps().get(INGRESS_APP), self._settings)
            if app is not None and has_failed(app):
                raise ClusterError(f"The ingress cannot start: {app.error}{self._roll_back()}")
            if app is not None and app.status == "RUNNING":
                return str(ingress_handle().refresh.remote().result(timeout_s=START_SECONDS))
            time.sleep(POLL_SECONDS)
        raise ClusterError(f"The ingress was not ready in {START_SECONDS} seconds.")

    def _roll_back(self) -> str:
        if self._earlier is None or not self._earlier.running:
            return ""
        run_apps({INGRESS_APP: ingress_app(self._earlier.config)})
        return " Its earlier settings stay."
