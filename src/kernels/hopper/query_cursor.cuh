// A worker's place in a QueryPipeline's stream of notes and tiles.
#pragma once

#include "kernels/hopper/query_pipeline.cuh"

namespace swath::hopper {

template <Operation kOp, QueryTiling kTiling, bool kLoadsGradient>
class QueryCursor {
  using Pipeline = QueryPipeline<kOp, kTiling, kLoadsGradient>;
  static constexpr i32 kKeys = kTiling.keys, kPositions = kTiling.positions();
  static constexpr bool kJoint = Pipeline::kJoint, kTransposes = Pipeline::kTransposes;
  static constexpr bool kFreesValuesFirst = kLoadsGradient && !kTransposes;

 public:
  SWATH_INLINE QueryCursor(Pipeline& pipe, i32 worker) : pipe_(pipe), worker_(worker) {}

  // Moves to the worker's next unit and waits for its Q. False at the end of the work.
  SWATH_INLINE bool next_unit() {
    for (;;) {
      skip_to(uniform(item_end_));  // or ptxas takes all that follows for divergent code
      pipe_.note_ring.wait(++item);
      const UnitNote& unit = note(item);
      const i32 item_tiles = uniform(unit.item_tiles);
      if (item_tiles == 0) return false;
      Range own{0, item_tiles};
      if constexpr (!kTiling.lockstep) own = {uniform(unit.tiles.begin), uniform(unit.tiles.end)};
      item_end_ = tile + item_tiles;
      if (!kTiling.lockstep && own.empty()) {
        pipe_.note_ring.release(item);
        continue;
      }
      end_ = tile + own.end;
      column_ = own.begin * kKeys;

      skip_to(tile + own.begin);
      pipe_.query_rings[worker_].wait(++unit_);
      return true;
    }
  }
  // Once the tile's K is there, and before its keys are asked for.
  SWATH_INLINE void find_keys() {
    if constexpr (kOp.has(kMask)) column_ = uniform(pipe_.first_columns[pipe_.key_ring.slot(tile)]);
  }
  SWATH_INLINE void next_tile() {
    ++tile;
    column_ += kKeys;
  }
  SWATH_INLINE i32 key() const { return note(item).first_key + column_; }  // the tile's first
  SWATH_INLINE bool has_tile() const { return tile != end_; }
  SWATH_INLINE bool at_last_tile() const { return tile + 1 == end_; }

  SWATH_INLINE const UnitNote& note(u32 of_item) const { return pipe_.note(of_item, worker_); }
  SWATH_INLINE auto& query() const { return pipe_.q[worker_][unit_ % kTiling.query_stages]; }
  SWATH_INLINE void release_query() const { pipe_.query_rings[worker_].release(unit_); }

  // Once for each unit, at any time before hide_edges.
  SWATH_INLINE void find_edges(const ScoreArguments& args) {
    const UnitNote& unit = note(item);
    clear_ = {uniform(unit.clear.begin), uniform(unit.clear.end)};
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side) {
      const Range keys = keys_of_query<kOp.features>(args.ranges, unit.band, unit.batch, unit.query_start,
                                                     Units<kOp, kTiling>::row_of_unit(unit, side).position);
      limits_.set(side, {keys.begin - unit.first_key, keys.end - unit.first_key});
    }
  }
  // Hides what lies outside the band, the sequence or a row's key range. With few positions to an item, a tile that
  // is fitted to the band has its edges in its outermost columns.
  SWATH_INLINE void hide_edges(Accumulator<kKeys>& scores) const {
    constexpr i32 kRim = round_up(2 * kPositions, 16);
    if constexpr (kKeys >= 4 * kRim) {
      if (column_ >= clear_.begin && column_ + kKeys <= clear_.end) return;
      hide<0, kRim>(scores);
      hide<kRim, kKeys - kRim>(scores);
      hide<kKeys - kRim, kKeys>(scores);
    } else {
      hide<0, kKeys>(scores);
    }
  }

  // Both are for the tile `use`, whose K the worker has already waited for. The summands are what is summed over
  // keys.
  SWATH_INLINE void wait_for_values(u32 use) const {
    if constexpr (!kJoint && !kTransposes) pipe_.value_ring.wait(use);
  }
  SWATH_INLINE void wait_for_summands(u32 use) const {
    if constexpr (kTransposes || (!kJoint && !kLoadsGradient)) pipe_.value_ring.wait(use);
  }
  // One is for the buffer that the worker is done with first, the other for the one that it is done with last.
  SWATH_INLINE void release_first(u32 use) const {
    if constexpr (!kJoint) kFreesValuesFirst ? pipe_.value_ring.release(use) : pipe_.key_ring.release(use);
  }
  SWATH_INLINE void release_last(u32 use) const {
    kJoint || kFreesValuesFirst ? pipe_.key_ring.release(use) : pipe_.value_ring.release(use);
  }

  u32 item = ~0U, tile = 0;  // uses of the rings

 private:
  template <i32 kFrom, i32 kTo>
  SWATH_INLINE void hide(Accumulator<kKeys>& scores) const {
    if (column_ + kFrom < clear_.begin || column_ + kTo > clear_.end)
      scores.template hide_outside<kFrom, kTo>(limits_, column_);
  }

  SWATH_INLINE void skip_to(u32 target) {
    SWATH_NO_UNROLL
    for (; !kTiling.lockstep && tile != target; ++tile) {
      pipe_.key_ring.wait(tile);
      if constexpr (!kJoint) pipe_.value_ring.wait(tile);
      release_first(tile);
      release_last(tile);
    }
  }

  Pipeline& pipe_;
  i32 worker_;
  u32 unit_ = ~0U, end_ = 0, item_end_ = 0;
  i32 column_ = 0;  // this and the next two count from the item's first key
  Range clear_;
  RowLimits limits_;
};

}  // namespace swath::hopper
