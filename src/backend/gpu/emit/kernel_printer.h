#pragma once

#include <fmt/format.h>

#include <functional>
#include <string>
#include <vector>

#include "backend/gpu/emit/facts.h"

namespace sessile::gpu {

/// Prints the body of a kernel in what CUDA C++ and OpenCL C have in common, and asks a dialect for
/// the rest.
///
/// A vector is an array with constant subscripts, which the compiler keeps in registers. Literals,
/// broadcasts and shuffles only give names to lanes.
class KernelPrinter {
 public:
  virtual ~KernelPrinter() = default;

 protected:
  using Value = loop::Value;

  /// How the body uses the argument named `bufferN`. One that it does not use has bytes.
  struct Buffer {
    std::string_view type;
    bool is_written = false;
  };

  struct Body {
    /// It also expects the scalars as `sizeN`.
    std::string text;
    std::vector<Buffer> buffers;
    /// Whether it calls `report_fault(fault, launch, index, extent)`.
    bool may_fault = false;
    bool is_product = false;
  };

  explicit KernelPrinter(const loop::Function& function);

  /// Call it once.
  Body print_body();
  /// Kernels have equal names if they have equal definitions.
  std::string kernel_name(const Body& body, std::string_view definition) const;

  /// Prints `task` and the opcodes that only GPUs have.
  virtual void print_collective(Value value) = 0;
  virtual std::string_view type_name(ElementType type) const { return name_of(type); }
  virtual std::string pointer_type(Value value) const = 0;
  /// These two move a vector in aligned words. Each gives one statement.
  virtual std::string load_words(Value vector, Value pointer, int64_t bytes) = 0;
  virtual std::string store_words(Value vector, Value pointer, int64_t bytes) = 0;
  /// A statement that sets every lane of a variable.
  virtual std::string fill(Value variable, std::string_view text) = 0;

  /// As C converts. A narrow float is made from its bits.
  virtual std::string converted(ElementType type, std::string_view text) = 0;
  virtual std::string reinterpreted(ElementType type, ElementType from, std::string_view text) = 0;
  virtual std::string saturated(ElementType integer, std::string_view text) = 0;
  /// These two go from a narrow float to float32 and back.
  virtual std::string widened(ElementType narrow, std::string_view text) = 0;
  virtual std::string narrowed(ElementType narrow, std::string_view text) = 0;
  /// An operation that no operator of C performs, on operands that are not narrow floats.
  virtual std::string call(Operation operation, ElementType type,
                           const std::vector<std::string>& operands) = 0;

  /// The same where a cheaper one will do, or nothing if there is none.
  virtual std::string approximation(Operation /*operation*/,
                                    const std::vector<std::string>& /*operands*/) {
    return {};
  }
  /// Prints an instruction in a way of the dialect's own, if it has one.
  virtual bool print_packed(Value /*value*/) { return false; }

  template <typename... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    body_.text.append(2 * depth_, ' ');
    body_.text += fmt::format(format, std::forward<Arguments>(arguments)...);
    body_.text += '\n';
  }

  const loop::Function& function() const { return function_; }
  const loop::Instruction& at(Value value) const { return function_.instructions[value]; }
  const Fact& fact(Value value) const { return facts_[value]; }
  const std::vector<std::string>& lanes_of(Value value) const { return lanes_[value]; }
  const std::string& first(Value value) const { return lanes_[value][0]; }
  /// The lanes in braces.
  std::string listed(Value value) const;
  /// An int64 that is known to fit is held in 32 bits.
  ElementType held_type(Value value) const;
  std::string_view type_of(Value value) const { return type_name(held_type(value)); }
  std::string_view stored_type(ElementType type) const;
  /// Gives the value's lanes their names, and returns the declarator.
  std::string name(Value value, bool is_array);
  void set_lanes(Value value, std::vector<std::string> texts) { lanes_[value] = std::move(texts); }
  bool is_uniform(Value value) const;
  int64_t word_bytes(const loop::Instruction& access, Value mask) const;
  std::string condition_text(Value mask, int lane) const;
  void define(Value value, const std::function<std::string(int)>& lane_text);
  /// A lane of an operation, in float32 if its result is a narrow float.
  std::string unrounded_text(Value value, int lane);

 private:
  void print(const loop::Block& block);
  void print(Value value);
  void print_write(Value variable, Value source);
  void print_load(Value value);
  void print_store(Value value);
  std::string element_text(const loop::Instruction& access, int lane) const;
  std::string literal_text(const Literal& literal);
  std::string operation_text(Value value, int lane);
  std::string arithmetic_text(Value value, const std::vector<std::string>& texts);

  const loop::Function& function_;
  std::vector<Fact> facts_;
  std::vector<std::vector<std::string>> lanes_;
  Body body_;
  size_t depth_ = 0;
};

}  // namespace sessile::gpu
