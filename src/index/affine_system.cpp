#include "index/affine_system.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>

#include "index/atom.h"

namespace sessile {
namespace {

using detail::checked_add;
using detail::checked_multiply;

/// Works on all rows at once. A change of variables that integers can undo leaves one unknown in a
/// row, and that unknown is then replaced by its value: the one that solves an equation, or a
/// variable that runs through a range.
class Solver {
 public:
  explicit Solver(const AffineSystem& system) : system_(system) {
    for (const AffineSystem::Range& range : system.ranges) rows_.push_back(range.value);
    for (int number = 0; number < system.unknowns; ++number)
      rows_.push_back(Affine::unknown(number));
    for (const auto* equations : {&system.zeros, &system.outputs})
      rows_.insert(rows_.end(), equations->begin(), equations->end());
    for (Affine& row : rows_) row.coefficients.resize(system.unknowns);
  }

  AffineSolution solve(const Coordinates& element, int first_variable) && {
    size_t next = system_.ranges.size() + system_.unknowns;
    for (size_t zero = 0; zero < system_.zeros.size(); ++zero) equate(rows_[next++], 0);
    for (const Expr& coordinate : element) equate(rows_[next++], coordinate);
    while (const auto range = narrowest_range()) run_through(*range, first_variable);
    for (int number = system_.unknowns; number-- > 0;) {
      if (rows_[system_.ranges.size() + number].has_unknowns()) solution_.unbounded = number;
    }
    for (size_t range = 0; range < system_.ranges.size(); ++range) {
      const Expr& value = solution_.values.emplace_back(rows_[range].offset);
      solution_.guard.push_back(value);
      solution_.guard.push_back(system_.ranges[range].extent - 1 - value);
    }
    solution_.guard = simplify(solution_.guard).value_or(Guard{-1});
    return std::move(solution_);
  }

 private:
  /// Euclid's algorithm on the columns. The one that is left has a positive coefficient.
  size_t isolate(const Affine& row) {
    const std::vector<int64_t>& own = row.coefficients;
    const auto size = [](int64_t value) { return value == 0 ? INT64_MAX : std::abs(value); };
    while (true) {
      const auto pivot = static_cast<size_t>(std::ranges::min_element(own, {}, size) - own.begin());
      if (own[pivot] < 0) add_column(pivot, pivot, -2);
      if (std::ranges::count(own, 0) + 1 == std::ssize(own)) return pivot;
      for (size_t column = 0; column < own.size(); ++column) {
        if (column != pivot) add_column(column, pivot, -(own[column] / own[pivot]));
      }
    }
  }

  void add_column(size_t target, size_t source, int64_t factor) {
    for (Affine& row : rows_) {
      row.coefficients[target] =
          checked_add(row.coefficients[target], checked_multiply(row.coefficients[source], factor));
    }
  }

  void fix(size_t column, const Expr& value) {
    for (Affine& row : rows_) {
      if (const int64_t coefficient = std::exchange(row.coefficients[column], 0))
        row.offset = row.offset + value * coefficient;
    }
  }

  void equate(const Affine& row, const Expr& value) {
    const Expr rest = value - row.offset;
    if (!row.has_unknowns()) {
      solution_.guard.insert(solution_.guard.end(), {rest, -rest});
      return;
    }
    const size_t column = isolate(row);
    const int64_t step = row.coefficients[column];
    solution_.guard.push_back(-(rest % step));
    fix(column, rest / step);
  }

  std::optional<size_t> narrowest_range() const {
    std::optional<std::tuple<int64_t, bool, size_t>> best;
    for (size_t range = 0; range < system_.ranges.size(); ++range) {
      int64_t step = 0;
      for (const int64_t coefficient : rows_[range].coefficients)
        step = std::gcd(step, coefficient);
      if (step == 0) continue;
      const std::tuple rank(estimate(ceiling_divide(system_.ranges[range].extent, step)),
                            rows_[range].offset.has_variables(), range);
      if (!best || rank < *best) best = rank;
    }
    return best ? std::optional(std::get<2>(*best)) : std::nullopt;
  }

  /// Narrows [first, end) by the other ranges that have no other unknown and no variable.
  void tighten(size_t column, Expr& first, Expr& end) const {
    for (size_t range = 0; range < system_.ranges.size(); ++range) {
      const Affine& row = rows_[range];
      const Expr& extent = system_.ranges[range].extent;
      const int64_t step = row.coefficients[column];
      if (step == 0 || std::ranges::count(row.coefficients, 0) + 1 != system_.unknowns ||
          !row.offset.constant() || !extent.constant()) {
        continue;
      }
      const Expr start = step > 0 ? row.offset : extent - 1 - row.offset;
      first = maximum(first, -(start / std::abs(step)));
      end = minimum(end, ceiling_divide(extent - start, std::abs(step)));
    }
  }

  void run_through(size_t range, int first_variable) {
    Affine& row = rows_[range];
    const size_t column = isolate(row);
    const int64_t step = row.coefficients[column];
    const Expr least = row.offset % step;
    Expr first = -(row.offset / step);
    Expr count =
        ceiling_divide(system_.ranges[range].extent - (least.has_variables() ? 0 : least), step);
    const bool is_fixed = first.constant() && count.constant();
    if (is_fixed) {
      Expr end = first + count;
      tighten(column, first, end);
      count = end - first;
    }
    if (is_nonnegative(-count)) count = 1;
    Expr steps =
        Expr::variable(first_variable + static_cast<int>(solution_.free_extents.size()), count);
    if (count != 1) solution_.free_extents.push_back(count);
    // A window that slides forward is the kind that schedules know.
    const auto falls = [&](const Affine& other) {
      return other.coefficients[column] < 0 && other.offset.has_variables();
    };
    if (std::ranges::any_of(std::span(rows_).first(system_.ranges.size()), falls))
      steps = count - 1 - steps;
    fix(column, first + steps);
    if (!is_fixed) row.offset = least + steps * step;
  }

  const AffineSystem& system_;
  /// The ranges, the unknowns themselves, the zeros and the outputs.
  std::vector<Affine> rows_;
  AffineSolution solution_;
};

}  // namespace

Affine Affine::unknown(int number) {
  Affine result{std::vector<int64_t>(number + 1), 0};
  result.coefficients.back() = 1;
  return result;
}

bool Affine::has_unknowns() const {
  return std::ranges::any_of(coefficients, [](int64_t coefficient) { return coefficient != 0; });
}

Affine operator+(Affine left, const Affine& right) {
  left.coefficients.resize(std::max(left.coefficients.size(), right.coefficients.size()));
  for (size_t number = 0; number < right.coefficients.size(); ++number)
    left.coefficients[number] = checked_add(left.coefficients[number], right.coefficients[number]);
  left.offset = left.offset + right.offset;
  return left;
}

Affine operator*(Affine left, int64_t factor) {
  for (int64_t& coefficient : left.coefficients)
    coefficient = checked_multiply(coefficient, factor);
  left.offset = left.offset * factor;
  return left;
}

AffineSolution solve(const AffineSystem& system, const Coordinates& element, int first_variable) {
  return Solver(system).solve(element, first_variable);
}

}  // namespace sessile
