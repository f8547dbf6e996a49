// The score rules and dropout, on one thread's share of a tile. The tile's rows are queries, or keys if kKeyRows.
#pragma once

#include "kernels/hopper/key_ranges.cuh"
#include "kernels/hopper/staged_bias.cuh"
#include "kernels/tile/store.cuh"
#include "semantics/dropout.hpp"

namespace swath::hopper {

using namespace tile;

// A thread's two rows. Positions count from the start of the sequence.
struct ThreadRows {
  i32 batch;
  i32 head[2], position[2];
  bool exists[2];
  i32 columns;  // the length of the sequence along the other axis
  i32 offset;   // SequenceBand::offset
};

// What a product of stored values is multiplied by, to give a logit.
template <Operation kOp>
SWATH_INLINE float logit_scale(const ScoreArguments& args, i32 batch, i32 head) {
  return kOp.is_fp8() ? args.fp8.logit(args.scale, kOp.scales_first, batch, head) : args.scale;
}

template <Operation kOp>
using BiasBuffer = Optional<kOp.stages_bias(), StagedBias<false>::Buffer>;

template <Operation kOp, i32 kColumns, bool kKeyRows>
class ScoreRules {
  using Scores = Accumulator<kColumns>;
  using BiasElement = Choice<kOp.bias_dtype == DType::float32, u32, unsigned short>;
  static constexpr i32 kCount = Scores::kCount;
  // Where registers allow, dropout keeps its columns' words, which spares packing its decisions into bits.
  static constexpr bool kKeepsWords = kOp.key_width() + kOp.value_width() == 128 && !kOp.has(kBias | kMask);
  static constexpr bool kPairsBias = kOp.has(kBias) && !kOp.has(kMask) && kOp.bias_dtype != DType::float32;

 public:
  // What a tile needs besides its scores. None of it depends on them, so it is fetched under their product.
  struct Terms {
    i32 first_column;
    float addend[kOp.has(kBias | kMask) && !kPairsBias ? kCount : 1];  // the bias, or -inf where the mask hides
    u32 bias_pairs[kPairsBias ? kCount / 2 : 1];                       // the same in half the registers
    u32 kept[ceil_div(kCount, 32)];
    u32 row_words[2], column_words[kCount / 2], threshold;

