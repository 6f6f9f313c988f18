"""The environment variables that configure tokenmill. docs/options.md is generated from them."""

import os
from typing import NamedTuple


class Variable(NamedTuple):
    """An environment variable. An empty value counts as not set."""

    name: str
    help: str
    alias: str | None = None
    """Another program's name for the same setting, which is read if `name` is not set."""

    @property
    def name_in_use(self) -> str:
        """The name that the user has set, for an error message."""
        if self.alias and os.environ.get(self.alias) and not os.environ.get(self.name):
            return self.alias
        return self.name

    def read(self) -> str:
        return os.environ.get(self.name_in_use, "")


HOME = Variable(
    "TOKENMILL_HOME",
    "The folder for caches and the terminal's chat history. "
    "By default, `$XDG_CACHE_HOME/tokenmill`, or `~/.cache/tokenmill`.",
)
DATA_HOME = Variable(
    "TOKENMILL_DATA_HOME",
    "The folder for data that cannot be downloaded again: created models and batch jobs. "
    "By default, `$XDG_DATA_HOME/tokenmill`, or `~/.local/share/tokenmill`.",
)
DOWNLOAD_POLICY = Variable(
    "TOKENMILL_DOWNLOAD_POLICY",
    "`ON` downloads a model that is not cached, `READONLY` never downloads, `REDO` downloads "
    "again, and `OFF` accepts only local paths. By default, `ON`.",
    alias="MLC_DOWNLOAD_CACHE_POLICY",
)
USE_MODELSCOPE = Variable(
    "TOKENMILL_USE_MODELSCOPE",
    "With `true` or `1`, a name such as org/name refers to ModelScope instead of Hugging Face.",
    alias="WDE_USE_MODELSCOPE",
)
NO_SERVER = Variable(
    "TOKENMILL_NO_SERVER",
    "With `1`, `run` and `chat` load the model themselves, as with `--no-server`.",
)
API_KEY = Variable(
    "TOKENMILL_API_KEY",
    "The server's API key. Unlike `--api-key`, it does not show in the process list. "
    "`Client` and `predict` send this key.",
)
API_KEYS = Variable(
    "TOKENMILL_API_KEYS", "A named API key for each caller, as `NAME=KEY,...`, like `--api-keys`."
)
ADMIN_KEY = Variable(
    "TOKENMILL_ADMIN_KEY",
    "The server's admin key, like `--admin-key`. `Client` sends it with admin calls only.",
)
ALLOW_HOSTS = Variable(
    "TOKENMILL_ALLOW_HOSTS",
    "Names that the server accepts in the Host header, in addition to `--allow-hosts`. "
    "Separate them by commas or spaces.",
)
KV_CACHE_URL = Variable(
    "TOKENMILL_KV_CACHE_URL",
    "The value of `serve --kv-cache-url`, so that its password does not show in the process list.",
)
RANK_TOKEN = Variable(
    "TOKENMILL_RANK_TOKEN",
    "The secret that the hosts share when a model is split over several hosts.",
)
TRANSFER_SECRET = Variable(
    "TOKENMILL_TRANSFER_SECRET", "The secret that a prefill server shares with its decode servers."
)
WEIGHTS = Variable(
    "TOKENMILL_WEIGHTS",
    "`map` maps the CPU's weights from the packed cache, so that processes share them. `copy` "
    "copies them into the process, and `auto` copies only where that is faster. "
    "By default, `auto`.",
)
ISA = Variable(
    "TOKENMILL_ISA",
    "The instruction set of the CPU kernels, out of those that `tokenmill doctor` lists. "
    "By default, the best that the processor has.",
)
STALL_SECONDS = Variable(
    "TOKENMILL_STALL_SECONDS",
    "The engine is marked as dead if a step takes longer than this many seconds, or if a rank or "
    "a GPU does not answer for as long. By default, 120.",
)

# Other programs' variables, which tokenmill reads with the same meaning.

RAY_ADDRESS = Variable("RAY_ADDRESS", "The head node of a Ray cluster, like `--address`.")
OLLAMA_MODELS = Variable("OLLAMA_MODELS", "Ollama's folder of models, which run in place.")
LLAMA_CACHE = Variable("LLAMA_CACHE", "llama.cpp's folder of downloads, which run in place.")
MLC_HOME = Variable("MLC_LLM_HOME", "MLC LLM's folder, whose downloaded models run in place.")
MLC_READONLY_CACHE = Variable(
    "MLC_LLM_READONLY_WEIGHT_CACHE",
    "More folders of MLC LLM's downloads, separated as in `PATH`. They are searched first.",
)
MODELSCOPE_CACHE = Variable(
    "MODELSCOPE_CACHE", "The folder for ModelScope's downloads. By default, `~/.cache/modelscope`."
)
MODELSCOPE_ENDPOINT = Variable(
    "MODELSCOPE_ENDPOINT",
    "The URL of ModelScope or of a mirror. "
    "By default, the site in the model's URL, or `modelscope.cn`.",
)
