#include "parallel/whole.hpp"

#include <algorithm>

#include "core/argument.hpp"
#include "core/indices.hpp"
#include "core/request.hpp"
#include "parallel/calls.hpp"

namespace swath::parallel {
namespace {

// With positional features each stripe needs a call, and in a ring each pair of stripes.
constexpr i64 kMaxCallsAStage = 4096;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Error(SWATH_UNSUPPORTED, parts...);
}

Sequences sequences_of(const Side& side, const Argument& starts, const Argument& lengths) {
  if (side.summed) refuse("seqlens_are_sums is set; over several ranks, expected the lengths themselves");
  if (starts) starts.expect_data();
  if (lengths && side.packed) lengths.expect_data();
  const View known = lengths.view({.batch = 0});
  if (lengths && !side.packed && known.data == nullptr)
    return {{}, {}, side.rows, side.rows};  // any row may be a token
  return {starts.view({.batch = 0}), known, side.rows, side.longest};
}

std::vector<Span> spans_of(const Sequences& sequences, const Side& side, i32 batch) {
  std::vector<Span> spans(batch);
  for (i32 index = 0; index < batch; ++index) spans[index] = sequences.span(index);
  if (side.packed || spans.empty()) return spans;
  return {std::ranges::max(spans, {}, &Span::length)};
}

bool is_known(const Side& side, const Sequences& sequences) { return side.has_lengths == bool{sequences.lengths}; }

// The keys less the queries, in the rows of a dense batch that have both. Lengths that are not known may be any.
Range dense_offsets(const Whole& whole) {
  const Problem& problem = whole.problem;
  Range offsets{kMaxRows, -kMaxRows};
  for (i32 row = 0; row < problem.batch; ++row) {
    const i32 queries = whole.queries.span(row).length, keys = whole.keys.span(row).length;
    if (queries == 0 || keys == 0) continue;
    offsets.begin = lesser(offsets.begin, (is_known(problem.keys, whole.keys) ? keys : 1) - queries);
    offsets.end = greater(offsets.end, keys - (is_known(problem.queries, whole.queries) ? queries : 1) + 1);
  }
  return offsets;
}

// Makes the one band of a dense batch cover the bottom-right band of every row.
void cover_rows(Whole& whole) {
  const Band& band = whole.problem.band;
  const Range offsets = dense_offsets(whole);
  if (offsets.empty()) return;
  SequenceBand& all = whole.bands.front();
  all.offset = offsets.begin + band.alibi_shift;
  all.low = greater(offsets.begin - band.left, -all.queries);
  all.high = lesser(offsets.end - 1 + band.right, all.keys);
  if (offsets.size() == 1) return;
  if (whole.problem.has(kAlibi)) {
    whole.diagonals = SWATH_CALLS_BY_SEQUENCE;
  } else if (band != Band{}) {
    whole.diagonals = SWATH_MOVED_REACH;
  }
}

swath_mode choose(const Whole& whole, const swath_sharding& sharding) {
  const Problem& problem = whole.problem;
  const bool many_calls = (problem.features & kPositional) != 0 && (problem.queries.packed || whole.striped);
  const bool ring_is_worse = problem.has(kBatchInvariant) || many_calls || whole.diagonals == SWATH_CALLS_BY_SEQUENCE;
  if (ring_is_worse && problem.keys.heads % sharding.ranks == 0) return SWATH_A2A;
  if (whole.striped) return many_calls ? SWATH_ALL_GATHER : SWATH_P2P;

  // A rank that needs about as few keys as it has can fetch them all at once.
  i64 longest = 0;
  for (const Span& span : whole.key_spans) longest = greater<i64>(longest, span.length);
  const i64 cut_sequences = sharding.order == SWATH_CONTIGUOUS ? 1 : std::ssize(whole.key_spans);
  const i64 width = whole.diagonals == SWATH_ONE_DIAGONAL ? problem.band.left + problem.band.right
                                                          : i64{whole.bands[0].high} - whole.bands[0].low;
  const i64 fetched = cut_sequences * lesser(longest, width);
  return fetched <= problem.keys.rows / sharding.ranks ? SWATH_ALL_GATHER : SWATH_P2P;
}

i32 team_size_of(const Whole& whole, const swath_sharding& sharding) {
  if (whole.mode != SWATH_A2A_P2P && sharding.team_size != 0)
    reject("team_size is ", sharding.team_size, "; expected none, since the mode is not a2a+p2p");
  const i64 size = whole.mode == SWATH_A2A_P2P ? sharding.team_size : whole.mode == SWATH_A2A ? sharding.ranks : 1;
  if (size < 1 || sharding.ranks % size != 0)
    reject("team_size is ", size, "; expected a divisor of the ", sharding.ranks, " ranks");
  if (whole.problem.keys.heads % size != 0) {
    reject("k has ", whole.problem.keys.heads, " heads; expected a multiple of ", size,
           ", the ranks that trade heads in mode a2a or a2a+p2p");
  }
  return static_cast<i32>(size);
}

void check_stages(const Whole& whole) {
  const Problem& problem = whole.problem;
  if (problem.has(kBatchInvariant)) refuse("batch_invariant is set; merging would break it, so expected mode a2a");
  if (whole.diagonals == SWATH_CALLS_BY_SEQUENCE &&
      !(is_known(problem.queries, whole.queries) && is_known(problem.keys, whole.keys))) {
    refuse("alibi_slopes count from the bottom-right diagonal of each row, and seqlens_q or seqlens_kv is not known ",
           "to the plan; expected lengths on the host, the top-left diagonal, or mode a2a");
  }
  if (!whole.striped || (problem.features & kPositional) == 0) return;
  const auto stripes = [&](const Deal& deal) { return std::ssize(deal.rows_of(0, whole.team_size)); };
  const i64 calls = stripes(whole.query_deal) * (whole.mode == SWATH_ALL_GATHER ? 1 : stripes(whole.key_deal));
  if (calls > kMaxCallsAStage) {
    refuse("in striped order, bias, mask, alibi_slopes and dropout_p would take ", calls, " calls a stage; expected ",
           "at most ", kMaxCallsAStage, ", by a larger stripe_size, another order, or mode a2a");
  }
}

}  // namespace

