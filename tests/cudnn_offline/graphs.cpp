// Holds the table of limits to cuDNN itself: each graph that the table accepts has to pass the front end's and the
// library's checks, compile, and need only linear memory. Given a count and a seed, it tries random problems.
#include <random>

#include "backends/cudnn/call.hpp"
#include "backends/cudnn/kernels.hpp"
#include "backends/cudnn/limits.hpp"
#include "compiles.hpp"

namespace {

using namespace swath;
using cudnn::Helper;

const Device kAmpere{true, 0, 80, 108, 163 << 10, 40 << 20}, kAda{true, 0, 89, 142, 99 << 10, 96 << 20},
    kHopper{true, 0, 90, 132, 227 << 10, 50 << 20}, kBlackwell{true, 0, 100, 148, 227 << 10, 126 << 20},
    kGeForce{true, 0, 120, 170, 99 << 10, 96 << 20};

std::string description_of(const Device& gpu) {
  return concat(R"({"deviceName": "described", "deviceVer": )", gpu.sm * 10, R"(, "multiProcessorCount": )",
                gpu.multiprocessors, R"(, "maxSharedMemoryPerBlockOptin": )", gpu.shared_bytes, R"(, "l2CacheSize": )",
                gpu.l2_bytes, R"(, "warpSize": 32, "maxSharedMemoryPerBlock": 49152,
      "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0, "maxRegistersPerSM": 65536,
      "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
      "totalGlobalMem": 80000000000, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
      "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535], "supportCoopLaunch": 1,
      "pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0, "driverVer": 13000})");
}

struct Trial {
  Device gpu = kHopper;
  i32 batch = 2, queries = 1024, keys = 1024, group = 2, dim = 64, v_dim = dim;
  Band band;
  Features features = 0;
  bool padded = false, packed = false, packed_keys = packed, deterministic = false, maximum = false, d_bias = false;

  Problem problem() const {
    const bool paged = (features & kPages) != 0;
    Problem problem{.dtype = DType::bfloat16,
                    .batch = batch,
                    .queries = {4 * group, packed ? queries * ceil_div(batch, 32) : queries, queries, packed, padded},
                    .keys = {4, keys, keys, packed_keys && !paged, padded || paged},
                    .head_dim = dim,
                    .v_dim = v_dim,
                    .band = band,
                    .scale = 0.1f,
                    .features = features,
                    .deterministic = deterministic};
    if (problem.keys.packed) problem.keys.rows *= ceil_div(batch, 32);
    if (problem.has(kBias)) problem.bias = {problem.dtype, d_bias ? batch : 1, 4 * group, queries, keys};
    if (problem.has(kDropout)) problem.dropout_p = 0.1;
    if (paged) problem.pages = batch * keys, problem.page_size = 1;
    return problem;
  }

  std::string text() const {
    return concat("sm_", gpu.sm, " batch ", batch, " rows ", queries, '/', keys, " group ", group, " dim ", dim, '/',
                  v_dim, " band ", band.left, ',', band.right, ',', band.bottom_right, " features ", features,
                  " padded ", padded, " packed ", packed, '/', packed_keys, " deterministic ", deterministic,
                  " maximum ", maximum, " d_bias ", d_bias);
  }

  Refusal refusal() const {
    Device known = gpu;
    known.cudnn_version = cudnn::library_version();
    return cudnn::first_limit(problem(), known);
  }

