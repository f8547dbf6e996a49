// Resets a ticket counter, and for a ragged batch lists the sequences, longest first, with their tickets.
#pragma once

#include "kernels/hopper/arguments.hpp"
#include "kernels/tile/warp.cuh"

namespace swath::hopper {

// A counting sort by one block, into classes of length a quarter of an octave wide. Within a class the order is that
// of the atomics, which changes no result.
class Schedule {
 public:
  using Parameters = ScheduleArguments;

  static SWATH_INLINE void run(const Parameters& args) {
    tile::let_next_kernel_start();
    const WorkList& list = args.lists[blockIdx.x];
    const i32 thread = threadIdx.x;
    if (thread == 0) list.counter->drawn = 0;
    if (list.table == nullptr) return;

    __shared__ u32 places[kClasses], of_warps[kWarps];
    if (thread < kClasses) places[thread] = 0;
    __syncthreads();
    const auto claim = [&](const Sequence& sequence) { return atomicAdd(&places[class_of(sequence)], 1); };
    for_each_sequence(args, list, claim);
    __syncthreads();
    u32 count = 0;
    const u32 place = total_before(thread < kClasses ? places[thread] : 0, count, of_warps);
    if (thread < kClasses) places[thread] = place;
    if (thread == 0) list.counter->sequences = count;
    __syncthreads();
    for_each_sequence(args, list, [&](Sequence sequence) {
      sequence.order = list.grain.order(args.band.over(sequence.queries, sequence.keys), list.heads);
      list.table[claim(sequence)] = sequence;
    });
    __syncthreads();
    u32 tickets = 0;
    for (u32 index = thread; index - thread < count; index += Parameters::kThreads) {
      const u32 own = index < count ? Order(list.table[index].order).tickets(list.heads) : 0;
      const u32 first = total_before(own, tickets, of_warps);
      if (index >= count) continue;
      list.table[index].first_ticket = first;
      list.table[index].end_ticket = first + own;
    }
  }

 private:
  static constexpr i32 kClasses = 128, kWarps = Parameters::kThreads / 32;

  // Leaves out the empty and the invalid.
  template <class Visit>
  static SWATH_INLINE void for_each_sequence(const Parameters& args, const WorkList& list, Visit visit) {
    i32 query_reach = 0, key_reach = 0;
    for (i32 first = 0; first < list.batch; first += Parameters::kThreads) {
      const i32 batch = first + threadIdx.x;
      Span queries{}, keys{};
      if (batch < list.batch) {
        queries = list.queries.span(batch);
        keys = list.keys.span(batch);
      }
      if (args.needs_order) {
        if (list.queries.starts) queries.valid &= follows_earlier(queries, query_reach);
        if (list.keys.starts) keys.valid &= follows_earlier(keys, key_reach);
      }
      if (queries.valid && keys.valid && queries.length + keys.length > 0)
        visit(Sequence{batch, queries.start, queries.length, keys.start, keys.length});
    }
  }

  // Whether a span starts after the valid ones of all lower threads, and after `reach`, which it carries on.
  static SWATH_INLINE bool follows_earlier(const Span& span, i32& reach) {
    return span.start >= tile::greatest_before<Parameters::kThreads>(span.valid ? span.start + span.slot : 0, reach);
  }

  static SWATH_INLINE i32 class_of(const Sequence& sequence) {
    const auto length = static_cast<float>(sequence.queries + sequence.keys);
    return kClasses - 1 - ((__float_as_int(length) - __float_as_int(1.0f)) >> 21);
  }

  // For the whole block: `carried` plus the lower threads' values. `carried` then takes in them all.
  static SWATH_INLINE u32 total_before(u32 value, u32& carried, u32* of_warps) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 through = value;
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u32 before = __shfl_up_sync(tile::kAllLanes, through, distance);
      if (lane >= distance) through += before;
    }
    if (lane == 31) of_warps[warp] = through;
    __syncthreads();
    const u32 of_warp = of_warps[lane];
    const u32 before = carried + __reduce_add_sync(tile::kAllLanes, lane < warp ? of_warp : 0) + through - value;
    carried += __reduce_add_sync(tile::kAllLanes, of_warp);
    __syncthreads();
    return before;
  }
};

}  // namespace swath::hopper
