#include "backends/hopper/tiling.hpp"

#include <numeric>

#include "backends/common/tensors.hpp"
#include "kernels/hopper/sweep_segment.hpp"

namespace swath::hopper {
namespace {

constexpr i32 kElementBytes = 2;

// These need registers of their own for every score, and the others a few for each row.
constexpr Features kTerms = kBias | kMask, kRules = kTerms | kAlibi | kDropout | kSoftcap;

i32 band_width(const Problem& problem) { return problem.band.left + problem.band.right + 1; }
bool is_narrow(const Problem& problem) { return band_width(problem) <= kNarrowBand; }
i32 both_widths(const Operation& op) { return op.key_width() + op.value_width(); }
bool is_small(const Operation& op) { return both_widths(op) == 128; }
bool is_wide(const Operation& op) { return op.key_width() > 128 || op.value_width() > 128; }

Operation operation_for(const Problem& problem, Features features, bool keeps_max) {
  // Scaling inside the exponent needs a scale that keeps the order of the scores, and that can be divided by.
  const bool plain_scale = problem.scale > 1e-12f && problem.scale < 1e12f;
  const Features need_logits = kBias | kSoftcap | (problem.has(kFp8) ? kAlibi : Features{});
  const bool scales_first = !plain_scale || (features & need_logits) != 0;
  return {.dtype = problem.dtype,
          .head_dim = round_up(problem.head_dim, 8),
          .v_dim = round_up(problem.v_dim, 8),
          .features = features,
          .bias_dtype = problem.bias.dtype,
          .scales_first = scales_first,
          .keeps_max = keeps_max,
          .slopes_one_way =
              (features & kAlibi) != 0 && problem.band.right <= lesser(problem.band.alibi_shift, 0) && !scales_first};
}

// Packing a group's heads into a unit's rows leaves it fewer positions, and so fewer keys on the band's edges. A
// number that does not divide 64 leaves rows idle, which only a narrow band repays.
i32 heads_per_unit(const Problem& problem) {
  const i32 most_idle_rows = is_narrow(problem) ? 4 : 1;
  i32 heads = 16;
  while (problem.group() % heads != 0 || kUnitRows % heads > most_idle_rows) --heads;
  return heads;
}

// The keys that two units see together.
i32 span_of_pair(const Problem& problem, i32 heads) {
  return band_width(problem) + kUnitRows / heads * (problem.group() / heads % 2 == 0 ? 1 : 2) - 1;
}

// The tile that covers a pair of units at least cost, where a step costs as much as 32 more keys.
i32 fitted_keys(const Problem& problem, const Operation& op, i32 heads, i32 most) {
  if (op.has(kTerms)) return 64;
  if (op.anchors_tiles()) return is_small(op) || is_wide(op) ? 64 : 128;        // a power of two, like a page
  if (!is_narrow(problem)) return lesser(most, op.has(kKeyRange) ? 112 : 128);  // ranges are often short
  const auto cost = [&](i32 keys) { return ceil_div(span_of_pair(problem, heads), keys) * (keys + 32); };
  i32 best = 64;
  for (i32 keys = 80; keys <= most; keys += 16) best = cost(keys) < cost(best) ? keys : best;
  return best;
}

// What is left of shared memory for tiles of keys, where each worker has this many columns of its own.
i32 spare_columns(const QueryTiling& tiling, i32 own_columns) {
  constexpr i32 kNotesAndBarriers = 3072;
  const i32 own_bytes = tiling.workers * kUnitRows * own_columns * kElementBytes;
  return (kSharedBytes - kNotesAndBarriers - own_bytes) / (tiling.keys * kElementBytes);
}

// Spends it on stages of K and V, K first.
QueryTiling with_stages(QueryTiling tiling, const Operation& op, i32 query_columns) {
  const i32 most_stages = tiling.lockstep ? 3 : 8;
  const i32 own_columns = tiling.query_stages * query_columns + (tiling.stages_output ? op.value_width() : 0) +
                          (op.stages_bias() ? tiling.keys : 0);
  const i32 columns = spare_columns(tiling, own_columns);
  tiling.value_stages = lesser(columns / both_widths(op), most_stages);
  tiling.key_stages = lesser((columns - tiling.value_stages * op.value_width()) / op.key_width(), most_stages);
  if (tiling.value_stages >= 4) tiling.key_stages = tiling.value_stages;  // so that they can share a ring
  return tiling;
}

// In FP8, K and V share their stages, and at least two tiles are kept for transposing. For dQ each worker has a
// LongSum.
QueryTiling with_fp8_stages(QueryTiling tiling, const Operation& op, bool for_gradient) {
  const i32 key_width = op.stored(op.key_width()), both = key_width + op.stored(op.value_width());
  const i32 own_columns = for_gradient
                              ? tiling.query_stages * both + op.key_width() + (tiling.folds_statistics ? 16 : 0)
                              : tiling.query_stages * key_width + (tiling.stages_output ? op.value_width() : 0);
  const i32 columns = spare_columns(tiling, own_columns),
            transposed = (for_gradient ? op.key_width() : op.value_width()) / 2;
  tiling.key_stages = lesser((columns - 2 * transposed) / both, 8);
  tiling.value_stages = lesser((columns - tiling.key_stages * both) / transposed, tiling.key_stages);
  return tiling;
}

// At head size 64 the exponentials take as long as the products, and many free workers hide that best.
QueryTiling small_forward_tiling(const Problem& problem, const Operation& op, i32 heads) {
  const bool only_staged_bias = op.stages_bias() && (op.features & kRules) == kBias;
  const bool needs_registers = op.has(kTerms) && !only_staged_bias;
  QueryTiling tiling{.workers = needs_registers ? 3 : 4,
                     .heads = heads,
                     .keys = 64,
                     .query_stages = 2,
                     .overlaps = needs_registers || !op.has(kRules),
                     .stages_output = true};
  if (heads >= 4 && span_of_pair(problem, heads) <= 144 && !op.has(kRules) && !op.anchors_tiles()) {
    tiling.workers = 3;
    tiling.keys = greater(round_up(span_of_pair(problem, heads), 16), 64);  // one step does the whole unit
    tiling.overlaps = false;
  }
  return tiling;
}

QueryTiling forward_tiling(const Problem& problem, const Operation& op) {
  const i32 heads = heads_per_unit(problem);
  if (is_small(op)) return small_forward_tiling(problem, op, heads);
  QueryTiling tiling{.workers = 2, .heads = heads, .keys = 64, .query_stages = 1, .lockstep = true, .overlaps = true};
  if (op.value_width() > 128 || op.key_width() > 192 || (is_wide(op) && op.has(kRules))) return tiling;

  tiling.chained = tiling.stages_output = tiling.holds_query = true;
  tiling.keys = fitted_keys(problem, op, heads, is_wide(op) ? 112 : op.features == 0 ? 144 : 128);
  if (op.has(kDropout | kSoftcap) && !op.has(kTerms)) {
    tiling.holds_query = false;
    tiling.query_stages = 2;
  }
  return tiling;
}

// A transposed tile is whole slabs of 64 keys. Beside the output, the registers hold a tile's own product with V.
i32 fp8_keys(const Problem& problem, const Operation& op, i32 heads) {
  if (op.has(kRules) || op.value_width() > 128) return 64;
  if (op.anchors_tiles() || !is_narrow(problem)) return 128;
  return ceil_div(span_of_pair(problem, heads), 64) % 2 == 0 || span_of_pair(problem, heads) > 192 ? 128 : 64;
}

QueryTiling fp8_forward_tiling(const Problem& problem, const Operation& op) {
  const i32 heads = heads_per_unit(problem);
  if (is_small(op))
    return {.workers = 3,
            .heads = heads,
            .keys = 64,
            .query_stages = 2,
            .overlaps = !op.has(kRules),
            .stages_output = true};
  QueryTiling tiling{.workers = 2, .heads = heads, .keys = fp8_keys(problem, op, heads), .query_stages = 1};
  if (op.value_width() > 128) return tiling;
  tiling.overlaps = tiling.stages_output = true;
  tiling.query_stages = is_wide(op) ? 1 : 2;
  return tiling;
}

// Folding comes too early for dropout.
bool can_fold(const Operation& op) { return !op.scales_first && !op.has(kDropout); }

BackwardKernels fp8_backward_kernels(const Problem& problem, const Operation& op, bool has_d_lse) {
  const i32 heads = heads_per_unit(problem);
  // Folding divides delta by dO's scale, which need not suit d_lse.
  const bool folds = !is_wide(op) && can_fold(op) && !has_d_lse;
  const QueryTiling second{.workers = 2,
                           .heads = heads,
                           .keys = is_wide(op) ? 64 : fp8_keys(problem, op, heads),
                           .query_stages = 1,
                           .overlaps = !is_wide(op) && !op.has(kRules),
                           .folds_statistics = folds};
  const KernelVariant by_queries{KernelVariant::query_gradients, op, with_fp8_stages(second, op, true)};
  KeyTiling tiling{.d_q = QueryGradient::by_other_pass, .query_stages = 4, .key_stages = 1, .transposed_stages = 3};
  if (!is_wide(op)) {
    tiling.folds_statistics = folds;
    return {{KernelVariant::key_gradients, op, {}, tiling}, by_queries};
  }
  const bool roomy = lesser(op.key_width(), op.value_width()) <= 128 && both_widths(op) <= 320;
  tiling.shares_keys = true;
  tiling.query_stages = roomy ? 3 : 2;
  tiling.transposed_stages = roomy ? 2 : 1;
  return {{KernelVariant::wide_key_gradients, op, {}, tiling}, by_queries};
}

KeyTiling backward_tiling(const Operation& op) {
  const bool folds = can_fold(op);
  if (is_wide(op)) {
    const bool roomy = both_widths(op) <= 320 && greater(op.key_width(), op.value_width()) == 192;
    return {.d_q = QueryGradient::by_other_pass,
            .query_stages = roomy ? 3 : 2,
            .key_stages = 1,
            .held_columns = roomy && !op.has(kRules) ? 192 : 0,
            .shares_keys = true};
  }
  if (!is_small(op)) {
    return {.d_q = QueryGradient::by_workers, .query_stages = 2, .key_stages = 1, .sums = 2, .folds_statistics = folds};
  }
  return {.d_q = QueryGradient::by_third,
          .query_stages = 4,
          .key_stages = 2,
          .sums = op.stages_bias() ? 2 : 3,
          .folds_statistics = folds};
}

// Drawing a ticket takes as long as a short item, so those are bundled, as far as the balance allows.
Grain plain_grain(const Problem& problem, const Device& device, i32 positions) {
  const i64 least_blocks = gpu::row_count(gpu::query_extents(problem)) / kUnitRows;
  return {.positions = positions,
          .group = problem.group(),
          .bundle_blocks = static_cast<i32>(lesser<i64>(least_blocks / device.multiprocessors / 2, 64)),
          .bundle_heads = std::gcd(problem.keys.heads, 4),
          .parts = 1,
          .multiprocessors = device.multiprocessors};
}

// A pass of a few short items cannot repay a kernel that sorts them and clears their counter. Without one, each block
// may get the longest of them. Decoding runs at the speed of memory, which minds that less.
void settle_brevity(Grain& grain, const Problem& problem, const Device& device) {
  constexpr i64 kMostWaves = 4, kMostLateKeys = 1024;
  const i64 items =
      i64{problem.batch} * problem.keys.heads * grain.tiles_of(problem.queries.longest, problem.keys.longest);
  const i64 waves = ceil_div<i64>(items * grain.parts, device.multiprocessors);
  const i64 across = grain.by_keys ? i64{lesser(problem.queries.longest, band_width(problem))} * grain.group
                                   : lesser(problem.keys.longest, band_width(problem)) / grain.parts;
  const bool ragged = problem.queries.ragged() || problem.keys.ragged();
  const bool decodes = grain.is_one_item(problem.queries.longest), alike = decodes && !ragged;
  grain.brief = !problem.has(kKeyRange) && !problem.has(kMask) && waves <= kMostWaves &&
                (alike || (waves - 1) * across <= kMostLateKeys * (decodes ? 4 : 1));
  if (grain.brief && ragged) grain.bundle_blocks = 0;
}

// Splits the keys where there are too few items, within a bound on the partial results.
i32 forward_parts(const Problem& problem, const Device& device, const QueryTiling& tiling, i64 items) {
  constexpr i64 kMostParts = 32, kSpareBytes = 2 << 20;
  const i64 part_bytes = gpu::row_count(gpu::query_extents(problem)) * round_up(problem.v_dim, 8) * sizeof(float);
  if (problem.has(kBatchInvariant) || part_bytes == 0 || items >= 2 * device.multiprocessors) return 1;
  const i32 tiles = ceil_div(lesser(problem.keys.longest, band_width(problem) + kUnitRows), tiling.keys);
  const bool triangular = is_triangular(problem.band.over(problem.queries.longest, problem.keys.longest));
  const auto most = static_cast<i32>(lesser(1 + kSpareBytes / part_bytes, kMostParts));
  return Splitting{static_cast<i32>(items), tiles, 1, triangular, 0.05f}.best(most, device.multiprocessors);
}

Grain query_grain(const Problem& problem, const Device& device, const KernelVariant& kernel) {
  const QueryTiling& tiling = kernel.by_queries;
  Grain grain = plain_grain(problem, device, tiling.positions());
  grain.units_across = problem.group() / tiling.heads;
  const i64 sequences = gpu::query_extents(problem).batch, units = grain.query_units(problem.queries.rows);
  // A tile that is fitted to a pair of units serves just those. Items shrink where they are too few to go round.
  grain.units_per_item = tiling.keys == 64 ? tiling.workers : 2;
  if (!tiling.lockstep) {
    const i64 share = ceil_div<i64>(sequences * problem.keys.heads * units, device.multiprocessors);
    grain.units_per_item = static_cast<i32>(clamped<i64>(share, 1, grain.units_per_item));
  }
  if (kernel.kind != KernelVariant::query_gradients) {
    const i64 items =
        greater<i64>(sequences * ceil_div<i64>(units, grain.units_per_item), problem.batch) * problem.keys.heads;
    grain.parts = forward_parts(problem, device, tiling, items);
  }
  // A line may stand in both halves of L2, and Q and the output pass through too.
  grain.cached_keys = device.l2_bytes / 3 / ((problem.head_dim + problem.v_dim) * size_of(problem.input_dtype()));
  // Narrow bands, ranges and few queries run at the speed of memory, which is best on a few long runs of addresses.
  const bool streams = problem.has(kKeyRange) || problem.queries.longest <= tiling.positions() * grain.units_per_item;
  grain.least_together = streams ? 8 : 1;
  grain.most_together = is_narrow(problem) ? 16 : kMaxRows;
  settle_brevity(grain, problem, device);
  return grain;
}

Grain key_grain(const Problem& problem, const Device& device, const KeyTiling& tiling) {
  constexpr i32 kMostParts = 16;
  Grain grain = plain_grain(problem, device, tiling.keys());
  grain.by_keys = true;
  grain.makes_all_gradients = tiling.ordered();
  // With one or two heads, the items that run together are neighbours, and must not meet a tile of dQ at once.
  const gpu::Extents keys = gpu::key_extents(problem);
  const bool slides_far = band_width(problem) <= problem.queries.longest / 4;
  const bool slides = band_width(problem) <= problem.queries.longest / 2;
  grain.heads_outer = is_narrow(problem) || (slides && i64{keys.batch} * keys.heads <= 2);
  // Passing a tile of dQ on takes about 3 us.
  const i32 steps_per_handover = grain.heads_outer ? 1 : tiling.d_q == QueryGradient::by_third ? 5 : 2;
  grain.spacing = tiling.ordered() ? steps_per_handover * device.multiprocessors : 0;
  // Few heads at a time share most in L2. More make shorter chains of items that wait for each other, which matters
  // where items are short, or where a window slides a long way.
  const bool short_items =
      problem.has(kKeyRange) || problem.has(kMask) || (grain.heads_outer && tiling.d_q == QueryGradient::by_third);
  grain.least_together = short_items ? 16 : slides_far ? 8 : 4;
  grain.run = 16;
  grain.run_from = problem.has(kMask) ? kMaxRows : 40;  // a run would wait for a tile that all queries see

  if (tiling.can_read_lengths()) settle_brevity(grain, problem, device);

  // Parts need a float32 copy of dK and dV, so they are only for problems with few keys in all.
  const bool sorted = (problem.queries.ragged() || problem.keys.ragged()) && !grain.brief;
  if (gpu::row_count(keys) < i64{2} * device.multiprocessors * tiling.keys() && problem.batch > 0) {
    grain.parts = kMostParts;
    grain.key_rows = sorted ? keys.batch * keys.rows : 0;
    const SequenceBand longest = problem.band.over(problem.queries.longest, problem.keys.longest);
    if (grain.order(longest, keys.heads * (sorted ? 1 : problem.batch)).parts == 1) grain.parts = 1;
  }
  return grain;
}

// Segments are as long as the balance allows, since each repeats two tiles.
Grain sweep_grain(const Problem& problem, const Device& device) {
  constexpr i64 kShortest = 8, kPerBlock = 4;
  const i32 heads = gpu::query_extents(problem).batch * problem.keys.heads;
  const i32 tiles = greater(ceil_div(problem.queries.rows, kUnitRows), 1);
  const i64 length =
      problem.queries.ragged()
          ? clamped<i64>(i64{heads} * tiles / device.multiprocessors / kPerBlock, kShortest,
                         greater<i64>(tiles, kShortest))
          : ceil_div(tiles, Splitting{heads, tiles, 1, false, 0}.best(
                                ceil_div(4 * device.multiprocessors, greater(heads, 1)), device.multiprocessors));
  Grain grain = plain_grain(problem, device, static_cast<i32>(length) * kUnitRows);
  grain.makes_all_gradients = true;
  grain.units_across = grain.units_per_item = 1;
  grain.least_together = grain.most_together = 16;
  settle_brevity(grain, problem, device);
  return grain;
}

}  // namespace

KernelVariant forward_kernel(const Problem& problem, bool keeps_max) {
  const Operation op = operation_for(problem, problem.features, keeps_max);
  if (op.is_fp8()) return {KernelVariant::fp8_forward, op, with_fp8_stages(fp8_forward_tiling(problem, op), op, false)};
  return {KernelVariant::forward, op, with_stages(forward_tiling(problem, op), op, op.key_width())};
}

BackwardKernels backward_kernels(const Problem& problem, DType d_out_dtype, bool has_d_lse) {
  // Without keys, steps still run to write the zeros of dQ, but a bias or mask has no element for them to read.
  const Features unused = kSinks | kBatchInvariant | (problem.keys.longest == 0 ? kTerms : 0);
  Operation op = operation_for(problem, problem.features & ~unused, false);
  op.d_out_dtype = d_out_dtype;
  if (op.is_fp8()) return fp8_backward_kernels(problem, op, has_d_lse);
  if (is_small(op) && op.features == 0 && !op.scales_first && band_width(problem) <= kWidestSweep) {
    return {{KernelVariant::sweep_backward, op}};
  }
  const KeyTiling tiling = backward_tiling(op);
  if (tiling.ordered()) return {{KernelVariant::ordered_backward, op, {}, tiling}};
  const bool roomy = op.key_width() == 192 && op.value_width() <= 128 && op.features == 0;
  const QueryTiling second{
      .workers = 2, .heads = heads_per_unit(problem), .keys = roomy ? 96 : 64, .query_stages = 1, .lockstep = roomy};
  return {{KernelVariant::wide_key_gradients, op, {}, tiling},
          KernelVariant{KernelVariant::query_gradients, op, with_stages(second, op, both_widths(op))}};
}

Grain grain_for(const Problem& problem, const Device& device, const KernelVariant& kernel) {
  if (kernel.kind == KernelVariant::sweep_backward) return sweep_grain(problem, device);
  return kernel.keeps_queries() ? query_grain(problem, device, kernel) : key_grain(problem, device, kernel.by_keys);
}

}  // namespace swath::hopper
