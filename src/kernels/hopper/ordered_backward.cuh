// The 16-bit backward pass for head sizes up to 128: five products, with dQ summed in a fixed order.
//
// Two workers own 64 keys each. Scores are transposed, keys by queries, so P and dS feed dV and dK from registers, and
// only dS passes through shared memory, for dQ.
// - At head size 128 the registers hold no third warpgroup. The workers take turns at the tensor cores, and each makes
//   half of the previous step's dQ, so that neither waits for the other's dS.
// - At 64 a third warpgroup makes dQ. The workers then run freely, and skip the steps that do not see their keys.
#pragma once

#include "kernels/hopper/query_sums.cuh"

namespace swath::hopper {

template <Operation kOp, KeyTiling kTiling>
class OrderedBackward {
  using Pipeline = KeyPipeline<kOp, kTiling>;
  using Sums = QuerySums<kOp, kTiling>;
  using Block = KeyBlock<kOp, kTiling.folds_statistics>;
  using Scores = typename Block::Scores;
  using Narrowed = Operand<kOp.dtype, kUnitRows>;
  static constexpr bool kThird = kTiling.d_q == QueryGradient::by_third;

  static_assert(!kThird || Pipeline::kJoint, "these workers release only Q's ring");

  struct Shared {
    FoldedRecord::Selectors selectors;
    Pipeline pipe;
    Sums sums;
    Ring<2> d_score_rings[kThird ? 2 : 1];  // one for each worker, or one whose `full` they share
    BiasBuffer<kOp> bias[2];
    typename Pipeline::Tiles tiles;
    Tile<Pipeline::kKeys, kUnitRows> d_scores[2];
    typename Sums::Buffers buffers;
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
    if (warp == 3 && elected()) {
      shared.sums.init();
      for (auto& ring : shared.d_score_rings) ring.init((kThird ? 1 : 2) * kWarpgroupThreads, kWarpgroupThreads);
    }
    finish_setup();
    if (group < 2) {
      set_registers<kLaunched, kThird ? 200 : 240>();
      OrderedBackward(args, shared, group).work();
    } else if (kThird && group == 2) {
      set_registers<kLaunched, 72>();
      if constexpr (kThird) make_query_gradients(args, shared);
    } else {
      set_registers<kLaunched, kThird ? 40 : 24>();
      const i32 role = warp % kWarpsPerGroup;
      if (role == 3) shared.pipe.load(args, shared.tiles);
      if (role < kTiling.sums && elected()) shared.sums.carry(args.rows, shared.pipe, shared.buffers, role);
    }
  }

 private:
  SWATH_INLINE OrderedBackward(const Arguments& args, Shared& shared, i32 half)
      : args_(args),
        shared_(shared),
        pipe_(shared.pipe),
        half_(half),
        turns_(half),
        maker_(shared.sums, shared.buffers, half) {}

  SWATH_INLINE void work() {
    if constexpr (!kThird) turns_.open();
    for (;; ++item_) {
      pipe_.await(step_);
      if (uniform(pipe_.step(step_).flags) == StepNote::kEnd) return;
      limits_ = pipe_.item(item_).limits(half_);
      rules_.start(args_.scores, pipe_.item(item_).rows(half_));
      d_k_.clear();
      d_v_.clear();
      pipe_.key_ring.wait(item_);
      arrived_ = Pipeline::kJoint;
      u32 flags = StepNote::kEnd;
      SWATH_NO_UNROLL
      do {
        if (!arrived_) {
          pipe_.await(step_);
          pipe_.wait_for_d_out(step_);
        }
        flags = kThird && !pipe_.step(step_).has(StepNote::kSees << half_) ? skip_step() : take_step(flags);
        ++step_;
      } while ((flags & StepNote::kLastOfItem) == 0);
      finish_item(flags);
    }
  }

  SWATH_INLINE auto& keys() const { return shared_.tiles.k[pipe_.key_ring.slot(item_)]; }
  SWATH_INLINE auto& values() const { return shared_.tiles.v[pipe_.key_ring.slot(item_)]; }
  SWATH_INLINE auto& q() const { return shared_.tiles.q[pipe_.query_ring.slot(step_)]; }
  SWATH_INLINE auto& d_out() const { return shared_.tiles.d_out[pipe_.query_ring.slot(step_)]; }

  // Both return the step's flags.
  SWATH_INLINE u32 skip_step() {
    const u32 flags = pipe_.step(step_).flags;
    arrived_ = pipe_.has_arrived(step_ + 1);
    pipe_.query_ring.release(step_);
    return flags;
  }

