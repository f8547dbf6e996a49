// Whatever the C API is given, it works or says what is wrong, and stays inside the tensors. `tools/sanitize fuzz` has
// libFuzzer supply the bytes; as an ordinary test, they are seeded.
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <string_view>

#include "api/boundary.hpp"
#include "api/selection.hpp"
#include "check.hpp"
#include "core/request.hpp"
#include "fuzz/request.hpp"

namespace {

using namespace swath;
using namespace swath::test;

std::map<std::string_view, int> successes;

bool succeeds(std::string_view what, swath_status status) {
  CHECK(status != SWATH_RUNTIME_ERROR && status != SWATH_OUT_OF_MEMORY, what, swath_last_error());
  CHECK(status == SWATH_OK || std::string_view(swath_last_error()).size() > 10, what, swath_last_error());
  successes[what] += status == SWATH_OK;
  return status == SWATH_OK;
}

// The GPU back ends choose their tilings and lay out their workspaces on the host, which needs no GPU.
void plan_for_a_gpu(const swath_request& request, Draws& draws) {
  const swath_gpu gpu{sizeof(swath_gpu),
                      static_cast<int32_t>(draws.usually(80, 120)),
                      static_cast<int32_t>(draws.usually(1, 200)),
                      static_cast<int32_t>(draws.one_in(8) ? draws.edge() : 232448),
                      static_cast<int32_t>(draws.one_in(8) ? draws.edge() : 50 << 20),
                      draws.one_in(8) ? draws.edge() : 0};
  const swath_verdict* verdicts = nullptr;
  std::size_t count = 0;
  if (!succeeds("explain", swath_explain(&request, &gpu, &verdicts, &count))) return;
  CHECK(std::count_if(verdicts, verdicts + count, [](const swath_verdict& each) { return !each.refusal; }) <= 1);

  const char* name = draws.among({"hopper", "portable"});
  const Pass pass = draws.among({Pass::forward, Pass::backward});
  succeeds(name, guarded([&] {
             const Problem problem = resolve(request);
             const Choice choice = choose(problem, {true, 0, 90, 132, 232448, 50 << 20}, &backend_named(name, ""));
             if (!choice.plan) throw Error(SWATH_UNSUPPORTED, "the back end refuses");
             const std::size_t bytes = choice.plan->workspace_bytes(pass, bind(request, problem, pass));
             CHECK(bytes < std::size_t{1} << 60, "the size has wrapped round:", bytes);
           }));
}

void attend(Draws& draws) {
  DrawnRequest drawn(draws);
  swath_request& request = drawn.request;
  plan_for_a_gpu(request, draws);
  if (draws.one_in(64)) request.struct_size = draws.below(256) * sizeof(swath_request) / 255;
  const bool quick = drawn.memory.complete() && element_count(request.q) * element_count(request.k) < 1e8;

  swath_execution execution = SWATH_EXECUTION_INIT;
  execution.threads = 1;
  for (const swath_pass pass : {SWATH_FORWARD, SWATH_BACKWARD}) {
    if (!succeeds("workspace", swath_workspace_bytes(&request, pass, &execution.workspace_bytes))) continue;
    CHECK(execution.workspace_bytes < std::size_t{1} << 60, "the size has wrapped round:", execution.workspace_bytes);
    if (!quick) continue;
    std::vector<std::uint8_t> workspace(execution.workspace_bytes, 0xff);
    execution.workspace = workspace.data();
    if (pass == SWATH_FORWARD) succeeds("forward", swath_forward(&request, &execution));
    if (pass == SWATH_BACKWARD) succeeds("backward", swath_backward(&request, &execution));
  }

  swath_tensor new_k = drawn.new_tokens(request.k), new_v = drawn.new_tokens(request.v);
  for (swath_tensor* tensor : {&new_k, &new_v}) {
    if (draws.one_in(8)) spoil(*tensor, draws);
    drawn.memory.give(*tensor);
  }
  if (drawn.memory.complete()) succeeds("append", swath_append(&request, &new_k, &new_v, &execution));
}

void cast_to_fp8(Draws& draws) {
  DrawnRequest drawn(draws);
  swath_quantization quantization = SWATH_QUANTIZATION_INIT;
  quantization.layout = drawn.request.layout;
  for (swath_cast& cast : quantization.casts) {
    if (!draws.one_in(2)) cast = drawn.cast();
  }
  const swath_execution execution{.struct_size = sizeof(swath_execution), .threads = 1};
  if (drawn.memory.complete()) succeeds("quantize", swath_quantize(&quantization, &execution));
}

void read_padding(Draws& draws) {
  const int64_t batch = draws.usually(0, 3), rows = draws.usually(0, 9);
  swath_padding padding = SWATH_PADDING_INIT;
  padding.seqlens = test::contiguous(SWATH_INT64, {batch});
  padding.hidden = padding.mask = test::contiguous(SWATH_BOOL, {batch, 1, 1, rows});
  padding.key_range = test::contiguous(SWATH_INT32, {batch, rows, 2});
  Memory memory;
  for (swath_tensor* tensor : {&padding.hidden, &padding.seqlens, &padding.mask, &padding.key_range}) {
    if (draws.one_in(8)) spoil(*tensor, draws);
    memory.give_indices(*tensor, [&](int64_t /*index*/) { return draws.usually(0, 9); }, draws.below(2));
  }
  const swath_execution execution = SWATH_EXECUTION_INIT;
  if (memory.complete()) succeeds("padding", swath_read_padding(&padding, &execution));
}

// No page serves two places, and a step that fails changes nothing.
void manage_a_cache(Draws& draws) {
  const swath_cache_limits limits{sizeof(swath_cache_limits), draws.usually(1, 4),  draws.usually(1, 60),
                                  draws.usually(1, 9),        draws.usually(1, 30), draws.usually(-1, 12)};
  const auto takes_long = [](int64_t count) { return count > 1 << 16 && count <= kMaxRows; };
  swath_cache* cache = nullptr;
  if (takes_long(limits.total_num_pages) || !succeeds("create", swath_cache_create(&limits, &cache))) return;
  const int64_t width = ceil_div(limits.max_sequence_length, limits.page_size);
  const int64_t rows = limits.max_batch_size * width <= 1 << 16 ? limits.max_batch_size : 0;
  std::vector<int32_t> lengths(rows), counts(rows), starts(rows + 1), table(rows * width);
  const swath_cache_tables tables{sizeof(tables), lengths.data(), counts.data(), starts.data(), table.data()};

  for (int steps = rows == 0 ? 0 : draws.below(12); steps > 0; --steps) {
    std::vector<int64_t> ids(draws.below(5)), tokens(ids.size());
    for (std::size_t row = 0; row < ids.size(); ++row)
      ids[row] = draws.usually(0, 7), tokens[row] = draws.usually(0, 9);
    const int64_t free_before = swath_cache_free_pages(cache);
    if (!succeeds("step", swath_cache_step(cache, ids.size(), ids.data(), tokens.data(), &tables))) {
      CHECK(swath_cache_free_pages(cache) == free_before);
      continue;
    }
    std::set<int32_t> used;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t old = lengths[row] - counts[row];
      const int64_t first_seen = limits.window_left == SWATH_OPEN ? 0 : std::max<int64_t>(old - limits.window_left, 0);
      for (int64_t entry = first_seen / limits.page_size; entry * limits.page_size < lengths[row]; ++entry) {
        const int32_t page = table[row * width + entry];
        CHECK(page >= 0 && page < limits.total_num_pages && used.insert(page).second, row, entry, page);
      }
    }
    CHECK(std::ssize(used) + swath_cache_free_pages(cache) == limits.total_num_pages, "pages were lost");
  }
  swath_cache_destroy(cache);
}

