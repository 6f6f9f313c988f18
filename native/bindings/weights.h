// Binds what packs weights, and what watches and pages their mapped file.
#pragma once

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "bindings/arrays.h"
#include "runtime/bit_shuffle.h"
#include "runtime/expert_pager.h"
#include "runtime/mapped_file.h"

namespace tokenmill {

// Keeps the memory mapped.
struct BoundMappedFile {
  BoundMappedFile(Bytes mapping, platform::Handle handle, std::string name)
      : mapping(mapping), file({mapping.data(), mapping.size()}, handle, std::move(name)) {}

  Bytes mapping;
  MappedFile file;
};

// `stored` is [row][byte] and `out` is [tile][byte], each for a whole number of stretches.
inline bool pack_tiles(const BitShuffle& shuffle, StridedArray<const uint8_t> stored,
                       StridedArray<uint8_t> out) {
  require_plain_rows(stored);
  require_plain_rows(out);
  const int rows = static_cast<int>(stored.shape(0)), tiles = static_cast<int>(out.shape(0));
  const size_t stretches = stored.shape(1) / shuffle.stored_bytes();
  require(stored.shape(1) == stretches * shuffle.stored_bytes() &&
              out.shape(1) == stretches * shuffle.tile_bytes() &&
              tiles == 2 * ceil_div(rows, kPanelRows),
          "the stored rows and the tiles do not fit each other");
  nb::gil_scoped_release release;
  bool is_finite = true;
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = std::min(tile * kTileRows, rows);
    is_finite &= shuffle.pack_tile(stored.data() + std::min(first, rows - 1) * stored.stride(0),
                                   stored.stride(0), rows - first, static_cast<int>(stretches),
                                   out.data() + tile * out.stride(0));
  }
  return is_finite;
}

inline void bind_weights(nb::module_& module) {
  using Table = Dense<const uint32_t, 2>;
  nb::class_<BitShuffle>(module, "BitShuffle")
      .def(
          "__init__",
          [](BitShuffle* self, int stored_bytes, Table lines, Table terms) {
            new (self) BitShuffle(stored_bytes, structs_of<BitShuffle::Line>(lines),
                                  structs_of<BitShuffle::Term>(terms));
          },
          nb::arg("stored_bytes"), nb::arg("lines"), nb::arg("terms"))
      .def_prop_ro("stored_bytes", &BitShuffle::stored_bytes)
      .def_prop_ro("tile_bytes", &BitShuffle::tile_bytes)
      .def("pack", pack_tiles, nb::arg("stored").noconvert(), nb::arg("out").noconvert());

  nb::class_<BoundMappedFile>(module, "MappedFile")
      .def(nb::init<Bytes, int, std::string>(), nb::arg("mapping").noconvert(), nb::arg("handle"),
           nb::arg("name"));

  nb::class_<ExpertPager>(module, "ExpertPager")
      .def(
          "__init__",
          [](ExpertPager* self, const BoundMappedFile& mapped, Dense<const uint64_t, 2> ranges,
             size_t most_bytes, size_t most_cached_bytes, std::function<void(int)> verify) {
            new (self) ExpertPager(mapped.file, structs_of<ExpertPager::Range>(ranges), most_bytes,
                                   most_cached_bytes, std::move(verify));
          },
          nb::arg("file"), nb::arg("ranges"), nb::arg("most_bytes"), nb::arg("most_cached_bytes"),
          nb::arg("verify"), nb::keep_alive<1, 2>())
      .def_prop_ro("resident_bytes", &ExpertPager::resident_bytes)
      .def_prop_ro("fetched_bytes", &ExpertPager::fetched_bytes);
}

}  // namespace tokenmill
