#include "runtime/device.h"

#include <algorithm>

#include "runtime/platform.h"
#include "runtime/require.h"

#ifdef __x86_64__
#include "runtime/x86.h"
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace tokenmill {

// The functions of native/kernels/*_table.cpp. CMakeLists.txt says which of them each set has.
#define TOKENMILL_DECLARE_KERNELS(isa)    \
  namespace isa {                         \
  void add_float_kernels(Kernels&);       \
  void add_integer_kernels(Kernels&);     \
  void add_attention_kernels(Kernels&);   \
  void add_matrix_unit_kernels(Kernels&); \
  }
TOKENMILL_DECLARE_KERNELS(portable)
TOKENMILL_DECLARE_KERNELS(avx2)
TOKENMILL_DECLARE_KERNELS(avx_vnni)
TOKENMILL_DECLARE_KERNELS(avx512)
TOKENMILL_DECLARE_KERNELS(avx512_vnni)
TOKENMILL_DECLARE_KERNELS(amx)
TOKENMILL_DECLARE_KERNELS(neon_dot)
TOKENMILL_DECLARE_KERNELS(neon_i8mm)
TOKENMILL_DECLARE_KERNELS(wasm)

namespace {

// Up to 64 threads divide this much scratch memory, and each further one adds a 64th of it.
// backends/cpu/footprint.py has the same rule.
constexpr size_t kThreadsScratchBytes = 56 << 20;
constexpr int kDividingThreads = 64;
// Follows the scratch memory, so that AddressSanitizer reports any access there.
constexpr size_t kGuardBytes = 4096;

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Adds a set whose table is the last one's, with some parts replaced. Nothing that was compiled for
// a set runs until it is added.
template <void (*... kAddParts)(Kernels&)>
void add_set(std::vector<InstructionSet>& sets, const char* name) {
  static const Kernels kernels = [&] {
    Kernels table = sets.empty() ? Kernels{} : *sets.back().kernels;
    (kAddParts(table), ...);
    return table;
  }();
  sets.push_back({name, &kernels});
}

#define TOKENMILL_DOT_PARTS(isa) isa::add_integer_kernels, isa::add_attention_kernels
#define TOKENMILL_ALL_PARTS(isa) isa::add_float_kernels, TOKENMILL_DOT_PARTS(isa)

#ifdef __x86_64__

template <int... kBits>
bool has_bits(uint64_t value) {
  return ((value >> kBits & 1) && ...);
}

// A hypervisor may pass AMX's feature bits on, and hide the leaves that describe its registers.
bool has_whole_tiles() {
  const x86::Registers palette = x86::cpuid(0x1d, 1);
  const uint32_t row_bytes = palette.ebx & 0xffff, tiles = palette.ebx >> 16;
  const uint32_t rows = palette.ecx & 0xffff;
  return row_bytes >= 64 && tiles >= 8 && rows >= 16;
}

void add_processor_sets(std::vector<InstructionSet>& sets) {
  enum { kFma = 12, kOsxsave = 27, kAvx = 28, kF16c = 29 };         // leaf 1, ECX
  enum { kAvx2 = 5, kF = 16, kDq = 17, kBw = 30, kVl = 31 };        // leaf 7, EBX
  enum { kVnni = 11 };                                              // leaf 7, ECX
  enum { kAmxBf16 = 22, kAmxTile = 24, kAmxInt8 = 25 };             // leaf 7, EDX
  enum { kAvxVnni = 4 };                                            // leaf 7.1, EAX
  enum { kXmm = 1, kYmm = 2, kMasks = 5, kZmm = 6, kHighZmm = 7 };  // XCR0
  enum { kTileConfig = 17, kTileData = 18 };                        // XCR0

  if (!has_bits<kFma, kOsxsave, kAvx, kF16c>(x86::cpuid(1, 0).ecx)) return;
  const uint64_t saved = x86::saved_state();
  const x86::Registers features = x86::cpuid(7, 0);
  if (!has_bits<kAvx2>(features.ebx) || !has_bits<kXmm, kYmm>(saved)) return;
  add_set<TOKENMILL_ALL_PARTS(avx2)>(sets, "avx2");
  if (features.eax >= 1 && has_bits<kAvxVnni>(x86::cpuid(7, 1).eax)) {
    add_set<TOKENMILL_DOT_PARTS(avx_vnni)>(sets, "avx_vnni");
  }
  if (!has_bits<kF, kDq, kBw, kVl>(features.ebx) || !has_bits<kMasks, kZmm, kHighZmm>(saved))
    return;
  add_set<TOKENMILL_ALL_PARTS(avx512)>(sets, "avx512");
  if (!has_bits<kVnni>(features.ecx)) return;
  add_set<TOKENMILL_DOT_PARTS(avx512_vnni)>(sets, "avx512_vnni");
  if (has_bits<kAmxBf16, kAmxTile, kAmxInt8>(features.edx) &&
      has_bits<kTileConfig, kTileData>(saved) && has_whole_tiles() && x86::request_tiles()) {
    add_set<amx::add_matrix_unit_kernels>(sets, "amx");
  }
}

#elif defined(__aarch64__)

void add_processor_sets(std::vector<InstructionSet>& sets) {
  const platform::ArmFeatures features = platform::arm_features();
  if (!features.has_dot_product) return;
  add_set<TOKENMILL_ALL_PARTS(neon_dot)>(sets, "neon_dot");
  if (features.has_i8mm) add_set<neon_i8mm::add_matrix_unit_kernels>(sets, "neon_i8mm");
}

#elif defined(__wasm__)

// A browser refuses a module with any instruction that it lacks, so each module has one set.
void add_processor_sets(std::vector<InstructionSet>& sets) {
  add_set<TOKENMILL_ALL_PARTS(wasm)>(sets, "wasm");
}

#else

void add_processor_sets(std::vector<InstructionSet>&) {}

#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifndef TOKENMILL_WITHOUT_PORTABLE
  add_set<TOKENMILL_ALL_PARTS(portable)>(sets, "portable");
#endif
  add_processor_sets(sets);
  return sets;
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

void Scratch::grow(size_t bytes) {
  release();  // The old and the new memory are never held together.
  const size_t whole_lines = (bytes / 64 + 1) * 64;
  memory_.emplace(whole_lines + kGuardBytes, 1);
  bytes_ = whole_lines;
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(memory_->data() + bytes_, kGuardBytes);
#endif
}

void Scratch::release() {
#ifdef __SANITIZE_ADDRESS__
  if (memory_) ASAN_UNPOISON_MEMORY_REGION(memory_->data() + bytes_, kGuardBytes);
#endif
  memory_.reset();
  bytes_ = 0;
}

Device::Device(const std::string& instruction_set, int threads)
    : kernels(kernels_named(instruction_set)), pool(threads) {}

size_t Device::scratch_per_thread() const {
  return kThreadsScratchBytes / std::min(pool.size(), kDividingThreads);
}

int Device::workers_for(size_t bytes) const {
  if (bytes <= scratch_per_thread()) return pool.size();
  return std::max<size_t>(1, scratch_per_thread() * pool.size() / bytes);
}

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
