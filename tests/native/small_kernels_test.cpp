// The kernels that GPU back ends share compile cleanly, and only awkward views are staged.
#include "backends/common/staging.hpp"
#include "backends/common/tensors.hpp"
#include "compiles.hpp"
#include "padding/read.hpp"

namespace {

using namespace swath;
using gpu::SmallKernel;

void kernels_compile() {
  for (const auto kind :
       {SmallKernel::fill_padding, SmallKernel::restride, SmallKernel::max_logit, SmallKernel::d_sinks}) {
    for (const char* arch : {"sm_80", "sm_90a"}) test::compile_cleanly(SmallKernel{kind}.source(), arch);
  }
  for (const char* arch : {"sm_80", "sm_90a"}) test::compile_cleanly(padding::Kernel::source(), arch);
}

// The workspace of a forward pass whose q has been changed by `edit`.
template <class Edit>
std::size_t staged_bytes(i32 dim, gpu::Strides strides, Edit edit) {
  const Problem problem{
      .dtype = DType::bfloat16, .batch = 1, .queries = {2, 8, 8}, .keys = {2, 8, 8}, .head_dim = dim, .v_dim = dim};
  gpu::Workspace tensors, workspace;
  Operands operands;
  operands.q = operands.k = operands.v = operands.out =
      gpu::take_tensor(tensors, problem.dtype, gpu::query_extents(problem, dim));
  edit(operands.q);
  const gpu::Staging staging(problem, Pass::forward, operands, strides, workspace);
  CHECK(gpu::is_chunked(staging.operands().q, gpu::query_extents(problem, round_up(dim, 8))));
  return workspace.bytes();
}

void only_awkward_views_are_staged() {
  using enum gpu::Strides;
  constexpr std::size_t kTensor = std::size_t{2} * 8 * 64 * 2;
  alignas(16) static char storage[16];
  CHECK(staged_bytes(64, positive, [](View& q) { q.batch_stride = 3; }) == 0);
  CHECK(staged_bytes(64, any, [](View& q) { q.row_stride = 0; }) == 0);
  CHECK(staged_bytes(64, positive, [](View& q) { q.row_stride = 0; }) == kTensor);
  CHECK(staged_bytes(64, any, [](View& q) { q.row_stride = 68; }) == kTensor);
  CHECK(staged_bytes(64, any, [](View& q) { q.column_stride = 2; }) == kTensor);
  CHECK(staged_bytes(64, any, [](View& q) { q.data = storage + 2; }) == kTensor);
  CHECK(staged_bytes(59, any, [](View&) {}) == 4 * kTensor);
}

}  // namespace

int main() {
  kernels_compile();
  only_awkward_views_are_staged();
}
