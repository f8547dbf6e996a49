// A tile of a 16-bit bias, sent for a step ahead. Each warp copies its own share through shared memory, in pieces of 16
// bytes. Reading it straight into an accumulator's layout takes several times the requests, and waits for them.
#pragma once

#include "kernels/tile/fragment.cuh"
#include "semantics/view.hpp"

namespace swath::hopper {

using namespace tile;

// Rows of the buffer are queries. Those of the scores are too, or keys if kKeyRows.
template <bool kKeyRows>
class StagedBias {
 public:
  using Buffer = Tile<kFragmentRows, 64>;

  // `corners` are where the thread's two rows meet the tile's first column. Does nothing unless the whole warp finds
  // the tile `whole` and aligned.
  SWATH_INLINE void send_for(Buffer& buffer, const View& bias, const unsigned short* const (&corners)[2], bool whole) {
    const u32 thread = thread_index(), lane = thread & 31, warp = thread >> 5 & 3;
    const auto row_of = [&](u32 n) { return kKeyRows ? lane / 2 + 16 * n : warp * 16 + lane / 4 + n / 2 * 8; };
    const auto chunk_of = [&](u32 n) { return kKeyRows ? 2 * warp + lane % 2 : lane % 4 + n % 2 * 4; };
    const unsigned short* first =
        kKeyRows ? corners[0] - lane / 4 + lane % 2 * 8 + row_of(0) * bias.row_stride : corners[0] + chunk_of(0) * 8;
    const i64 step = kKeyRows ? 16 * bias.row_stride : corners[1] - corners[0];
    sent_ = !any_lane(!whole || bias.column_stride != 1 || (reinterpret_cast<u64>(first) | step * 2) % 16 != 0);
    if (!sent_) return;
    __syncwarp();
    SWATH_UNROLL
    for (u32 n = 0; n < kPieces; ++n) {
      copy_chunk(address_of(buffer, row_of(n), chunk_of(n)), first + (kKeyRows ? n * step : n / 2 * step + n % 2 * 32));
    }
    commit_copies();
  }

  SWATH_INLINE bool is_on_its_way() const { return sent_; }

  // The elements come in pairs, in an accumulator's order.
  SWATH_INLINE void take(const Buffer& buffer, u32 (&pairs)[16]) {
    sent_ = false;
    wait_for_committed_copies();
    __syncwarp();
    const u32 thread = thread_index();
    SWATH_UNROLL
    for (i32 slice = 0; slice < 4; ++slice) {
      u32* words = pairs + 4 * slice;
      if constexpr (kKeyRows) {
        const u32 row = 16 * slice + (thread >> 1 & 8) + (thread & 7), chunk = (thread >> 4 & 6) + (thread >> 3 & 1);
        load_transposed_matrices(words, address_of(buffer, row, chunk));
      } else {
        load_matrices(words, buffer.fragment_address(thread, 0, slice));
      }
    }
  }

 private:
  static constexpr u32 kPieces = 4;

  static SWATH_INLINE u32 address_of(const Buffer& buffer, u32 row, u32 chunk) {
    return shared_address(&buffer) + row * 128 + (chunk ^ row % 8) * 16;
  }

  bool sent_ = false;
};

}  // namespace swath::hopper
