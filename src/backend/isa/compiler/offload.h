#pragma once

// A model as programs for an accelerator, with graphs for the host between them.

#include <string>
#include <variant>
#include <vector>

#include "backend/isa/compiler/partition.h"
#include "backend/isa/simulator.h"

namespace sessile::isa {

inline constexpr int64_t kDefaultBudget = 200'000;

struct Offload {
  /// A tensor that passes between stages.
  struct Slot {
    std::string name;
    graph::TensorType type;
    /// In the accelerator's main memory, if a program reads or writes it.
    std::optional<int64_t> address;
    bool is_constant = false;
    /// Whether it is padded, or in another order than the tensor that it is named after.
    bool is_rearranged = false;
    /// A constant's elements, unless `preparation` computes them.
    Tensor value;
  };

  /// A loop or a branch that the host steers, as `graph::While` and `graph::If` describe them.
  struct Control {
    /// A loop's body, or the two sides of a branch.
    std::vector<Offload> bodies;
    int carried = 0;
    std::vector<graph::TensorType> results;
  };

  /// One kernel of a program, which ends with a probe of its number.
  struct Layer {
    std::vector<std::string> origins;
    /// Of its products.
    int64_t flops = 0;
    /// By buffer, up to the last row that it uses.
    std::vector<int64_t> bytes;
  };

  struct Stage {
    std::variant<graph::Graph, Program, Control> work;
    /// Positions in `slots`. A result of control flow that nothing reads has -1.
    std::vector<int> inputs;
    std::vector<int> outputs;
    /// What a program does in one run.
    Counts counts;
    std::vector<Layer> layers;
  };

  struct HostOperation {
    std::string operation;
    std::string origin;
    std::string reason;
  };

  std::vector<Slot> slots;
  std::vector<int> inputs;
  std::vector<int> outputs;
  /// A graph with no inputs, which runs once.
  Stage preparation;
  std::vector<Stage> stages;
  /// Bodies share the same main memory.
  int64_t memory_bytes = 0;
  std::vector<HostOperation> host_operations;
};

/// The graph's inputs must have fixed shapes. Every program has been run without data, to check its
/// bounds, its constraints, and that each read finds the value that it is meant to.
Offload offload(const graph::Graph& graph, const Repertoire& repertoire, Simulator& simulator,
                int64_t budget, const Progress& progress);

}  // namespace sessile::isa
