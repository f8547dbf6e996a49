// The backward pass for narrow bands at head size 64: one kernel, no workspace, and each tensor passes through once.
//
// Three workers each keep a tile of keys, with its dK and dV, for the three query tiles that meet it. So all the dS of
// a query tile are on the chip together, and a fourth warpgroup makes its dQ whole. That one also loads, and makes the
// records of the step after next.
#pragma once

#include "kernels/hopper/sweep_pipeline.cuh"

namespace swath::hopper {

template <Operation kOp>
class SweepBackward {
  using Pipeline = SweepPipeline<kOp>;
  using Block = typename Pipeline::Block;
  using Scores = Accumulator<kUnitRows>;
  static constexpr u32 kRecordLead = 2;

  struct Shared {
    FoldedRecord::Selectors selectors;
    RowRecord records[kRecordLead][kUnitRows];
    Signals<kRecordLead> record_ring;  // stands for Q, dO and the notes too
    Ring<2> d_score_ring;
    Pipeline pipe;
    typename Pipeline::Tiles tiles;
    Block d_scores[2][kSweepSpan];  // by worker
    Block scratch;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

 public:
  using Parameters = Arguments;

  static SWATH_INLINE void run(const Arguments& args) {
    constexpr i32 kLaunched = launched_registers(kSweepSpan + 1), kWorkerRegisters = 144;
    Shared& shared = block_shared<Shared>();
    const i32 warp = warp_index(), group = warp / kWarpsPerGroup;
    let_next_kernel_start();
    shared.selectors.init(threadIdx.x);
    if (warp == 2 && elected()) {
      shared.pipe.init(args);
      shared.record_ring.init(kWarpgroupThreads);
      shared.d_score_ring.init(kSweepSpan * kWarpgroupThreads, kWarpgroupThreads);
    }
    finish_setup();
    if (group < kSweepSpan) {
      set_registers<kLaunched, kWorkerRegisters>();
      Worker(args, shared, group).work();
    } else {
      set_registers<kLaunched, kLaunched + kSweepSpan*(kLaunched - kWorkerRegisters)>();
      assist(args, shared, warp % kWarpsPerGroup);
    }
  }

 private:
  class Worker {
   public:
    SWATH_INLINE Worker(const Arguments& args, Shared& shared, i32 index)
        : args_(args), shared_(shared), index_(index) {}

    SWATH_INLINE void work() {
      for (u32 key_use = index_;; key_use += kSweepSpan) {
        shared_.record_ring.wait(step_);
        const SweepStep& first = shared_.pipe.step(step_);
        if (uniform(first.flags) == SweepStep::kEnd) return;
        const SweepItem& item = shared_.pipe.item(uniform(first.item()));
        const i32 key_tile = uniform(first.tile + static_cast<i32>(key_use - first.first_key_use));
        begin_keys(item.segment, key_tile);
        shared_.pipe.key_ring.wait(key_use);
        SWATH_NO_UNROLL
        while (take_step(key_use)) {
          if (!arrived_) shared_.record_ring.wait(step_);
        }
        if (uniform(i32{item.segment.writes(key_tile)}) != 0) store_keys(item, key_tile);
      }
    }

   private:
    SWATH_INLINE void begin_keys(const SweepSegment& segment, i32 key_tile) {
      const Range keys = segment.keys(key_tile);
      const Range clear = keys.size() == kUnitRows ? segment.band.queries_of_all(keys) : Range{};
      // The band is too narrow for two query tiles to see all the keys.
      const i32 tile = ceil_div<u32>(clear.begin, kUnitRows);
      clear_tile_ = uniform((tile + 1) * kUnitRows <= clear.end ? tile : -1);
      SWATH_UNROLL
      for (i32 side = 0; side < 2; ++side) {
        const i32 key = keys.begin + thread_row(side);
        limits_.set(side, key < keys.end ? segment.band.queries_of(key) : Range{});
      }
      d_k_.clear();
      d_v_.clear();
    }

