#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "frontend/onnx/model.h"
#include "ops/small_types.h"
#include "ops/value.h"

namespace sessile::onnx {

using ops::Value;
class Scope;

/// What a name stands for: a tensor, a sequence, or nothing.
struct Operand {
  Operand() = default;
  Operand(Value value) : tensor(std::move(value)) {}  // NOLINT(google-explicit-constructor)
  static Operand of_sequence(std::vector<Value> elements);
  static Operand of_stack(Value elements);

  Value tensor;
  std::shared_ptr<const std::vector<Value>> sequence;
  /// Set if the tensor holds the bits of such a type, one element to a byte.
  const ops::SmallType* small = nullptr;
  /// An optional value with no element.
  bool is_absent = false;
  /// Whether it is a sequence whose length only a run knows, which the tensor holds along its first
  /// axis.
  bool is_stack = false;
};

using Operands = std::vector<Operand>;
/// Refuses any but plain tensors.
std::vector<Value> tensors_of(const Operands& operands);

using Attributes = std::map<std::string_view, const Attribute*>;

/// One node, as its operator's translation sees it. It notes what is read, so that an input or an
/// attribute that the translation doesn't know is refused rather than ignored.
class Call {
 public:
  Call(const NodeMessage& node, Scope& scope);

  const NodeMessage& node() const { return node_; }
  Scope& scope() const { return scope_; }
  ops::Builder& builder() const;
  int64_t opset() const;

  int input_count() const { return static_cast<int>(inputs_.size()); }
  Operand operand(int position);
  Value input(int position);
  /// Nothing if the input is left out.
  Value optional_input(int position);
  /// The same, but an input of a small type is converted to one that holds its values.
  Value decoded_input(int position);
  std::vector<Value> all_inputs();
  const std::vector<Value>& sequence_input(int position);
  /// An input that must be known when compiling, as it decides a rank, an axis or a mode.
  Tensor constant_input(int position, std::string_view name);
  std::vector<int64_t> constant_integers(int position, std::string_view name);
  int64_t constant_integer(int position, std::string_view name);
  /// The attribute in older opsets, and the constant input in newer ones.
  std::optional<std::vector<int64_t>> attribute_or_input(std::string_view name, int position);

  /// The same for axes of a tensor of this rank, which may also be a few that only a run knows.
  std::vector<int> axes(std::string_view name, int position, int rank);

  int output_count() const { return static_cast<int>(node_.outputs.size()); }
  bool wants_output(int position) const;

  const Attributes& attributes() const { return attributes_; }
  bool has(std::string_view name) const { return attributes_.contains(name); }
  /// For attributes that cannot change the result.
  void ignore(std::initializer_list<std::string_view> names);
  // Without a default, an attribute is required.
  int64_t integer(std::string_view name, std::optional<int64_t> otherwise = {});
  bool flag(std::string_view name, bool otherwise = false);
  double real(std::string_view name, std::optional<float> otherwise = {});
  std::string_view text(std::string_view name, std::optional<std::string_view> otherwise = {});
  std::vector<int64_t> integers(std::string_view name,
                                std::optional<std::vector<int64_t>> otherwise = {});
  Tensor float_list(std::string_view name);
  std::vector<std::string_view> texts(std::string_view name);
  Operand tensor_operand(std::string_view name);
  Tensor tensor(std::string_view name);
  const GraphMessage& graph(std::string_view name);
  /// The attribute "axis", made to lie in [0, rank).
  int axis(int rank, std::optional<int64_t> otherwise = {});
  ElementType type(std::string_view name, std::optional<ElementType> otherwise = {});

  /// What a text attribute selects. The first choice is the default.
  template <typename Choice>
  Choice choose(std::string_view name,
                std::initializer_list<std::pair<std::string_view, Choice>> choices) {
    const std::string_view found = text(name, choices.begin()->first);
    for (const auto& [spelling, choice] : choices) {
      if (spelling == found) return choice;
    }
    fail("{} \"{}\" is not supported", name, found);
  }

  /// What another operator makes of these inputs, with this node's attributes or with those given.
  Operands apply(std::string_view type, Operands inputs,
                 const std::optional<Attributes>& attributes = {});

  void refuse_unread() const;

 private:
  const Attribute& attribute(std::string_view name, Attribute::Kind kind);
  void upgrade();

  const NodeMessage& node_;
  Scope& scope_;
  Operands inputs_;
  Attributes attributes_;
  std::vector<bool> read_inputs_;
  std::set<const Attribute*> read_attributes_;
};

}  // namespace sessile::onnx
