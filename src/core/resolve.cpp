// Checks the inputs and options of a request.
#include <array>
#include <cmath>
#include <limits>

#include "core/axes.hpp"
#include "core/request.hpp"
#include "core/side.hpp"

namespace swath {
namespace {

void expect_head_size(const Argument& tensor) {
  const i32 size = tensor.extent(tensor.rank() - 1);
  if (size < 1 || size > kMaxHeadSize) tensor.reject_shape("a head size from 1 to ", kMaxHeadSize);
}

void read_pages(Problem& problem, const swath_request& request) {
  const Argument k("k", request.k), table("page_table", request.page_table);
  if (k.rank() != 4 || k.extent(kPageAxes.row) < 1) {
    k.reject_shape("[page, page size, head, dim] with a page size of 1 or more, since page_table is given");
  }
  if (request.cu_seqlens_kv.dtype != SWATH_ABSENT)
    reject("cu_seqlens_kv is given with page_table; expected seqlens_kv alone");
  if (request.seqlens_kv.dtype == SWATH_ABSENT) reject("seqlens_kv is missing; page_table needs it");
  expect_indices(table);
  if (table.rank() != 2 || table.extent(0) != problem.batch)
    table.reject_shape('[', problem.batch, ", pages per sequence]");

  problem.keys = side_of(k, kPageAxes);
  problem.pages = k.extent(kPageAxes.batch);
  problem.page_size = k.extent(kPageAxes.row);
  const i64 rows = i64{table.extent(1)} * problem.page_size;
  if (rows > kMaxRows) table.reject_shape("at most ", kMaxRows, " keys a sequence, in pages of ", problem.page_size);
  problem.keys.rows = static_cast<i32>(rows);
  problem.features |= kPages;
}

void read_tokens(Problem& problem, const swath_request& request) {
  const Argument q("q", request.q), k("k", request.k), v("v", request.v);
  q.expect_type({DType::bfloat16, DType::float16, DType::float32, DType::e4m3});
  k.expect_type({q.dtype()});
  v.expect_type({q.dtype()});
  for (const Argument& tensor : {q, k, v}) {
    expect_token_rank(tensor);
    expect_head_size(tensor);
  }
  problem.dtype = q.dtype();
  problem.head_dim = q.extent(q.rank() - 1);
  problem.v_dim = v.extent(v.rank() - 1);
  if (k.extent(k.rank() - 1) != problem.head_dim) k.reject_shape("q's head size, ", problem.head_dim);
  swath_tensor like_k = request.k;
  like_k.shape[k.rank() - 1] = problem.v_dim;
  v.expect_shape(Argument("k", like_k).shape(), "that of k up to the head size");

  const Axes query_axes = token_axes(request.layout, q.rank() == 3);
  problem.batch = batch_of(q, query_axes, {"cu_seqlens_q", request.cu_seqlens_q});
  problem.queries = side_of(q, query_axes);
  if (request.page_table.dtype != SWATH_ABSENT) {
    read_pages(problem, request);
  } else {
    const Axes key_axes = token_axes(request.layout, k.rank() == 3);
    const Argument starts("cu_seqlens_kv", request.cu_seqlens_kv);
    if (batch_of(k, key_axes, starts) != problem.batch) {
      (starts ? starts : k).reject_shape("a batch of ", problem.batch, ", as q has");
    }
    problem.keys = side_of(k, key_axes);
  }
  if (problem.queries.heads % problem.keys.heads != 0) {
    k.reject_shape("a number of heads that divides q's ", problem.queries.heads, ", not ", problem.keys.heads);
  }
  problem.queries.summed = problem.keys.summed = request.seqlens_are_sums != 0;
  read_lengths(problem.queries, problem.batch, {"seqlens_q", request.seqlens_q}, "max_seqlen_q", request.max_seqlen_q);
  read_lengths(problem.keys, problem.batch, {"seqlens_kv", request.seqlens_kv}, "max_seqlen_kv", request.max_seqlen_kv);
}

// Packed and paged sequences have no common length, so there the tensor's extent becomes a bound on them.
ScoreShape read_scores(Problem& problem, const Argument& scores) {
  const Axes axes = score_axes(scores.rank());
  const ScoreShape shape{scores.dtype(), scores.extent(axes.batch), scores.extent(axes.head), scores.extent(axes.row),
                         scores.extent(axes.column)};
  const bool any_queries = problem.queries.packed, any_keys = problem.keys.packed || problem.has(kPages);
  const auto fits = [](i32 extent, i32 full) { return extent == 1 || extent == full; };
  if (!fits(shape.batch, problem.batch) || !fits(shape.heads, problem.queries.heads) ||
      !(any_queries || fits(shape.queries, problem.queries.rows)) ||
      !(any_keys || fits(shape.keys, problem.keys.rows))) {
    scores.reject_shape("one that broadcasts to [batch, head, query, key] = [", problem.batch, ", ",
                        problem.queries.heads, ", ", any_queries ? "longest" : concat(problem.queries.rows), ", ",
                        any_keys ? "longest" : concat(problem.keys.rows), ']');
  }
  if (shape.queries != 1) problem.queries.longest = lesser(problem.queries.longest, shape.queries);
  if (shape.keys != 1) problem.keys.longest = lesser(problem.keys.longest, shape.keys);
  return shape;
}

void read_key_range(const Problem& problem, const Argument& range) {
  expect_indices(range);
  const i32 rows = problem.queries.rows;
  if (problem.queries.packed) {
    range.expect_shape(std::array<int64_t, 2>{rows, 2}, "a start and an end for each token");
  } else {
    const i32 batch = range.rank() == 3 && range.extent(0) == 1 ? 1 : problem.batch;
    range.expect_shape(std::array<int64_t, 3>{batch, rows, 2}, "which is [batch or 1, query, 2]");
  }
}

void read_slopes(const Problem& problem, const Argument& slopes) {
  slopes.expect_type({DType::float32});
  const i32 heads = problem.queries.heads;
  const bool by_batch = slopes.rank() == 2 && (slopes.extent(0) == problem.batch || slopes.extent(0) == 1);
  if ((slopes.rank() != 1 && !by_batch) || slopes.extent(slopes.rank() - 1) != heads) {
    slopes.reject_shape("[head] = [", heads, "] or [batch, head] = [", problem.batch, ", ", heads, ']');
  }
}

void read_score_tensors(Problem& problem, const swath_request& request) {
  if (const Argument bias{"bias", request.bias}) {
    bias.expect_type({problem.dtype, DType::float32});
    problem.bias = read_scores(problem, bias);
    problem.features |= kBias;
  }
  if (const Argument mask{"mask", request.mask}) {
    mask.expect_type({DType::boolean});
    problem.mask = read_scores(problem, mask);
    problem.features |= kMask;
  }
  if (const Argument range{"key_range", request.key_range}) {
    read_key_range(problem, range);
    problem.features |= kKeyRange;
  }
  if (const Argument slopes{"alibi_slopes", request.alibi_slopes}) {
    read_slopes(problem, slopes);
    problem.features |= kAlibi;
  }
  if (const Argument sinks{"sinks", request.sinks}) {
    sinks.expect_type({DType::float32});
    sinks.expect_shape(std::array<int64_t, 1>{problem.queries.heads}, "a logit for each head of q");
    problem.features |= kSinks;
  }
}

void read_fp8(Problem& problem, const swath_request& request) {
  const Argument q_scale("q_scale", request.q_scale), k_scale("k_scale", request.k_scale),
      v_scale("v_scale", request.v_scale);
  const auto result = static_cast<DType>(request.result_dtype);
  if (problem.dtype != DType::e4m3) {
    for (const Argument& scale : {q_scale, k_scale, v_scale, {"d_out_scale", request.d_out_scale}}) {
      if (scale) reject(scale.name(), " is given, and q has type ", name_of(problem.dtype), "; expected float8_e4m3fn");
    }
    if (result != DType::absent && result != problem.dtype)
      reject("result_dtype is ", name_of(result), "; expected q's type, ", name_of(problem.dtype));
    return;
  }
  if (result != DType::absent && result != DType::bfloat16 && result != DType::float16)
    reject("result_dtype is ", name_of(result), "; expected bfloat16 or float16");
  problem.dtype = result == DType::absent ? DType::bfloat16 : result;
  problem.features |= kFp8;
  k_scale.expect_per_head(problem.batch, problem.keys.heads);
  v_scale.expect_per_head(problem.batch, problem.keys.heads);
  q_scale.expect_per_head(problem.batch, problem.queries.heads);
}

void read_numbers(Problem& problem, const swath_request& request) {
  using Float = std::numeric_limits<float>;
  const double scale = request.has_scale ? request.scale : 1 / std::sqrt(problem.head_dim);
  if (!(std::abs(scale) <= Float::max())) reject("scale is ", scale, "; expected a finite float32");
  problem.scale = static_cast<float>(scale);

  if (request.has_softcap) {
    if (!(request.softcap >= Float::min() && request.softcap <= Float::max())) {
      reject("softcap is ", request.softcap, "; expected a positive, finite float32");
    }
    problem.softcap = static_cast<float>(request.softcap);
    problem.features |= kSoftcap;
  }

  if (!(request.dropout_p >= 0 && request.dropout_p < 1)) {
    reject("dropout_p is ", request.dropout_p, "; expected at least 0 and less than 1");
  }
  if (request.dropout_p > 0) {
    problem.dropout_p = request.dropout_p;
    problem.features |= kDropout;
  }
}

void read_band(Problem& problem, const swath_request& request) {
  const int64_t left = request.has_window ? request.window_left : SWATH_OPEN;
  const int64_t right = request.has_window ? request.window_right : SWATH_OPEN;
  if (left < SWATH_OPEN || right < SWATH_OPEN) {
    reject("window is (", left, ", ", right, "); expected each end to be 0 or more, or -1 for no bound");
  }
  if (request.causal && right > 0) {
    reject("window is (", left, ", ", right, ") and causal is set; expected a right end of 0, or none");
  }
  if (request.alibi_shift < -kMaxRows || request.alibi_shift > kMaxRows) {
    reject("alibi_shift is ", request.alibi_shift, "; expected at most ", kMaxRows, " either way");
  }
  const auto end = [](int64_t width) {
    return width == SWATH_OPEN ? Band::kOpen : static_cast<i32>(lesser<int64_t>(width, Band::kOpen));
  };
  problem.band = {end(left), request.causal ? 0 : end(right), request.diagonal == SWATH_BOTTOM_RIGHT,
                  static_cast<i32>(request.alibi_shift)};
}

}  // namespace

Problem resolve(const swath_request& request) {
  expect_enum("device_type", request.device_type, SWATH_CUDA, "swath_device_type");
  expect_enum("layout", request.layout, SWATH_BHSD, "swath_layout");
  expect_enum("diagonal", request.diagonal, SWATH_TOP_LEFT, "swath_diagonal");

  Problem problem;
  read_tokens(problem, request);
  read_fp8(problem, request);
  read_score_tensors(problem, request);
  read_numbers(problem, request);
  read_band(problem, request);
  problem.deterministic = !request.allow_nondeterminism;
  if (request.batch_invariant) problem.features |= kBatchInvariant;
  return problem;
}

}  // namespace swath
