// How a unit of the forward pass ends: its statistics, and its output or its part of that.
#pragma once

#include "kernels/hopper/query_pipeline.cuh"

namespace swath::hopper {

template <Operation kOp, QueryTiling kTiling>
class UnitResults {
  using Pipeline = QueryPipeline<kOp, kTiling, false>;
  using Unit = Units<kOp, kTiling>;

 public:
  using Output = Accumulator<kOp.is_fp8() ? kOp.value_width() : Operation::summed(kOp.v_dim)>;

  SWATH_INLINE UnitResults(const Arguments& args, Pipeline& pipe, i32 worker)
      : args_(args), pipe_(pipe), worker_(worker) {}

  // Writes a unit's statistics, and gives what its output must be multiplied by. Even lanes work on the thread's
  // first row, and odd lanes on its second.
  template <class Softmax>
  SWATH_INLINE float finish_softmax(u32 item, const Softmax& softmax) const {
    const UnitNote& unit = pipe_.note(item, worker_);
    const i32 lane = thread_index() & 3, side = lane & 1;
    const auto own = [&](const auto& pair) { return side == 0 ? pair[0] : pair[1]; };
    const auto of_row = [&](const float (&shares)[2], auto combine) {
      const float pair = combine(own(shares), __shfl_xor_sync(kAllLanes, side == 0 ? shares[1] : shares[0], 1));
      return combine(pair, __shfl_xor_sync(kAllLanes, pair, 2));
    };
    const auto row = Unit::row_of_unit(unit, side);
    const float to_logit = kOp.scales_first ? 1.0f : logit_scale<kOp>(args_.scores, unit.batch, row.head);
    const float sum = of_row(softmax.sum, [](float a, float b) { return a + b; });
    float factor = sum == 0 ? 0 : fast_reciprocal(sum);
    float lse = fmaf(own(softmax.reference), to_logit, fast_log2(sum * Softmax::kUnlifted) * kLn2);
    if constexpr (kOp.has(kSinks))
      add_sink(unit.part == 0 ? __ldg(args_.scores.sinks.at<float>(0, row.head, 0)) : -kInfinity, lse, factor);
    if constexpr (kOp.has(kDropout)) factor *= args_.scores.keep_scale;
    if constexpr (kOp.is_fp8()) factor *= args_.scores.fp8.of_keys(args_.scores.fp8.v, unit.batch, row.head);

    const auto write = [&](const View& view, float value) {
      float* first_part = view.at<float>(unit.batch, row.head, unit.query_start + row.position);
      store_if(lane < 2 & row.exists, first_part + unit.part * args_.partials.rows, value);
    };
    write(args_.partials.lse, lse);
    if constexpr (kOp.keeps_max) {
      write(args_.partials.row_max, of_row(softmax.maximum, [](float a, float b) { return fmaxf(a, b); }) * to_logit);
    }
    return factor;
  }

  SWATH_INLINE void finish_unit(u32 item, Output& out, float factor) const {
    const bool even = thread_index() % 2 == 0;
    const float other = __shfl_xor_sync(kAllLanes, factor, 1);
    store_output(pipe_.note(item, worker_), out, {even ? factor : other, even ? other : factor});
    pipe_.note_ring.release(item);
  }

  SWATH_INLINE void finish_work() const {
    if constexpr (kTiling.stages_output) finish_bulk_reads();
  }

 private:
  SWATH_INLINE void store_output(const UnitNote& unit, Output& out, const float (&factors)[2]) const {
    if (args_.partials.parts > 1) {
      store_partial(unit, out, factors);
    } else if constexpr (kTiling.stages_output) {
      constexpr i32 kPositions = kTiling.positions_per_store();
      constexpr bool kByWarp = kPositions != kTiling.positions();
      const auto sync = [&] { kByWarp ? __syncwarp() : sync_warpgroup(worker_); };
      finish_bulk_reads();
      sync();
      stage_rows<kOp.dtype>(out, factors, pipe_.out[worker_]);
      sync();
      const i32 warp = uniform(thread_index() >> 5 & 3);
      Corner corner = unit.corner(args_.out_map);
      corner.z += warp * kPositions;
      if ((kByWarp || warp == 0) && elected()) store_tile(pipe_.out[worker_], warp * 16, &args_.out_map, corner);
      __syncwarp();
    } else {
      Unit::store_unit(args_.out, unit, out, factors, kOp.v_dim);
    }
  }

  SWATH_INLINE void store_partial(const UnitNote& unit, Output& out, const float (&factors)[2]) const {
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side) {
      const auto row = Unit::row_of_unit(unit, side);
      float* first =
          args_.partials.out.at<float>(unit.batch, row.head, unit.query_start + row.position, thread_column()) +
          unit.part * args_.partials.rows * kOp.v_dim;
      SWATH_UNROLL
      for (i32 i = 0; i < kOp.v_dim / 2; i += 4) {
        store_if(row.exists, first + column_of(i),
                 float2{out[i + 2 * side] * factors[side], out[i + 2 * side + 1] * factors[side]});
      }
    }
  }

  static SWATH_INLINE void add_sink(float sink, float& lse, float& factor) {
    const float smaller = sink == -kInfinity ? 0 : fast_exp2(-fabsf(lse - sink) * kLog2E);
    factor *= (lse >= sink ? 1.0f : smaller) * fast_reciprocal(1.0f + smaller);
    lse = fmaxf(lse, sink) + fast_log2(1.0f + smaller) * kLn2;
  }

  const Arguments& args_;
  Pipeline& pipe_;
  i32 worker_;
};

}  // namespace swath::hopper
