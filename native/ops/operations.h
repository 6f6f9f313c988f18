// The operations that the runtime runs. The modules of ir/ops/ say what each one computes.
//
// An operation is a loader: a function that reads an instruction's fields, checks them, and returns
// what runs on a batch. The table at the end of its file gives it its name.
#pragma once

#include <initializer_list>
#include <string_view>

#include "runtime/instruction.h"

namespace tokenmill {

using InstructionLoader = Instruction (*)(InstructionReader&);

struct Operation {
  std::string_view name;
  InstructionLoader load;
};

using Operations = std::initializer_list<Operation>;

extern const Operations kAttentionOperations, kCollectiveOperations, kExpertOperations,
    kLinearOperations, kRecurrentOperations, kRouterOperations, kRowOperations, kSparseOperations,
    kStreamOperations;

inline constexpr const Operations* kAllOperations[] = {
    &kAttentionOperations, &kCollectiveOperations, &kExpertOperations,
    &kLinearOperations,    &kRecurrentOperations,  &kRouterOperations,
    &kRowOperations,       &kSparseOperations,     &kStreamOperations};

}  // namespace tokenmill
