// The fields of attention, and what its masks let each token of a batch see.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/operations.h"

namespace tokenmill::attention {

enum class MaskKind { causal, bidirectional, cross, chunk, indices, spans };

// Writes the batch's keys and values to the cache, then attends over it. Either half may be absent.
struct Attention {
  HeadShape shape;
  int kv_heads;
  int sharing;  // query heads for each key-value head
  float scale;
  MaskKind mask;
  int window;  // or 0
  int sinks;
  float softcap;  // or 0
  Rows queries;
  Rows keys;
  Rows values;
  IntegerRows indices;
  Rows out;
  std::vector<float> slopes;           // of each head
  std::vector<float> distance_biases;  // [head][from the furthest back to the furthest ahead]
  int distances;                       // of each head in `distance_biases`
  Vector sink_logits;
  CacheFormat cache_format;
  bool has_records;  // kernels/attention_layout.h describes the two layouts.
  int token_bytes;   // of one head in the cache
  StateLayer cache;  // It has no data if nothing is kept beyond the batch.

  int heads() const { return kv_heads * sharing; }
  // Bytes that one head takes in one page.
  size_t head_share() const { return size_t(kPageTokens) * token_bytes; }
};

struct Range {
  int begin;
  int end;
};

// Without a lasting cache a span has several pages: whole tiles of queries for every kernel.
constexpr int kUncachedSpanTokens = 3 * kPageTokens;

// Consecutive tokens of one sequence that fall in the same page, or the same few.
struct Span {
  const int32_t* pages;
  int first_row;
  int first_position;
  int tokens;
  int source_length;
  int length;  // of the whole sequence
  // What the span attends to is computed in pieces: the sinks, if any, then segments.
  int first_segment = 0;
  int pieces = 0;
  // With the mask `indices`, a span is one token that sees these places. Its ranges and segments
  // then count within this list.
  std::span<const int32_t> chosen = {};
  // With the mask `spans`, the ids of the sequence's tokens from the first of these to the batch's
  // last. Negative ones are an image's rows.
  const int32_t* ids = nullptr;
  int last_end = 0;  // of the places that the last token sees
};

// The end of the places that a token sees under the mask `spans`.
inline int span_end(const Span& span, int token) {
  if (span.ids[token] >= 0) return span.first_position + token + 1;
  while (token < span.tokens && span.ids[token] < 0) ++token;
  return token == span.tokens ? span.last_end : span.first_position + token;
}

inline void find_last_end(Span& span, const int32_t* ids) {
  int count = span.tokens;
  if (ids[count - 1] < 0) {
    while (span.first_position + count < span.length && ids[count] < 0) ++count;
  }
  span.ids = ids;
  span.last_end = span.first_position + count;
}

inline Range visible(const Attention& op, const Span& span, int token) {
  const int end = span.first_position + token + 1;
  switch (op.mask) {
    case MaskKind::causal:
      return {std::max(span.source_length, op.window ? end - op.window : 0), end};
    case MaskKind::bidirectional:
      if (op.window == 0) return {0, span.length};
      return {std::max(0, end - op.window), std::min(span.length, end - 1 + op.window)};
    case MaskKind::cross:
      return {0, span.source_length};
    case MaskKind::chunk:
      return {std::max(span.source_length, (end - 1) / op.window * op.window), end};
    case MaskKind::indices:
      return {0, static_cast<int>(span.chosen.size())};
    case MaskKind::spans:
      return {std::max(span.source_length, op.window ? end - op.window : 0), span_end(span, token)};
  }
  __builtin_unreachable();
}

inline void count_pieces(const Attention& op, Span& span) {
  span.first_segment = visible(op, span, 0).begin / kSegmentTokens;
  const int end = std::max(1, visible(op, span, span.tokens - 1).end);
  span.pieces = (op.sinks > 0) + ceil_div(end, kSegmentTokens) - span.first_segment;
}

inline std::vector<Span> spans_of(const Attention& op, const Batch& batch,
                                  const int32_t* own_pages) {
  const int most_tokens = op.indices.data ? 1 : own_pages ? kUncachedSpanTokens : kPageTokens;
  std::vector<Span> spans;
  for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
    const int32_t* pages = own_pages ? own_pages : batch.block_tables[op.cache.group][sequence];
    const int source = batch.source_lens.empty() ? 0 : batch.source_lens[sequence];
    int position = batch.past_lens[sequence];
    const int length = position + batch.rows_of(sequence);
    for (int row = batch.row_starts[sequence]; position < length;) {
      const int tokens = std::min(most_tokens - position % most_tokens, length - position);
      Span& span = spans.emplace_back(Span{pages, row, position, tokens, source, length});
      if (op.mask == MaskKind::spans) find_last_end(span, &batch.tokens[row]);
      count_pieces(op, span);
      row += tokens;
      position += tokens;
    }
    if (own_pages) own_pages += ceil_div(length, kPageTokens);
  }
  return spans;
}

// The spans of the batch's output rows alone. Their `first_row` counts those.
inline std::vector<Span> output_spans_of(const Attention& op, const Batch& batch) {
  std::vector<Span> spans;
  for (int index = 0; index < batch.count(RowSet::outputs); ++index) {
    const int row = batch.out_rows[index];
    const int sequence = static_cast<int>(std::ranges::upper_bound(batch.row_starts, row) -
                                          batch.row_starts.begin() - 1);
    const int past = batch.past_lens[sequence], token = row - batch.row_starts[sequence];
    const bool follows = index > 0 && batch.out_rows[index - 1] == row - 1 && token > 0;
    if (follows && (past + token) % kPageTokens != 0) {
      ++spans.back().tokens;
    } else {
      const int source = batch.source_lens.empty() ? 0 : batch.source_lens[sequence];
      spans.push_back({batch.block_tables[op.cache.group][sequence], index, past + token, 1, source,
                       past + batch.rows_of(sequence)});
    }
  }
  for (Span& span : spans) count_pieces(op, span);
  return spans;
}

// Lists in `room` the span's indices that it may see, each once and in rising order. Any others
// could lie outside its pages.
inline void choose_places(const Attention& op, Span& span, int32_t* room) {
  const int32_t* given = op.indices[span.first_row];
  int32_t* end = std::copy_if(given, given + op.indices.width, room, [&](int place) {
    return place >= span.source_length && place <= span.first_position;
  });
  if (!std::is_sorted(room, end)) std::sort(room, end);
  span.chosen = {room, std::unique(room, end)};
  count_pieces(op, span);
}

// A span of one token for each of the batch's extra pages. It serves only to write that page.
inline std::vector<Span> extra_spans_of(const Batch& batch, int state_group) {
  const BlockTable& extra = batch.extra_pages[state_group];
  std::vector<Span> spans;
  for (int sequence = 0; sequence < batch.sequences(); ++sequence) {
    for (int token = 0; token < batch.rows_of(sequence); ++token) {
      const int row = batch.row_starts[sequence] + token;
      const int slot = (batch.past_lens[sequence] + token) % kPageTokens;
      for (const int32_t& page : std::span(extra[row], extra.columns)) {
        if (page >= 0) spans.push_back({&page, row, slot, 1, 0, 0});
      }
    }
  }
  return spans;
}

}  // namespace tokenmill::attention
