#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/hlo/module.h"
#include "graph/graph.h"

namespace sessile::hlo {

struct Request {
  /// By the name of an input, to fix its open dimensions.
  std::map<std::string, std::vector<int64_t>> shapes;
  /// Whether the program is meant for XLA, and so scatters as HLO does whatever its syntax.
  bool is_for_xla = false;
};

/// For inputs and outputs that the graph holds as bytes, the names of their own types.
using Encodings = std::map<std::string, std::string>;

struct Imported {
  graph::Graph graph;
  std::string name;
  /// The positions of the inputs that the text marks as donated.
  std::vector<int> donated;
  /// Those of the outputs whose last axis holds the parts of complex numbers.
  std::vector<int> complex;
  Encodings encodings;
};

/// Reads StableHLO or HLO, whichever the text is. Tuples among the inputs and outputs are
/// flattened.
Imported import_text(std::string_view text, const Request& request);

/// Raises one `Error` for all that the entry needs and Sessile lacks, or if it is past a limit.
void check_support(const Module& module);

std::vector<std::string> supported_operations();

}  // namespace sessile::hlo
