#pragma once

// What the compiler learns from a description: the role of each attribute and register, the sizes
// that instructions take, and how registers are set.

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "backend/isa/compiler/select/terms.h"
#include "backend/isa/footprint.h"

namespace sessile::isa {

/// An instruction that the compiler can use. Its variables are attributes and registers.
struct Usage {
  const Instruction* instruction = nullptr;
  int number = 0;
  /// Those in the output's lengths, and those only in the inputs'.
  std::vector<int> output_sizes;
  std::vector<int> input_sizes;
  /// Those that only the semantics or the constraints see.
  std::vector<int> settings;
  Variables strides;
  Variables addresses;
  /// For each port, the variable that moves its first start, or -1.
  std::vector<int> address_of;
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
};

/// The value of a variable for which a formula, linear in it, gives `target`.
std::optional<int64_t> solve(const Formula& formula, int variable, int64_t target, Values values);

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
  /// Whether any instruction has the operation, and gives the type.
  bool has(Operation operation) const { return operations_.contains(operation); }
  bool gives(ElementType type) const { return result_types_.contains(type); }
  /// The types of the two factors of each contraction, before they are widened.
  const std::set<std::pair<ElementType, ElementType>>& factor_types() const { return factors_; }
  /// Why the compiler passes over an instruction, by its name.
  const std::map<std::string, std::string>& unused() const { return unused_; }

 private:
  Usage classify(int number) const;
  void explore(Usage& usage);
  void find_rigid_sizes(const Usage& usage, const std::vector<int>& sizes);
  void learn(Usage& usage, const hlo::Semantics& semantics, const Values& values);

  Description description_;
  /// The registers that some instruction changes.
  Variables changing_;
  std::vector<Usage> usages_;
  std::vector<int> setters_;
  std::set<std::vector<int64_t>> shapes_;
  std::set<std::pair<int64_t, int64_t>> copied_rows_and_bytes_;
  std::set<int64_t, std::greater<>> chunk_sizes_;
  std::set<int64_t> rigid_sizes_;
  std::set<Operation> operations_;
  std::set<ElementType> result_types_;
  std::set<std::pair<ElementType, ElementType>> factors_;
  std::map<std::string, std::string> unused_;
  mutable std::map<const hlo::Semantics*, Terms> patterns_;
  mutable std::map<std::pair<int, int64_t>, std::vector<Values>> sizes_;
  mutable std::map<std::pair<int, int64_t>, std::optional<int64_t>> setting_costs_;
};

std::vector<int64_t> divisors_of(int64_t number);

}  // namespace sessile::isa
