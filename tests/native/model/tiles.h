// AMX's instructions, as Intel's manual defines them. Where a processor would fault, they abort.
#pragma once

#include <cstddef>

namespace tokenmill::model {

void ldtilecfg(const void* config);
void tilerelease();
void tilezero(int tile);
void tileloadd(int tile, const void* from, ptrdiff_t stride);
void tilestored(int tile, void* to, ptrdiff_t stride);
void tdpbf16ps(int sums, int left, int right);
void tdpbssd(int sums, int left, int right);
void tdpbsud(int sums, int left, int right);

}  // namespace tokenmill::model
