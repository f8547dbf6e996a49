#include "backends/hopper/backward.hpp"

#include "backends/common/finish.hpp"
#include "backends/common/tensors.hpp"
#include "backends/hopper/tiling.hpp"
#include "jit/device.hpp"

namespace swath::hopper {
namespace {

FlatRows flat_rows(const gpu::Extents& extents, const Side& side) {
  return {static_cast<u32>(extents.batch * extents.rows), static_cast<u32>(side.packed ? 0 : extents.rows)};
}

}  // namespace

BackwardPass::BackwardPass(const Problem& problem, const Operands& operands, const gpu::Queue& queue,
                           std::byte* workspace)
    : Launcher(problem, Pass::backward, operands, queue, workspace),
      results_(operands),
      statistics_{operands.lse, operands.d_lse} {
  const auto [main, by_queries] = backward_kernels(problem, operands.d_out.dtype, static_cast<bool>(operands.d_lse));
  jobs_[0] = job_for(main);
  if (by_queries) jobs_[job_count_++] = job_for(*by_queries);
  if (operands.d_sinks) statistics_.delta = gpu::take_tensor(workspace_, DType::float32, gpu::query_extents(problem));
  if (!sweeps()) take_arrays(problem, main.op, main.by_keys);
  if (main.op.is_fp8()) take_fp8_arrays(problem);
}

void BackwardPass::take_arrays(const Problem& problem, const Operation& op, const KeyTiling& tiling) {
  const gpu::Extents queries = gpu::query_extents(problem), keys = gpu::key_extents(problem);
  const i64 rows = gpu::row_count(queries);
  // With one key tile to a sequence, every tile of dQ has one contributor.
  const bool has_sums = tiling.ordered() && problem.keys.longest > tiling.keys();
  rows_ = {flat_rows(queries, problem.queries), workspace_.take<RowRecord>(rows), workspace_.take<RowRecord>(kUnitRows),
           workspace_.take<u32>(tiling.ordered() ? rows : 0),
           workspace_.take<float>(has_sums ? rows * op.head_dim : 0)};
  const i64 split_rows = jobs_[0].work.grain.parts > 1 ? gpu::row_count(keys) : 0;
  key_rows_ = {flat_rows(keys, problem.keys), workspace_.take<u32>(2 * split_rows),
               workspace_.take<float>(split_rows * (op.head_dim + op.v_dim))};
  if (op.has_ranges()) {
    tables_ = {workspace_.take<QueryTile>(TileTables::entry(rows_.rows_per_head, problem.batch)),
               workspace_.take<Range>(TileTables::entry(key_rows_.rows_per_head, problem.batch)), rows_.rows_per_batch,
               key_rows_.rows_per_batch};
  }
}

void BackwardPass::take_fp8_arrays(const Problem& problem) {
  const i64 heads = i64{problem.batch} * problem.queries.heads;
  extremes_ = workspace_.take<Extremes>(heads);
  head_scales_ = workspace_.take<HeadScales>(heads);
  // Sums count whole tiles, which may start before the first key that is seen.
  const i64 longest_sum = greater<i64>(round_up(problem.queries.longest, kUnitRows) * i64{problem.group()},
                                       problem.keys.longest + 2 * kUnitRows);
  if (longest_sum > Carried::kTerms)
    carried_.sums = workspace_.take<float>(Carried::floats(jobs_[0].blocks + jobs_[1].blocks));
}

void BackwardPass::launch() {
  if (jobs_[0].blocks != 0 || jobs_[1].blocks != 0) {
    prepare();
    for (const Job& job : std::span(jobs_, job_count_)) launch_job(job);
  }
  if (results_.d_bias) launch_bias_gradient();
  staging_.copy_results(queue_);
  gpu::fill_padding(problem_, pass_, results_, queue_);
  gpu::reduce_d_sinks(problem_, results_, statistics_.delta, queue_);
}

KernelVariant BackwardPass::helper(KernelVariant::Kind kind) const {
  KernelVariant kernel = jobs_[0].kernel;
  kernel.kind = kind;
  return kernel;
}

void BackwardPass::prepare() {
  const Operation& op = jobs_[0].kernel.op;
  prepare_inputs();
  if (sweeps()) {
    launch_schedule(std::span(jobs_, 1));
    return;
  }
  if (jobs_[0].work.grain.parts > 1) {
    jit::fill_words(key_rows_.turns, 0, 2 * gpu::row_count(gpu::key_extents(problem_)), queue_.stream);
  }
  if (op.is_fp8())
    jit::fill_words(extremes_, 0, i64{problem_.batch} * problem_.queries.heads * sizeof(Extremes) / sizeof(u32),
                    queue_.stream);
  if (is_ragged()) launch_schedule(std::span(jobs_, job_count_));
  if (op.has_ranges()) {
    launch_kernel(helper(KernelVariant::tile_map), problem_.batch,
                  TileMapArguments{problem_.band, ranges_, tables_, jobs_[0].work});
  }
  launch_statistics();
}

void BackwardPass::launch_statistics() {
  const Operands& operands = staging_.operands();
  const Operation& op = jobs_[0].kernel.op;
  const auto blocks = [&](const FlatRows& rows, const Side& side) {
    return ceil_div<u32>(rows.rows_per_head, StatisticsArguments::rows_per_block(op.v_dim)) * side.heads;
  };
  const StatisticsArguments args{.out = operands.out,
                                 .d_out = operands.d_out,
                                 .statistics = statistics_,
                                 .rows = rows_,
                                 .heads = problem_.queries.heads,
                                 .scores = scores(),
                                 .counters = {jobs_[0].work.counter, jobs_[1].work.counter},
                                 .query_blocks = greater(blocks(rows_, problem_.queries), 1U),
                                 .v = operands.v,
                                 .key_rows = key_rows_,
                                 .batch = problem_.batch,
                                 .queries = operands.queries,
                                 .keys = operands.keys,
                                 .extremes = extremes_};
  launch_kernel(helper(KernelVariant::statistics),
                args.query_blocks + (op.is_fp8() ? blocks(key_rows_, problem_.keys) : 0), args);
  if (op.is_fp8()) {
    launch_kernel(helper(KernelVariant::head_scales),
                  ceil_div<i64>(i64{problem_.batch} * problem_.keys.heads, StatisticsArguments::kThreads), args);
  }
}

Arguments BackwardPass::backward_arguments(const Job& job, Boxes boxes) const {
  const Operands& operands = staging_.operands();
  // Without queries or keys nothing is loaded, and there is no address for a map.
  Arguments args = job.blocks != 0 ? arguments(job, boxes) : Arguments{};
  if (job.blocks != 0) args.d_out = query_map(operands.d_out, problem_.v_dim, boxes);
  args.statistics = statistics_;
  args.rows = rows_;
  args.key_rows = key_rows_;
  args.carried = carried_;
  args.tables = tables_;
  args.d_q = operands.d_q;
  args.d_k = operands.d_k;
  args.d_v = operands.d_v;
  return args;
}

void BackwardPass::launch_job(const Job& job) {
  const KernelVariant& kernel = job.kernel;
  const Boxes boxes = kernel.keeps_queries()
                          ? Boxes{kernel.by_queries.heads, kernel.by_queries.positions(), kernel.by_queries.keys}
                          : Boxes{1, kUnitRows, sweeps() ? kUnitRows : kernel.by_keys.keys()};
  Arguments args = backward_arguments(job, boxes);
  if (kernel.keeps_queries()) {
    // It runs beside the first kernel, and relies on that one to wait for the statistics.
    if (carried_.sums != nullptr) args.carried.sums += Carried::floats(jobs_[0].blocks);
    if (jobs_[0].blocks == 0) queue_.follows_own_kernel = false;
  }
  if (sweeps()) args.out_map = query_map(staging_.operands().out, problem_.v_dim, boxes);
  launch_kernel(kernel, job.blocks, args);
}

void BackwardPass::launch_bias_gradient() {
  const KernelVariant kernel = helper(KernelVariant::bias_gradient);
  const BiasTiling tiling(kernel.op);
  const Boxes boxes{1, tiling.queries(), tiling.keys()};
  const ScoreShape& shape = problem_.bias;
  Arguments args = backward_arguments(jobs_[0], boxes);
  args.d_bias = results_.d_bias;
  args.bias_shape = shape;
  launch_kernel(
      kernel,
      i64{shape.batch} * shape.heads * ceil_div(shape.queries, boxes.positions) * ceil_div(shape.keys, boxes.keys),
      args);
}

}  // namespace swath::hopper
