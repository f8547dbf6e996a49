// The loading side of the kernels that keep queries in place: the forward pass, and dQ as a pass of its own.
//
// An item's key tiles pass once through shared memory. One warp draws items and describes them in notes, and three more
// load Q, K and V. In FP8 one of those loads all three, and two transpose what is summed over the keys: V, or K for dQ.
#pragma once

#include "kernels/hopper/key_tiles.cuh"
#include "kernels/hopper/units.cuh"
#include "kernels/tile/transposed.cuh"

namespace swath::hopper {

template <Operation kOp, QueryTiling kTiling, bool kLoadsGradient>
struct QueryPipeline {
  static constexpr i32 kWorkers = kTiling.workers, kKeys = kTiling.keys, kPositions = kTiling.positions();
  static constexpr u32 kNotes = kTiling.lockstep ? 4 : 7;
  static constexpr bool kTransposes = kOp.is_fp8();
  // With many stages, little is lost by freeing K as late as V, and one ring serves for both.
  static constexpr bool kJoint =
      !kTransposes && !kTiling.lockstep && kTiling.value_stages >= 4 && kTiling.key_stages == kTiling.value_stages;
  static constexpr i32 kLaunched = launched_registers(kTiling.warpgroups());
  static constexpr i32 kLoaderRegisters = kWorkers == 2 ? 40 : 32;
  static constexpr i32 kWorkerRegisters = (kLaunched * (kWorkers + 1) - kLoaderRegisters) / kWorkers / 8 * 8;

  static constexpr i32 kKeyWidth = kOp.stored(kOp.key_width()), kValueWidth = kOp.stored(kOp.value_width());
  using Transposed = TransposedTile<DType::e4m3, kKeys, kLoadsGradient ? kOp.key_width() : kOp.value_width()>;

  Tile<kKeys, kKeyWidth> k[kTiling.key_stages];
  Tile<kKeys, kValueWidth> v[kTransposes ? kTiling.key_stages : kTiling.value_stages];
  // Q, with dO in the slabs after it.
  Tile<kUnitRows, kKeyWidth + (kLoadsGradient ? kValueWidth : 0)> q[kWorkers][kTiling.query_stages];
  Optional<kTiling.stages_output, Tile<kUnitRows, kOp.value_width()>> out[kWorkers];
  BiasBuffer<kOp> bias[kWorkers];
  UnitNote notes[kNotes][kWorkers];
  Item dealt;
  Ring<kTiling.key_stages> key_ring;
  Ring<kTiling.value_stages> value_ring;  // or of the transposed tiles
  Ring<kTiling.query_stages> query_rings[kWorkers];
  Ring<kNotes> note_ring;
  Barrier nearly_loaded;
  Optional<kOp.has(kMask), i32[kTiling.key_stages]> first_columns;  // of the tiles of K, from their item's first key
  Optional<kTransposes, Transposed[kTiling.value_stages]> transposed;

  // The whole kernel. `work(index)` is a worker's part.
  template <class Work>
  SWATH_INLINE void run(const Arguments& args, Work work) {
    static_assert(sizeof(QueryPipeline) <= kSharedBytes);
    const i32 warp = warp_index(), role = warp - kWorkers * kWarpsPerGroup;
    let_next_kernel_start();
    if (role == 0 && elected()) {
      prefetch_maps(&args.k);
      key_ring.init(1, kWorkers * kWarpgroupThreads + (kTransposes ? 64 : 0));
      note_ring.init(32, kWorkers * kWarpgroupThreads + (kTransposes ? 96 : kJoint ? 33 : 65));
      nearly_loaded.init(1);
    }
    if (role == 1 && elected()) {
      prefetch_maps(&args.v);
      value_ring.init(kTransposes ? 64 : 1, kWorkers * kWarpgroupThreads);
    }
    if (role == 2 && elected()) {
      prefetch_maps(&args.q);
      for (auto& ring : query_rings) ring.init(1, kWarpgroupThreads);
    }
    finish_setup();
    if (role < 0) {
      set_registers<kLaunched, kWorkerRegisters>();
      work(warp / kWarpsPerGroup);
    } else {
      set_registers<kLaunched, kLoaderRegisters>();
      if (role == 0) deal(args);
      if (role == 1) load_tiles<true, kJoint || kTransposes>(args);
      if constexpr (kTransposes) {
        if (role >= 2) transpose(role - 2);
      } else {
        if (!kJoint && role == 3) load_tiles<false, true>(args);
        if (role == 2 && elected()) load_queries(args);
      }
    }
  }

  SWATH_INLINE const UnitNote& note(u32 item, i32 worker) const { return notes[item % kNotes][worker]; }
  SWATH_INLINE auto& values(u32 use) { return v[use % (sizeof v / sizeof v[0])]; }
  SWATH_INLINE const auto& summands(u32 use) {
    if constexpr (kTransposes) {
      return transposed[value_ring.slot(use)];
    } else {
      return to_be_summed(use);
    }
  }

 private:
  // Tiles still to load when the dealer goes on: enough to hide its work, too few to upset the balance.
  static constexpr i32 kDrawLead = 3;

