// What the host passes to the Hopper kernels.
#pragma once

#include "core/problem.hpp"
#include "kernels/common/params.hpp"
#include "kernels/hopper/fp8_scales.hpp"
#include "kernels/hopper/key_walk.hpp"
#include "kernels/hopper/tickets.hpp"

namespace swath::hopper {

// A tensor map that ends wherever a sequence does, so that TMA gives zeros past it and never another's rows.
//
// Its axes are (column, head, row, low, high). Position i is row `rows - length + i`, which is out of bounds from
// i = length on. The last two axes then add whatever offset, modulo 2^64, makes that the right address. Moving the
// base instead does not work: a load faults on a base that is not mapped.
struct alignas(64) RowMap {
  static constexpr i32 kLowShift = 4, kHighShift = 34;  // their strides are 2 to these powers
  static constexpr u64 kOffsetExtent = 1 << 30;

  u64 descriptor[16];
  u64 row_bytes, batch_bytes;
  i32 rows;
};

struct TicketCounter {
  u32 drawn;
  u32 sequences;  // in the table
};

struct WorkList {
  Grain grain;
  u32 heads;  // key-value heads
  i32 batch;
  Sequence uniform;        // where there is no table
  bool reads_lengths;      // for a ragged batch that is brief
  Sequence* table;         // of a ragged batch that is not brief, longest first
  TicketCounter* counter;  // null where blocks take tickets in turn
  Sequences queries, keys;
};

// Arrays in the workspace are [head][row], where rows run through the whole batch.
struct FlatRows {
  u32 rows_per_head;
  u32 rows_per_batch;  // 0 when packed

  constexpr u32 index(i32 batch, i32 head, i32 row) const {
    return head * rows_per_head + batch * rows_per_batch + row;
  }
};

// What the backward pass knows of a query row; bulk copies need it to be 16 bytes.
struct alignas(16) RowRecord {
  u32 words[4];
};

struct RowArrays : FlatRows {
  RowRecord* records;
  RowRecord* zeros;  // a tile of them, for rows past a sequence's end
  u32* turns;        // at a tile's first row: how many key tiles have added to its dQ
  float* sums;       // dQ so far, head_dim a row

  constexpr const RowRecord& record(bool exists, i32 batch, i32 head, i32 row) const {
    return exists ? records[index(batch, head, row)] : zeros[0];
  }
};

// Only where items of keys are split into parts.
struct KeyArrays : FlatRows {
  u32* turns;   // two a row
  float* sums;  // a row of dK, then one of dV
};

// Room for each block's sums of 8-bit products, where one can pass kTerms.
struct Carried {
  static constexpr i32 kTerms = 1 << 17, kColumns = 512;

  static constexpr i64 floats(u32 blocks) { return i64{blocks} * kUnitRows * kColumns; }

  float* sums;
};

// Written by TileMap. A sequence's entries start at its first row's tile, and each sequence has one to spare.
struct TileTables {
  QueryTile* query_tiles;
  Range* visits;  // the query tiles of each key tile
  u32 query_rows_per_batch, key_rows_per_batch;

  static constexpr u32 entry(u32 flat_row, i32 batch) { return flat_row / kUnitRows + batch; }
  constexpr QueryTile* query_tiles_at(i32 batch, i32 start) const {
    return query_tiles + entry(batch * query_rows_per_batch + start, batch);
  }
  constexpr Range* visits_at(i32 batch, i32 start) const {
    return visits + entry(batch * key_rows_per_batch + start, batch);
  }
};

// The float32 results of a forward pass that is split over keys: contiguous tensors, one after another for each part.
// With one part, the statistics are the caller's and `out` is not used.
struct Partials {
  u32 parts, rows;  // the rows of all heads and sequences
  View out, lse, row_max;
};

struct Pages {
  View table;
  i32 count, size;
};

struct RangeViews {
  View key_range;
  View mask_hull;   // (batch, -, position, 0 or 1)
  View mask_tiles;  // (batch, key-value head, query tile, word), a bit for each 64 keys
};

struct ScoreArguments {
  float scale, inverse_scale, softcap, inverse_softcap;
  float keep_scale;  // 1 / (1 - dropout_p)
  u32 drop_threshold;
  View bias, mask, alibi_slopes, sinks, dropout_seed;
  RangeViews ranges;
  Fp8Scales fp8;
};

// What a RowRecord is made from, besides O and dO.
struct RecordSources {
  View lse, d_lse;
  View delta;  // optional; written
};

// Of all the kernels that use the tensor cores.
struct Arguments {
  RowMap q, k, v, out_map, d_out;
  Band band;
  WorkList work;
  ScoreArguments scores;
  RecordSources statistics;
  View out;
  Partials partials;
  Pages pages;

  RowArrays rows;
  KeyArrays key_rows;
  Carried carried;
  TileTables tables;
  View d_q, d_k, d_v, d_bias;
  ScoreShape bias_shape;
};

struct ScheduleArguments {
  static constexpr i32 kThreads = 1024;

  Band band;
  WorkList lists[2];  // one a block
  // Wrong starts could make sequences share entries of TileTables, so those that are out of order are left out.
  bool needs_order;
};

struct StatisticsArguments {
  static constexpr i32 kThreads = 256, kPasses = 4;
  static constexpr i32 rows_per_block(i32 v_dim) { return kThreads / lanes_per_row(v_dim) * kPasses; }

  View out, d_out;
  RecordSources statistics;
  RowArrays rows;
  i32 heads;
  ScoreArguments scores;
  TicketCounter* counters[2];

  // Only in FP8.
  u32 query_blocks;
  View v;
  FlatRows key_rows;
  i32 batch;
  Sequences queries, keys;
  Extremes* extremes;
};

struct MaskArguments {
  static constexpr i32 kThreads = 256;
  static constexpr i32 words(const ScoreShape& mask) { return ceil_div(mask.keys, 32 * kUnitRows); }

  View mask;
  ScoreShape shape;
  i32 group;  // of the mask's heads
  Range* hulls;
  u32* tiles;
};

struct TileMapArguments {
  static constexpr i32 kThreads = 1024;

  Band band;
  RangeViews ranges;
  TileTables tables;
  WorkList work;
};

struct MergeArguments {
  static constexpr i32 kThreads = 128;

  Partials partials;
  gpu::Extents extents;
  View out, lse, row_max;
};

}  // namespace swath::hopper
