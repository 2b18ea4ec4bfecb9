#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_set>
#include <vector>

#include "loop/builder.h"
#include "plan/ir/plan.h"

namespace sessile::loop {

/// A function, and how to launch it. Expressions are in terms of symbols.
struct Launch {
  Function function;
  std::vector<plan::BufferId> buffers;
  std::vector<Expr> scalars;
  Expr tasks = 1;
  Expr scratch_bytes = 0;
  /// Why the schedule is as it is, for reports.
  std::string reason;
};

/// The elements that one evaluation covers: `count` consecutive values of `variable`, from the one
/// that it is bound to, where `mask` is true.
struct Lanes {
  Expr variable;
  int count = 1;
  Value mask = kNoValue;
  /// Whether the mask comes from a guard, and so also protects loads that all lanes share.
  bool is_guarded = false;
};

/// A builder that also turns a plan's index expressions and scalars into instructions, and collects
/// the arguments that they need.
class KernelBuilder : public Builder {
 public:
  explicit KernelBuilder(const plan::Plan& plan) : plan_(plan) {}

  const plan::Plan& plan() const { return plan_; }

  /// Gives a variable its int64 value until it is bound again. Constants are ignored.
  void bind(const Expr& variable, Value value);
  /// Binds the variables to the digits of `position`.
  void bind_digits(const std::vector<Expr>& variables, Value position);
  /// Loops over the variables, outermost first, with each bound in `body`.
  void loops(std::span<const Expr> variables, const std::function<void()>& body);

  /// Reserves private memory for the task.
  Value reserve(ElementType element, const Expr& count);
  /// Says where a local buffer lies. Other buffers become arguments when first used.
  void place(plan::BufferId buffer, Value pointer) { pointers_[buffer] = pointer; }
  /// A local buffer that the plan does not have, in newly reserved memory.
  plan::BufferId temporary(ElementType element, const Expr& count, int64_t panel_width = 0);
  const plan::Buffer& buffer_of(plan::BufferId buffer) const;
  /// Whole cache lines that are stored to the buffer go straight to memory. It must be aligned, and
  /// the variable in the lanes must be bound to multiples of their count.
  void bypass_caches(plan::BufferId buffer) { uncached_.insert(buffer); }
  /// Loads of every other element become two unaligned vectors, rather than a gather.
  void shuffle_loads() { shuffles_loads_ = true; }
  Value pointer_to(plan::BufferId buffer);
  Value address(plan::BufferId buffer, const Expr& position, const Lanes& lanes = {});

  /// Adds scalar arguments that only the launch reads, and gives the number of the first.
  int add_scalars(const std::vector<Expr>& sizes);

  /// A mask of the first `count` lanes, for any int64 count.
  Value first_lanes(Value count, int lanes);

  /// These give a scalar wherever the result is the same in all lanes.
  Value index(const Expr& expression, const Lanes& lanes = {});
  Value holds(const Guard& guard, const Lanes& lanes = {});
  /// Evaluates the roots, sharing their common parts. `known` gives values for some nodes, and
  /// `reduced` the value of `ScalarKind::reduced`.
  using Known = std::map<const plan::ScalarNode*, Value>;
  std::vector<Value> evaluate(const std::vector<plan::Scalar>& roots, const Lanes& lanes = {},
                              Value reduced = kNoValue, Known known = {});

  Value load_from(plan::BufferId buffer, const Expr& position, const Lanes& lanes = {});
  void store_to(plan::BufferId buffer, const Expr& position, Value value, const Lanes& lanes = {});
  /// Evaluates all the values, then stores them.
  void run_stores(const std::vector<plan::Store>& stores, const Lanes& lanes = {},
                  Value reduced = kNoValue, Known known = {});

  Launch finish(Expr tasks) &&;

 protected:
  bool has_scalars() const { return !launch_.scalars.empty(); }

  /// Makes it mark index arithmetic, and list its expressions in `indices_`.
  bool notes_indices_ = false;
  std::unordered_set<Expr, HashOfExpr> indices_;

 private:
  template <typename Make>
  Value as_index(const Expr& expression, const Make& make);
  /// The non-constant terms, summed for each depth of block, outermost first.
  std::vector<Value> partial_sums(const Expr& expression, const Lanes& lanes);
  Value atom(const Atom& atom, const Lanes& lanes);
  Value floor_divide(const AtomNode& atom, const Lanes& lanes);
  Value evaluate(const plan::Scalar& scalar, const Lanes& lanes, Value reduced, Known& known);
  Value choose(const plan::ScalarNode& choice, const Lanes& lanes, Value reduced,
               const Known& known);
  /// A pointer, and each lane's offset from it.
  std::pair<Value, Value> scattered_address(plan::BufferId buffer, const Expr& position,
                                            const Lanes& lanes);
  Value load_alternate(Value pointer, const Lanes& lanes);
  Value check_index(Value index, Value extent, const Lanes& lanes);
  /// Whether any lane is on, as a scalar mask.
  Value any_lane(Value mask);

  const plan::Plan& plan_;
  Launch launch_;
  std::map<int, Value> variables_;
  std::map<plan::BufferId, Value> pointers_;
  std::deque<plan::Buffer> temporaries_;
  std::set<plan::BufferId> uncached_;
  bool shuffles_loads_ = false;
};

}  // namespace sessile::loop
