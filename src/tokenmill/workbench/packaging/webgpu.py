"""Writes a web package's part for WebGPU, whose weights have a layout of their own."""

import json
import logging
from dataclasses import replace
from typing import Any

from tokenmill.backends.wgpu.lowered import LARGEST_DEFAULT_BUFFER
from tokenmill.backends.wgpu.lowering import lower, refusal
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.state import pages_for
from tokenmill.workbench.packaging.folder import PackageFolder
from tokenmill.workbench.packaging.model import PackagedModel

logger = logging.getLogger(__name__)


def write_webgpu_part(folder: PackageFolder, model: PackagedModel) -> dict[str, Any] | None:
    """Returns the manifest's entry for it, or None if the model runs only on WebAssembly."""
    # An app may open the package for any context up to the window, and then resizes the state.
    plan = replace(model.opened.plan, context_window=model.context_window)
    tokens = model.context_tokens
    if (asked := model.options.config.kv_cache_dtype) != "auto":
        plan = plan.with_cache_format(asked)
    if (lacking := refusal(plan)) is None:
        pages = (1 if own.kind == "recurrent" else pages_for(tokens) for own in plan.state)
        capacity = Capacity(min(model.chunk_tokens, tokens), 1, tuple(pages), input_rows=tokens)
        lowered = lower(plan, model.opened.weights, capacity)
        if max(buffer.size for buffer in lowered.buffers) > LARGEST_DEFAULT_BUFFER:
            lacking = f"a context of {tokens} tokens within the buffers that every adapter allows"
    if lacking is not None:
        logger.warning(
            "%s will run only on WebAssembly: WebGPU cannot run %s.", model.name, lacking
        )
        return None
    content = json.dumps(lowered.as_json(), separators=(",", ":")).encode()
    shards = folder.write_shards("webgpu", lowered.contents())
    return {"model": folder.write("webgpu.json", content), "shards": [own.name for own in shards]}
