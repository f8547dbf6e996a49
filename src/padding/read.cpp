#include "padding/read.hpp"

#include "core/argument.hpp"
#include "jit/device.hpp"
#include "kernels/padding/padding.hpp"

namespace swath::padding {
namespace {

constexpr Axes kPerSequence{.batch = 0}, kPerToken{.batch = 0, .row = 3};

View result(const Argument& tensor, DType dtype, std::initializer_list<int64_t> shape, const char* meaning, Axes axes) {
  tensor.expect_type({dtype});
  tensor.expect_shape(shape, meaning);
  tensor.expect_writable();
  tensor.expect_data();
  return tensor.view(axes);
}

Params params_of(const swath_padding& padding) {
  const Argument hidden("hidden", padding.hidden);
  const Argument mask("mask", padding.mask), key_range("key_range", padding.key_range);
  hidden.expect_type({DType::boolean});
  if (hidden.rank() != 4 || hidden.extent(1) != 1 || hidden.extent(2) != 1) hidden.reject_shape("[batch, 1, 1, row]");
  hidden.expect_data();
  Params params{.hidden = hidden.view(kPerToken), .batch = hidden.extent(0), .rows = hidden.extent(3)};
  const i32 batch = params.batch, rows = params.rows;
  params.lengths = result({"seqlens", padding.seqlens}, DType::int64, {batch}, "which is [batch]", kPerSequence);
  if (mask) params.mask = result(mask, DType::boolean, {batch, 1, 1, rows}, "that of hidden", kPerToken);
  if (key_range) {
    params.key_range = result(key_range, DType::int32, {batch, rows, 2}, "which is [batch, row, 2]",
                              {.batch = 0, .row = 1, .column = 2});
  }
  return params;
}

}  // namespace

void read(const swath_padding& padding, void* stream) {
  const Params params = params_of(padding);
  if (padding.device_type == SWATH_CPU) {
    for (i32 sequence = 0; sequence < params.batch; ++sequence) {
      params.length(sequence) = params.read_rows(sequence, 0, 1);
    }
    return;
  }
  const jit::ContextGuard context(padding.device_index);
  jit::kernel_for(Kernel{}, padding.device_index)
      .launch({.grid = {static_cast<u32>(params.batch)}, .threads = Params::kThreads, .stream = stream}, params);
}

}  // namespace swath::padding
