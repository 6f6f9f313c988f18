#include "tiles.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "processor.h"

namespace tokenmill::model {
namespace {

constexpr int kTiles = 8, kMostRows = 16, kMostRowBytes = 64;

struct Tile {
  int rows = 0;
  int row_bytes = 0;
  uint8_t data[kMostRows][kMostRowBytes] = {};

  template <class T>
  T get(int row, int index) const {
    T value;
    std::memcpy(&value, &data[row][index * sizeof(T)], sizeof(T));
    return value;
  }

  template <class T>
  void set(int row, int index, T value) {
    std::memcpy(&data[row][index * sizeof(T)], &value, sizeof(T));
  }
};

struct ThreadState {
  ~ThreadState() { fault_unless(!is_configured, "a thread did not release its tiles"); }

  bool is_configured = false;
  Tile tiles[kTiles];
};

thread_local ThreadState state;

Tile& checked(int index) {
  fault_unless(has_tile_permission, "the process has no permission to use tiles");
  fault_unless(state.is_configured, "this thread has not configured its tiles");
  fault_unless(index >= 0 && index < kTiles && state.tiles[index].rows > 0, "no such tile");
  fault_unless(state.tiles[index].row_bytes % 4 == 0, "a row is not of whole words");
  return state.tiles[index];
}

// Calls update(sums, left, right, m, n) for each sum.
template <class Update>
void multiply(int sums, int left, int right, Update update) {
  fault_unless(sums != left && sums != right && left != right, "a product names a tile twice");
  Tile &c = checked(sums), &a = checked(left), &b = checked(right);
  fault_unless(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
               "the shapes of a product do not agree");
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) update(c, a, b, m, n);
  }
}

template <class Right>
void multiply_bytes(int sums, int left, int right) {
  multiply(sums, left, right, [](Tile& c, const Tile& a, const Tile& b, int m, int n) {
    uint32_t sum = c.get<uint32_t>(m, n);
    for (int k = 0; k < b.rows; ++k) {
      for (int i = 0; i < 4; ++i) sum += a.get<int8_t>(m, 4 * k + i) * b.get<Right>(k, 4 * n + i);
    }
    c.set(m, n, sum);
  });
}

float flushed(float value) { return std::abs(value) < 0x1p-126f ? value * 0 : value; }

float bf16_at(const Tile& tile, int row, int index) {
  return flushed(std::bit_cast<float>(uint32_t(tile.get<uint16_t>(row, index)) << 16));
}

}  // namespace

void ldtilecfg(const void* config) {
  const uint8_t* bytes = static_cast<const uint8_t*>(config);
  tilerelease();
  if (bytes[0] == 0) return;
  fault_unless(bytes[0] == 1, "no such palette");
  fault_unless(bytes[1] == 0, "only an interrupted instruction starts at a later row");
  for (int at = 2; at < 64; ++at) {
    const bool is_shape = (at >= 16 && at < 32) || (at >= 48 && at < 56);
    fault_unless(is_shape || bytes[at] == 0, "a reserved byte of the configuration is set");
  }
  for (int index = 0; index < kTiles; ++index) {
    Tile& tile = state.tiles[index];
    tile.row_bytes = bytes[16 + 2 * index] | bytes[17 + 2 * index] << 8;
    tile.rows = bytes[48 + index];
    fault_unless(tile.rows <= kMostRows && tile.row_bytes <= kMostRowBytes, "a tile is too large");
    fault_unless((tile.rows == 0) == (tile.row_bytes == 0), "a tile has only one side");
  }
  state.is_configured = true;
}

void tilerelease() {
  state.is_configured = false;
  for (Tile& tile : state.tiles) tile = {};
}

void tilezero(int index) { std::memset(checked(index).data, 0, sizeof Tile::data); }

void tileloadd(int index, const void* from, ptrdiff_t stride) {
  Tile& tile = checked(index);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.data[row], static_cast<const uint8_t*>(from) + row * stride, tile.row_bytes);
  }
}

void tilestored(int index, void* to, ptrdiff_t stride) {
  const Tile& tile = checked(index);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<uint8_t*>(to) + row * stride, tile.data[row], tile.row_bytes);
  }
}

// The even and the odd products are summed apart. Subnormal inputs and results count as zero.
void tdpbf16ps(int sums, int left, int right) {
  multiply(sums, left, right, [](Tile& c, const Tile& a, const Tile& b, int m, int n) {
    float even = 0, odd = 0;
    for (int k = 0; k < b.rows; ++k) {
      even = flushed(std::fma(bf16_at(a, m, 2 * k), bf16_at(b, k, 2 * n), even));
      odd = flushed(std::fma(bf16_at(a, m, 2 * k + 1), bf16_at(b, k, 2 * n + 1), odd));
    }
    c.set(m, n, flushed(flushed(c.get<float>(m, n)) + flushed(even + odd)));
  });
}

void tdpbssd(int sums, int left, int right) { multiply_bytes<int8_t>(sums, left, right); }
void tdpbsud(int sums, int left, int right) { multiply_bytes<uint8_t>(sums, left, right); }

}  // namespace tokenmill::model
