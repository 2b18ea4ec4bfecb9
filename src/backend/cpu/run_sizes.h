#pragma once

#include <algorithm>
#include <map>

#include "index/expr.h"

namespace sessile::cpu {

/// Sizes that each launch works out from its shapes, such as the rows of a task. While code is
/// emitted each is a single symbol, which keeps the expressions that use it short.
class RunSizes {
 public:
  /// The size is at least one. A constant stays as it is.
  Expr name(const Expr& size) {
    if (size.constant()) return size;
    const int number = kFirstNumber + static_cast<int>(sizes_.size());
    sizes_[number] = spelled_out(size);
    return Expr::symbol(number, "",
                        {1, std::clamp<int64_t>(size.interval().upper, 1, Expr::kLargestSymbol)},
                        estimate(size));
  }

  Expr spelled_out(const Expr& expression) const {
    if (sizes_.empty()) return expression;
    return replace(expression, [&](const AtomNode& atom) {
      const bool is_named = atom.kind == AtomKind::symbol && atom.number >= kFirstNumber;
      return is_named ? std::optional(sizes_.at(atom.number)) : std::nullopt;
    });
  }

 private:
  static constexpr int kFirstNumber = 1 << 30;

  std::map<int, Expr> sizes_;
};

}  // namespace sessile::cpu
