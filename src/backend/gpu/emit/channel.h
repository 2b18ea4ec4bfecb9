#pragma once

// On sm_90 a block's first group of warps only fetches tiles, and the others only multiply. Signals
// in shared memory say when a slot of a ring is full, and when it is free again.

#include "backend/gpu/schedule/staging.h"

namespace sessile::gpu {

/// A place in a channel's ring. Each group keeps its own.
class Cursor {
 public:
  /// It starts after so many steps.
  Cursor(BlockBuilder& builder, int slots, const Expr& steps = 0);

  Value slot() const { return builder_.read(slot_); }
  /// Of the number of times that it has gone round.
  Value parity() const { return builder_.read(parity_); }
  void advance();

 private:
  BlockBuilder& builder_;
  int slots_;
  Value slot_;
  Value parity_;
};

/// A ring whose slots each hold one tile of some operands.
class Channel {
 public:
  struct Operand {
    Fetch fetch;
    int side = 0;
    int depth = 0;
  };

  /// `readers` groups read each slot. A barrier must follow before it is used.
  Channel(BlockBuilder& builder, const std::vector<Operand>& operands, int slots, int readers);

  const TileLayout& layout(int operand) const { return feeds_[operand].layout; }
  Value tile(int operand, Value slot);
  /// Whether the copy engine does not suffice, so that all of the first group's threads must fill.
  bool needs_threads() const;

  /// For the first group. There is a corner for each operand.
  void fill(Cursor& cursor, const std::vector<Corner>& corners, bool is_whole_group);
  /// One thread brings the tiles of weights into the cache.
  void prefetch_weights(const std::vector<Corner>& corners);

  /// For the others. Waits for the cursor's slot, gives it, and moves on.
  Value take(Cursor& cursor);
  void release(Value slot);

 private:
  struct Feed {
    Fetch fetch;
    TileLayout layout;
    Value ring = kNoValue;
    std::optional<StridedMatrix> matrix;
    int map = -1;
  };

  /// Without a slot it only prefetches.
  void copy_tile(int operand, const Corner& corner, Value slot);
  /// These three say what ends a slot's phase.
  int engine_bytes() const;
  bool has_copies() const;
  bool has_stores() const;

  BlockBuilder& builder_;
  std::vector<Feed> feeds_;
  Value full_;
  Value free_;
};

/// Runs the two roles, and moves the registers to where they are needed. `fetch` runs on one thread
/// unless the group's threads are needed, and `multiply` gets the number of its group.
void run_roles(BlockBuilder& builder, bool needs_threads, int sums_in_thread,
               const std::function<void()>& fetch,
               const std::function<void(const Expr& group)>& multiply);

/// Lets groups use the Tensor Cores in a fixed order, so that one multiplies while the others do
/// their other work. With a count of one it does nothing.
class Turns {
 public:
  /// A barrier must follow before it is used.
  Turns(BlockBuilder& builder, int count);

  /// Each group does this first.
  void join(const Expr& position);
  void await();
  void pass();

 private:
  BlockBuilder& builder_;
  int count_;
  Value signals_ = kNoValue;
  Expr position_;
  Value parity_ = kNoValue;
};

}  // namespace sessile::gpu
