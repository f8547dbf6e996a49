#include "quantize/quantizer.hpp"

#include <algorithm>
#include <atomic>

#include "backends/cpu/team.hpp"
#include "core/argument.hpp"
#include "jit/device.hpp"
#include "quantize/read_cast.hpp"

namespace swath::quantize {
namespace {

// A crew of one.
struct Thread {
  static constexpr bool kAllPlain = false;
  static constexpr i32 kLoads = 1;

  static i32 lanes(i32 /*width*/) { return 1; }
  static i32 lane(i32 /*width*/) { return 0; }
  static i32 rows(i32 /*width*/) { return 1; }
  static i32 row(i32 /*width*/) { return 0; }

  static void raise(float* amax, float value) {
    const std::atomic_ref<float> shared(*amax);
    for (float seen = shared.load(); seen < value && !shared.compare_exchange_weak(seen, value);) {
    }
  }
};

[[gnu::flatten]] void run_piece(const Params& params, i64 piece) { params.run(piece, Thread{}); }

void run_on_cpu(const Params& params, i32 threads) {
  constexpr i64 kPiecesWorthThreads = 4;
  const cpu::Team team(params.pieces() < kPiecesWorthThreads ? 1 : threads, 0);
  team.run(1, [&](i64 /*task*/, std::byte* /*scratch*/) { params.settle(0, 1); });  // in the team's floating-point mode
  team.run(params.pieces(), [&](i64 piece, std::byte* /*scratch*/) { run_piece(params, piece); });
}

void run_on_gpu(const Params& params, i32 device, void* stream) {
  i64 blocks = ceil_div<i64>(params.pieces(), Params::kWarps);
  for (const Cast& cast : params.casts) blocks = greater(blocks, ceil_div<i64>(cast.amaxes(), Params::kThreads));
  const bool plain = std::ranges::all_of(params.casts, &Cast::plain);
  const jit::ContextGuard context(device);
  jit::kernel_for(QuantizeKernel{plain}, device)
      .launch({.grid = {static_cast<u32>(blocks)}, .threads = Params::kThreads, .stream = stream}, params);
}

}  // namespace

jit::Source QuantizeKernel::source() const {
  return {"swath_cast_to_fp8", concat(R"(#include "kernels/quantize/quantize.cuh"
using namespace swath::quantize;
extern "C" __global__ void __launch_bounds__(Params::kThreads, 2)
    swath_cast_to_fp8(const __grid_constant__ Params params) { quantize<)",
                                      plain ? "true" : "false", ">(params); }")};
}

Quantizer::Quantizer(const swath_quantization& quantization)
    : cuda_(quantization.device_type == SWATH_CUDA), device_index_(quantization.device_index) {
  expect_enum("device_type", quantization.device_type, SWATH_CUDA, "swath_device_type");
  expect_enum("layout", quantization.layout, SWATH_BHSD, "swath_layout");
  for (i32 index = 0; index < Params::kCasts; ++index) {
    const swath_cast& cast = quantization.casts[index];
    if (cast.values.dtype == SWATH_ABSENT) continue;
    try {
      params_.casts[index] = read_cast(cast, quantization.layout, !cuda_);
    } catch (const Error& error) {
      throw Error(error.status(), "quantizing ", cast.name ? cast.name : concat("casts[", index, ']'), ": ",
                  error.what());
    }
  }
}

void Quantizer::run(void* stream, i32 threads) const {
  Params params = params_;
  for (const Step step : {Step::clear, Step::measure, Step::cast}) {
    if (std::ranges::none_of(params.casts, [&](const Cast& cast) { return cast.takes_part(step); })) continue;
    params.step = step;
    if (cuda_) {
      run_on_gpu(params, device_index_, stream);
    } else {
      run_on_cpu(params, threads);
    }
  }
}

std::unique_ptr<const Quantizer> amaxes_of_results(const swath_request& request, Pass pass) {
  const bool forward = pass == Pass::forward;
  const auto wanted = [](const swath_tensor& amax) { return amax.dtype != SWATH_ABSENT; };
  const bool any = forward ? wanted(request.out_amax)
                           : wanted(request.d_q_amax) || wanted(request.d_k_amax) || wanted(request.d_v_amax);
  if (!any) return nullptr;
  if (request.seqlens_are_sums != 0)
    throw Error(SWATH_UNSUPPORTED, "seqlens_are_sums is set; with an amax, expected the lengths themselves");

  swath_quantization quantization{sizeof quantization, request.device_type, request.device_index, request.layout};
  swath_cast* next = quantization.casts;
  const auto add = [&](const char* name, const swath_tensor& values, bool of_keys, const swath_tensor& amax) {
    if (!wanted(amax)) return;
    *next++ = {.name = name,
               .values = values,
               .cu_seqlens = of_keys ? request.cu_seqlens_kv : request.cu_seqlens_q,
               .seqlens = of_keys ? request.seqlens_kv : request.seqlens_q,
               .amax = amax};
  };
  if (forward) {
    add("out", request.out, false, request.out_amax);
  } else {
    add("d_q", request.d_q, false, request.d_q_amax);
    add("d_k", request.d_k, true, request.d_k_amax);
    add("d_v", request.d_v, true, request.d_v_amax);
  }
  return std::make_unique<const Quantizer>(quantization);
}

}  // namespace swath::quantize