    // False after the key tile's last step. There are registers for only half of dP at a time.
    SWATH_INLINE bool take_step(u32 key_use) {
      constexpr i32 kHalf = kUnitRows / 2;
      auto& tiles = shared_.tiles;
      const Block &q = tiles.q[step_ % Pipeline::kStages], &d_out = tiles.d_out[step_ % Pipeline::kStages];
      const auto issue = [&](auto& products, const Block* own, const Block& streamed, FoldedRecord::Statistic which,
                             i32 first) {
        multiply<kOp.dtype, 64>(products, rows_of(own[key_use % Pipeline::kKeyStages]), rows_of(streamed, first));
        FoldedRecord::subtract(products, which, shared_.selectors, shared_.records[step_ % kRecordLead] + first);
        commit_products();
      };
      Scores scores;
      Accumulator<kHalf> d_scores;
      begin_products();
      issue(scores, tiles.k, q, FoldedRecord::kLse, 0);
      issue(d_scores, tiles.v, d_out, FoldedRecord::kDelta, 0);
      const SweepStep note = shared_.pipe.step(step_);
      const bool goes_on = uniform(i32{key_use - note.first_key_use >= note.retired()}) != 0;
      const i32 tile = uniform(note.tile);
      const bool has_room = shared_.d_score_ring.is_free(step_);

      wait_products<1>(scores);
      if (tile != clear_tile_) scores.hide_outside(limits_, tile * kUnitRows);
      Operand<kOp.dtype, kHalf> p, d_s;
      SWATH_UNROLL
      for (i32 first = 0; first < kUnitRows; first += kHalf) {
        Accumulator<kHalf> weights;
        SWATH_UNROLL
        for (i32 i = 0; i < weights.kCount; ++i)
          weights[i] = fast_exp2(scores[first / 2 + i] * (args_.scores.scale * kLog2E));
        weights.pin();
        wait_products<0>(d_scores);
        SWATH_UNROLL
        for (i32 i = 0; i < weights.kCount; ++i) d_scores[i] *= weights[i];
        p.narrow(weights);
        d_s.narrow(d_scores);
        p.pin();
        d_s.pin();
        if (first == 0) {
          begin_products();
          issue(d_scores, tiles.v, d_out, FoldedRecord::kDelta, kHalf);
        }
        accumulate(d_v_, p, columns_of(d_out, 0, first));
        accumulate(d_k_, d_s, columns_of(q, 0, first));
        if (first == 0 && !has_room) shared_.d_score_ring.acquire(step_);
        d_s.store(own_d_scores(), 0, first);
      }
      arrived_ = shared_.record_ring.is_full(step_ + 1);
      publish_shared();
      shared_.d_score_ring.full(step_).arrive();
      wait_products<0>(d_k_, d_v_, p, d_s);
      shared_.pipe.query_ring.release(step_++);
      return goes_on;
    }

    SWATH_INLINE Block& own_d_scores() const { return shared_.d_scores[step_ % 2][index_]; }

    // Through the buffer that the next step's dS will go to.
    SWATH_INLINE void store_keys(const SweepItem& item, i32 key_tile) {
      const Range keys = item.segment.keys(key_tile);
      const auto store = [&](const View& view, const Accumulator<64>& gradient, i32 columns, float factor) {
        store_rows_through<kOp.dtype, 128>(
            &own_d_scores(), gradient, factor,
            {view.at<unsigned short>(item.batch, item.kv_head, item.key_start + keys.begin), view.row_stride,
             keys.size(), columns});
      };
      shared_.d_score_ring.acquire(step_);
      store(args_.d_v, d_v_, kOp.v_dim, 1.0f);
      store(args_.d_k, d_k_, kOp.head_dim, args_.scores.scale);
      __syncwarp();
    }

    const Arguments& args_;
    Shared& shared_;
    i32 index_;
    u32 step_ = 0;
    bool arrived_ = false;  // the step's records are known to be there
    i32 clear_tile_ = -1;   // the query tile that needs no mask
    RowLimits limits_;
    Accumulator<64> d_k_, d_v_;
  };

