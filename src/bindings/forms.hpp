// Shapes in which clients hold their tensors, which are mere views of those that the library takes.
#pragma once

#include <algorithm>
#include <utility>

#include "swath/swath.h"

namespace swath::python {

// As in swath.torch._forms. A tensor that does not fit its form is left for the library to reject.
class Form {
 public:
  Form() = default;
  explicit Form(int flags) : flags_(flags) {}

  bool has_summed_lengths() const { return has(kSummedLengths); }

  // For q, k, v and their gradients.
  void to_plain_input(swath_tensor& tensor) const {
    if (!has(kHeadsFirst) || tensor.rank != 4) return;
    std::swap(tensor.shape[1], tensor.shape[2]);
    std::swap(tensor.strides[1], tensor.strides[2]);
    drop_batch(tensor);
  }

  // For out and its gradient.
  void to_plain_out(swath_tensor& tensor, const swath_tensor& v) const {
    drop_batch(tensor);
    const int64_t head_size = v.rank > 0 ? v.shape[v.rank - 1] : 0;
    if (!has(kFlatHeads) || tensor.rank < 1 || tensor.rank >= SWATH_MAX_RANK || head_size < 1) return;
    const int last = tensor.rank++;
    tensor.shape[last] = head_size;
    tensor.strides[last] = tensor.strides[last - 1];
    tensor.shape[last - 1] /= head_size;
    tensor.strides[last - 1] *= head_size;
  }

  // Only the shape.
  swath_tensor formed_out(swath_tensor out) const {
    if (has(kFlatHeads)) {
      --out.rank;
      out.shape[out.rank - 1] *= out.shape[out.rank];
    } else if (has(kPackedBatch) && out.rank < SWATH_MAX_RANK) {
      std::shift_right(out.shape, out.shape + ++out.rank, 1);
      out.shape[0] = 1;
    }
    return out;
  }

 private:
  static constexpr int kFlatHeads = 1, kHeadsFirst = 2, kPackedBatch = 4, kSummedLengths = 8;

  bool has(int flag) const { return (flags_ & flag) != 0; }

  void drop_batch(swath_tensor& tensor) const {
    if (!has(kPackedBatch) || tensor.rank != 4 || tensor.shape[0] != 1) return;
    std::shift_left(tensor.shape, tensor.shape + tensor.rank, 1);
    std::shift_left(tensor.strides, tensor.strides + tensor.rank, 1);
    --tensor.rank;
  }

  int flags_ = 0;
};

}  // namespace swath::python
