#include "graph/typical_sizes.h"

#include <unordered_set>

namespace sessile::graph {
namespace {

constexpr int64_t kFewestPositions = 32;
constexpr int64_t kLargestTypicalSize = 1 << 16;

/// Strides leave a quotient, and windows and slices a difference that is kept above zero.
std::map<int, Atom> shrunk_symbols(const Expr& size) {
  std::map<int, Atom> symbols;
  visit_atoms(size, [&](const Atom& outer) {
    if (outer->kind != AtomKind::quotient && outer->kind != AtomKind::maximum) return;
    visit_atoms(Expr::from_atom(outer), [&](const Atom& atom) {
      if (atom->kind == AtomKind::symbol) symbols.emplace(atom->number, atom);
    });
  });
  return symbols;
}

Expr with_typical_size(const AtomNode& symbol, int64_t size) {
  return Expr::symbol(symbol.number, symbol.name, symbol.interval, size);
}

/// The size of the symbols that leaves enough positions, or zero if none does, as with padding.
int64_t sufficient_size(const Shape& sizes, const std::map<int, Atom>& symbols) {
  for (int64_t typical = Expr::kTypicalSize; typical <= kLargestTypicalSize; typical *= 2) {
    double positions = 1;
    for (const Expr& size : sizes) {
      positions *= static_cast<double>(estimate(replace(size, [&](const AtomNode& atom) {
        const bool is_shrunk = atom.kind == AtomKind::symbol && symbols.contains(atom.number);
        return is_shrunk ? std::optional<Expr>(with_typical_size(atom, typical)) : std::nullopt;
      })));
    }
    if (positions >= kFewestPositions) return typical;
  }
  return 0;
}

}  // namespace

std::map<int, Expr> enlarged_symbols(const Graph& graph) {
  std::map<int, Expr> enlarged;
  std::unordered_set<uint64_t> seen;
  for (NodeId id = 0; id < graph.size(); ++id) {
    Shape sizes;
    std::map<int, Atom> symbols;
    uint64_t hash = 0;
    for (const Expr& size : graph[id].type.shape) {
      std::map<int, Atom> found = shrunk_symbols(size);
      if (found.empty()) continue;
      sizes.push_back(size);
      symbols.merge(found);
      hash += size.hash();
    }
    if (!seen.insert(hash).second) continue;
    const int64_t typical = sufficient_size(sizes, symbols);
    for (const auto& [number, symbol] : symbols) {
      const auto known = enlarged.find(number);
      if (typical > (known == enlarged.end() ? symbol->typical : known->second.atom()->typical))
        enlarged[number] = with_typical_size(*symbol, typical);
    }
  }
  return enlarged;
}

}  // namespace sessile::graph
