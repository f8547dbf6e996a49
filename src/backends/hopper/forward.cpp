#include "backends/hopper/forward.hpp"

#include "backends/common/finish.hpp"
#include "backends/common/tensors.hpp"
#include "backends/hopper/tiling.hpp"

namespace swath::hopper {

ForwardPass::ForwardPass(const Problem& problem, const Operands& operands, const gpu::Queue& queue,
                         std::byte* workspace)
    : Launcher(problem, Pass::forward, operands, queue, workspace), results_(operands) {
  results_.row_max = gpu::row_max_for(problem, operands, workspace_);
  job_ = job_for(forward_kernel(problem, static_cast<bool>(results_.row_max)));
  partials_ = {.parts = static_cast<u32>(job_.work.grain.parts), .lse = results_.lse, .row_max = results_.row_max};
  if (partials_.parts == 1) return;

  partials_.rows = gpu::row_count(gpu::query_extents(problem));
  const auto take = [&](i32 columns) {
    gpu::Extents extents = gpu::query_extents(problem, columns);
    const bool has_batch = extents.batch > 1;
    extents.batch *= static_cast<i32>(partials_.parts);
    View view = gpu::take_tensor(workspace_, DType::float32, extents);
    if (!has_batch) view.batch_stride = 0;
    return view;
  };
  partials_.out = take(job_.kernel.op.v_dim);
  partials_.lse = take(1);
  if (results_.row_max) partials_.row_max = take(1);
}

void ForwardPass::launch() {
  if (job_.blocks != 0) attend();
  gpu::fill_padding(problem_, pass_, results_, queue_);
  gpu::reduce_max_logit(problem_, results_, queue_);
}

void ForwardPass::attend() {
  // Only some lengths need these two, and no length is to wait for a compiler.
  load({KernelVariant::schedule});
  load({KernelVariant::merge_parts});

  const Operands& operands = staging_.operands();
  const QueryTiling& tiling = job_.kernel.by_queries;
  const i32 keys = problem_.has(kPages) ? lesser(tiling.keys, problem_.page_size) : tiling.keys;
  Arguments args = arguments(job_, {tiling.heads, tiling.positions(), keys});
  if (tiling.stages_output)
    args.out_map = query_map(operands.out, problem_.v_dim, {tiling.heads, tiling.positions_per_store()});
  args.partials = partials_;
  args.pages = {operands.page_table, problem_.pages, problem_.page_size};

  prepare_inputs();
  launch_schedule({&job_, 1});
  launch_kernel(job_.kernel, job_.blocks, args);
  launch_kernel({KernelVariant::merge_parts}, ceil_div<i64>(partials_.rows, MergeArguments::kThreads / 32),
                MergeArguments{partials_, gpu::query_extents(problem_, job_.kernel.op.v_dim), operands.out,
                               results_.lse, results_.row_max});
  staging_.copy_results(queue_);
}

}  // namespace swath::hopper
