// How the scales of FP8 inputs reach the kernels, and how the backward pass fits P and dS into E5M2.
//
// dS is at most |dO| |V| + |delta|, with the greatest of each in a sequence's head.
// That bound is put near the top of the format, so nothing saturates, and 29 binades below it keep all their bits. The
// heads of a group add into one dK and dV, so their terms are brought to the scale of the largest.
#pragma once

#include "semantics/fp8.hpp"

namespace swath::hopper {

// The greatest over the rows of a sequence's query head, as the bits of floats that are not negative.
struct Extremes {
  u32 squared_d_out, delta;
  u32 squared_v;  // at the first head of a group
};

// Of a sequence's query head.
struct alignas(16) HeadScales {
  float logit, d_weight;  // from the products of stored values to q.k times the scale, and to dO.v after dropout
  // From P and dS to what is rounded, in the two passes. With folded statistics the first and last go into the
  // exponent, so they are logarithms, and the second leaves out the first.
  float weight, key_d_score, query_d_score;
  float d_q, d_k, d_v;  // from the sums to the gradients
};

struct Fp8Scales {
  View q, k, v, d_out;
  i32 heads, group;
  HeadScales* table;  // [batch][head], in the backward pass

  const HeadScales& of(i32 batch, i32 head) const { return table[i64{batch} * heads + head]; }
  float of_keys(const View& scales, i32 batch, u32 head) const { return scale_at(scales, batch, head / group); }

  // A scale that goes inside the exponent has to be divided by. Below this, all logits are as good as zero.
  float logit(float scale, bool scales_first, i32 batch, i32 head) const {
    constexpr float kLeast = 1e-20f;
    const float product = scale * scale_at(q, batch, head) * of_keys(k, batch, head);
    return !scales_first && product < kLeast ? kLeast : product;
  }
};

}  // namespace swath::hopper
