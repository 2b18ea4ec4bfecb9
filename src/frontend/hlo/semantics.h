#pragma once

// The semantics of an accelerator's instruction: HLO with TAIDL's shorthands.

#include <optional>
#include <string_view>
#include <vector>

#include "frontend/hlo/module.h"
#include "graph/graph.h"

namespace sessile::hlo {

struct Semantics {
  /// A parameter or an output holds the same bytes as the text's. Reshapes and bit casts next to it
  /// are left out, so that it has the type in which it is computed with.
  graph::Graph graph;
  /// As the text states them.
  std::vector<Type> inputs;
  std::vector<Type> outputs;
  /// For the graph's inputs and then its outputs, whether each byte holds one code of 4 bits.
  std::vector<bool> has_halves;

  /// Whether its one output is the bytes of its one input.
  bool is_verbatim() const;
};

/// These raise `Error`, with the line. The first checks only syntax and the names of operations.
void check_semantics(std::string_view text);
Semantics import_semantics(std::string_view text);

/// The type that HLO spells so, such as "bf16".
std::optional<Type> element_type_named(std::string_view name);

}  // namespace sessile::hlo
