// The forward pass in FP8, for every band.
//
// The products are short beside the softmax, so a worker never waits for one: the next tile's scores are made under
// this tile's exponentials, and this tile's weighted values under the next one's maximum. The accumulator of 8-bit
// products keeps only 13 bits, so those values start from zero, and are added to the output in float32.
#pragma once

#include "kernels/hopper/query_cursor.cuh"
#include "kernels/hopper/softmax.cuh"
#include "kernels/hopper/unit_results.cuh"

namespace swath::hopper {

template <Operation kOp, QueryTiling kTiling>
class Fp8Forward {
  using Pipeline = QueryPipeline<kOp, kTiling, false>;
  using Scores = Accumulator<kTiling.keys>;
  using Rules = ScoreRules<kOp, kTiling.keys, false>;
  // The columns of one product with V. The registers hold no more beside a wide output.
  static constexpr i32 kWidth = kOp.value_width(), kPart = kWidth > 128 ? kWidth / 2 : kWidth;

 public:
  using Parameters = Arguments;

  static SWATH_INLINE void run(const Arguments& args) {
    Pipeline& pipe = block_shared<Pipeline>();
    pipe.run(args, [&](i32 worker) { Fp8Forward(args, pipe, worker).work(); });
  }

 private:
  SWATH_INLINE Fp8Forward(const Arguments& args, Pipeline& pipe, i32 worker)
      : args_(args), pipe_(pipe), at_(pipe, worker), results_(args, pipe, worker) {}

  SWATH_INLINE void work() {
    while (at_.next_unit()) {
      Scores first;
      issue_scores(first);
      at_.find_edges(args_.scores);
      rules_.start(args_.scores, Units<kOp, kTiling>::rows_of_unit(at_.note(at_.item)));
      out_.clear();
      finish_scores<true>(first);
      SWATH_NO_UNROLL
      while (at_.has_tile()) {
        Scores scores;
        if constexpr (kTiling.overlaps) issue_scores(scores);
        issue_values();
        if constexpr (!kTiling.overlaps) {
          finish_values(at_.tile - 1);
          issue_scores(scores);
        }
        finish_scores<false>(scores);
      }
      issue_values();
      const float factor = results_.finish_softmax(at_.item, softmax_);
      finish_values(at_.tile - 1);
      results_.finish_unit(at_.item, out_, factor);
    }
    results_.finish_work();
  }

  SWATH_INLINE void issue_scores(Scores& scores) {
    pipe_.key_ring.wait(at_.tile);
    begin_products();
    multiply<DType::e4m3, kOp.head_dim>(scores, rows_of(at_.query()), rows_of(pipe_.k[pipe_.key_ring.slot(at_.tile)]));
    commit_products();
  }
  // Turns them into exponents, and moves on.
  template <bool kFirst>
  SWATH_INLINE void finish_scores(Scores& scores) {
    constexpr bool kOverlaps = kTiling.overlaps && !kFirst;
    at_.find_keys();
    terms_ = rules_.terms(args_.scores, at_.key());
    wait_products<kOverlaps ? 1 : 0>(scores);
    at_.release_first(at_.tile);
    if (at_.at_last_tile()) at_.release_query();
    rules_.apply(args_.scores, terms_, scores, [](i32, float) {});
    at_.hide_edges(scores);
    const Exponents exponents = softmax_.template follow<kFirst>(scores, rules_.exponent_factors(args_.scores));
    if constexpr (kOverlaps) {
      finish_values(at_.tile - 1);
      settle(at_.tile == 0, out_, 0, out_.kCount);  // so that the exponents can take that product's registers
    }
    SWATH_UNROLL
    for (i32 i = 0; i < scores.kCount; ++i) exponents_[i] = exponents.of(scores[i], side_of(i));
    at_.next_tile();
  }

  // For the tile before the cursor's.
  SWATH_INLINE void issue_values() {
    rescale_[0] = softmax_.rescale[0];
    rescale_[1] = softmax_.rescale[1];
    SWATH_UNROLL
    for (i32 i = 0; i < exponents_.kCount; ++i) exponents_[i] = softmax_.weigh(exponents_[i], side_of(i));
    terms_.drop(exponents_);
    weights_.narrow(exponents_);
    at_.wait_for_summands(at_.tile - 1);
    issue_part(at_.tile - 1, 0);
  }
  SWATH_INLINE void finish_values(u32 tile) {
    SWATH_UNROLL
    for (i32 first = 0; first < kWidth; first += kPart) {
      if (first != 0) issue_part(tile, first);
      wait_products<0>(part_, weights_);
      if (first + kPart == kWidth) at_.release_last(tile);
      SWATH_UNROLL
      for (i32 i = 0; i < part_.kCount; ++i)
        out_[first / 2 + i] = fmaf(out_[first / 2 + i], rescale_[side_of(i)], part_[i]);
      if constexpr (kPart < kWidth) settle(tile == ~0U, out_, first / 2, part_.kCount);
    }
  }
  SWATH_INLINE void issue_part(u32 tile, i32 first_column) {
    const auto values = columns_of(pipe_.summands(tile), first_column);
    weights_.pin();
    begin_products();
    multiply<kTiling.keys>(part_, weights_, values, values);
    commit_products();
  }

  const Arguments& args_;
  Pipeline& pipe_;
  QueryCursor<kOp, kTiling, false> at_;
  UnitResults<kOp, kTiling> results_;
  Rules rules_;
  OnlineSoftmax<kOp> softmax_;
  typename Rules::Terms terms_;
  Scores exponents_;
  Operand<DType::e4m3, kTiling.keys> weights_;
  float rescale_[2];
  Accumulator<kPart> part_;
  Accumulator<kWidth> out_;
};

}  // namespace swath::hopper
