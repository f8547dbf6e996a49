// What the loading warp tells the others in the kernels that keep keys in place, and what workers derive from it.
#pragma once

#include "kernels/hopper/row_record.cuh"

namespace swath::hopper {

// A tile of keys of one key-value head.
struct alignas(8) ItemNote {
  i32 batch, kv_head, query_start, key_start;
  i32 key;  // the first
  SequenceBand band;
  Walk walk;
  Corner q, d_out;  // of query 0 of the group's first head

  // A worker's rows of dK or dV.
  SWATH_INLINE RowBlock key_rows(const View& view, i32 half, i32 columns) const {
    const i32 first = key + half * kUnitRows;
    return {view.at<unsigned short>(batch, kv_head, key_start + first), view.row_stride, band.keys - first, columns};
  }

  SWATH_INLINE ThreadRows rows(i32 half) const {
    const i32 first = key + half * kUnitRows + thread_row(0), second = first + 8;
    return {batch, {}, {first, second}, {first < band.keys, second < band.keys}, band.queries, band.offset};
  }
  // The queries that see each of a thread's keys.
  SWATH_INLINE RowLimits limits(i32 half) const {
    const ThreadRows own = rows(half);
    RowLimits limits;
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side)
      limits.set(side, own.exists[side] ? band.queries_of(own.position[side]) : Range{});
    return limits;
  }
};

// Up to 64 queries of one head.
struct alignas(16) StepNote {
  enum Flag : u32 {
    kEnd = 1,  // of the work; nothing else is set
    kLastOfItem = 2,
    kLastToAdd = 4,      // to this tile of dQ
    kSees = 8,           // two bits, for the halves of the keys: some query sees some key
    kOnEdge = 32,        // likewise: some query does not see some key
    kAddsNothing = 128,  // to dQ, and has no turn there
    kRankUnit = 256,
  };
  u32 flags;
  i32 head, last_query;
  u32 first_row;  // in RowArrays

  SWATH_INLINE bool has(u32 flag) const { return (flags & flag) != 0; }
  // How many key tiles add to this tile of dQ before this one.
  SWATH_INLINE u32 rank() const { return flags / kRankUnit; }
  SWATH_INLINE i32 query() const { return last_query & -kUnitRows; }
  SWATH_INLINE i32 rows() const { return (last_query & (kUnitRows - 1)) + 1; }
};

// A worker's 64 keys against a step's queries: a transposed block of scores.
template <Operation kOp, bool kFolds>
struct KeyBlock {
  using Scores = Accumulator<kUnitRows>;
  using Rules = ScoreRules<kOp, kUnitRows, true>;
  using Plain = PlainRecord<kOp>;

  const ItemNote& item;
  StepNote step;
  const RowRecord* records;
  i32 half;

  // Which of the warp's 16 keys `key_range` leaves to two queries of each lane. Best asked while products run.
  SWATH_INLINE u32 keys_in_range(const ScoreArguments& args) const {
    if (!kOp.has(kKeyRange) || !step.has(StepNote::kOnEdge << half)) return 0;
    const i32 thread = thread_index(), first = item.key + half * kUnitRows + (thread >> 5 & 3) * 16;
    const auto bits_of = [&](i32 query) {
      const Range keys = read_range(args.ranges.key_range, item.batch, item.query_start + min(query, step.last_query));
      const auto bits_from = [&](i32 key) { return 0xffffU << clamped(key - first, 0, 16); };
      return bits_from(keys.begin) & ~bits_from(keys.end) & 0xffff;
    };
    const i32 query = step.query() + 2 * (thread & 31);
    return bits_of(query) | bits_of(query + 1) << 16;
  }
  SWATH_INLINE void hide_edges(const RowLimits& limits, u32 in_range, Scores& scores) const {
    if (!step.has(StepNote::kOnEdge << half)) return;
    scores.hide_outside(limits, step.query());
    if constexpr (kOp.has(kKeyRange)) {
      const i32 lane = lane_index();
      SWATH_UNROLL
      for (i32 first = 0; first < Scores::kCount; first += 4) {
        const u32 bits = __shfl_sync(kAllLanes, in_range, first + lane % 4) >> lane / 4;
        SWATH_UNROLL
        for (i32 i = 0; i < 4; ++i) {
          if ((bits >> (16 * column_of(i) + 8 * side_of(i)) & 1) == 0) scores[first + i] = -kInfinity;
        }
      }
    }
  }