  SWATH_INLINE u32 take_step(u32 previous) {
    const RowRecord* records = shared_.tiles.records[pipe_.query_ring.slot(step_)];
    const auto commit = [&](Scores& products, FoldedRecord::Statistic which) {
      if constexpr (kTiling.folds_statistics) FoldedRecord::subtract(products, which, shared_.selectors, records);
      commit_products();
    };
    // Read afresh, or the descriptors of a single stage of K and V are hoisted into registers that are scarce.
    const i32 first_key = (kThird ? half_ : uniform(thread_index() >> 7)) * kUnitRows;
    Scores weights, d_scores;
    if constexpr (!kThird) turns_.take();
    begin_products();
    multiply<kOp.dtype, kOp.head_dim>(weights, rows_of(keys(), first_key), rows_of(q()));
    commit(weights, FoldedRecord::kLse);
    const Block block{pipe_.item(item_), pipe_.step(step_), records, half_};
    multiply<kOp.dtype, kOp.v_dim>(d_scores, rows_of(values(), first_key), rows_of(d_out()));
    commit(d_scores, FoldedRecord::kDelta);
    if constexpr (!kThird) turns_.pass();

    differentiate(block, weights, d_scores);
    Narrowed p, d_s;
    p.narrow(weights);
    d_s.narrow(d_scores);
    if constexpr (kThird) {
      add_gradients(p, d_s);
    } else {
      add_gradients_with_query(p, d_s, previous);
    }
    return block.step.flags;
  }

  SWATH_INLINE void differentiate(const Block& block, Scores& weights, Scores& d_scores) {
    const ScoreArguments& args = args_.scores;
    rules_.set_head(args, block.step.head);
    const auto terms = rules_.terms(args, block.step.query(), shared_.bias[half_]);
    if constexpr (kOp.stages_bias()) announce_next_step(block.step);
    block.differentiate(args, rules_, terms, limits_, weights, d_scores, [&] {
      // Both workers having written the last dS means that they have read the one before. The branch also keeps ptxas
      // from hoisting the next wait above the exponentials.
      if constexpr (!kThird) shared_.d_score_rings[0].wait(step_ - 1);
    });
  }

  SWATH_INLINE void announce_next_step(const StepNote& step) {
    if (uniform(i32{!step.has(StepNote::kLastOfItem) && pipe_.has_arrived(step_ + 1)}) == 0) return;
    const StepNote& next = pipe_.step(step_ + 1);
    if (uniform(next.flags & StepNote::kSees << half_) != 0)
      rules_.announce(args_.scores, shared_.bias[half_], next.query(), next.head);
  }

  SWATH_INLINE void add_gradients(Narrowed& p, Narrowed& d_s) {
    auto& ring = shared_.d_score_rings[half_];
    const bool has_room = ring.is_free(blocks_);
    d_s.pin();
    accumulate(d_v_, p, columns_of(d_out()));
    accumulate(d_k_, d_s, columns_of(q()));
    if (!has_room) ring.acquire(blocks_);
    d_s.store(shared_.d_scores[blocks_ % 2], half_ * kUnitRows);
    arrived_ = pipe_.has_arrived(step_ + 1);
    publish_shared();
    ring.full(blocks_++).arrive();
    wait_products<0>(d_k_, d_v_, p, d_s);
    pipe_.query_ring.release(step_);
  }

  // The previous step's dQ goes first, so that staging it overlaps dK and dV. In an item's first step it is dropped.
  SWATH_INLINE void add_gradients_with_query(Narrowed& p, Narrowed& d_s, u32 previous) {
    settle(previous == ~0U, p, d_s);
    Accumulator<64> d_q;
    publish_shared();  // the last dS: here there is time for it
    const bool has_room = shared_.sums.ring.is_free(step_ - 1);
    turns_.take();
    issue_query_gradient(d_q);
    accumulate(d_k_, d_s, columns_of(q()));
    accumulate(d_v_, p, columns_of(d_out()));
    turns_.pass();
    d_s.store(shared_.d_scores[step_ % 2], half_ * kUnitRows);
    wait_products<1>(d_q);
    shared_.d_score_rings[0].full(step_).arrive();  // also says that the last dS has been read
    pipe_.template release_first<true>(step_);
    arrived_ = pipe_.has_arrived(step_ + 1);
    if ((previous & (StepNote::kEnd | StepNote::kLastToAdd)) == 0) maker_.stage(d_q, step_ - 1, has_room);
    wait_products<0>(d_k_, d_v_, d_q, p, d_s);
    pipe_.template release_last<true>(step_);
    if ((previous & StepNote::kLastToAdd) != 0)
      maker_.finish(args_, d_q, pipe_.item(item_), pipe_.step(step_ - 1), step_ - 1);
  }

