// The Hopper kernels as variants for jit::kernel_for.
#pragma once

#include <compare>
#include <tuple>

#include "jit/kernel.hpp"
#include "kernels/hopper/variant.hpp"

namespace swath::hopper {

// A structured binding has to name every member, so a new one cannot be left out of the key or the source.
inline auto members(const Operation& op) {
  const auto& [a, b, c, d, e, f, g, h, i] = op;
  return std::tuple{a, b, c, d, e, f, g, h, i};
}
inline auto members(const QueryTiling& tiling) {
  const auto& [a, b, c, d, e, f, g, h, i, j, k, l] = tiling;
  return std::tuple{a, b, c, d, e, f, g, h, i, j, k, l};
}
inline auto members(const KeyTiling& tiling) {
  const auto& [a, b, c, d, e, f, g, h] = tiling;
  return std::tuple{a, b, c, d, e, f, g, h};
}

struct KernelVariant {
  enum Kind {
    schedule,
    mask_hull,
    mask_tiles,
    merge_parts,
    tile_map,
    statistics,
    head_scales,
    forward,
    fp8_forward,
    ordered_backward,
    key_gradients,
    wide_key_gradients,
    query_gradients,
    sweep_backward,
    bias_gradient
  };

  Kind kind;
  Operation op;
  QueryTiling by_queries;  // a kernel has one of the two tilings
  KeyTiling by_keys;

  jit::Source source() const;
  i32 threads() const;
  i32 shared_bytes() const;
  bool keeps_queries() const;

  auto key() const { return std::tuple{kind, members(op), members(by_queries), members(by_keys)}; }
  std::strong_ordering operator<=>(const KernelVariant& other) const { return key() <=> other.key(); }
};

}  // namespace swath::hopper
