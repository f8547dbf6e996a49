#include <array>
#include <cstddef>
#include <cstdio>
#include <list>

#include "api/boundary.hpp"
#include "api/dispatch.hpp"
#include "core/request.hpp"

namespace swath {
namespace {

// Of a fixed size, so that reporting a failure cannot fail.
thread_local std::array<char, 4096> last_error;

swath_status run_pass(const swath_request* request, Pass pass, const swath_execution* execution) {
  return guarded([&] { run(read_struct(request, "request"), pass, read_struct(execution, "execution")); });
}

std::optional<Device> read_gpu(const swath_gpu* given) {
  if (given == nullptr) return std::nullopt;
  const swath_gpu gpu = read_struct(given, "gpu");
  const auto expect = [](const char* name, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most) reject("gpu->", name, " is ", value, "; expected from ", least, " to ", most);
  };
  expect("sm", gpu.sm, 0, 9999);
  expect("multiprocessors", gpu.multiprocessors, 1, 1 << 16);
  expect("shared_bytes", gpu.shared_bytes, 0, 1 << 30);
  expect("l2_bytes", gpu.l2_bytes, 0, 1 << 30);
  expect("cudnn_version", gpu.cudnn_version, 0, 1 << 30);
  return Device{
      true, 0, gpu.sm, gpu.multiprocessors, gpu.shared_bytes, gpu.l2_bytes, static_cast<i32>(gpu.cudnn_version)};
}

std::span<const swath_verdict> keep_for_caller(const std::vector<Verdict>& verdicts) {
  thread_local std::list<std::string> texts;
  thread_local std::vector<swath_verdict> kept;
  texts.clear();
  kept.clear();
  for (const auto& [backend, refusal] : verdicts) {
    kept.push_back(
        {texts.emplace_back(backend->name()).c_str(), refusal ? texts.emplace_back(*refusal).c_str() : nullptr});
  }
  return kept;
}

}  // namespace

swath_status failure(swath_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

}  // namespace swath

using namespace swath;

swath_status swath_describe_results(swath_request* request) {
  return guarded([&] {
    const swath_request known = read_struct(request, "request");
    if (request->struct_size < offsetof(swath_request, lse) + sizeof(swath_tensor)) {
      reject("request->struct_size is ", request->struct_size, "; expected room for out and lse");
    }
    describe_results(*request, resolve(known));
  });
}

swath_status swath_explain(const swath_request* request, const swath_gpu* gpu, const swath_verdict** verdicts,
                           size_t* count) {
  return guarded([&] {
    const auto kept = keep_for_caller(explain(read_struct(request, "request"), read_gpu(gpu)));
    required(verdicts, "verdicts") = kept.data();
    required(count, "count") = kept.size();
  });
}

swath_status swath_workspace_bytes(const swath_request* request, swath_pass pass, size_t* bytes) {
  return guarded([&] {
    if (pass != SWATH_FORWARD && pass != SWATH_BACKWARD) reject("pass is ", pass, "; expected a swath_pass");
    required(bytes, "bytes") = workspace_bytes(read_struct(request, "request"), static_cast<Pass>(pass));
  });
}

swath_status swath_forward(const swath_request* request, const swath_execution* execution) {
  return run_pass(request, Pass::forward, execution);
}

swath_status swath_backward(const swath_request* request, const swath_execution* execution) {
  return run_pass(request, Pass::backward, execution);
}

swath_status swath_read_padding(const swath_padding* padding, const swath_execution* execution) {
  return guarded([&] { run(read_struct(padding, "padding"), read_struct(execution, "execution")); });
}

swath_status swath_quantize(const swath_quantization* quantization, const swath_execution* execution) {
  return guarded([&] { run(read_struct(quantization, "quantization"), read_struct(execution, "execution")); });
}

const char* swath_last_error(void) { return last_error.data(); }

const char* swath_version(void) { return SWATH_VERSION; }
