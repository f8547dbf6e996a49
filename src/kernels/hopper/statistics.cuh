// The backward pass's first kernel: writes each query row's record, and clears the counters. In FP8 it also finds the
// Extremes, with further blocks for V.
#pragma once

#include "kernels/hopper/row_record.cuh"

namespace swath::hopper {

// Eight neighbours in a row.
template <DType kType>
struct Octet {
  Choice<is_fp8(kType), uint2, uint4> words{};

  SWATH_INLINE void load(const View& view, u32 batch, u32 head, u32 row, u32 column, bool used_again) {
    using Element = Choice<is_fp8(kType), char, short>;
    const auto* source = reinterpret_cast<const decltype(words)*>(view.at<Element>(batch, head, row, column));
    words = used_again ? __ldg(source) : __ldcs(source);
  }
  SWATH_INLINE float2 pair(i32 n) const {
    if constexpr (is_fp8(kType)) {
      return unpack<kType>((n < 2 ? words.x : words.y) >> n % 2 * 16);
    } else {
      return unpack<kType>(n == 0 ? words.x : n == 1 ? words.y : n == 2 ? words.z : words.w);
    }
  }
};

// Rows of padding get records too. Nothing reads those.
template <Operation kOp, KeyTiling kTiling>
class Statistics {
 public:
  using Parameters = StatisticsArguments;

  static SWATH_INLINE void run(const Parameters& args) {
    let_next_kernel_start();
    // Backwards, so that the rows which the next kernel starts with are still in L2.
    const u32 block = gridDim.x - 1 - blockIdx.x, thread = threadIdx.x;
    if (!kOp.is_fp8() || block < args.query_blocks) {
      make_records(args, Rows(args.rows, block, args.heads));
    } else if constexpr (kOp.is_fp8()) {
      measure_values(args, Rows(args.key_rows, block - args.query_blocks, args.heads / args.scores.fp8.group));
    }

    if (blockIdx.x != 0) return;
    if (thread < kUnitRows) args.rows.zeros[thread] = {};
    if (thread < 2 && args.counters[thread] != nullptr) args.counters[thread]->drawn = 0;
    wait_for_previous_kernel();  // on behalf of the next, which waits for this one alone
  }

 private:
  static constexpr u32 kLanes = lanes_per_row(kOp.v_dim), kPasses = Parameters::kPasses;

  // kLanes lanes read kPasses rows together, and lane n then has row n to itself.
  struct Rows {
    struct Row {
      u32 batch, index;
    };

    const FlatRows& all;
    u32 head, first, lane = threadIdx.x % kLanes;

    SWATH_INLINE Rows(const FlatRows& rows, u32 block, u32 heads)
        : all(rows),
          head(block % heads),
          first(block / heads * Parameters::rows_per_block(kOp.v_dim) + threadIdx.x / kLanes * kPasses) {}

    SWATH_INLINE Row row(u32 pass) const {
      const u32 batch = all.rows_per_batch == 0 ? 0 : (first + pass) / all.rows_per_batch;
      return {batch, first + pass - batch * all.rows_per_batch};
    }
    SWATH_INLINE bool has_own() const { return lane < kPasses && first + lane < all.rows_per_head; }

    // Calls visit(pass, batch, row, column) for this lane's part of each row.
    template <class Visit>
    SWATH_INLINE void for_each(Visit visit) const {
      SWATH_UNROLL
      for (u32 pass = 0; pass < kPasses; ++pass) {
        if (first + pass >= all.rows_per_head || lane * 8 >= kOp.v_dim) continue;
        const Row at = row(pass);
        visit(pass, at.batch, at.index, lane * 8);
      }
    }

