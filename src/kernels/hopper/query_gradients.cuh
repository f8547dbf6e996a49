// dQ in a pass of its own, for head sizes above 128 and for FP8. It repeats two products, but there the float32 traffic
// of summing dQ through memory would cost more.
#pragma once

#include "kernels/hopper/long_sum.cuh"
#include "kernels/hopper/query_cursor.cuh"
#include "kernels/hopper/row_record.cuh"

namespace swath::hopper {

template <Operation kOp, QueryTiling kTiling>
class QueryGradients {
  using Pipeline = QueryPipeline<kOp, kTiling, true>;
  using Unit = Units<kOp, kTiling>;
  using Plain = PlainRecord<kOp>;
  static constexpr i32 kKeys = kTiling.keys, kKeyWidth = kOp.key_width();
  using Keeper = SumKeeper<kOp, kKeyWidth, kKeys>;
  static constexpr bool kFolds = kTiling.folds_statistics;

  struct Shared {
    Pipeline pipe;
    Optional<kFolds, FoldedRecord::Selectors> selectors;
    Optional<kFolds, RowRecord[kTiling.workers][kUnitRows]> records;
    Keeper keepers[kTiling.workers];
  };
  static_assert(!kOp.is_fp8() || sizeof(Shared) <= kSharedBytes);

 public:
  using Parameters = Arguments;

  static SWATH_INLINE void run(const Arguments& args) {
    Shared& shared = block_shared<Shared>();
    if constexpr (kFolds) shared.selectors.init(threadIdx.x);
    shared.pipe.run(args, [&](i32 worker) { QueryGradients(args, shared, worker).work(); });
  }

 private:
  SWATH_INLINE QueryGradients(const Arguments& args, Shared& shared, i32 worker)
      : args_(args),
        shared_(shared),
        pipe_(shared.pipe),
        worker_(worker),
        keeper_(shared.keepers[worker]),
        first_column_(worker * kKeyWidth),
        at_(shared.pipe, worker),
        turns_(worker) {}

  SWATH_INLINE void work() {
    if constexpr (kTiling.lockstep) turns_.open();
    keeper_.init();
    while (at_.next_unit()) {
      begin_unit();
      const u32 first_tile = at_.tile;
      const auto relieve = [&](u32 end) { keeper_.relieve(d_q_, end - first_tile, args_.carried, first_column_); };
      if constexpr (kTiling.overlaps) {
        step<false>();
        SWATH_NO_UNROLL
        while (at_.has_tile()) {
          SWATH_NO_UNROLL
          do {
            step<true>();
          } while (at_.has_tile() && !keeper_.is_due(at_.tile - 1 - first_tile));
          relieve(at_.tile - 1);
        }
        at_.wait_for_summands(at_.tile - 1);
        issue_sum();
        finish_sum();
      } else {
        SWATH_NO_UNROLL
        do {
          step<false>();
          at_.wait_for_summands(at_.tile - 1);
          issue_sum();
          finish_sum();
          if (kOp.is_fp8() && at_.has_tile()) relieve(at_.tile);
        } while (at_.has_tile());
      }
      keeper_.complete(d_q_, at_.tile - first_tile, args_.carried, first_column_);
      Unit::store_unit(args_.d_q, at_.note(at_.item), d_q_, {factor(0), factor(1)}, kOp.head_dim);
      pipe_.note_ring.release(at_.item);
    }
  }

  SWATH_INLINE float factor(i32 side) const {
    if constexpr (!kOp.is_fp8()) return args_.scores.scale;
    const UnitNote& unit = at_.note(at_.item);
    return args_.scores.fp8.of(unit.batch, Unit::row_of_unit(unit, side).head).d_q;
  }
  // In FP8 this and delta take along the factor that fits dS to its format.
  SWATH_INLINE float d_weight_scale(i32 side) const {
    return rules_.d_weight_scale(args_.scores, side) * (kOp.is_fp8() ? rules_.scales(side).query_d_score : 1.0f);
  }

