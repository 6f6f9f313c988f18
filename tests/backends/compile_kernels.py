"""Compiles the Triton kernels as real models launch them, without a GPU, and prints their costs.

    python -m tests.backends.compile_kernels [sm_80] [sm_90] [gfx942]

It fails if a kernel is left out, spills, needs too much shared memory, or spends more than three
instructions on a 4-bit weight while it decodes.
"""

import os

os.environ["TRITON_INTERPRET"] = "0"

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import jit

from tests.backends.kernel_layers import LAYERS
from tests.support.executors import ArrayModel, one_sequence, roomy
from tests.support.graphs import launching_by
from tokenmill.backends.torch import kernels
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.kernels import sampling
from tokenmill.backends.torch.target import Target
from tokenmill.ir.tracer import Tracer

MOST_INSTRUCTIONS_A_WEIGHT = 3


class Card(NamedTuple):
    architecture: GPUTarget
    vendor: str
    fp8: str | None
    shared_memory: int


# sm_86 and sm_89 run the code of sm_80, and have the least shared memory.
CARDS = {
    "sm_80": Card(GPUTarget("cuda", 80, 32), "nvidia", None, 99 * 1024),
    "sm_90": Card(GPUTarget("cuda", 90, 32), "nvidia", "e4m3", 227 * 1024),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), "amd", "e4m3fnuz", 64 * 1024),
}


class Costs(NamedTuple):
    instructions: int
    registers: int
    spills: int
    longest_loop: int | None = None
    """The instructions of the longest loop that has no other in it."""


def launches_on(card):
    """Each launch of the layers and the sampler, with the name of what made it."""
    found, name = [], "sampler"
    target = Target(torch.device("cpu"), torch.bfloat16, True, False, card.vendor, card.fp8)
    with launching_by(lambda kernel, _, given, named: found.append((name, kernel, given, named))):
        for layer in LAYERS:
            model = ArrayModel(Tracer())
            plan = model.plan(layer.trace(model), layer.cache)
            backend = TorchBackend(replace(target, is_invariant=layer.is_invariant), "compiler")
            executor = backend.load(plan, model, roomy(plan))
            for rows in layer.rows:
                name = f"{layer.name}, {rows}"
                adapters = np.zeros(rows, np.int32)
                executor.forward(replace(one_sequence([0] * rows), adapters=adapters))
        name, logits = "sampler", torch.zeros(1, 128256)
        sampling.score(logits, sampling.draw(logits, torch.zeros(1, 6, dtype=torch.float64)), 5)
    return found


def compiled(card, kernel, given, named):
    """By the steps of `JITFunction.run`, so with the alignments that a card would be told."""
    backend = make_backend(card.architecture)
    bind = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, named, *bind(*given, **named))
    return triton.compile(ASTSource(kernel, *source), card.architecture, vars(options))


def nvidia_costs(built):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w )?(.*?);", text)
    code = [(int(address, 16), line) for address, line in lines if not line.startswith("NOP")]
    jumps = [(int(line.split()[-1], 16), at) for at, line in code if line.startswith("BRA")]
    loops = [(start, end) for start, end in jumps if start < end]
    innermost = [(a, b) for a, b in loops if not any(a <= c and d < b for c, d in loops)]
    longest = max(((end - start) // 16 + 1 for start, end in innermost), default=None)
    spills = sum(line.startswith("STL") for _, line in code)
    return Costs(len(code), int(re.search(r"REG:(\d+)", text)[1]), spills, longest)


def amd_costs(built):
    text = built.asm["amdgcn"]
    instructions = len(re.findall(r"^\s+(?:[sv]|ds|global|buffer|flat)_\w+", text, re.MULTILINE))
    registers, spills = (
        int(re.search(rf"\.{field}:\s+(\d+)", text)[1])
        for field in ("vgpr_count", "vgpr_spill_count")
    )
    return Costs(instructions, registers, spills)


def report(card_name):
    """Prints a line for each variant of a kernel, and yields the faults."""
    card, seen = CARDS[card_name], {}
    for layer, kernel, given, named in launches_on(card):
        built = compiled(card, kernel, given, named)
        if built.hash in seen:
            continue
        seen[built.hash] = kernel.__name__
        costs = nvidia_costs(built) if card.vendor == "nvidia" else amd_costs(built)
        shared, name = built.metadata.shared, f"{card_name:7}{kernel.__name__:18}{layer:34}"
        line = f"{name}{costs.instructions:13}{costs.registers:10}{costs.spills:7}{shared:8}"
        if named.get("CODING") == "u4" and named["TILE_ROWS"] == 16 and costs.longest_loop:
            weights = named["TILE_OUTPUTS"] * named["STEP"] / (32 * named["num_warps"])
            line += f"{costs.longest_loop / weights:10.2f}"
            is_slow = costs.longest_loop > MOST_INSTRUCTIONS_A_WEIGHT * weights
            if is_slow and not named["LOW_LEVELS"]:
                yield f"{name} spends too many instructions on a weight"
        print(line, flush=True)
        if costs.spills:
            yield f"{name} spills"
        if shared > card.shared_memory:
            yield f"{name} needs too much shared memory"
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[.*\]\(", sources, re.MULTILINE))
    for missing in launched - set(seen.values()) - (set() if card.fp8 else {"_round_to_fp8"}):
        yield f"No layer launches {missing} on {card_name}"


if __name__ == "__main__":
    print(
        f"{'card':7}{'kernel':18}{'layer, rows':34} instructions registers spills  shared  a weight"
    )
    faults = [fault for name in sys.argv[1:] or CARDS for fault in report(name)]
    sys.exit("\n".join(faults) or 0)