Whole::Whole(const swath_request& request, const swath_sharding& sharding)
    : problem(resolve(request)),
      queries(sequences_of(problem.queries, {"cu_seqlens_q", request.cu_seqlens_q}, {"seqlens_q", request.seqlens_q})),
      keys(sequences_of(problem.keys, {"cu_seqlens_kv", request.cu_seqlens_kv}, {"seqlens_kv", request.seqlens_kv})),
      query_deal(sharding, queries.rows, queries.starts, problem.batch, "q"),
      key_deal(sharding, keys.rows, keys.starts, problem.batch, "k"),
      striped(sharding.order == SWATH_STRIPED) {
  if (problem.has(kPages)) refuse("page_table is given; paged keys cannot be spread over ranks");
  if (problem.queries.packed != problem.keys.packed)
    refuse("only one of q and k is packed; over several ranks, expected both or neither");
  if (sharding.mode < 0 || sharding.mode > SWATH_A2A_P2P) reject("mode is ", sharding.mode, "; expected a swath_mode");
  check_indices(problem, queries, keys, {});

  query_spans = spans_of(queries, problem.queries, problem.batch);
  key_spans = spans_of(keys, problem.keys, problem.batch);
  for (std::size_t index = 0; index < query_spans.size(); ++index)
    bands.push_back(problem.band.over(query_spans[index].length, key_spans[index].length));
  if (!problem.queries.packed && problem.band.bottom_right) cover_rows(*this);

  mode = sharding.mode == SWATH_AUTO ? choose(*this, sharding) : static_cast<swath_mode>(sharding.mode);
  team_size = team_size_of(*this, sharding);
  teams = static_cast<i32>(sharding.ranks) / team_size;
  if (teams > 1) check_stages(*this);
}

}  // namespace swath::parallel
