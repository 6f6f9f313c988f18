#!/usr/bin/env bash
# Fuzzes the package reader under the sanitizers, then reports the lines that it reached.
# Needs Debian's clang, libclang-rt-dev and llvm. Usage: run.sh PYTHON SECONDS
set -euo pipefail
python=$1 seconds=$2 build=build/fuzz

cmake -S tests/native/fuzz -B $build -DCMAKE_CXX_COMPILER=clang++
cmake --build $build --parallel 2
[ -d $build/corpus ] || "$python" -m tests.native.fuzz.seeds $build/corpus
# Clang's sanitizers cannot place their shadow memory where addresses are very random.
LLVM_PROFILE_FILE=$build/counts.profraw setarch --addr-no-randomize $build/fuzz_package \
  -max_total_time="$seconds" -timeout=60 -mutate_depth=2 -print_final_stats=1 \
  -artifact_prefix=$build/ $build/corpus
llvm-profdata merge $build/counts.profraw -o $build/counts.profdata
llvm-cov report $build/fuzz_package -instr-profile=$build/counts.profdata
