// The gradient of a bias. A block keeps one tile of it in registers, and goes in a fixed order through all the tiles of
// scores that it was broadcast to, making their dS again. So it needs no workspace and no atomics.
#pragma once

#include "kernels/hopper/row_record.cuh"
#include "kernels/hopper/work_queue.cuh"

namespace swath::hopper {

template <Operation kOp>
class BiasGradient {
  static constexpr BiasTiling kTiling{kOp};
  static constexpr i32 kWorkers = kTiling.workers, kBlocks = kTiling.blocks, kRows = kTiling.queries(),
                       kKeys = kTiling.keys();
  using Scores = Accumulator<kUnitRows>;
  using Plain = PlainRecord<kOp>;
  using Rules = ScoreRules<kOp, kUnitRows, false>;
  // A bias that is broadcast over the batch is read once. A mask or dropout would differ.
  static constexpr bool kKeepsTerms = (kOp.features & ~kFp8) == kBias;

  // With a bias alone, both products run at once. It is read before them, while there are registers for that.
  static constexpr bool kRoomy = kBlocks > 1;

  struct Stage {
    Tile<kRows, kOp.stored(kOp.key_width())> q;
    Tile<kRows, kOp.stored(kOp.value_width())> d_out;
    Tile<kKeys, kOp.stored(kOp.key_width())> k;
    Tile<kKeys, kOp.stored(kOp.value_width())> v;
    RowRecord records[kRows];
  };
  struct Note {
    enum Flag : u32 {
      kEnd = 1,
      kSameTerms = 2,  // as the step before
      kOutside = 2,    // a bit for each block after the first: it is past the last key
      kOnEdge = 16,    // a bit for each block of each worker
    };
    i32 batch, head, query_start, query, key;
    SequenceBand band;
    u32 flags;
  };
  static constexpr i32 kStages = lesser<i32>((kSharedBytes - 1024) / sizeof(Stage), 3);

  struct Shared {
    union {
      Stage stages[kStages];
      float total[kRows][kKeys + 1];
    };
    Note notes[kStages];
    Ring<kStages> ring;
  };

 public:
  using Parameters = Arguments;

  static SWATH_INLINE void run(const Arguments& args) {
    Shared& shared = block_shared<Shared>();
    const i32 worker = warp_index() / kWarpsPerGroup;
    if (threadIdx.x == 0) shared.ring.init(1, kWorkers * kWarpgroupThreads);
    finish_setup();
    wait_for_previous_kernel();

    constexpr i32 kLaunched = launched_registers(kWorkers + 1);
    if (worker == kWorkers) {
      if constexpr (kWorkers > 1) set_registers<kLaunched, kWorkers == 3 ? 56 : 40>();
      if (warp_index() % kWarpsPerGroup == 0 && elected()) load(args, shared);
      return;
    }
    if constexpr (kWorkers > 1) set_registers<kLaunched, kWorkers == 3 ? 152 : 232>();
    Scores totals[kBlocks] = {};
    typename Rules::Terms terms[kBlocks] = {};
    for (u32 use = 0;; shared.ring.release(use++)) {
      shared.ring.wait(use);
      const Note& note = shared.notes[use % kStages];
      const u32 flags = uniform(note.flags);
      if (flags == Note::kEnd) break;
      SWATH_UNROLL
      for (i32 block = 0; block < kBlocks; ++block) {
        if (block == 0 || (flags & Note::kOutside << block) == 0)
          add_block(args, shared.stages[use % kStages], note, flags, worker, block, terms[block], totals[block]);
      }
    }
    sync_first_warpgroups<kWorkers>();
    SWATH_UNROLL
    for (i32 i = 0; i < kKeys / 2; ++i) {
      shared.total[worker * kUnitRows + thread_row(side_of(i))][thread_column() + column_of(i)] =
          totals[i / Scores::kCount][i % Scores::kCount];
    }
    sync_first_warpgroups<kWorkers>();
    store(args, shared);
  }

 private:
  // The block's tile, in the bias's own extents.
  struct Own {
    i32 batch, head, query, key;

    SWATH_INLINE explicit Own(const ScoreShape& shape) {
      const u32 across = ceil_div(shape.keys, kKeys), down = ceil_div(shape.queries, kRows),
                plane = blockIdx.x / across / down;
      batch = plane / shape.heads;
      head = plane % shape.heads;
      query = blockIdx.x / across % down * kRows;
      key = blockIdx.x % across * kKeys;
    }
  };

