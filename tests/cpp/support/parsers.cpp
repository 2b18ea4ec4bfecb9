#include "support/parsers.h"

#include "backend/isa/compiler/select/repertoire.h"
#include "driver/saving.h"
#include "frontend/hlo/importer.h"
#include "frontend/onnx/importer.h"
#include "frontend/tile/program.h"
#include "runtime/host/linker.h"
#include "runtime/saved/code.h"

namespace sessile::testing {
namespace {

/// Every input is a matrix, but for sizes.
void parse_notation(std::string_view text) {
  const tile::Program program{std::string(text)};
  std::vector<tile::Argument> arguments;
  for (const auto& [name, type, is_size] : program.inputs()) {
    arguments.push_back(is_size ? tile::Argument{{type.value_or(ElementType::int64), {}}, 2}
                                : tile::Argument{{type.value_or(ElementType::float32), {6, 6}}});
  }
  program.lower(arguments, true);
}

/// Lines for the cost, an update, a constraint and the regions' length, and then the semantics.
void parse_description(std::string_view text) {
  const auto line = [&] {
    const std::string_view first = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(first.size() + 1, text.size()));
    return std::string(first);
  };
  isa::Source::Operation operation{"only", "here", {"n"}, {"a", "b"}};
  operation.cost = line();
  operation.updates = {line()};
  operation.constraints = {line()};
  const std::string length = line();
  operation.inputs = {{"d0", {"@a.a"}, {length, "32"}, {"32", "1"}}};
  operation.outputs = {{"rows", {"@a.b"}, {length}}};
  operation.semantics = text;
  const isa::Description description(
      {"unit", {{"rows", {16}, {8}, "f32"}}, {{"s", 1}}, {operation}});
  const isa::Repertoire repertoire(description);
}

/// Checksums would stop nearly every mutation, so the bytes are also tried as each section.
void parse_saved(std::string_view bytes) {
  std::string file;
  runtime::Blobs weights;
  weights.add(Tensor::zeros(ElementType::uint8, {4096}));
  if (runtime::Container::has_magic(bytes)) {
    file = bytes;
  } else {
    const runtime::Sections sections = {{"graph 1", std::string(bytes)},
                                        {"code 1", std::string(bytes)}};
    write_container(sections, weights, [&](std::string_view part) { file += part; });
  }
  const auto container = runtime::Container::from_bytes(file);
  try {
    driver::graph_of(container);
  } catch (const Error&) {
    const std::optional<runtime::Code> code = find_code(container);
    if (!code) throw;
    runtime::link_objects(code->objects);
  }
}

}  // namespace

bool parse(std::string_view parser, std::string_view bytes) {
  try {
    if (parser == "onnx") {
      onnx::import_bytes(std::string(bytes));
    } else if (parser == "hlo" || parser == "stablehlo") {
      hlo::import_text(bytes, {});
    } else if (parser == "tile" || parser == "comprehensions") {
      parse_notation(bytes);
    } else if (parser == "taidl") {
      parse_description(bytes);
    } else {
      ensure(parser == "saved", "there is no such parser");
      parse_saved(bytes);
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace sessile::testing