  // The fourth warpgroup's whole job. Its warps make dQ together, and then each has a task of its own. They start
  // before step 0, to fill the pipeline.
  static SWATH_INLINE void assist(const Arguments& args, Shared& shared, i32 warp) {
    constexpr i32 kLoadLead = Pipeline::kStages;
    Pipeline& pipe = shared.pipe;
    typename Pipeline::QueryLoader query_loader(args, pipe);
    typename Pipeline::KeyLoader key_loader;
    u32 retired = 0, items_known = 0;
    SweepStep next{SweepStep::kEnd}, coming{SweepStep::kEnd};
    for (i32 step = -kLoadLead;; ++step) {
      const i32 ahead = step + kRecordLead;
      const SweepStep note = next;
      next = coming;
      if (step >= 0 && note.flags == SweepStep::kEnd) return;
      RecordMaker<kOp> maker;
      // The note ahead was written before this step's records, which the workers have waited for.
      const auto look_ahead = [&] {
        if (ahead >= 0) coming = pipe.step(ahead).for_warp();
        if (warp >= 2 && coming.flags != SweepStep::kEnd)
          fetch_statistics(args, pipe.item(coming.item()), coming, maker);
      };
      if (step >= 0) shared.d_score_ring.wait(step);
      if (note.has(SweepStep::kOwn)) {
        make_query_gradient(args, shared, step, note, look_ahead);
      } else {
        if (step >= 0) shared.d_score_ring.release(step);
        look_ahead();
      }
      if (step >= 0) retired = note.first_key_use + note.retired();
      const bool is_coming = coming.flags != SweepStep::kEnd;

      if (warp == 0) {
        if (step >= -1) shared.record_ring.wait(step + 1);  // its O has been read
        query_loader.load(shared.tiles, step + kLoadLead);
      } else if (warp == 1) {
        if (is_coming) items_known = coming.item() + 1;
        if (step >= 0) shared.d_score_ring.acquire(ahead);  // all four warps have read this step's keys
        key_loader.load(args, pipe, shared.tiles, retired, items_known);
      } else if (is_coming) {
        make_records(args, shared, ahead, maker);
      }
      if (ahead >= 0) shared.record_ring.full(ahead).arrive();
      if (step < 0) sync_warpgroup(0);
    }
  }

  template <class Meanwhile>
  static SWATH_INLINE void make_query_gradient(const Arguments& args, Shared& shared, u32 step, const SweepStep& note,
                                               Meanwhile meanwhile) {
    const SweepItem& item = shared.pipe.item(note.item());
    const u32 first_use = note.first_key_use;

    // By ascending key tile, whichever worker has which.
    Accumulator<64> d_q;
    const auto add = [&]<bool kAdd>(u32 use) {
      multiply<kOp.dtype, kUnitRows, kAdd>(d_q, columns_of(shared.d_scores[step % 2][use % kSweepSpan]),
                                           columns_of(shared.tiles.k[use % Pipeline::kKeyStages]));
    };
    begin_products();
    add.template operator()<false>(first_use);
    add.template operator()<true>(first_use + 1);
    add.template operator()<true>(first_use + 2);
    commit_products();
    meanwhile();
    const i32 query = note.tile * kUnitRows;
    const RowBlock target{args.d_q.at<unsigned short>(item.batch, note.head, item.query_start + query),
                          args.d_q.row_stride, item.segment.band.queries - query, kOp.head_dim};
    wait_products<0>(d_q);
    shared.d_score_ring.release(step);
    store_rows_through<kOp.dtype, 128>(&shared.scratch, d_q, args.scores.scale, target);
  }

  // Two warps make the records, a thread to a row.
  static SWATH_INLINE void fetch_statistics(const Arguments& args, const SweepItem& item, const SweepStep& note,
                                            RecordMaker<kOp>& maker) {
    const i32 query = note.tile * kUnitRows + thread_index() % kUnitRows;
    if (query < item.segment.band.queries)
      maker.fetch(args.statistics, item.batch, note.head, item.query_start + query);
    __syncwarp();
  }

  static SWATH_INLINE void make_records(const Arguments& args, Shared& shared, u32 step,
                                        const RecordMaker<kOp>& maker) {
    const i32 row = thread_index() % kUnitRows;
    shared.pipe.query_ring.wait(step);
    const float total = row_dots<kOp.dtype>(shared.tiles.d_out[step % Pipeline::kStages],
                                            shared.tiles.out[step % Pipeline::kOutStages], row / 32 * 32);
    shared.records[step % kRecordLead][row] = maker.folded(total, args.scores.inverse_scale);
    publish_shared();
  }
};

}  // namespace swath::hopper
