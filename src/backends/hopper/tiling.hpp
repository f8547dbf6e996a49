// Every choice of tile, pipeline depth and order of work.
//
// What a kernel is compiled for never depends on lengths or batch size; only a Grain does.
#pragma once

#include <optional>

#include "backends/hopper/kernels.hpp"
#include "core/backend.hpp"
#include "kernels/hopper/tickets.hpp"

namespace swath::hopper {

KernelVariant forward_kernel(const Problem& problem, bool keeps_max);

struct BackwardKernels {
  KernelVariant main;
  std::optional<KernelVariant> by_queries;  // where the first leaves dQ out
};
BackwardKernels backward_kernels(const Problem& problem, DType d_out_dtype, bool has_d_lse);

Grain grain_for(const Problem& problem, const Device& device, const KernelVariant& kernel);

}  // namespace swath::hopper
