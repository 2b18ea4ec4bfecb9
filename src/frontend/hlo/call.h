#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "frontend/hlo/module.h"
#include "ops/value.h"

namespace sessile::hlo {

using ops::Value;
using Values = std::vector<Value>;
using Integers = std::vector<int64_t>;

/// A tensor, a tuple, or a token, which is neither.
struct Operand {
  Operand() = default;
  Operand(Value value) : tensor(std::move(value)) {}  // NOLINT(google-explicit-constructor)
  Operand(Value real, Value other) : tensor(std::move(real)), imaginary(std::move(other)) {}
  static Operand of_tuple(std::vector<Operand> parts);
  /// These two convert complex numbers from and to a last axis that holds their parts.
  static Operand of_pairs(const Value& pairs);
  Value pairs() const;

  Value tensor;
  /// Only of complex numbers, whose real parts are `tensor`.
  Value imaginary;
  std::shared_ptr<const std::vector<Operand>> tuple;
  /// Only of small types: see `codes.h`. The codes may be absent.
  const ops::SmallType* small = nullptr;
  Value codes;
};
using Operands = std::vector<Operand>;

Operands as_operands(const Values& values);
/// The tensors in them, depth first. Complex numbers give two.
Values tensors_of(const Operands& operands);
/// The reverse: `like`, with the next of `tensors` in the place of each of its own.
Operands with_tensors(const Operands& like, std::span<const Value>& tensors);

/// A computation, with the outer values that it reads.
struct Region {
  const Module* module = nullptr;
  const Computation* computation = nullptr;
  Operands captured;

  Operands run(ops::Builder& builder, const Operands& arguments) const;
  /// Applies a computation of scalars to each element of tensors that broadcast together.
  Values on_elements(const Values& arguments) const;
  /// The same region in a nested graph, which gets the tensors of `captured` as the next of these.
  Region nested(std::span<const Value>& tensors) const;
};

/// One instruction, as its translation sees it.
class Call {
 public:
  Call(const Module& module, const Instruction& instruction, ops::Builder& builder,
       Operands operands, std::vector<Region> regions, bool is_on_elements)
      : module_(module),
        instruction_(instruction),
        builder_(builder),
        operands_(std::move(operands)),
        regions_(std::move(regions)),
        is_on_elements_(is_on_elements) {}

  const Module& module() const { return module_; }
  int line() const { return instruction_.line; }
  ops::Builder& builder() const { return builder_; }
  /// Whether tensors stand in for the scalars that the instruction is written for.
  bool is_on_elements() const { return is_on_elements_; }

  /// The same instruction on other operands, and with other computations.
  Call with(Operands operands, std::vector<Region> regions = {}) const {
    return {module_,        instruction_, builder_, std::move(operands), std::move(regions),
            is_on_elements_};
  }

  int count() const { return static_cast<int>(operands_.size()); }
  void expect_count(int wanted) const;
  const Operands& operands() const { return operands_; }
  Value input(int position) const;
  /// Those from `begin` on, or so many of them.
  Values inputs(int begin = 0, int count = -1) const;
  int region_count() const { return static_cast<int>(regions_.size()); }
  const Region& region(int position) const;

  /// These are of the first result, as the text states it.
  const Type& result_type() const;
  ElementType result_element() const { return result_type().element; }
  Shape result_shape() const;

  const Attribute* find(std::string_view name) const;
  const Attribute& attribute(std::string_view name) const;
  int64_t integer(std::string_view name, std::optional<int64_t> otherwise = {}) const;
  double real(std::string_view name) const;
  std::string_view word(std::string_view name) const;
  /// Flattened, and empty if the attribute is left out.
  Integers integers(std::string_view name) const;
  /// Exactly `count` sizes or amounts. `otherwise` fills the list if it is left out.
  Integers sizes(std::string_view name, int count, int64_t least,
                 std::optional<int64_t> otherwise = {}) const;
  /// Distinct axes of a tensor of this rank.
  std::vector<int> axes(std::string_view name, int rank) const;
  int axis(std::string_view name, int rank) const;

 private:
  const Module& module_;
  const Instruction& instruction_;
  ops::Builder& builder_;
  Operands operands_;
  std::vector<Region> regions_;
  bool is_on_elements_;
};

inline constexpr int64_t kAnyAmount = -kLargestTensorElements;

/// The axes below `rank` that are not in the lists.
std::vector<int> other_axes(int rank, const std::vector<int>& first,
                            const std::vector<int>& second = {});

}  // namespace sessile::hlo
