#include "frontend/onnx/model.h"

#include <protozero/pbf_reader.hpp>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "frontend/onnx/storage.h"

namespace sessile::onnx {
namespace {

using protozero::pbf_wire_type;
using Reader = protozero::pbf_reader;

// A field's number with its wire type, so that a field of the wrong type is skipped.
constexpr uint32_t varint(uint32_t field) { return tag_and_type(field, pbf_wire_type::varint); }
constexpr uint32_t fixed32(uint32_t field) { return tag_and_type(field, pbf_wire_type::fixed32); }
constexpr uint32_t fixed64(uint32_t field) { return tag_and_type(field, pbf_wire_type::fixed64); }
constexpr uint32_t block(uint32_t field) {
  return tag_and_type(field, pbf_wire_type::length_delimited);
}

std::string_view text(Reader& reader) {
  const protozero::data_view view = reader.get_view();
  return {view.data(), view.size()};
}

std::string_view domain(Reader& reader) {
  const std::string_view name = text(reader);
  return name == "ai.onnx" ? "" : name;
}

/// Calls `read(reader, field)` for each field, and skips those for which it returns false.
template <typename Read>
void read_fields(std::string_view bytes, const Read& read) {
  for (Reader reader(bytes.data(), bytes.size()); reader.next();) {
    if (!read(reader, reader.tag_and_type())) reader.skip();
  }
}

/// Calls `read` with the bytes of each nested message in one field.
template <typename Read>
void read_blocks(std::string_view bytes, uint32_t number, const Read& read) {
  read_fields(bytes, [&](Reader& reader, uint32_t field) {
    if (field == block(number)) read(text(reader));
    return field == block(number);
  });
}

template <typename Element, typename Range>
void append(std::vector<Element>& list, const Range& range) {
  for (const auto element : range) list.push_back(element);
}

/// Sets `opset` if the entry is that of the standard operators.
void parse_opset(std::string_view bytes, int64_t& opset) {
  std::string_view name;
  int64_t version = 0;
  read_fields(bytes, [&](Reader& reader, uint32_t field) {
    if (field == block(1)) name = domain(reader);
    if (field == varint(2)) version = reader.get_int64();
    return field == block(1) || field == varint(2);
  });
  if (name.empty()) opset = version;
}

void parse_entry(std::string_view bytes, std::map<std::string_view, std::string_view>& entries) {
  std::string_view key;
  read_blocks(bytes, 1, [&](std::string_view found) { key = found; });
  read_blocks(bytes, 2, [&](std::string_view value) { entries[key] = value; });
}

TensorMessage parse_tensor(std::string_view bytes) {
  TensorMessage tensor;
  tensor.bytes = bytes;
  read_fields(bytes, [&](Reader& reader, uint32_t field) {
    switch (field) {
      case varint(1):
        tensor.dimensions.push_back(reader.get_int64());
        break;
      case block(1):
        append(tensor.dimensions, reader.get_packed_int64());
        break;
      case varint(2):
        tensor.data_type = reader.get_int32();
        break;
      case block(8):
        tensor.name = text(reader);
        break;
      case block(9):
        tensor.raw_data = text(reader);
        break;
      case block(13):
        parse_entry(text(reader), tensor.external_data);
        break;
      case varint(14):
        tensor.is_external = reader.get_int32() == 1;
        break;
      default:
        return false;
    }
    return true;
  });
  return tensor;
}

Dimension parse_dimension(std::string_view bytes) {
  Dimension dimension;
  read_fields(bytes, [&](Reader& reader, uint32_t field) {
    if (field == varint(1)) dimension.size = reader.get_int64();
    if (field == block(2)) dimension.name = text(reader);
    return field == varint(1) || field == block(2);
  });
  return dimension;
}

ValueInfo parse_value_info(std::string_view bytes) {
  ValueInfo info;
  const auto read_tensor_type = [&](Reader& reader, uint32_t field) {
    if (field == varint(1)) info.data_type = reader.get_int32();
    if (field == block(2)) {
      auto& shape = info.shape.emplace();
      read_blocks(text(reader), 1,
                  [&](std::string_view entry) { shape.push_back(parse_dimension(entry)); });
    }
    return field == varint(1) || field == block(2);
  };
  read_blocks(bytes, 1, [&](std::string_view name) { info.name = name; });
  read_blocks(bytes, 2, [&](std::string_view type) {
    read_blocks(type, 1, [&](std::string_view tensor_type) {
      info.is_tensor = true;
      read_fields(tensor_type, read_tensor_type);
    });
    read_blocks(type, 4, [&](std::string_view sequence_type) {
      info.is_sequence = true;
      read_blocks(sequence_type, 1, [&](std::string_view element) {
        read_blocks(element, 1,
                    [&](std::string_view each) { read_fields(each, read_tensor_type); });
      });
      info.shape.reset();
    });
  });
  return info;
}

GraphMessage parse_graph(std::string_view bytes, int depth);

Attribute parse_attribute(std::string_view bytes, int depth) {
  Attribute attribute;
  read_fields(bytes, [&](Reader& reader, uint32_t field) {
    switch (field) {
      case block(1):
        attribute.name = text(reader);
        break;
      case fixed32(2):
        attribute.real = reader.get_float();
        break;
      case varint(3):
        attribute.integer = reader.get_int64();
        break;
      case block(4):
        attribute.text = text(reader);
        break;
      case block(5):
        attribute.tensor = std::make_shared<TensorMessage>(parse_tensor(text(reader)));
        break;
      case block(6):
        attribute.graph = std::make_shared<GraphMessage>(parse_graph(text(reader), depth + 1));
        break;
      case fixed32(7):
        attribute.reals.push_back(reader.get_float());
        break;
      case block(7):
        append(attribute.reals, reader.get_packed_float());
        break;
      case varint(8):
        attribute.integers.push_back(reader.get_int64());
        break;
      case block(8):
        append(attribute.integers, reader.get_packed_int64());
        break;
      case block(9):
        attribute.texts.push_back(text(reader));
        break;
      case varint(20): {
        const uint32_t kind = reader.get_uint32();
        if (kind <= static_cast<uint32_t>(Attribute::Kind::texts)) {
          attribute.kind = static_cast<Attribute::Kind>(kind);
        }
        break;
      }
      case block(21):
        attribute.reference = text(reader);
        break;
      default:
        return false;
    }
    return true;
  });
  return attribute;
}

void collect_captures(const GraphMessage& graph, std::set<std::string_view>& captures) {
  std::set<std::string_view> known = {""};
  for (const ValueInfo& input : graph.inputs) known.insert(input.name);
  for (const TensorMessage& initializer : graph.initializers) known.insert(initializer.name);
  const auto read = [&](std::string_view name) {
    if (!known.contains(name)) captures.insert(name);
  };
  for (const NodeMessage& node : graph.nodes) {
    for (const std::string_view name : node.inputs) read(name);
    for (const std::string_view name : node.captures) read(name);
    known.insert(node.outputs.begin(), node.outputs.end());
  }
  for (const ValueInfo& output : graph.outputs) read(output.name);
}

NodeMessage parse_node(std::string_view bytes, int depth) {
  NodeMessage node;
  read_fields(bytes, [&](Reader& reader, uint32_t field) {
    switch (field) {
      case block(1):
        node.inputs.push_back(text(reader));
        break;
      case block(2):
        node.outputs.push_back(text(reader));
        break;
      case block(3):
        node.name = text(reader);
        break;
      case block(4):
        node.type = text(reader);
        break;
      case block(5):
        node.attributes.push_back(parse_attribute(text(reader), depth));
        break;
      case block(7):
        node.domain = domain(reader);
        break;
      case block(8):
        node.overload = text(reader);
        break;
      default:
        return false;
    }
    return true;
  });
  std::set<std::string_view> captures;
  for (const Attribute& attribute : node.attributes) {
    if (attribute.graph) collect_captures(*attribute.graph, captures);
  }
  node.captures.assign(captures.begin(), captures.end());
  return node;
}

/// Graph editors leave nodes out of order, and other runtimes accept that. An order that is
/// already right is kept.
void sort_nodes(std::vector<NodeMessage>& nodes) {
  std::unordered_map<std::string_view, size_t> producers;
  for (size_t position = 0; position < nodes.size(); ++position) {
    for (const std::string_view name : nodes[position].outputs) {
      if (!name.empty() && !producers.emplace(name, position).second) {
        fail("the value \"{}\" is the output of two nodes", name);
      }
    }
  }
  enum class State : uint8_t { waiting, open, placed };
  std::vector<State> states(nodes.size(), State::waiting);
  std::vector<NodeMessage> sorted;
  std::vector<std::pair<size_t, size_t>> path;  // Nodes, and how many of their reads are placed.
  for (size_t root = 0; root < nodes.size(); ++root) {
    if (states[root] == State::waiting) path.emplace_back(root, 0);
    while (!path.empty()) {
      const size_t position = path.back().first;
      const size_t read = path.back().second++;
      NodeMessage& node = nodes[position];
      states[position] = State::open;
      if (read == node.inputs.size() + node.captures.size()) {
        states[position] = State::placed;
        sorted.push_back(std::move(node));
        path.pop_back();
        continue;
      }
      const auto producer = producers.find(
          read < node.inputs.size() ? node.inputs[read] : node.captures[read - node.inputs.size()]);
      if (producer == producers.end() || states[producer->second] == State::placed) continue;
      if (states[producer->second] == State::open) {
        fail("the value \"{}\" depends on itself", producer->first);
      }
      path.emplace_back(producer->second, 0);
    }
  }
  nodes = std::move(sorted);
}

GraphMessage parse_graph(std::string_view bytes, int depth) {
  if (depth > kDeepestNesting)
    fail("graphs are nested deeper than the limit of {}", kDeepestNesting);
  GraphMessage graph;
  read_fields(bytes, [&](Reader& reader, uint32_t field) {
    switch (field) {
      case block(1):
        graph.nodes.push_back(parse_node(text(reader), depth));
        break;
      case block(5):
        graph.initializers.push_back(parse_tensor(text(reader)));
        break;
      case block(11):
        graph.inputs.push_back(parse_value_info(text(reader)));
        break;
      case block(12):
        graph.outputs.push_back(parse_value_info(text(reader)));
        break;
      case block(15):
        fail("sparse initializers are not supported");
      default:
        return false;
    }
    return true;
  });
  sort_nodes(graph.nodes);
  return graph;
}

Function parse_function(std::string_view bytes) {
  Function function;
  read_fields(bytes, [&](Reader& reader, uint32_t field) {
    switch (field) {
      case block(1):
        function.name = text(reader);
        break;
      case block(4):
        function.body.inputs.emplace_back().name = text(reader);
        break;
      case block(5):
        function.body.outputs.emplace_back().name = text(reader);
        break;
      case block(7):
        function.body.nodes.push_back(parse_node(text(reader), 0));
        break;
      case block(9):
        parse_opset(text(reader), function.opset);
        break;
      case block(10):
        function.domain = domain(reader);
        break;
      case block(11):
        function.defaults.push_back(parse_attribute(text(reader), 0));
        break;
      case block(13):
        function.overload = text(reader);
        break;
      default:
        return false;
    }
    return true;
  });
  sort_nodes(function.body.nodes);
  return function;
}

}  // namespace

TensorMessage parse_tensor_file(std::string_view bytes) {
  refuse_pointer(bytes);
  try {
    return parse_tensor(bytes);
  } catch (const protozero::exception&) {
    fail("not an ONNX tensor, or one that is cut off");
  }
}

Model parse_model(std::string_view bytes) {
  refuse_pointer(bytes);
  Model model;
  bool has_graph = false;
  bool has_opsets = false;
  try {
    read_fields(bytes, [&](Reader& reader, uint32_t field) {
      switch (field) {
        case block(2):
          model.producer = text(reader);
          break;
        case block(4):
          model.domain = text(reader);
          break;
        case varint(5):
          model.version = reader.get_int64();
          break;
        case block(6):
          model.description = text(reader);
          break;
        case block(7): {
          const std::string_view graph = text(reader);
          model.graph = parse_graph(graph, 0);
          read_blocks(graph, 2, [&](std::string_view name) { model.graph.name = name; });
          read_blocks(graph, 10, [&](std::string_view words) { model.graph.description = words; });
          has_graph = true;
          break;
        }
        case block(14):
          parse_entry(text(reader), model.properties);
          break;
        case block(8):
          parse_opset(text(reader), model.opset);
          has_opsets = true;
          break;
        case block(25):
          model.functions.push_back(parse_function(text(reader)));
          break;
        default:
          return false;
      }
      return true;
    });
  } catch (const protozero::end_of_buffer_exception&) {
    fail("not an ONNX model, or one that is cut off: it ends in the middle of a field");
  } catch (const protozero::exception&) {
    fail("not an ONNX model: it is not a Protocol Buffers message");
  }
  if (!has_graph || !has_opsets) {
    fail("not an ONNX model, or one that is cut off: it has no {}", has_graph ? "opset" : "graph");
  }
  return model;
}

std::vector<uint64_t> parse_elements(const TensorMessage& tensor) {
  std::vector<uint64_t> elements;
  try {
    read_fields(tensor.bytes, [&](Reader& reader, uint32_t field) {
      switch (field) {
        case fixed32(4):
          elements.push_back(reader.get_fixed32());
          break;
        case block(4):
          append(elements, reader.get_packed_fixed32());
          break;
        case fixed64(10):
          elements.push_back(reader.get_fixed64());
          break;
        case block(10):
          append(elements, reader.get_packed_fixed64());
          break;
        case varint(5):
        case varint(7):
        case varint(11):
          elements.push_back(reader.get_uint64());
          break;
        case block(5):
        case block(7):
        case block(11):
          append(elements, reader.get_packed_uint64());
          break;
        default:
          return false;
      }
      return true;
    });
  } catch (const protozero::exception&) {
    fail("its elements are damaged");
  }
  return elements;
}

}  // namespace sessile::onnx
