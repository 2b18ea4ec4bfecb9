#pragma once

// An output that extends a donated input, as Concat or GroupQueryAttention extends a cache, becomes
// an update of a tensor with room to spare. The planner then sees an ordinary donation.

#include "graph/graph.h"
#include "plan/ir/plan.h"

namespace sessile::driver {

struct Extended {
  /// It has one more parameter for each extension, which is its input with all its room.
  graph::Graph graph;
  std::vector<runtime::Extension> extensions;
  std::vector<int> donated;
};

/// Nothing if no output extends a donated input.
std::optional<Extended> with_room(const graph::Graph& graph, const std::vector<int>& donated);

/// Whether the planner put every extended output in its input's place.
bool is_in_place(const plan::Plan& plan, const Extended& extended);

/// Takes the added parameters out again.
void add_extensions(runtime::Program& program, const std::vector<runtime::Extension>& extensions);

/// If a cache grows, the graph for runs in which a size that is broadcast against its length, as a
/// mask's is, equals that. Other runs are refused for their shapes.
std::optional<graph::Graph> with_agreeing_lengths(const graph::Graph& graph,
                                                  const std::vector<int>& donated);

}  // namespace sessile::driver
