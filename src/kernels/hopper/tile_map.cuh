// BandTiles for problems with key ranges or a mask, as tables: which key tiles each query tile meets, and the inverse.
#pragma once

#include "kernels/hopper/key_ranges.cuh"

namespace swath::hopper {

// A block to each sequence that is scheduled. Ranges are widened until both their ends ascend, which makes the inverse
// a range too. Documents, windows, prefixes and padding ascend already.
template <Operation kOp, KeyTiling kTiling>
class TileMap {
 public:
  using Parameters = TileMapArguments;

  static SWATH_INLINE void run(const Parameters& args) {
    tile::let_next_kernel_start();
    const i32 thread = threadIdx.x;
    i32 batch = blockIdx.x;
    if (args.work.table != nullptr) {
      tile::wait_for_previous_kernel();
      if (blockIdx.x >= args.work.counter->sequences) return;
      batch = args.work.table[blockIdx.x].batch;
    }
    const Span queries = args.work.queries.span(batch), keys = args.work.keys.span(batch);
    const BandTiles<kKeys> map{args.band.over(queries.length, keys.length)};
    const i32 count = map.query_tiles();
    QueryTile* tiles = args.tables.query_tiles_at(batch, queries.start);

    for (i32 base = 0; base < count; base += Parameters::kThreads / 8) {
      const i32 index = base + thread / 8, first = min(index, count - 1) * kUnitRows;
      const auto [any, all] = keys_of_rows<kOp.features, kUnitRows>(args.ranges, map.band, batch, queries.start, first);
      const Range key_tiles =
          any.empty() ? Range{map.key_tiles() - 1, 0} : Range{any.begin / kKeys, ceil_div(any.end, kKeys)};
      if (index < count && thread % 8 == 0)
        tiles[index] = {key_tiles, any, first + kUnitRows <= queries.length ? all : Range{}};
    }
    __syncthreads();
    // The least of the later beginnings is the furthest from the end.
    running_maximum(
        count, [&](i32 n) { return map.key_tiles() - tiles[count - 1 - n].key_tiles.begin; },
        [&](i32 n, i32 value) { tiles[count - 1 - n].key_tiles.begin = map.key_tiles() - value; });
    running_maximum(
        count, [&](i32 n) { return max(tiles[n].key_tiles.end, tiles[n].key_tiles.begin + 1); },
        [&](i32 n, i32 value) { tiles[n].key_tiles.end = value; });
    for (i32 key_tile = thread; key_tile < map.key_tiles(); key_tile += Parameters::kThreads) {
      args.tables.visits_at(batch, keys.start)[key_tile] = {
          count_while(count, [&](i32 n) { return tiles[n].key_tiles.end <= key_tile; }),
          count_while(count, [&](i32 n) { return tiles[n].key_tiles.begin <= key_tile; })};
    }
  }

 private:
  static constexpr i32 kKeys = kTiling.keys();

  template <class Read, class Write>
  static SWATH_INLINE void running_maximum(i32 count, Read read, Write write) {
    i32 carried = 0;
    for (i32 n = threadIdx.x; n < round_up(count, Parameters::kThreads); n += Parameters::kThreads) {
      const i32 own = n < count ? read(n) : 0, before = tile::greatest_before<Parameters::kThreads>(own, carried);
      if (n < count) write(n, max(own, before));
    }
    __syncthreads();
  }

  // By bisection: `holds` is true of a leading run.
  template <class Holds>
  static SWATH_INLINE i32 count_while(i32 count, Holds holds) {
    i32 low = 0;
    while (low < count) {
      const i32 middle = (low + count) / 2;
      if (holds(middle)) {
        low = middle + 1;
      } else {
        count = middle;
      }
    }
    return low;
  }
};

}  // namespace swath::hopper