  // cuDNN's complaint, whatever the table says.
  std::string fault() const {
    const Problem whole = problem();
    try {
      for (const Pass pass : {Pass::forward, Pass::backward}) {
        if (pass == Pass::backward && (whole.has(kPages) || (whole.has(kBias) && !d_bias))) continue;
        Operands operands = cudnn::plain_operands(whole);
        if (maximum && pass == Pass::forward && !whole.has(kSinks)) operands.row_max = operands.lse;
        if (d_bias && pass == Pass::backward) operands.d_bias = operands.bias;
        gpu::Workspace workspace;
        cudnn::build_graph(whole, pass, cudnn::Call(whole, pass, operands, workspace).layouts(), gpu,
                           description_of(gpu));
      }
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }
};

constexpr Band kCausal{.right = 0}, kWindow{200, 30};

void each_feature_builds() {
  for (const Trial& trial : std::initializer_list<Trial>{
           {.batch = 64, .band = kWindow, .features = kSinks, .packed = true},
           {.queries = 300, .keys = 70, .band = kCausal, .padded = true, .maximum = true},
           {.queries = 200, .keys = 333, .band = kCausal, .features = kBias | kDropout, .d_bias = true},
           {.queries = 4, .band = kCausal, .features = kPages, .packed = true, .deterministic = true},
           {.gpu = kAmpere, .band = {200, 30, false}, .features = kDropout, .padded = true},
           {.gpu = kBlackwell, .batch = 64, .band = kCausal, .packed = true, .deterministic = true, .maximum = true},
           {.gpu = kBlackwell, .queries = 256, .dim = 128, .band = kWindow, .features = kFp8, .deterministic = true}}) {
    CHECK(!trial.refusal(), trial.text(), trial.refusal().value_or(""));
    const std::string fault = trial.fault();
    CHECK(fault.empty(), trial.text(), fault);
  }
}

void refusals_have_their_cause() {
  for (const auto& [trial, cause] : std::initializer_list<std::pair<Trial, const char*>>{
           {{.queries = 8192, .keys = 8192, .deterministic = true}, "more than linear"},
           {{.gpu = kBlackwell, .queries = 65536, .keys = 65536, .features = kDropout}, "more than linear"},
           {{.batch = 512, .queries = 4096, .keys = 4096, .dim = 72, .packed = true}, "more than linear"},
           {{.dim = 128, .features = kFp8}, "only supported on Blackwell"},
           {{.band = kCausal, .features = kDropout, .padded = true}, "is_dropout=False"}}) {
    const std::string fault = trial.fault();
    CHECK(trial.refusal() && fault.find(cause) != std::string::npos, trial.text(), fault);
  }
}

Trial random_trial(std::mt19937& random) {
  const auto pick = [&]<class T>(std::initializer_list<T> values) { return values.begin()[random() % values.size()]; };
  const auto rarely = [&] { return random() % 4 == 0; };
  Trial trial{.gpu = pick({kAmpere, kAda, kHopper, kHopper, kBlackwell, kBlackwell, kGeForce}),
              .batch = pick({1, 3, 64}),
              .queries = pick({1, 4, 70, 128, 333, 4096}),
              .group = pick({1, 3, 8}),
              .dim = pick({16, 40, 64, 128, 128, 192, 256}),
              .band = {pick({Band::kOpen, Band::kOpen, 0, 100}), pick({Band::kOpen, 0, 0, 31}), !rarely()},
              .padded = rarely(),
              .packed = rarely(),
              .deterministic = rarely(),
              .maximum = rarely()};
  trial.keys = pick({trial.queries, trial.queries, 1, 70, 512, 4099});
  if (rarely()) trial.v_dim = pick({32, 128, 256});
  trial.packed_keys = rarely() ? !trial.packed : trial.packed;
  for (const Feature feature : {kBias, kSinks, kDropout, kPages, kFp8}) trial.features |= rarely() ? feature : 0U;
  trial.d_bias = (trial.features & kBias) != 0 && rarely();
  return trial;
}

bool random_problems_build(i32 count, u32 seed) {
  std::mt19937 random(seed);
  bool all = true;
  while (count > 0) {
    const Trial trial = random_trial(random);
    if (trial.refusal()) continue;
    --count;
    const std::string fault = trial.fault();
    if (!fault.empty()) std::cerr << trial.text() << ": " << fault << '\n';
    all &= fault.empty();
  }
  return all;
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) return random_problems_build(std::stoi(arguments[1]), count > 2 ? std::stoi(arguments[2]) : 0) ? 0 : 1;
  for (const auto kind : {Helper::lengths, Helper::copy, Helper::constants, Helper::rows}) {
    test::compile_cleanly(Helper{kind}.source(), "sm_80");
  }
  each_feature_builds();
  refusals_have_their_cause();
}
