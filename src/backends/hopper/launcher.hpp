// What the two passes share: the workspace, the work lists, the kernels' arguments and the chain of launches.
#pragma once

#include <span>
#include <utility>

#include "backends/common/staging.hpp"
#include "backends/hopper/kernels.hpp"
#include "kernels/hopper/arguments.hpp"

namespace swath::hopper {

// Lays out the workspace as it is constructed. Given none, it only measures.
class Launcher {
 public:
  std::size_t workspace_bytes() const { return workspace_.bytes(); }

 protected:
  // A persistent kernel and its work.
  struct Job {
    KernelVariant kernel;
    WorkList work;
    u32 blocks = 0;
  };
  // The rows that one copy brings.
  struct Boxes {
    i32 heads, positions, keys;
  };

  Launcher(const Problem& problem, Pass pass, const Operands& operands, const gpu::Queue& queue, std::byte* workspace);

  bool is_ragged() const { return problem_.queries.ragged() || problem_.keys.ragged(); }
  Job job_for(const KernelVariant& kernel);
  RowMap query_map(const View& view, i32 columns, Boxes boxes) const;
  Arguments arguments(const Job& job, Boxes boxes) const;
  ScoreArguments scores() const;

  void prepare_inputs();
  void launch_schedule(std::span<const Job> jobs);
  const jit::Kernel& load(const KernelVariant& kernel) const { return jit::kernel_for(kernel, queue_.device.index); }

  // One that follows another of the pass starts early, unless that is cleared. It waits for the one before it only
  // where it needs that one's results.
  template <class Parameters>
  void launch_kernel(const KernelVariant& kernel, i64 blocks, const Parameters& parameters) {
    if (blocks == 0) return;
    load(kernel).launch({.grid = {static_cast<u32>(blocks)},
                         .threads = static_cast<u32>(kernel.threads()),
                         .shared_bytes = static_cast<u32>(kernel.shared_bytes()),
                         .stream = queue_.stream,
                         .early = std::exchange(queue_.follows_own_kernel, true)},
                        parameters);
  }

  const Problem& problem_;
  Pass pass_;
  gpu::Queue queue_;
  gpu::Workspace workspace_;
  gpu::Staging staging_;
  ScoreShape mask_;
  RangeViews ranges_;
  HeadScales* head_scales_ = nullptr;
};

}  // namespace swath::hopper
