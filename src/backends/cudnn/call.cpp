#include "backends/cudnn/call.hpp"

#include <algorithm>
#include <limits>

#include "backends/common/finish.hpp"
#include "backends/common/tensors.hpp"
#include "backends/cudnn/form.hpp"
#include "backends/cudnn/kernels.hpp"
#include "backends/cudnn/limits.hpp"
#include "jit/device.hpp"

namespace swath::cudnn {
namespace {

using gpu::Extents;
using gpu::Workspace;

constexpr std::array kTokens{&Operands::q,     &Operands::k,   &Operands::v,   &Operands::out,
                             &Operands::d_out, &Operands::d_q, &Operands::d_k, &Operands::d_v};  // by Id

const Side& side_of(const Problem& problem, Id id) {
  return id == kK || id == kV || id == kDK || id == kDV ? problem.keys : problem.queries;
}

// Of the rows that can lie in a sequence. Pages count as the padded batch that they are copied to.
Extents extents_of(const Problem& problem, Id id) {
  const Side& side = side_of(problem, id);
  const bool like_v = id == kV || id == kOut || id == kDOut || id == kDV;
  return {side.packed ? 1 : problem.batch, side.heads, side.packed ? side.rows : side.longest,
          like_v ? problem.v_dim : problem.head_dim};
}

// A contiguous [batch, row, head, column].
View take_rows(Workspace& workspace, DType dtype, const Extents& extents) {
  View view = gpu::take_tensor(workspace, dtype, extents);
  view.head_stride = extents.columns;
  view.row_stride = i64{extents.heads} * extents.columns;
  return view;
}

View take_bias(Workspace& workspace, const ScoreShape& shape) {
  return gpu::take_tensor(workspace, shape.dtype, {shape.batch, shape.heads, shape.queries, shape.keys});
}

View vector_of(i32* values) { return values == nullptr ? View{} : View{values, DType::int32, 1}; }

// cuDNN's offsets have 32 bits, it finds packed sequences by their rows, and it lays its sums out like their results.
bool is_addressable(const View& view, const Extents& extents, bool packed, bool is_input) {
  const i64 end = view.offset(extents.batch - 1, extents.heads - 1, extents.rows - 1, extents.columns);
  if (end > std::numeric_limits<i32>::max()) return false;
  const i64 row = i64{extents.heads} * extents.columns;
  return !packed || ((extents.heads == 1 || view.head_stride == extents.columns) &&
                     (is_input ? view.row_stride >= row : view.row_stride == row));
}

void launch(const std::vector<CopyParams>& copies, const gpu::Queue& queue) {
  for (const CopyParams& params : copies) {
    const i64 blocks = ceil_div<i64>(i64{params.extents.batch} * params.extents.rows, CopyParams::kThreads / 32);
    Helper{Helper::copy}.launch(queue, {static_cast<u32>(blocks)}, params);
  }
}

}  // namespace

Operands plain_operands(const Problem& problem) {
  Workspace nowhere;
  Operands operands;
  for (const Id id : {kQ, kK, kV, kOut, kDOut, kDQ, kDK, kDV}) {
    operands.*kTokens[id] =
        take_rows(nowhere, id <= kV ? problem.input_dtype() : problem.dtype, extents_of(problem, id));
  }
  if (problem.has(kFp8)) operands.d_out.dtype = DType::e5m2;
  operands.lse = gpu::take_tensor(nowhere, DType::float32, gpu::query_extents(problem));
  operands.bias = take_bias(nowhere, problem.bias);
  if (problem.has(kSinks)) operands.sinks = operands.d_sinks = {.dtype = DType::float32, .head_stride = 1};
  return operands;
}

Call::Call(const Problem& problem, Pass pass, const Operands& operands, Workspace& workspace)
    : problem_(problem),
      pass_(pass),
      staging_(problem, pass, operands, gpu::Strides::positive, workspace),
      operands_(staging_.operands()) {
  if (const Refusal refusal = first_limit(problem, pass, operands)) {
    throw Error(SWATH_UNSUPPORTED, "the cudnn backend ", *refusal);
  }
  operands_.row_max = gpu::row_max_for(problem, operands, workspace);
  if (needs_lengths(problem)) add_lengths(workspace);
  add_constants(workspace);
  for (const Id id : {kQ, kK, kV}) add_tokens(id, operands_.*kTokens[id], true, workspace);
  add_tokens(kOut, operands_.out, pass == Pass::backward, workspace);
  if (pass == Pass::backward) {
    for (const Id id : {kDOut, kDQ, kDK, kDV}) add_tokens(id, operands_.*kTokens[id], id == kDOut, workspace);
  }
  add_statistics(workspace);
  if (operands.bias) add_bias(kScoreBias, operands.bias);
  if (!operands.bias || pass == Pass::forward) return;
  // A constant bias gets a gradient too: without one cuDNN picks other kernels, which have given wrong results.
  add_bias(kDScoreBias, operands.d_bias ? operands.d_bias : take_bias(workspace, problem.bias));
}

void Call::add_lengths(Workspace& workspace) {
  const i32 batch = lengths_.batch = problem_.batch;
  const auto add_side = [&](Id id, LengthsParams::Side& side, Sequences& sequences, bool packed) {
    side = {sequences, packed ? workspace.take<i32>(batch + 1) : nullptr, workspace.take<i32>(batch)};
    sequences.starts = vector_of(side.starts);
    sequences.lengths = vector_of(side.lengths);
    sequences.summed = false;
    layouts_[id] = {DType::int32, {batch, 1, 1, 1}, {1, 1, 1, 1}};
    addresses_.tensors[id] = side.lengths;
  };
  add_side(kQueryLengths, lengths_.queries, operands_.queries, problem_.queries.packed);
  add_side(kKeyLengths, lengths_.keys, operands_.keys, problem_.keys.packed);
  lengths_.true_lengths = workspace.take<i32>(batch);
  operands_.queries.lengths = vector_of(lengths_.true_lengths);
}

void Call::add_constants(Workspace& workspace) {
  const i32 heads = problem_.queries.heads;
  constants_ = {.seed = operands_.dropout_seed,
                .sinks = operands_.sinks,
                .q_scale = operands_.q_scale,
                .k_scale = operands_.k_scale,
                .v_scale = operands_.v_scale,
                .d_out_scale = operands_.d_out_scale,
                .heads = heads,
                .v_dim = problem_.v_dim,
                .scale = problem_.scale};
  if (problem_.has(kDropout) || problem_.has(kFp8))
    addresses_.scalars = constants_.scalars = workspace.take<Scalars>(1);
  const auto add_per_head = [&](Id id) {
    layouts_[id] = {DType::float32, {1, heads, 1, 1}, {heads, 1, 1, 1}};
    return static_cast<float*>(addresses_.tensors[id] = workspace.take<float>(heads));
  };
  // lse holds the sinks, so the backward pass reads them only for their own gradient.
  if (pass_ == Pass::forward ? !operands_.sinks : !operands_.d_sinks) return;
  constants_.compact_sinks = add_per_head(kSink);
  if (pass_ == Pass::backward) constants_.compact_d_sinks = add_per_head(kDSink);
}

void Call::add_tokens(Id id, const View& view, bool is_input, Workspace& workspace) {
  const Side& side = side_of(problem_, id);
  const bool of_keys = &side == &problem_.keys;
  CopyParams copy{.from = view,
                  .extents = extents_of(problem_, id),
                  .rows = of_keys ? operands_.keys : operands_.queries,
                  .sequences = problem_.batch,
                  .page_table = of_keys ? operands_.page_table : View{},
                  .pages = problem_.pages,
                  .page_size = problem_.page_size,
                  .true_lengths = lengths_.true_lengths};
  if (pass_ == Pass::backward && constants_.scalars != nullptr && problem_.has(kFp8)) {
    if (id == kV) copy.largest = &constants_.scalars->largest_v;
    if (id == kDOut) copy.largest = &constants_.scalars->largest_d_out;
  }
  // cuDNN does not read past a packed sequence that fills its slot.
  if ((is_input && side.has_lengths) || !is_addressable(view, copy.extents, side.packed, is_input)) {
    copy.to = take_rows(workspace, view.dtype, copy.extents);
  }
  add_rows(id, copy.to ? copy.to : view, side, copy.extents.columns, workspace);
  if (!copy.to && copy.largest == nullptr) return;
  if (!is_input) std::swap(copy.from, copy.to);
  (is_input ? input_copies_ : result_copies_).push_back(copy);
}

void Call::add_statistics(Workspace& workspace) {
  const Side& side = problem_.queries;
  const bool forward = pass_ == Pass::forward;
  const Extents extents{side.packed ? 1 : problem_.batch, side.heads, side.packed ? side.rows : side.longest, 1};
  const auto add = [&](Id id, const View& view) {
    add_rows(id, view, side, 1, workspace);
    if (!side.packed) layouts_[id].strides = {i64{extents.heads} * extents.rows, extents.rows, 1, 1};
    return view;
  };
  const View& lse = operands_.lse;
  const bool is_contiguous = (extents.batch == 1 || lse.batch_stride == i64{extents.heads} * extents.rows) &&
                             (extents.heads == 1 || lse.head_stride == extents.rows) &&
                             (extents.rows == 1 || lse.row_stride == 1) &&
                             reinterpret_cast<std::uintptr_t>(lse.data) % gpu::kChunkBytes == 0;
  if (is_contiguous && !needs_lengths(problem_) && !operands_.bias && !operands_.row_max && !layouts_[kDSink]) {
    add(kLse, lse);
    return;
  }

  rows_ = {.extents = extents,
           .queries = operands_.queries,
           .keys = operands_.keys,
           .sequences = problem_.batch,
           .band = problem_.band,
           .bias = operands_.bias,
           .sinks = operands_.sinks,
           .lse = lse,
           .row_max = operands_.row_max,
           .d_sinks = forward ? View{} : operands_.d_sinks,
           .their_d_sinks = {.data = constants_.compact_d_sinks, .head_stride = 1},
           .result = forward ? operands_.out : operands_.d_q};
  rows_.extents.columns = forward ? problem_.v_dim : problem_.head_dim;
  const auto take = [&](Id id) {
    return add(id, (side.packed ? take_rows : gpu::take_tensor)(workspace, DType::float32, extents));
  };
  if (operands_.row_max) {
    rows_.their_max = take(kMax);
    rows_.their_sum = take(kSum);
  } else {
    rows_.their_lse = take(kLse);
  }
}

void Call::add_bias(Id id, const View& view) {
  layouts_[id] = {.dtype = view.dtype, .extents = stored_extents(problem_.bias, view)};
  const auto& [batch, heads, queries, keys] = layouts_[id].extents;
  layouts_[id].strides = {heads * queries * keys, queries * keys, keys, 1};
  addresses_.tensors[id] = view.data;
}

// Any axis of one element gets the stride of a contiguous [batch, row, head, column].
void Call::add_rows(Id id, const View& view, const Side& side, i32 columns, Workspace& workspace) {
  const i64 row = side.packed ? view.row_stride : i64{side.heads} * columns;
  Layout& layout = layouts_[id];
  layout = {view.dtype,
            {problem_.batch, side.heads, side.longest, columns},
            {side.longest * row, columns, row, 1},
            side.packed};
  addresses_.tensors[id] = view.data;
  if (side.packed) {
    auto& all = (&side == &problem_.keys ? lengths_.keys : lengths_.queries).offsets;
    LengthsParams::Offsets& offsets = *std::ranges::find(all, 0, &LengthsParams::Offsets::row_stride);
    offsets = {workspace.take<i64>(problem_.batch + 1), row};
    addresses_.offsets[id] = offsets.values;
    return;
  }
  const std::array given{view.batch_stride, view.head_stride, view.row_stride};
  for (std::size_t axis = 0; axis < given.size(); ++axis) {
    if (layout.extents[axis] > 1) layout.strides[axis] = given[axis];
  }
}

void Call::visit_rows(RowsParams::Step step, const gpu::Queue& queue) const {
  if (!rows_.lse) return;
  RowsParams params = rows_;
  params.step = step;
  const i64 blocks = ceil_div<i64>(i64{params.extents.batch} * params.extents.rows, RowsParams::kThreads);
  const i32 groups = ceil_div(params.extents.heads, RowsParams::kHeads);
  Helper{Helper::rows}.launch(queue, {static_cast<u32>(blocks), static_cast<u32>(groups)}, params);
}

void Call::prepare(const gpu::Queue& queue) const {
  const bool backward = pass_ == Pass::backward;
  staging_.copy_inputs(queue);
  if (needs_lengths(problem_)) Helper{Helper::lengths}.launch(queue, {}, lengths_);
  if (backward && problem_.has(kFp8)) jit::fill_words(&constants_.scalars->largest_v, 0, 2, queue.stream);
  launch(input_copies_, queue);
  if (constants_.scalars != nullptr || layouts_[kSink]) Helper{Helper::constants}.launch(queue, {}, constants_);
  if (backward) visit_rows(RowsParams::Step::before_backward, queue);
}

void Call::finish(const gpu::Queue& queue) const {
  const bool forward = pass_ == Pass::forward;
  launch(result_copies_, queue);
  visit_rows(forward ? RowsParams::Step::after_forward : RowsParams::Step::after_backward, queue);
  gpu::fill_padding(problem_, pass_, operands_, queue);
  if (forward) gpu::reduce_max_logit(problem_, operands_, queue);
  staging_.copy_results(queue);
}

}  // namespace swath::cudnn
