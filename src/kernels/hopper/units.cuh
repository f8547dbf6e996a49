// What the kernels that keep queries in place know of their work. An item is a unit for each worker, all of one
// key-value head. Its key tiles start at the first key that any of them sees, and leave out those that a mask hides.
#pragma once

#include "kernels/hopper/scores.cuh"
#include "kernels/hopper/visible_tiles.cuh"
#include "kernels/hopper/work_queue.cuh"

namespace swath::hopper {

// All that a worker needs to know of its unit.
struct alignas(8) UnitNote {
  i32 item_tiles;  // 0 ends the work
  Range tiles;     // the worker's own; empty where it has no unit
  i32 first_key;   // of the item's first tile
  Range clear;     // the keys that every row sees, counted from first_key
  i32 position, head;
  i32 batch, kv_head, query_start, key_start;
  SequenceBand band;
  Range item_keys;  // that any of the item's rows sees
  i32 part;

  SWATH_INLINE Corner corner(const RowMap& map) const {
    return corner_in(map, batch, head, query_start, band.queries, position);
  }
};

template <Operation kOp, QueryTiling kTiling>
class Units {
  static constexpr i32 kWorkers = kTiling.workers, kKeys = kTiling.keys, kPositions = kTiling.positions();

 public:
  struct Row {
    i32 head, position;
    bool exists;
  };
  static SWATH_INLINE Row row_of_unit(const UnitNote& unit, i32 side) {
    const u32 row = thread_row(side);
    const i32 head = unit.head + row % kTiling.heads, position = unit.position + row / kTiling.heads;
    return {head, position, row < kPositions * kTiling.heads && position < unit.band.queries};
  }
  static SWATH_INLINE ThreadRows rows_of_unit(const UnitNote& unit) {
    const Row a = row_of_unit(unit, 0), b = row_of_unit(unit, 1);
    return {unit.batch,
            {a.head, 8 % kTiling.heads == 0 ? a.head : b.head},
            {a.position, b.position},
            {a.exists, b.exists},
            unit.band.keys,
            unit.band.offset};
  }

  // Straight from registers.
  template <i32 kWidth>
  static SWATH_INLINE void store_unit(const View& view, const UnitNote& unit, const Accumulator<kWidth>& matrix,
                                      const float (&factors)[2], i32 columns) {
    const auto target = [&](i32 side) {
      const Row row = row_of_unit(unit, side);
      return RowTarget{view.at<unsigned short>(unit.batch, row.head, unit.query_start + row.position), row.exists,
                       factors[side]};
    };
    store_rows<kOp.dtype>(matrix, {target(0), target(1)}, columns);
  }

