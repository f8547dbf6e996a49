#include "core/side.hpp"

#include <array>

namespace swath {

void expect_indices(const Argument& tensor) { tensor.expect_type({DType::int32, DType::int64}); }

void expect_token_rank(const Argument& tensor) {
  if (tensor.rank() != 3 && tensor.rank() != 4) tensor.reject_shape("4 axes, or 3 for packed [token, head, dim]");
}

i32 batch_of(const Argument& tensor, Axes axes, const Argument& starts) {
  if (tensor.rank() == 4) {
    if (starts) tensor.reject_shape("packed [token, head, dim], since ", starts.name(), " is given");
    return tensor.extent(axes.batch);
  }
  if (!starts) tensor.reject_shape("4 axes, or else ", starts.name(), " for packed [token, head, dim]");
  expect_indices(starts);
  if (starts.rank() != 1 || starts.extent(0) < 1) starts.reject_shape("[batch + 1]");
  return starts.extent(0) - 1;
}

Side side_of(const Argument& tensor, Axes axes) {
  if (tensor.extent(axes.head) < 1) tensor.reject_shape("at least one head");
  // Results and workspaces have up to some thousand bytes for each row and head, whatever this tensor's strides.
  const i64 rows = i64{greater(tensor.extent(axes.batch), 1)} * greater(tensor.extent(axes.row), 1);
  if (rows * tensor.extent(axes.head) > i64{1} << 40) tensor.reject_shape("at most 2^40 rows over all heads");
  return {.heads = tensor.extent(axes.head), .rows = tensor.extent(axes.row), .packed = tensor.rank() == 3};
}

void read_lengths(Side& side, i32 batch, const Argument& lengths, const char* bound_name, int64_t bound) {
  if (lengths) {
    expect_indices(lengths);
    lengths.expect_shape(std::array<int64_t, 1>{batch + (side.summed ? 1 : 0)},
                         side.summed ? "the [batch + 1] sums of the lengths" : "a length for each sequence");
    side.has_lengths = true;
  }
  if (bound < 0) reject(bound_name, " is ", bound, "; expected 0 or more");
  if (bound > 0 && bound < side.rows && !side.ragged()) {
    reject(bound_name, " is ", bound, "; expected at least ", side.rows, ", the length of every sequence");
  }
  side.longest = bound > 0 ? static_cast<i32>(lesser<int64_t>(bound, side.rows)) : side.rows;
}

Sequences sequences_of(const Side& side, const swath_tensor& starts, const swath_tensor& lengths) {
  constexpr Axes kPerSequence{.batch = 0};
  return {Argument("", starts).view(kPerSequence), Argument("", lengths).view(kPerSequence), side.rows, side.longest,
          side.summed};
}

}  // namespace swath
