#include "frontend/hlo/mlir_syntax.h"

#include <charconv>

#include "frontend/hlo/literals.h"

namespace sessile::hlo::mlir {
namespace {

using Kind = Attribute::Kind;

Type read_tensor_type(Scanner& scanner) {
  scanner.expect("<");
  Type shaped;
  const bool is_unranked = scanner.accept("*x");
  while (scanner.sees_digit() || scanner.sees("?")) {
    add_dimension(scanner, shaped, scanner.accept("?") ? Type::kOpen : scanner.integer());
    scanner.expect("x");
  }
  Type type = read_type(scanner);
  if (scanner.accept(",")) read_attribute(scanner);
  scanner.expect(">");
  type.shape = std::move(shaped.shape);
  return is_unranked ? Type{.kind = Type::Kind::unsupported, .name = "tensor<*>"} : type;
}

/// The type comes after the elements, so they are read second.
Attribute read_dense(Scanner& scanner) {
  Scanner elements = scanner;
  scanner.skip_brackets();
  scanner.expect(":");
  const Type type = read_type(scanner);
  if (type.kind != Type::Kind::tensor) return {.kind = Kind::tensor, .type = type};
  elements.expect("<");
  Attribute dense =
      elements.sees("\"") ? read_bytes(elements, type) : read_elements(elements, type, "[]");
  elements.expect(">");
  return dense;
}

Attribute read_list(Scanner& scanner, std::string_view closing) {
  Attribute list{Kind::list};
  scanner.list(closing, [&] { list.items.push_back(read_attribute(scanner)); });
  return list;
}

/// After the `#`. Those of other dialects say nothing about results.
Attribute read_dialect_attribute(Scanner& scanner) {
  const std::string_view name = scanner.word();
  if (!scanner.sees("<")) return Attribute::of(name);
  const std::string_view dialect = name.substr(0, name.find('.'));
  const std::string_view kind = name.substr(std::min(dialect.size() + 1, name.size()));
  const bool is_ours = dialect == "stablehlo" || dialect == "mhlo" || dialect == "chlo";
  if (!is_ours ||
      !(kind.empty() || kind == "conv" || kind == "dot" || kind == "gather" || kind == "scatter")) {
    scanner.skip_brackets();
    return Attribute::of(name);
  }
  scanner.expect("<");
  if (kind != "conv" && !kind.empty()) return read_pairs(scanner, ">");
  if (kind.empty()) scanner.word("the name of an enumeration");
  Attribute value = kind.empty() ? Attribute::of(scanner.word()) : read_convolution_labels(scanner);
  scanner.expect(">");
  return value;
}

Attribute read_number(Scanner& scanner, bool may_be_typed) {
  const std::string_view text = scanner.number();
  int64_t value = 0;
  const auto [end, fault] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (may_be_typed && scanner.accept(":")) read_type(scanner);
  return fault == std::errc() && end == text.data() + text.size() ? Attribute::of(value)
                                                                  : Attribute::of(text);
}

}  // namespace

Type read_type(Scanner& scanner) {
  const Scanner::Level level(scanner);
  const bool is_of_dialect = scanner.accept("!");
  const std::string_view name = scanner.word("a type");
  if (is_of_dialect && name.ends_with(".token")) return {Type::Kind::token};
  if (name == "tensor") return read_tensor_type(scanner);
  if (name == "tuple") {
    Type tuple{Type::Kind::tuple};
    scanner.expect("<");
    scanner.list(">", [&] { tuple.parts.push_back(read_type(scanner)); });
    return tuple;
  }
  if (name == "complex" && scanner.accept("<f32>")) return scalar_type("c64");
  if (name == "complex" && scanner.accept("<f64>")) return scalar_type("c128");
  if (scanner.sees("<")) scanner.skip_brackets();
  return scalar_type(name);
}

std::vector<Type> read_types(Scanner& scanner) {
  if (!scanner.accept("(")) return {read_type(scanner)};
  std::vector<Type> types;
  scanner.list(")", [&] {
    types.push_back(read_type(scanner));
    if (scanner.accept("{")) read_pairs(scanner, "}");
  });
  return types;
}

Attribute read_attribute(Scanner& scanner, bool may_be_typed) {
  const Scanner::Level level(scanner);
  if (scanner.accept("[")) return read_list(scanner, "]");
  if (scanner.accept("{")) return read_pairs(scanner, "}");
  if (scanner.accept("<")) return read_pairs(scanner, ">");
  if (scanner.accept("#")) return read_dialect_attribute(scanner);
  if (scanner.accept("@")) return Attribute::of(read_symbol(scanner));
  if (scanner.sees("\"")) return Attribute::of(scanner.string());
  if (scanner.sees_digit() || scanner.sees("-")) return read_number(scanner, may_be_typed);
  if (scanner.accept_word("dense")) return read_dense(scanner);
  if (scanner.accept_word("dense_resource"))
    scanner.fail("constants in a dense_resource are not supported: print their elements in place");
  if (scanner.accept_word("true")) return Attribute::of(1);
  if (scanner.accept_word("false")) return Attribute::of(int64_t{0});
  if (scanner.accept_word("array")) {
    scanner.expect("<");
    read_type(scanner);
    scanner.accept(":");
    return read_list(scanner, ">");
  }
  if (scanner.sees("(") || scanner.sees("!")) {
    read_types(scanner);
    if (scanner.accept("->")) read_types(scanner);
    return {};
  }
  const std::string_view word = scanner.word("an attribute");
  if (scanner.sees("<") || word == "loc") scanner.skip_brackets();
  return Attribute::of(word);
}

Attribute read_pairs(Scanner& scanner, std::string_view closing) {
  Attribute pairs{Kind::dictionary};
  scanner.list(closing, [&] {
    const std::string_view key =
        scanner.sees("\"") ? scanner.string() : scanner.word("the name of an attribute");
    pairs.items.push_back(scanner.accept("=") ? read_attribute(scanner) : Attribute::of(1));
    pairs.items.back().key = key;
  });
  return pairs;
}

std::string read_symbol(Scanner& scanner) {
  return std::string(scanner.sees("\"") ? scanner.string() : scanner.word());
}

Attribute read_convolution_labels(Scanner& scanner) {
  Attribute labels{Kind::list};
  for (const std::string_view before : {"", "x", "->"}) {
    if (!before.empty()) scanner.expect(before);
    std::string& word = labels.items.emplace_back().word;
    scanner.expect("[");
    scanner.list("]", [&] { word += scanner.word("a dimension's label"); });
  }
  return labels;
}

void skip_location(Scanner& scanner) {
  if (scanner.accept_word("loc")) scanner.skip_brackets();
}

}  // namespace sessile::hlo::mlir
