// Matrices of 64 rows held in a warpgroup's registers, in wgmma's layouts.
//
// A thread has two rows, 8 apart. In each group of 8 columns it has two neighbours, and the four lanes of a quad
// share the same rows.
#pragma once

#include "kernels/tile/math.cuh"
#include "kernels/tile/shared.cuh"

namespace swath::tile {

inline constexpr i32 kFragmentRows = 64;
// Of one wgmma.
constexpr i32 slice_depth(DType type) { return 32 / size_of(type); }

// Element i of a thread lies in row thread_row(side_of(i)) and column thread_column() + column_of(i).
constexpr i32 side_of(i32 element) { return element >> 1 & 1; }
constexpr i32 column_of(i32 element) { return 8 * (element >> 2) + (element & 1); }
SWATH_INLINE i32 thread_row(i32 side) {
  const i32 thread = thread_index();
  return (thread >> 5 & 3) * 16 + (thread >> 2 & 7) + 8 * side;
}
SWATH_INLINE i32 thread_column() { return 2 * (thread_index() & 3); }

// A range of columns for each of a thread's rows, counted in the thread's own elements of that row.
struct RowLimits {
  i32 begin[2], end[2];

  SWATH_INLINE void set(i32 side, Range columns) {
    const auto elements_before = [](i32 ahead) { return 2 * (ahead >> 3) + min(ahead & 7, 2); };
    const i32 own = thread_column();
    begin[side] = elements_before(columns.begin - own);
    end[side] = elements_before(columns.end - own);
  }
};

template <i32 kColumns>
struct Accumulator {
  static constexpr i32 kCount = kColumns / 2;
  float values[kCount];

  SWATH_INLINE float& operator[](i32 i) { return values[i]; }
  SWATH_INLINE float operator[](i32 i) const { return values[i]; }

  // The compiler does not know when a wgmma uses registers. This keeps it from moving accesses across a fence or wait.
  SWATH_INLINE void pin() {
    SWATH_UNROLL
    for (i32 i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
  SWATH_INLINE void clear() {
    SWATH_UNROLL
    for (i32 i = 0; i < kCount; ++i) values[i] = 0;
  }
  SWATH_INLINE void scale_rows(const float (&factors)[2]) {
    SWATH_UNROLL
    for (i32 i = 0; i < kCount; ++i) values[i] *= factors[side_of(i)];
  }

  // Sets what lies outside each row's limits to -inf. `first_column`, a multiple of 8, is this matrix's place among
  // the limits' columns. The limits become one bit an element, which the compiler turns into predicates by the byte.
  template <i32 kFrom = 0, i32 kTo = kColumns>
  SWATH_INLINE void hide_outside(const RowLimits& limits, i32 first_column) {
    const auto bits_from = [&](i32 element) { return __funnelshift_lc(0, ~0U, max(element - (first_column >> 2), 0)); };
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side) {
      u32 bits = 0;
      SWATH_UNROLL
      for (i32 n = kFrom / 4; n < kTo / 4; ++n) {
        const i32 bit = (n - kFrom / 4) % 32;
        if (bit == 0) bits = bits_from(limits.begin[side] - n) & ~bits_from(limits.end[side] - n);
        float& value = values[4 * (n >> 1) + 2 * side + (n & 1)];
        value = (bits & 1U << bit) != 0 ? value : -kInfinity;
      }
    }
  }
};

// The left operand of a product.
template <DType kType, i32 kDepth>
struct Operand {
  static constexpr i32 kSlices = ceil_div(kDepth, slice_depth(kType));
  u32 words[greater(4 * kSlices, 1)];

  SWATH_INLINE void pin() {
    SWATH_UNROLL
    for (i32 i = 0; i < 4 * kSlices; ++i) asm volatile("" : "+r"(words[i])::"memory");
  }
  // In 8 bits, this leaves the columns in the order of a TransposedTile's positions.
  SWATH_INLINE void narrow(const Accumulator<kDepth>& source) {
    SWATH_UNROLL
    for (i32 i = 0; i < 4 * kSlices; ++i) {
      if constexpr (is_fp8(kType)) {
        const i32 first = i / 2 * 8 + i % 2 * 2;
        words[i] = pack<kType>(source[first], source[first + 1], source[first + 4], source[first + 5]);
      } else {
        words[i] = pack<kType>(source[2 * i], source[2 * i + 1]);
      }
    }
  }
  template <class Source>
  SWATH_INLINE void load(const Source& tile, i32 first_row = 0) {
    const i32 thread = thread_index();
    SWATH_UNROLL
    for (i32 slice = 0; slice < kSlices; ++slice) {
      load_matrices(words + 4 * slice, tile.fragment_address(thread, first_row, slice));
    }
  }
  template <class Target>
  SWATH_INLINE void store(Target& tile, i32 first_row = 0, i32 first_column = 0) const {
    const i32 thread = thread_index();
    SWATH_UNROLL
    for (i32 slice = 0; slice < kSlices; ++slice) {
      store_matrices(tile.fragment_address(thread, first_row, first_column / slice_depth(kType) + slice),
                     words + 4 * slice);
    }
  }
};

// Makes ptxas finish narrowing here, by a branch that is never taken. It would otherwise put that off into the next
// products, keep the float32 values alive, and run out of registers.
template <class... Operands>
SWATH_INLINE void settle(bool never, Operands&... operands) {
  const auto change = [](auto& operand) {
    SWATH_UNROLL
    for (i32 i = 0; i < 4 * operand.kSlices; ++i) operand.words[i] ^= threadIdx.x;
  };
  if (never) (change(operands), ...);
}
// Likewise for the arithmetic that gives some elements of a matrix.
template <i32 kColumns>
SWATH_INLINE void settle(bool never, Accumulator<kColumns>& matrix, i32 first, i32 count) {
  if (!never) return;
  SWATH_UNROLL
  for (i32 i = first; i < first + count; ++i) asm volatile("xor.b32 %0, %0, %1;" : "+f"(matrix[i]) : "r"(threadIdx.x));
}

}  // namespace swath::tile
