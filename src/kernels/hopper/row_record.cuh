// The two formats of a RowRecord, which holds a row's lse and delta = sum(dO * O) - d_lse.
#pragma once

#include "kernels/hopper/scores.cuh"
#include "kernels/tile/product.cuh"

namespace swath::hopper {

// Two floats.
template <Operation kOp>
struct PlainRecord {
  static SWATH_INLINE RowRecord make(float lse, float delta) {
    return {__float_as_uint(kOp.scales_first ? lse : lse * kLog2E), __float_as_uint(delta)};
  }
  // A bias may be so low that only its difference from lse can be scaled.
  static SWATH_INLINE float probability(float exponent_factor, float score, const RowRecord& row) {
    const float lse = __uint_as_float(row.words[0]);
    return fast_exp2(kOp.scales_first ? (score - lse) * kLog2E : fmaf(score, exponent_factor, -lse));
  }
  // The gradient of a logit, divided by its probability, from dO.v after dropout.
  static SWATH_INLINE float centred(float d_weight_scale, float d_weight, const RowRecord& row) {
    return (kOp.has(kDropout | kFp8) ? d_weight * d_weight_scale : d_weight) - __uint_as_float(row.words[1]);
  }
  // Makes `centred` give `factor` times as much, if its scale is multiplied too.
  static SWATH_INLINE void scale_delta(RowRecord& row, float factor) {
    row.words[1] = __float_as_uint(__uint_as_float(row.words[1]) * factor);
  }
};

// -lse / scale and -delta, each as three bfloat16 terms and a zero. A tile of these is one more slice of Q and of dO,
// so the tensor cores subtract them, which costs less shared-memory bandwidth than loading them by column.
struct FoldedRecord {
  enum Statistic { kLse, kDelta };

  // The matching slice of K or V: one 8 x 8 matrix that stands for all rows, and for both halves of the slice.
  // compute-sanitizer takes it for the whole 2 KB, so it must not be the last thing in shared memory.
  struct alignas(128) Selectors {
    u32 words[2][32];

    SWATH_INLINE void init(i32 thread) {
      constexpr u32 kHalves = 0x3f003f00;
      if (thread < 64) words[thread / 32][thread % 32] = (thread >> 1 & 1) == thread / 32 ? kHalves : 0;
      publish_shared();
    }
  };

  static SWATH_INLINE RowRecord make(float lse, float delta, float inverse_scale) {
    RowRecord record;
    split(-lse * inverse_scale, record.words);
    split(-delta, record.words + 2);
    return record;
  }

  template <i32 kQueries>
  static SWATH_INLINE void subtract(Accumulator<kQueries>& products, Statistic which, const Selectors& selectors,
                                    const RowRecord* tile) {
    wgmma<DType::bfloat16, true, false, false>(products, shared_address(selectors.words[which]) >> 4, operand(tile));
  }

  // The same where the rows are queries.
  template <i32 kKeys>
  static SWATH_INLINE void subtract_by_row(Accumulator<kKeys>& products, Statistic which, const Selectors& selectors,
                                           const RowRecord* tile) {
    wgmma<DType::bfloat16, true, false, false>(products, operand(tile), shared_address(selectors.words[which]) >> 4);
  }
  static SWATH_INLINE float total(const RowRecord& row, Statistic which) {
    const float2 leading = unpack<DType::bfloat16>(row.words[2 * which]);
    return leading.x + (leading.y + unpack<DType::bfloat16>(row.words[2 * which + 1]).x);
  }

 private:
  static SWATH_INLINE u64 operand(const RowRecord* tile) {
    constexpr u64 kRowGroupsOf128Bytes = u64{8} << 32;
    return kRowGroupsOf128Bytes | shared_address(tile) >> 4;
  }
  static SWATH_INLINE void split(float value, u32* words) {
    const auto take = [&] {
      const u32 term = pack<DType::bfloat16>(value, 0);
      value -= unpack<DType::bfloat16>(term).x;
      return term;
    };
    words[0] = take();
    words[0] |= take() << 16;
    words[1] = take();
  }
};

// A row's record, in two steps so that the loads overlap the sum of dO * O. Without the first, it is all zeros.
template <Operation kOp>
class RecordMaker {
 public:
  SWATH_INLINE void fetch(const RecordSources& sources, i32 batch, i32 head, i32 row) {
    lse_ = *sources.lse.at<float>(batch, head, row);
    if (sources.d_lse || sources.delta) {  // rare, and long enough together to be jumped over
      if (sources.d_lse) d_lse_ = *sources.d_lse.at<float>(batch, head, row);
      if (sources.delta) delta_ = sources.delta.at<float>(batch, head, row);
    }
  }

  // An empty row's scores are all -inf, and any finite record leaves them so.
  SWATH_INLINE float lse() const { return lse_ == -kInfinity ? 0 : lse_; }
  SWATH_INLINE float delta(float total) const { return lse_ == -kInfinity ? 0 : total - d_lse_; }

  SWATH_INLINE RowRecord plain(float total) const { return PlainRecord<kOp>::make(lse(), written(delta(total))); }
  SWATH_INLINE RowRecord folded(float total, float inverse_scale) const {
    return FoldedRecord::make(lse(), written(delta(total)), inverse_scale);
  }

  // For the gradient of sinks.
  SWATH_INLINE float written(float delta) const {
    store_if(delta_ != nullptr, delta_, delta);
    return delta;
  }

 private:
  float lse_ = -kInfinity, d_lse_ = 0;
  float* delta_ = nullptr;
};

}  // namespace swath::hopper
