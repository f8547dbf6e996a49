// The running softmax of a thread's two rows.
#pragma once

#include "kernels/hopper/variant.hpp"
#include "kernels/tile/fragment.cuh"

namespace swath::hopper {

using namespace tile;

struct Exponents {
  float factors[2], shifts[2];

  SWATH_INLINE float of(float score, i32 side) const { return fmaf(score, factors[side], shifts[side]); }
};

// Weights are exp2((score - reference) * factor + kLift). A row's bits never depend on the other rows.
//
// The reference follows the maximum lazily: it moves only when a weight would pass 2^kSlack, so most tiles need no
// shuffle and no rescaling. With kByTile it moves to each tile's maximum, downwards too, so that every tile has the
// whole range of E4M3, even after a key that takes most of the attention. It stays only for tiles that are negligible.
template <Operation kOp>
struct OnlineSoftmax {
  static constexpr bool kByTile = kOp.is_fp8();
  // A bound that is never negative would keep sending a low reference the long way.
  static constexpr bool kBoundsTops = !kByTile && !kOp.keeps_max && !kOp.has(kBias | kAlibi);
  static constexpr float kSlack = 8, kNegligible = -40;
  static constexpr float kLift = kByTile ? 8 : 0, kUnlifted = kByTile ? 0x1p-8f : 1;
  // Beyond this exponent, rounding reference * factor would show in the results.
  static constexpr float kLarge = 1024;
  static constexpr float kLowest = -0x1.fffffep127f;

  float reference[2];
  float sum[2];      // this thread's share
  float maximum[2];  // likewise; exact
  float rescale[2];  // what the weighted values so far must be multiplied by, if `owed`
  bool owed;

  // Settles the reference for a tile, and gives what turns its scores into exponents. The factors are positive. With
  // `slopes_one_way`, the scores still lack a term for each row.
  template <bool kFirst, i32 kColumns>
  SWATH_INLINE Exponents follow(Accumulator<kColumns>& scores, float2 factor_pair, float2 row_terms = {}) {
    Exponents exponents{{factor_pair.x, factor_pair.y}};
    auto& [factors, shift] = exponents;
    constexpr bool kBounds = kBoundsTops && !kFirst;
    float terms[2] = {row_terms.x, row_terms.y};
    float top[2];
    kBounds ? bound_tops(scores, top) : find_tops(scores, top);
    SWATH_UNROLL
    for (i32 side = 0; side < 2 && kOp.slopes_one_way; ++side) top[side] += terms[side];
    bool moves = kFirst || kByTile;
    SWATH_UNROLL
    for (i32 side = 0; side < 2 && !kFirst && !kByTile; ++side) {
      shift[side] = -reference[side] * factors[side];
      moves |= must_move(top[side], factors[side], shift[side]);
    }
    if constexpr (!kFirst && !kByTile) moves = any_lane(moves);
    owed = moves && !kFirst;
    if (moves) {
      if constexpr (kBounds) find_tops(scores, top);
      SWATH_UNROLL
      for (i32 distance = 1; distance < 4; distance *= 2) {
        const float others[2] = {__shfl_xor_sync(kAllLanes, top[0], distance),
                                 __shfl_xor_sync(kAllLanes, top[1], distance)};
        top[0] = fmaxf(top[0], others[0]);
        top[1] = fmaxf(top[1], others[1]);
      }
    }
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side) maximum[side] = kFirst ? top[side] : fmaxf(maximum[side], top[side]);
    if (moves) move<kFirst>(top, factors, shift, terms, scores);
    SWATH_UNROLL
    for (i32 side = 0; side < 2 && kOp.slopes_one_way; ++side)
      shift[side] = fmaf(terms[side], factors[side], shift[side]);
    return exponents;
  }
  // `opens` is true of a row's very first.
  SWATH_INLINE float weigh(float exponent, i32 side, bool opens = false) {
    const float weight = fast_exp2(exponent);
    sum[side] = opens ? weight : sum[side] + weight;
    return weight;
  }
  // Turns scores into weights.
  template <bool kFirst, i32 kColumns>
  SWATH_INLINE void absorb(Accumulator<kColumns>& scores, float2 factors, float2 row_terms) {
    const Exponents exponents = follow<kFirst>(scores, factors, row_terms);
    SWATH_UNROLL
    for (i32 i = 0; i < scores.kCount; ++i)
      scores[i] = weigh(exponents.of(scores[i], side_of(i)), side_of(i), kFirst && i == 2 * side_of(i));
  }

 private:
  // The greatest of this thread's scores in each row.
  template <i32 kColumns>
  static SWATH_INLINE void find_tops(const Accumulator<kColumns>& scores, float (&top)[2]) {
    float tops[4];
    SWATH_UNROLL
    for (i32 i = 0; i < scores.kCount; ++i) tops[i % 4] = i < 4 ? scores[i] : fmaxf(tops[i % 4], scores[i]);
    top[0] = fmaxf(tops[0], tops[1]);
    top[1] = fmaxf(tops[2], tops[3]);
  }
  // The same, or 0 where that is more. It takes half the instructions, as integers have a maximum of three.
  template <i32 kColumns>
  static SWATH_INLINE void bound_tops(const Accumulator<kColumns>& scores, float (&top)[2]) {
    i32 bits[2] = {};
    SWATH_UNROLL
    for (i32 i = 0; i < scores.kCount; i += 2)
      bits[side_of(i)] = __vimax3_s32(bits[side_of(i)], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    top[0] = __int_as_float(bits[0]);
    top[1] = __int_as_float(bits[1]);
  }

  static SWATH_INLINE bool is_large(float shift) { return fabsf(shift) > kLarge; }
  static SWATH_INLINE bool must_move(float top, float factor, float shift) {
    return fmaf(top, factor, shift) > kSlack | is_large(shift);
  }

  template <bool kFirst, i32 kColumns>
  SWATH_INLINE void move(const float (&top)[2], const float (&factors)[2], float (&shift)[2], float (&terms)[2],
                         Accumulator<kColumns>& scores) {
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side) {
      const float factor = factors[side];
      float moved = top[side];
      if constexpr (kFirst || !kByTile) moved = fmaxf(kFirst ? kLowest : reference[side], moved);
      if constexpr (kFirst && kByTile) rescale[side] = sum[side] = 0;
      if constexpr (!kFirst) {
        const bool moves =
            kByTile ? (moved - maximum[side]) * factor > kNegligible : must_move(moved, factor, shift[side]);
        if (!moves) moved = reference[side];
        rescale[side] = fast_exp2((reference[side] - moved) * factor);
        sum[side] *= rescale[side];
      }
      reference[side] = moved;
      shift[side] = kByTile ? fmaf(-moved, factor, kLift) : -moved * factor;
    }
    if (__builtin_expect(any_lane(is_large(shift[0]) | is_large(shift[1])), 0)) {
      float exact[2], own[2];
      SWATH_UNROLL
      for (i32 side = 0; side < 2; ++side) {
        exact[side] = is_large(shift[side]) ? reference[side] : 0;
        own[side] = is_large(shift[side]) ? terms[side] : 0;  // to round as it did in the reference
        terms[side] -= own[side];
        shift[side] = is_large(shift[side]) ? kLift : shift[side];
      }
      SWATH_UNROLL
      for (i32 i = 0; i < scores.kCount; ++i)
        scores[i] = (kOp.slopes_one_way ? scores[i] + own[side_of(i)] : scores[i]) - exact[side_of(i)];
    }
  }
};

}  // namespace swath::hopper
