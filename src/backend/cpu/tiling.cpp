#include "backend/cpu/tiling.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/elementwise.h"
#include "plan/analysis/access.h"

namespace sessile::cpu {
namespace {

using plan::Scalar;
using plan::Stage;
using plan::typical_count;

// Work is counted in elements times instructions. A task should dwarf the cost of handing it out,
// yet leave enough tasks to even out the threads.
constexpr int64_t kLeastTaskWork = 1 << 15;
constexpr int64_t kMostTaskWork = 1 << 19;
constexpr int64_t kTasksPerThread = 4;

int64_t divide_up(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }
int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }
int64_t at_least_one(int64_t value) { return std::max<int64_t>(value, 1); }

/// For one value of the stage's variables.
int64_t element_work(const Stage& stage) {
  int64_t work = cost_of(stored_values(stage)) + 1;
  if (stage.reduction) {
    const int each = stage.reduction->term ? cost_of({stage.reduction->term}) : 0;
    work += typical_count(stage.reduction->variables) * (plan::factors_of(stage) ? 1 : each + 1);
  }
  return work;
}

/// How many of `count` pieces of the given work make a task.
int64_t pieces_per_task(int64_t count, int64_t work, const Machine& machine) {
  work = std::clamp<int64_t>(work, 1, kMostTaskWork);
  const int64_t share = count / (machine.threads * kTasksPerThread);
  return at_least_one(std::clamp(share, kLeastTaskWork / work, kMostTaskWork / work));
}

/// Replaces a variable of the stage by its part within a task.
Tile cut_in_place(Stage& stage, const Expr& variable, const Expr& size) {
  if (variable.constant()) return {};
  Tile tile = cut_variable(variable, size);
  substitute(stage, {{number_of(variable), tile.value}});
  std::ranges::replace(stage.variables, variable, tile.inner);
  stage.variables = plan::without_constants(std::move(stage.variables));
  return tile;
}

/// The size of tile for a variable: near `wanted`, a multiple of `grain`, and such that threads get
/// equal numbers of tasks, given that there are `others` tasks for each tile.
int64_t balanced_size(const Expr& variable, int64_t wanted, int64_t grain, int64_t others,
                      const Machine& machine) {
  const auto extent = extent_of(variable).constant();
  const int64_t grains = at_least_one(wanted / grain);
  if (!extent) return grains * grain;
  const int64_t total = at_least_one(divide_up(*extent, grain));
  int64_t tiles = divide_up(total, grains);
  if (tiles > 1 && others % machine.threads != 0) tiles = round_up(tiles, machine.threads);
  return divide_up(total, tiles) * grain;
}

/// The same balance for an open extent, worked out in each run: a size of at most `most` that gives
/// a multiple of `parts` tiles.
Expr size_in_each_run(const Expr& variable, int64_t most, int64_t grain, int64_t parts) {
  const Expr extent = extent_of(variable);
  if (extent.constant() || most <= grain) return most;
  const Expr tiles = maximum(ceiling_divide(extent, most * parts), 1) * parts;
  return minimum(maximum(ceiling_divide(extent, tiles * grain), 1) * grain, most);
}

Tasks cut_loop_nest(Stage stage, const plan::Plan& plan, const Machine& machine) {
  const std::vector<Expr> variables = stage.variables;
  if (variables.empty()) return {{}, {std::move(stage)}};
  const int64_t count = typical_count(variables);
  const int64_t wanted = stage.schedule.choose(
      "task_elements", pieces_per_task(count, element_work(stage), machine), 1, count);
  const Expr along = stage.reduction ? variables.back() : lane_variable(stage);
  const auto across = stage.reduction ? std::nullopt : crossing_variable(stage, along);
  const int lanes = lanes_for(stage, machine.target);
  const bool fills_lanes = !reduces_along_memory(stage, plan);
  const auto grain_of = [&](const Expr& variable) -> int64_t {
    if (variable == along && fills_lanes) return int64_t{4} * lanes;
    return variable == across ? lanes : 1;
  };
  // A window keeps its second variable whole, because its borders are resolved at compile time.
  const bool is_window =
      stage.reduction && !stage.is_sequential && fills_lanes && variables.size() > 2;
  std::vector<Expr> order = variables;
  std::ranges::stable_partition(
      order, [&](const Expr& variable) { return variable != along && variable != across; });
  size_t cut = order.size() - (is_window ? 3 : 1);
  const auto inside = [&] {
    return at_least_one(
        typical_count({order.begin() + static_cast<int64_t>(cut) + 1, order.end()}));
  };
  // A square needs both of its variables, so only the outer one is ever cut.
  if (across) cut = std::min(cut, order.size() - 2);
  while (cut > 0 && inside() * typical_count({order[cut]}) <= wanted) --cut;
  Tasks tasks;
  tasks.variables.assign(order.begin(), order.begin() + static_cast<int64_t>(cut));
  std::erase_if(stage.variables, [&](const Expr& variable) {
    return std::ranges::count(tasks.variables, variable) > 0;
  });
  const int64_t size = balanced_size(order[cut], wanted / inside(), grain_of(order[cut]),
                                     typical_count(tasks.variables), machine);
  tasks.variables.push_back(cut_in_place(stage, order[cut], size).outer);
  tasks.stages = {std::move(stage)};
  return tasks;
}

/// A task is a block of rows and some panels. Consecutive tasks share their rows, so that a thread
/// keeps to its own rows where there are many, and to its own panels where there are few.
Tasks cut_product(Stage stage, const Product& product, const Machine& machine) {
  constexpr int64_t kMostRows = 256;
  constexpr int64_t kFewestRows = 48;
  Tasks tasks;
  const std::vector<Expr> inner_rows = flattenable_suffix({&stage, 1}, product.contraction.rows);
  for (const Expr& variable : stage.variables) {
    if (std::ranges::count(inner_rows, variable) +
            std::ranges::count(product.contraction.columns, variable) ==
        0) {
      tasks.variables.push_back(variable);
    }
  }
  std::erase_if(stage.variables, [&](const Expr& variable) {
    return std::ranges::count(tasks.variables, variable) > 0;
  });
  const Expr row = flatten_variables(stage, inner_rows);
  const Expr column = flatten_variables(stage, product.contraction.columns);

  const int64_t batches = at_least_one(typical_count(tasks.variables));
  const int64_t rows = at_least_one(typical_count({row}));
  const int64_t depth = at_least_one(estimate(product.depth));
  const int64_t panels = at_least_one(divide_up(estimate(product.columns), product.tile.columns()));
  const int64_t panel_bytes =
      depth * product.tile.columns() * size_of(product.contraction.right->type);
  const bool is_resident = machine.tiled_dimensions == 0
                               ? panels * panel_bytes <= machine.target.level2_bytes / 2
                               : machine.tiled_dimensions == 1;
  const int64_t row_work = panels * product.tile.columns() * depth;
  int64_t wanted =
      is_resident ? std::clamp(kMostTaskWork / row_work, kFewestRows, kMostRows) : kMostRows;
  const bool is_large = rows * row_work >= 4 * kLeastTaskWork;
  const bool splits_rows = rows >= panels * product.tile.columns() / 2 || panels < machine.threads;
  if (is_large && splits_rows && batches < machine.threads)
    wanted = std::min(wanted, round_up(divide_up(rows, machine.threads), product.tile.rows));
  if (!splits_rows || (!extent_of(row).constant() && panels >= machine.threads)) wanted = kMostRows;
  if (product.packs_in_task && batches * panels >= machine.threads)
    wanted = extent_of(row).constant() ? kMostRowsBesidePanel : kMostRows;
  wanted = stage.schedule.choose("task_rows", wanted, 1, std::min(rows, 16 * kMostRows));
  const bool is_transposed = crossing_variable(stage, column).has_value();
  int64_t grain = product.tile.rows;
  // Whole squares, and whole cache lines of the output, where the register tile allows it.
  if (const int64_t both = std::lcm(grain, product.tile.lanes);
      is_transposed && both <= wanted && rows > 8 * both)
    grain = both;
  const int64_t block = balanced_size(row, wanted, grain, batches, machine);
  const bool fits_whole_width =
      is_resident && (extent_of(row).constant() || panels < machine.threads) &&
      batches * divide_up(rows, block) >= machine.threads * kTasksPerThread;
  const bool takes_whole_width =
      machine.tiled_dimensions == 0 ? fits_whole_width : machine.tiled_dimensions == 1;
  const int64_t usual_panels =
      takes_whole_width
          ? panels
          : std::clamp<int64_t>(
                2 * kLeastTaskWork / at_least_one(std::min(block, rows) * row_work / panels), 1,
                panels);
  const int64_t task_panels = stage.schedule.choose("task_panels", usual_panels, 1, panels);
  const Expr size =
      size_in_each_run(row, block, grain, panels < machine.threads ? machine.threads : 1);
  tasks.variables.push_back(cut_in_place(stage, row, size).outer);
  const bool cuts_columns = task_panels < panels || !product.columns.constant();
  tasks.reason = !cuts_columns ? "1D tiling: a task takes some rows and the whole width"
                 : is_resident ? "2D tiling: the rows alone would give too few tasks"
                               : "2D tiling: the right operand does not fit in cache whole";
  if (cuts_columns) {
    tasks.variables.push_back(
        cut_in_place(stage, column, task_panels * product.tile.columns()).outer);
  }
  tasks.stages = {std::move(stage)};
  return tasks;
}

/// How many values of the tiled variables a task of a kernel with several stages covers.
int64_t shared_tile(const plan::Kernel& kernel, const std::vector<std::optional<Product>>& products,
                    const Expr& tiled, int64_t others, const plan::Plan& plan,
                    const Machine& machine) {
  constexpr int64_t kFewestRows = 24;
  constexpr int64_t kRowsThatAmortiseLoads = 96;
  Expr local_bytes = 0;
  int64_t work = 0;
  int64_t grain = 1;
  int64_t product_rows = INT64_MAX;
  bool packs_in_task = false;
  int64_t right_bytes = 0;
  std::set<plan::BufferId> counted;
  for (size_t position = 0; position < kernel.stages.size(); ++position) {
    const Stage& stage = kernel.stages[position];
    if (stage.is_fallback) continue;
    work += typical_count(stage.variables) * element_work(stage);
    for (const plan::Store& store : stage.stores) {
      const plan::Buffer& buffer = plan.buffers[store.buffer];
      // An elementwise stage mostly overwrites what it reads.
      const bool is_new = stage.reduction || position == 0 || stage.stores.size() > 1;
      if (buffer.storage == plan::Storage::local && counted.insert(store.buffer).second && is_new)
        local_bytes = local_bytes + element_count(buffer.shape) * size_of(buffer.type);
    }
    if (!products[position]) continue;
    const int64_t rows = at_least_one(typical_count(products[position]->contraction.rows));
    product_rows = std::min(product_rows, rows);
    packs_in_task = packs_in_task || products[position]->packs_in_task;
    right_bytes += estimate(products[position]->columns * products[position]->depth *
                            extent_of(kernel.stream.block)) *
                   size_of(products[position]->contraction.right->type);
    if (rows == 1 && std::lcm(grain, products[position]->tile.rows) <= 24)
      grain = std::lcm(grain, products[position]->tile.rows);
  }
  // An open size may be far above the typical one.
  const int64_t bytes = at_least_one(estimate(local_bytes)) * (local_bytes.constant() ? 1 : 4);
  const int64_t count = typical_count({tiled}) * others;
  int64_t wanted = std::min(pieces_per_task(count, work, machine),
                            at_least_one(machine.target.level1_bytes / 2 / bytes));
  if (product_rows != INT64_MAX) {
    const int64_t fitting = machine.target.level2_bytes / 2 / bytes;
    // A task that copies or fetches its right operands needs more rows to repay that.
    const bool pays_for_operands = packs_in_task || right_bytes > machine.target.level2_bytes / 2;
    const int64_t most =
        divide_up(kRowsThatAmortiseLoads * (pays_for_operands ? 3 : 1), product_rows);
    wanted = std::max(wanted, std::clamp(fitting, at_least_one(kFewestRows / product_rows), most));

    if (others < machine.threads && work * count >= 4 * kLeastTaskWork) {
      wanted =
          std::min(wanted, round_up(divide_up(typical_count({tiled}), machine.threads), grain));
    }
  }
  wanted = kernel.stages[0].schedule.choose("shared_rows", wanted, 1,
                                            std::min(typical_count({tiled}), 16 * wanted));
  return balanced_size(tiled, wanted, wanted >= grain ? grain : 1, others, machine);
}

Tasks cut_shared(const plan::Kernel& kernel, const std::vector<std::optional<Product>>& products,
                 const plan::Plan& plan, const Machine& machine) {
  // A tile of rows shares one right operand, so it cannot span batches.
  std::vector<Expr> tiled = kernel.shared;
  std::erase_if(tiled, [&](const Expr& variable) {
    return std::ranges::any_of(products, [&](const auto& product) {
      return product && depends_on(product->contraction.right, variable);
    });
  });
  tiled = flattenable_suffix(kernel.stages, tiled);
  Tasks tasks{kernel.shared, kernel.stages};
  std::erase_if(tasks.variables,
                [&](const Expr& variable) { return std::ranges::count(tiled, variable) > 0; });
  if (tiled.empty()) return tasks;
  const Expr whole = plan::fresh_variable(element_count(extents_of(tiled)));
  tasks.shared_count = shared_tile(kernel, products, whole,
                                   at_least_one(typical_count(tasks.variables)), plan, machine);
  tasks.shared_extent = extent_of(whole);
  const auto product =
      std::ranges::find_if(products, [](const auto& each) { return each.has_value(); });
  const Tile tile = cut_variable(
      whole, product == products.end()
                 ? tasks.shared_count
                 : size_in_each_run(whole, tasks.shared_count, product->value().tile.rows,
                                    tasks.variables.empty() ? machine.threads : 1));
  tasks.variables.push_back(tile.outer);
  tasks.row = tile.inner;
  const Coordinates digits = unflatten(tile.value, extents_of(tiled));
  Substitution values;
  for (size_t digit = 0; digit < tiled.size(); ++digit)
    values[number_of(tiled[digit])] = digits[digit];
  const auto in_tile = [&](plan::BufferId id, const Expr& position) {
    const plan::Buffer& buffer = plan.buffers[id];
    return buffer.storage == plan::Storage::local
               ? position + tile.inner * element_count(buffer.shape)
               : position;
  };
  for (Stage& stage : tasks.stages) {
    rewrite(
        stage, [&](const Expr& index) { return substitute(index, values); },
        [&](const Scalar& node) {
          if (node->kind != plan::ScalarKind::load) return node;
          return plan::make_load(node->type, node->buffer,
                                 {in_tile(node->buffer, node->indices[0])});
        });
    for (plan::Store& store : stage.stores)
      store.coordinates[0] = in_tile(store.buffer, store.coordinates[0]);
    if (!tile.inner.constant()) stage.variables.insert(stage.variables.begin(), tile.inner);
  }
  return tasks;
}

}  // namespace