    SWATH_INLINE void set_bias(i32 i, u32 bits) {
      if constexpr (kPairsBias) {
        bias_pairs[i / 2] = i % 2 == 0 ? bits : pick_bytes(bias_pairs[i / 2], bits, 0x5410);
      } else {
        addend[i] = kOp.bias_dtype == DType::float32 ? __uint_as_float(bits) : unpack<kOp.dtype>(bits).x;
      }
    }
    SWATH_INLINE float bias(i32 i) const {
      if constexpr (!kPairsBias) return addend[i];
      const float2 pair = unpack<kOp.dtype>(bias_pairs[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    }

    SWATH_INLINE bool keeps(i32 i) const {
      return Dropout::keeps(row_words[side_of(i)], column_words[i / 4 * 2 + i % 2], threshold);
    }
    SWATH_INLINE float dropped(i32 i, float value) const {
      return !kOp.has(kDropout) || (kKeepsWords ? keeps(i) : (kept[i / 32] >> i % 32 & 1) != 0) ? value : 0.0f;
    }
    SWATH_INLINE void drop(Scores& values) const {
      SWATH_UNROLL
      for (i32 i = 0; i < kCount; ++i) values[i] = dropped(i, values[i]);
    }
  };

  SWATH_INLINE void start(const ScoreArguments& args, const ThreadRows& rows) {
    rows_ = rows;
    if constexpr (kOp.has(kDropout)) {
      dropout_ = Dropout(args.dropout_seed.index(0), rows.batch);
      SWATH_UNROLL
      for (i32 side = 0; side < 2; ++side) row_words_[side] = word(!kKeyRows, side, rows.position[side]);
    }
    if constexpr (!kKeyRows) read_heads(args);
  }
  // Rows that are keys meet one head after another.
  SWATH_INLINE void set_head(const ScoreArguments& args, i32 head, const HeadScales& scales = {}) {
    rows_.head[0] = rows_.head[1] = head;
    scales_[0] = scales;
    read_heads(args);
  }

  // In FP8. The forward pass has only `logit`.
  SWATH_INLINE const HeadScales& scales(i32 side) const { return scales_[kKeyRows ? 0 : side]; }
  // What a score, as the softmax gets it, is multiplied by to give base-2 units.
  SWATH_INLINE float exponent_factor(const ScoreArguments& args, i32 side) const {
    return kOp.scales_first ? kLog2E : scale(args, side) * kLog2E;
  }
  SWATH_INLINE float2 exponent_factors(const ScoreArguments& args) const {
    return {exponent_factor(args, 0), exponent_factor(args, 1)};
  }
  // From the product of dO and V to the gradient of a probability that dropout has kept.
  SWATH_INLINE float d_weight_scale(const ScoreArguments& args, i32 side) const {
    return kOp.is_fp8() ? scales(side).d_weight : args.keep_scale;
  }

  // Says which tile the next call of terms() is for, and with key rows, which head.
  SWATH_INLINE void announce(const ScoreArguments& args, BiasBuffer<kOp>& buffer, i32 first_column, i32 head = 0) {
    if constexpr (kOp.stages_bias()) {
      const auto corner = [&](i32 side) {
        return start_of_row<unsigned short>(args.bias, side, kKeyRows ? head : rows_.head[side]) +
               (kKeyRows ? first_column * args.bias.row_stride : first_column);
      };
      staged_.send_for(buffer, args.bias, {corner(0), corner(1)},
                       first_column + kColumns <= rows_.columns && (!kKeyRows || rows_.exists[1]));
    }
  }

  // `buffer` is for callers that announce their tiles.
  template <class Buffer = Nothing>
  SWATH_INLINE Terms terms(const ScoreArguments& args, i32 first_column, const Buffer& buffer = {}) {
    Terms terms{.first_column = first_column};
    if constexpr (kOp.has(kBias)) {
      const auto keep = [&](i32 i, u32 bits) { terms.set_bias(i, bits); };
      constexpr bool kStaged = sizeof(Buffer) > sizeof(Nothing);
      if (!kStaged || !staged_.is_on_its_way()) {
        read<BiasElement>(args.bias, first_column, keep);
      } else if constexpr (kStaged) {
        staged_.take(buffer, terms.bias_pairs);
      }
    }
    if constexpr (kOp.has(kMask)) {
      read<unsigned char>(args.mask, first_column, [&](i32 i, u32 bits) {
        terms.addend[i] = (bits & 0xff) != 0 ? terms.addend[i] : -kInfinity;
      });
    }
    if constexpr (kOp.has(kDropout)) draw(args.drop_threshold, terms);
    return terms;
  }

  // From q.k to logits. `on_slope(i, slope)` gets the soft cap's derivative.
  // With kByRows it may leave out a term for each row, which it returns.
  template <bool kByRows = false, class OnSlope>
  SWATH_INLINE float2 apply(const ScoreArguments& args, const Terms& terms, Scores& scores, OnSlope on_slope) const {
    constexpr bool kSplits = kByRows && kOp.slopes_one_way;
    constexpr float kSign = kKeyRows ? 1 : -1;  // from ahead to a distance
    float ahead[2];
    SWATH_UNROLL
    for (i32 side = 0; side < 2; ++side) {
      const i32 across = terms.first_column + thread_column() - rows_.position[side];
      ahead[side] = static_cast<float>(kKeyRows ? across + rows_.offset : across - rows_.offset);
    }
    SWATH_UNROLL
    for (i32 i = 0; i < kCount; ++i) {
      float logit = kOp.scales_first ? scores[i] * scale(args, side_of(i)) : scores[i];
      if constexpr (kOp.has(kSoftcap)) {
        const auto capped = soft_cap(logit, args.softcap, args.inverse_softcap, [](float x) { return tanh(x); });
        logit = capped.logit;
        on_slope(i, capped.slope);
      }
      if constexpr (kOp.has(kBias)) logit += terms.bias(i);
      if constexpr (kSplits) {
        logit = with_alibi(logit, slopes_[side_of(i)], kSign * static_cast<float>(column_of(i)));
      } else if constexpr (kOp.has(kAlibi)) {
        logit = with_alibi(logit, slopes_[side_of(i)], fabsf(ahead[side_of(i)] + static_cast<float>(column_of(i))));
      }
      if constexpr (kOp.has(kMask)) logit = terms.addend[i] == -kInfinity ? -kInfinity : logit;
      scores[i] = logit;
    }
    if constexpr (!kSplits) return {};
    return {with_alibi(0.0f, slopes_[0], kSign * ahead[0]), with_alibi(0.0f, slopes_[1], kSign * ahead[1])};
  }

 private:
  // tanh.approx errs by 2^-11, which a cap of 50 would make 2% of a probability. This errs by about 2^-23.
  static SWATH_INLINE float tanh(float x) { return 1.0f - 2.0f * fast_reciprocal(1.0f + fast_exp2(2 * kLog2E * x)); }

  SWATH_INLINE u32 word(bool of_query, i32 side, i32 position) const {
    return of_query ? dropout_.query_word(rows_.head[side], position) : dropout_.key_word(position);
  }

  // Each lane hashes one column in 32, and the warp shares them.
  SWATH_INLINE void draw(u32 threshold, Terms& terms) const {
    const i32 lane = lane_index(), own_column = thread_column();
    terms.threshold = threshold;
    u32 lane_word = 0;
    SWATH_UNROLL
    for (i32 i = 0; i < kCount; ++i) {
      if (side_of(i) != 0) continue;
      if (column_of(i) % 32 == 0) lane_word = word(kKeyRows, 0, terms.first_column + column_of(i) + lane);
      terms.column_words[i / 4 * 2 + i % 2] = __shfl_sync(kAllLanes, lane_word, column_of(i) % 32 + own_column);
      SWATH_UNROLL
      for (i32 side = 0; side < 2; ++side) {
        const i32 element = i + 2 * side;
        terms.row_words[side] = row_words_[side];
        if (!kKeepsWords && terms.keeps(element)) terms.kept[element / 32] |= 1U << element % 32;
      }
    }
  }

  SWATH_INLINE float scale(const ScoreArguments& args, i32 side) const {
    return kOp.is_fp8() ? scales(side).logit : args.scale;
  }

  SWATH_INLINE void read_heads(const ScoreArguments& args) {
    SWATH_UNROLL
    for (i32 side = 0; side < 2 && kOp.is_fp8() && !kKeyRows; ++side) {
      if constexpr (kOp.d_out_dtype == DType::absent) {
        scales_[side].logit = logit_scale<kOp>(args, rows_.batch, rows_.head[side]);
      } else {
        scales_[side] = args.fp8.of(rows_.batch, rows_.head[side]);
      }
    }
    SWATH_UNROLL
    for (i32 side = 0; side < 2 && kOp.has(kAlibi); ++side) {
      slopes_[side] = __ldg(args.alibi_slopes.at<float>(rows_.batch, rows_.head[side], 0)) *
                      (kOp.scales_first ? 1.0f : args.inverse_scale);
    }
  }

  template <class Element>
  SWATH_INLINE const Element* start_of_row(const View& view, i32 side, i32 head) const {
    const i32 row = rows_.exists[side] ? rows_.position[side] : 0;
    return view.at<Element>(rows_.batch, head, kKeyRows ? 0 : row, kKeyRows ? row : 0);
  }

  // Calls visit(i, bits), where the element is in the low bits. One outside the sequence reads as some other.
  template <class Element, class Visit>
  SWATH_INLINE void read(const View& view, i32 first_column, Visit visit) const {
    using Pair = Choice<sizeof(Element) == 1, unsigned short, Choice<sizeof(Element) == 2, u32, u64>>;
    const i64 step = kKeyRows ? view.row_stride : view.column_stride;
    const i32 column = first_column + thread_column();
    const Element* starts[2] = {start_of_row<Element>(view, 0, rows_.head[0]),
                                start_of_row<Element>(view, 1, rows_.head[1])};
    const auto each = [&](auto fetch) {
      SWATH_UNROLL
      for (i32 i = 0; i < kCount; ++i) visit(i, fetch(i, starts[side_of(i)]));
    };
    const auto unpaired = [&](const Element* start) {
      return reinterpret_cast<u64>(start + column) % sizeof(Pair) != 0;
    };
    const bool whole = first_column + kColumns <= rows_.columns && static_cast<u64>(step) < kMaxRows / kColumns;
    if (!any_lane(!whole || (!kKeyRows && (step != 1 || unpaired(starts[0]) || unpaired(starts[1]))))) {
      each([&](i32 i, const Element* start) -> u32 {
        if constexpr (kKeyRows) {
          return __ldg(start + column * step + column_of(i) * static_cast<i32>(step));
        } else {
          return __ldg(reinterpret_cast<const Pair*>(start + column) + column_of(i) / 2) >> i % 2 * 8 * sizeof(Element);
        }
      });
    } else if (uniform(rows_.columns) > 0) {
      each([&](i32 i, const Element* start) -> u32 {
        return __ldg(start + min(column + column_of(i), rows_.columns - 1) * step);
      });
    }
  }

  ThreadRows rows_;
  StagedBias<kKeyRows> staged_;
  HeadScales scales_[2];
  float slopes_[2];
  Dropout dropout_{0, 0};
  u32 row_words_[2];
};

}  // namespace swath::hopper
