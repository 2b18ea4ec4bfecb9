#include "backend/gpu/emit/channel.h"

#include <algorithm>

#include "backend/gpu/schedule/accesses.h"

namespace sessile::gpu {
namespace {

using loop::Opcode;

constexpr int kWarpsInGroup = kGroupThreads / kWarpSize;

Value small(BlockBuilder& builder, const Expr& value) {
  return builder.cast(builder.index(value), ElementType::int32);
}

void signal_by_warp(BlockBuilder& builder, Value signal) {
  builder.where({-(builder.thread() % kWarpSize)}, [&] { builder.emit(Opcode::signal, {signal}); });
}

/// Each of their phases takes so many `arrivals`.
Value take_signals(BlockBuilder& builder, int count, int arrivals) {
  const Value signals = builder.take_shared(ElementType::uint64, count, sizeof(uint64_t));
  builder.where({count - 1 - builder.thread()}, [&] {
    builder.emit(Opcode::start_signal, {builder.offset(signals, builder.index(builder.thread()))},
                 arrivals);
    builder.emit(Opcode::publish);
  });
  return signals;
}

}  // namespace

Cursor::Cursor(BlockBuilder& builder, int slots, const Expr& steps)
    : builder_(builder),
      slots_(slots),
      slot_(builder.variable(small(builder, steps % slots))),
      parity_(builder.variable(small(builder, steps / slots % 2))) {}

void Cursor::advance() {
  const Value next = builder_.add(slot(), small(builder_, 1));
  const Value wraps = builder_.apply(Operation::equal, {next, small(builder_, slots_)});
  builder_.write(slot_, builder_.select(wraps, small(builder_, 0), next));
  builder_.write(parity_, builder_.apply(Operation::bitwise_xor,
                                         {parity(), builder_.cast(wraps, ElementType::int32)}));
}

Channel::Channel(BlockBuilder& builder, const std::vector<Operand>& operands, int slots,
                 int readers)
    : builder_(builder) {
  for (const auto& [fetch, side, depth] : operands) {
    const TileLayout layout{fetch.value->type, side, depth, fetch.follows_depth, true};
    Feed& feed = feeds_.emplace_back(
        Feed{fetch, layout,
             builder.take_shared(layout.type, layout.elements() * slots, layout.alignment()),
             as_matrix(fetch, builder.plan())});
    if (!feed.matrix) continue;
    feed.map = builder.add_tile_map(feed.matrix->buffer, feed.matrix->sizes,
                                    layout.follows_depth ? side : depth);
  }
  const int threads = (has_copies() ? kGroupThreads : 0) + (has_stores() ? kGroupThreads : 0);
  full_ = take_signals(builder, slots, threads + (engine_bytes() > 0 ? 1 : 0));
  free_ = take_signals(builder, slots, readers * kWarpsInGroup);
}

int Channel::engine_bytes() const {
  int64_t bytes = 0;
  for (const Feed& feed : feeds_)
    bytes += feed.matrix ? feed.layout.elements() * size_of(feed.layout.type) : 0;
  return static_cast<int>(bytes);
}

bool Channel::has_copies() const {
  return std::ranges::any_of(feeds_,
                             [](const Feed& feed) { return !feed.matrix && feed.fetch.is_plain; });
}

bool Channel::has_stores() const {
  return std::ranges::any_of(feeds_, [](const Feed& feed) { return !feed.fetch.is_plain; });
}

bool Channel::needs_threads() const { return has_copies() || has_stores(); }

Value Channel::tile(int operand, Value slot) {
  const Feed& feed = feeds_[operand];
  return builder_.offset(feed.ring,
                         builder_.multiply(slot, small(builder_, feed.layout.elements())));
}

void Channel::copy_tile(int operand, const Corner& corner, Value slot) {
  const Feed& feed = feeds_[operand];
  const TileLayout& layout = feed.layout;
  const auto [along, across] = layout.follows_depth ? std::pair(corner.depth, corner.side)
                                                    : std::pair(corner.side, corner.depth);
  const auto [width, lines] = layout.follows_depth ? std::pair(layout.depth, layout.side)
                                                   : std::pair(layout.side, layout.depth);
  for (int first = 0; first < width; first += TileLayout::kSwizzledLine) {
    std::vector operands{builder_.index(along + first), builder_.index(across),
                         builder_.index(feed.matrix->start)};
    if (slot != kNoValue) {
      operands.push_back(
          builder_.offset(tile(operand, slot), builder_.integer(int64_t{first} * lines)));
      operands.push_back(builder_.offset(full_, slot));
    }
    builder_.emit(Opcode::copy_tile, std::move(operands), feed.map);
  }
}

void Channel::prefetch_weights(const std::vector<Corner>& corners) {
  for (int operand = 0; operand < std::ssize(feeds_); ++operand) {
    const auto& matrix = feeds_[operand].matrix;
    if (matrix && is_weight(matrix->buffer, builder_.plan()) && !has_lookups(matrix->start))
      copy_tile(operand, corners[operand], kNoValue);
  }
}

void Channel::fill(Cursor& cursor, const std::vector<Corner>& corners, bool is_whole_group) {
  const Value slot = cursor.slot();
  const Value full = builder_.offset(full_, slot);
  std::vector<std::pair<int, Stager>> stagers;
  for (int operand = 0; operand < std::ssize(feeds_); ++operand) {
    const Feed& feed = feeds_[operand];
    if (feed.matrix) continue;
    stagers.emplace_back(operand, Stager(builder_, feed.fetch, feed.layout.side,
                                         {.unit = Unit::group, .depth = feed.layout.depth}));
  }
  // Loads into registers need no slot yet.
  for (auto& [operand, stager] : stagers) {
    stager.reserve_registers();
    if (!stager.is_asynchronous()) stager.begin(corners[operand], kNoValue);
  }
  // The phase before the first counts as ended.
  builder_.emit(Opcode::await_signal,
                {builder_.offset(free_, slot),
                 builder_.apply(Operation::bitwise_xor, {cursor.parity(), small(builder_, 1)})});
  const auto use_engine = [&] {
    builder_.emit(Opcode::signal, {full}, engine_bytes());
    for (int operand = 0; operand < std::ssize(feeds_); ++operand) {
      if (feeds_[operand].matrix) copy_tile(operand, corners[operand], slot);
    }
  };
  if (engine_bytes() > 0) is_whole_group ? builder_.in_one_thread(use_engine) : use_engine();
  for (auto& [operand, stager] : stagers) {
    if (stager.is_asynchronous()) stager.begin(corners[operand], tile(operand, slot));
    stager.end(tile(operand, slot));
  }
  if (has_copies()) builder_.emit(Opcode::signal, {full}, -1);
  if (has_stores()) {
    builder_.emit(Opcode::publish);
    builder_.emit(Opcode::signal, {full});
  }
  cursor.advance();
}

Value Channel::take(Cursor& cursor) {
  const Value slot = cursor.slot();
  builder_.emit(Opcode::await_signal, {builder_.offset(full_, slot), cursor.parity()});
  if (has_copies()) builder_.emit(Opcode::publish);
  cursor.advance();
  return slot;
}

void Channel::release(Value slot) { signal_by_warp(builder_, builder_.offset(free_, slot)); }

void run_roles(BlockBuilder& builder, bool needs_threads, int sums_in_thread,
               const std::function<void()>& fetch,
               const std::function<void(const Expr&)>& multiply) {
  constexpr int kRegisters = 512;
  constexpr int kSpare = 96;
  const int groups = builder.threads() / kGroupThreads;
  const int even = kRegisters / groups / 8 * 8;
  const bool moves = groups > 2 && sums_in_thread + kSpare > even;
  const int fewest = needs_threads ? 88 : groups == 3 ? 40 : 32;
  builder.in_groups(
      [&] {
        if (moves) builder.emit(Opcode::keep_registers, {}, fewest);
        if (!needs_threads) {
          builder.in_one_thread(fetch);
          return;
        }
        fetch();
        builder.emit(Opcode::commit_copies);
        builder.emit(Opcode::await_copies);
      },
      [&](const Expr& group) {
        if (moves)
          builder.emit(Opcode::keep_registers, {}, (even * groups - fewest) / (groups - 1) / 8 * 8);
        multiply(group);
      });
}

Turns::Turns(BlockBuilder& builder, int count) : builder_(builder), count_(count) {
  if (count > 1) signals_ = take_signals(builder, count, kWarpsInGroup);
}

void Turns::join(const Expr& position) {
  position_ = position;
  if (count_ > 1) parity_ = builder_.variable(small(builder_, indicator(-position)));
}

void Turns::await() {
  if (count_ == 1) return;
  const Value parity = builder_.read(parity_);
  builder_.emit(Opcode::await_signal,
                {builder_.offset(signals_, builder_.index(position_)), parity});
  builder_.write(parity_, builder_.apply(Operation::bitwise_xor, {parity, small(builder_, 1)}));
}

void Turns::pass() {
  if (count_ > 1)
    signal_by_warp(builder_, builder_.offset(signals_, builder_.index((position_ + 1) % count_)));
}

}  // namespace sessile::gpu
