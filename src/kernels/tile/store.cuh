// From accumulators to 16-bit rows in global memory.
#pragma once

#include "kernels/tile/copy.cuh"
#include "kernels/tile/fragment.cuh"

namespace swath::tile {

// A predicated store. A branch would make the compiler treat all that follows as divergent.
SWATH_INLINE void store_if(bool wanted, float* target, float value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1;}" ::"l"(target), "f"(value),
               "r"(u32{wanted})
               : "memory");
}
SWATH_INLINE void store_if(bool wanted, float* target, float2 pair) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2};}" ::"l"(target), "f"(pair.x),
               "f"(pair.y), "r"(u32{wanted})
               : "memory");
}
// Zeros where it is not wanted. It goes past L1, so it sees what other blocks wrote.
SWATH_INLINE float2 load_if(bool wanted, const float* source) {
  float2 pair{};
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.cg.v2.f32 {%0, %1}, [%2];}"
               : "+f"(pair.x), "+f"(pair.y)
               : "l"(source), "r"(u32{wanted})
               : "memory");
  return pair;
}
SWATH_INLINE void store_if(bool wanted, unsigned short* target, uint4 chunk) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(target),
               "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w), "r"(u32{wanted})
               : "memory");
}

// The faster way, where shared memory has room: each warp puts its 16 rows in a tile, for the copy engine to send.
template <DType kType, i32 kColumns, class Target>
SWATH_INLINE void stage_rows(Accumulator<kColumns>& matrix, const float (&factors)[2], Target& tile) {
  matrix.scale_rows(factors);
  Operand<kType, kColumns> narrowed;
  narrowed.narrow(matrix);
  narrowed.store(tile);
  publish_shared();
}

// Up to 64 rows in global memory, evenly spaced and aligned to 16 bytes.
struct RowBlock {
  unsigned short* first;
  i64 stride;
  i32 rows, columns;
};

// Each warp turns its 16 rows through its own part of shared memory, so that eight lanes write a whole line. `scratch`
// has 128 bytes for each of the 64 rows, kPitch apart.
template <DType kType, u32 kPitch>
SWATH_INLINE void store_rows_through(void* scratch, const Accumulator<64>& matrix, float factor,
                                     const RowBlock& target) {
  const u32 thread = thread_index(), lane = thread & 31, first_row = (thread >> 5 & 3) * 16;
  const auto chunk = [&](u32 row, u32 index) {
    return static_cast<char*>(scratch) + row * kPitch + (index ^ row % 8) * 16;
  };
  __syncwarp();
  SWATH_UNROLL
  for (i32 slice = 0; slice < 4; ++slice) {
    u32 words[4];
    SWATH_UNROLL
    for (i32 n = 0; n < 4; ++n)
      words[n] = pack<kType>(matrix[8 * slice + 2 * n] * factor, matrix[8 * slice + 2 * n + 1] * factor);
    store_matrices(shared_address(chunk(first_row + lane % 16, 2 * slice + lane / 16)), words);
  }
  __syncwarp();
  const i32 row = first_row + lane / 8, column = lane % 8 * 8;
  uint4 values[4];
  SWATH_UNROLL
  for (i32 n = 0; n < 4; ++n) values[n] = *reinterpret_cast<const uint4*>(chunk(row + 4 * n, lane % 8));
  unsigned short* next = target.first + row * target.stride + column;
  SWATH_UNROLL
  for (i32 n = 0; n < 4; ++n, next += 4 * target.stride) {
    store_if(row + 4 * n < target.rows && (target.columns == 64 || column < target.columns), next, values[n]);
  }
}

// Gives each lane of a quad its own word from all four: lane l gets words[l] of lane n as words[n].
SWATH_INLINE void transpose_in_quad(u32 (&words)[4], i32 lane) {
  SWATH_UNROLL
  for (i32 bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane & bit) != 0;
    SWATH_UNROLL
    for (i32 n = 0; n < 4; ++n) {
      if ((n & bit) != 0) continue;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[n] : words[n | bit], bit);
      words[n] = upper ? received : words[n];
      words[n | bit] = upper ? words[n | bit] : received;
    }
  }
}

// Where one of a thread's rows goes in global memory, and what it is multiplied by.
struct RowTarget {
  unsigned short* start;  // aligned to 16 bytes
  bool wanted;
  float factor;
};

// Writes the first `columns` (a multiple of 8) of the matrix, 16 bytes a lane, with no room needed in shared memory.
template <DType kType, i32 kColumns>
SWATH_INLINE void store_rows(const Accumulator<kColumns>& matrix, const RowTarget (&rows)[2], i32 columns) {
  const i32 lane = thread_index() & 3;
  SWATH_UNROLL
  for (i32 side = 0; side < 2; ++side) {
    const RowTarget& row = rows[side];
    SWATH_UNROLL
    for (i32 first = 0; first < kColumns; first += 32) {
      u32 words[4];
      SWATH_UNROLL
      for (i32 n = 0; n < 4; ++n) {
        const i32 i = first / 2 + 4 * n + 2 * side;
        words[n] = pack<kType>(matrix[i] * row.factor, matrix[i + 1] * row.factor);
      }
      transpose_in_quad(words, lane);
      store_if(row.wanted && (first + 32 <= columns || first + 8 * lane < columns), row.start + 8 * lane + first,
               {words[0], words[1], words[2], words[3]});
    }
  }
}
template <DType kType, i32 kColumns>
SWATH_INLINE void store_rows(const Accumulator<kColumns>& matrix, float factor, const RowBlock& target) {
  const auto row = [&](i32 index) {
    return RowTarget{target.first + index * target.stride, index < target.rows, factor};
  };
  const i32 first = thread_row(0);
  store_rows<kType>(matrix, {row(first), row(first + 8)}, target.columns);
}

}  // namespace swath::tile
