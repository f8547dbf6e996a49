// A covering set of Hopper kernels compiles without serialised wgmma, and without spills where speed is promised.
#include <set>

#include "backends/hopper/tiling.hpp"
#include "compiles.hpp"

namespace {

using namespace swath;
using namespace swath::hopper;

constexpr Band kCausal{Band::kOpen, 0};

struct Shape {
  i32 head_dim, v_dim, group;
  Band band;
  Features features = 0;
  DType dtype = DType::bfloat16;
  int spilled_bytes = 0;  // allowed
};

void compile_once(const KernelVariant& kernel, int spilled_bytes) {
  static std::set<KernelVariant> done;
  if (done.insert(kernel).second) test::compile_cleanly(kernel.source(), "sm_90a", spilled_bytes);
}

void compile_both_passes(const Shape& shape) {
  const Problem problem{.dtype = shape.dtype,
                        .queries = {.heads = shape.group},
                        .keys = {.heads = 1, .longest = 1024},
                        .head_dim = shape.head_dim,
                        .v_dim = shape.v_dim,
                        .band = shape.band,
                        .scale = 0.125f,
                        .features = shape.features,
                        .bias = {(shape.features & kBias) != 0 ? shape.dtype : DType::absent}};
  compile_once(forward_kernel(problem, shape.head_dim == 192), shape.spilled_bytes);
  if (problem.has(kPages)) return;

  const auto [main, by_queries] = backward_kernels(problem, problem.has(kFp8) ? DType::e5m2 : problem.dtype, false);
  const auto compile_as = [&, kernel = main](KernelVariant::Kind kind) {
    compile_once({kind, kernel.op, {}, kernel.by_keys}, shape.spilled_bytes);
  };
  compile_as(main.kind);
  if (main.kind != KernelVariant::sweep_backward) compile_as(KernelVariant::statistics);
  if (main.op.is_fp8()) compile_as(KernelVariant::head_scales);
  if (by_queries) compile_once(*by_queries, shape.spilled_bytes);
  if (main.op.has_ranges()) compile_as(KernelVariant::tile_map);
  if (problem.has(kBias)) compile_as(KernelVariant::bias_gradient);
}

}  // namespace

int main() {
  for (const auto kind : {KernelVariant::schedule, KernelVariant::mask_hull, KernelVariant::merge_parts}) {
    compile_once({kind}, 0);
  }
  // With every rule at once there are too few registers. That is slower, but still fused and pipelined.
  constexpr Features kEverything = kBias | kMask | kKeyRange | kAlibi | kSoftcap | kSinks | kDropout;
  constexpr int kCrowded = 1024;
  for (const Shape& shape : std::initializer_list<Shape>{
           {64, 64, 1, kCausal},
           {64, 64, 8, {127, 0}, kSinks},
           {40, 40, 3, {64, 64}, 0, DType::float16},
           {128, 128, 4, kCausal},
           {128, 128, 4, {192, 64}},
           {80, 80, 1, kCausal},
           {104, 24, 7, {300, 0}, 0, DType::float16},
           {192, 128, 1, kCausal},
           {256, 256, 2, {1023, 0}},
           {64, 256, 1, {}},
           {64, 64, 1, {}, kDropout},
           {64, 64, 1, {}, kBias, DType::bfloat16, 4},  // the fourth worker costs a register that only edges use
           {64, 64, 1, {}, kKeyRange},
           {128, 128, 1, kCausal, kAlibi},
           {128, 128, 2, kCausal, kSoftcap},
           {128, 128, 4, kCausal, kPages | kBatchInvariant},
           {64, 64, 4, kCausal, kPages},
           {64, 64, 2, {}, kEverything, DType::bfloat16, kCrowded},
           {128, 128, 2, {}, kEverything, DType::float16, kCrowded},
           {256, 256, 2, {}, kEverything, DType::bfloat16, kCrowded},
           {128, 128, 4, kCausal, kFp8},
           {128, 128, 1, {}, kFp8},
           {128, 128, 7, kCausal, kFp8},
           {64, 64, 8, {127, 0}, kFp8 | kSinks},
           {192, 128, 1, kCausal, kFp8},
           {256, 256, 2, {1023, 0}, kFp8},
           {128, 128, 4, kCausal, kFp8 | kPages},
           {128, 128, 2, {}, kFp8 | kEverything, DType::float16, kCrowded},
       }) {
    compile_both_passes(shape);
  }
}
