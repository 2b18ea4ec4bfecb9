#include "backend/gpu/schedule/attention.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/masks.h"
#include "backend/gpu/schedule/staging.h"
#include "plan/analysis/access.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using enum plan::Attention::Role;

constexpr ElementType kType = ElementType::float32;
/// Wider heads leave a thread too few registers.
constexpr int64_t kWidestHead = 128;
/// With fewer keys or a narrower head, tiles would be mostly empty.
constexpr int64_t kLeastSize = 8;
constexpr int64_t kAmpleQueries = 128;

// clang-format off
constexpr KeyTiles kCandidates[] = {
    {Unit::warp, 128, 32, 64}, {Unit::warp, 64, 16, 64}, {Unit::warp, 64, 16, 32},
    {Unit::warp, 32, 16, 32}, {Unit::warp, 16, 16, 32},
    {Unit::scalar, 64, 4, 32}, {Unit::scalar, 32, 2, 32}, {Unit::scalar, 32, 2, 16},
    {Unit::scalar, 16, 1, 32}, {Unit::scalar, 16, 1, 16},
    {Unit::scalar, 4, 1, 32}, {Unit::scalar, 4, 1, 16},
};
// clang-format on

int64_t block_count(const FusedAttention& attention, int rows) {
  return estimate(count_of(attention.scoring.batches) *
                  ceiling_divide(count_of(attention.scoring.rows), rows));
}

/// An upper bound, whichever way the operands lie.
int64_t shared_bytes(const FusedAttention& attention) {
  const Tiling& first = attention.scoring_tiles;
  const Tiling& second = attention.mixing_tiles;
  const auto bytes = [&](const Product& product, int side, int depth) {
    return most_tile_bytes(product.left->type, side, depth, first.unit);
  };
  const int64_t weights =
      first.unit == Unit::scalar
          ? std::max<int64_t>(bytes(attention.mixing, first.rows, first.columns),
                              int64_t{first.rows} * kRowThreads * size_of(kType) + kVectorBytes)
          : 0;
  return std::max(bytes(attention.scoring, first.rows, first.depth) + weights +
                      first.stages * (bytes(attention.scoring, first.columns, first.depth) +
                                      bytes(attention.mixing, second.columns, second.depth)),
                  int64_t{first.rows} * (second.columns + kSumPadding) * size_of(kType));
}

/// An open length is that of a prompt.
int64_t likely(const Expr& length) { return length.constant().value_or(1024); }

/// Answers if there are enough queries and keys for `wgmma`, and they can be fetched in vectors.
bool choose_group_tilings(FusedAttention& attention, int head, int outputs, const plan::Plan& plan,
                          const Target& target) {
  constexpr int kRows = 64;
  constexpr int kLine = TileLayout::kSwizzledLine;
  const Product& scoring = attention.scoring;
  const Product& mixing = attention.mixing;
  const int64_t queries = likely(count_of(scoring.rows));
  if (!suits_tensor_cores(scoring, target, Unit::group) ||
      !suits_tensor_cores(mixing, target, Unit::group) || queries <= kRows / 2 ||
      likely(count_of(scoring.columns)) <= kRows) {
    return false;
  }
  const std::array fetches{fetch_of(scoring.left, scoring.rows, scoring.depths),
                           fetch_of(scoring.right, scoring.columns, scoring.depths),
                           fetch_of(mixing.right, mixing.columns, mixing.depths)};
  if (!std::ranges::all_of(fetches, &Fetch::has_whole_vectors)) return false;
  const bool by_engine = std::ranges::all_of(
      fetches, [&](const Fetch& each) { return as_matrix(each, plan).has_value(); });
  const int depth = (head + kLine - 1) / kLine * kLine;
  const int columns = (outputs + kLine - 1) / kLine * kLine;
  const bool is_wide = std::max(depth, columns) > kLine;
  const int keys = is_wide && !by_engine ? 64 : 128;

  const plan::Schedule& schedule = attention.stages[kScores].schedule;
  const bool is_short = queries <= kRows || estimate(count_of(scoring.batches)) * queries <=
                                                int64_t{kRows} * target.processors;
  const auto groups = static_cast<int>(
      schedule.choose("groups", is_short ? 1 : 2, 1, by_engine && !is_wide ? 3 : 2));
  const int turns = schedule.decide("turns", true) ? groups : 1;
  const int stages = is_wide && keys > 64 ? 2 : 4;
  attention.scoring_tiles = {Unit::group, groups * kRows, keys,  kRows,       keys,
                             depth,       stages,         turns, depth - head};
  attention.mixing_tiles = {Unit::group, groups * kRows, columns, kRows, columns, keys, stages};
  return true;
}

