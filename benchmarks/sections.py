"""The benchmarks of docs/performance.md, in the order in which they run: most important first."""

from dataclasses import dataclass

from benchmarks.shapes import SHAPES

_SMALL_MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
_FEW_TOKENS = "--prompt-tokens 32 --output-tokens 2"
_ONCE = "--rounds 1"


@dataclass(frozen=True)
class Section:
    command: str
    """A module of this package, and its arguments."""
    seconds: int
    """What it is expected to take on two Zen 5 cores."""
    rehearsal: str = ""
    """Further arguments that give it its smallest size."""


SECTIONS = {
    "llama-cpp": Section("versus_llama_cpp", 620, f"{_FEW_TOKENS} --rounds 2 --only q4 long"),
    "loading": Section("loading", 50, _ONCE),
    "transcription": Section("transcription", 80, f"--seconds 5 {_ONCE}"),
    "shapes": Section(f"versus_llama_cpp --only {' '.join(SHAPES)}", 610, f"{_FEW_TOKENS} {_ONCE}"),
    "costly-requests": Section("costly_requests", 130, "--only 'biases|0.5s /v1/co|words'"),
    "speculation": Section("speculation", 150, f"{_SMALL_MODEL} --prompts 1 {_ONCE}"),
    "pictures": Section("pictures", 70, f"--quantizations Q8_0 {_ONCE}"),
    "browser": Section("browser", 70, f"--prefill 8 --decode 4 {_ONCE}"),
    "embedding": Section("embedding", 30, f"--sentences 8 {_ONCE}"),
    "accuracy": Section("accuracy --only engines", 40, "--windows 1 --types Q4_K_M"),
    "startup": Section("startup", 25, f"--tokens 4 --idle-seconds 0.1 {_ONCE}"),
    "serving": Section("serving", 40, f"{_SMALL_MODEL} {_ONCE}"),
    "fair-turns": Section("fair_turns", 30, f"--tokens 200 {_ONCE}"),
    "tiers": Section("tiers", 30, f"{_SMALL_MODEL} --restarts 1 {_ONCE}"),
    "quantizers": Section("accuracy --only quantizers", 100, f"{_SMALL_MODEL} --windows 1"),
    "tensor-parallel": Section("ranks tensor --prompt 32 --output 48", 30, f"--output 2 {_ONCE}"),
    "batch-job": Section("batch_job", 50, "--rows 1000"),
    "cluster": Section("cluster", 110, _ONCE),
    "paging": Section("paging", 70, "--prompts 1 --tokens 2"),
    "neighbour": Section("neighbour", 10, _ONCE),
    "instruction-sets": Section("instruction_sets", 10, f"--tokens 1 {_ONCE}"),
    "operations": Section("operations", 15, "--only q8"),
    "prefill-pool": Section("prefill_pool", 160, f"--prompt-tokens 1200 {_ONCE}"),
    "tool-calls": Section("tool_calls", 150, "--prompts 1"),
    "pipeline": Section("ranks pipeline", 75, f"{_SMALL_MODEL} --output 2 {_ONCE}"),
    "stalled-clients": Section("stalled_clients", 20, "--timeout 1"),
    "gpu-steps": Section("gpu_steps", 20, "--layers 1 --steps 2"),
    "trees": Section("trees", 25, f"{_SMALL_MODEL} --prompts 1 {_ONCE}"),
    "thread-memory": Section("thread_memory", 20, "--contexts 1024"),
    "transcription-pauses": Section("transcription_pauses", 20, "--seconds 5"),
    "picture-pauses": Section("picture_pauses", 45, "--patches-a-side 16 --layers 2"),
    "peak-memory": Section("peak_memory", 50, _SMALL_MODEL),
    "large-model": Section("large_model", 50, "--context 8192"),
    "scaling": Section("scaling", 60, f"--only Prompt {_ONCE}"),
    "ingress": Section("ingress", 180, f"--replicas 1 --streams 2 --seconds 1 {_ONCE}"),
}
