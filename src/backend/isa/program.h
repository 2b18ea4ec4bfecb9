#pragma once

// A program for an accelerator. Its formulas are in terms of the enclosing loops: variable k is the
// counter of the loop at depth k.

#include <string>
#include <variant>
#include <vector>

#include "backend/isa/description.h"

namespace sessile::isa {

inline constexpr int kDeepestLoops = 64;

/// Which value a byte belongs to. Zero means that nothing has written it, and as what an input
/// should hold, that it does not matter.
using Tag = uint8_t;
inline constexpr Tag kAnyValue = 1;

struct Call {
  int instruction = 0;
  std::vector<Formula> attributes;
  /// What the compiler expects each input to hold, and then what the outputs will. May be empty.
  std::vector<Formula> tags;
};

struct Statement;
using Block = std::vector<Statement>;

struct Loop {
  Formula begin;
  Formula end;
  Formula step = 1;
  Block body;
};

struct Branch {
  Formula condition;
  Block then_block;
  Block else_block;
};

/// Lets the caller look at the machine.
struct Probe {
  int number = 0;
};

struct Statement {
  std::variant<Call, Loop, Branch, Probe> kind;
};

struct Program {
  /// It starts with the control registers at their initial values.
  Block body;
  /// Sets the registers that it reads to those values, for hardware that has run something else.
  Block prologue;
};

/// One instruction a line.
std::string to_assembly(const Program& program, const Description& description);
/// A function of this name, which takes main memory. For each instruction it calls a function or a
/// macro named ACCELERATOR_instruction with that memory and the attributes.
std::string to_c(const Program& program, const Description& description, std::string_view name);

}  // namespace sessile::isa
