#pragma once

// An accelerator's memories and instructions, which the simulator and the compiler both read.

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "backend/isa/formula.h"
#include "frontend/hlo/semantics.h"

namespace sessile::isa {

/// The number of "d0", which is addressed in bytes and is as large as a program needs.
inline constexpr int kMainMemory = 0;
inline constexpr int64_t kLargestBufferBytes = int64_t{1} << 36;
inline constexpr int kMostEngines = 16;

struct Buffer {
  std::string name;
  std::vector<int64_t> dimensions;
  std::vector<int64_t> unit;
  ElementType type = ElementType::uint8;
  /// If set, each byte holds one code of this type.
  const ops::SmallType* small = nullptr;

  bool holds_halves() const { return small != nullptr && small->bits == 4; }
  /// What so many of the simulator's bytes take in the hardware.
  int64_t real_bytes(int64_t count) const { return holds_halves() ? (count + 1) / 2 : count; }
  int64_t unit_bytes() const;
  /// A row is one step along the first dimension.
  int64_t row_bytes() const;
  int64_t bytes() const { return dimensions[0] * row_bytes(); }
};

/// Without strides, a box of the addressed dimensions. With them, it has any number of axes, each
/// of which steps over so many units.
struct Region {
  int buffer = kMainMemory;
  std::vector<Formula> starts;
  std::vector<Formula> lengths;
  std::vector<Formula> strides;
};

/// How an input must lie with respect to the first output.
struct Overlap {
  bool is_in_place = false;
  bool is_apart = false;
  bool is_never_partial = false;
};

struct Constraint {
  Formula holds;
  std::string text;
};

struct Update {
  int target = 0;
  Formula value;
};

/// A value for each control register, and then for each attribute of one instruction.
using Values = std::vector<int64_t>;

/// Text with a hole between each two pieces.
struct Template {
  std::vector<std::string> pieces;
  std::vector<Formula> holes;
};

/// A formula of scalars, and one that may take its place.
struct Rule {
  graph::Graph before;
  graph::Graph after;
};

/// Raises `Error` unless both are HLO for elementwise formulas of the same scalars.
Rule make_rule(std::string_view before, std::string_view after);

/// Its formulas are all in terms of `Values` before it runs: its updates are substituted in them.
struct Instruction {
  std::string name;
  /// Where it is defined, for messages.
  std::string place;
  /// The computational ones come first.
  std::vector<std::string> attributes;
  std::vector<Region> inputs;
  std::vector<Region> outputs;
  std::vector<Overlap> overlaps;
  std::vector<Constraint> constraints;
  std::vector<Update> updates;
  Formula cost;
  int engine = 0;
  Template semantics;
  /// What the compiler may take it to compute instead, if anything.
  Template ideal;

  /// "instruction 'load' (unit.py, line 3)"
  std::string title() const;
  /// The inputs, and then the outputs.
  const Region& port(size_t number) const {
    return number < inputs.size() ? inputs[number] : outputs[number - inputs.size()];
  }
  size_t port_count() const { return inputs.size() + outputs.size(); }
};

/// What the user wrote.
struct Source {
  struct Memory {
    std::string name;
    std::vector<int64_t> dimensions, unit;
    std::string type;
  };
  struct Access {
    std::string buffer;
    std::vector<std::string> starts, lengths, strides;
  };
  struct Operation {
    std::string name, place;
    std::vector<std::string> computational, addressing;
    std::vector<Access> inputs, outputs;
    std::vector<bool> in_place, apart, never_partial;
    std::vector<std::string> constraints, updates;
    std::string cost, semantics, ideal;
    std::string engine = "default";
  };

  std::string name;
  std::vector<Memory> memories;
  std::vector<std::pair<std::string, int64_t>> registers;
  std::vector<Operation> operations;
  std::vector<std::pair<std::string, std::string>> approximations;
};

class Description {
 public:
  /// Raises `Error` for any mistake that does not depend on the values of attributes.
  explicit Description(const Source& source);
  Description(const Description& other)
      : name(other.name),
        buffers(other.buffers),
        registers(other.registers),
        initial_state(other.initial_state),
        instructions(other.instructions),
        engines(other.engines),
        approximations(other.approximations) {}

  int register_count() const { return static_cast<int>(registers.size()); }
  /// The initial state, and zero for each attribute.
  Values initial_values(const Instruction& instruction) const;
  /// Raises `Error` if the text is malformed for these values, or does not fit the regions. The
  /// result lives as long as the description, and is shared by values that give the same text.
  const hlo::Semantics& semantics(int instruction, const int64_t* values) const;
  /// "load n=4, source=0"
  std::string call_text(int instruction, const int64_t* values) const;

  std::string name;
  std::vector<Buffer> buffers;
  std::vector<std::string> registers;
  Values initial_state;
  std::vector<Instruction> instructions;
  std::vector<std::string> engines;
  std::vector<Rule> approximations;

 private:
  struct Imported {
    hlo::Semantics semantics;
    std::string fault;
  };

  mutable std::mutex mutex_;
  mutable std::map<std::pair<int, Values>, Imported> imported_;
};

}  // namespace sessile::isa
