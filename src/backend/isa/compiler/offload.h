#pragma once

// A model as programs for an accelerator, with graphs for the host between them.

#include <string>
#include <variant>
#include <vector>

#include "backend/isa/compiler/select/repertoire.h"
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

  struct Stage {
    std::variant<graph::Graph, Program> work;
    /// Positions in `slots`.
    std::vector<int> inputs;
    std::vector<int> outputs;
    /// What a program does in one run: its products' operations, and the source's operators.
    Counts counts;
    int64_t flops = 0;
    std::vector<std::string> origins;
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
  int64_t memory_bytes = 0;
  std::vector<HostOperation> host_operations;
};

/// The graph's inputs must have fixed shapes. Every program has been run without data, to check its
/// bounds, its constraints, and that each read finds the value that it is meant to.
Offload offload(const graph::Graph& graph, const Repertoire& repertoire, Simulator& simulator,
                int64_t budget);

}  // namespace sessile::isa
