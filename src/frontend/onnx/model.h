#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

// The messages of an ONNX file, as far as the importer reads them. All text points into the file.

namespace sessile::onnx {

/// How deep graphs may nest in attributes, and functions in calls.
inline constexpr int kDeepestNesting = 64;

struct TensorMessage {
  std::string_view name;
  int data_type = 0;
  std::vector<int64_t> dimensions;
  std::optional<std::string_view> raw_data;
  bool is_external = false;
  std::map<std::string_view, std::string_view> external_data;
  /// The whole message, whose typed fields are decoded only if the tensor is used.
  std::string_view bytes;
};

struct GraphMessage;

struct Attribute {
  enum class Kind : uint8_t { other, real, integer, text, tensor, graph, reals, integers, texts };

  std::string_view name;
  Kind kind = Kind::other;
  /// Inside a function: the attribute of the call that this one stands for.
  std::string_view reference;
  float real = 0;
  int64_t integer = 0;
  std::string_view text;
  std::vector<float> reals;
  std::vector<int64_t> integers;
  std::vector<std::string_view> texts;
  std::shared_ptr<const TensorMessage> tensor;
  std::shared_ptr<const GraphMessage> graph;
};

struct NodeMessage {
  std::string_view name;
  std::string_view domain;  ///< Empty for the standard operators.
  std::string_view type;
  std::string_view overload;
  std::vector<std::string_view> inputs;
  std::vector<std::string_view> outputs;
  std::vector<Attribute> attributes;
  /// The names that its graphs read from outside.
  std::vector<std::string_view> captures;
};

struct Dimension {
  int64_t size = -1;  ///< Negative if it is open.
  std::string_view name;
};

struct ValueInfo {
  std::string_view name;
  bool is_tensor = false;
  bool is_sequence = false;
  int data_type = 0;  ///< A sequence has that of its tensors.
  std::optional<std::vector<Dimension>> shape;
};

struct GraphMessage {
  std::string_view name;
  std::string_view description;
  /// Each comes after those that it reads, whatever their order in the file.
  std::vector<NodeMessage> nodes;
  std::vector<TensorMessage> initializers;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
};

struct Function {
  std::string_view name;
  std::string_view domain;
  std::string_view overload;
  int64_t opset = 0;  ///< Of the standard operators, or zero if none is named.
  GraphMessage body;
  std::vector<Attribute> defaults;
};

struct Model {
  int64_t opset = 0;
  GraphMessage graph;
  std::vector<Function> functions;
  std::string_view producer;
  std::string_view domain;
  std::string_view description;
  int64_t version = INT64_MAX;
  std::map<std::string_view, std::string_view> properties;
};

Model parse_model(std::string_view bytes);
TensorMessage parse_tensor_file(std::string_view bytes);
/// The bits of each element in a tensor's typed fields.
std::vector<uint64_t> parse_elements(const TensorMessage& tensor);

}  // namespace sessile::onnx
