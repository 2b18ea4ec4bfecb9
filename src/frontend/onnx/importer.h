#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace sessile::onnx {

/// Sizes, by input name, for dimensions that the model leaves open.
using FixedShapes = std::map<std::string, std::vector<int64_t>>;

/// The graph's constants keep the file mapped for as long as they live.
graph::Graph import_file(const std::filesystem::path& path, const FixedShapes& shapes = {});
/// Takes a serialised ModelProto, which cannot have external data.
graph::Graph import_bytes(std::string bytes, const FixedShapes& shapes = {});

/// The names of the operators that can be imported, sorted.
std::vector<std::string> supported_operators();

}  // namespace sessile::onnx
