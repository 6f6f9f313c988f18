#pragma once

#include <deque>
#include <span>
#include <vector>

#include "runtime/matrix.h"
#include "runtime/operands.h"
#include "runtime/records.h"

namespace tokenmill {

// Consecutive rows of a matrix that have one format and one order of columns.
struct MatrixPart {
  PackedMatrix packed;
  int first_row;
  std::span<const int32_t> order;  // the input of each column; empty if they are in order
};

struct Matrix {
  int rows;
  int columns;
  std::vector<MatrixPart> parts;
};

// Matrices of one shape, such as a layer's experts. A plain matrix is a stack of one.
using Stack = std::vector<Matrix>;

class ExpertPager;
class MappedFile;

// Memory with packed weights. The caller owns all of it.
struct WeightBlocks {
  std::vector<std::span<const uint8_t>> bytes;
  const MappedFile* file = nullptr;  // if a block is mapped
  ExpertPager* pager = nullptr;      // if that file's experts do not all fit the memory
};

// A program's tables of weights. Each `add` checks a record against the blocks.
class Weights {
 public:
  Weights(const Device& device, WeightBlocks blocks)
      : device_(device), blocks_(std::move(blocks)) {}

  void add_format(Record& record);
  void add_order(Record& record);
  void add_vector(Record& record);
  void add_stack(Record& record);

  Vector vector(int index) const { return entry_of(vectors_, index, "vector"); }
  const Stack& stack(int index) const { return entry_of(stacks_, index, "stack"); }
  const Matrix& matrix(int index) const;
  const WeightBlocks& blocks() const { return blocks_; }

 private:
  // A block's bytes from `offset` on.
  std::span<const uint8_t> bytes_at(int block, int64_t offset) const;

  const Device& device_;
  WeightBlocks blocks_;
  std::vector<Vector> vectors_;
  // Instructions point into these three, and a deque never moves its entries.
  std::deque<MatrixFormat> formats_;
  std::deque<std::vector<int32_t>> orders_;
  std::deque<Stack> stacks_;
};

}  // namespace tokenmill
