#include "runtime/state.h"

#include <cstring>

#include "runtime/device.h"

namespace tokenmill {
namespace {

// backends/cpu/state.py makes the same choice, and gives the reason. WebAssembly also lacks half
// floats.
#if defined(__x86_64__) || defined(__wasm__)
constexpr CacheFormat kAutomaticFormat = CacheFormat::q16;
#else
constexpr CacheFormat kAutomaticFormat = CacheFormat::f16;
#endif

// A window's pages are reused in a ring, which must hold a chunk and all that the chunk sees.
int pages_of_one_sequence(int window, int sink_pages, const Capacity& capacity) {
  const int all = ceil_div(capacity.context_tokens, kPageTokens);
  if (window == 0) return all;
  return std::min(all, sink_pages + ceil_div(window + capacity.chunk_tokens, kPageTokens) + 1);
}

}  // namespace

CacheFormat read_cache_format(Record& record, std::string_view field) {
  if (record.text(field) == "auto") return kAutomaticFormat;
  return record.choice<CacheFormat>(field, {"f16", "q16", "q8", "q4"});
}

StateGroup::StateGroup(int index, Record& record)
    : is_recurrent(record.flag("recurrent")),
      format(read_cache_format(record, "format")),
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

StateGroup::StateGroup(int index, Record& record, Capacity& capacity)
    : is_recurrent(record.flag("recurrent")),
      format(read_cache_format(record, "format")),
      window(record.integer("window")),
      sink_pages(ceil_div(record.integer("sinks"), kPageTokens)),
      pages(is_recurrent ? 1 : pages_of_one_sequence(window, sink_pages, capacity)),
      index_(index),
      page_bytes_(0),
      memory_(0, 0),
      capacity_(&capacity) {}

StateLayer StateGroup::own_layer(int number, size_t bytes) {
  // An odd number of cache lines spreads one head's pages over the sets of the processor's cache.
  const uint64_t stride = ((uint64_t(bytes) + 63) / 64 | 1) * 64;
  if (!own_layers_.contains(number)) {
    require(stride <= PTRDIFF_MAX, "a layer cannot have pages of ", bytes, " bytes");
    capacity_->take(pages, stride);
    own_layers_.emplace(number, OwnLayer{bytes, Memory(pages, stride)});
  }
  const OwnLayer& own = own_layers_.at(number);
  require(own.bytes == bytes, "the layer needs ", bytes, " bytes of a page, not ", own.bytes);
  return {index_, own.memory.data(), ptrdiff_t(stride)};
}

StateLayer StateGroup::layer(int number, size_t bytes) {
  if (capacity_) return own_layer(number, bytes);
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