/// Takes the largest tiles that the rows fill, that fit, and that leave no processor idle.
bool choose_tilings(FusedAttention& attention, const plan::Plan& plan, const Target& target) {
  const bool uses_warps = suits_tensor_cores(attention.scoring, target);
  const auto head = count_of(attention.scoring.depths).constant();
  const auto outputs = count_of(attention.mixing.columns).constant();
  if (!head || !outputs || std::max(*head, *outputs) > kWidestHead ||
      std::min({*head, *outputs, estimate(count_of(attention.scoring.columns))}) < kLeastSize ||
      uses_warps != suits_tensor_cores(attention.mixing, target)) {
    return false;
  }
  if (choose_group_tilings(attention, static_cast<int>(*head), static_cast<int>(*outputs), plan,
                           target))
    return true;
  const auto padded = [](int64_t size) {
    return static_cast<int>(std::bit_ceil(std::max<uint64_t>(size, 16)));
  };
  const int depth = padded(*head);
  const int columns = padded(*outputs);
  const int64_t queries = estimate(count_of(attention.scoring.rows));
  const int across = uses_warps ? 1 : kRowThreads;
  const int fewest_rows = uses_warps ? 16 : 4;
  for (const auto [unit, rows, part_rows, keys] : kCandidates) {
    if ((unit == Unit::warp) != uses_warps) continue;
    if (rows > fewest_rows && 2 * queries <= rows) continue;
    const bool is_tall = rows > 64;
    if (is_tall &&
        (std::max(depth, columns) > 64 || !is_narrow_float(attention.mixing.left->type) ||
         block_count(attention, rows) < int64_t{2} * target.processors))
      continue;
    attention.scoring_tiles = {unit, rows, keys, part_rows, keys / across, depth, 2};
    attention.mixing_tiles = {unit, rows, columns, part_rows, columns / across, keys, 2};
    // One block alone on a processor would leave it waiting at every barrier.
    const int resident = target.has_asynchronous_copies() && rows > fewest_rows ? 2 : 1;
    if (resident * shared_bytes(attention) <= target.shared_bytes) return true;
  }
  return false;
}

/// It may depend on open sizes.
Expr parts_for_keys(const FusedAttention& attention, const Target& target) {
  constexpr int64_t kWarpsPerProcessor = 8;
  constexpr int64_t kFewestSteps = 4;
  constexpr int64_t kMostParts = 64;
  const Tiling& tiling = attention.scoring_tiles;
  const Product& scoring = attention.scoring;
  const bool has_extra_stores =
      attention.stages[kMaximum].stores.size() > 1 || attention.stages[kSum].stores.size() > 1;
  if (has_extra_stores || !count_of(scoring.rows).constant()) return 1;
  const Expr blocks =
      count_of(scoring.batches) * ceiling_divide(count_of(scoring.rows), tiling.rows);
  const int64_t wanted = tiling.unit == Unit::group ? target.processors
                                                    : kWarpsPerProcessor * target.processors *
                                                          kWarpSize / tiling.threads();
  if (!blocks.constant() && count_of(scoring.rows).offset() > tiling.rows) return 1;
  const Expr most =
      minimum(count_of(scoring.columns) / (kFewestSteps * tiling.columns), kMostParts);
  return maximum(minimum(wanted / maximum(blocks, 1), most), 1);
}

