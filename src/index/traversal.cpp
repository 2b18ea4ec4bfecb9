// Walks over expressions: replacing, visiting, evaluating and printing.

#include <algorithm>

#include "base/error.h"
#include "index/atom.h"

namespace sessile {
namespace {

/// Nothing if the expression or atom stays as it is.
std::optional<Expr> replaced(const Expr& expression, const Replacement& replacement);

std::optional<Expr> replaced(const AtomNode& atom, const Replacement& replacement) {
  if (atom.kind <= AtomKind::lookup) {
    if (auto result = replacement(atom)) return result;
  }
  const auto new_left = replaced(atom.left, replacement);
  const auto new_right = replaced(atom.right, replacement);
  if (!new_left && !new_right) return std::nullopt;
  const Expr left = new_left.value_or(atom.left);
  const Expr right = new_right.value_or(atom.right);
  switch (atom.kind) {
    case AtomKind::variable:
      return Expr::variable(atom.number, right);
    case AtomKind::lookup:
      return Expr::lookup(atom.number, left, right);
    case AtomKind::quotient:
      return left / right;
    case AtomKind::modulo:
      return left % right;
    case AtomKind::minimum:
      return minimum(left, right);
    default:
      return maximum(left, right);
  }
}

std::optional<Expr> replaced(const Expr& expression, const Replacement& replacement) {
  std::vector<Term> kept;
  std::vector<Expr> changed;
  for (const Term& term : expression.terms()) {
    std::optional<Expr> product;
    Term untouched{term.coefficient, {}};
    for (const Atom& factor : term.factors) {
      if (const auto value = replaced(*factor, replacement)) {
        product = product ? *product * *value : *value;
      } else {
        untouched.factors.push_back(factor);
      }
    }
    if (!product) {
      kept.push_back(std::move(untouched));
    } else {
      changed.push_back(*product * (untouched.factors.empty() ? Expr(term.coefficient)
                                                              : detail::term_as_expr(untouched)));
    }
  }
  if (changed.empty()) return std::nullopt;
  Expr sum = Expr::from_terms(std::move(kept), expression.offset());
  for (const Expr& part : changed) sum = sum + part;
  return sum;
}

template <typename Leaf>
int64_t fold(const Expr& expression, const Leaf& leaf);

template <typename Leaf>
int64_t fold(const AtomNode& atom, const Leaf& leaf) {
  if (atom.kind <= AtomKind::lookup) return leaf(atom);
  return detail::combine(atom.kind, fold(atom.left, leaf), fold(atom.right, leaf));
}

template <typename Leaf>
int64_t fold(const Expr& expression, const Leaf& leaf) {
  int64_t sum = expression.offset();
  for (const Term& term : expression.terms()) {
    int64_t product = term.coefficient;
    for (const Atom& factor : term.factors) {
      product = detail::checked_multiply(product, fold(*factor, leaf));
    }
    sum = detail::checked_add(sum, product);
  }
  return sum;
}

std::string to_string(const AtomNode& atom) {
  const auto operand = [](const Expr& expression) {
    const bool is_simple = expression.atom() != nullptr || expression.constant();
    return is_simple ? to_string(expression) : "(" + to_string(expression) + ")";
  };
  switch (atom.kind) {
    case AtomKind::symbol:
      return atom.name.empty() ? fmt::format("s{}", atom.number) : atom.name;
    case AtomKind::variable:
      return fmt::format("i{}", atom.number);
    case AtomKind::lookup:
      return fmt::format("table{}[{}]", atom.number, to_string(atom.left));
    case AtomKind::quotient:
      return fmt::format("({} / {})", operand(atom.left), operand(atom.right));
    case AtomKind::modulo:
      return fmt::format("({} % {})", operand(atom.left), operand(atom.right));
    default:
      return fmt::format("{}({}, {})", atom.kind == AtomKind::minimum ? "min" : "max",
                         to_string(atom.left), to_string(atom.right));
  }
}

}  // namespace

Expr replace(const Expr& expression, const Replacement& replacement) {
  return replaced(expression, replacement).value_or(expression);
}

void visit_atoms(const Expr& expression, const std::function<void(const Atom&)>& visitor) {
  for (const Term& term : expression.terms()) {
    for (const Atom& factor : term.factors) {
      visitor(factor);
      visit_atoms(factor->left, visitor);
      if (factor->kind > AtomKind::lookup) visit_atoms(factor->right, visitor);
    }
  }
}

int64_t evaluate(const Expr& expression, std::span<const int64_t> symbols,
                 std::span<const int64_t> variables, const TableReader& tables) {
  return fold(expression, [&](const AtomNode& atom) {
    if (atom.kind == AtomKind::lookup) {
      return tables(atom.number, evaluate(atom.left, symbols, variables, tables));
    }
    const auto values = atom.kind == AtomKind::symbol ? symbols : variables;
    ensure(std::cmp_less(atom.number, values.size()), "an expression has an unbound atom");
    return values[atom.number];
  });
}

int64_t estimate(const Expr& expression) { return estimate(expression, {}); }

int64_t estimate(const Expr& expression, const KnownSizes& known) {
  try {
    return fold(expression, [&](const AtomNode& atom) -> int64_t {
      if (atom.kind != AtomKind::symbol) return 0;
      if (const auto size = known ? known(atom) : std::nullopt) return *size;
      return std::max(std::min(atom.typical, atom.interval.upper), atom.interval.lower);
    });
  } catch (const Error&) {
    return Expr::kLargestSymbol;
  }
}

std::string to_string(const Expr& expression) {
  std::string text;
  const auto append = [&](int64_t coefficient, const std::string& factors) {
    if (!text.empty()) {
      text += coefficient < 0 ? " - " : " + ";
    } else if (coefficient < 0) {
      text += "-";
    }
    const uint64_t magnitude = coefficient < 0 ? -static_cast<uint64_t>(coefficient) : coefficient;
    if (factors.empty() || magnitude != 1) text += std::to_string(magnitude);
    if (!factors.empty()) text += magnitude == 1 ? factors : "*" + factors;
  };
  for (const Term& term : expression.terms()) {
    std::string factors;
    for (const Atom& factor : term.factors) {
      factors += (factors.empty() ? "" : "*") + to_string(*factor);
    }
    append(term.coefficient, factors);
  }
  if (expression.offset() != 0 || text.empty()) append(expression.offset(), "");
  return text;
}

}  // namespace sessile
