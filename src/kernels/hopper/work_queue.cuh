// How a block gets its next item, and addresses its tiles.
#pragma once

#include "kernels/hopper/arguments.hpp"
#include "kernels/tile/copy.cuh"

namespace swath::hopper {

using namespace tile;

// `length` need not be the sequence's: a shorter one saves loading what nobody sees.
SWATH_INLINE Corner corner_in(const RowMap& map, i32 batch, i32 head, i32 start, i32 length, i32 position) {
  const u64 offset = batch * map.batch_bytes + (start + length - map.rows) * map.row_bytes;
  return {head, map.rows - length + position,
          static_cast<i32>(offset >> RowMap::kLowShift & (RowMap::kOffsetExtent - 1)),
          static_cast<i32>(offset >> RowMap::kHighShift)};
}

struct alignas(8) Item {
  i32 batch, kv_head, tile, tiles;
  i32 query_start, queries, key_start, keys;
  u32 part, parts;
};

// Used by a whole warp, which has few registers: the item lives in shared memory. All lanes write it, as a branch
// would make ptxas take the caller's loop for divergent code, which has no uniform registers.
//
// Where items wait for each other, every ticket must be drawn by a block that is running. Otherwise a block's first
// ticket is its index, which saves a trip to memory, and without a counter the rest follow a grid apart.
template <bool kItemsWait, bool kFromPreviousKernel = true, bool kReadsLengths = true>
class WorkQueue {
 public:
  SWATH_INLINE WorkQueue(const WorkList& list, Item& item) : list_(list), item_(item) {
    if (kFromPreviousKernel && list_.table != nullptr) wait_for_previous_kernel();
  }

  // Sends for the next ticket without waiting for it, unless that has been done.
  SWATH_INLINE void draw() {
    if (state_ != kUsed) return;
    state_ = kDrawn;

    if (list_.counter == nullptr) return;
    if constexpr (kFromPreviousKernel) wait_for_previous_kernel();
    draw_ticket(&list_.counter->drawn, ticket_);
  }
  SWATH_INLINE bool at_last_of_ticket() const { return bundled_ == 0; }

  // False when no work is left.
  SWATH_INLINE bool next() {
    __syncwarp();
    if (bundled_ != 0) {
      --bundled_;
      const bool wraps = item_.tile + 1 == item_.tiles;
      const i32 tile = wraps ? 0 : item_.tile + 1, kv_head = item_.kv_head + wraps;
      __syncwarp();
      item_.tile = tile;
      item_.kv_head = kv_head;
    } else {
      do {
        if (!open_ticket()) return false;
      } while (kReadsLengths && list_.reads_lengths && !fit_to_lengths());
    }
    __syncwarp();
    return true;
  }

 private:
  enum State : i32 { kFirst, kDrawn, kUsed };

  SWATH_INLINE bool open_ticket() {
    draw();
    const u32 ticket = uniform(ticket_) + (!kItemsWait && state_ == kDrawn ? gridDim.x : 0);
    state_ = kUsed;
    if constexpr (!kItemsWait) ticket_ = ticket;
    const bool ragged = list_.table != nullptr;
    if (ragged ? !find(ticket) : ticket >= list_.uniform.end_ticket) return false;
    const Sequence sequence = ragged ? list_.table[cursor_] : list_.uniform;
    const Place place = sequence.order.place(ticket - sequence.first_ticket, list_.heads * (ragged ? 1 : list_.batch));
    const u32 parts = sequence.order.parts, head = parts == 1 ? place.head : place.head / parts;
    const u32 further = ragged ? 0 : head / list_.heads;
    bundled_ = sequence.order.items_per_ticket() - 1;
    item_ = {.batch = sequence.batch + static_cast<i32>(further),
             .kv_head = static_cast<i32>(head - further * list_.heads),
             .tile = static_cast<i32>(place.tile),
             .tiles = static_cast<i32>(sequence.order.tiles),
             .query_start = sequence.query_start,
             .queries = sequence.queries,
             .key_start = sequence.key_start,
             .keys = sequence.keys,
             .part = place.head - head * parts,
             .parts = parts};
    return true;
  }

  // False where the item lies past the end of its sequence.
  SWATH_INLINE bool fit_to_lengths() {
    __syncwarp();
    const bool of_keys = lane_index() % 2 != 0;
    const Span own = (of_keys ? list_.keys : list_.queries).span(item_.batch);
    (of_keys ? item_.key_start : item_.query_start) = own.start;
    (of_keys ? item_.keys : item_.queries) = own.length;

    __syncwarp();
    const i32 tiles = list_.grain.tiles_of(item_.queries, item_.keys);
    item_.tiles = tiles;
    const bool exists = !any_lane(!own.valid || item_.tile >= tiles);
    __syncwarp();
    return exists;
  }

  // A block's tickets ascend, so the search goes on from the last sequence, 32 at a time.
  SWATH_INLINE bool find(u32 ticket) {
    const u32 sequences = list_.counter->sequences, last = list_.batch - 1;
    do {
      const u32 mine = cursor_ + lane_index();
      const u32 end_ticket = list_.table[min(mine, last)].end_ticket;  // does not wait for the count
      const u32 beyond = __ballot_sync(kAllLanes, mine<sequences & end_ticket> ticket);
      cursor_ += beyond != 0 ? __ffs(beyond) - 1 : 32;
      if (beyond != 0) return true;
    } while (cursor_ < sequences);
    return false;
  }

  const WorkList& list_;
  Item& item_;
  State state_ = kItemsWait ? kUsed : kFirst;
  u32 ticket_ = blockIdx.x;  // in lane 0
  u32 cursor_ = 0, bundled_ = 0;
};

}  // namespace swath::hopper
