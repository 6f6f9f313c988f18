#!/usr/bin/env bash
# Runs the C library under AddressSanitizer with UndefinedBehaviorSanitizer, and then under
# ThreadSanitizer. Needs CMake, GCC and a processor with AVX2. Usage: run.sh PYTHON
set -euo pipefail
python=$1 build=build/short-run samples=tests/compatibility/samples/packages-v1

cmake -S tests/native/short_run -B $build
cmake --build $build --parallel 2
rm -rf $build/seeds
OMP_NUM_THREADS=1 "$python" -m tests.native.fuzz.seeds $build/seeds

export UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1
# GCC's sanitizers cannot place their shadow memory where addresses are very random.
setarch --addr-no-randomize $build/address $samples $build/seeds 100
setarch --addr-no-randomize $build/thread $samples $build/seeds 0
