#include "backend/gpu/schedule/tiles.h"

#include <algorithm>
#include <numeric>

#include "backend/gpu/emit/tile_emitter.h"
#include "backend/gpu/schedule/accesses.h"

namespace sessile::gpu {
namespace {

/// Blocks that run together cover about this many tiles of rows, so that both operands stay cached.
constexpr int64_t kBandTiles = 16;

}  // namespace

TileGrid grid_of(const Product& product, const Tiling& tiling) {
  const Expr down = ceiling_divide(count_of(product.rows), tiling.rows);
  const Expr across = ceiling_divide(count_of(product.columns), tiling.columns);
  const int64_t band = std::gcd(down.constant().value_or(1), kBandTiles);
  const std::vector<Expr> digits{plan::fresh_variable(down / band), plan::fresh_variable(across),
                                 plan::fresh_variable(band)};
  std::vector<Expr> variables = product.batches;
  variables.insert(variables.end(), digits.begin(), digits.end());
  return {variables, (digits[0] * band + digits[2]) * tiling.rows, digits[1] * tiling.columns};
}

loop::Launch lower_product(const plan::Stage& stage, const Product& product, const Tiling& tiling,
                           const plan::Plan& plan, const Target& target) {
  const auto [variables, row, column] = grid_of(product, tiling);
  BlockBuilder builder(plan, target, tiling.threads(), count_of(variables));
  builder.bind_digits(plan::without_constants(variables), builder.index(builder.block()));
  builder.await_previous();
  TileEmitter tile(builder, product, tiling, row, column);
  tile.run_stores(stage, tile.multiply());
  return std::move(builder).finish();
}

std::optional<Chain> as_chain(const plan::Kernel& kernel, const plan::Plan& plan,
                              const Target& target) {
  const auto is_local = [&](plan::BufferId id) {
    return plan.buffers[id].storage == plan::Storage::local;
  };
  const auto reads_local = [&](const plan::Scalar& value) {
    return std::ranges::any_of(plan::loads_of({value}),
                               [&](const plan::Scalar& load) { return is_local(load->buffer); });
  };
  const auto in_order = [](const std::vector<Expr>& variables) {
    return flatten(variables, extents_of(variables));
  };
  if (kernel.stages.size() < 2) return std::nullopt;
  Chain chain;
  for (plan::Stage stage : kernel.stages) {
    stage.variables.insert(stage.variables.begin(), kernel.shared.begin(), kernel.shared.end());
    const auto product = as_product(stage);
    if (!product || product->rows != kernel.shared || !product->batches.empty() ||
        count_of(product->depths).interval().upper > kDeepestProduct ||
        reads_local(product->right) ||
        std::ranges::any_of(stage.stores, reads_local, &plan::Store::value)) {
      return std::nullopt;
    }
    if (!chain.stages.empty()) {
      const std::vector<plan::Store>& given = chain.stages.back().stores;
      const std::vector<Expr>& columns = chain.products.back().columns;
      const plan::ScalarNode& left = *product->left;
      const bool takes_whole_rows =
          given.size() == 1 && is_local(given[0].buffer) &&
          given[0].coordinates[0] == in_order(columns) && left.kind == plan::ScalarKind::load &&
          left.buffer == given[0].buffer && left.indices[0] == in_order(product->depths) &&
          count_of(columns) == count_of(product->depths);
      if (!takes_whole_rows) return std::nullopt;
    }
    chain.stages.push_back(std::move(stage));
    chain.products.push_back(*product);
  }
  auto tilings = choose_chain_tilings(chain.products, target);
  if (!tilings) return std::nullopt;
  chain.tilings = std::move(*tilings);
  if (lower_chain(chain, plan, target).function.shared_bytes > target.shared_bytes)
    return std::nullopt;
  return chain;
}

loop::Launch lower_chain(const Chain& chain, const plan::Plan& plan, const Target& target) {
  const auto& [tilings, are_held] = chain.tilings;
  const size_t count = chain.stages.size();
  BlockBuilder builder(plan, target, tilings[0].threads(),
                       ceiling_divide(count_of(chain.products[0].rows), tilings[0].rows));
  builder.await_previous();
  const auto tile = [&](size_t link) {
    return TileEmitter(builder, chain.products[link], chain.tilings.links[link],
                       builder.block() * chain.tilings.links[0].rows, 0);
  };
  std::vector<Ring> weights(count);
  for (size_t link = 1; are_held && link < count; ++link) {
    const Product& product = chain.products[link];
    weights[link] = stage_once(builder,
                               {builder, product.right, product.columns, product.depths,
                                tilings[link].columns, tilings[link]},
                               {});
  }
  std::vector<Run> sums = tile(0).multiply();
  for (size_t link = 1; link < count; ++link) {
    sums = tile(link - 1).stored_values(chain.stages[link - 1], std::move(sums));
    sums = are_held ? tile(link).multiply_held(sums, weights[link]) : tile(link).multiply(sums);
  }
  tile(count - 1).run_stores(chain.stages.back(), sums);
  return std::move(builder).finish();
}

}  // namespace sessile::gpu
