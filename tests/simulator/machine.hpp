// The state of a running kernel.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <utility>

#include "program.hpp"

namespace simulator {

inline constexpr u32 kLanes = 32;
inline constexpr Lanes kAllLanes = ~0U;
// NaN in every format. Memory holds it until it is written.
inline constexpr u8 kPoison = 0xff;

using Register = std::array<u64, kLanes>;

template <class T>
T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<u32>(bits));
  } else {
    return static_cast<T>(bits);
  }
}
template <class T>
u64 to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<u32>(value);
  } else {
    return static_cast<u64>(value);
  }
}

template <class Visit>
void for_each(Lanes lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(static_cast<u32>(std::countr_zero(lanes)));
}

// Knows which 16-byte chunks the copy engine and the tensor cores are using, and faults on an access that races them.
class SharedMemory {
 public:
  static constexpr u32 kChunk = 16;

  explicit SharedMemory(u32 size) : bytes_(size, kPoison), chunks_(size / kChunk + 1) {}

  u64 generic_base() const { return reinterpret_cast<u64>(bytes_.data()); }
  bool holds(u64 generic) const { return generic - generic_base() < bytes_.size(); }

  // For threads, at most a chunk.
  u8* access(u64 address, u32 size, bool writes) {
    Chunk& chunk = chunk_at(address, size);
    require(chunk.users >= 0, "shared memory is used while a copy fills it");
    require(!writes || chunk.users == 0, "shared memory is written while a copy or a product reads it");
    if (writes) chunk.fences = fences_;
    return &bytes_[address];
  }
  void fence() { ++fences_; }

  const u8* begin_reading(u32 address) {
    Chunk& chunk = chunk_at(address, kChunk);
    require(chunk.users++ >= 0, "a copy or a product reads shared memory while a copy fills it");
    require(chunk.fences != fences_, "a copy or a product reads what a thread wrote, with no proxy fence between");
    return &bytes_[address];
  }
  void end_reading(std::span<const u32> addresses) {
    for (const u32 address : addresses) --chunks_[address / kChunk].users;
  }
  void begin_writing(u32 address) {
    require(chunk_at(address, kChunk).users-- == 0, "a copy fills shared memory that is in use");
  }
  void end_writing(u32 address, const u8* data) {
    chunks_[address / kChunk] = {};
    std::memcpy(&bytes_[address], data, kChunk);
  }

 private:
  struct Chunk {
    i32 users = 0;   // readers, or -1 for a writer
    u32 fences = 0;  // how many had run when a thread last wrote it
  };
  Chunk& chunk_at(u64 address, u32 size) {
    require(address >= Program::kReservedShared && address + size <= bytes_.size(), "a shared address is out of range");
    require(address % size == 0, "a shared address is misaligned");
    return chunks_[address / kChunk];
  }

  std::vector<u8> bytes_;
  std::vector<Chunk> chunks_;
  u32 fences_ = 1;
};

// Global memory is the host's.
struct Launch {
  const Program& program;
  std::array<u32, 3> grid;
  u32 threads, shared_bytes;
  const u8* parameters;
  std::span<const std::span<const u8>> reachable;  // anything, if empty

  u8* global(u64 address, u32 size) const;
};

struct Block {
  struct NamedBarrier {
    u32 arrived = 0, expected = 0;  // threads; 0 for all that are running
    bool any = false;
    std::vector<Warp*> waiting;
  };
  // A copy that takes effect at some later time, or when its thread waits for it.
  struct Transfer {
    const Warp* warp;
    u32 lane;
    std::function<void()> complete;
  };

  const Launch& launch;
  SharedMemory shared;
  u32 running_threads;
  std::array<NamedBarrier, 16> barriers{};
  std::vector<Transfer> transfers{};

  void release_if_complete(NamedBarrier& barrier) const;
  void update_mbarrier(u32 address, u32 arrivals, i32 expected_bytes);
};

struct Warp {
  // Lanes that run together.
  struct Path {
    u32 next;
    Lanes lanes;
    bool stalled = false;
  };

  Block* block = nullptr;
  u32 index = 0;
  std::vector<Register> registers;
  std::vector<u8> local;
  std::vector<Path> paths;
  Lanes running = 0;

  bool yields = false;      // it polls, so others should run
  bool progressed = false;  // it changed something that another could be waiting for
  bool at_barrier = false;
  u32 barrier_result = kDiscard;
  std::deque<std::vector<u32>> product_reads;  // of each unfinished group; the last is still open
  std::array<std::vector<u32>, kLanes> bulk_reads;
  std::array<std::vector<std::function<void()>>, kLanes> thread_copies;
  std::array<std::size_t, kLanes> committed_copies{};  // how many of those

  Register& operator[](u32 number) { return registers[number]; }
  u64 address(const Instruction& in, u32 operand, u32 lane) const {
    return registers[in.operands[operand]][lane] + registers[in.operands[operand + 1]][lane];
  }
  void write(u32 number, const Register& values, Lanes lanes) {
    if (lanes == kAllLanes) {
      registers[number] = values;
    } else {
      for_each(lanes, [&](u32 lane) { registers[number][lane] = values[lane]; });
    }
  }
};

// Runs a few blocks at a time, and their warps and copies in an order that `seed` decides.
void run(const Launch& launch, u32 seed);

}  // namespace simulator
