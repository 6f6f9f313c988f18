#!/usr/bin/env bash
# Links the C example with the static library of `make test-arm`. On three emulated processors, it
# must continue each stored sample with the tokens that it chooses on x86-64.
set -euo pipefail
build=$1 samples=tests/compatibility/samples/packages-v1

aarch64-linux-gnu-gcc -static -Inative/include examples/c/generate.c \
  "$build/native/library/libtokenmill.a" -lstdc++ -lm -o "$build/generate"

check() {
  local sample=$1 expected=$2 tokens
  for processor in max neoverse-n1 cortex-a53; do
    tokens=$(qemu-aarch64 -cpu $processor "$build/generate" "$samples/$sample" 8 $(seq 3 22) \
      2>&1 >/dev/null | cut -d' ' -f1 | xargs)
    if [ "$tokens" != "$expected" ]; then
      echo "On $processor, $sample gives $tokens in place of $expected." >&2
      exit 1
    fi
  done
}
check chat "250 408 189 362 302 239 62 182"
check operations "23 23 23 23 23 23 23 23"
check formats "29 27 6"