  static SWATH_INLINE void load(const Arguments& args, Shared& shared) {
    const ScoreShape& shape = args.bias_shape;
    const Own own(shape);
    // An axis of one element stands for the whole of it.
    const auto covered = [](i32 extent, i32 first, i32 size, i32 whole) {
      return Range{first, extent == 1 ? whole : min(first + size, whole)};
    };
    const Range batches = covered(shape.batch, own.batch, 1, args.work.batch);
    const Range heads = covered(shape.heads, own.head, 1, args.work.heads * args.work.grain.group);
    u32 use = 0;
    for (i32 batch = batches.begin; batch < batches.end; ++batch) {
      const Span queries = args.work.queries.span(batch), keys = args.work.keys.span(batch);
      const SequenceBand band = args.band.over(queries.length, keys.length);
      const Range columns = covered(shape.keys, own.key, kKeys, band.keys);
      if (columns.empty()) continue;
      const Range rows = covered(shape.queries, own.query, kRows, band.queries), seeing = band.queries_of_any(columns);
      for (i32 head = heads.begin; head < heads.end; ++head) {
        for (i32 query = max(rows.begin, seeing.begin / kRows * kRows); query < min(rows.end, seeing.end);
             query += kRows) {
          const Range seen = band.keys_of_any({query, query + kRows}) & columns;
          for (i32 key = seen.begin / kKeys * kKeys; !seen.empty() && key < seen.end; key += kKeys) {
            const Note note{batch, head, queries.start, query, key, band};
            if (!is_hidden(args, note)) load_step(args, shared, use++, note, keys.start);
          }
        }
      }
    }
    Barrier& ended = shared.ring.acquire(use);
    shared.notes[use % kStages].flags = Note::kEnd;
    ended.arrive();
  }

  static SWATH_INLINE bool is_hidden(const Arguments& args, const Note& note) {
    if constexpr (!kOp.has(kMask)) return false;
    const i32 tile = note.key / kKeys;
    u32 bits = 0;
    for (i32 query = note.query; query < min(note.query + kRows, note.band.queries); query += kUnitRows)
      bits |= *args.scores.ranges.mask_tiles.at<u32>(note.batch, note.head / args.work.grain.group, query / kUnitRows,
                                                     tile / 32);
    return (bits >> tile % 32 & 1) == 0;
  }

  static SWATH_INLINE void load_step(const Arguments& args, Shared& shared, u32 use, Note note, i32 key_start) {
    Barrier& loaded = shared.ring.acquire(use);
    Stage& stage = shared.stages[use % kStages];
    const Note last = shared.notes[(use + kStages - 1) % kStages];
    if (kKeepsTerms && use != 0 && note.query == last.query && note.key == last.key &&
        note.band.queries == last.band.queries && note.band.keys == last.band.keys)
      note.flags = Note::kSameTerms;
    SWATH_UNROLL
    for (i32 worker = 0; worker < kWorkers; ++worker) {
      const Range rows{note.query + worker * kUnitRows, note.query + (worker + 1) * kUnitRows};
      const Range clear = note.band.keys_of_all(rows);
      SWATH_UNROLL
      for (i32 block = 0; block < kBlocks; ++block) {
        const i32 key = note.key + block * kUnitRows;
        if (key >= note.band.keys) note.flags |= Note::kOutside << block;
        if (kOp.has(kKeyRange) || rows.end > note.band.queries || key < clear.begin || key + kUnitRows > clear.end)
          note.flags |= Note::kOnEdge << (worker * kBlocks + block);
      }
    }
    shared.notes[use % kStages] = note;
    const u32 record_bytes = min(note.band.queries - note.query, kRows) * sizeof(RowRecord);
    loaded.expect(sizeof(Stage) - sizeof stage.records + record_bytes);
    load_bulk(stage.records, &args.rows.record(true, note.batch, note.head, note.query_start + note.query),
              record_bytes, loaded);
    const auto of_queries = [&](auto& tile, const RowMap& map) {
      load_tile(tile, &map, corner_in(map, note.batch, note.head, note.query_start, note.band.queries, note.query),
                loaded);
    };
    const auto of_keys = [&](auto& tile, const RowMap& map) {
      const i32 head = note.head / args.work.grain.group;
      load_tile(tile, &map, corner_in(map, note.batch, head, key_start, note.band.keys, note.key), loaded);
    };
    of_queries(stage.q, args.q);
    of_keys(stage.k, args.k);
    of_queries(stage.d_out, args.d_out);
    of_keys(stage.v, args.v);
  }

