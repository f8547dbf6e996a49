// A request for the fuzzer. It is drawn valid and then spoilt in a few places, so that most get past the first checks.
#pragma once

#include "fuzz/tensors.hpp"

namespace swath::test {

class DrawnRequest {
 public:
  swath_request request = SWATH_REQUEST_INIT;
  Memory memory;

  // Rows and the starts of sequences are multiples of `unit`.
  explicit DrawnRequest(Draws& draws, int64_t unit = 1) : draws_(draws), unit_(unit) {
    draw_tokens();
    if ((request.q.dtype == SWATH_FLOAT8_E4M3) != draws.one_in(64)) draw_fp8();
    draw_score_tensors();
    draw_numbers();
    while (draws.one_in(4)) spoil(*inputs()[draws.below(inputs().size())], draws);
    if (swath_describe_results(&request) == SWATH_OK) draw_results();
    while (draws.one_in(8)) spoil(*results()[draws.below(results().size())], draws);
    give_memory();
  }

  swath_tensor tokens(int32_t dtype, int64_t rows, int64_t heads, int64_t dim, bool packed) const {
    if (packed) return contiguous(dtype, {rows, heads, dim});
    if (request.layout == SWATH_SBHD) return contiguous(dtype, {rows, batch_, heads, dim});
    if (request.layout == SWATH_BHSD) return contiguous(dtype, {batch_, heads, rows, dim});
    return contiguous(dtype, {batch_, rows, heads, dim});
  }

  swath_tensor scales(int64_t heads) const {
    return contiguous(SWATH_FLOAT32, draws_.among<std::vector<int64_t>>({{}, {heads}, {batch_, heads}}));
  }

  // A cast of values that lie as q does, with memory of its own.
  swath_cast cast() {
    const swath_tensor values = with_type(request.q, draws_.among({SWATH_BFLOAT16, SWATH_FLOAT16}));
    const swath_tensor per_head = scales(heads_);
    swath_cast c{.values = values, .cu_seqlens = request.cu_seqlens_q, .seqlens = request.seqlens_q};
    if (!draws_.one_in(8)) {
      c.stored = with_type(values, draws_.among({SWATH_FLOAT8_E4M3, SWATH_FLOAT8_E5M2}));
      (draws_.one_in(3) ? c.given_scale : c.scale) = per_head;
    }
    if (draws_.one_in(4)) c.rounded = values;
    if (draws_.one_in(4)) c.expected_amax = per_head;
    if (!draws_.one_in(4)) c.amax = draws_.one_in(4) ? scales(heads_) : per_head;
    for (swath_tensor* tensor :
         {&c.values, &c.given_scale, &c.expected_amax, &c.stored, &c.rounded, &c.scale, &c.amax}) {
      if (draws_.one_in(32)) spoil(*tensor, draws_);
      memory.give(*tensor, filling());
    }
    return c;
  }

  // What a step would append to paged keys or values.
  swath_tensor new_tokens(const swath_tensor& pages) const {
    return tokens(request.out.dtype, queries_, pages.shape[2], pages.shape[3], request.q.rank == 3);
  }

