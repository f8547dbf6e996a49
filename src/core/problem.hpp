// What a validated request comes to: a Problem, which decides the plan, and the Operands of one call.
#pragma once

#include "semantics/band.hpp"
#include "semantics/fp8.hpp"
#include "semantics/score.hpp"
#include "semantics/sequences.hpp"

namespace swath {

enum class Pass { forward, backward };

inline constexpr i32 kMaxHeadSize = 512;

// The query side or the key side of a batch.
struct Side {
  i32 heads = 0;
  i32 rows = 0;     // as Sequences::rows: of one sequence's slot, or of the whole buffer when packed
  i32 longest = 0;  // as Sequences::longest
  bool packed = false;
  bool has_lengths = false;
  bool summed = false;  // as Sequences::summed

  bool ragged() const { return packed || has_lengths; }
  bool operator==(const Side&) const = default;
};

// The extents of a bias or mask; 1 where it broadcasts.
struct ScoreShape {
  DType dtype = DType::absent;
  i32 batch = 0, heads = 0, queries = 0, keys = 0;

  bool operator==(const ScoreShape&) const = default;
};

// No pointers and no defaults left open, and the same for both passes.
struct Problem {
  DType dtype = DType::absent;  // of out and the gradients; of q, k, v and d_out too, unless it has kFp8
  i32 batch = 0;
  Side queries, keys;
  i32 head_dim = 0, v_dim = 0;
  Band band;  // does not depend on the lengths
  float scale = 0, softcap = 0;
  double dropout_p = 0;
  Features features = 0;
  ScoreShape bias, mask;
  i32 pages = 0, page_size = 0;
  bool deterministic = true;

  i32 group() const { return queries.heads / keys.heads; }
  DType input_dtype() const { return has(kFp8) ? DType::e4m3 : dtype; }
  bool has(Feature feature) const { return (features & feature) != 0; }
  bool operator==(const Problem&) const = default;
};

// Each view is indexed (batch, head, row, column). Rows are those of the tensor, so Span::start is added to a position,
// except in bias and mask, whose rows and columns are positions in the sequence.
struct Operands {
  Sequences queries, keys;
  View q, k, v;     // with pages, k and v are (page, head, slot, dim)
  View page_table;  // (batch, -, page)
  View bias, mask;
  View key_range;     // (batch, -, row, 0 or 1)
  View alibi_slopes;  // float32 (batch, head)
  View sinks;         // float32 (-, head)
  View dropout_seed;
  View out, lse, row_max;
  View max_logit;  // (-, head)
  View d_out, d_lse, d_q, d_k, d_v, d_bias, d_sinks;
  View q_scale, k_scale, v_scale, d_out_scale;  // with kFp8: float32 (batch, head); k's and v's count key heads
};

}  // namespace swath