    // Of the lane's own row.
    template <class Left, class Right>
    SWATH_INLINE float dot(const Left* left, const Right* right) const {
      float own = 0;
      SWATH_UNROLL
      for (u32 pass = 0; pass < kPasses; ++pass) {
        float total = 0;
        SWATH_UNROLL
        for (i32 n = 0; n < 4; ++n) {
          const float2 x = left[pass].pair(n), y = right[pass].pair(n);
          total = fmaf(x.y, y.y, fmaf(x.x, y.x, total));
        }
        SWATH_UNROLL
        for (u32 distance = 1; distance < kLanes; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);
        if (lane == pass) own = total;
      }
      return own;
    }
    // The sequence that it is in, or -1 for padding.
    SWATH_INLINE i32 sequence(const Sequences& side, i32 count) const {
      if (!has_own()) return -1;
      const auto [batch, index] = row(lane);
      const gpu::RowPlace place = gpu::place_of(side, count, batch, index);
      return place.is_live() ? place.sequence : -1;
    }
  };

  static SWATH_INLINE void make_records(const Parameters& args, const Rows& rows) {
    Octet<kOp.dtype> out[kPasses];
    Octet<kOp.d_out_dtype> d_out[kPasses];
    rows.for_each([&](u32 pass, u32 batch, u32 row, u32 column) {
      out[pass].load(args.out, batch, rows.head, row, column, false);
      d_out[pass].load(args.d_out, batch, rows.head, row, column, true);
    });
    const auto own = rows.row(rows.lane);
    const u32 index = args.rows.index(own.batch, rows.head, own.index);
    RecordMaker<kOp> maker;
    if (rows.has_own()) maker.fetch(args.statistics, own.batch, rows.head, own.index);
    if constexpr (kOp.is_fp8()) {
      const Fp8Scales& scales = args.scores.fp8;
      const i32 sequence = rows.sequence(args.queries, args.batch);
      const float total = rows.dot(out, d_out), squared = rows.dot(d_out, d_out);
      const float true_total = sequence < 0 ? 0 : total * scale_at(scales.d_out, sequence, rows.head);
      raise(args, sequence, rows.head, &Extremes::squared_d_out, squared);
      raise(args, sequence, rows.head, &Extremes::delta, maker.delta(true_total));
      if (sequence < 0) return;

      if constexpr (kTiling.folds_statistics) {
        maker.written(maker.delta(true_total));
        args.rows.records[index] =
            FoldedRecord::make(maker.lse(), maker.delta(total) / scales.of_keys(scales.v, sequence, rows.head),
                               1 / scales.logit(args.scores.scale, false, sequence, rows.head));
      } else {
        args.rows.records[index] = maker.plain(true_total);
      }
    } else {
      const float total = rows.dot(out, d_out);
      if (!rows.has_own()) return;
      args.rows.records[index] =
          kTiling.folds_statistics ? maker.folded(total, args.scores.inverse_scale) : maker.plain(total);
      if constexpr (kTiling.ordered()) args.rows.turns[index] = 0;
    }
  }

  static SWATH_INLINE void measure_values(const Parameters& args, const Rows& rows) {
    Octet<DType::e4m3> values[kPasses];
    rows.for_each([&](u32 pass, u32 batch, u32 row, u32 column) {
      values[pass].load(args.v, batch, rows.head, row, column, true);
    });
    const i32 sequence = rows.sequence(args.keys, args.batch);
    raise(args, sequence, rows.head * args.scores.fp8.group, &Extremes::squared_v, rows.dot(values, values));
  }

  // For a whole warp. One lane speaks for those of the last sequence, and most find that they have nothing to add.
  static SWATH_INLINE void raise(const Parameters& args, i32 sequence, i32 head, u32 Extremes::* which, float value) {
    const u32 own = __float_as_uint(value) & 0x7fffffff;
    const bool in_last = sequence == __reduce_max_sync(kAllLanes, sequence);
    const u32 of_last = __reduce_max_sync(kAllLanes, in_last ? own : 0);
    const bool speaks = __ffs(__ballot_sync(kAllLanes, in_last && own == of_last)) - 1 == lane_index();
    if (sequence < 0 || (in_last && !speaks)) return;
    u32& greatest = args.extremes[i64{sequence} * args.heads + head].*which;
    if (own > __ldcg(&greatest)) atomicMax(&greatest, own);
  }
};

}  // namespace swath::hopper
