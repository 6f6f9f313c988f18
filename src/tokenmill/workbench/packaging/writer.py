"""Writes a whole package."""

import logging
from pathlib import Path
from typing import Any

from tokenmill.system import host
from tokenmill.workbench.packaging.folder import writing_package
from tokenmill.workbench.packaging.manifest import model_entries
from tokenmill.workbench.packaging.model import PackagedModel, Target
from tokenmill.workbench.packaging.model_bin import write_cpu_part
from tokenmill.workbench.packaging.page import write_page
from tokenmill.workbench.packaging.webgpu import write_webgpu_part

logger = logging.getLogger(__name__)


def write_package(model: PackagedModel, target: Target, output: Path, force: bool = False) -> int:
    """Returns the bytes of its files."""
    if model.opened.checkpoint.tensors.has_vision_tower:
        logger.warning("The package of %s takes only text, and no pictures.", model.name)
    threads = model.options.threads or host.thread_budget().count
    with writing_package(output, force) as folder:
        entries: dict[str, Any] = {"target": target, **model_entries(model)}
        tokenizer = model.tokenizer.backend.to_str().encode()
        entries["tokenizer"] = folder.write("tokenizer.json", tokenizer)
        entries["cpu"] = write_cpu_part(folder, model, threads)
        if target == "web":
            entries["webgpu"] = write_webgpu_part(folder, model)
            write_page(folder)
        folder.write_manifest(entries)
    return sum(file["bytes"] for file in folder.files.values())
