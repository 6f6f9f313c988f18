#!/usr/bin/env bash
# Runs tests/platforms with a Windows Python under Wine, after cross_build.sh x86_64-w64-mingw32.
# Usage: wine.sh PYTHON [PYTEST_ARGUMENT...]
set -euo pipefail
python=$1 build=$PWD/build/x86_64-w64-mingw32
shift
windows=$build/python packages=$build/python/Lib/site-packages

if [ ! -e "$windows/.complete" ]; then
  CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$windows" --platform win-64 \
    --channel conda-forge python=3.12
  "$python" -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
    < pyproject.toml > "$build/requirements.txt"
  # NumPy 2 calls functions that Wine 8 lacks.
  "$python" -m pip install --quiet --no-compile --upgrade --target "$packages" \
    --platform win_amd64 --python-version 3.12 --only-binary :all: \
    --requirement "$build/requirements.txt" 'numpy<2' colorama pytest pytest-timeout
  x86_64-w64-mingw32-gcc-posix -shared tests/platforms/bcryptprimitives.c -ladvapi32 \
    -o "$windows/bcryptprimitives.dll"
  rm "$windows/DLLs/_wmi.pyd"  # Wine 8 aborts in it, and Python can do without.
  touch "$windows/.complete"
fi

# CMake's search for Python would find this machine's, so the extension is linked here.
nanobind=${NANOBIND:-$("$python" -c 'import nanobind; print(nanobind.__path__[0])')}
mkdir -p "$packages/tokenmill"
tar -C src/tokenmill --exclude='*.so' --exclude=__pycache__ -c . | tar -C "$packages/tokenmill" -x
mkdir -p "$packages/tokenmill-0.dist-info"
printf 'Name: tokenmill\nVersion: 0\n' > "$packages/tokenmill-0.dist-info/METADATA"
"$build/c++" -std=c++20 -shared -static -DNDEBUG -Wa,-mbig-obj -fno-strict-aliasing -Inative -I"$windows/include" \
  -I"$nanobind/include" -I"$nanobind/ext/robin_map/include" \
  native/bindings/module.cpp "$nanobind/src/nb_combined.cpp" \
  "$build/libruntime.a" "$build/libdevice.a" "$windows/libs/python312.lib" -lws2_32 \
  -o "$packages/tokenmill/native/_native.pyd"

export WINEPATH=$windows/Library/bin LANG=C.UTF-8 OPENBLAS_NUM_THREADS=1
# As on Windows without its developer mode. A socket there takes no timeout of many years.
export HF_HUB_DISABLE_SYMLINKS=1 HF_HUB_ETAG_TIMEOUT=60
# The namespace has no route out.
unshare --map-root-user --net sh -c 'ip link set lo up && "$@" < /dev/null 2>&1' sh \
  wine "$windows/python.exe" -m pytest --noconftest -m '' "${@:-tests/platforms}" | cat
