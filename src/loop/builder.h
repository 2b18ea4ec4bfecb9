#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "loop/function.h"

namespace sessile::loop {

/// Appends instructions to a function. A pure instruction is folded if its operands are literals,
/// shared with an equal one, and placed in the outermost block that has its operands.
class Builder {
 public:
  Builder();

  Value literal(Literal value, int lanes = 1);
  Value integer(int64_t value) { return literal(Literal::from_integer(ElementType::int64, value)); }
  /// A literal of the same type and lanes as `model`.
  Value like(Value model, double value);
  Value buffer(int number, ElementType element);
  Value scalar(int number);
  Value task();
  Value scratch(Value bytes, ElementType element);
  Value lane_index(ElementType element, int lanes);
  /// Returns a value that already has these lanes as it is.
  Value broadcast(Value value, int lanes);
  Value shuffle(Value first, Value second, std::vector<int> selection);
  /// Scalar operands are broadcast to the lanes of the others.
  Value apply(Operation operation, std::vector<Value> operands);
  /// `Operation::cast` or `Operation::bit_cast`.
  Value convert(Operation operation, Value value, ElementType element);
  Value offset(Value pointer, Value elements);

  Value add(Value left, Value right) { return apply(Operation::add, {left, right}); }
  Value subtract(Value left, Value right) { return apply(Operation::subtract, {left, right}); }
  Value multiply(Value left, Value right) { return apply(Operation::multiply, {left, right}); }
  Value less(Value left, Value right) { return apply(Operation::less, {left, right}); }
  Value select(Value condition, Value inside, Value outside) {
    return apply(Operation::select, {condition, inside, outside});
  }
  Value cast(Value value, ElementType element) { return convert(Operation::cast, value, element); }
  /// The conjunction of two masks, either of which may be `kNoValue`.
  Value both(Value left, Value right);

  Value load(Value pointer, int lanes, Value mask = kNoValue);
  void store(Value pointer, Value value, Value mask = kNoValue);
  /// Stores an aligned vector past the caches.
  void stream(Value pointer, Value value);
  Value gather(Value pointer, Value offsets, Value mask = kNoValue);
  void scatter(Value pointer, Value offsets, Value value, Value mask = kNoValue);
  void prefetch(Value pointer, int level);
  Value variable(Value initial);
  Value read(Value variable);
  void write(Value variable, Value value);
  void loop(Value begin, Value end, const std::function<void(Value)>& body, int unrolled = 0);
  void branch(Value condition, const std::function<void()>& body,
              const std::function<void()>& alternative = {});
  void fault(Value index, Value extent);

  /// Adds any instruction without blocks, as a pure one or at the current position.
  Value add_pure(Instruction instruction);
  Value append(Instruction instruction);

  const Instruction& operator[](Value value) const { return function_.instructions[value]; }
  Type type_of(Value value) const { return function_.instructions[value].type; }
  /// The value of an integer or boolean literal.
  std::optional<int64_t> constant_of(Value value) const;
  /// How many blocks enclose the value's definition.
  int depth_of(Value value) const { return depths_[value]; }

  /// The function, without the instructions that nothing needs.
  Function finish() &&;

 protected:
  /// Whether exponentials, sigmoids and error functions are marked as approximate.
  bool approximates_ = false;
  /// Whether pure instructions are marked as index arithmetic.
  bool makes_indices_ = false;

  void mark_as_index(Value value) { function_.instructions[value].is_index = true; }

 private:
  struct Scope {
    Block block;
    std::unordered_multimap<uint64_t, Value> pure;
  };

  Value create(Instruction instruction, int depth);
  Block nested(const std::function<void()>& body);
  Value access(Opcode opcode, Type type, std::vector<Value> operands, Value mask);
  std::pair<Value, int64_t> without_constant(Value value) const;
  /// These two give `kNoValue` if there is nothing simpler.
  Value simplified_arithmetic(Operation operation, Value left, Value right);
  Value simplified(Operation operation, ElementType result, const std::vector<Value>& operands);

  Function function_;
  std::vector<int> depths_;
  std::vector<Scope> scopes_;
};

}  // namespace sessile::loop
