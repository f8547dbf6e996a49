// Where each sequence of a dense, padded or packed batch lies, and whether its lengths can be trusted.
#pragma once

#include "semantics/view.hpp"

namespace swath {

// One sequence's rows on the query side or on the key side. Always inside the tensor, whatever the lengths hold.
struct Span {
  i32 start;   // the first row
  i32 length;  // 0 where the span is not valid
  i32 slot;    // rows up to the next sequence; those past `length` are padding
  bool valid;  // otherwise the sequence's results are NaN
};

struct Sequences {
  View starts;      // [batch + 1], in packed batches
  View lengths;     // optional: [batch], or their [batch + 1] sums
  i32 rows = 0;     // of the tensor; with pages, those that a row of the page table spans
  i32 longest = 0;  // the least of `rows`, the caller's bound and the extents of bias and mask
  bool summed = false;

  // Unsigned, since the sums may hold anything.
  i64 given_length(i64 batch) const {
    const auto entry = static_cast<u64>(lengths.index(batch));
    return static_cast<i64>(summed ? static_cast<u64>(lengths.index(batch + 1)) - entry : entry);
  }

  Span span(i64 batch) const {
    const i64 first = starts ? starts.index(batch) : 0;
    const i64 end = starts ? starts.index(batch + 1) : rows;
    const i64 start = clamped<i64>(first, 0, rows);
    const i64 slot = clamped<i64>(end, start, rows) - start;
    const i64 length = lengths ? given_length(batch) : slot;
    const bool valid = first == start && end == start + slot && length >= 0 && length <= lesser<i64>(slot, longest);
    return {static_cast<i32>(start), valid ? static_cast<i32>(length) : 0, static_cast<i32>(slot), valid};
  }
};

}  // namespace swath
