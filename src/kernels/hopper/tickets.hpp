// The order in which blocks take their work. It decides balance and the use of L2, and never the results.
//
// An item is one tile of one key-value head: some units of queries, or a run of keys. Where those are too few to fill
// the device, each is split along the other axis into parts. Blocks draw tickets from a counter, and a ticket names an
// item, or several short ones. Within a head, tiles and parts ascend with tickets.
#pragma once

#include "kernels/hopper/variant.hpp"
#include "semantics/band.hpp"

namespace swath::hopper {

struct Place {
  u32 head, tile;
};

// Heads go `together` at a time. Those take turns, each with up to `run` consecutive tiles. Where `run` is 0, a ticket
// is for all the tiles of `together` heads instead. Each part of a head counts as a head.
struct Order {
  u32 tiles, together, run, parts = 1;

  constexpr u32 items_per_ticket() const { return run == 0 ? together * tiles : 1; }
  constexpr u32 tickets(u32 heads) const { return run == 0 ? heads / together : heads * parts * tiles; }

  // Of the ticket's first item.
  constexpr Place place(u32 ticket, u32 heads) const {
    if (run == 0) return {ticket * together, 0};
    heads *= parts;
    // The odd group goes first, so that a full one evens out the end.
    u32 first_head = 0, size = heads % together;
    if (ticket >= size * tiles) {
      first_head = size + (ticket - size * tiles) / (together * tiles) * together;
      size = together;
    }
    ticket -= first_head * tiles;
    const u32 reached = ticket / size;
    if (run == 1) return {first_head + ticket - reached * size, reached};

    // A run is at most a third of what is left, so the last items of all heads are short.
    u32 first_tile = lesser(reached, tiles - lesser(tiles, 2 * run)) / run * run, length = 0;
    while (first_tile + length <= reached) {
      first_tile += length;
      length = clamped((tiles - first_tile) / 3, 1U, run);
    }
    ticket -= first_tile * size;
    return {first_head + ticket / length, first_tile + ticket % length};
  }
};

// As in causal attention, where the longest item is twice the mean.
constexpr bool is_triangular(const SequenceBand& band) {
  return band.low <= -band.queries / 2 && band.high < band.keys / 2;
}

// A model of the time that items take when each is split into parts, in steps.
struct Splitting {
  i32 items, tiles, steps_per_tile;  // tiles of the longest item
  bool triangular;
  float steps_per_part;  // to sum the parts

  constexpr i32 best(i32 most, i32 multiprocessors) const {
    i32 parts = 1;
    for (i32 more = 2; more <= lesser(most, tiles); ++more) {
      if (time(more, multiprocessors) < 0.95f * time(parts, multiprocessors)) parts = more;
    }
    return parts;
  }

 private:
  constexpr float time(i32 parts, i32 multiprocessors) const {
    constexpr float kStepsPerItem = 2, kStepsToSplit = 2;
    const auto real = [](i32 count) { return static_cast<float>(count); };
    const float waves = triangular ? greater(1.0f, 0.5f * real(items * parts) / real(multiprocessors))
                                   : real(ceil_div(items * parts, multiprocessors));
    const float steps = real(ceil_div(tiles, parts)) * real(steps_per_tile) + kStepsPerItem;
    return waves * steps + (parts > 1 ? kStepsToSplit + steps_per_part * real(parts - 1) : 0);
  }
};

// How a kernel cuts a sequence into items, and what decides their order. A block is 64 queries by 64 keys.
struct Grain {
  bool by_keys;
  bool makes_all_gradients;         // so a sequence needs an item even where it is empty along the axis of the tiles
  i32 positions;                    // of a unit of queries, or of an item of keys
  i32 group;                        // query heads per key-value head
  i32 bundle_blocks, bundle_heads;  // the most that one ticket takes, where it takes whole heads

  i32 units_across;  // units of queries that share their positions
  i32 units_per_item;
  i32 cached_keys;  // how many keys, with their values, are worth keeping in L2
  i32 most_together;
  i32 parts;  // the most, for items of keys

  i32 spacing;  // steps that the whole device does while a tile of dQ is passed on
  i32 least_together, run, run_from;
  i32 multiprocessors;
  i32 key_rows;      // of the whole batch, if it is ragged
  bool heads_outer;  // in the walk of an item of keys
  // Sequences are not sorted, but each gets the tickets of the longest. Blocks of queries take them in turn.
  bool brief;

  constexpr u32 query_units(i32 queries) const { return ceil_div(queries, positions) * units_across; }

  // So that each key is read once, as in decoding.
  constexpr bool is_one_item(i32 queries) const {
    return !by_keys && query_units(queries) <= static_cast<u32>(units_per_item);
  }

  constexpr u32 tiles_of(i32 queries, i32 keys) const {
    const u32 covering = by_keys ? ceil_div(keys, positions) : ceil_div<u32>(query_units(queries), units_per_item);
    return greater(covering, makes_all_gradients && queries + keys > 0 ? 1U : 0U);
  }

  constexpr Order order(const SequenceBand& band, u32 heads) const {
    const u32 tiles = tiles_of(band.queries, band.keys);
    const i64 blocks = i64{ceil_div(band.queries, kUnitRows)} * ceil_div(band.keys, kUnitRows) * group;
    if (blocks != 0 && blocks <= bundle_blocks && parts == 1) {
      return {tiles, tiles == 1 && blocks * bundle_heads <= bundle_blocks ? static_cast<u32>(bundle_heads) : 1, 0};
    }
    return by_keys ? order_keys(band, tiles, heads) : order_queries(band, tiles, heads);
  }

 private:
  constexpr Order order_queries(const SequenceBand& band, u32 tiles, u32 heads) const {
    const i32 shared_keys = clamped(band.high - band.low + 2 * kUnitRows, 1, greater(band.keys, 1));
    const u32 together = lesser(greater(cached_keys / shared_keys, least_together), most_together);
    return {tiles, lesser(together, heads) * parts, 1, static_cast<u32>(parts)};
  }

  constexpr Order order_keys(const SequenceBand& band, u32 tiles, u32 heads) const {
    const i32 tiles_met = ceil_div(clamped(band.high - band.low + positions, 1, greater(band.queries, 1)), kUnitRows);
    const u32 split = parts == 1 ? 1 : key_parts(band, heads, tiles_met);
    if (is_triangular(band) && tiles >= static_cast<u32>(run_from))
      return {tiles, heads * split, static_cast<u32>(run), split};
    // The groups are evened out, since a small odd one would be one long chain.
    const u32 least = greater<u32>(spacing * split / tiles_met / group, least_together);
    return {tiles, ceil_div(heads * split, greater(heads * split / least, 1U)), 1, split};
  }

  // The rest of a ragged batch is taken to be like this sequence.
  constexpr u32 key_parts(const SequenceBand& band, u32 heads, i32 tiles_met) const {
    const i32 seen_tiles = greater(ceil_div(band.keys_of_any({0, band.queries}).size(), positions), 1);
    const i32 items = seen_tiles * static_cast<i32>(heads) * greater(key_rows / greater(band.keys, positions), 1);
    return Splitting{items, tiles_met, group, is_triangular(band), 2}.best(parts, multiprocessors);
  }
};

// A sequence and its tickets. A batch of equal sequences is one of these, with the heads of them all.
struct Sequence {
  i32 batch;
  i32 query_start, queries, key_start, keys;
  u32 first_ticket, end_ticket;
  Order order;
};

}  // namespace swath::hopper
