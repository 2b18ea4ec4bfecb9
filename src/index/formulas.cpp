#include "index/formulas.h"

#include <utility>

#include "base/error.h"
#include "index/atom.h"

namespace sessile {

Formulas::Id Formulas::add(const Expr& expression) {
  if (const auto known = sums_.find(expression); known != sums_.end()) return known->second;
  Node node{.offset = expression.offset()};
  for (const Term& term : expression.terms()) {
    std::vector<Id> factors;
    factors.reserve(term.factors.size());
    for (const Atom& factor : term.factors) factors.push_back(add(factor));
    node.terms.emplace_back(term.coefficient, std::move(factors));
  }
  nodes_.push_back(std::move(node));
  return sums_[expression] = static_cast<Id>(nodes_.size()) - 1;
}

Formulas::Id Formulas::add(const Atom& atom) {
  const bool is_symbol = atom->kind == AtomKind::symbol;
  ensure(is_symbol || atom->kind > AtomKind::lookup, "a size depends on a variable");
  const Id left = is_symbol ? atom->number : add(atom->left);
  const Id right = is_symbol ? 0 : add(atom->right);
  const auto [entry, is_new] =
      atoms_.try_emplace({atom->kind, left, right}, static_cast<Id>(nodes_.size()));
  if (is_new) nodes_.push_back({atom, 0, {{1, {left, right}}}});
  return entry->second;
}

int64_t Formulas::Values::work_out(Id id) {
  const Node& node = formulas_.nodes_[id];
  if (node.atom && node.atom->kind == AtomKind::symbol) {
    ensure(std::cmp_less(node.atom->number, symbols_.size()), "an expression has an unbound atom");
    return symbols_[node.atom->number];
  }
  if (node.atom) {
    const std::vector<Id>& operands = node.terms[0].second;
    return detail::combine(node.atom->kind, (*this)[operands[0]], (*this)[operands[1]]);
  }
  int64_t sum = node.offset;
  for (const auto& [coefficient, factors] : node.terms) {
    int64_t product = coefficient;
    for (const Id factor : factors) product = detail::checked_multiply(product, (*this)[factor]);
    sum = detail::checked_add(sum, product);
  }
  return sum;
}

}  // namespace sessile