  SWATH_INLINE void begin_unit() {
    const UnitNote& unit = at_.note(at_.item);
    const ThreadRows rows = Unit::rows_of_unit(unit);
    at_.find_edges(args_.scores);
    rules_.start(args_.scores, rows);
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side) {
      records_[side] =
          args_.rows.record(rows.exists[side], rows.batch, rows.head[side], unit.query_start + rows.position[side]);
      if constexpr (kOp.is_fp8() && !kFolds) Plain::scale_delta(records_[side], rules_.scales(side).query_d_score);
    }
    if constexpr (kFolds) fold_records();
    d_q_.clear();
  }
  // The tensor cores subtract delta. The exponent takes lse, and the factor that fits dS to its format.
  SWATH_INLINE void fold_records() {
    sync_warpgroup(worker_);
    const i32 lane = thread_index() & 3;
    if (lane < 2) shared_.records[worker_][thread_row(lane)] = lane == 0 ? records_[0] : records_[1];
    publish_shared();
    sync_warpgroup(worker_);
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side) {
      shifts_[side] = fmaf(FoldedRecord::total(records_[side], FoldedRecord::kLse),
                           rules_.exponent_factor(args_.scores, side), rules_.scales(side).query_d_score);
    }
  }

  SWATH_INLINE float probability(float score, i32 side) const {
    const float factor = rules_.exponent_factor(args_.scores, side);
    return kFolds ? fast_exp2(fmaf(score, factor, shifts_[side])) : Plain::probability(factor, score, records_[side]);
  }

  // Both are about the tile before the cursor's.
  SWATH_INLINE void issue_sum() { accumulate(d_q_, d_s_, columns_of(pipe_.summands(at_.tile - 1))); }
  template <i32 kPending = 0>
  SWATH_INLINE void finish_sum() {
    wait_products<kPending>(d_q_, d_s_);
    at_.release_last(at_.tile - 1);
  }

  // Makes a tile's dS and moves on. With kSums, the tile before goes into dQ meanwhile.
  template <bool kSums>
  SWATH_INLINE void step() {
    const ScoreArguments& args = args_.scores;
    Accumulator<kKeys> weights, d_scores;
    if (!kSums || !arrived_) {
      pipe_.key_ring.wait(at_.tile);
      if constexpr (kSums) at_.wait_for_summands(at_.tile - 1);
    }
    if constexpr (kTiling.lockstep) turns_.take();
    if constexpr (kSums) issue_sum();
    begin_products();
    multiply<kOp.input_dtype(), kOp.head_dim>(weights, rows_of(at_.query()),
                                              rows_of(pipe_.k[pipe_.key_ring.slot(at_.tile)]));
    commit_products();
    if constexpr (kSums) finish_sum<1>();  // which frees the registers for the next product
    at_.wait_for_values(at_.tile);
    begin_products();
    multiply<kOp.d_out_dtype, kOp.v_dim>(
        d_scores, rows_of(at_.query().template columns<Pipeline::kKeyWidth, Pipeline::kValueWidth>()),
        rows_of<kOp.input_dtype()>(pipe_.values(at_.tile)));
    if constexpr (kFolds)
      FoldedRecord::subtract_by_row(d_scores, FoldedRecord::kDelta, shared_.selectors, shared_.records[worker_]);
    commit_products();
    if constexpr (kTiling.lockstep) turns_.pass();
    if constexpr (kTiling.overlaps)
      arrived_ = pipe_.key_ring.is_full(at_.tile + 1) & pipe_.value_ring.is_full(at_.tile);

    at_.find_keys();
    const auto terms = rules_.terms(args, at_.key());
    const auto centre = [&] {
      wait_products<0>(d_scores);
      at_.release_first(at_.tile);
      if (at_.at_last_tile()) at_.release_query();
      terms.drop(d_scores);
      SWATH_UNROLL
      for (i32 i = 0; i < d_scores.kCount && !kFolds; ++i)
        d_scores[i] = Plain::centred(d_weight_scale(side_of(i)), d_scores[i], records_[side_of(i)]);
    };
    wait_products<1>(weights);
    if constexpr (kOp.has(kSoftcap)) centre();
    rules_.apply(args, terms, weights, [&](i32 i, float slope) { d_scores[i] *= slope; });
    at_.hide_edges(weights);
    if constexpr (kFolds) centre();
    SWATH_UNROLL
    for (i32 i = 0; i < weights.kCount; ++i) weights[i] = probability(weights[i], side_of(i));
    if constexpr (!kFolds && !kOp.has(kSoftcap)) {
      weights.pin();
      pipe_.key_ring.wait(at_.tile);  // long since full; the branch keeps the next wait below the exponentials
      centre();
    }
    SWATH_UNROLL
    for (i32 i = 0; i < d_scores.kCount; ++i) d_scores[i] *= weights[i];
    d_s_.narrow(d_scores);
    at_.next_tile();
  }

  const Arguments& args_;
  Shared& shared_;
  Pipeline& pipe_;
  i32 worker_;
  Keeper& keeper_;
  i32 first_column_;
  QueryCursor<kOp, kTiling, true> at_;
  Turns turns_;
  ScoreRules<kOp, kKeys, false> rules_;
  RowRecord records_[2];
  float shifts_[2];
  bool arrived_;  // what the next step needs is known to be there
  Operand<kOp.d_score_dtype(), kKeys> d_s_;
  Accumulator<kKeyWidth> d_q_;
};

}  // namespace swath::hopper
