#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "plan/ir/stage.h"
#include "runtime/program.h"

namespace sessile::plan {

enum class Storage : uint8_t {
  input,
  output,
  constant,
  prepared,   ///< Computed from constants alone, once, before the first run.
  workspace,  ///< Lives from its first writer to its last reader.
  result,     ///< Allocated by the `Branch` or `Repeat` that gives it.
  local,      ///< Private to one value of a kernel's shared variables; the shape is that part's.
};

/// Dense and row-major. A layout is an order of the axes, which the planner has already applied.
struct Buffer {
  ElementType type = ElementType::float32;
  Shape shape;
  Storage storage = Storage::workspace;
  std::string name;
  Tensor constant;
  /// If not zero, it is a product's right operand in panels of so many columns. The last one is
  /// filled out, and so may be loaded without a mask.
  int64_t panel_width = 0;
  /// If not zero, its elements are words of codes of so many bits. See `analysis/encoded.h`.
  int code_bits = 0;
  /// The type in which the model holds those codes' weights.
  ElementType decoded_type = ElementType::float32;
  /// Why a copy fills it, if one does.
  std::string copy_reason;
  /// Whether it tells a GPU's attention which keys a tile of queries needs.
  bool bounds_keys = false;
};

/// Stages of a kernel, from `begin` up to `end`, that run again for each value of `block`, in
/// order.
struct Stream {
  Expr block;
  size_t begin = 0;
  size_t end = 0;
  /// For some stages, a local boolean that they store. Where it is false the rest of the block
  /// is not needed.
  std::map<size_t, BufferId> gates;
};

/// The sizes for which a kernel runs. Alternatives write the same buffers, under conditions of
/// which exactly one holds.
struct Condition {
  /// One or zero, in terms of symbols.
  Expr holds = 1;
  std::string words;
};

/// Stages that run in order for each value of `shared`, which are free in all of them. A stage
/// reads what an earlier one of its kernel wrote only for the same value of `shared`.
struct Kernel {
  std::vector<Expr> shared;
  std::vector<Stage> stages;
  /// Why it is fused as it is, for reports.
  std::string reason;
  Stream stream;
  Condition condition;
  /// Whether a pass has given it its final form, so that nothing may join it.
  bool is_sealed = false;
  /// Whether it has the form that `fusion/recomputed_kernel.h` describes.
  bool recomputes = false;
  /// If not zero, its condition leaves its products at most so many rows.
  int most_rows = 0;
  /// If not zero, a GPU tiles its product as for so many rows.
  int64_t usual_rows = 0;
  /// How much of its arithmetic a mask leaves, as far as that is known before running.
  int computed_percent = 100;
};

struct Plan;

// These three mirror the graph's `Extent`, `If` and `While`, with the same order of operands.
struct ReadExtent {
  Expr symbol;
  BufferId buffer = -1;
  std::string origin;
};

struct Branch {
  std::shared_ptr<Plan> then_plan;
  std::shared_ptr<Plan> else_plan;
  std::vector<BufferId> inputs;
  std::vector<BufferId> results;
};

struct Repeat {
  std::shared_ptr<Plan> body;
  int carried = 0;
  std::vector<BufferId> inputs;
  std::vector<BufferId> results;
};

using Step = std::variant<Kernel, ReadExtent, Branch, Repeat>;

/// The output lies in the input's memory, and starts with its elements. They have the same type and
/// shape, and steps name only the output. Inside a loop the input may also be a step's result, and
/// the output need not be among the plan's.
struct Donation {
  BufferId input = -1;
  BufferId output = -1;
};

/// A copy of `tensor` into `host` that is gone, because the tensor now lies in that part of the
/// host.
struct Alias {
  BufferId tensor = -1;
  BufferId host = -1;
};

/// What is stored and what is computed together. In a finished plan, every load and store has one
/// coordinate: the element's position in its buffer.
struct Plan {
  /// Some may be unused.
  std::vector<Buffer> buffers;
  std::vector<BufferId> inputs;
  /// Distinct buffers, each written by kernels.
  std::vector<BufferId> outputs;
  std::vector<Donation> donations;
  /// In the order in which they were made, donations included.
  std::vector<Alias> aliases;
  std::vector<runtime::VirtualTensor> virtual_tensors;
  std::vector<Requirement> requirements;
  /// The kernels that fill `Storage::prepared` buffers. They use no symbols.
  std::vector<Kernel> preparation;
  std::vector<Step> steps;
  /// Whether plans for other sizes should get the same packed weights.
  bool shares_weights = false;

  BufferId add(Buffer buffer) {
    buffers.push_back(std::move(buffer));
    return static_cast<BufferId>(buffers.size()) - 1;
  }
};

/// The stages of the steps, in order.
std::vector<Stage*> stages_of(Plan& plan);
std::vector<const Stage*> stages_of(const Plan& plan);
/// The plans of a step's branches or body.
std::vector<Plan*> nested_plans(const Step& step);

std::string to_string(const Plan& plan);

/// Whether the stage would give the kernel too many elementary functions. Each takes dozens of
/// instructions, and the time to compile them grows faster than their number.
bool would_overfill(const Kernel& kernel, const Stage& stage);

}  // namespace sessile::plan