  // Keeps only as far ahead of the loads as it must: what it has drawn, no other block can take.
  SWATH_INLINE void deal(const Arguments& args) {
    // dQ fills the end of the kernel for dK and dV. That one lets it start after waiting for all that both need, which
    // nothing in the pass has read before it was written, so no cache holds it stale.
    WorkQueue<false, !kLoadsGradient> queue(args.work, dealt);
    u32 use = 0, first_worker = 0;
    for (; queue.next(); ++use) {
      u32 units;
      const UnitNote note = Units<kOp, kTiling>::describe(args, dealt, units);
      Barrier& noted = note_ring.acquire(use);
      const u32 lane = lane_index();
      if (lane < kWorkers) notes[use % kNotes][(first_worker + lane) % kWorkers] = note;
      noted.arrive();
      // Items of few units go round the workers.
      if constexpr (!kTiling.lockstep) first_worker = (first_worker + units) % kWorkers;
      nearly_loaded.wait(use & 1);
    }
    Barrier& noted = note_ring.acquire(use);
    if (lane_index() < kWorkers) notes[use % kNotes][lane_index()].item_tiles = 0;
    noted.arrive();
    if constexpr (kLoadsGradient) wait_for_previous_kernel();  // on behalf of the next, which waits for this one alone
  }

  // For one thread, or for a whole warp.
  template <class Visit>
  SWATH_INLINE void for_each_item(Visit visit) {
    for (u32 use = 0;; ++use) {
      note_ring.wait(use);
      if (notes[use % kNotes][0].item_tiles == 0) return;
      visit(notes[use % kNotes]);
      note_ring.release(use);
    }
  }

  SWATH_INLINE const auto& to_be_summed(u32 use) {
    if constexpr (kLoadsGradient) {
      return k[key_ring.slot(use)];
    } else {
      return values(use);
    }
  }

  // The job of one of two warps.
  SWATH_INLINE void transpose(u32 warp) {
    const Transposer transposer(warp);
    u32 tile = 0;
    for_each_item([&](const UnitNote* units) {
      SWATH_NO_UNROLL
      for (i32 left = uniform(units[0].item_tiles); left > 0; --left, ++tile) {
        key_ring.wait(tile);
        Barrier& filled = value_ring.acquire(tile);
        transposer.copy(to_be_summed(tile), transposed[value_ring.slot(tile)]);
        publish_shared();
        filled.arrive();
        key_ring.release(tile);
      }
    });
  }

  // A whole warp's job.
  template <bool kLoadsKeys, bool kLoadsValues>
  SWATH_INLINE void load_tiles(const Arguments& args) {
    u32 tile = 0, query_uses[kWorkers] = {};
    for_each_item([&](const UnitNote* units) {
      const UnitNote& note = units[0];
      const i32 draw_at = min(note.item_tiles, kDrawLead);
      KeyTiles<kKeys, kOp.has(kPages)> source(args, note.batch, note.kv_head, note.key_start, note.item_keys,
                                              note.first_key);
      VisibleKeys visible =
          Units<kOp, kTiling>::visible_keys(args, units[kOp.has(kMask) ? lane_index() % kWorkers : 0]);
      i32 column = 0;
      const auto advance = [&](i32 left) {
        const i32 tiles = kOp.has(kMask) && left > 0 ? visible.advance() : 1;
        source.advance(tiles);
        column += tiles * kKeys;
      };
      SWATH_NO_UNROLL
      for (i32 left = uniform(note.item_tiles); left > 0; --left, ++tile, advance(left)) {
        if (kLoadsKeys && left == draw_at) nearly_loaded.arrive_as_warp();
        source.look_up();
        Barrier& loaded = kLoadsKeys ? key_ring.acquire(tile) : value_ring.acquire(tile);
        if constexpr (kOp.has(kMask) && kLoadsKeys) {
          if (elected()) first_columns[key_ring.slot(tile)] = column;  // the lane that arrives
        }
        source.template load<kLoadsKeys, kLoadsValues>(k[key_ring.slot(tile)], values(tile), loaded);
        // After the first tile, as Q's buffer may be the last to come free.
        if (kTransposes && left == uniform(note.item_tiles)) load_queries(args, units, query_uses, elected());
      }
    });
  }

  SWATH_INLINE void load_queries(const Arguments& args) {
    u32 uses[kWorkers] = {};
    for_each_item([&](const UnitNote* units) { load_queries(args, units, uses, true); });
  }

  // `issues` is true of one lane.
  SWATH_INLINE void load_queries(const Arguments& args, const UnitNote* units, u32 (&uses)[kWorkers], bool issues) {
    SWATH_UNROLL
    for (i32 worker = 0; worker < kWorkers; ++worker) {
      const UnitNote& note = units[worker];
      if (kTransposes ? any_lane(note.tiles.empty()) : note.tiles.empty()) continue;
      const Corner corner = note.corner(args.q), gradient_corner = note.corner(args.d_out);
      if (kTiling.query_stages == 1 && !kTiling.holds_query && issues) {
        prefetch_tile<kKeyWidth>(&args.q, corner);
        if constexpr (kLoadsGradient) prefetch_tile<kValueWidth>(&args.d_out, gradient_corner);
      }
      const u32 use = uses[worker]++;
      auto& tile = q[worker][use % kTiling.query_stages];
      Barrier& loaded = query_rings[worker].acquire(use);
      if (issues) {
        loaded.expect(sizeof(tile) / kUnitRows * kPositions * kTiling.heads);
        load_tile(tile.template columns<0, kKeyWidth>(), &args.q, corner, loaded);
        if constexpr (kLoadsGradient)
          load_tile(tile.template columns<kKeyWidth, kValueWidth>(), &args.d_out, gradient_corner, loaded);
      }
      if constexpr (kTransposes) __syncwarp();
    }
  }
};

}  // namespace swath::hopper
