// Asynchronous copies. They take effect late, so that a missing wait shows.
#include "machine.hpp"
#include "tensor_map.hpp"

namespace simulator {
namespace {

constexpr u32 kChunk = SharedMemory::kChunk;

// At most a chunk. A load fills the rest of it with zeros.
struct Piece {
  u32 shared;
  u8* global;
  u32 bytes;
};
using Pieces = std::vector<Piece>;

Pieces pieces_of_run(const Launch& launch, u32 shared, u64 global, u32 bytes) {
  require(bytes % kChunk == 0, "a bulk copy is not whole chunks");
  Pieces pieces;
  for (u32 at = 0; at < bytes; at += kChunk)
    pieces.push_back({shared + at, launch.global(global + at, kChunk), kChunk});
  return pieces;
}

// `first` is the operand that has the map, which the box's corner follows.
Pieces pieces_of_box(Warp& warp, const Instruction& in, u32 lane, u32 first, u32 shared) {
  const Launch& launch = warp.block->launch;
  const u64 address = warp.address(in, first, lane);
  require(address % 64 == 0 && shared % 128 == 0, "a tensor map or its box in shared memory is misaligned");
  const auto& map = *reinterpret_cast<const TensorMap*>(launch.global(address, 64));
  std::array<i64, TensorMap::kMaxRank> corner{};
  for (u32 axis = 0; axis < in.detail; ++axis)
    corner.at(axis) = from_bits<i32>(warp[in.operands[first + 2 + axis]][lane]);
  require(corner[0] * map.element_bytes % kChunk == 0, "a box starts inside a chunk");

  Pieces pieces;
  const u32 rows = map.box[1] * map.box[2] * map.box[3] * map.box[4], row_bytes = map.box[0] * map.element_bytes;
  for (u32 row = 0; row < rows; ++row) {
    u64 global = map.base;
    bool inside = true;
    for (u32 axis = 1, rest = row; axis < TensorMap::kMaxRank; rest /= map.box[axis++]) {
      const u64 coordinate = corner[axis] + rest % map.box[axis];
      inside &= coordinate < map.extents[axis];
      global += coordinate * map.strides[axis];
    }
    for (u32 at = 0; at < row_bytes; at += kChunk) {
      const u64 column = corner[0] * map.element_bytes + at, end = map.extents[0] * map.element_bytes;
      const u32 bytes = inside && column < end ? std::min<u64>(end - column, kChunk) : 0;
      pieces.push_back({swizzled(shared + row * row_bytes + at, map.swizzle_bytes),
                        bytes != 0 ? launch.global(global + column, bytes) : nullptr, bytes});
    }
  }
  return pieces;
}

// The operands are the target, the source, a corner or a size, and for a load its barrier.
Pieces pieces_of(Warp& warp, const Instruction& in, u32 lane, bool loads) {
  if (in.detail != 0)
    return pieces_of_box(warp, in, lane, loads ? 2 : 0, warp.address(in, loads ? 0 : 2 + in.detail, lane));
  return pieces_of_run(warp.block->launch, warp.address(in, loads ? 0 : 2, lane), warp.address(in, loads ? 2 : 0, lane),
                       warp[in.operands[4]][lane]);
}

void load_bulk(Warp& warp, const Instruction& in, Lanes lanes) {
  Block& block = *warp.block;
  for_each(lanes, [&](u32 lane) {
    const Pieces pieces = pieces_of(warp, in, lane, true);
    const u32 barrier = warp.address(in, in.operands.size() - 2, lane);
    for (const Piece& piece : pieces) block.shared.begin_writing(piece.shared);
    block.transfers.push_back({nullptr, lane, [&block, pieces, barrier] {
                                 for (const Piece& piece : pieces) {
                                   std::array<u8, kChunk> data{};
                                   std::copy_n(piece.global, piece.bytes, data.begin());
                                   block.shared.end_writing(piece.shared, data.data());
                                 }
                                 block.update_mbarrier(barrier, 0, -static_cast<i32>(pieces.size() * kChunk));
                               }});
  });
}

template <bool kAdds>
void store_bulk(Warp& warp, const Instruction& in, Lanes lanes) {
  for_each(lanes, [&](u32 lane) {
    const Pieces pieces = pieces_of(warp, in, lane, false);
    std::vector<std::array<float, 4>> data(pieces.size());
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      std::memcpy(&data[i], warp.block->shared.begin_reading(pieces[i].shared), kChunk);
      warp.bulk_reads[lane].push_back(pieces[i].shared);
    }
    warp.block->transfers.push_back({&warp, lane, [pieces, data]() mutable {
                                       for (std::size_t i = 0; i < pieces.size(); ++i) {
                                         const auto* before = reinterpret_cast<const float*>(pieces[i].global);
                                         for (u32 n = 0; kAdds && n < 4; ++n) data[i][n] += before[n];
                                         std::copy_n(reinterpret_cast<u8*>(&data[i]), pieces[i].bytes,
                                                     pieces[i].global);
                                       }
                                     }});
  });
}

void wait_for_bulk_stores(Warp& warp, const Instruction& in, Lanes lanes) {
  require(warp[in.operands[0]][0] == 0, "the simulator knows only waits for all copies");
  for_each(lanes, [&](u32 lane) { warp.block->shared.end_reading(std::exchange(warp.bulk_reads[lane], {})); });
  if (in.has("read")) return;
  std::erase_if(warp.block->transfers, [&](const Block::Transfer& transfer) {
    const bool own = transfer.warp == &warp && (lanes >> transfer.lane & 1) != 0;
    if (own) transfer.complete();
    return own;
  });
}

// The last operand may be how much to read, or a predicate that says to read nothing.
void copy_by_thread(Warp& warp, const Instruction& in, Lanes lanes) {
  for_each(lanes, [&](u32 lane) {
    const u32 size = warp[in.operands[4]][lane], last = warp[in.operands.back()][lane];
    const u32 bytes = in.detail == 0 ? last : (last & 1) != 0 ? 0 : size;
    u8* target = warp.block->shared.access(static_cast<u32>(warp.address(in, 0, lane)), size, true);
    const u8* source = bytes != 0 ? warp.block->launch.global(warp.address(in, 2, lane), size) : nullptr;
    std::fill_n(target, size, kPoison);
    warp.thread_copies[lane].emplace_back([=] { std::fill_n(std::copy_n(source, bytes, target), size - bytes, 0); });
  });
}

void commit_thread_copies(Warp& warp, const Instruction& /*in*/, Lanes lanes) {
  for_each(lanes, [&](u32 lane) { warp.committed_copies[lane] = warp.thread_copies[lane].size(); });
}

template <bool kAll>
void wait_for_thread_copies(Warp& warp, const Instruction& in, Lanes lanes) {
  if (kAll) commit_thread_copies(warp, in, lanes);
  for_each(lanes, [&](u32 lane) {
    auto& copies = warp.thread_copies[lane];
    const auto end = copies.begin() + static_cast<std::ptrdiff_t>(std::exchange(warp.committed_copies[lane], 0));
    std::for_each(copies.begin(), end, [](const auto& complete) { complete(); });
    copies.erase(copies.begin(), end);
  });
}

// What a discarded line holds is undefined.
void discard(Warp& warp, const Instruction& in, Lanes lanes) {
  for_each(lanes,
           [&](u32 lane) { std::fill_n(warp.block->launch.global(warp.address(in, 0, lane), 128), 128, kPoison); });
}

}  // namespace

bool decode_copy(Instruction& in) {
  if (in.name() == "discard") return in.uses(discard);
  if (in.name() != "cp") return false;
  if (in.has("commit_group") && !in.has("bulk")) return in.uses(commit_thread_copies);
  if (in.has("commit_group")) return in.uses([](Warp&, const Instruction&, Lanes) {});
  if (in.has("wait_all")) return in.uses(wait_for_thread_copies<true>);
  if (in.text.ends_with("async.wait_group 0")) return in.uses(wait_for_thread_copies<false>);
  if (in.has("wait_group")) return in.has("bulk") && in.uses(wait_for_bulk_stores);
  if (!in.has("bulk")) {
    const char last = in.text[in.text.find_last_of(", ") + 1];
    in.detail = std::isalpha(last) != 0 ? 1 : 0;  // only inline assembly's own predicates have such names
    return in.uses(copy_by_thread);
  }
  in.detail = in.has("tensor") ? std::stoi(*(std::ranges::find(in.words, "tensor") + 1)) : 0;
  if (in.has("reduce")) return in.has("add") && in.has("f32") && in.uses(store_bulk<true>);
  return in.uses(in.has("bulk_group") ? store_bulk<false> : load_bulk);
}

}  // namespace simulator
