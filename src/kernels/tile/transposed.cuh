// Transposed 8-bit tiles. A product of bytes can sum only along an operand's rows, so a tile that is summed over its
// positions has to be transposed first.
#pragma once

#include "kernels/tile/product.cuh"

namespace swath::tile {

// Slabs of 64 positions, in the 64-byte swizzle: chunk c of channel r lies at chunk c ^ (r / 2 % 4). Within each 16
// positions the order is that of an accumulator's columns, thread by thread: 0, 1, 8, 9, 2, 3, 10, 11, and so on.
template <DType kType, i32 kPositions, i32 kChannels>
struct alignas(1024) TransposedTile {
  static constexpr i32 kSlabPositions = 64;

  unsigned char slabs[kPositions / kSlabPositions][kChannels][kSlabPositions];
};

// One of two warps, each of which takes 32 positions in 64. ldmatrix transposes pairs of bytes, and each lane then
// sorts those that it got. Half of a matrix's rows are odd channels, which keeps them on different banks.
class Transposer {
 public:
  SWATH_INLINE explicit Transposer(u32 warp) {
    const u32 lane = lane_index(), channel = lane / 16 * 16 + lane % 8 * 2 + ((lane >> 3 ^ lane >> 2) & 1);
    from_ = (warp * 32 + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
    to_ = channel * 64 + ((warp * 2 ^ lane) & 3) * 16;
    first_bytes_ = lane < 16 ? kEvenBytes : kOddBytes;
  }

  // Shared memory is slow to answer beside the tensor cores, so several blocks are kept on their way.
  template <DType kType, i32 kPositions, i32 kChannels, i32 kColumns>
  SWATH_INLINE void copy(const Tile<kPositions, kColumns>& source,
                         TransposedTile<kType, kPositions, kChannels>& target) const {
    constexpr i32 kGroups = kPositions / 32, kBlocks = kChannels / 32 * kGroups, kAhead = 4;
    const u32 from = shared_address(&source) + from_, to = shared_address(&target) + to_;

    u32 pairs[kBlocks][4];
    SWATH_UNROLL
    for (i32 n = -kAhead; n < kBlocks; ++n) {
      u32 words[4];
      SWATH_UNROLL
      for (i32 i = 0; i < 4 && n >= 0; ++i)
        words[i] = pick_bytes(pairs[n][i & 2], pairs[n][i | 1], first_bytes_ ^ i % 2 * (kEvenBytes ^ kOddBytes));
      if (const i32 next = n + kAhead; next < kBlocks) {
        const i32 slice = next / kGroups, row = next % kGroups / 2 * 64 + next % 2 * 16;
        load_transposed_matrices(pairs[next], (from ^ slice % 4 * 32) + slice / 4 * source.kSlabBytes + row * 128);
      }
      if (n >= 0)
        store_matrices((to ^ n % 2 * 16) + n % kGroups / 2 * sizeof target.slabs[0] + n / kGroups * 32 * 64, words);
    }
  }

 private:
  static constexpr u32 kEvenBytes = 0x6420, kOddBytes = 0x7531;

  u32 from_, to_, first_bytes_;  // this lane's, for a block of 16 positions by 32 channels
};

template <DType kElement, i32 kChannels>
struct TransposedOperand {
  static constexpr DType kType = kElement;
  static constexpr bool kTransposed = false;
  u32 start;

  SWATH_INLINE u64 slice(i32 index) const {
    constexpr u64 kSwizzledRowGroups = 0x8000002000000000;  // the 64-byte swizzle; 512 bytes to the next 8 rows
    return kSwizzledRowGroups | (start + index / 2 * kChannels * 4 + index % 2 * 2);
  }
};
// As for the tile that it was transposed from.
template <DType kType, i32 kPositions, i32 kChannels>
SWATH_INLINE TransposedOperand<kType, kChannels> columns_of(const TransposedTile<kType, kPositions, kChannels>& tile,
                                                            i32 first_column = 0) {
  return {(shared_address(&tile) >> 4) + first_column * 4};
}

}  // namespace swath::tile
