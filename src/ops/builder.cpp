#include "ops/builder.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "runtime/interruption.h"

namespace sessile::ops {
namespace {

bool contains(const std::vector<Expr>& list, const Expr& value) {
  return std::ranges::find(list, value) != list.end();
}

const Expr& simpler(const Expr& left, const Expr& right) {
  return right.complexity() < left.complexity() ? right : left;
}

/// Whether `clamped` is min(size, limit) for a limit above one, so that both are one together.
bool is_clamp_of(const Expr& clamped, const Expr& size) {
  const AtomNode* atom = clamped.atom();
  if (atom == nullptr || atom->kind != AtomKind::minimum) return false;
  return (atom->left == size && is_nonnegative(atom->right - 2)) ||
         (atom->right == size && is_nonnegative(atom->left - 2));
}

/// Proves that `target` is one wherever `size` is, when both depend on one symbol: by trying its
/// small values, and by intervals for the rest.
bool is_one_only_with(const Expr& size, const Expr& target) {
  constexpr int64_t kTried = 64;
  Atom symbol;
  bool several = false;
  for (const Expr* expression : {&size, &target}) {
    visit_atoms(*expression, [&](const Atom& atom) {
      if (atom->kind != AtomKind::symbol) return;
      several = several || (symbol && symbol->number != atom->number);
      symbol = atom;
    });
  }
  if (several || !symbol || symbol->interval.lower < 0) return false;
  const auto at = [](const Expr& expression, const Expr& value) {
    return replace(expression, [&](const AtomNode&) { return std::optional<Expr>(value); });
  };
  for (int64_t value = 0; value < kTried; ++value) {
    if (at(size, value) == 1 && at(target, value) != 1) return false;
  }
  return is_nonnegative(at(size, Expr::from_atom(symbol) + kTried) - 2);
}

}  // namespace

Builder::Builder(const Builder* outer)
    : symbol_count_(outer->symbol_count_),
      equalities_(outer->equalities_),
      broadcasts_(outer->broadcasts_) {
  set_origin(outer->origin_);
}

void Builder::set_origin(std::string origin) {
  runtime::poll_for_interruption();
  origin_ = std::move(origin);
  graph_.set_origin(origin_);
}

Expr Builder::new_symbol(std::string name, Interval range) {
  return Expr::symbol((*symbol_count_)++, std::move(name), range);
}

Expr Builder::extent(graph::NodeId scalar, Interval range) {
  auto [entry, is_new] = extents_.try_emplace(scalar);
  if (is_new) {
    entry->second = new_symbol(fmt::format("value{}", symbol_count()), range);
    graph_.extent(entry->second, scalar);
  }
  return entry->second;
}

Expr Builder::shortened(const Expr& size) {
  constexpr int64_t kLongestSize = 64;
  // As of a concatenation of many open parts, which nothing later takes apart again.
  constexpr size_t kMostTerms = 6;
  if (size.complexity() <= kLongestSize && size.terms().size() <= kMostTerms) return size;
  for (auto [entry, end] = names_.equal_range(size.hash()); entry != end; ++entry) {
    if (entry->second.first == size) return entry->second.second;
  }
  const auto [lower, upper] = size.interval();
  const Interval range = {std::max<int64_t>(lower, 0), std::min(upper, Expr::kLargestSymbol)};
  AtomNode symbol = *new_symbol(fmt::format("size{}", symbol_count()), range).atom();
  symbol.typical = std::max<int64_t>(estimate(size), 1);
  const Expr name = Expr::from_atom(std::make_shared<const AtomNode>(std::move(symbol)));
  graph_.extent(name, graph_.index({}, size));
  names_.emplace(size.hash(), std::pair(size, name));
  return name;
}

void Builder::require(const Expr& nonnegative, std::string_view message) {
  if (is_nonnegative(nonnegative)) return;
  if (is_nonnegative(-nonnegative - 1)) fail("{}", message);
  const auto is_same = [&](const Requirement& known) { return known.condition == nonnegative; };
  if (std::ranges::any_of(graph_.requirements(), is_same)) return;
  graph_.require(nonnegative, fmt::format("{}: {}", origin_, message));
}

Expr Builder::representative(Expr size) const {
  // A representative is only ever replaced by a later entry, so one pass follows a whole chain.
  for (const auto& [replaced, replacement] : equalities_) {
    if (size == replaced) size = replacement;
  }
  return size;
}

Expr Builder::unify(const Expr& left, const Expr& right, std::string_view what) {
  if (left == right) return left;
  const Expr first = representative(left);
  const Expr second = representative(right);
  if (first == second) return first;
  const std::string message =
      fmt::format("{} must be equal, but are {} and {}", what, to_string(left), to_string(right));
  require(first - second, message);
  require(second - first, message);
  Expr kept = simpler(first, second);
  equalities_.emplace_back(kept == first ? second : first, kept);
  return kept;
}

bool Builder::may_stretch(const Expr& size, const Expr& target) const {
  const Expr from = representative(size);
  const Expr to = representative(target);
  if (from == to || to == 1) return false;
  if (from.constant()) return from == 1;
  if (is_nonnegative(from - 2) || is_clamp_of(from, to) || is_clamp_of(to, from)) return false;
  // A multiple of an integer above one is never one.
  int64_t divisor = from.offset();
  for (const Term& term : from.terms()) divisor = std::gcd(divisor, term.coefficient);
  return divisor == 1 && !is_one_only_with(from, to);
}

std::vector<Expr> Builder::broadcast_operands(const Expr& size) const {
  for (const Broadcast& known : broadcasts_) {
    if (known.result == size) return known.operands;
  }
  return {size};
}

Expr Builder::broadcast(const Expr& left, const Expr& right) {
  if (left == right || right == 1) return left;
  if (left == 1) return right;
  const bool left_stretches = may_stretch(left, right);
  const bool right_stretches = may_stretch(right, left);
  if (!left_stretches && !right_stretches) return simpler(left, right);
  if (!left_stretches || !right_stretches) return left_stretches ? right : left;

  std::vector<Expr> operands = broadcast_operands(left);
  for (const Expr& operand : broadcast_operands(right)) {
    if (!contains(operands, operand)) operands.push_back(operand);
  }
  for (const Broadcast& known : broadcasts_) {
    if (std::ranges::is_permutation(known.operands, operands)) return known.result;
  }
  Expr largest = operands[0];
  Expr smallest = operands[0];
  for (const Expr& operand : operands) {
    largest = maximum(largest, operand);
    smallest = minimum(smallest, operand);
  }
  // The largest, but zero wins over one.
  broadcasts_.push_back({largest * minimum(smallest, 1), std::move(operands)});
  return broadcasts_.back().result;
}

Expr magnitude(const Expr& value) { return maximum(value, -value); }

Expr is_less(const Expr& left, const Expr& right) {
  if (is_nonnegative(left - right)) return 0;
  if (is_nonnegative(right - left - 1)) return 1;
  return minimum(maximum(right - left, 0), 1);
}

Expr is_equal(const Expr& left, const Expr& right) {
  return 1 - is_less(left, right) - is_less(right, left);
}

int normalize_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) {
    fail("expected an axis in [{}, {}], found {}", -rank, rank - 1, axis);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> normalize_axes(const std::vector<int64_t>& axes, int rank) {
  std::vector<int> result;
  for (const int64_t axis : axes) {
    const int normal = normalize_axis(axis, rank);
    if (std::ranges::count(result, normal) != 0) fail("axis {} is named twice", normal);
    result.push_back(normal);
  }
  return result;
}

std::vector<int> axis_range(int begin, int end) {
  std::vector<int> axes(std::max(end - begin, 0));
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}

std::vector<Expr> part(const std::vector<Expr>& list, int begin, int end) {
  end = std::min(end, static_cast<int>(list.size()));
  if (begin >= end) return {};
  return {list.begin() + begin, list.begin() + end};
}

std::vector<Expr> join(std::vector<Expr> first, const std::vector<Expr>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace sessile::ops
