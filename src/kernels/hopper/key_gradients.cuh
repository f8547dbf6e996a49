// dK and dV in FP8, for head sizes up to 128. Two workers own 64 keys each, and take turns at the tensor cores.
//
// A step issues the gradients of the step before together with its own scores.
#pragma once

#include "kernels/hopper/key_pipeline.cuh"
#include "kernels/hopper/long_sum.cuh"

namespace swath::hopper {

template <Operation kOp, KeyTiling kTiling>
class KeyGradients {
  using Pipeline = KeyPipeline<kOp, kTiling>;
  using Block = KeyBlock<kOp, kTiling.folds_statistics>;
  using Scores = typename Block::Scores;
  static constexpr i32 kKeyWidth = kOp.key_width(), kValueWidth = kOp.value_width();

  struct Shared {
    FoldedRecord::Selectors selectors;
    Pipeline pipe;
    typename Pipeline::Tiles tiles;
    LongSum<kKeyWidth, kUnitRows> d_k[2];
    LongSum<kValueWidth, kUnitRows> d_v[2];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

 public:
  using Parameters = Arguments;

  static SWATH_INLINE void run(const Arguments& args) {
    constexpr i32 kLaunched = launched_registers(kTiling.warpgroups());
    Shared& shared = block_shared<Shared>();
    const i32 warp = warp_index(), group = warp / kWarpsPerGroup;
    shared.selectors.init(threadIdx.x);
    if (warp == 2 && elected()) shared.pipe.init(args);
    finish_setup();
    if (group < 2) {
      set_registers<kLaunched, 232>();
      KeyGradients(args, shared, group).work();
    } else {
      set_registers<kLaunched, 40>();
      shared.pipe.serve(args, shared.tiles, warp % kWarpsPerGroup);
    }
  }

 private:
  SWATH_INLINE KeyGradients(const Arguments& args, Shared& shared, i32 half)
      : args_(args), shared_(shared), pipe_(shared.pipe), half_(half), turns_(half) {}

  SWATH_INLINE void work() {
    turns_.open();
    for_each_sum([](auto& keeper, auto&, i32) { keeper.init(); });
    for (; has_item(); ++item_) {
      limits_ = pipe_.item(item_).limits(half_);
      rules_.start(args_.scores, pipe_.item(item_).rows(half_));
      pipe_.key_ring.wait(item_);
      const u32 first_step = step_;
      take_step<true>();
      d_k_.clear();
      d_v_.clear();
      SWATH_NO_UNROLL
      while (!is_last_) {
        SWATH_NO_UNROLL
        do {
          take_step<false>();
        } while (!is_last_ && !shared_.d_k[0].is_due(step_ - 1 - first_step));
        const u32 summed = step_ - 1 - first_step;
        for_each_sum([&](auto& keeper, auto& sum, i32 column) { keeper.relieve(sum, summed, args_.carried, column); });
      }
      pipe_.key_ring.release(item_);
      pipe_.wait_for_summands(step_ - 1);
      issue_gradients();
      finish_gradients<0>();
      finish_item(step_ - first_step);
    }
  }

  SWATH_INLINE bool has_item() {
    pipe_.await(step_);
    return uniform(pipe_.step(step_).flags) != StepNote::kEnd;
  }

  template <class Visit>
  SWATH_INLINE void for_each_sum(Visit visit) {
    visit(shared_.d_k[half_], d_k_, half_ * (kKeyWidth + kValueWidth));
    visit(shared_.d_v[half_], d_v_, half_ * (kKeyWidth + kValueWidth) + kKeyWidth);
  }

