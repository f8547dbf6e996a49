// dK and dV for head sizes above 128, where one warpgroup's registers cannot hold both.
//
// Two workers share 64 keys, and mirror each other. The first takes K and Q to P, and P and dO to dV. It hands P to the
// second, which takes V and dO to dS, and dS and Q to dK.
#pragma once

#include "kernels/hopper/key_pipeline.cuh"
#include "kernels/hopper/long_sum.cuh"

namespace swath::hopper {

template <Operation kOp, KeyTiling kTiling>
class WideKeyGradients {
  using Pipeline = KeyPipeline<kOp, kTiling>;
  using Block = KeyBlock<kOp, false>;
  using Scores = typename Block::Scores;

  struct Keepers {
    SumKeeper<kOp, kOp.value_width(), kUnitRows> d_v;
    SumKeeper<kOp, kOp.key_width(), kUnitRows> d_k;
  };
  // The second worker takes P as soon as it is there, so one buffer is enough where room is short.
  static constexpr u32 kHandedSlots =
      sizeof(typename Pipeline::Tiles) + sizeof(Pipeline) + sizeof(Keepers) <= 191 * 1024 ? 2 : 1;

  struct Shared {
    typename Pipeline::Tiles tiles;
    float4 handed[kHandedSlots][Scores::kCount / 4]
                 [kWarpgroupThreads];  // P times the soft cap's slope, as in registers
    Pipeline pipe;
    Ring<kHandedSlots> handed_ring;
    Keepers keepers;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

 public:
  using Parameters = Arguments;

  static SWATH_INLINE void run(const Arguments& args) {
    constexpr i32 kLaunched = launched_registers(kTiling.warpgroups());
    Shared& shared = block_shared<Shared>();
    const i32 warp = warp_index();
    if (warp == 2 && elected()) {
      shared.pipe.init(args);
      shared.handed_ring.init(kWarpgroupThreads, kWarpgroupThreads);
    }
    finish_setup();
    if (warp < kWarpsPerGroup) {
      set_registers<kLaunched, 232>();
      Worker<true>(args, shared).work();
    } else if (warp < 2 * kWarpsPerGroup) {
      set_registers<kLaunched, 232>();
      Worker<false>(args, shared).work();
    } else {
      set_registers<kLaunched, 40>();
      shared.pipe.serve(args, shared.tiles, warp % kWarpsPerGroup);
    }
  }

 private:
  template <bool kMakesValues>
  class Worker {
   public:
    SWATH_INLINE Worker(const Arguments& args, Shared& shared) : args_(args), shared_(shared), pipe_(shared.pipe) {}

    SWATH_INLINE void work() {
      auto& keeper = pick(shared_.keepers.d_v, shared_.keepers.d_k);
      keeper.init();
      for (StepNote note; !(note = next_note()).has(StepNote::kEnd); ++item_) {
        const ItemNote& item = pipe_.item(item_);
        limits_ = item.limits(0);
        rules_.start(args_.scores, item.rows(0));
        pipe_.key_ring.wait(item_);
        held_.load(own());
        const u32 first_step = step_;
        take_step<true>(note);
        gradient_.clear();
        SWATH_NO_UNROLL
        while (!note.has(StepNote::kLastOfItem)) {
          issue_gradient();
          note = next_note();
          take_step<false>(note);
          keeper.relieve(gradient_, step_ - 1 - first_step, args_.carried, kFirstColumn);
        }
        issue_gradient();
        pipe_.key_ring.release(item_);
        finish_gradient<0>();
        keeper.complete(gradient_, step_ - first_step, args_.carried, kFirstColumn);
        constexpr KeyGradient kWhich = kMakesValues ? KeyGradient::of_values : KeyGradient::of_keys;
        if (!sum_over_parts<kOp, kWhich>(args_.key_rows, item, 0, gradient_)) continue;
        store_rows<kOp.dtype>(gradient_, factor(item),
                              item.key_rows(kMakesValues ? args_.d_v : args_.d_k, 0, kColumns));
      }
    }

   private:
    static constexpr i32 kDepth = kMakesValues ? kOp.head_dim : kOp.v_dim;
    static constexpr i32 kColumns = kMakesValues ? kOp.v_dim : kOp.head_dim;
    static constexpr DType kStreamed = kMakesValues ? kOp.input_dtype() : DType{kOp.d_out_dtype};
    static constexpr i32 kFirstColumn = kMakesValues ? 0 : kOp.value_width();

