#include "backends/hopper/kernels.hpp"

#include <array>

#include "core/error.hpp"
#include "kernels/hopper/arguments.hpp"
#include "kernels/hopper/sweep_segment.hpp"

namespace swath::hopper {
namespace {

enum class Takes { nothing, operation, query_tiling, key_tiling };

struct Description {
  const char *file, *type;
  Takes parameters;
  i32 threads = 0;  // 0 for the kernels that use the tensor cores, whose tiling decides
};

// In the order of KernelVariant::Kind.
constexpr std::array<Description, 15> kKernels{{
    {"schedule", "Schedule", Takes::nothing, ScheduleArguments::kThreads},
    {"mask_hull", "MaskHull", Takes::nothing, MaskArguments::kThreads},
    {"mask_tiles", "MaskTiles", Takes::nothing, MaskArguments::kThreads},
    {"merge_parts", "MergeParts", Takes::nothing, MergeArguments::kThreads},
    {"tile_map", "TileMap", Takes::key_tiling, TileMapArguments::kThreads},
    {"statistics", "Statistics", Takes::key_tiling, StatisticsArguments::kThreads},
    {"head_scales", "HeadScaling", Takes::key_tiling, StatisticsArguments::kThreads},
    {"forward", "Forward", Takes::query_tiling},
    {"fp8_forward", "Fp8Forward", Takes::query_tiling},
    {"ordered_backward", "OrderedBackward", Takes::key_tiling},
    {"key_gradients", "KeyGradients", Takes::key_tiling},
    {"wide_key_gradients", "WideKeyGradients", Takes::key_tiling},
    {"query_gradients", "QueryGradients", Takes::query_tiling},
    {"sweep_backward", "SweepBackward", Takes::operation},
    {"bias_gradient", "BiasGradient", Takes::operation},
}};

std::string spell(i64 value) { return concat(value); }
std::string spell(DType value) { return concat("DType{", static_cast<i32>(value), "}"); }
std::string spell(QueryGradient value) { return concat("QueryGradient{", static_cast<i32>(value), "}"); }

template <class Struct>
std::string spell(const char* type, const Struct& value) {
  return std::apply([&](auto... member) { return concat(type, "{", (spell(member) + ",")..., "}"); }, members(value));
}

std::string template_arguments(const KernelVariant& kernel) {
  const Takes takes = kKernels.at(kernel.kind).parameters;
  if (takes == Takes::nothing) return "";
  std::string list = spell("Operation", kernel.op);
  if (takes == Takes::query_tiling) list += ", " + spell("QueryTiling", kernel.by_queries);
  if (takes == Takes::key_tiling) list += ", " + spell("KeyTiling", kernel.by_keys);
  return "<" + list + ">";
}

}  // namespace

bool KernelVariant::keeps_queries() const { return kKernels.at(kind).parameters == Takes::query_tiling; }

i32 KernelVariant::threads() const {
  if (const i32 fixed = kKernels.at(kind).threads; fixed != 0) return fixed;
  if (kind == sweep_backward) return 128 * (kSweepSpan + 1);
  if (kind == bias_gradient) return 128 * (BiasTiling(op).workers + 1);
  return 128 * (keeps_queries() ? by_queries.warpgroups() : by_keys.warpgroups());
}

i32 KernelVariant::shared_bytes() const { return kKernels.at(kind).threads == 0 ? kSharedBytes : 0; }

jit::Source KernelVariant::source() const {
  const Description& kernel = kKernels.at(kind);
  const std::string name = concat("swath_hopper_", kernel.file);
  const std::string header = concat("#include \"kernels/hopper/", kernel.file, ".cuh\"\n");
  const std::string alias = concat("using Kernel = ", kernel.type, template_arguments(*this), ";\n");
  const std::string entry = concat("extern \"C\" __global__ void __launch_bounds__(", threads(), ", 1) ", name,
                                   "(const __grid_constant__ Kernel::Parameters args) { Kernel::run(args); }\n");
  return {name, concat(header, "namespace swath::hopper {\n", alias, entry, "}\n")};
}

}  // namespace swath::hopper
