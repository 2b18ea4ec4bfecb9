#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "plan/ir/scalar.h"
#include "plan/ir/schedule.h"

namespace sessile::plan {

struct Store {
  BufferId buffer = -1;
  Coordinates coordinates;
  Scalar value;
  /// Whether it overwrites elements that the buffer already holds, as a scatter does. Earlier
  /// readers of the buffer must then stay before it.
  bool is_update = false;
  /// The buffer that it first named, if that has since moved into this one, or -1.
  BufferId tensor = -1;
};

/// The tensor that a load or a store means, wherever its elements now lie.
template <typename Access>
BufferId tensor_of(const Access& access) {
  return access.tensor >= 0 ? access.tensor : access.buffer;
}

struct Reduction {
  Operation operation = Operation::add;
  std::vector<Expr> variables;
  Scalar term;
  /// As in `graph::Reduce`.
  bool may_round = false;
};

/// One loop nest. For each value of `variables` it runs the reduction, if any, then the stores.
/// Different values store to different places, so that they may run in any order.
struct Stage {
  /// From the outermost to the one that is contiguous in memory. None has extent one.
  std::vector<Expr> variables;
  std::optional<Reduction> reduction;
  /// If true, the reduction's variables run in order, and the stores happen at every step, with
  /// the running result. Scans and scatters are such stages. A scatter's reduction has no term,
  /// and its stores may load the element that they replace.
  bool is_sequential = false;
  std::vector<Store> stores;
  std::vector<std::string> origins;
  /// A stage that serves another, as a copy of its operand does, has the same one.
  Schedule schedule;
  /// Whether it is such a copy, of a moved tensor.
  bool serves_reduction = false;
  /// Whether a gate lets it run only on unusual data. Cost models and reports then ignore it.
  bool is_fallback = false;
};

/// The reduction's term, if any, then each stored value.
std::vector<Scalar> roots_of(const Stage& stage);
/// The buffers that it loads from or looks up in.
std::set<BufferId> reads_of(const Stage& stage);
/// Whether it only moves elements, with no arithmetic.
bool is_copy(const Stage& stage);
/// Whether it is a copy that its schedule insists on.
bool is_kept_copy(const Stage& stage);
std::set<BufferId> tables_of(const Stage& stage);
int count_nodes(const std::vector<Scalar>& roots);
void add_origins(Stage& stage, const std::vector<std::string>& origins);
/// Gives a stage the origins and the schedule of the one that it does part of the work of.
void inherit(Stage& stage, const Stage& whole);
std::vector<Scalar> loads_of(const std::vector<Scalar>& roots);
/// Calls `visitor` on every coordinate, guard and index value.
void visit_indices(const Stage& stage, const std::function<void(const Expr&)>& visitor);
/// Rewrites all expressions, but not the lists of variables.
void rewrite(Stage& stage, const IndexRewrite& on_index, const NodeRewrite& on_node = {});
void substitute(Stage& stage, const Substitution& values);

/// A variable whose number no other has.
Expr fresh_variable(const Expr& extent);
/// Drops the zeros that stand for variables of extent one.
std::vector<Expr> without_constants(std::vector<Expr> variables);

/// Splits variables so that dividing them by a factor of their extent leaves no division.
void split_divided_variables(Stage& stage);
/// Merges neighbouring variables that only ever appear as the digits of one number.
void merge_variables(Stage& stage);

}  // namespace sessile::plan
