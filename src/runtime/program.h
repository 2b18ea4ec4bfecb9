#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "index/index_map.h"

namespace sessile::runtime {

/// Of every slot but the inputs and donated outputs, which lie where the caller put them.
inline constexpr int64_t kSlotAlignment = 256;
/// Of the inputs of a device other than the host.
inline constexpr int64_t kDeviceInputAlignment = 16;

constexpr int64_t aligned_size(int64_t bytes) {
  return (bytes + kSlotAlignment - 1) / kSlotAlignment * kSlotAlignment;
}

enum class Storage : uint8_t {
  unused,
  input,
  output,
  constant,
  prepared,   ///< Filled by `Program::preparation`.
  workspace,  ///< Lies in one of `Program::arenas`.
  result,     ///< Allocated by the `Branch` or `Repeat` that gives it.
};

/// A position in `Program::slots`.
using SlotId = int;

/// A dense row-major buffer. A dimension of an input or a result that is a bare symbol, not yet
/// known at that point, defines the symbol. Any other dimension is checked.
struct Slot {
  ElementType type = ElementType::float32;
  Shape shape;
  Storage storage = Storage::unused;
  std::string name;
  Tensor constant;
};

/// A part of a launch that only moves data.
struct Copy {
  std::string tensor;
  Expr bytes;
  std::string reason;
};

/// What reports and error messages say about a launch.
struct Description {
  std::string name;
  std::vector<std::string> origins;
  Expr flops;
  Expr bytes;
  std::vector<Copy> copies;
  /// Why the launch holds what it does, and no more.
  std::string reason;
  /// The keys of the schedules that shaped it.
  std::vector<std::string> schedules;
};

struct Launch {
  int kernel = 0;  ///< Among the device's kernels.
  std::vector<SlotId> slots;
  std::vector<Expr> scalars;
  Expr tasks = 1;          ///< Zero for an alternative that the sizes of a run do not take.
  Expr scratch_bytes = 0;  ///< Private to a task.
  Description description;
  /// Those of `slots` that it is known not to write.
  std::vector<SlotId> read_only;
};

struct Program;

// These three mirror the graph's `Extent`, `If` and `While`, with the same order of operands.
struct ReadExtent {
  Expr symbol;
  SlotId slot = -1;
  std::string origin;
};

struct Branch {
  std::shared_ptr<Program> then_program;
  std::shared_ptr<Program> else_program;
  std::vector<SlotId> inputs;
  std::vector<SlotId> results;
};

struct Repeat {
  std::shared_ptr<Program> body;
  int carried = 0;
  std::vector<SlotId> inputs;
  std::vector<SlotId> results;
};

using Step = std::variant<Launch, ReadExtent, Branch, Repeat>;

/// A slot starts where the highest of those below it ends, which is right for any shapes.
struct Placement {
  SlotId slot = -1;
  std::vector<int> below;  ///< Earlier positions in `Arena::placements`.
};

/// One block of workspace. It is sized just before `step`, when the sizes of its slots are known.
struct Arena {
  int step = 0;
  std::vector<Placement> placements;
};

/// The output lies in the input's memory, and starts with its elements. Steps name only the output.
/// Inside a loop the input may also be a step's result, and the output only another step's operand.
struct Donation {
  SlotId input = -1;
  SlotId output = -1;
};

/// The output starts with the input's elements, and goes on along one axis. It lies in the input's
/// memory if that has room. Steps name only the output, whose extent on that axis is `room`.
struct Extension {
  int input = 0;   ///< In `Program::inputs`.
  int output = 0;  ///< In `Program::outputs`.
  int axis = 0;
  /// A symbol, which a run defines as soon as it knows `length`.
  Expr room;
  /// How much of the room is the output.
  Expr length;
};

/// For reports: a tensor of the source model that has no storage.
struct VirtualTensor {
  std::string origin;
  ElementType type = ElementType::float32;
  Shape shape;
  std::string map;
  bool is_written_through = false;
};

/// All that a run does, as plain data. Each nested program has one parent.
struct Program {
  std::vector<Slot> slots;
  std::vector<SlotId> inputs;
  std::vector<SlotId> outputs;
  std::vector<Requirement> requirements;
  /// Runs once, before the first run, and uses no symbols.
  std::vector<Launch> preparation;
  std::vector<Step> steps;
  std::vector<Arena> arenas;
  /// Only the outermost program and those inside loops have any.
  std::vector<Donation> donations;
  std::vector<VirtualTensor> virtual_tensors;
  /// Only the outermost program of a CPU has any.
  std::vector<Extension> extensions;
};

/// The position in `Program::inputs` of the input that is donated to the output, or -1.
int donor_of(const Program& program, SlotId output);

/// The slots that a step reads or writes.
std::vector<SlotId> slots_of(const Step& step);
/// The slots that a `Branch` or a `Repeat` gives.
std::span<const SlotId> results_of(const Step& step);
std::vector<Program*> nested_programs(const Step& step);

/// Visits the launches of a run in order, nested ones included. Reports and profiles count so.
void visit_launches(const Program& program, const std::function<void(const Launch&)>& visitor);

/// The symbol that the expression is, if it is nothing more.
const AtomNode* as_symbol(const Expr& expression);

/// These raise `Error` for a negative dimension or too many elements.
std::vector<int64_t> shape_of(const Slot& slot, std::span<const int64_t> symbols);
int64_t bytes_of(const Slot& slot, std::span<const int64_t> symbols);

struct ArenaLayout {
  std::vector<int64_t> offsets;  ///< For each placement.
  int64_t bytes = 0;
};
ArenaLayout lay_out(const Arena& arena, const std::function<int64_t(SlotId)>& bytes_of_slot);

}  // namespace sessile::runtime
