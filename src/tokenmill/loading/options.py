"""Everything that decides how one model is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenmill.config.engine import EngineConfig, split_settings
from tokenmill.config.models import ModelOptions

if TYPE_CHECKING:
    from tokenmill.parallel.launch import Launcher


@dataclass(kw_only=True)
class LoadOptions(ModelOptions):
    """The user's options, which are validated already, and what a server or a cluster adds."""

    config: EngineConfig
    enable_tracing: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The sampling defaults of a model file's entry, for the front end."""
    messages: Sequence[Mapping[str, str]] = ()
    """An entry's turns that open each chat, each with a `role` and a `content`."""
    rank_launcher: "Launcher | None" = None
    """Starts the other ranks. By default, they are child processes."""
    kv_transfer: bool = False
    """Whether the engine may be a prefill worker or a decoder; see the package `kv_transfer`."""
    expects_more_models: bool = False
    """Whether models may be added to this one's server while it runs."""

    @property
    def device_threads(self) -> int | None:
        """The threads that the device gets. With a split, they are for the CPU's part instead."""
        is_on_cpu = self.device.partition(":")[0] in ("cpu", "torch-cpu")
        return self.threads if is_on_cpu or not split_settings(self.config) else None
