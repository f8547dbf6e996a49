// Fills the table of HeadScales from the extremes that the statistics found. A thread has a sequence's group of heads.
#pragma once

#include "kernels/hopper/arguments.hpp"
#include "kernels/tile/math.cuh"

namespace swath::hopper {

template <Operation kOp, KeyTiling kTiling>
class HeadScaling {
 public:
  using Parameters = StatisticsArguments;

  static SWATH_INLINE void run(const Parameters& args) {
    tile::let_next_kernel_start();
    tile::wait_for_previous_kernel();
    const ScoreArguments& scores = args.scores;
    const Fp8Scales& given = scores.fp8;
    const i64 index = (i64{blockIdx.x} * Parameters::kThreads + threadIdx.x) * given.group;
    const i32 batch = index / given.heads, first = index % given.heads, end = first + given.group;
    if (batch >= args.batch) return;

    const Extremes* extremes = args.extremes + i64{batch} * given.heads;
    const auto d_weight = [&](i32 head) {
      return scale_at(given.d_out, batch, head) * given.of_keys(given.v, batch, head) * scores.keep_scale;
    };
    const auto bound = [&](i32 head) {
      const float longest_v = sqrtf(__uint_as_float(extremes[first].squared_v));
      const float longest_d_out = sqrtf(__uint_as_float(extremes[head].squared_d_out));
      return power_of_two_above(longest_d_out * longest_v * d_weight(head) + __uint_as_float(extremes[head].delta));
    };
    // A head of zeros may come with any scale, which must not push the others out of range.
    const auto d_out_scale = [&](i32 head) {
      return scale_at(given.d_out, batch, head) * (extremes[head].squared_d_out != 0 ? 1.0f : 0.0f);
    };
    float top_d_out = kSmallest, top_term = kSmallest;
    for (i32 head = first; head < end; ++head) {
      top_d_out = fmaxf(top_d_out, d_out_scale(head));
      top_term = fmaxf(top_term, bound(head) * scale_at(given.q, batch, head));
    }
    for (i32 head = first; head < end; ++head) {
      const float most = bound(head), fitted = most == 0 ? 0 : kTop / most;
      const float share = most * scale_at(given.q, batch, head) / top_term;
      const float weight = d_out_scale(head) / top_d_out * kTop;
      given.table[index + head - first] = {
          .logit = given.logit(scores.scale, kOp.scales_first, batch, head),
          .d_weight = d_weight(head),
          .weight = kTiling.folds_statistics ? tile::fast_log2(weight) : weight,
          .key_d_score = fitted * share *
                         (!kTiling.folds_statistics ? 1.0f
                          : weight < kSmallest      ? 0.0f
                                                    : d_weight(head) / weight),
          .query_d_score = kTiling.folds_statistics ? tile::fast_log2(fitted * d_weight(head)) : fitted,
          .d_q = scores.scale * given.of_keys(given.k, batch, head) * (most / kTop),
          .d_k = scores.scale * (top_term / kTop),
          .d_v = scores.keep_scale * (top_d_out / kTop)};
    }
  }

 private:
  static constexpr float kTop = 0x1p15f, kSmallest = 0x1p-126f;

  // So that the rounding of dS does not depend on the bound. Keeps 0 and NaN, and can be divided into kTop.
  static SWATH_INLINE float power_of_two_above(float x) {
    return x > 0 ? __uint_as_float((__float_as_uint(fmaxf(x, 0x1p-100f)) + 0x7fffff) & 0x7f800000) : x;
  }
};

}  // namespace swath::hopper