void deal_rows(const swath_sharding& sharding, const swath_request& request, int64_t rows) {
  std::vector<int32_t> table(std::max<int64_t>(rows, 0));
  if (!succeeds("shard", swath_shard_rows(&sharding, rows, &request.cu_seqlens_q, table.data()))) return;
  std::vector<int32_t> each_once(rows);
  std::iota(each_once.begin(), each_once.end(), 0);
  std::ranges::sort(table);
  CHECK(table == each_once);
}

void plan_ranks(Draws& draws) {
  swath_sharding sharding{sizeof(sharding), draws.usually(1, 4), static_cast<int32_t>(draws.usually(0, 2)),
                          static_cast<int32_t>(draws.usually(0, 4))};
  if (sharding.order == SWATH_STRIPED || draws.one_in(16)) sharding.stripe_size = draws.usually(0, 2);
  if (sharding.mode == SWATH_A2A_P2P || draws.one_in(16)) sharding.team_size = draws.usually(1, 2);
  const DrawnRequest drawn(draws, 2 * std::clamp<int64_t>(sharding.ranks, 1, 64));
  const swath_request& request = drawn.request;
  const auto rows_of = [&](const swath_tensor& tensor) {
    return tensor.shape[tensor.rank == 3 || request.layout == SWATH_SBHD ? 0 : request.layout == SWATH_BHSD ? 2 : 1];
  };
  if (!drawn.memory.complete()) return;
  deal_rows(sharding, request, rows_of(request.q));

  const swath_plan* plan = nullptr;
  if (!succeeds("plan", swath_plan_rank(&request, &sharding, draws.usually(0, 1), &plan))) return;
  const int64_t teams = sharding.ranks / plan->team_size;
  for (const swath_transfer& transfer : std::span(plan->transfers, plan->transfer_count)) {
    CHECK(transfer.row >= 0 && transfer.rows > 0 && transfer.row + transfer.rows <= rows_of(request.k) / teams);
  }
  for (const swath_call& call : std::span(plan->calls, plan->call_count)) {
    CHECK(call.stage < plan->stages && static_cast<std::size_t>(call.first_piece + call.pieces) <= plan->piece_count);
    CHECK(call.window_left >= SWATH_OPEN && call.window_right >= SWATH_OPEN, call.window_left, call.window_right);
  }
  for (const swath_piece& piece : std::span(plan->pieces, plan->piece_count)) {
    CHECK(piece.query_row >= 0 && piece.query_row + piece.queries <= rows_of(request.q) / teams);
    CHECK(piece.key_row >= 0 && piece.key_row + piece.keys <= rows_of(request.k));
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Draws draws({data, size});
  draws.among({attend, attend, manage_a_cache, plan_ranks, cast_to_fp8, read_padding})(draws);
  return 0;
}

#ifndef SWATH_LIBFUZZER
int main() {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<std::uint8_t> bytes(256);
  for (int input = 0; input < 20000; ++input) {
    std::ranges::generate(bytes, std::ref(random));
    LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
  }
  for (const auto& [what, count] : successes) CHECK(count >= 100, "too few inputs were valid for", what, count);
}
#endif
