// The loading side of the kernels that keep keys in place and sum dK and dV in registers.
//
// An item is a tile of keys of one key-value head. A step brings 64 queries of one head, with their dO and records.
// One warp draws items and walks them, describing each step in a note and loading it. It has few registers, so it reads
// what it knows of an item back from the item's note. In FP8, two more warps transpose Q and dO.
#pragma once

#include "kernels/hopper/key_steps.cuh"
#include "kernels/hopper/key_sums.cuh"
#include "kernels/tile/transposed.cuh"

namespace swath::hopper {

template <Operation kOp, KeyTiling kTiling>
struct KeyPipeline {
  static constexpr i32 kKeys = kTiling.keys(), kStages = kTiling.query_stages;
  // Workers that share dQ take 64 columns each, whatever the head size.
  static constexpr i32 kKeyWidth = kTiling.d_q == QueryGradient::by_workers ? 128 : kOp.key_width();
  static constexpr i32 kValueWidth = kOp.value_width();
  static constexpr bool kJoint = kStages >= 4 || kOp.is_fp8();  // Q's ring serves for dO too
  // The other rings keep the loaders from getting this far ahead of a note's readers.
  static constexpr u32 kStepNotes = kStages <= 2 ? 4 : 8, kItemNotes = 3;
  static_assert(kStepNotes >= kStages + greater(kTiling.sums, 2));

  struct Transposed {
    TransposedTile<DType::e4m3, kUnitRows, kKeyWidth> q;
    TransposedTile<kOp.d_out_dtype, kUnitRows, kValueWidth> d_out;
  };
  struct Tiles {
    Tile<kKeys, kOp.stored(kKeyWidth)> k[kTiling.key_stages];
    Tile<kKeys, kOp.stored(kValueWidth)> v[kTiling.key_stages];
    Tile<kUnitRows, kOp.stored(kKeyWidth)> q[kStages];
    Tile<kUnitRows, kOp.stored(kValueWidth)> d_out[kStages];
    RowRecord records[kStages][kUnitRows];
  };

  HeadScales scales[kStages];  // in FP8
  ItemNote item_notes[kItemNotes];
  StepNote step_notes[kStepNotes];
  Item drawn;
  Ring<kTiling.key_stages> key_ring;
  Ring<kStages> query_ring;  // a full Q also tells the workers that its notes are there
  Ring<kStages> d_out_ring;
  Ring<kStepNotes> note_ring;  // for those who make and add dQ
  Optional<kOp.is_fp8(), Ring<kTiling.transposed_stages>> transposed_ring;
  Optional<kOp.is_fp8(), Transposed[greater(kTiling.transposed_stages, 1)]> transposed;

  SWATH_INLINE void init(const Arguments& args) {
    constexpr i32 kWorkerThreads = 2 * kWarpgroupThreads;
    prefetch_maps(&args.q, &args.k, &args.v, &args.d_out);
    key_ring.init(1, kWorkerThreads + (kTiling.d_q == QueryGradient::by_third ? kWarpgroupThreads : 0));
    query_ring.init(1, kWorkerThreads + (kOp.is_fp8() ? 64 : 0));
    if constexpr (kOp.is_fp8()) transposed_ring.init(64, kWorkerThreads);
    d_out_ring.init(1, kWorkerThreads);
    note_ring.init(1, 1);
  }

  SWATH_INLINE ItemNote& item(u32 use) { return item_notes[use % kItemNotes]; }
  SWATH_INLINE StepNote& step(u32 use) { return step_notes[use % kStepNotes]; }

