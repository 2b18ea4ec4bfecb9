#pragma once

#include "backend/gpu/target.h"
#include "loop/kernel_builder.h"

namespace sessile::gpu {

using loop::kNoValue;
using loop::Value;

/// Whether nothing writes the buffer during a run.
bool is_weight(plan::BufferId buffer, const plan::Plan& plan);

/// Builds the code of one thread of a block.
class BlockBuilder : public loop::KernelBuilder {
 public:
  BlockBuilder(const plan::Plan& plan, const Target& target, int threads, const Expr& blocks);

  const Target& target() const { return target_; }
  int threads() const { return threads_; }
  /// Variables for this thread's position in its block, and the block's in the launch.
  const Expr& thread() const { return thread_; }
  const Expr& block() const { return block_; }
  /// A new variable with this value, which must lie in [0, extent) wherever it is used.
  Expr variable_for(Value value, const Expr& extent);
  /// Runs the body where the guard holds.
  void where(const Guard& guard, const std::function<void()>& body);

  /// One lane of a vector, or a scalar as it is.
  Value lane(Value values, int number);

  /// A loop that is not unrolled. `most` bounds the count, and has no variables.
  void repeat(const Expr& count, const Expr& most, const std::function<void(const Expr&)>& body);

  /// The first group of four warps runs one body, and the others the second, with their numbers
  /// from zero. In both, `thread` and `threads` are those of a group.
  void in_groups(const std::function<void()>& first,
                 const std::function<void(const Expr&)>& others);
  /// Runs the body on one of the threads.
  void in_one_thread(const std::function<void()>& body);
  /// It must come before anything but weights is read, and before anything is written.
  void await_previous();

  /// Runs the body with cheaper elementary functions, whose error a narrow float hides.
  void approximately(const std::function<void()>& body);
  /// As `run_stores`, and approximately if all of them are narrow floats.
  void store_results(const std::vector<plan::Store>& stores, const loop::Lanes& lanes,
                     Value reduced, const Known& known = {});
  /// Takes the sizes in the order of `TileMap::Size`, and gives the map's number.
  int add_tile_map(plan::BufferId buffer, const std::vector<Expr>& sizes, int tile_lines);

  /// Shared memory is a stack: `release` gives back all that was taken since `shared_top`.
  Value take_shared(ElementType element, int64_t count, int alignment);
  int64_t shared_top() const { return shared_top_; }
  void release(int64_t top) { shared_top_ = top; }

  /// Adds an instruction that has an effect, or that all threads of a warp must reach together.
  Value emit(loop::Opcode opcode, std::vector<Value> operands = {}, int number = 0,
             loop::Type type = {}, std::vector<int> selection = {});
  void barrier() { emit(loop::Opcode::barrier); }
  /// Reduces the values of `count` threads that lie `stride` apart. The first of them gets the
  /// result. Both are powers of two, and every thread of the block must take part.
  Value combine(Operation operation, Value value, int count, int stride);
  /// The same for each of the values, where all of `count` neighbouring threads get the results.
  std::vector<Value> combine_for_all(Operation operation, std::vector<Value> values, int count);

  loop::Launch finish() &&;

 private:
  Value combine_in_memory(Operation operation, Value value, int count, int stride,
                          int first_stride);

  Target target_;
  int threads_;
  Expr blocks_;
  Expr thread_;
  Expr block_;
  std::vector<runtime::TileMap> tile_maps_;
  bool has_awaited_ = false;
  int64_t shared_top_ = 0;
  int64_t shared_bytes_ = 0;
};

}  // namespace sessile::gpu
