#include "core/indices.hpp"

#include "core/argument.hpp"

namespace swath {
namespace {

void check_starts(const Sequences& sequences, i32 batch, const char* suffix) {
  i64 previous = 0;
  for (i32 index = 0; index <= batch; ++index) {
    const i64 start = sequences.starts.index(index);
    if (start < previous || start > sequences.rows) {
      reject("cu_seqlens", suffix, '[', index, "] is ", start,
             "; expected starts that never fall and stay inside the buffer: from ", previous, " to ", sequences.rows);
    }
    previous = start;
  }
}

void check_pages(const Problem& problem, const Sequences& keys, const View& table) {
  for (i32 sequence = 0; sequence < problem.batch; ++sequence) {
    const i32 used = ceil_div(keys.span(sequence).length, problem.page_size);
    for (i32 entry = 0; entry < used; ++entry) {
      const i64 page = table.index(sequence, entry);
      if (page < 0 || page >= problem.pages) {
        reject("page_table[", sequence, ", ", entry, "] is ", page, "; expected one of the ", problem.pages,
               " pages of k");
      }
    }
  }
}

}  // namespace

void check_lengths(const Sequences& sequences, i32 batch, const char* suffix) {
  if (sequences.starts) check_starts(sequences, batch, suffix);
  if (!sequences.starts && !sequences.lengths) return;
  for (i32 index = 0; index < batch; ++index) {
    const Span span = sequences.span(index);
    if (span.valid) continue;
    const i64 length = sequences.lengths ? sequences.given_length(index) : span.slot;
    if (length < 0 || length > span.slot) {
      if (sequences.summed) {
        reject("the sums of seqlens", suffix, " give sequence ", index, " a length of ", length,
               "; expected from 0 to ", span.slot, ", the rows of its slot");
      }
      reject("seqlens", suffix, '[', index, "] is ", length, "; expected from 0 to ", span.slot,
             ", the rows of its slot");
    }
    reject(sequences.lengths ? "seqlens" : "cu_seqlens", suffix, " gives sequence ", index, " a length of ", length,
           "; expected at most ", sequences.longest, ", the least of max_seqlen", suffix,
           " and the extents of bias and mask");
  }
}

void check_indices(const Problem& problem, const Sequences& queries, const Sequences& keys, const View& page_table) {
  check_lengths(queries, problem.batch, "_q");
  check_lengths(keys, problem.batch, "_kv");
  if (page_table) check_pages(problem, keys, page_table);
}

void check_scales(const char* name, const View& scales, i32 batch, i32 heads) {
  if (!scales) return;
  for (i32 sequence = 0; sequence < (scales.batch_stride == 0 ? lesser(batch, 1) : batch); ++sequence) {
    for (i32 head = 0; head < (scales.head_stride == 0 ? 1 : heads); ++head) {
      const float scale = *scales.at<float>(sequence, head, 0);
      if (!is_valid_scale(scale))
        reject(name, " is ", scale, " for sequence ", sequence, ", head ", head,
               "; expected a positive, finite number");
    }
  }
}

}  // namespace swath
