"""Writes a model as a GGUF file."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.frontend.generation_config import read_defaults
from tokenmill.ir.weights import WeightSpecs, unstacked
from tokenmill.loaders.gguf import own_layout
from tokenmill.loaders.gguf.naming import GgufNaming
from tokenmill.loaders.gguf.settings import ROPE_DIVISORS
from tokenmill.loaders.gguf.vocabulary_writer import write_vocabulary
from tokenmill.loaders.gguf.writer import OutputTensor, fitting_format, write_gguf
from tokenmill.loaders.weights import CheckpointWeights, slabs
from tokenmill.loading.mtp import has_mtp, open_mtp
from tokenmill.loading.opened import OpenedModel
from tokenmill.quant.formats import FLOATS, Format, Matrix
from tokenmill.workbench.llama_cpp_layout import LlamaCppLayout, llama_cpp_layout, stored_shape

logger = logging.getLogger(__name__)


def choose_layout(model: OpenedModel) -> LlamaCppLayout | None:
    """None stands for tokenmill's own layout. Call it ahead of any long work, since it may warn."""
    # Refuses invalid generation settings before they are written.
    read_defaults(model.checkpoint.generation_config, model.checkpoint.generation_origin)
    layout = llama_cpp_layout(model)
    if layout is None:
        logger.warning(
            "Only tokenmill will open this file, since convert cannot state this model in "
            "llama.cpp's layout. For a file that both open, use llama.cpp's converter."
        )
    return layout


def convert(
    model: OpenedModel, layout: LlamaCppLayout | None, format: Format, output: Path
) -> None:
    specs, weights = model.plan.weights, model.weights
    if layout is None:
        metadata = own_layout.write_own_metadata(model.checkpoint, model.optional_tensors)
        tensors = [*_tensors(specs, weights, format, None), *_mtp_tensors(model, format)]
        write_gguf(output, own_layout.ARCHITECTURE, format, metadata, tensors)
        return
    tensors = list(_tensors(specs, weights, format, layout.naming))
    if layout.rope_divisors is not None:
        matrix = Matrix(FLOATS["f32"], layout.rope_divisors[:, None])
        tensors.append(OutputTensor(ROPE_DIVISORS, (len(matrix),), matrix.format, lambda: [matrix]))
    vocabulary = write_vocabulary(model.checkpoint.vocabulary, model.plan.vocabulary_size)
    write_gguf(output, layout.architecture, format, layout.metadata | vocabulary, tensors)


def _mtp_tensors(model: OpenedModel, format: Format) -> list[OutputTensor]:
    if not has_mtp(model.checkpoint):
        return []
    try:
        mtp = open_mtp(model, model.plan)
    except ModelLoadError as error:
        logger.warning("The file gets no MTP head: %s", error)
        return []
    tensors = _tensors(mtp.head.own_weights, mtp.weights, format, None)
    return [replace(own, name=own_layout.MTP_PREFIX + own.name) for own in tensors]


def _tensors(
    specs: WeightSpecs, weights: CheckpointWeights, format: Format, naming: GgufNaming | None
) -> Iterator[OutputTensor]:
    """One for each segment of a weight. In a stack it holds that segment of all the members.

    Without a `naming`, the tensors keep the plan's names and order of rows.
    """
    substitutes: dict[int, Format] = {}
    for name, spec in specs.items():
        own = FLOATS["f32"]
        if spec.columns is not None and spec.role != "exact":
            own = fitting_format(format, spec.columns)
            if own != format:
                substitutes[spec.columns] = own
        members = unstacked({name: spec})
        by_segment = zip(*(weights.segments(member, own) for member in members), strict=True)
        for (segment, rows), tensors in zip(spec.segments.items(), by_segment, strict=True):
            stored, row_places = segment, None
            if naming is not None:
                stored, _ = naming.stored_name(segment.replace("{}", "0"))
                row_places = naming.stored_rows(stored, rows * len(members))
            yield OutputTensor(
                name=stored,
                shape=stored_shape(spec, rows),
                format=own,
                slabs=partial(slabs, tensors, spec.columns or 1),
                row_places=row_places,
            )
    for columns, own in substitutes.items():
        logger.warning(
            "GGUF cannot hold rows of %d weights as %s, so those are written as %s.",
            *(columns, format.name, own.name),
        )