  // In FP8, these also fit their results to the format.
  static SWATH_INLINE float probability(const ScoreArguments& args, const Rules& rules, float logit,
                                        const RowRecord& column, float row_term = 0) {
    const float factor = rules.exponent_factor(args, 0);
    if constexpr (!kFolds) return Plain::probability(factor, logit, column);
    if constexpr (kOp.is_fp8()) return fast_exp2(fmaf(logit, factor, rules.scales(0).weight));
    return fast_exp2(kOp.slopes_one_way ? fmaf(logit, factor, row_term * factor) : logit * factor);
  }
  static SWATH_INLINE float centred(const ScoreArguments& args, const Rules& rules, float d_weight,
                                    const RowRecord& column) {
    if constexpr (!kFolds) d_weight = Plain::centred(rules.d_weight_scale(args, 0), d_weight, column);
    return kOp.is_fp8() ? d_weight * rules.scales(0).key_d_score : d_weight;
  }
  static SWATH_INLINE void fit_weights(const Rules& rules, Scores& weights) {
    if constexpr (kOp.is_fp8() && !kFolds) weights.scale_rows({rules.scales(0).weight, rules.scales(0).weight});
  }

  // From the two products in flight to P after dropout, and dS. `between` comes before the wait for the second.
  template <class Between>
  SWATH_INLINE void differentiate(const ScoreArguments& args, const Rules& rules, const typename Rules::Terms& terms,
                                  const RowLimits& limits, Scores& weights, Scores& d_scores, Between between) const {
    // A soft cap needs both at once, as there are no registers to keep its slopes in.
    constexpr bool kCapped = kOp.has(kSoftcap);
    // Where registers allow, one load brings both of a column's statistics.
    constexpr bool kHolds = !kFolds && kOp.key_width() + kOp.value_width() == 128 && !kOp.has(kSoftcap | kBias | kMask);
    uint2 held[Scores::kCount / 2] = {};
    const auto column = [&](i32 i) {
      return kHolds ? RowRecord{held[i / 4 * 2 + i % 2].x, held[i / 4 * 2 + i % 2].y} : record(i);
    };
    const auto centre = [&](i32 i) { return centred(args, rules, terms.dropped(i, d_scores[i]), column(i)); };
    const u32 in_range = keys_in_range(args);
    wait_products<1>(weights);
    if constexpr (kCapped) wait_products<0>(d_scores);
    const float2 row_terms = rules.template apply<kFolds>(args, terms, weights,
                                                          [&](i32 i, float slope) { d_scores[i] = centre(i) * slope; });
    hide_edges(limits, in_range, weights);
    SWATH_UNROLL
    for (i32 i = 0; i < Scores::kCount; ++i) {
      if (kHolds && side_of(i) == 0) held[i / 4 * 2 + i % 2] = *reinterpret_cast<const uint2*>(&record(i));
      weights[i] = probability(args, rules, weights[i], column(i), side_of(i) == 0 ? row_terms.x : row_terms.y);
    }
    weights.pin();
    between();
    if constexpr (!kCapped) wait_products<0>(d_scores);
    SWATH_UNROLL
    for (i32 i = 0; i < Scores::kCount; ++i) {
      if constexpr (kFolds && kOp.is_fp8()) {
        d_scores[i] = centred(args, rules, d_scores[i] * weights[i], {});  // so that both wait for the exponential
      } else {
        d_scores[i] = (kCapped ? d_scores[i] : centre(i)) * weights[i];
      }
      weights[i] = terms.dropped(i, weights[i]);
    }
  }

  SWATH_INLINE const RowRecord& record(i32 element) const {
    return records[2 * (threadIdx.x & 3) + column_of(element)];
  }
};

}  // namespace swath::hopper