  // Both are about the step before. One group of products takes less waiting than two.
  SWATH_INLINE void issue_gradients() {
    const auto d_out = columns_of(pipe_.summed_d_out(shared_.tiles, step_ - 1));
    const auto q = columns_of(pipe_.summed_q(shared_.tiles, step_ - 1));
    d_k_.pin();
    d_s_.pin();
    d_v_.pin();
    p_.pin();
    begin_products();
    multiply<kUnitRows, true>(d_v_, p_, d_out, d_out);
    multiply<kUnitRows, true>(d_k_, d_s_, q, q);
    commit_products();
  }
  template <i32 kPending>
  SWATH_INLINE void finish_gradients() {
    wait_products<kPending>(d_k_, d_v_, p_, d_s_);
    pipe_.template release_last<true>(step_ - 1);
  }

  template <bool kFirst>
  SWATH_INLINE void take_step() {
    const auto& tiles = shared_.tiles;
    const u32 slot = pipe_.query_ring.slot(step_), key_slot = pipe_.key_ring.slot(item_);
    const auto commit = [&](Scores& products, FoldedRecord::Statistic which) {
      if constexpr (kTiling.folds_statistics)
        FoldedRecord::subtract(products, which, shared_.selectors, tiles.records[slot]);
      commit_products();
    };
    const i32 first_key = half_ * kUnitRows;
    Scores weights, d_scores;
    if (!kFirst && !arrived_) {
      pipe_.wait_for_summands(step_ - 1);
      pipe_.await(step_);
    }
    const Block block{pipe_.item(item_), pipe_.step(step_), tiles.records[slot], half_};
    rules_.set_head(args_.scores, block.step.head, pipe_.scales[slot]);
    turns_.take();
    if constexpr (!kFirst) issue_gradients();
    begin_products();
    multiply<kOp.input_dtype(), kOp.head_dim>(weights, rows_of(tiles.k[key_slot], first_key), rows_of(tiles.q[slot]));
    commit(weights, FoldedRecord::kLse);
    if constexpr (!kFirst) finish_gradients<1>();  // which frees the registers for the next product

    begin_products();
    multiply<kOp.input_dtype(), kOp.v_dim>(d_scores, rows_of(tiles.v[key_slot], first_key),
                                           rows_of<kOp.d_out_dtype>(tiles.d_out[slot]));
    commit(d_scores, FoldedRecord::kDelta);
    turns_.pass();
    arrived_ = pipe_.transposed_ring.is_full(step_) & pipe_.has_arrived(step_ + 1);

    const auto terms = rules_.terms(args_.scores, block.step.query());
    block.differentiate(args_.scores, rules_, terms, limits_, weights, d_scores, [] {});
    is_last_ = any_lane(block.step.has(StepNote::kLastOfItem));
    pipe_.template release_first<true>(step_++);
    block.fit_weights(rules_, weights);
    p_.narrow(weights);
    d_s_.narrow(d_scores);
  }

  SWATH_INLINE void finish_item(u32 steps) {
    const ItemNote& item = pipe_.item(item_);
    const HeadScales& scales = args_.scores.fp8.of(item.batch, item.q.y);
    for_each_sum([&](auto& keeper, auto& sum, i32 column) { keeper.complete(sum, steps, args_.carried, column); });
    if (sum_over_parts<kOp, KeyGradient::of_values>(args_.key_rows, item, half_, d_v_))
      store_rows<kOp.dtype>(d_v_, scales.d_v, item.key_rows(args_.d_v, half_, kOp.v_dim));
    if (sum_over_parts<kOp, KeyGradient::of_keys>(args_.key_rows, item, half_, d_k_))
      store_rows<kOp.dtype>(d_k_, scales.d_k, item.key_rows(args_.d_k, half_, kOp.head_dim));
  }

  const Arguments& args_;
  Shared& shared_;
  Pipeline& pipe_;
  i32 half_;
  Turns turns_;
  u32 item_ = 0, step_ = 0;

  bool is_last_;
  bool arrived_;  // what the next step needs is known to be there
  typename Block::Rules rules_;
  RowLimits limits_;
  Operand<kOp.d_score_dtype(), kUnitRows> p_, d_s_;
  Accumulator<kKeyWidth> d_k_;
  Accumulator<kValueWidth> d_v_;
};

}  // namespace swath::hopper
