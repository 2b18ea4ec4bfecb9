#pragma once

#include <string>
#include <vector>

#include "base/operation.h"
#include "runtime/tile_map.h"

namespace sessile::loop {

/// A scalar, a vector, or the address of elements.
struct Type {
  ElementType element = ElementType::int64;
  int lanes = 1;
  bool is_pointer = false;

  bool operator==(const Type&) const = default;
};

/// A position in `Function::instructions`.
using Value = int;
inline constexpr Value kNoValue = -1;
using Block = std::vector<Value>;

/// Operands are listed in brackets. A mask is a boolean with the lanes of the access: where it is
/// false, memory is not touched and a load gives zero. Addresses need not be aligned.
enum class Opcode : uint8_t {
  literal,     ///< `literal` in every lane.
  buffer,      ///< The address of buffer argument `number`.
  scalar,      ///< Scalar argument `number`, an int64.
  task,        ///< Which of the launch's tasks this is, an int64. A GPU's has `number` bits.
  scratch,     ///< [bytes] An address in the task's private memory, which is 64-byte aligned.
  lane_index,  ///< 0, 1, 2 and so on.
  broadcast,   ///< [scalar]
  shuffle,     ///< [a, b] Lanes `selection` of a followed by b; a scalar if there is one.
  /// `operation` on operands of equal lanes. `select` also takes pointers. If `number` is one, the
  /// result ends in a narrow float, so that a GPU may approximate an elementary function.
  operation,
  offset,  ///< [pointer, count of elements]
  load,    ///< [pointer, optional mask] Consecutive elements.
  /// [pointer, value, optional mask] If `number` is one, the vector is aligned and need not stay in
  /// cache.
  store,
  gather,    ///< [pointer, int64 offsets, optional mask]
  scatter,   ///< [pointer, int64 offsets, value, optional mask] Lanes store in order.
  prefetch,  ///< [pointer] Into cache level `number`. Any address is allowed.
  variable,  ///< A mutable value of `type`, visible to the rest of its block.
  read,      ///< [variable]
  write,     ///< [variable, value]
  /// [begin, end] Runs `body` for each int64 in the range, which is its own value. If `number` is
  /// not zero, a GPU unrolls it so many times.
  loop,
  branch,  ///< [boolean scalar] Runs `body` or `alternative`.
  fault,   ///< [index, extent] Reports an index out of range. The task goes on.

  /// [int32 sums, one word, a word for each sum] Adds to each sum the dot product of the first word
  /// and its own. Words are two int16 each; four uint8 and four int8; or four int8 and a uint32 of
  /// four unsigned bytes. The last kind may instead have two int16 sums for each word, which take a
  /// pair of products each and must not overflow.
  dot_product,

  // The rest are for GPUs, where a task is a block of threads that all run the function.
  thread,    ///< Which of the block's threads this is, an int64.
  shared,    ///< The address `number` bytes into the block's shared memory.
  barrier,   ///< Waits for the block, or if `number` is one for the warp.
  exchange,  ///< [value] That of the warp's thread whose position differs in the bits of `number`.
  /// [shared pointer, global pointer, boolean] Starts to copy `number` aligned bytes, or zeros
  /// where the boolean is false.
  copy,
  commit_copies,  ///< Closes a group of copies, which may be empty.
  await_copies,   ///< Waits until at most `number` of this thread's groups are unfinished.
  load_matrices,  ///< [shared pointer] `ldmatrix` of four, transposed if `number` is one.
  warp_product,   ///< [variable, a, b] `mma.sync` of 16 by 8 sums, of the element type `number`.

  // From sm_90 on.
  await_previous,  ///< Until this, the previous kernel may still be running.
  uniform,         ///< [value] Tells the compiler that all of the warp's threads have this value.
  elect,           ///< True in one thread of the warp.
  keep_registers,  ///< Gives each thread of a group of four warps `number` registers.
  /// [shared uint64 pointer] An `mbarrier`. A phase of it ends with `number` signals.
  start_signal,
  /// [signal] The phase also waits for `number` bytes of tiles. If that is negative, the signal
  /// comes once this thread's copies have ended.
  signal,
  await_signal,  ///< [signal, int32 parity] Waits until the latest phase of that parity has ended.
  /// [three coordinates, shared pointer, signal] Starts to copy a tile of the map `number`. With
  /// the coordinates alone, it only brings the tile into the cache.
  copy_tile,
  publish,         ///< Lets `group_product` read what is known to be in shared memory.
  pin,             ///< [variable] Keeps the compiler from moving its uses across this.
  begin_products,  ///< It comes between any other use of registers and those products.
  /// [variable, a, b] Starts a `wgmma` of 16 terms of the element type `number`. Operands are
  /// swizzled tiles, but a may be sums in registers. `selection` says whether it adds to the
  /// variable, and then for each tile: its offset in bytes, and if it is contiguous along its side,
  /// its panels' bytes.
  group_product,
  commit_products,  ///< Closes a group of products.
  await_products,   ///< Waits until at most `number` of those groups are unfinished.
};

struct Instruction {
  Opcode opcode = Opcode::literal;
  Type type;
  /// Never `checked_index`, which is spelled out with `fault`.
  Operation operation = Operation::add;
  Literal literal;
  int number = 0;
  std::vector<Value> operands;
  std::vector<int> selection;
  Block body;
  Block alternative;
  /// Whether it is index arithmetic, which `Function::bound_scalar` bounds.
  bool is_index = false;
};

/// The code of one task of a kernel, in structured single-assignment form. A value is visible from
/// its definition to the end of its block. It holds no names, so equal kernels have equal text.
struct Function {
  std::vector<Instruction> instructions;
  Block body;
  int buffer_count = 0;
  int scalar_count = 0;
  /// Of a GPU's block.
  int threads = 1;
  int64_t shared_bytes = 0;
  std::vector<runtime::TileMap> tile_maps;
  /// The buffers that no kernel of a run writes.
  std::vector<int> weights;
  /// Unless it is -1, this scalar argument is no less than the magnitude of any index.
  int bound_scalar = -1;
};

/// Drops what no effect depends on, and numbers the rest in order.
Function without_dead_code(const Function& function);

/// A complete description: functions with the same text behave alike.
std::string to_string(const Function& function);

}  // namespace sessile::loop