  // Lane n describes the item's unit n.
  static SWATH_INLINE UnitNote describe(const Arguments& args, const Item& item, u32& units) {
    const Grain& grain = args.work.grain;
    const u32 lane = lane_index();
    const u32 first_unit = (item.tiles - 1 - item.tile) * grain.units_per_item;  // the last rows see most keys
    const u32 across = (first_unit + lane) % grain.units_across, down = (first_unit + lane) / grain.units_across;
    UnitNote note{.position = static_cast<i32>(down) * kPositions,
                  .head = item.kv_head * grain.group + static_cast<i32>(across) * kTiling.heads,
                  .batch = item.batch,
                  .kv_head = item.kv_head,
                  .query_start = item.query_start,
                  .key_start = item.key_start,
                  .band = args.band.over(item.queries, item.keys),
                  .part = static_cast<i32>(item.part)};
    const Range rows{note.position, min(note.position + kPositions, item.queries)};
    const bool exists = lane < grain.units_per_item && !rows.empty();
    units = __popc(__ballot_sync(kAllLanes, exists));

    KeysOfRows keys{note.band.keys_of_any(rows), note.band.keys_of_all(rows)};
    if constexpr (kOp.has_ranges()) {
      // Eight lanes share the rows of each unit.
      const i32 first = __shfl_sync(kAllLanes, note.position, lane / 8 < units ? lane / 8 : 0);
      const auto [any, all] =
          keys_of_rows<kOp.features, kPositions>(args.scores.ranges, note.band, item.batch, item.query_start, first);
      const auto own = [&](i32 value) { return __shfl_sync(kAllLanes, value, lane * 8); };
      keys = {{own(any.begin), own(any.end)}, {own(all.begin), own(all.end)}};
    }
    Range seen = exists && !keys.any.empty() ? keys.any : KeysOfRows{}.any;
    Range& all_seen = note.item_keys;
    all_seen.end = __reduce_max_sync(kAllLanes, seen.end);
    all_seen.begin = min(__reduce_min_sync(kAllLanes, seen.begin), all_seen.end);
    // An even start lets a bias be read in pairs.
    constexpr u32 kAlignment = kOp.anchors_tiles() ? kKeys : kOp.has(kBias) ? 16 : 1;
    note.first_key = all_seen.begin / kAlignment * kAlignment;
    note.item_tiles = ceil_div<u32>(all_seen.end - note.first_key, kKeys);
    if (item.parts > 1) {
      const i32 before = u64{item.part} * note.item_tiles / item.parts;
      note.item_tiles = u64{item.part + 1} * note.item_tiles / item.parts - before;
      note.first_key += before * kKeys;
      seen = seen & Range{note.first_key, note.first_key + note.item_tiles * kKeys};
    }
    // A unit that sees nothing takes one tile, past every key, and so comes to zero like any other.
    if (note.item_tiles == 0) note.first_key = round_up<u32>(item.keys, kKeys);
    note.item_tiles = max(note.item_tiles, 1);
    note.clear = exists ? Range{keys.all.begin - note.first_key, keys.all.end - note.first_key} : Range{0, Band::kOpen};
    note.tiles = {0, exists || (kTiling.lockstep && lane < kWorkers) ? 1 : 0};
    if (!seen.empty()) {
      note.tiles = {static_cast<i32>(static_cast<u32>(seen.begin - note.first_key) / kKeys),
                    static_cast<i32>(ceil_div<u32>(seen.end - note.first_key, kKeys))};
    }
    if constexpr (kOp.has(kMask)) leave_out_hidden(args, note);
    return note;
  }

  // Lanes have the notes of all the item's units, and perhaps of others.
  static SWATH_INLINE VisibleKeys visible_keys(const Arguments& args, const UnitNote& note) {
    static_assert(kKeys == kUnitRows || !kOp.has(kMask));
    if constexpr (!kOp.has(kMask)) return {};
    const bool is_unit = !note.tiles.empty() && note.position < note.band.queries;
    const i32 first = __reduce_min_sync(kAllLanes, is_unit ? note.position : kMaxRows);
    const i32 end = min(__reduce_max_sync(kAllLanes, is_unit ? note.position : 0) + kPositions, note.band.queries);
    const u32 position = min(first + lane_index() * kUnitRows, end - 1);
    return {args.scores.ranges.mask_tiles, note.batch, note.kv_head, position, note.first_key / kKeys};
  }

 private:
  static SWATH_INLINE void leave_out_hidden(const Arguments& args, UnitNote& note) {
    const i32 first = note.first_key / kKeys, past_all = ceil_div(note.band.keys, kKeys);
    const auto found = visible_keys(args, note)
                           .survey(uniform(min(first + note.item_tiles, past_all)),
                                   {first + note.tiles.begin, first + note.tiles.end});
    const i32 skipped = ((found.count == 0 ? past_all : found.first) - first) * kKeys;
    note.first_key += skipped;
    note.clear = {note.clear.begin - skipped, note.clear.end - skipped};
    note.item_tiles = max(found.count, 1);
    if (!note.tiles.empty()) note.tiles = found.own.empty() ? Range{0, 1} : found.own;
  }
};

}  // namespace swath::hopper
