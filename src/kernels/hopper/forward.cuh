// The forward pass in 16 bits, for every band.
//
// A step issues the scores of one key tile together with the weighted values of the tile before, and takes the softmax
// of the first while the tensor cores do the second.
#pragma once

#include "kernels/hopper/query_cursor.cuh"
#include "kernels/hopper/softmax.cuh"
#include "kernels/hopper/unit_results.cuh"

namespace swath::hopper {

template <Operation kOp, QueryTiling kTiling>
class Forward {
  using Pipeline = QueryPipeline<kOp, kTiling, false>;
  using Unit = Units<kOp, kTiling>;
  static constexpr i32 kKeys = kTiling.keys;
  static constexpr bool kWaitsEarly = kTiling.lockstep && kTiling.overlaps;
  enum class Step { opens_alone, opens_after_unit, continues };

 public:
  using Parameters = Arguments;

  static SWATH_INLINE void run(const Arguments& args) {
    Pipeline& pipe = block_shared<Pipeline>();
    pipe.run(args, [&](i32 worker) { Forward(args, pipe, worker).work(); });
  }

 private:
  SWATH_INLINE Forward(const Arguments& args, Pipeline& pipe, i32 worker)
      : args_(args), pipe_(pipe), worker_(worker), at_(pipe, worker), results_(args, pipe, worker), turns_(worker) {}

  SWATH_INLINE void work() {
    if constexpr (kTiling.lockstep) turns_.open();
    while (begin_unit()) {
      out_.clear();
      step<Step::opens_alone>();
      for (;;) {
        SWATH_NO_UNROLL
        while (at_.has_tile()) step<Step::continues>();
        if (!kTiling.chained || !begin_unit()) break;
        if constexpr (kTiling.chained) step<Step::opens_after_unit>();
      }
      const u32 item = kTiling.chained ? at_.item - 1 : at_.item;
      issue_values();
      const float factor = results_.finish_softmax(item, softmax_);
      finish_values();
      results_.finish_unit(item, out_, factor);
      if constexpr (kTiling.chained) break;
    }
    results_.finish_work();
  }

  SWATH_INLINE bool begin_unit() {
    if (!at_.next_unit()) return false;
    query_.load(at_.query());
    return true;
  }

  template <Step kStep>
  SWATH_INLINE void step() {
    constexpr bool kOverlaps = kTiling.overlaps && kStep != Step::opens_alone;
    if constexpr (!kTiling.overlaps && kStep == Step::continues) {
      issue_values();
      finish_values();
    }
    Accumulator<kKeys> scores;
    if constexpr (kStep != Step::continues || !kWaitsEarly) pipe_.key_ring.wait(at_.tile);
    if constexpr (kTiling.lockstep) turns_.take();
    query_.pin();
    begin_products();
    multiply<kOp.head_dim>(scores, query_, rows_of(at_.query()), rows_of(pipe_.k[pipe_.key_ring.slot(at_.tile)]));
    commit_products();
    if constexpr (kOverlaps) issue_values();
    if constexpr (kTiling.lockstep) turns_.pass();
    if constexpr (kStep != Step::continues) {
      at_.find_edges(args_.scores);
      rules_.start(args_.scores, Unit::rows_of_unit(at_.note(at_.item)));
    }
    const float factor = kStep == Step::opens_after_unit ? results_.finish_softmax(at_.item - 1, softmax_) : 0;
    at_.find_keys();
    const auto terms = rules_.terms(args_.scores, at_.key(), pipe_.bias[worker_]);
    if (kOp.stages_bias() && !at_.at_last_tile()) rules_.announce(args_.scores, pipe_.bias[worker_], at_.key() + kKeys);

    wait_products<kOverlaps ? 1 : 0>(scores);
    at_.release_first(at_.tile);
    if (kTiling.holds_query ? kStep != Step::continues : at_.at_last_tile()) at_.release_query();
    const float2 row_terms = rules_.template apply<true>(args_.scores, terms, scores, [](i32, float) {});
    at_.hide_edges(scores);
    softmax_.template absorb<kStep != Step::continues>(scores, rules_.exponent_factors(args_.scores), row_terms);
    terms.drop(scores);
    scores.pin();

    // Waiting for the next tile here also puts a branch before the next wait, which ptxas would otherwise hoist above
    // the exponentials.
    if (kWaitsEarly && !at_.at_last_tile()) pipe_.key_ring.wait(at_.tile + 1);
    if constexpr (kOverlaps) finish_values();
    weights_.narrow(scores);
    if constexpr (kStep == Step::opens_after_unit) {
      results_.finish_unit(at_.item - 1, out_, factor);
      out_.clear();
    }
    at_.next_tile();
  }

  // Both are about the tile before the cursor's.
  SWATH_INLINE void issue_values() {
    if (softmax_.owed) out_.scale_rows(softmax_.rescale);
    at_.wait_for_summands(at_.tile - 1);
    accumulate(out_, weights_, columns_of(pipe_.summands(at_.tile - 1)));
  }
  SWATH_INLINE void finish_values() {
    wait_products<0>(out_, weights_);
    at_.release_last(at_.tile - 1);
  }

  const Arguments& args_;
  Pipeline& pipe_;
  i32 worker_;
  QueryCursor<kOp, kTiling, false> at_;
  UnitResults<kOp, kTiling> results_;
  Turns turns_;
  ScoreRules<kOp, kKeys, false> rules_;
  OnlineSoftmax<kOp> softmax_;
  Operand<kOp.dtype, kTiling.holds_query ? kOp.head_dim : 0> query_;
  Operand<kOp.dtype, kKeys> weights_;
  typename UnitResults<kOp, kTiling>::Output out_;
};

}  // namespace swath::hopper
