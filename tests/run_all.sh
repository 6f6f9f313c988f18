#!/usr/bin/env bash
# Makes each target in turn, also after a failure, and ends with a summary. Fails if any has failed.
# Usage: run_all.sh TARGET...
set -uo pipefail
logs=build/test-all
mkdir -p $logs
trap 'exit 130' INT

summary=() status=0
for target in "$@"; do
  echo "==== make $target"
  start=$SECONDS
  if "${MAKE:-make}" --no-print-directory "$target" 2>&1 | tee "$logs/$target.log"; then
    result=passed
  else
    result=FAILED status=1
  fi
  summary+=("$(printf '%-6s %-16s %5d s  %s' $result "$target" $((SECONDS - start)) "$logs/$target.log")")
done
printf '%s\n' "==== Summary" "${summary[@]}"
exit $status
