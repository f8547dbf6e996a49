// Writes the rows that attention kernels leave out: padding, gaps, and sequences whose lengths are wrong.
//
// Work is shared out by row and not by sequence, so it is even however the padding lies. Each lane judges one row;
// then the warp fills those that need it, one after another.
#pragma once

#include "kernels/common/chain.cuh"
#include "kernels/common/params.hpp"

namespace swath::gpu {

inline constexpr u32 kNanWord = 0x7fff7fff;  // as a float32, and as two of either 16-bit type

enum class RowKind { live, padding, spoilt };

inline RowKind kind_of_row(const PaddingParams::Side& side, i32 sequences, i32 batch, i32 row) {
  if (sequences == 0) return RowKind::padding;
  const RowPlace place = place_of(side.own, sequences, batch, row);
  const bool valid = place.span.valid & side.other.span(place.sequence).valid;
  if (place.position < 0 || place.position >= place.span.slot) return RowKind::padding;
  if (!valid) return RowKind::spoilt;
  return place.is_live() ? RowKind::live : RowKind::padding;
}

template <class Unit>
void fill_heads(const PaddingParams::Result& result, i32 heads, i32 batch, i32 row, Unit value) {
  const i32 size = size_of(result.view.dtype);
  const u32 step = sizeof(Unit) / size, units = result.columns / step;
  for (u64 unit = threadIdx.x % 32; unit < u64{units} * heads; unit += 32) {
    const i64 offset = result.view.offset(batch, unit / units, row, unit % units * step);
    *reinterpret_cast<Unit*>(static_cast<char*>(result.view.data) + offset * size) = value;
  }
}

inline void fill_row(const PaddingParams::Result& result, i32 heads, i32 batch, i32 row, u32 word) {
  if (result.chunked) {
    fill_heads(result, heads, batch, row, uint4{word, word, word, word});
  } else if (result.view.dtype == DType::float32) {
    fill_heads(result, heads, batch, row, word);
  } else if (result.view) {
    fill_heads(result, heads, batch, row, static_cast<unsigned short>(word));
  }
}

extern "C" __global__ void __launch_bounds__(PaddingParams::kThreads)
    swath_fill_padding(const __grid_constant__ PaddingParams params) {
  let_next_kernel_start();
  const PaddingParams::Side& side = params.sides[blockIdx.y];
  const Extents& extents = side.extents;
  const i32 lane = threadIdx.x % 32;
  const i64 warp = i64{blockIdx.x} * (PaddingParams::kThreads / 32) + threadIdx.x / 32;
  const i64 index = warp * params.rows_per_warp + lane;

  i32 batch = 0, row = 0;
  RowKind kind = RowKind::live;
  if (lane < params.rows_per_warp && index < i64{extents.batch} * extents.rows) {
    batch = index / extents.rows;
    row = index % extents.rows;
    kind = kind_of_row(side, params.sequences, batch, row);
  }
  wait_for_previous_kernel();
  for (const View& statistic : side.statistics) {
    if (!statistic || kind == RowKind::live) continue;
    const float value = kind == RowKind::spoilt ? __uint_as_float(kNanWord) : -kInfinity;
    for (i32 head = 0; head < extents.heads; ++head) *statistic.at<float>(batch, head, row) = value;
  }
  const u32 word = kind == RowKind::spoilt ? kNanWord : 0;
  for (u32 waiting = __ballot_sync(~0U, kind != RowKind::live); waiting != 0; waiting &= waiting - 1) {
    const auto next = [&](auto value) { return __shfl_sync(~0U, value, __ffs(waiting) - 1); };
    for (const auto& result : side.results) fill_row(result, extents.heads, next(batch), next(row), next(word));
  }
}

}  // namespace swath::gpu
