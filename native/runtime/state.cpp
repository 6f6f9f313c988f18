#include "runtime/state.h"

#include <cstring>

namespace tokenmill {

StateGroup::StateGroup(int index, Record& record)
    : is_recurrent(record.flag("recurrent")),
      format(record.choice<CacheFormat>("format", {"f16", "q16", "q8", "q4"})),
      pages(record.integer("pages")),
      index_(index),
      page_bytes_(record.size("page_bytes")),
      layer_starts_(record.wide_integers("layer_starts")),
      layer_bytes_(record.wide_integers("layer_bytes")),
      memory_(pages, page_bytes_) {
  require(layer_starts_.size() == layer_bytes_.size(), "each layer needs a start and a size");
  require(page_bytes_ % sizeof(float) == 0, "a page must be aligned");
  for (size_t number = 0; number < layer_starts_.size(); ++number) {
    const size_t start = layer_starts_[number], bytes = layer_bytes_[number];
    require(start <= page_bytes_ && bytes <= page_bytes_ - start && start % sizeof(float) == 0,
            "layer ", number, " must be aligned and lie within its page");
  }
}

StateLayer StateGroup::layer(int number, size_t bytes) const {
  const size_t own_bytes = entry_of(layer_bytes_, number, "layer");
  require(own_bytes == bytes, "the layer needs ", bytes, " bytes of a page, not ", own_bytes);
  return {index_, memory_.data() + layer_starts_[number], ptrdiff_t(page_bytes_)};
}

std::span<uint8_t> StateGroup::page(int number) const {
  require_index(number, 0, pages, "page");
  return {memory_.data() + number * page_bytes_, page_bytes_};
}

void StateGroup::import_page(int number, std::span<const uint8_t> bytes) {
  require(bytes.size() == page_bytes_, "a page has ", page_bytes_, " bytes, not ", bytes.size());
  if (!bytes.empty()) std::memmove(page(number).data(), bytes.data(), bytes.size());
}

}  // namespace tokenmill