/// Each part is an attention of its own, with no normalisation, that also stores its maximum and
/// its sum.
class KeySplitter {
 public:
  KeySplitter(const plan::Kernel& kernel, const FusedAttention& attention, plan::Plan& plan,
              const Expr& parts)
      : kernel_(kernel),
        attention_(attention),
        plan_(plan),
        keys_(count_of(attention.scoring.columns)),
        part_(plan::fresh_variable(parts)),
        key_(plan::fresh_variable(ceiling_divide(keys_, parts * kPartMultiple) * kPartMultiple)),
        maxima_(partial({})),
        sums_(partial({})),
        totals_(partial(attention.mixing.columns)) {}

  plan::Kernel attend() {
    std::vector<plan::Stage> stages = attention_.stages;
    const Scalar reduced = plan::make_reduced(kType);
    const auto hand_on = [&](int role, std::vector<Expr> variables, const Scalar& value) {
      const Scalar load = local(value->type, variables);
      stages[role].variables = std::move(variables);
      stages[role].stores = {store_to(load, value)};
      return load;
    };
    const auto reduce = [&](int role, const Scalar& term) {
      stages[role].reduction->variables = {key_};
      stages[role].reduction->term = term;
    };
    const Product& scoring = attention_.scoring;
    stages[kScores].reduction->term =
        product_of(scoring.left, in_part(scoring.right, scoring.columns, 0));
    const Scalar scores =
        hand_on(kScores, {key_},
                in_part(as(kType, stages[kScores].stores[0].value), scoring.columns, -HUGE_VAL));
    reduce(kMaximum, scores);
    const Scalar base = hand_on(kMaximum, {}, plan::safe_base(reduced));
    stages[kMaximum].stores.push_back(store_to(maxima_, reduced));
    const Scalar exponentials =
        hand_on(kExponentials, {key_}, exponential_of_difference(scores, base));
    reduce(kSum, exponentials);
    const Scalar one = hand_on(kSum, {}, plan::make_number(kType, 1));
    stages[kSum].stores.push_back(store_to(sums_, reduced));
    const Product& mixing = attention_.mixing;
    const Scalar weights =
        hand_on(kWeights, {key_}, as(mixing.left->type, product_of(exponentials, one)));
    reduce(kContraction, product_of(weights, in_part(mixing.right, mixing.depths, 0)));
    stages[kContraction].stores = {store_to(totals_, reduced)};
    return {with_part(), std::move(stages), kernel_.reason + "; the keys are split into parts"};
  }

  plan::Kernel join() {
    const Scalar reduced = plan::make_reduced(kType);
    const Scalar maximum = local(kType, {});
    const Scalar sum = local(kType, {});
    const Scalar share = exponential_of_difference(maxima_, plan::safe_base(maximum));
    const auto over_parts = [&](int role, Operation operation, const Scalar& term) {
      plan::Stage stage = attention_.stages[role];
      stage.reduction = {operation, {part_}, term};
      return stage;
    };
    std::vector<plan::Stage> stages{
        over_parts(kMaximum, Operation::maximum, maxima_),
        over_parts(kSum, Operation::add, product_of(share, sums_)),
        over_parts(kContraction, Operation::add, product_of(share, totals_))};
    stages[0].stores = {store_to(maximum, reduced)};
    stages[1].stores = {store_to(sum, reduced)};
    for (plan::Store& store : stages[2].stores)
      store.value = with_reduced(store.value, attention_.stated_totals(maximum, sum, reduced));
    return {kernel_.shared, std::move(stages), "it joins the parts of the keys"};
  }

 private:
  static Scalar as(ElementType type, const Scalar& value) {
    return value->type == type ? value : plan::make_operation(Operation::cast, type, {value});
  }

  static Scalar product_of(const Scalar& left, const Scalar& right) {
    return plan::apply(Operation::multiply, {as(kType, left), as(kType, right)});
  }

  static plan::Store store_to(const Scalar& load, const Scalar& value) {
    return {load->buffer, load->indices, value};
  }

  std::vector<Expr> with_part() const {
    std::vector<Expr> variables = kernel_.shared;
    variables.push_back(part_);
    return variables;
  }

  /// These give a load from a new buffer, with an element for each value of the variables.
  Scalar added(ElementType type, const std::vector<Expr>& variables, plan::Storage storage) {
    const Shape shape = extents_of(variables);
    return plan::make_load(type, plan_.add({type, shape, storage, "partial attention"}),
                           {flatten(variables, shape)});
  }

