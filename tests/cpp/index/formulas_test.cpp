#include "index/formulas.h"

#include <gtest/gtest.h>

#include <array>

#include "base/error.h"

namespace sessile {
namespace {

TEST(Formulas, AgreeWithEvaluatingEachAlone) {
  const Expr rows = Expr::symbol(0, "rows");
  const Expr depth = Expr::symbol(1, "depth");
  const Expr tiles = ceiling_divide(rows, maximum(depth, 1));
  const std::vector<Expr> sizes = {7,
                                   rows,
                                   tiles,
                                   minimum(tiles, depth) * rows - 3,
                                   (rows - 9) % 4,
                                   (depth - rows) / 3,
                                   maximum(tiles, rows % depth)};
  Formulas formulas;
  std::vector<Formulas::Id> ids;
  ids.reserve(sizes.size());
  for (const Expr& size : sizes) ids.push_back(formulas.add(size));
  EXPECT_EQ(formulas.add(ceiling_divide(rows, maximum(depth, 1))), ids[2]);
  for (int64_t both = 0; both < 144; ++both) {
    const std::array symbols = {both / 12, both % 12};
    Formulas::Values values(formulas, symbols);
    for (size_t each = 0; each < sizes.size(); ++each)
      EXPECT_EQ(values[ids[each]], evaluate(sizes[each], symbols));
  }
}

TEST(Formulas, OnlyWhatIsAskedForOverflows) {
  const Expr rows = Expr::symbol(0, "rows");
  Formulas formulas;
  const Formulas::Id square = formulas.add(rows * rows);
  const Formulas::Id twice = formulas.add(2 * rows);
  const std::array symbols = {Expr::kLargestSymbol};
  Formulas::Values values(formulas, symbols);
  EXPECT_EQ(values[twice], 2 * Expr::kLargestSymbol);
  EXPECT_THROW(values[square], Error);
}

}  // namespace
}  // namespace sessile