Tile cut_variable(const Expr& variable, const Expr& size) {
  const Expr extent = extent_of(variable);
  const Expr outer = plan::fresh_variable(ceiling_divide(extent, size));
  const Expr inner =
      size == 1 ? Expr(0) : plan::fresh_variable(minimum(size, extent - outer * size));
  return {outer, inner, outer * size + inner};
}

int64_t even_size(int64_t extent, int64_t most) {
  return divide_up(extent, at_least_one(divide_up(extent, most)));
}

Expr upper_bound(const Expr& extent) {
  // Variables only ever shorten a tile.
  return replace(extent, [](const AtomNode& atom) {
    return atom.kind == AtomKind::variable ? std::optional<Expr>(0) : std::nullopt;
  });
}

Expr flatten_variables(Stage& stage, const std::vector<Expr>& variables) {
  if (variables.size() <= 1) return variables.empty() ? Expr(0) : variables[0];
  const Shape extents = extents_of(variables);
  Expr whole = plan::fresh_variable(element_count(extents));
  const Coordinates digits = unflatten(whole, extents);
  Substitution values;
  for (size_t digit = 0; digit < digits.size(); ++digit)
    values[number_of(variables[digit])] = digits[digit];
  substitute(stage, values);
  std::ranges::replace(stage.variables, variables.back(), whole);
  std::erase_if(stage.variables,
                [&](const Expr& variable) { return std::ranges::count(variables, variable) > 0; });
  return whole;
}

