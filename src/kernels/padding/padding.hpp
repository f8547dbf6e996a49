// Turns a padding mask into what a request takes. The CPU and the GPU run the same code.
#pragma once

#include "semantics/band.hpp"
#include "semantics/view.hpp"

namespace swath::padding {

struct Params {
  static constexpr i32 kThreads = 512;

  View hidden;
  View lengths, mask, key_range;
  i32 batch = 0, rows = 0;

  // Gives the end of the last token among this worker's rows.
  i32 read_rows(i32 sequence, i32 worker, i32 workers) const {
    i32 end = 0;
    for (i32 row = worker; row < rows; row += workers) {
      const bool is_token = *hidden.at<unsigned char>(sequence, 0, row) == 0;
      if (is_token) end = row + 1;
      if (mask) *mask.at<unsigned char>(sequence, 0, row) = is_token ? 1 : 0;
      if (!key_range) continue;
      *key_range.at<i32>(sequence, 0, row, 0) = 0;
      *key_range.at<i32>(sequence, 0, row, 1) = is_token ? kMaxRows : 0;
    }
    return end;
  }

  i64& length(i32 sequence) const { return *lengths.at<i64>(sequence, 0, 0); }
};

}  // namespace swath::padding
