// How a problem is put to cuDNN. The table of limits and the graph both read it.
#pragma once

#include <array>

#include "core/problem.hpp"

namespace swath::cudnn {

inline bool is_ragged(const Problem& problem) { return problem.queries.ragged() || problem.keys.ragged(); }

// The same band, counted from the top-left diagonal wherever cuDNN needs that and it can be.
inline Band band_for(const Problem& problem) {
  Band band = problem.band;
  if (band.bottom_right && band.left == Band::kOpen && problem.queries.longest == 1) band.right = Band::kOpen;
  const bool has_left = band.left != Band::kOpen, has_right = band.right != Band::kOpen;
  if (!has_left && !has_right) band.bottom_right = false;
  if (!band.bottom_right || is_ragged(problem)) return band;
  const i32 shift = problem.keys.rows - problem.queries.rows;
  const bool needs_top_left = problem.has(kBias) || problem.has(kDropout);
  if (shift != 0 && !(needs_top_left && shift > 0 && shift <= band.left)) return band;
  return {has_left ? band.left - shift : band.left, has_right ? lesser(band.right + shift, Band::kOpen) : band.right,
          false};
}

// Whether cuDNN is given each sequence's lengths.
inline bool needs_lengths(const Problem& problem) {
  const Band& band = problem.band;
  const bool outruns_keys = problem.queries.rows > problem.keys.rows &&
                            (band.left != Band::kOpen || (band.right != Band::kOpen && band.bottom_right));
  // Otherwise its 16-bit backward pass gives what a part-filled tile lacks a logit of 0, which overflows where lse is
  // below -88. Before 9.15.1 it also reads out of bounds there.
  const bool has_tail = !problem.has(kFp8) && (problem.keys.rows % 128 != 0 || problem.queries.rows == 1);
  return is_ragged(problem) || outruns_keys || has_tail;
}

// Of a bias, with 1 for each axis that it repeats along.
inline std::array<i64, 4> stored_extents(const ScoreShape& shape, const View& view) {
  const auto stored = [](i32 extent, i64 stride) { return stride == 0 ? 1 : extent; };
  return {stored(shape.batch, view.batch_stride), stored(shape.heads, view.head_stride),
          stored(shape.queries, view.row_stride), shape.keys};
}

inline bool broadcasts(const Problem& problem, const View& bias) {
  const std::array<i64, 4> scores{problem.batch, problem.queries.heads, problem.queries.rows, problem.keys.rows};
  return stored_extents(problem.bias, bias) != scores;
}

}  // namespace swath::cudnn