    SWATH_INLINE float factor(const ItemNote& item) const {
      if constexpr (!kOp.is_fp8()) return kMakesValues ? args_.scores.keep_scale : args_.scores.scale;
      const HeadScales& scales = args_.scores.fp8.of(item.batch, item.q.y);
      return kMakesValues ? scales.d_v : scales.d_k;
    }

    template <class A, class B>
    static SWATH_INLINE auto& pick(A& for_values, B& for_keys) {
      if constexpr (kMakesValues) {
        return for_values;
      } else {
        return for_keys;
      }
    }
    SWATH_INLINE auto& own() const { return pick(shared_.tiles.k, shared_.tiles.v)[pipe_.key_ring.slot(item_)]; }

    SWATH_INLINE StepNote next_note() {
      pipe_.await(step_);
      return pipe_.step(step_);
    }

    // Both are about the step before.
    SWATH_INLINE void issue_gradient() {
      if constexpr (kMakesValues) pipe_.wait_for_d_out(step_ - 1);
      pipe_.wait_for_summands(step_ - 1);
      accumulate(
          gradient_, narrowed_,
          columns_of(pick(pipe_.summed_d_out(shared_.tiles, step_ - 1), pipe_.summed_q(shared_.tiles, step_ - 1))));
    }
    template <i32 kPending>
    SWATH_INLINE void finish_gradient() {
      wait_products<kPending>(gradient_, narrowed_);
      pipe_.template release_last<kMakesValues>(step_ - 1);
    }

    template <bool kFirst>
    SWATH_INLINE void take_step(const StepNote& note) {
      const ScoreArguments& args = args_.scores;
      const u32 slot = pipe_.query_ring.slot(step_);
      const Block block{pipe_.item(item_), note, shared_.tiles.records[slot], 0};
      Scores scores;
      if constexpr (!kMakesValues) pipe_.wait_for_d_out(step_);
      begin_products();
      multiply<kDepth>(scores, held_, rows_of(own()),
                       rows_of<kStreamed>(pick(shared_.tiles.q, shared_.tiles.d_out)[slot]));
      commit_products();
      if constexpr (!kFirst) finish_gradient<1>();
      rules_.set_head(args, note.head, pipe_.scales[slot]);
      const auto terms = rules_.terms(args, note.query());
      const u32 in_range = kMakesValues ? block.keys_in_range(args) : 0;
      Barrier& handed = kMakesValues ? shared_.handed_ring.acquire(step_) : shared_.handed_ring.empty(step_);
      wait_products<0>(scores);

      if constexpr (kMakesValues) {
        Scores slopes;
        rules_.apply(args, terms, scores, [&](i32 i, float slope) { slopes[i] = slope; });
        block.hide_edges(limits_, in_range, scores);
        SWATH_UNROLL
        for (i32 i = 0; i < Scores::kCount; ++i)
          scores[i] = Block::probability(args, rules_, scores[i], block.record(i));
        for_each_handed([&](i32 i, float4& slot) {
          const auto term = [&](i32 n) { return kOp.has(kSoftcap) ? scores[n] * slopes[n] : scores[n]; };
          slot = {term(i), term(i + 1), term(i + 2), term(i + 3)};
        });
        terms.drop(scores);
        block.fit_weights(rules_, scores);
      } else {
        SWATH_UNROLL
        for (i32 i = 0; i < Scores::kCount; ++i)
          scores[i] = Block::centred(args, rules_, terms.dropped(i, scores[i]), block.record(i));
        shared_.handed_ring.wait(step_);
        for_each_handed([&](i32 i, float4 weights) {
          scores[i] *= weights.x;
          scores[i + 1] *= weights.y;
          scores[i + 2] *= weights.z;
          scores[i + 3] *= weights.w;
        });
      }
      handed.arrive();
      pipe_.template release_first<kMakesValues>(step_++);
      narrowed_.narrow(scores);
    }

    template <class Visit>
    SWATH_INLINE void for_each_handed(Visit visit) {
      SWATH_UNROLL
      for (i32 i = 0; i < Scores::kCount; i += 4) {
        visit(i, shared_.handed[step_ % kHandedSlots][i / 4][threadIdx.x % kWarpgroupThreads]);
      }
    }

    const Arguments& args_;
    Shared& shared_;
    Pipeline& pipe_;
    u32 item_ = 0, step_ = 0;
    typename Block::Rules rules_;
    RowLimits limits_;
    Operand<kOp.input_dtype(), lesser(kTiling.held_columns, kDepth)> held_;
    Operand<kOp.d_score_dtype(), kUnitRows> narrowed_;
    Accumulator<round_up(kColumns, 64)> gradient_;
  };
};

}  // namespace swath::hopper
