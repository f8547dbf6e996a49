// Keeps a long sum of 8-bit products accurate.
//
// Their accumulator cuts each term to 13 bits below the largest, itself included. So n terms of one sign come out about
// n / 45,000 too small, and from 16,000 on they add nothing. Every kTerms, the leading 8 bits of the sum therefore move
// to shared memory, which has no room for more. That keeps the rest small until the total is some hundred times as
// large, and then all of it moves to global memory, in float32.
#pragma once

#include "kernels/hopper/arguments.hpp"
#include "kernels/tile/store.cuh"

namespace swath::hopper {

using namespace tile;

// Of one worker. Lives in shared memory, and holds zeros between sums.
template <i32 kColumns, i32 kTermsPerStep>
class LongSum {
  using Sum = Accumulator<kColumns>;

 public:
  SWATH_INLINE void init() {
    for_each_chunk([](i32, uint4& chunk) { chunk = {}; });
  }

  static SWATH_INLINE bool is_due(u32 steps) { return steps % kSteps == 0; }
  // For a sum of `steps` steps that goes on, with no product in flight. `first_column` is its place among the block's.
  SWATH_INLINE void relieve(Sum& sum, u32 steps, const Carried& carried, i32 first_column) {
    if (!is_due(steps)) return;
    if (steps % kStepsToCarry == 0) {
      complete(sum, steps, carried, first_column);
      for_each_pair(carried, first_column, [&](i32 i, float* pair) { store_if(true, pair, {sum[i], sum[i + 1]}); });
      sum.clear();
      return;
    }
    for_each_chunk([&](i32 first, uint4& chunk) {
      add(sum, first, chunk);
      const auto split = [&](i32 i) {
        const u32 pair = pack<DType::bfloat16>(sum[i], sum[i + 1]);
        const float2 leading = unpack<DType::bfloat16>(pair);
        sum[i] -= leading.x;
        sum[i + 1] -= leading.y;
        return pair;
      };
      chunk = {split(first), split(first + 2), split(first + 4), split(first + 6)};
    });
  }

  // Brings back what was moved.
  SWATH_INLINE void complete(Sum& sum, u32 steps, const Carried& carried, i32 first_column) {
    if (steps <= kSteps) return;
    for_each_chunk([&](i32 first, uint4& chunk) {
      add(sum, first, chunk);
      chunk = {};
    });
    if (steps <= kStepsToCarry) return;
    for_each_pair(carried, first_column, [&](i32 i, const float* pair) {
      const float2 earlier = load_if(true, pair);
      sum[i] += earlier.x;
      sum[i + 1] += earlier.y;
    });
  }

 private:
  static constexpr u32 kTerms = 1024, kSteps = kTerms / kTermsPerStep, kStepsToCarry = Carried::kTerms / kTermsPerStep;

  static SWATH_INLINE void add(Sum& sum, i32 first, uint4 chunk) {
    const u32 pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    SWATH_UNROLL
    for (i32 n = 0; n < 4; ++n) {
      const float2 leading = unpack<DType::bfloat16>(pairs[n]);
      sum[first + 2 * n] += leading.x;
      sum[first + 2 * n + 1] += leading.y;
    }
  }

  template <class Visit>
  SWATH_INLINE void for_each_chunk(Visit visit) {
    const u32 thread = thread_index() & (kWarpgroupThreads - 1);
    SWATH_UNROLL
    for (i32 i = 0; i < Sum::kCount; i += 8) visit(i, chunks_[i / 8][thread]);
  }

  template <class Visit>
  static SWATH_INLINE void for_each_pair(const Carried& carried, i32 first_column, Visit visit) {
    float* own = carried.sums + (blockIdx.x * Carried::kColumns + first_column) * kUnitRows +
                 2 * (thread_index() & (kWarpgroupThreads - 1));
    SWATH_UNROLL
    for (i32 i = 0; i < Sum::kCount; i += 2) visit(i, own + i * kWarpgroupThreads);
  }

  uint4 chunks_[Sum::kCount / 8][kWarpgroupThreads];
};

// Sums of 16-bit products need none of it.
struct ShortSum {
  SWATH_INLINE void init() {}
  SWATH_INLINE void relieve(auto&&...) {}
  SWATH_INLINE void complete(auto&&...) {}
};

template <Operation kOp, i32 kColumns, i32 kTermsPerStep>
using SumKeeper = Choice<kOp.is_fp8(), LongSum<kColumns, kTermsPerStep>, ShortSum>;

}  // namespace swath::hopper
