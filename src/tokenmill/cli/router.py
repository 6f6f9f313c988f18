"""`tokenmill router`"""

import logging
from typing import Annotated, Any, TypeVar

from typer import Option
from typer.core import TyperCommand

from tokenmill.cli import flags
from tokenmill.cli.option_flags import LIST_HELP, FlagsOf, Given, read_list
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.contracts.errors import ConfigError
from tokenmill.server.settings import MIN_PROMPT_TOKENS, ServerSettings

Value = TypeVar("Value")

_SPACED_FLAGS = ("--endpoint-ports", "--endpoint-num-gpus")
_SERVER_FLAGS = FlagsOf(
    ServerSettings,
    *("host", "port", "api_key", "api_keys", "allow_no_key", "share"),
    *("allow_hosts", "allow_origins", "allow_local_origins", "client_timeout_seconds"),
    renamed={"host": "--router-host", "port": "--router-port"},
)


class RouterCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """MLC LLM takes several numbers after one flag, where Typer needs the flag before each."""
        spelled: list[str] = []
        for argument in args:
            if argument.isdecimal() and len(spelled) > 1 and spelled[-2] in _SPACED_FLAGS:
                spelled.append(spelled[-2])
            spelled.append(argument)
        return super().parse_args(ctx, spelled)


def router(
    model: flags.Model,
    *,
    router_mode: Annotated[
        str,
        Option(
            help="With disagg, the first server (endpoint) computes prompts for the others. "
            "With round-robin, every endpoint runs whole requests."
        ),
    ] = "disagg",
    server_options: Annotated[Given, _SERVER_FLAGS],
    endpoint_hosts: Annotated[
        str, Option(metavar="LIST", help=f"Each endpoint's local address. {LIST_HELP}")
    ] = "127.0.0.1",
    endpoint_ports: Annotated[
        list[int] | None,
        Option(
            min=0,
            max=65535,
            metavar="PORT...",
            help="The port of each endpoint. By default, two free ports.",
        ),
    ] = None,
    endpoint_num_gpus: Annotated[
        list[int] | None,
        Option(
            min=1,
            metavar="N...",
            help="The number of GPUs of each endpoint, or on a CPU its number of ranks.",
        ),
    ] = None,
    enable_prefix_cache: Annotated[
        bool, Option("--enable-prefix-cache", help="Let requests reuse each other's KV cache.")
    ] = False,
    pd_balance_factor: Annotated[
        float,
        Option(
            help="The fraction of a prompt that the decode server computes itself, from 0 to 1."
        ),
    ] = 0.0,
    min_prompt_tokens: flags.MinPromptTokens = None,
    model_options: Annotated[Given, FlagsOf(ModelOptions, "quantization", "device")],
    threads: Annotated[
        int | None,
        Option(
            min=1,
            help="The CPU threads of each rank of an endpoint. By default, an equal share of "
            "the cores.",
        ),
    ] = None,
    engine_options: Annotated[Given, FlagsOf(EngineConfig, "kv_cache_dtype", "model_lib")],
    overrides: flags.Overrides = "",
) -> None:
    """Start separate prefill and decode servers for one model, behind one port.

    \b
    Examples:
      tokenmill router HuggingFaceTB/SmolLM2-360M-Instruct --enable-prefix-cache
      tokenmill router model.gguf --router-mode round-robin --endpoint-ports 8080 8081 8082
    """
    from tokenmill.server.endpoints import Disaggregation, EndpointSpec, running_endpoints
    from tokenmill.server.proxy import Proxy
    from tokenmill.server.runner import bind

    hosts = read_list(endpoint_hosts, "--endpoint-hosts")
    ranks = endpoint_num_gpus or [1]
    ports = endpoint_ports or [0] * max(2, len(hosts), len(ranks))
    hosts = _one_each(hosts, len(ports), "--endpoint-hosts")
    ranks = _one_each(ranks, len(ports), "--endpoint-num-gpus")
    specs = [EndpointSpec(*own) for own in zip(hosts, ports, ranks, strict=True)]
    _check_mode(router_mode, len(specs), pd_balance_factor, min_prompt_tokens)
    split = None
    if router_mode == "disagg":
        split = Disaggregation(min_prompt_tokens or MIN_PROMPT_TOKENS, pd_balance_factor)

    if enable_prefix_cache:
        engine_options["prefix_cache_mode"] = "radix"
    engine = flags.engine_fields(
        engine_options, overrides, mode="server", prefix_cache_mode="disable"
    )
    entry = {"model": model, "threads": threads, "engine": engine, **model_options}
    settings = ServerSettings(**server_options)
    logging.getLogger("tokenmill.server").setLevel(logging.INFO)
    with (
        bind(settings.host, settings.port) as listener,
        running_endpoints(entry, specs, settings, split) as endpoints,
    ):
        Proxy(endpoints, settings).run_on(listener)


def _one_each(values: list[Value], count: int, flag: str) -> list[Value]:
    if len(values) not in (1, count):
        raise ConfigError(f"{flag} needs one value, or one for each of the {count} endpoints.")
    return values * (count // len(values))


def _check_mode(mode: str, endpoints: int, factor: float, min_prompt_tokens: int | None) -> None:
    if mode not in ("disagg", "round-robin"):
        raise ConfigError(f"--router-mode must be disagg or round-robin, not {mode!r}.")
    if not 0 <= factor <= 1:
        raise ConfigError(f"--pd-balance-factor must be from 0 to 1, not {factor}.")
    if mode == "disagg" and endpoints < 2:
        raise ConfigError("--router-mode disagg needs two or more --endpoint-ports.")
    if mode == "round-robin" and (factor or min_prompt_tokens):
        raise ConfigError("--pd-balance-factor and --min-prompt-tokens need --router-mode disagg.")
