// The launches of one backward pass.
#pragma once

#include "backends/hopper/launcher.hpp"

namespace swath::hopper {

class BackwardPass : public Launcher {
 public:
  BackwardPass(const Problem& problem, const Operands& operands, const gpu::Queue& queue, std::byte* workspace);
  void launch();

 private:
  bool sweeps() const { return jobs_[0].kernel.kind == KernelVariant::sweep_backward; }
  void take_arrays(const Problem& problem, const Operation& op, const KeyTiling& tiling);
  // The first job's kernel, as another kind.
  KernelVariant helper(KernelVariant::Kind kind) const;
  Arguments backward_arguments(const Job& job, Boxes boxes) const;
  void take_fp8_arrays(const Problem& problem);
  void prepare();
  void launch_statistics();
  void launch_job(const Job& job);
  void launch_bias_gradient();

  const Operands& results_;
  Job jobs_[2]{};
  i32 job_count_ = 1;
  RowArrays rows_{};
  KeyArrays key_rows_{};
  TileTables tables_{};
  RecordSources statistics_;
  Extremes* extremes_ = nullptr;
  Carried carried_{};
};

}  // namespace swath::hopper