 private:
  static int64_t times(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) * b); }
  // As `usually`, but an extreme value is one that validation may let through.
  int64_t extent(int least, int most) {
    return draws_.one_in(24) ? (int64_t{1} << draws_.below(30)) - draws_.below(2)
                             : least + draws_.below(most - least + 1);
  }
  int64_t rows() { return times(unit_, draws_.one_in(8) ? extent(60, 300) : extent(0, 12)); }
  // In every float type these bytes make a small value, a huge one and NaN.
  std::uint8_t filling() { return draws_.one_in(16) ? draws_.among({0x7b, 0xff}) : 0x3c; }
  int32_t index_type() { return draws_.among({SWATH_INT32, SWATH_INT64}); }

  void draw_tokens() {
    swath_request& r = request;
    r.layout = static_cast<int32_t>(draws_.usually(0, 2));
    const int32_t dtype = draws_.among({SWATH_FLOAT32, SWATH_BFLOAT16, SWATH_FLOAT16, SWATH_FLOAT8_E4M3});
    kv_heads_ = extent(1, 4);
    const int64_t dim = draws_.one_in(4) ? 64 * extent(1, 4) : extent(1, 20),
                  v_dim = draws_.one_in(4) ? extent(1, 70) : dim;
    batch_ = extent(0, 4);
    heads_ = times(kv_heads_, extent(1, 3));
    queries_ = rows();
    keys_ = draws_.one_in(2) ? rows() : queries_;
    const bool packed = draws_.one_in(3), packed_keys = packed != draws_.one_in(8);
    r.q = tokens(dtype, queries_, heads_, dim, packed);
    if (packed) r.cu_seqlens_q = contiguous(index_type(), {batch_ + 1});
    if (draws_.one_in(4)) {
      const int64_t pages = extent(0, 5), page_size = extent(1, 17), entries = extent(0, 4);
      r.k = contiguous(dtype, {pages, page_size, kv_heads_, dim});
      r.v = contiguous(dtype, {pages, page_size, kv_heads_, v_dim});
      r.page_table = contiguous(index_type(), {batch_, entries});
      keys_ = entries * page_size;
    } else {
      r.k = tokens(dtype, keys_, kv_heads_, dim, packed_keys);
      r.v = tokens(dtype, keys_, kv_heads_, v_dim, packed_keys);
      if (packed_keys) r.cu_seqlens_kv = contiguous(index_type(), {batch_ + 1});
    }
    r.seqlens_are_sums = draws_.one_in(8);
    const int64_t lengths = batch_ + r.seqlens_are_sums;
    if (draws_.one_in(4)) r.seqlens_q = contiguous(index_type(), {lengths});
    if (draws_.one_in(4) || r.page_table.dtype != SWATH_ABSENT) r.seqlens_kv = contiguous(index_type(), {lengths});
  }

  void draw_fp8() {
    swath_request& r = request;
    r.result_dtype = static_cast<int32_t>(draws_.usually(0, 2));
    for (swath_tensor* scale : {&r.q_scale, &r.d_out_scale}) *scale = scales(heads_);
    for (swath_tensor* scale : {&r.k_scale, &r.v_scale}) *scale = scales(kv_heads_);
  }

  swath_tensor scores(int32_t dtype) {
    std::vector<int64_t> shape{batch_, heads_, queries_, keys_};
    for (int64_t& each : shape) each = draws_.one_in(2) ? 1 : each;
    shape.erase(shape.begin(), shape.begin() + draws_.below(5));
    return contiguous(dtype, shape);
  }

  void draw_score_tensors() {
    swath_request& r = request;
    if (draws_.one_in(4)) r.bias = scores(draws_.among<int32_t>({SWATH_FLOAT32, r.q.dtype, SWATH_BFLOAT16}));
    if (draws_.one_in(4)) r.mask = scores(SWATH_BOOL);
    if (draws_.one_in(4)) {
      r.key_range = contiguous(
          index_type(), r.q.rank == 3 ? std::vector<int64_t>{queries_, 2} : std::vector<int64_t>{batch_, queries_, 2});
    }
    if (draws_.one_in(4)) r.alibi_slopes = contiguous(SWATH_FLOAT32, {heads_});
    if (draws_.one_in(8)) r.alibi_slopes = contiguous(SWATH_FLOAT32, {batch_, heads_});
    if (draws_.one_in(4)) r.sinks = contiguous(SWATH_FLOAT32, {heads_});
  }

  void draw_numbers() {
    swath_request& r = request;
    r.causal = draws_.one_in(3);
    r.diagonal = static_cast<int32_t>(draws_.usually(0, 1));
    r.has_window = draws_.one_in(2);
    r.window_left = draws_.usually(-1, 70);
    r.window_right = r.causal && !draws_.one_in(16) ? 0 : draws_.usually(-1, 70);
    if (draws_.one_in(8)) r.has_scale = 1, r.scale = draws_.real();
    if (draws_.one_in(8)) r.has_softcap = 1, r.softcap = draws_.real();
    if (draws_.one_in(8)) r.dropout_p = draws_.real(), r.dropout_seed = contiguous(SWATH_INT64, {1});
    if (draws_.one_in(8)) r.alibi_shift = draws_.edge();
    if (draws_.one_in(16)) r.max_seqlen_q = draws_.usually(0, 20);
    if (draws_.one_in(16)) r.max_seqlen_kv = draws_.usually(0, 20);
    if (draws_.one_in(32)) r.backend = draws_.among({"cpu", "hopper", "portable", "cudnn", "", "%s%n"});
    r.allow_nondeterminism = draws_.one_in(4);
    r.batch_invariant = draws_.one_in(8);
  }

  void draw_results() {
    swath_request& r = request;
    const bool fp8 = r.q.dtype == SWATH_FLOAT8_E4M3;
    r.d_out = fp8 ? with_type(r.out, draws_.among({SWATH_FLOAT8_E5M2, SWATH_FLOAT8_E4M3})) : r.out;
    r.d_q = with_type(r.q, r.out.dtype);
    r.d_k = with_type(r.k, r.out.dtype);
    r.d_v = with_type(r.v, r.out.dtype);
    if (draws_.one_in(4)) r.row_max = r.lse;
    if (draws_.one_in(4)) r.max_logit = contiguous(SWATH_FLOAT32, {heads_});
    if (draws_.one_in(4)) r.d_lse = r.lse;
    for (swath_tensor* amax : {&r.out_amax, &r.d_q_amax, &r.d_k_amax, &r.d_v_amax}) {
      if (draws_.one_in(16)) *amax = scales(draws_.one_in(2) ? heads_ : kv_heads_);
    }
    if (draws_.one_in(2)) r.d_bias = r.bias;
    if (draws_.one_in(2)) r.d_sinks = r.sinks;
  }

  // Entries are mostly right, and now and then anything.
  void give_lengths(swath_tensor& starts, swath_tensor& lengths, int64_t rows) {
    const int64_t units = std::clamp<int64_t>(rows / unit_, 0, 255);
    std::vector<int64_t> cuts;
    memory.give_indices(starts, [&](int64_t index) {
      const int64_t last = cuts.empty() ? 0 : cuts.back();
      const int64_t step = index == 0 && !draws_.one_in(8) ? 0 : draws_.below(static_cast<int>(units) + 1);
      cuts.push_back(std::min(last + step * unit_, units * unit_));
      return draws_.one_in(64) ? draws_.edge() : cuts.back();
    });
    int64_t sum = 0;
    memory.give_indices(lengths, [&](int64_t index) {
      const int64_t slot = index + 1 < std::ssize(cuts) ? cuts[index + 1] - cuts[index] : units * unit_;
      const int64_t length = std::max<int64_t>(slot - draws_.below(8), 0);
      sum += length;
      if (draws_.one_in(64)) return draws_.edge();
      return request.seqlens_are_sums ? sum - length : length;
    });
  }

  void give_memory() {
    swath_request& r = request;
    give_lengths(r.cu_seqlens_q, r.seqlens_q, queries_);
    give_lengths(r.cu_seqlens_kv, r.seqlens_kv, keys_);
    const auto pages = static_cast<int>(std::clamp<int64_t>(r.k.shape[0], 1, 255));
    memory.give_indices(r.page_table, [&](int64_t /*index*/) { return draws_.usually(0, pages - 1); });
    memory.give_indices(r.key_range, [&](int64_t index) { return draws_.usually(0, index % 2 == 0 ? 5 : 255); });
    memory.give_indices(r.dropout_seed, [&](int64_t /*index*/) { return draws_.edge(); });
    memory.give(r.mask, 1);
    for (swath_tensor* tensor : inputs()) {
      if (tensor->data == nullptr) memory.give(*tensor, filling());
    }
    for (swath_tensor* tensor : results()) memory.give(*tensor);
    if (draws_.one_in(64)) inputs()[draws_.below(inputs().size())]->data = nullptr;
  }

  std::vector<swath_tensor*> inputs() {
    swath_request& r = request;
    return {&r.q,          &r.k,       &r.v,       &r.cu_seqlens_q, &r.cu_seqlens_kv, &r.seqlens_q, &r.seqlens_kv,
            &r.page_table, &r.bias,    &r.mask,    &r.key_range,    &r.alibi_slopes,  &r.sinks,     &r.dropout_seed,
            &r.q_scale,    &r.k_scale, &r.v_scale, &r.d_out_scale};
  }
  std::vector<swath_tensor*> results() {
    swath_request& r = request;
    return {&r.out, &r.lse,    &r.row_max, &r.max_logit, &r.d_out,    &r.d_lse,    &r.d_q,     &r.d_k,
            &r.d_v, &r.d_bias, &r.d_sinks, &r.out_amax,  &r.d_q_amax, &r.d_k_amax, &r.d_v_amax};
  }

  Draws& draws_;
  int64_t unit_;
  int64_t batch_ = 0, heads_ = 0, kv_heads_ = 0, queries_ = 0, keys_ = 0;
};

}  // namespace swath::test
