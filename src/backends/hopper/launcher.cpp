#include "backends/hopper/launcher.hpp"

#include <cstring>

#include "backends/common/tensors.hpp"
#include "backends/hopper/tiling.hpp"
#include "jit/tensor_map.hpp"
#include "semantics/dropout.hpp"

namespace swath::hopper {
namespace {

// The box is 128 bytes of `rows` positions of `heads` heads. An empty tensor borrows the address of `other`. One that
// `streams` is read once, which memory does best in wider pieces.
RowMap row_map(const View& view, const gpu::Extents& extents, u32 heads, u32 rows, const View& other,
               bool streams = false) {
  constexpr u64 kAlignment = 16;
  const bool empty = gpu::row_count(extents) == 0;
  const auto bytes = [&](i64 stride, i32 extent) -> u64 {
    return extent > 1 && !empty ? stride * size_of(view.dtype) : kAlignment;
  };
  RowMap map{.row_bytes = bytes(view.row_stride, extents.rows),
             .batch_bytes = extents.batch > 1 ? bytes(view.batch_stride, extents.batch) : 0,
             .rows = greater(extents.rows, 1)};
  const CUtensorMap descriptor = jit::encode_tensor_map(
      {.type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
       .data = empty ? other.data : view.data,
       .rank = 5,
       .extents = {round_up<u64>(extents.columns * size_of(view.dtype), kAlignment) / 2,
                   static_cast<u64>(extents.heads), static_cast<u64>(map.rows), RowMap::kOffsetExtent,
                   RowMap::kOffsetExtent},
       .byte_strides = {bytes(view.head_stride, extents.heads), map.row_bytes, u64{1} << RowMap::kLowShift,
                        u64{1} << RowMap::kHighShift},
       .box = {64, heads, rows, 1, 1},
       .promotion = streams && extents.columns * size_of(view.dtype) >= 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                                            : CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  std::memcpy(map.descriptor, &descriptor, sizeof descriptor);
  return map;
}

View take_hulls(gpu::Workspace& workspace, const ScoreShape& mask) {
  if (mask.dtype == DType::absent) return {};
  return {.data = workspace.take<Range>(i64{mask.batch} * mask.queries),
          .dtype = DType::int32,
          .batch_stride = mask.batch > 1 ? i64{2} * mask.queries : 0,
          .row_stride = mask.queries > 1 ? 2 : 0,
          .column_stride = 1};
}

// A mask that was expanded is read only once.
ScoreShape without_repeats(const ScoreShape& shape, const View& mask) {
  const auto distinct = [](i32 extent, i64 stride) { return stride == 0 ? lesser(extent, 1) : extent; };
  return {shape.dtype, distinct(shape.batch, mask.batch_stride), distinct(shape.heads, mask.head_stride),
          distinct(shape.queries, mask.row_stride), distinct(shape.keys, mask.column_stride)};
}

gpu::Extents mask_tile_extents(const ScoreShape& mask, i32 group) {
  return {mask.batch, ceil_div(mask.heads, group), ceil_div(mask.queries, kUnitRows), MaskArguments::words(mask)};
}

View take_mask_tiles(gpu::Workspace& workspace, const ScoreShape& mask, i32 group) {
  if (mask.dtype == DType::absent) return {};
  View view = gpu::take_tensor(workspace, DType::int32, mask_tile_extents(mask, group));
  if (mask.heads == 1) view.head_stride = 0;
  if (mask.queries == 1) view.row_stride = 0;
  if (mask.keys == 1) view.column_stride = 0;
  return view;
}

}  // namespace

Launcher::Launcher(const Problem& problem, Pass pass, const Operands& operands, const gpu::Queue& queue,
                   std::byte* workspace)
    : problem_(problem),
      pass_(pass),
      queue_(queue),
      workspace_(workspace),
      staging_(problem, pass, operands, gpu::Strides::positive, workspace_),
      mask_(without_repeats(problem.mask, operands.mask)),
      ranges_{operands.key_range, take_hulls(workspace_, mask_), take_mask_tiles(workspace_, mask_, problem.group())} {}

Launcher::Job Launcher::job_for(const KernelVariant& kernel) {
  const Grain grain = grain_for(problem_, queue_.device, kernel);
  Job job{kernel,
          {.grain = grain,
           .heads = static_cast<u32>(problem_.keys.heads),
           .batch = problem_.batch,
           .reads_lengths = is_ragged() && grain.brief,
           .queries = staging_.operands().queries,
           .keys = staging_.operands().keys}};
  WorkList& work = job.work;
  const i32 queries = problem_.queries.longest, keys = problem_.keys.longest;
  if (problem_.batch == 0 || (queries == 0 && keys == 0)) return job;

  job.blocks = queue_.device.multiprocessors;
  if (is_ragged() && !grain.brief) {
    work.table = workspace_.take<Sequence>(problem_.batch);
  } else {
    const u32 heads = work.heads * work.batch;
    const Order order = grain.order(problem_.band.over(queries, keys), heads);
    work.uniform = {.queries = queries, .keys = keys, .end_ticket = order.tickets(heads), .order = order};
    job.blocks = lesser(job.blocks, work.uniform.end_ticket);
  }
  if (grain.by_keys || (!grain.brief && (is_ragged() || work.uniform.end_ticket > job.blocks))) {
    work.counter = workspace_.take<TicketCounter>(1);
  }
  return job;
}

RowMap Launcher::query_map(const View& view, i32 columns, Boxes boxes) const {
  return row_map(view, gpu::query_extents(problem_, columns), boxes.heads, boxes.positions, staging_.operands().k);
}

Arguments Launcher::arguments(const Job& job, Boxes boxes) const {
  const Operands& operands = staging_.operands();
  const auto key_map = [&](const View& view, i32 columns) {
    return row_map(view, gpu::key_extents(problem_, columns), 1, boxes.keys, operands.q,
                   job.work.grain.is_one_item(problem_.queries.longest));
  };
  return {.q = query_map(operands.q, problem_.head_dim, boxes),
          .k = key_map(operands.k, problem_.head_dim),
          .v = key_map(operands.v, problem_.v_dim),
          .band = problem_.band,
          .work = job.work,
          .scores = scores(),
          .out = operands.out};
}

ScoreArguments Launcher::scores() const {
  const Operands& operands = staging_.operands();
  return {.scale = problem_.scale,
          .inverse_scale = 1 / problem_.scale,
          .softcap = problem_.softcap,
          .inverse_softcap = 1 / problem_.softcap,
          .keep_scale = Dropout::keep_scale_for(problem_.dropout_p),
          .drop_threshold = Dropout::threshold_for(problem_.dropout_p),
          .bias = operands.bias,
          .mask = operands.mask,
          .alibi_slopes = operands.alibi_slopes,
          .sinks = operands.sinks,
          .dropout_seed = operands.dropout_seed,
          .ranges = ranges_,
          .fp8 = {operands.q_scale, operands.k_scale, operands.v_scale, operands.d_out_scale, problem_.queries.heads,
                  problem_.group(), head_scales_}};
}

void Launcher::prepare_inputs() {
  staging_.copy_inputs(queue_);
  if (problem_.has(kMask)) {
    const MaskArguments args{staging_.operands().mask, mask_, lesser(mask_.heads, problem_.group()),
                             static_cast<Range*>(ranges_.mask_hull.data), static_cast<u32*>(ranges_.mask_tiles.data)};
    const gpu::Extents tiles = mask_tile_extents(mask_, problem_.group());
    launch_kernel({KernelVariant::mask_hull},
                  ceil_div<i64>(i64{mask_.batch} * mask_.queries, MaskArguments::kThreads / 32), args);
    queue_.follows_own_kernel = false;
    launch_kernel({KernelVariant::mask_tiles}, gpu::row_count(tiles) * tiles.columns, args);
  }
  queue_.follows_own_kernel = false;  // later kernels take all this for granted
}

void Launcher::launch_schedule(std::span<const Job> jobs) {
  ScheduleArguments args{problem_.band};
  args.needs_order = pass_ == Pass::backward && jobs[0].kernel.op.has_ranges();
  i32 lists = 0;
  for (const Job& job : jobs) {
    if (job.work.counter != nullptr && !job.work.grain.brief) args.lists[lists++] = job.work;
  }
  launch_kernel({KernelVariant::schedule}, lists, args);
}

}  // namespace swath::hopper