std::vector<Expr> flattenable_suffix(std::span<const Stage> stages, std::vector<Expr> variables) {
  constexpr int64_t kShortestRun = 16;
  if (variables.empty()) return variables;
  auto first = variables.begin();
  for (const Stage& stage : stages) {
    for (const plan::Store& store : stage.stores) {
      auto start = variables.end();
      Expr stride = 1;
      while (start != variables.begin() &&
             stride_of(store.coordinates[0], *(start - 1)) == stride) {
        --start;
        stride = stride * extent_of(*start);
      }
      if (estimate(stride) >= kShortestRun) first = std::max(first, start);
    }
  }
  variables.erase(variables.begin(), first);
  return variables;
}

Tasks cut_into_tasks(const plan::Kernel& kernel,
                     const std::vector<std::optional<Product>>& products, const plan::Plan& plan,
                     const Machine& machine) {
  Tasks tasks;
  if (kernel.stages.size() > 1) {
    tasks = cut_shared(kernel, products, plan, machine);
  } else if (const auto& product = products[0]) {
    tasks = cut_product(kernel.stages[0], *product, machine);
  } else {
    tasks = cut_loop_nest(kernel.stages[0], plan, machine);
  }
  tasks.variables = plan::without_constants(std::move(tasks.variables));
  return tasks;
}

}  // namespace sessile::cpu
