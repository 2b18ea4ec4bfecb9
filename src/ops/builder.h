#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "graph/graph.h"

namespace sessile::ops {

/// A graph under construction, with what is known about its dimensions.
class Builder {
 public:
  Builder() = default;
  /// For a branch or a loop's body, which numbers its symbols with those of `outer`.
  explicit Builder(const Builder* outer);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  graph::Graph& graph() { return graph_; }
  const std::string& origin() const { return origin_; }
  void set_origin(std::string origin);

  Expr new_symbol(std::string name, Interval range = {0, Expr::kLargestSymbol});
  int symbol_count() const { return *symbol_count_; }
  /// Takes back the symbols of an abandoned graph, or skips those of one that will be copied in.
  void set_symbol_count(int count) { *symbol_count_ = count; }
  /// The symbol for the run-time value of an int64 scalar.
  Expr extent(graph::NodeId scalar, Interval range);

  /// The size, or a symbol for it if it has grown so long that copying it from layer to layer would
  /// take exponential time.
  Expr shortened(const Expr& size);

  /// Raises `Error` now if the condition never holds, and otherwise in each run that breaks it.
  void require(const Expr& nonnegative, std::string_view message);
  /// Requires two dimensions to be equal, and gives the simpler. `what` names them, in the plural.
  Expr unify(const Expr& left, const Expr& right, std::string_view what);
  /// Whether `size` can be one while `target` is not.
  bool may_stretch(const Expr& size, const Expr& target) const;
  /// The dimension that two broadcast to, if they do. It requires nothing.
  Expr broadcast(const Expr& left, const Expr& right);

 private:
  struct Broadcast {
    Expr result;
    std::vector<Expr> operands;
  };

  Expr representative(Expr size) const;
  std::vector<Expr> broadcast_operands(const Expr& size) const;

  graph::Graph graph_;
  std::string origin_;
  std::shared_ptr<int> symbol_count_ = std::make_shared<int>(0);
  std::map<graph::NodeId, Expr> extents_;
  std::unordered_multimap<uint64_t, std::pair<Expr, Expr>> names_;
  /// Dimensions that were required equal, each with the one that stands for it.
  std::vector<std::pair<Expr, Expr>> equalities_;
  /// Remembered so that a dimension does not grow with each residual connection.
  std::vector<Broadcast> broadcasts_;
};

Expr magnitude(const Expr& value);
/// One where `left < right`, and zero elsewhere.
Expr is_less(const Expr& left, const Expr& right);
/// One where `left == right`, and zero elsewhere.
Expr is_equal(const Expr& left, const Expr& right);

/// The axis, counted from the end if it is negative.
int normalize_axis(int64_t axis, int rank);
/// The same for several axes, which must differ.
std::vector<int> normalize_axes(const std::vector<int64_t>& axes, int rank);
/// The axes in [begin, end).
std::vector<int> axis_range(int begin, int end);

/// The elements in [begin, end), and two lists end to end.
std::vector<Expr> part(const std::vector<Expr>& list, int begin, int end = kLargestRank * 4);
std::vector<Expr> join(std::vector<Expr> first, const std::vector<Expr>& second);

}  // namespace sessile::ops