  SWATH_INLINE void issue_query_gradient(Accumulator<64>& d_q) {
    begin_products();
    multiply<kOp.dtype, Pipeline::kKeys>(d_q, columns_of(shared_.d_scores[(step_ - 1) % 2]),
                                         columns_of(keys(), half_ * 64));
    commit_products();
  }

  static SWATH_INLINE void deliver(const Arguments& args, typename Sums::Maker& maker, Accumulator<64>& d_q,
                                   Pipeline& pipe, u32 item, u32 step, u32 flags) {
    if ((flags & StepNote::kLastToAdd) != 0) {
      maker.finish(args, d_q, pipe.item(item), pipe.step(step), step);
    } else {
      maker.stage(d_q, step);
    }
  }

  SWATH_INLINE void finish_item(u32 flags) {
    const ItemNote& item = pipe_.item(item_);
    const auto store = [&](const View& view, const auto& gradient, i32 columns, float factor) {
      if constexpr (kThird) {
        // V is the worker's own, and it has finished with it.
        store_rows_through<kOp.dtype, 128>(values().slabs[0][half_ * kUnitRows], gradient, factor,
                                           item.key_rows(view, half_, columns));
      } else {
        store_rows<kOp.dtype>(gradient, factor, item.key_rows(view, half_, columns));
      }
    };
    if constexpr (!kThird) {
      Accumulator<64> d_q;
      shared_.d_score_rings[0].wait(step_ - 1);
      publish_shared();
      issue_query_gradient(d_q);
      wait_products<0>(d_q);
      pipe_.key_ring.release(item_);
      deliver(args_, maker_, d_q, pipe_, item_, step_ - 1, flags);
    }
    if (sum_over_parts<kOp, KeyGradient::of_values>(args_.key_rows, item, half_, d_v_)) {
      store(args_.d_v, d_v_, kOp.v_dim, kOp.has(kDropout) ? args_.scores.keep_scale : 1.0f);
    }
    if (sum_over_parts<kOp, KeyGradient::of_keys>(args_.key_rows, item, half_, d_k_)) {
      store(args_.d_k, d_k_, kOp.head_dim, args_.scores.scale);
    }
    if constexpr (kThird) pipe_.key_ring.release(item_);
  }

  // The third warpgroup's whole job.
  static SWATH_INLINE void make_query_gradients(const Arguments& args, Shared& shared) {
    Pipeline& pipe = shared.pipe;
    typename Sums::Maker maker(shared.sums, shared.buffers, 0);
    u32 item = 0, lower_blocks = 0, upper_blocks = 0;
    for (u32 step = 0;; ++step) {
      pipe.note_ring.wait(step);
      const u32 flags = uniform(pipe.step(step).flags);
      if (flags == StepNote::kEnd) return;
      Accumulator<64> d_q;
      const auto add_half = [&]<bool kAdd>(i32 half, u32 block) {
        auto& ring = shared.d_score_rings[half];
        ring.wait(block);
        begin_products();
        multiply<kOp.dtype, kUnitRows, kAdd>(d_q, columns_of(shared.d_scores[block % 2], 0, half * kUnitRows),
                                             columns_of(shared.tiles.k[pipe.key_ring.slot(item)], 0, half * kUnitRows));
        commit_products();
        wait_products<0>(d_q);
        ring.release(block);
      };
      // Walks go downwards, so the upper worker is the one that runs ahead.
      const bool lower = (flags & StepNote::kSees) != 0, upper = (flags & StepNote::kSees << 1) != 0;
      add_half.template operator()<false>(upper ? 1 : 0, upper ? upper_blocks : lower_blocks);
      if (lower && upper) add_half.template operator()<true>(0, lower_blocks);
      lower_blocks += lower;
      upper_blocks += upper;
      deliver(args, maker, d_q, pipe, item, step, flags);
      if ((flags & StepNote::kLastOfItem) != 0) pipe.key_ring.release(item++);
    }
  }

  const Arguments& args_;
  Shared& shared_;
  Pipeline& pipe_;
  i32 half_;
  Turns turns_;
  typename Sums::Maker maker_;
  u32 item_ = 0, step_ = 0, blocks_ = 0;  // uses of the rings; blocks are the steps that were not skipped
  bool arrived_ = false;                  // the step's loads are known to be there
  typename Block::Rules rules_;
  RowLimits limits_;
  Accumulator<Operation::summed(kOp.head_dim)> d_k_;
  Accumulator<Operation::summed(kOp.v_dim)> d_v_;
};

}  // namespace swath::hopper
