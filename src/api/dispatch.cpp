#include "api/dispatch.hpp"

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "api/recent.hpp"
#include "core/argument.hpp"
#include "core/indices.hpp"
#include "core/request.hpp"
#include "jit/device.hpp"
#include "padding/read.hpp"
#include "quantize/quantizer.hpp"

namespace swath {
namespace {

constexpr std::size_t kCachedPlans = 256;
constexpr std::size_t kCallerAlignment = 16, kPlanAlignment = 256;

// Read at each call, so that a running program can change them.
std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}
bool switched_on(const char* name) {
  const std::string_view value = setting(name);
  return !value.empty() && value != "0";
}

const Backend* forced_backend(const swath_request& request) {
  if (request.backend != nullptr) return &backend_named(request.backend, "backend");
  const std::string_view name = setting("SWATH_BACKEND");
  return name.empty() ? nullptr : &backend_named(name, "SWATH_BACKEND");
}

Device device_of(bool cuda, i32 index) {
  if (!cuda) return {};
  const int count = jit::device_count();
  if (index < 0 || index >= count) reject("device_index is ", index, "; expected one of the ", count, " CUDA devices");
  const jit::DeviceInfo& info = jit::device_info(index);
  return {true, index, info.sm, info.multiprocessors, info.shared_bytes, info.l2_bytes};
}

void log_choice(const Problem& problem, const Choice& choice) {
  const auto end = [](i32 width) { return width == Band::kOpen ? SWATH_OPEN : width; };
  std::string text = concat("swath: ", name_of(problem.input_dtype()), ", batch ", problem.batch, ", heads ",
                            problem.queries.heads, '/', problem.keys.heads, ", rows ", problem.queries.rows, '/',
                            problem.keys.rows, ", head size ", problem.head_dim, '/', problem.v_dim, ", window (",
                            end(problem.band.left), ", ", end(problem.band.right), ")\n");
  for (const auto& [backend, refusal] : choice.verdicts) {
    text += concat("  ", backend->name(), ": ", refusal.value_or("chosen"), '\n');
  }
  std::fputs(text.c_str(), stderr);
}

struct PlanKey {
  Problem problem;
  bool cuda;
  i32 device_index;
  const Backend* forced;