  // A worker's side. `await` is for Q and the records.
  SWATH_INLINE void await(u32 use) { query_ring.wait(use); }
  SWATH_INLINE bool has_arrived(u32 use) {
    return kJoint ? query_ring.is_full(use) : query_ring.is_full(use) & d_out_ring.is_full(use);
  }
  SWATH_INLINE void wait_for_d_out(u32 use) {
    if constexpr (!kJoint) d_out_ring.wait(use);
  }
  // The tiles that dK and dV sum over their queries.
  SWATH_INLINE void wait_for_summands(u32 use) {
    if constexpr (kOp.is_fp8()) transposed_ring.wait(use);
  }
  SWATH_INLINE const auto& summed_q(const Tiles& tiles, u32 use) const {
    if constexpr (kOp.is_fp8()) {
      return transposed[transposed_ring.slot(use)].q;
    } else {
      return tiles.q[query_ring.slot(use)];
    }
  }
  SWATH_INLINE const auto& summed_d_out(const Tiles& tiles, u32 use) const {
    if constexpr (kOp.is_fp8()) {
      return transposed[transposed_ring.slot(use)].d_out;
    } else {
      return tiles.d_out[query_ring.slot(use)];
    }
  }
  // Called in this order, with kQueryFirst saying which of Q and dO the worker is done with first. In FP8 the first is
  // for both, and the last for what they were transposed into.
  template <bool kQueryFirst>
  SWATH_INLINE void release_first(u32 use) {
    if constexpr (kOp.is_fp8()) query_ring.release(use);
    if constexpr (!kJoint) (kQueryFirst ? query_ring : d_out_ring).release(use);
  }
  template <bool kQueryFirst>
  SWATH_INLINE void release_last(u32 use) {
    if constexpr (kOp.is_fp8()) {
      transposed_ring.release(use);
    } else {
      (kJoint || !kQueryFirst ? query_ring : d_out_ring).release(use);
    }
  }

  // The whole job of a warpgroup that has no dQ to add.
  SWATH_INLINE void serve(const Arguments& args, Tiles& tiles, i32 warp) {
    if (warp == 1) load(args, tiles);
    if constexpr (kOp.is_fp8()) {
      if (warp >= 2) transpose(tiles, warp - 2);
    }
  }

  // The loading warp's whole job.
  SWATH_INLINE void load(const Arguments& args, Tiles& tiles) {
    wait_for_previous_kernel();
    let_next_kernel_start();  // only now, as the kernel for dQ does not wait
    Queue queue(args.work, drawn);
    u32 steps = 0;
    for (u32 use = 0; queue.next();) {
      ItemNote& note = item(use);
      if (elected()) Steps::describe(args, drawn, note);
      __syncwarp();
      if (kOp.has(kMask) && uniform(note.walk.tiles) != 0) Steps::leave_out_hidden(args, note);
      if (note.walk.tiles != 0) {
        walk(args, tiles, queue, use++, steps);
      } else if (note.walk.stride == 0) {
        clear_key_gradients<kOp>(args, note.batch, note.kv_head, note.key_start,
                                 {note.key, min(note.key + kKeys, note.band.keys)});
      }
    }
    // Each adding thread reads only its own steps' notes.
    Barrier& loaded = query_ring.acquire(steps);
    for (i32 n = 0; n < greater(kTiling.sums, 1); ++n) post(steps + n, {.flags = StepNote::kEnd});
    loaded.arrive_as_warp();
  }

 private:
  using Steps = KeySteps<kOp, kKeys>;
  // Items wait for each other over dQ, or over the parts of dK and dV.
  using Queue = WorkQueue<true, true, kTiling.can_read_lengths()>;

  // Steps still to load when the next ticket is drawn. One that is held for long keeps its successors waiting.
  static constexpr i32 kDrawLead = 2;

  SWATH_INLINE void transpose(Tiles& tiles, u32 warp) {
    const Transposer transposer(warp);
    for (u32 use = 0;; ++use) {
      await(use);
      if (uniform(step(use).flags) == StepNote::kEnd) return;
      Barrier& filled = transposed_ring.acquire(use);
      Transposed& target = transposed[transposed_ring.slot(use)];
      transposer.copy(tiles.q[query_ring.slot(use)], target.q);
      transposer.copy(tiles.d_out[query_ring.slot(use)], target.d_out);
      publish_shared();
      filled.arrive();
      query_ring.release(use);
    }
  }

