#!/usr/bin/env bash
# Builds the native code for another system into build/TARGET. It is not optimized.
# Usage: cross_build.sh TARGET [CMAKE_TARGET...]
#   aarch64-macos.12.0 or x86_64-macos.12.0: with the Clang and headers of Zig
#   x86_64-w64-mingw32: with Debian's GCC
set -euo pipefail
target=$1 build=$PWD/build/$1
shift
zig=${ZIG:-python-zig}
# Without optimization, Zig would add a sanitizer.
clang="$zig c++ -target $target -O0 -g0 -fno-sanitize=undefined -Wno-nullability-completeness"
case $target in
  *-mingw32) system=Windows compiler=$target-g++-posix prefix=$target- ;;
  *-macos*) system=Darwin compiler="$clang -c" prefix="$zig " ;;  # Nothing could run it.
esac

# CMake wants one program for each tool. Zig knows Arm's processors only by name.
mkdir -p "$build"
tool() {
  printf '#!/usr/bin/env bash\nexec %s "${@/#-march=armv8.2-a/-mcpu=apple_m1}"\n' "$2" > "$build/$1"
  chmod +x "$build/$1"
}
tool c++ "$compiler"
tool ar "${prefix}ar"
tool ranlib "${prefix}ranlib"

# The warning is for macOS, where a thread has 512 kB of stack.
cmake -S . -B "$build" -G Ninja -DTOKENMILL_COMPARE_KERNELS=ON \
  -DCMAKE_SYSTEM_NAME=$system -DCMAKE_SYSTEM_PROCESSOR="${target%%-*}" \
  -DCMAKE_CXX_COMPILER="$build/c++" -DCMAKE_AR="$build/ar" -DCMAKE_RANLIB="$build/ranlib" \
  -DCMAKE_INSTALL_NAME_TOOL=false -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY \
  -DCMAKE_CXX_FLAGS=-Wframe-larger-than=131072
cmake --build "$build" --parallel "${JOBS:-2}" --target "${@:-all}"