  PlanKey(const swath_request& request, const Problem& resolved)
      : problem(resolved),
        cuda(request.device_type == SWATH_CUDA),
        device_index(cuda ? request.device_index : 0),
        forced(forced_backend(request)) {}
  bool operator==(const PlanKey&) const = default;
};

std::shared_ptr<const Choice> choice_for(const PlanKey& key) {
  // Never destroyed: plans may hold resources of libraries that have shut down by then.
  static auto& cache = *new RecentCache<PlanKey, Choice>(kCachedPlans);
  return cache.get(key, [&] {
    Choice choice = choose(key.problem, device_of(key.cuda, key.device_index), key.forced);
    if (switched_on("SWATH_LOG")) log_choice(key.problem, choice);
    return choice;
  });
}

std::shared_ptr<const Choice> accepted_choice_for(const PlanKey& key) {
  auto choice = choice_for(key);
  if (choice->plan) return choice;
  std::string reasons;
  for (const auto& [backend, refusal] : choice->verdicts) {
    if (key.forced == nullptr || key.forced == backend)
      reasons += concat("\n  ", backend->name(), ": ", refusal.value_or(""));
  }
  throw Error(SWATH_UNSUPPORTED, key.forced ? "the backend asked for refuses" : "every backend refuses",
              " this problem:", reasons);
}

std::size_t with_room_to_align(std::size_t bytes) { return bytes == 0 ? 0 : bytes + kPlanAlignment - kCallerAlignment; }

std::byte* aligned_workspace(const swath_execution& execution, std::size_t needed) {
  if (needed == 0) return nullptr;
  if (execution.workspace_bytes < needed) {
    reject("workspace_bytes is ", execution.workspace_bytes, "; expected at least ", needed);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(execution.workspace);
  if (address == 0 || address % kCallerAlignment != 0) {
    reject("workspace is at address ", execution.workspace, "; expected memory aligned to ", kCallerAlignment,
           " bytes");
  }
  return static_cast<std::byte*>(execution.workspace) + (round_up(address, kPlanAlignment) - address);
}

// `on_host(view, sequences, heads, entries)` gives a view that the host can read.
template <class OnHost>
void check_contents(const Problem& problem, const Operands& operands, OnHost on_host) {
  const i32 batch = problem.batch;
  const auto side = [&](const Sequences& given) {
    Sequences sequences = given;
    sequences.starts = on_host(given.starts, batch + 1, 1, 1);
    sequences.lengths = on_host(given.lengths, batch + (given.summed ? 1 : 0), 1, 1);
    return sequences;
  };
  const i32 entries = operands.page_table ? problem.keys.rows / problem.page_size : 0;
  check_indices(problem, side(operands.queries), side(operands.keys), on_host(operands.page_table, batch, 1, entries));
  const auto scales = [&](const char* name, const View& given, i32 heads) {
    check_scales(name, on_host(given, batch, heads, 1), batch, heads);
  };
  scales("q_scale", operands.q_scale, problem.queries.heads);
  scales("k_scale", operands.k_scale, problem.keys.heads);
  scales("v_scale", operands.v_scale, problem.keys.heads);
  scales("d_out_scale", operands.d_out_scale, problem.queries.heads);
}

// Waits for the stream.
void check_contents_on_gpu(const Problem& problem, const Operands& operands, void* stream) {
  std::vector<std::vector<std::byte>> copies;
  check_contents(problem, operands, [&](View view, i32 sequences, i32 heads, i32 entries) {
    if (!view || sequences == 0 || entries == 0) return view;
    auto& copy = copies.emplace_back((view.offset(sequences - 1, heads - 1, entries - 1) + 1) * size_of(view.dtype));
    jit::copy_to_host(copy.data(), view.data, copy.size(), stream);
    view.data = copy.data();
    return view;
  });
}

i32 thread_count(i32 asked) {
  if (asked < 0) reject("threads is ", asked, "; expected 1 or more, or 0 for one a core");
  constexpr i32 kMost = 1024;  // OpenMP ends the process where it cannot start its threads
  return asked > 0 ? lesser(asked, kMost) : greater(static_cast<i32>(std::thread::hardware_concurrency()), 1);
}

}  // namespace

std::vector<Verdict> explain(const swath_request& request, const std::optional<Device>& gpu) {
  const PlanKey key(request, resolve(request));
  return gpu ? select(key.problem, *gpu, key.forced) : choice_for(key)->verdicts;
}

std::size_t workspace_bytes(const swath_request& request, Pass pass) {
  const PlanKey key(request, resolve(request));
  const Operands operands = bind(request, key.problem, pass);
  return with_room_to_align(accepted_choice_for(key)->plan->workspace_bytes(pass, operands));
}

void run(const swath_request& request, Pass pass, const swath_execution& execution) {
  const PlanKey key(request, resolve(request));
  const Operands operands = bind(request, key.problem, pass);
  expect_data(request, pass);
  const auto amaxes = quantize::amaxes_of_results(request, pass);
  const auto choice = accepted_choice_for(key);
  const Plan& plan = *choice->plan;
  std::byte* workspace = aligned_workspace(execution, with_room_to_align(plan.workspace_bytes(pass, operands)));

  if (key.cuda) {
    const jit::ContextGuard context(key.device_index);
    const bool has_contents = key.problem.queries.ragged() || key.problem.keys.ragged() || key.problem.has(kFp8);
    if (has_contents && switched_on("SWATH_CHECK")) check_contents_on_gpu(key.problem, operands, execution.stream);
    plan.run(pass, operands, {.stream = execution.stream, .workspace = workspace});
  } else {
    check_contents(key.problem, operands, [](const View& view, auto...) { return view; });
    plan.run(pass, operands, {.workspace = workspace, .threads = thread_count(execution.threads)});
  }
  if (amaxes) amaxes->run(execution.stream, thread_count(execution.threads));
}

void run(const swath_quantization& quantization, const swath_execution& execution) {
  const quantize::Quantizer quantizer(quantization);
  device_of(quantization.device_type == SWATH_CUDA, quantization.device_index);
  quantizer.run(execution.stream, thread_count(execution.threads));
}

void run(const swath_padding& padding, const swath_execution& execution) {
  expect_enum("device_type", padding.device_type, SWATH_CUDA, "swath_device_type");
  device_of(padding.device_type == SWATH_CUDA, padding.device_index);
  padding::read(padding, execution.stream);
}

}  // namespace swath
