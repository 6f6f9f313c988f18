"""What two workers must agree on, for one's pages to be the other's."""

from collections.abc import Mapping

from tokenmill.api.loading import LoadedModel
from tokenmill.contracts.errors import ConfigError, TransferError
from tokenmill.engine.tiers.transfers import Transfers

_PROTOCOL_VERSION = 1


def transfers_of(model: LoadedModel) -> Transfers:
    if (transfers := model.loop.core.transfers) is None:
        raise ConfigError(
            f"{model.name} cannot be prefilled on another worker. "
            "That needs a model that generates text, and does not run through transformers."
        )
    return transfers


def identity_of(model: LoadedModel) -> dict[str, str]:
    peers = transfers_of(model).peers
    return {
        "version of the transfer protocol": str(_PROTOCOL_VERSION),
        **peers.identity,
        "page size": str(peers.device.page_bytes),
    }


def check_identity(model: LoadedModel, decoders: Mapping[str, str]) -> None:
    differing = [name for name, own in identity_of(model).items() if decoders.get(name) != own]
    if differing:
        raise TransferError(
            f"The prefill worker and the decoder differ in their {'; '.join(differing)}."
        )
