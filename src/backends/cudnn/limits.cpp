#include "backends/cudnn/limits.hpp"

#include <array>
#include <cstdint>

#include "backends/cudnn/form.hpp"
#include "core/error.hpp"

namespace swath::cudnn {
namespace {

constexpr i32 kNever = 0;

struct Case : Problem {
  i32 sm, version;
  Band given = band_for(*this);

  bool on_blackwell() const { return sm / 10 == 10; }
  bool has_left() const { return given.left != Band::kOpen; }
  bool has_right() const { return given.right != Band::kOpen; }
  bool has_shifted_right() const { return has_right() && given.bottom_right; }
  bool is_packed() const { return queries.packed || keys.packed; }
  bool trains() const { return !has(kPages); }  // cuDNN's forward pass is always deterministic
  bool needs_order() const { return deterministic && trains(); }
  i32 widest() const { return greater(head_dim, v_dim); }
  bool has_multiples_of(i32 size) const { return head_dim % size == 0 && v_dim % size == 0; }
  bool is_huge() const {
    const auto rows = [&](const Side& side) { return side.packed ? side.rows : 1.0 * batch * side.longest; };
    const double elements = greater(rows(queries), rows(keys)) * queries.heads * widest();
    return elements >= 0x1p31 || greater(batch, queries.heads) > 65535;
  }
};

struct Limit {
  const char* what;
  i32 version;  // the first that has it
  bool (*applies)(const Case&);
};

constexpr std::array kLimits{
    // Swath could not keep its promises with these.
    Limit{"an empty batch", kNever,
          [](const Case& c) { return c.batch == 0 || c.queries.longest == 0 || c.keys.longest == 0; }},
    Limit{"a scale that is not positive", kNever, [](const Case& c) { return c.scale <= 0; }},
    Limit{"2^31 elements, or over 65,535 sequences or heads", kNever, [](const Case& c) { return c.is_huge(); }},
    Limit{"a bias with padded, packed or paged sequences", kNever,
          [](const Case& c) { return c.has(kBias) && is_ragged(c); }},
    Limit{"a float32 bias, or one that broadcasts over the keys", kNever,
          [](const Case& c) { return c.has(kBias) && (c.bias.dtype != c.dtype || c.bias.keys == 1); }},
    Limit{"FP8 on this device, where it has no 16-bit results", kNever,
          [](const Case& c) { return c.has(kFp8) && !c.on_blackwell(); }},

    // These follow cuDNN's manual and its support checks.
    Limit{"float32", kNever, [](const Case& c) { return c.dtype == DType::float32; }},
    Limit{"a head size that is no multiple of 8, or of 16 in FP8", kNever,
          [](const Case& c) { return !c.has_multiples_of(c.has(kFp8) ? 16 : 8); }},
    Limit{"this head size on this device", kNever,
          [](const Case& c) {
            const bool latent = (c.sm == 90 || c.on_blackwell()) && c.head_dim == 192 && c.v_dim == 128;
            return !latent && c.widest() > (c.sm == 90 && c.head_dim == c.v_dim ? 256 : 128);
          }},
    Limit{"one query with one key", kNever,
          [](const Case& c) { return c.queries.longest == 1 && c.keys.longest == 1; }},
    Limit{"anything with cuDNN 9.10.0 or 9.10.1, which have known faults", kNever,
          [](const Case& c) { return c.version == 91000 || c.version == 91001; }},
    Limit{"a window that is open on the right with cuDNN 9.14.0, which gets it wrong", kNever,
          [](const Case& c) { return c.version == 91400 && c.has_left() && !c.has_right() && c.keys.longest > 1024; }},
    Limit{"packed keys with queries that are not", kNever,
          [](const Case& c) { return c.keys.packed && !c.queries.packed; }},
    Limit{"one query with grouped heads and a right bound, which is a known fault", kNever,
          [](const Case& c) { return c.queries.longest == 1 && c.group() > 1 && c.has_right(); }},
    Limit{"one query with sinks", kNever, [](const Case& c) { return c.queries.longest == 1 && c.has(kSinks); }},
    Limit{"a bias or dropout with this bottom-right band; with equal lengths, pass diagonal=\"top_left\"", kNever,
          [](const Case& c) { return c.has_shifted_right() && (c.has(kBias) || c.has(kDropout)); }},
    Limit{"a bias in FP8", kNever, [](const Case& c) { return c.has(kFp8) && c.has(kBias); }},
    Limit{"a bottom-right band in FP8, unless lengths are multiples of 64 and keys are no fewer than queries", kNever,
          [](const Case& c) {
            const i32 queries = c.queries.longest, keys = c.keys.longest;
            return c.has(kFp8) && c.trains() && c.has_shifted_right() && (queries > keys || (queries | keys) % 64 != 0);
          }},

    // With these its workspace grows with queries x keys, or with sequences x the longest of them.
    Limit{"a deterministic backward in linear memory on this device; pass deterministic=False", kNever,
          [](const Case& c) { return c.needs_order() && !c.on_blackwell(); }},
    Limit{"dropout in linear memory on Blackwell", kNever,
          [](const Case& c) { return c.has(kDropout) && c.on_blackwell(); }},
    Limit{"a packed batch in linear memory on this device", kNever,
          [](const Case& c) { return c.is_packed() && c.sm != 90 && !c.on_blackwell(); }},
    Limit{"a packed batch in linear memory with FP8, or with a head size that is no multiple of 16", kNever,
          [](const Case& c) { return c.is_packed() && c.trains() && (c.has(kFp8) || !c.has_multiples_of(16)); }},

    // It has no such kernel for a bias or one query, and does not say in what order it sums the gradient of sinks.
    Limit{"a deterministic backward with a bias, sinks or one query; pass deterministic=False", kNever,
          [](const Case& c) { return c.needs_order() && (c.has(kBias) || c.has(kSinks) || c.queries.longest == 1); }},

    // Newest first, so that the reason names a version that is enough.
    Limit{"an FP8 backward, which is always deterministic", 91900,
          [](const Case& c) { return c.has(kFp8) && c.trains(); }},
    Limit{"FP8 with a head size above 128", 91900, [](const Case& c) { return c.has(kFp8) && c.widest() > 128; }},
    Limit{"a deterministic backward", 91800, [](const Case& c) { return c.needs_order(); }},
    Limit{"FP8 with 16-bit results", 91300, [](const Case& c) { return c.has(kFp8); }},
    Limit{"sinks", 91300, [](const Case& c) { return c.has(kSinks); }},
    Limit{"a head size above 128 on Blackwell", 91100,
          [](const Case& c) { return c.on_blackwell() && c.widest() > 128; }},
    // Earlier versions mask with the lowest float and not with -inf.
    Limit{"lengths, one query, keys that are no multiple of 128, a bias or dropout", 91002,
          [](const Case& c) { return needs_lengths(c) || c.has(kBias) || c.has(kDropout); }},
    Limit{"a window that is open on the right", 91002, [](const Case& c) { return c.has_left() && !c.has_right(); }},
    Limit{"Blackwell", 90700, [](const Case& c) { return c.sm >= 100; }},
    Limit{"a right window", 90600, [](const Case& c) { return c.has_right() && c.given.right > 0; }},
    Limit{"the bottom-right diagonal", 90600, [](const Case& c) { return c.given.bottom_right; }},
    Limit{"a left window", 90200, [](const Case& c) { return c.has_left(); }},
    Limit{"attention", 90000, [](const Case&) { return true; }},
};

bool is_contiguous(const ScoreShape& shape, const View& view) {
  const auto [batch, heads, queries, keys] = stored_extents(shape, view);
  return (batch == 1 || view.batch_stride == heads * queries * keys) &&
         (heads == 1 || view.head_stride == queries * keys) && (queries == 1 || view.row_stride == keys) &&
         (keys == 1 || view.column_stride == 1) && reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0;
}

bool is_one_value(const View& scale, i32 batch, i32 heads) {
  return (batch == 1 || scale.batch_stride == 0) && (heads == 1 || scale.head_stride == 0);
}

}  // namespace

std::string dotted(i32 version) { return concat(version / 10000, '.', version / 100 % 100, '.', version % 100); }

Refusal first_limit(const Problem& problem, const Device& device) {
  if (!device.cuda) return "needs tensors on a CUDA device";
  if (device.sm < 80) return concat("needs sm_80 or later; this device is sm_", device.sm);
  const Case given{problem, device.sm, device.cudnn_version};
  for (const Limit& limit : kLimits) {
    if (!limit.applies(given)) continue;
    if (limit.version == kNever) return concat("does not take ", limit.what);
    if (device.cudnn_version != 0 && device.cudnn_version < limit.version) {
      return concat("needs cuDNN ", dotted(limit.version), " for ", limit.what, "; this is ",
                    dotted(device.cudnn_version));
    }
  }
  return std::nullopt;
}

Refusal first_limit(const Problem& problem, Pass pass, const Operands& operands) {
  const i32 batch = problem.batch, heads = problem.queries.heads, key_heads = problem.keys.heads;
  const std::pair<const char*, bool> limits[]{
      {"a gradient through lse", static_cast<bool>(operands.d_lse)},
      {"max_logit or row_max with sinks, which it would count",
       (operands.row_max || operands.max_logit) && operands.sinks},
      {"a bias that is not contiguous and aligned to 16 bytes",
       (operands.bias && !is_contiguous(problem.bias, operands.bias)) ||
           (operands.d_bias && !is_contiguous(problem.bias, operands.d_bias))},
      // Its gradient needs memory for every score. Without that, 9.19 gave a wrong d_q for [batch, 1, 1, key].
      {"a backward pass with a bias that broadcasts",
       pass == Pass::backward && operands.bias && broadcasts(problem, operands.bias)},
      {"an FP8 scale for each sequence or head, as the recipes make; give one for each tensor",
       !is_one_value(operands.q_scale, batch, heads) || !is_one_value(operands.k_scale, batch, key_heads) ||
           !is_one_value(operands.v_scale, batch, key_heads) || !is_one_value(operands.d_out_scale, batch, heads)},
      {"an E4M3 d_out, in which the gradients of the scores would underflow",
       pass == Pass::backward && operands.d_out.dtype == DType::e4m3}};
  for (const auto& [what, applies] : limits) {
    if (applies) return concat("does not take ", what);
  }
  return std::nullopt;
}

}  // namespace swath::cudnn
