#pragma once

// The role of each attribute and register of one instruction.

#include <optional>
#include <vector>

#include "backend/isa/footprint.h"

namespace sessile::isa {

/// The instruction is well formed, but beyond the compiler.
struct Unusable {
  std::string reason;
};

/// An instruction that the compiler can use. Its variables are attributes and registers.
struct Usage {
  const Instruction* instruction = nullptr;
  int number = 0;
  /// Which of the described instruction's outputs it is used for.
  size_t result = 0;
  int later_outputs = 0;
  /// Those in the output's lengths, and those only in the inputs'.
  std::vector<int> output_sizes;
  std::vector<int> input_sizes;
  /// Those that only the semantics or the constraints see.
  std::vector<int> settings;
  Variables strides;
  Variables addresses;
  /// For each port, the variable that moves its first start, or -1.
  std::vector<int> address_of;
  /// For each port, the variable that moves it along a row, or -1.
  std::vector<int> lane_of;
  /// For each port, whether main memory holds two of its codes in a byte.
  std::vector<bool> is_packed;
  /// For each port, with the first start at zero.
  std::vector<Region> shapes;
  /// For each input, whether it must lie where the output does.
  std::vector<bool> is_tied;
  /// The registers whose values it relies on.
  std::vector<int> registers;
  /// Its largest sizes.
  Values sample;
  /// Nothing if it moves bytes of any type.
  std::optional<ElementType> result_type;

  int output_buffer() const { return instruction->outputs[0].buffer; }
  /// Whether the constraints hold that involve none of `unknown`.
  bool admits(const Values& values, const Variables& unknown) const;
  /// Sets the port's address variable so that the region starts there, if one does.
  bool point(size_t port, int64_t start, Values& values) const;
  /// Whether the port cannot simply start at any row.
  bool is_restricted(size_t port, Values values) const;
  /// Whether the port can lie so many units further along its rows.
  bool allows_lane(size_t port, int64_t lane, Values values) const;
};

/// The value of a variable for which a formula, linear in it, gives `target`.
std::optional<int64_t> solve(const Formula& formula, int variable, int64_t target, Values values);

/// As if the other outputs were inputs that it ignores, which need room and hold nothing after it.
Instruction with_one_output(const Instruction& instruction, size_t output);
/// `changing` has the registers that some instruction changes, and `settable` those that one
/// without regions does. Raises `Unusable`.
Usage classify(const Description& description, const Instruction& instruction,
               const Variables& changing, const Variables& settable);

/// Nothing if it divides by zero, as it may for values that were only being tried.
std::optional<int64_t> attempt(const Formula& formula, const Values& values);
std::vector<int> listed(const Variables& variables);

}  // namespace sessile::isa
