#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace sessile::onnx {

/// Sizes, by input name, for dimensions that the model leaves open.
using FixedShapes = std::map<std::string, std::vector<int64_t>>;

struct Request {
  FixedShapes shapes;
  /// The names of weights that become the graph's last parameters, to be differentiated by.
  std::vector<std::string> lifted;
  /// Names of open dimensions whose uses are not one dimension after all.
  std::set<std::string, std::less<>> unshared;
  /// Asks for one variant, by the answers to the questions on the way to it.
  std::optional<std::vector<bool>> route;
};

/// Which of a model's variants a graph holds. A run that needs another fails.
enum class Coverage : uint8_t {
  all,
  /// Up to the limit, and then those with the usual answers.
  usual,
  one,
  /// None: its one output answers the question that follows the route.
  question,
};

struct Imported {
  /// Its constants keep the files mapped for as long as they live.
  graph::Graph graph;
  std::map<std::string, Tensor> lifted;
  /// The files of external data that were read, from the model's folder.
  std::vector<std::string> external_files;
  /// A hash of the operators and their wiring, without weights. Tuning records hold it, so it must
  /// not change.
  uint64_t structure = 0;
  /// For each input or output whose bytes hold a small type, that type's name.
  std::map<std::string, std::string> encodings;
  /// The weights that are also inputs.
  std::vector<std::string> defaults;
  Coverage coverage = Coverage::all;
};

Imported import_file(const std::filesystem::path& path, const Request& request = {});
/// Takes a serialised ModelProto, which cannot have external data.
Imported import_bytes(std::string bytes, const Request& request = {});

/// A title for each family of operators that can be imported, and their names.
using Families = std::vector<std::pair<std::string, std::vector<std::string>>>;
Families supported_operators();

}  // namespace sessile::onnx
