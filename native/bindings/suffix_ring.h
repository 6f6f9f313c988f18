#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "runtime/suffix_ring.h"

namespace tokenmill {

// Keeps the arrays alive.
struct BoundSuffixRing : SuffixRing {
  BoundSuffixRing(Dense<int64_t> owners, Dense<int32_t> links)
      : SuffixRing({owners.data(), owners.size()}, {links.data(), links.size()}),
        owners(owners),
        links(links) {}

  Dense<int64_t> owners;
  Dense<int32_t> links;
};

inline void bind_suffix_ring(nb::module_& module) {
  nb::class_<BoundSuffixRing>(module, "SuffixRing")
      .def(nb::init<Dense<int64_t>, Dense<int32_t>>(), nb::arg("owners").noconvert(),
           nb::arg("links").noconvert())
      .def("add", &SuffixRing::add)
      .def("search", &SuffixRing::search)
      .def("search_after", &SuffixRing::search_after)
      .def("following", &SuffixRing::following);
}

}  // namespace tokenmill
