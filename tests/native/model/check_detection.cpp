// Checks which instruction sets x86-64 processors get, also where the system holds some back.
#include <cstdio>

#include "processor.h"
#include "runtime/device.h"

namespace tokenmill::model {
namespace {

int failures = 0;

void expect(const char* name, const Processor& given, const std::string& expected) {
  processor = given;
  std::string found;
  for (const std::string& set : supported_instruction_sets()) found += " " + set;
  if (found == " portable" + (expected.empty() ? "" : " " + expected)) return;
  std::printf("%s got%s.\n", name, found.c_str());
  ++failures;
}

template <class T>
Processor sapphire_rapids_with(T Processor::* member, std::type_identity_t<T> value) {
  Processor changed = kSapphireRapids;
  changed.*member = value;
  return changed;
}

void check() {
  expect("Knights Landing", {0x7ff8f39f, {0, 0x1c0d23ab, 1, 0x04000000}, 0, {}, 0xe7}, "avx2");
  expect("Skylake", {0x7ffefbff, {0, 0xd39ffffb, 8, 0}, 0, {}, 0xff}, "avx2 avx512");
  expect("Cascade Lake", {0x7ffefbff, {0, 0xd39ffffb, 0x808, 0xbc000400}, 0, {}, 0x2ff},
         "avx2 avx512 avx512_vnni");
  expect("Alder Lake", {0x7ffafbff, {1, 0x239ca7eb, 0x98c027ac, 0xfc1cc410}, 0x400810, {}, 0x207},
         "avx2 avx_vnni");
  expect("Zen 4", {0x7efa320b, {1, 0xf1bf97a9, 0x415fce, 0x10000010}, 0x20, {}, 0x2e7},
         "avx2 avx512 avx512_vnni");

  const std::string below_amx = "avx2 avx_vnni avx512 avx512_vnni";
  expect("Sapphire Rapids", kSapphireRapids, below_amx + " amx");
  expect("A system that refuses tiles", sapphire_rapids_with(&Processor::grants_tiles, false),
         below_amx);
  expect("A hypervisor that hides the palette", sapphire_rapids_with(&Processor::tile_palette, {}),
         below_amx);
  expect("A system that saves no tiles", sapphire_rapids_with(&Processor::saved_state, 0x2e7),
         below_amx);
  expect("A system that saves only YMM", sapphire_rapids_with(&Processor::saved_state, 7),
         "avx2 avx_vnni");
  expect("A system that saves only XMM", sapphire_rapids_with(&Processor::saved_state, 3), "");
  expect("A system without XSAVE", sapphire_rapids_with(&Processor::leaf_1_ecx, 0x77fefbff), "");
}

}  // namespace
}  // namespace tokenmill::model

int main() {
  tokenmill::model::check();
  std::printf("Detection: %d cases failed.\n", tokenmill::model::failures);
  return tokenmill::model::failures > 0;
}
