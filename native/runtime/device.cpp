#include "runtime/device.h"

#include <algorithm>

#include "runtime/require.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tokenmill {

#define TOKENMILL_DECLARE_KERNELS(isa) \
  namespace isa {                      \
  extern const Kernels kKernels;       \
  }
TOKENMILL_DECLARE_KERNELS(portable)
TOKENMILL_DECLARE_KERNELS(avx2)
TOKENMILL_DECLARE_KERNELS(avx_vnni)
TOKENMILL_DECLARE_KERNELS(avx512)
TOKENMILL_DECLARE_KERNELS(avx512_vnni)
TOKENMILL_DECLARE_KERNELS(neon_dot)

namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found = {{"portable", &portable::kKernels}};
#ifdef __x86_64__
  // The built-in also checks that the system saves the wide registers. Not all compilers know F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return found;
  found.push_back({"avx2", &avx2::kKernels});
  constexpr unsigned kAvxVnniBit = 1 << 4;
  if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit)) {
    found.push_back({"avx_vnni", &avx_vnni::kKernels});
  }
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))) {
    return found;
  }
  found.push_back({"avx512", &avx512::kKernels});
  if (__builtin_cpu_supports("avx512vnni")) {
    found.push_back({"avx512_vnni", &avx512_vnni::kKernels});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon_dot", &neon_dot::kKernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back({"neon_dot", &neon_dot::kKernels});  // Every Mac with Apple silicon has it.
#endif
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  const std::vector<InstructionSet> sets = detect();
  const auto found = std::ranges::find(sets, name, &InstructionSet::name);
  require(found != sets.end(), "this processor cannot run the instruction set '", name, "'");
  return *found->kernels;
}

}  // namespace

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : detect()) names.push_back(set.name);
  return names;
}

Device::Device(const std::string& instruction_set, int threads)
    : kernels(kernels_named(instruction_set)), pool(threads) {}

uint32_t Device::read_memory(const uint8_t* data, size_t bytes) {
  constexpr size_t kTaskBytes = 1 << 20;
  require(bytes % kTaskBytes == 0, "the size must be a whole number of MiB, not ", bytes, " bytes");
  std::lock_guard turn(pool.turn());
  std::atomic<uint32_t> sum = 0;
  pool.run(static_cast<int>(bytes / kTaskBytes), [&](int task, int) {
    sum += kernels.read_memory(data + task * kTaskBytes, kTaskBytes);
  });
  return sum;
}

}  // namespace tokenmill
