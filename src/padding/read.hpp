// Reads padding as other libraries describe it, in one launch.
#pragma once

#include "jit/kernel.hpp"
#include "swath/swath.h"

namespace swath::padding {

// As a variant for jit::kernel_for.
struct Kernel {
  static jit::Source source() { return {"swath_read_padding", R"(#include "kernels/padding/padding.cuh")"}; }
  auto operator<=>(const Kernel&) const = default;
};

void read(const swath_padding& padding, void* stream);

}  // namespace swath::padding