  SWATH_INLINE void walk(const Arguments& args, Tiles& tiles, Queue& queue, u32 use, u32& steps) {
    const ItemNote& note = item(use);
    bool keys_owed = kTiling.key_stages == 1;  // their one buffer is the last to come free
    if (!keys_owed) {
      load_keys(args, tiles, use);
    } else if (elected()) {
      prefetch_tile<kOp.stored(kKeyWidth)>(&args.k, key_corner(args.k, note));
      prefetch_tile<kOp.stored(kValueWidth)>(&args.v, key_corner(args.v, note));
    }
    const i32 group = args.work.grain.group;
    Visit visit{note.walk.start, 0};
    i32 left = note.walk.tiles * group;
    SWATH_NO_UNROLL
    for (; left > 0; --left, visit = note.walk.after(visit, group)) {
      if (kOp.has(kMask) && any_lane(visit.member == 0 || note.walk.heads_outer))
        visit.tile = Steps::visited_from(args, note, visit.tile);
      if (left <= kDrawLead && queue.at_last_of_ticket()) queue.draw();
      load_step(args, tiles, steps++, note,
                Steps::flags_of(args, note, visit.tile) | (left == 1 ? StepNote::kLastOfItem : 0), visit);
      if (keys_owed) load_keys(args, tiles, use);
      keys_owed = false;
    }
  }

  SWATH_INLINE void post(u32 use, const StepNote& note) {
    if constexpr (kTiling.ordered()) note_ring.acquire(use);
    if (elected()) {
      step(use) = note;
      if constexpr (kTiling.ordered()) note_ring.full(use).arrive();
    }
  }

  SWATH_INLINE void load_step(const Arguments& args, Tiles& tiles, u32 use, const ItemNote& note, u32 flags,
                              Visit visit) {
    const u32 slot = query_ring.slot(use);
    const i32 head = note.q.y + visit.member, query = visit.tile * kUnitRows;
    const u32 rows = min(note.band.queries - query, kUnitRows);
    const u32 first_row = args.rows.index(note.batch, head, note.query_start + query);
    const auto moved = [&](const Corner& first) { return Corner{head, first.z + query, first.w, first.v}; };
    constexpr u32 kOutBytes = sizeof(tiles.d_out[0]);

    Barrier& loaded = query_ring.acquire(use);
    post(use, {flags, head, query + static_cast<i32>(rows) - 1, first_row});
    if (elected()) {
      loaded.expect(sizeof(tiles.q[0]) + (kJoint ? kOutBytes : 0) + sizeof(tiles.records[0]) +
                    (kOp.is_fp8() ? sizeof(HeadScales) : 0));
      if constexpr (kOp.is_fp8())
        load_bulk(&scales[slot], &args.scores.fp8.of(note.batch, head), sizeof(HeadScales), loaded);
      load_tile(tiles.q[slot], &args.q, moved(note.q), loaded);
      if constexpr (kJoint) load_tile(tiles.d_out[slot], &args.d_out, moved(note.d_out), loaded);
      RowRecord* records = tiles.records[slot];
      load_bulk(records, args.rows.records + first_row, rows * sizeof(RowRecord), loaded);
      if (rows < kUnitRows) load_bulk(records + rows, args.rows.zeros, (kUnitRows - rows) * sizeof(RowRecord), loaded);
    }
    if constexpr (!kJoint) {
      Barrier& d_out_loaded = d_out_ring.acquire(use);
      if (elected()) {
        d_out_loaded.expect(kOutBytes);
        load_tile(tiles.d_out[slot], &args.d_out, moved(note.d_out), d_out_loaded);
      }
    }
  }

  static SWATH_INLINE Corner key_corner(const RowMap& map, const ItemNote& note) {
    return corner_in(map, note.batch, note.kv_head, note.key_start, note.band.keys, note.key);
  }

  SWATH_INLINE void load_keys(const Arguments& args, Tiles& tiles, u32 use) {
    Barrier& loaded = key_ring.acquire(use);
    if (elected()) {
      loaded.expect(sizeof(tiles.k[0]) + sizeof(tiles.v[0]));
      load_tile(tiles.k[key_ring.slot(use)], &args.k, key_corner(args.k, item(use)), loaded);
      load_tile(tiles.v[key_ring.slot(use)], &args.v, key_corner(args.v, item(use)), loaded);
    }
  }
};

}  // namespace swath::hopper
