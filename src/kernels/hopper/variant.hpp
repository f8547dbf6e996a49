// What a Hopper kernel is compiled for. Lengths, strides, the scale and the exact band are run-time values.
#pragma once

#include "semantics/score.hpp"
#include "semantics/view.hpp"

namespace swath::hopper {

inline constexpr i32 kSharedBytes = 232448;
inline constexpr i32 kUnitRows = 64;  // the queries, or keys, that one warpgroup takes at a time

// A band up to this wide is mostly edge, so tiles and walks are fitted to it.
inline constexpr i32 kNarrowBand = 640;

// How many lanes it takes to cover a row, 16 bytes each.
constexpr i32 lanes_per_row(i32 columns) { return columns <= 64 ? 8 : columns <= 128 ? 16 : 32; }

struct Operation {
  DType dtype;          // of the results
  i32 head_dim, v_dim;  // multiples of 8
  Features features;
  DType bias_dtype;
  bool scales_first;  // logits are formed before the softmax, instead of scaling inside the exponent
  bool keeps_max;
  DType d_out_dtype;    // of the backward pass
  bool slopes_one_way;  // ALiBi meets no key past the diagonal, so it is a term for the row plus one for the column

  constexpr bool has(Features any) const { return (features & any) != 0; }
  constexpr bool is_fp8() const { return has(kFp8); }
  constexpr DType input_dtype() const { return is_fp8() ? DType::e4m3 : dtype; }
  // Of P and dS in the backward pass, which span more binades than E4M3 has.
  constexpr DType d_score_dtype() const { return is_fp8() ? DType::e5m2 : dtype; }
  constexpr bool has_ranges() const { return has(kKeyRange | kMask); }
  // Tiles start at multiples of their size, instead of at the first key that is seen.
  constexpr bool anchors_tiles() const { return has(kPages | kBatchInvariant | kMask); }
  // Wider heads leave no room in shared memory, and hide more of the time that reading it takes. With a mask, the next
  // tile is not known in time.
  constexpr bool stages_bias() const {
    return has(kBias) && !has(kFp8 | kMask) && bias_dtype != DType::float32 && key_width() + value_width() == 128;
  }
  constexpr i32 key_width() const { return round_up(head_dim, 64); }
  constexpr i32 value_width() const { return round_up(v_dim, 64); }
  // The columns of a sum that is this wide, where 96 saves a quarter of the work.
  static constexpr i32 summed(i32 dim) { return dim > 64 && dim <= 96 ? 96 : round_up(dim, 64); }
  // The columns of a Tile that holds this many of an input's.
  constexpr i32 stored(i32 width) const { return is_fp8() ? round_up(width / 2, 64) : width; }
};

// Of the kernel for a bias's gradient. Each worker has 64 queries, and they share some blocks of 64 keys. It runs at
// the speed of L2, so the tile is as large as the registers allow.
struct BiasTiling {
  i32 workers, blocks;

  constexpr explicit BiasTiling(const Operation& op) {
    const i32 width = op.key_width() + op.value_width();
    blocks = op.stages_bias() && op.features == kBias ? 3 : 1;
    workers = width > 256 ? 1 : width > 128 || blocks > 1 ? 2 : 3;
  }
  constexpr i32 queries() const { return workers * kUnitRows; }
  constexpr i32 keys() const { return blocks * kUnitRows; }
};

// Of the kernels that keep queries in place while keys stream past. A unit is 64 rows: some positions of `heads` heads.
struct QueryTiling {
  i32 workers;  // warpgroups, one unit each
  i32 heads;
  i32 keys;                                    // in a tile
  i32 query_stages, key_stages, value_stages;  // in FP8, V comes with K, and the last counts transposed tiles
  bool holds_query;                            // in registers
  bool lockstep;  // two workers walk the same tiles, taking turns; otherwise each skips what it cannot see
  bool chained;   // a unit's last product and its epilogue overlap the next unit's first step

  bool overlaps;          // a tile's products run under its neighbours' arithmetic, at the cost of registers
  bool stages_output;     // through shared memory and TMA
  bool folds_statistics;  // for dQ, as in the KeyTiling beside it

  // A warp's 16 rows are whole positions, or else the warpgroup stores as one.
  constexpr i32 positions_per_store() const { return (16 % heads == 0 ? 16 : kUnitRows) / heads; }
  constexpr i32 positions() const { return kUnitRows / heads; }
  constexpr i32 warpgroups() const { return workers + 1; }
};

// Who makes dQ, in the kernels that keep keys in place while queries stream past.
enum class QueryGradient : i32 {
  by_workers,     // each worker makes half of its columns
  by_third,       // a warpgroup of its own
  by_other_pass,  // a kernel that keeps queries in place
};

struct KeyTiling {
  QueryGradient d_q;
  i32 query_stages, key_stages;
  i32 sums;               // buffers, each with its own thread, that carry dQ to global memory
  i32 held_columns;       // of K and V, in registers
  bool folds_statistics;  // the tensor cores subtract lse and delta
  bool shares_keys;       // the workers have the same 64, one for dV and one for dK
  i32 transposed_stages;  // of Q and dO, in FP8

  constexpr bool ordered() const { return d_q != QueryGradient::by_other_pass; }
  // Workers that make dQ leave the loader no registers for it.
  constexpr bool can_read_lengths() const { return d_q != QueryGradient::by_workers; }
  constexpr i32 keys() const { return shares_keys ? kUnitRows : 2 * kUnitRows; }
  constexpr i32 warpgroups() const { return d_q == QueryGradient::by_third ? 4 : 3; }
};

}  // namespace swath::hopper
