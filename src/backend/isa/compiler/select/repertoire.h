#pragma once

// What the compiler learns from a description: the sizes that instructions take, what they compute,
// and how registers are set.

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "backend/isa/compiler/select/terms.h"
#include "backend/isa/compiler/select/usage.h"

namespace sessile::isa {

class Repertoire {
 public:
  /// Raises `Error` for an instruction that is malformed whatever its attributes.
  explicit Repertoire(const Description& description);

  /// As `put_addresses_first` leaves it.
  const Description& description() const { return description_; }
  const std::vector<Usage>& usages() const { return usages_; }
  /// Null if the semantics are malformed for these values.
  const hlo::Semantics* semantics(const Usage& usage, const Values& values) const;
  const Terms& pattern(const hlo::Semantics& semantics) const;
  /// The settings of `Usage::output_sizes` with which it writes so many bytes.
  const std::vector<Values>& sizes_for(const Usage& usage, int64_t bytes) const;
  /// Gives the strides of regions outside main memory their dense values. False if it cannot.
  bool pack_densely(const Usage& usage, Values& values) const;
  /// The cost of the cheapest instruction that gives a register this value.
  std::optional<int64_t> cost_to_set(int target, int64_t value) const;
  /// The instructions that do nothing but set registers.
  const std::vector<int>& setters() const { return setters_; }

  /// The shapes of the largest results that instructions give, with elements of this type.
  std::vector<std::vector<int64_t>> tile_shapes(ElementType type) const;
  /// Whether some instruction has this size and cannot have just any smaller one.
  bool is_rigid(int64_t size) const { return rigid_sizes_.contains(size); }
  /// How many terms instructions reduce at most, largest first.
  const std::set<int64_t, std::greater<>>& chunk_sizes() const { return chunk_sizes_; }
  /// For instructions with windows, the longest that the first reduced axis can be.
  const std::set<int64_t, std::greater<>>& window_chunks() const { return window_chunks_; }
  /// The longest row along which tiles can lie side by side, in units. Zero if there is none.
  int64_t most_lanes() const { return most_lanes_; }
  /// Whether transfers are all contiguous, and some instruction reorders data on chip.
  bool reorders_on_chip() const { return reorders_ && !has_strides_; }
  /// Whether a buffer holds 8-bit floats or 4-bit integers.
  bool holds_codes() const;
  /// The longest chain of operations in an instruction.
  int deepest_pattern() const { return deepest_pattern_; }
  /// Whether any instruction has the operation. With a type, it must be outside a contraction.
  bool has(Operation operation) const { return operations_.contains(operation); }
  bool has(Operation operation, ElementType type) const {
    return maps_.contains({operation, type});
  }
  bool gives(ElementType type) const { return result_types_.contains(type); }
  /// The types of the two factors of each contraction, before they are widened.
  const std::set<std::pair<ElementType, ElementType>>& factor_types() const { return factors_; }
  /// Why the compiler passes over an instruction, by its name.
  const std::map<std::string, std::string>& unused() const { return unused_; }

 private:
  void add_usages(int number, const Variables& changing, const Variables& settable);
  /// Raises `Error` if they are malformed.
  const hlo::Semantics& checked_semantics(const Usage& usage, const Values& values) const;
  void learn_reduction(const Usage& usage, const hlo::Semantics& semantics,
                       const graph::Node& node);
  void explore(Usage& usage);
  void find_rigid_sizes(const Usage& usage, const std::vector<int>& sizes);
  void learn(Usage& usage, const hlo::Semantics& semantics, const Values& values);

  Description description_;
  /// One for each output of the instructions that have several, and their semantics.
  std::deque<Instruction> projections_;
  mutable std::map<std::pair<const hlo::Semantics*, size_t>, hlo::Semantics> projected_;
  std::vector<Usage> usages_;
  std::vector<int> setters_;
  std::set<std::vector<int64_t>> shapes_;
  std::set<std::pair<int64_t, int64_t>> copied_rows_and_bytes_;
  std::set<int64_t, std::greater<>> chunk_sizes_;
  std::set<int64_t, std::greater<>> window_chunks_;
  int64_t most_lanes_ = 0;
  bool reorders_ = false;
  bool has_strides_ = false;
  int deepest_pattern_ = 0;
  std::set<int64_t> rigid_sizes_;
  std::set<std::pair<Operation, ElementType>> maps_;
  std::set<Operation> operations_;
  std::set<ElementType> result_types_;
  std::set<std::pair<ElementType, ElementType>> factors_;
  std::map<std::string, std::string> unused_;
  mutable std::map<const Usage*, std::map<Values, const hlo::Semantics*>> semantics_;
  mutable std::map<const hlo::Semantics*, Terms> patterns_;
  mutable std::map<std::pair<const Usage*, int64_t>, std::vector<Values>> sizes_;
  mutable std::map<std::pair<int, int64_t>, std::optional<int64_t>> setting_costs_;
};

/// The few values of a setting that chooses among behaviours, or none if it is a number.
std::vector<int64_t> flag_values(const Usage& usage, int variable, Values values);
std::vector<int64_t> divisors_of(int64_t number);

}  // namespace sessile::isa