  Scalar local(ElementType type, const std::vector<Expr>& variables) {
    return added(type, variables, plan::Storage::local);
  }

  Scalar partial(const std::vector<Expr>& inner) {
    std::vector<Expr> variables = with_part();
    variables.insert(variables.end(), inner.begin(), inner.end());
    return added(kType, variables, plan::Storage::workspace);
  }

  Scalar in_part(const Scalar& value, const std::vector<Expr>& keys, double outside) const {
    const Expr position = part_ * extent_of(key_) + key_;
    return plan::make_choice({keys_ - 1 - position}, substitute(value, digits_of(keys, position)),
                             plan::make_number(value->type, outside));
  }

  const plan::Kernel& kernel_;
  const FusedAttention& attention_;
  plan::Plan& plan_;
  Expr keys_;
  Expr part_;
  Expr key_;  ///< Within a part.
  Scalar maxima_;
  Scalar sums_;
  Scalar totals_;
};

}  // namespace

std::optional<FusedAttention> as_fused_attention(const plan::Kernel& kernel, const plan::Plan& plan,
                                                 const Target& target) {
  const auto found =
      kernel.stages.size() == kRoles ? as_attention(kernel.stages, plan) : std::nullopt;
  const auto factors = found ? factors_of(kernel.stages[kScores]) : std::nullopt;
  if (!factors || (*factors)[0]->type != kType) return std::nullopt;
  const plan::Stage& first = kernel.stages[kScores];
  const plan::Stage& last = kernel.stages[kContraction];
  const int side = variables_in((*factors)[0], first.variables).empty() ? 0 : 1;
  const Scalar& queries = (*factors)[side];
  const Scalar& keys = (*factors)[1 - side];
  if (!variables_in(queries, first.variables).empty()) return std::nullopt;
  std::vector<Expr> batches;
  std::vector<Expr> rows;
  for (const Expr& variable : kernel.shared) {
    const bool is_batch = depends_on(keys, variable) || depends_on(found->values, variable);
    (is_batch ? batches : rows).push_back(variable);
  }
  // Heads that share keys share a tile only if the queries are too few to fill one.
  const auto longest = std::ranges::max_element(
      rows, {}, [](const Expr& row) { return extent_of(row).constant().value_or(kAmpleQueries); });
  if (longest != rows.end() &&
      extent_of(*longest).constant().value_or(kAmpleQueries) >= kAmpleQueries) {
    const Expr query = *longest;
    rows.erase(longest);
    batches.insert(batches.end(), rows.begin(), rows.end());
    rows = {query};
  }
  FusedAttention attention{
      *found,
      {{queries, keys, batches, rows, first.variables}, first.reduction->variables},
      {{found->weights, found->values, batches, rows, last.variables}, last.reduction->variables}};
  narrow_operands(attention.scoring);
  narrow_operands(attention.mixing);
  if (!choose_tilings(attention, plan, target)) return std::nullopt;
  read_bounds(attention, plan);
  return attention;
}

TileGrid grid_of(const FusedAttention& attention) {
  const int rows = attention.scoring_tiles.rows;
  const Expr tile = plan::fresh_variable(ceiling_divide(count_of(attention.scoring.rows), rows));
  std::vector<Expr> variables = attention.scoring.batches;
  // Later queries see more keys, and long tiles should start first.
  const bool is_uneven = attention.end.has_variables();
  variables.insert(is_uneven ? variables.begin() : variables.end(), tile);
  return {variables, (is_uneven ? extent_of(tile) - 1 - tile : tile) * rows, 0};
}

std::vector<plan::Kernel> split_keys(plan::Kernel kernel, const FusedAttention& attention,
                                     plan::Plan& plan, const Target& target) {
  kernel.reason = fmt::format("fused: the scores stay on chip, in tiles of {} by {}",
                              attention.scoring_tiles.rows, attention.scoring_tiles.columns);
  const Expr parts = parts_for_keys(attention, target);
  if (parts.interval().upper < 2) return {kernel};
  KeySplitter splitter(kernel, attention, plan, parts);
  return {splitter.attend(), splitter.join()};
}

}  // namespace sessile::gpu
