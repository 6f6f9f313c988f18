#!/usr/bin/env bash
# Builds the native code with sanitizers, and runs its tests. Needs GCC on Linux.
# Usage: sanitize.sh PYTHON address,undefined|thread
set -euo pipefail
python=$1 sanitizers=$2
build=$PWD/build/sanitize-${sanitizers%%,*}

"$python" -m pip wheel --quiet --no-deps --wheel-dir "$build" . \
  --config-settings build-dir="$build" \
  --config-settings cmake.define.TOKENMILL_SANITIZE="$sanitizers" \
  --config-settings cmake.define.TOKENMILL_COMPARE_KERNELS=ON

best=$("$python" -c 'from tokenmill.native import _native as n; print(n.supported_instruction_sets()[-1])')
# GCC's sanitizers cannot place their shadow memory where addresses are very random.
setarch --addr-no-randomize "$build/compare_kernels" "$best"

# Python is built without them, so their library has to come first, and it must see C++'s exceptions.
preload="$(g++ -print-file-name="lib${sanitizers:0:1}san.so") $(g++ -print-file-name=libstdc++.so)"
executable=$("$python" -c 'import sys; print(sys.executable)')
# Other libraries get no threads, since ThreadSanitizer cannot see how they take turns.
setarch --addr-no-randomize env LD_PRELOAD="$preload" \
  OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false \
  ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 \
  TOKENMILL_TEST_EXTENSION="$(echo "$build"/_native.*.so)" \
  "$executable" -m pytest -p tests.native.sanitized --capture=sys --timeout=3000 \
  -k 'not (triton or torch or vulkan or profiling)' \
  tests/backends/test_{native_boundary,lowered_program,cpu_attention,cpu_experts,many_threads}.py \
  tests/backends/test_bit_shuffle.py tests/parallel/test_exchange.py \
  tests/conformance/test_{operations,edge_values,sampling}.py \
  tests/invariance/test_{logits,replies}.py tests/quant
