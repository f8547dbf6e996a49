// Copies any strided view to or from a compact buffer. A thread moves one chunk of the buffer.
#pragma once

#include "kernels/common/chain.cuh"
#include "kernels/common/params.hpp"

namespace swath::gpu {

template <class Word>
void restride(const RestrideParams& params) {
  constexpr i32 kWords = kChunkBytes / sizeof(Word);
  struct alignas(kChunkBytes) Chunk {
    Word words[kWords];
  };
  const Extents& extents = params.extents;
  const i32 chunks = ceil_div(extents.columns, kWords);
  const i64 index = i64{blockIdx.x} * RestrideParams::kThreads + threadIdx.x;
  const i64 line = index / chunks, plane = line / extents.rows, batch = plane / extents.heads;
  if (batch >= extents.batch) return;

  const i32 column = index % chunks * kWords;
  Word* strided = params.strided.at<Word>(batch, plane % extents.heads, line % extents.rows, column);
  Chunk& compact = static_cast<Chunk*>(params.compact)[index];
  Chunk chunk = params.to_compact ? Chunk{} : compact;
#pragma unroll
  for (i32 word = 0; word < kWords; ++word, strided += params.strided.column_stride) {
    if (column + word >= extents.columns) break;
    if (params.to_compact) {
      chunk.words[word] = *strided;
    } else {
      *strided = chunk.words[word];
    }
  }
  if (params.to_compact) compact = chunk;
}

extern "C" __global__ void __launch_bounds__(RestrideParams::kThreads)
    swath_restride(const __grid_constant__ RestrideParams params) {
  wait_for_previous_kernel();
  if (params.strided.dtype == DType::float32) {
    restride<u32>(params);
  } else if (size_of(params.strided.dtype) == 1) {
    restride<unsigned char>(params);
  } else {
    restride<unsigned short>(params);
  }
}

}  // namespace swath::gpu