  static SWATH_INLINE void add_block(const Arguments& args, const Stage& stage, const Note& note, u32 flags, i32 worker,
                                     i32 block, typename Rules::Terms& terms, Scores& total) {
    const i32 across = block * kUnitRows;
    const i32 down = worker * kUnitRows, row = down + threadIdx.x / 32 % 4 * 16 + threadIdx.x / 4 % 8;
    const auto own_rows = [&] {
      const i32 first = note.query + row, queries = note.band.queries;
      return ThreadRows{note.batch,         {note.head, note.head},
                        {first, first + 8}, {first < queries, first + 8 < queries},
                        note.band.keys,     note.band.offset};
    };
    Rules rules;
    const bool same_terms = kKeepsTerms && (flags & Note::kSameTerms) != 0;
    if (kRoomy && !same_terms) {
      rules.start(args.scores, own_rows());
      terms = rules.terms(args.scores, note.key + across);
    }
    Scores weights, d_weights;
    const auto issue_d_weights = [&] {
      begin_products();
      multiply<kOp.d_out_dtype, kOp.v_dim>(d_weights, rows_of(stage.d_out, down),
                                           rows_of<kOp.input_dtype()>(stage.v, across));
      commit_products();
    };
    begin_products();
    multiply<kOp.input_dtype(), kOp.head_dim>(weights, rows_of(stage.q, down), rows_of(stage.k, across));
    commit_products();
    if constexpr (kRoomy) issue_d_weights();

    RowRecord records[2] = {stage.records[row], stage.records[row + 8]};
    if constexpr (!kRoomy) {
      rules.start(args.scores, own_rows());
      if (!same_terms) terms = rules.terms(args.scores, note.key + across);
    }
    wait_products<kRoomy ? 1 : 0>(weights);
    rules.apply(args.scores, terms, weights, [](i32, float) {});  // the bias comes after the cap
    if constexpr (!kRoomy) issue_d_weights();

    if ((flags & Note::kOnEdge << (worker * kBlocks + block)) != 0) {
      const ThreadRows rows = own_rows();
      RowLimits limits;
      SWATH_UNROLL
      for (i32 side = 0; side < 2; ++side) {
        if (!rows.exists[side]) records[side] = {};  // it was not loaded
        const Range keys = keys_of_query<kOp.features & kKeyRange>(args.scores.ranges, note.band, note.batch,
                                                                   note.query_start, rows.position[side]);
        limits.set(side, rows.exists[side] ? keys : Range{});
      }
      weights.hide_outside(limits, note.key + across);
    }
    SWATH_UNROLL
    for (i32 i = 0; i < Scores::kCount; ++i)
      weights[i] = Plain::probability(rules.exponent_factor(args.scores, 0), weights[i], records[side_of(i)]);
    wait_products<0>(d_weights);
    terms.drop(d_weights);
    SWATH_UNROLL
    for (i32 i = 0; i < Scores::kCount; ++i)
      total[i] += weights[i] * Plain::centred(rules.d_weight_scale(args.scores, 0), d_weights[i], records[side_of(i)]);
  }

  // Sums the tile along the axes on which the bias has one element.
  static SWATH_INLINE void store(const Arguments& args, Shared& shared) {
    const ScoreShape& shape = args.bias_shape;
    const Own own(shape);
    const i32 thread = threadIdx.x;
    if (shape.keys == 1 && thread < kRows) {
      for (i32 column = 1; column < kKeys; ++column) shared.total[thread][0] += shared.total[thread][column];
    }
    sync_first_warpgroups<kWorkers>();
    if (shape.queries == 1 && thread < kKeys) {
      for (i32 row = 1; row < kRows; ++row) shared.total[0][thread] += shared.total[row][thread];
    }
    sync_first_warpgroups<kWorkers>();
    const i32 key = own.key + thread % 32;
    const auto store_as = [&](auto convert) {
      for (i32 row = thread / 32; row < min(kRows, shape.queries - own.query); row += kWorkers * kWarpsPerGroup) {
        auto* target = args.d_bias.at<decltype(convert(0.0f))>(own.batch, own.head, own.query + row, key);
        SWATH_UNROLL
        for (i32 column = 0; column < kKeys; column += 32, target += 32 * args.d_bias.column_stride) {
          const float value = shared.total[row][column + thread % 32];
          if (key + column < shape.keys) *target = convert(value);
        }
      }
    };
    if (args.d_bias.dtype == DType::float32) {
      store_as([](float value) { return value; });
    } else {
      store_as([](float value) -> unsigned short { return pack<kOp.dtype>(value, 0); });
    }
  }
};

}  // namespace swath::hopper
