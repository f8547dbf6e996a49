#include "backends/cudnn/backend.hpp"

#include <map>
#include <mutex>

#include "backends/cudnn/call.hpp"
#include "backends/cudnn/limits.hpp"
#include "core/error.hpp"

namespace swath::cudnn {
namespace {

class CudnnPlan final : public Plan {
 public:
  // Building both passes now lets another back end take what cuDNN turns out to lack.
  CudnnPlan(const Problem& problem, const Device& device) : problem_(problem), device_(device) {
    const Operands operands = plain_operands(problem);
    workspace_bytes(Pass::forward, operands);
    if (!problem.has(kPages) && !first_limit(problem, Pass::backward, operands))
      workspace_bytes(Pass::backward, operands);
  }

  std::size_t workspace_bytes(Pass pass, const Operands& operands) const override {
    gpu::Workspace workspace;
    const Call call(problem_, pass, operands, workspace);
    workspace.take<std::byte>(graph_for(pass, call.layouts())->workspace_bytes);
    return workspace.bytes();
  }

  void run(Pass pass, const Operands& operands, const Execution& execution) const override {
    const gpu::Queue queue{device_, execution.stream};
    gpu::Workspace workspace(execution.workspace);
    const Call call(problem_, pass, operands, workspace);
    const auto graph = graph_for(pass, call.layouts());
    call.prepare(queue);
    graph->run(call.addresses(), workspace.take<std::byte>(graph->workspace_bytes), execution.stream);
    call.finish(queue);
  }

 private:
  static constexpr std::size_t kMostGraphs = 8;

  // A graph fixes which tensors it has, and their strides.
  std::shared_ptr<const Graph> graph_for(Pass pass, const Layouts& layouts) const {
    const std::lock_guard lock(mutex_);
    if (const auto found = graphs_.find(layouts); found != graphs_.end()) return found->second;
    const auto graph = std::make_shared<const Graph>(build_graph(problem_, pass, layouts, device_));
    if (graphs_.size() == kMostGraphs) graphs_.clear();
    return graphs_[layouts] = graph;
  }

  Problem problem_;
  Device device_;
  mutable std::mutex mutex_;
  mutable std::map<Layouts, std::shared_ptr<const Graph>> graphs_;
};

class CudnnBackend final : public Backend {
 public:
  std::string_view name() const override { return "cudnn"; }
  Features features() const override { return kBias | kSinks | kDropout | kPages | kFp8; }
  bool runs_only_when_asked() const override { return true; }
  Refusal why_not(const Problem& problem, const Device& device) const override { return first_limit(problem, device); }

  // The library is loaded only here, so a program that never chooses it never pays for it.
  std::unique_ptr<const Plan> plan(const Problem& problem, const Device& device) const override {
    Device known = device;
    known.cudnn_version = library_version();
    if (const Refusal refusal = first_limit(problem, known)) throw Error(SWATH_UNSUPPORTED, *refusal);
    return std::make_unique<CudnnPlan>(problem, known);
  }
};

}  // namespace
}  // namespace swath::cudnn

const swath::Backend& swath::cudnn_backend() {
  static const cudnn::CudnnBackend backend;
  return backend;
}
