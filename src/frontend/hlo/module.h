#pragma once

// A parsed program. StableHLO and HLO share it, under StableHLO's names for operations and their
// attributes.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/tensor.h"
#include "ops/small_types.h"

namespace sessile::hlo {

/// Of types, attributes, regions and calls.
inline constexpr int kDeepestNesting = 200;
/// With calls inlined.
inline constexpr int64_t kMostInstructions = 1'000'000;

struct Type {
  enum class Kind : uint8_t { tensor, tuple, token, unsupported };
  static constexpr int64_t kOpen = -1;

  Kind kind = Kind::tensor;
  ElementType element = ElementType::float32;
  std::vector<int64_t> shape;
  std::vector<Type> parts;
  /// Of a type that is not supported.
  std::string name;
  /// HLO's axes, from the innermost on. Only a bitcast depends on them.
  std::vector<int64_t> layout;
  /// Whether each element is a real and an imaginary part, which `element` then describes.
  bool is_complex = false;
  /// If set, `element` is the wider type that it is computed in.
  const ops::SmallType* small = nullptr;

  ElementType stored_element() const { return small != nullptr ? ElementType::uint8 : element; }
  int bits() const { return small != nullptr ? small->bits : 8 * size_of(element); }
};

struct Attribute {
  enum class Kind : uint8_t { word, integer, list, dictionary, tensor };

  static Attribute of(int64_t integer) { return {.kind = Kind::integer, .integer = integer}; }
  static Attribute of(std::string_view word) { return {.word = std::string(word)}; }
  static Attribute of(const std::vector<int64_t>& integers);
  const Attribute* find(std::string_view wanted) const;

  Kind kind = Kind::word;
  /// Its key in a dictionary.
  std::string key;
  /// A name, a string, or a number that is not an integer.
  std::string word;
  int64_t integer = 0;
  std::vector<Attribute> items;
  /// Has rank zero if one element fills the tensor, whose shape is then only in `type`. Complex
  /// elements add a last axis for their parts.
  Tensor tensor;
  Type type;
};

/// Values are numbered through each function, its regions included.
using ValueId = int;
struct Computation;

struct Instruction {
  /// Without "stablehlo.", "chlo." or "func.".
  std::string name;
  int line = 0;
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  /// Empty where the text leaves them to be inferred.
  std::vector<Type> types;
  std::map<std::string, Attribute, std::less<>> attributes;
  /// StableHLO writes its computations in place, and HLO names them.
  std::vector<Computation> regions;
  std::vector<std::string> callees;
  /// What HLO calls its result.
  std::string label;
};

struct Parameter {
  ValueId value = 0;
  std::string name;
  Type type;
  bool is_donated = false;
};

struct Computation {
  int line = 0;
  std::vector<Parameter> parameters;
  std::vector<Instruction> instructions;
  std::vector<ValueId> results;
  /// Only where a function states them.
  std::optional<std::vector<Type>> result_types;
  /// The values of enclosing computations that it reads.
  std::vector<ValueId> captures;
};

struct Module {
  std::string name;
  std::map<std::string, Computation, std::less<>> functions;
  std::string entry;
  /// A scatter's window may be partly out of range. XLA drops it all, and StableHLO that part.
  bool drops_whole_windows = false;
};

/// "float32[2, ?]"
std::string to_string(const Type& type);

/// These raise `Error`, with the line.
Module parse_stablehlo(std::string_view text);
Module parse_hlo(std::string_view text);

}  // namespace sessile::hlo
