// Sizes here are expressions: constants for fixed shapes, and worked out in each run for open ones.

#include "backend/cpu/tasks.h"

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

Expr count_of(const std::vector<Expr>& variables) { return element_count(extents_of(variables)); }
Expr at_least_one(const Expr& value) { return maximum(value, 1); }
Expr clamp(const Expr& value, const Expr& least, const Expr& most) {
  return minimum(maximum(value, least), most);
}

/// For one value of the stage's variables.
Expr element_work(const Stage& stage) {
  Expr work = plan::count_instructions(stored_values(stage)) + 1;
  if (stage.reduction) {
    const int each = stage.reduction->term ? plan::count_instructions({stage.reduction->term}) : 0;
    work = work + count_of(stage.reduction->variables) * (plan::factors_of(stage) ? 1 : each + 1);
  }
  return upper_bound(work);
}

Expr work_of(const Stage& stage) {
  return upper_bound(count_of(stage.variables)) * element_work(stage);
}

Expr chosen(const plan::Schedule& schedule, const char* knob, const Expr& usual, int64_t most) {
  const int64_t value = schedule.choose(knob, estimate(usual), 1, most);
  return schedule.is_given(knob) ? value : usual;
}

/// Replaces a variable of the stage by its part within a piece.
Tile cut_in_place(Stage& stage, const Expr& variable, const Expr& size) {
  if (variable.constant()) return {};
  Tile tile = cut_variable(variable, size);
  substitute(stage, {{number_of(variable), tile.value}});
  std::ranges::replace(stage.variables, variable, tile.inner);
  stage.variables = plan::without_constants(std::move(stage.variables));
  return tile;
}

class Cutter {
 public:
  Cutter(const plan::Kernel& kernel, const std::vector<std::optional<Product>>& products,
         const plan::Plan& plan, const Machine& machine)
      : kernel_(kernel),
        products_(products),
        plan_(plan),
        target_(machine.target),
        threads_(machine.threads),
        least_work_(std::max<int64_t>(kLeastTaskWork / machine.shrinkage, 1)),
        most_work_(std::max<int64_t>(kMostTaskWork / machine.shrinkage, 1)) {
    tasks_.stages = kernel.stages;
  }

  Tasks run() && {
    Expr work;
    for (const Stage& stage : kernel_.stages)
      work = work + (stage.is_fallback ? 0 : work_of(stage));
    if (kernel_.stages.size() > 1) {
      cut_shared(work);
    } else if (const auto& product = products_[0]) {
      cut_product(tasks_.stages[0], *product);
    } else {
      cut_loop_nest(tasks_.stages[0]);
    }
    tasks_.variables = plan::without_constants(std::move(tasks_.variables));
    work = work * count_of(kernel_.shared);
    const Expr pieces = count_of(tasks_.variables);
    const Expr tasks = at_least_one(work / (2 * least_work_));
    tasks_.bundle =
        cut_variable(plan::fresh_variable(pieces),
                     work.constant() || !may_be_small_ ? 1 : name(ceiling_divide(pieces, tasks)));
    return std::move(tasks_);
  }

 private:
  Expr name(const Expr& size) { return tasks_.sizes.name(at_least_one(size)); }

  /// How many of `count` pieces of the given work make a task.
  Expr pieces_per_task(const Expr& count, const Expr& piece_work) const {
    const Expr work = clamp(piece_work, 1, most_work_);
    return at_least_one(
        clamp(count / (threads_ * kTasksPerThread), least_work_ / work, most_work_ / work));
  }

  /// The size of tile for a variable: near `wanted`, a multiple of `grain`, and such that threads
  /// get equal numbers of tasks, given that there are `others` tasks for each tile. An extent from
  /// `shared_from` on is divided among the threads in any case.
  Expr balanced_size(const Expr& variable, const Expr& wanted, int64_t grain, const Expr& others,
                     const Expr& shared_from = Expr::kLargestSymbol) {
    const Expr extent = extent_of(variable);
    const Expr grains = at_least_one(wanted / grain);
    if (grains == 1) return grain;
    const Expr is_shared = maximum(indicator(extent - grains * grain - 1),
                                   indicator(minimum(extent - shared_from, threads_ - 1 - others)));
    const Expr multiple = at_least_one(minimum(is_shared, others % threads_) * threads_);
    const Expr total = ceiling_divide(extent, grain);
    const Expr tiles = name(ceiling_divide(total, grains * multiple) * multiple);
    return name(minimum(ceiling_divide(total, tiles), grains.interval().upper)) * grain;
  }

  void cut_loop_nest(Stage& stage) {
    const std::vector<Expr> variables = stage.variables;
    if (variables.empty()) return;
    const Expr wanted =
        chosen(stage.schedule, "task_elements",
               pieces_per_task(count_of(variables), element_work(stage)), typical_count(variables));
    const Expr along = stage.reduction ? variables.back() : lane_variable(stage);
    const auto across = stage.reduction ? std::nullopt : crossing_variable(stage, along);
    const int lanes = lanes_for(stage, target_);
    const bool fills_lanes = !reduces_along_memory(stage, plan_);
    const auto grain_of = [&](const Expr& variable) -> int64_t {
      // A scan's task walks through all rows, and should take a page of each.
      const bool is_wide_scan =
          stage.is_sequential && typical_count({along}) >= 128 * lanes * threads_;
      if (variable == along && fills_lanes) return int64_t{is_wide_scan ? 128 : 4} * lanes;
      return variable == across ? lanes : 1;
    };

    // A window keeps its second variable whole if its borders are resolved at compile time.
    const bool is_window = stage.reduction && !stage.is_sequential && fills_lanes &&
                           variables.size() > 2 && extent_of(variables.end()[-2]).constant() &&
                           extent_of(along).constant();
    std::vector<Expr> order = variables;
    std::ranges::stable_partition(
        order, [&](const Expr& variable) { return variable != along && variable != across; });
    size_t cut = order.size() - (is_window ? 3 : 1);
    const auto inside = [&](size_t from) {
      return count_of({order.begin() + static_cast<int64_t>(from), order.end()});
    };
    // A square needs both of its variables, so only the outer one is ever cut.
    if (across) cut = std::min(cut, order.size() - 2);
    // An open extent may be all the work there is.
    while (cut > 0 && extent_of(order[cut]).constant() && estimate(inside(cut)) <= estimate(wanted))
      --cut;

    tasks_.variables.assign(order.begin(), order.begin() + static_cast<int64_t>(cut));
    std::erase_if(stage.variables, [&](const Expr& variable) {
      return std::ranges::count(tasks_.variables, variable) > 0;
    });
    may_be_small_ = cut > 0;
    const Expr size = balanced_size(order[cut], wanted / at_least_one(inside(cut + 1)),
                                    grain_of(order[cut]), count_of(tasks_.variables));
    tasks_.variables.push_back(cut_in_place(stage, order[cut], size).outer);
  }

  /// A piece is a block of rows and some panels. Consecutive ones share their rows, so that a
  /// thread keeps to its own rows where there are many, and to its own panels where there are few.
  void cut_product(Stage& stage, const Product& product) {
    const plan::Contraction& contraction = product.contraction;
    const std::vector<Expr> inner_rows = flattenable_suffix({&stage, 1}, contraction.rows);
    std::ranges::copy_if(stage.variables, std::back_inserter(tasks_.variables),
                         [&](const Expr& each) {
                           return std::ranges::count(inner_rows, each) +
                                      std::ranges::count(contraction.columns, each) ==
                                  0;
                         });
    std::erase_if(stage.variables, [&](const Expr& variable) {
      return std::ranges::count(tasks_.variables, variable) > 0;
    });
    const Expr row = flatten_variables(stage, inner_rows);
    const Expr column = flatten_variables(stage, contraction.columns);

    const Expr batches = count_of(tasks_.variables);
    const int64_t width = product.tile.columns();
    const int64_t rows = std::max<int64_t>(typical_count({row}), 1);
    const int64_t panels = estimate(at_least_one(ceiling_divide(product.columns, width)));
    const int64_t panel_work = estimate(at_least_one(product.depth)) * width;
    const bool is_resident =
        panels * panel_work * size_of(contraction.right->type) <= target_.level2_bytes / 2;
    const Expr block = block_of_rows(stage, product, row, column, panels, panel_work, is_resident);

    const bool takes_whole_width =
        is_resident &&
        (extent_of(row).constant()
             ? estimate(batches * ceiling_divide(rows, block)) >= threads_ * kTasksPerThread
             : panels < threads_);
    const int64_t worthwhile = 2 * least_work_ / (std::min(estimate(block), rows) * panel_work);
    const int64_t task_panels = stage.schedule.choose(
        "task_panels", takes_whole_width ? panels : std::clamp<int64_t>(worthwhile, 1, panels), 1,
        panels);
    tasks_.variables.push_back(cut_in_place(stage, row, block).outer);
    const bool cuts_columns = task_panels < panels || !product.columns.constant();
    tasks_.reason = !cuts_columns ? "1D tiling: a task takes some rows and the whole width"
                    : is_resident ? "2D tiling: the rows alone would give too few tasks"
                                  : "2D tiling: the right operand does not fit in cache whole";
    if (cuts_columns)
      tasks_.variables.push_back(cut_in_place(stage, column, task_panels * width).outer);
    may_be_small_ = !batches.constant() || panels * panel_work < 4 * least_work_;
  }

  Expr block_of_rows(const Stage& stage, const Product& product, const Expr& row,
                     const Expr& column, int64_t panels, int64_t panel_work, bool is_resident) {
    constexpr int64_t kMostRows = 256;
    constexpr int64_t kFewestRows = 48;
    const Expr batches = count_of(tasks_.variables);
    const int64_t rows = std::max<int64_t>(typical_count({row}), 1);
    const int64_t row_work = panels * panel_work;
    // With fewer rows, threads divide the panels.
    const int64_t divided_from = panels < threads_ ? 0 : panels * product.tile.columns() / 2;
    Expr shared_from = std::max(divided_from, (4 * least_work_ + row_work - 1) / row_work);
    int64_t wanted = is_resident && rows >= divided_from
                         ? std::clamp(most_work_ / row_work, kFewestRows, kMostRows)
                         : kMostRows;
    if (product.packs_in_task && estimate(batches) * panels >= threads_) {
      wanted = kMostRowsBesidePanel;
      shared_from = Expr::kLargestSymbol;
    }
    wanted = stage.schedule.choose("task_rows", wanted, 1, std::min(rows, 16 * kMostRows));
    if (stage.schedule.is_given("task_rows")) shared_from = Expr::kLargestSymbol;
    int64_t grain = product.tile.rows;
    // Whole squares, and whole cache lines of the output, where the register tile allows it.
    if (const int64_t both = std::lcm(grain, product.tile.lanes);
        crossing_variable(stage, column) && both <= wanted && rows > 8 * both)
      grain = both;
    return balanced_size(row, wanted, grain, batches, shared_from);
  }

  /// How many values of the tiled variables a piece of a kernel with several stages covers.
  Expr shared_tile(const Expr& tiled, const Expr& work) {
    constexpr int64_t kFewestRows = 24;
    constexpr int64_t kRowsThatAmortiseLoads = 96;
    int64_t grain = 1;
    std::optional<Expr> product_rows;
    bool packs_in_task = false;
    int64_t right_bytes = 0;
    for (const std::optional<Product>& product : products_) {
      if (!product) continue;
      const Expr rows = at_least_one(count_of(product->contraction.rows));
      product_rows = minimum(product_rows.value_or(rows), rows);
      packs_in_task = packs_in_task || product->packs_in_task;
      right_bytes += estimate(product->columns * product->depth * extent_of(kernel_.stream.block)) *
                     size_of(product->contraction.right->type);
      if (rows == 1 && std::lcm(grain, product->tile.rows) <= kFewestRows)
        grain = std::lcm(grain, product->tile.rows);
    }
    const Expr bytes = at_least_one(local_bytes());
    const Expr others = count_of(tasks_.variables);
    Expr wanted = minimum(pieces_per_task(extent_of(tiled) * others, work),
                          at_least_one(target_.level1_bytes / 2 / bytes));
    Expr shared_from = Expr::kLargestSymbol;
    if (product_rows) {
      // A task that copies or fetches its right operands needs more rows to repay that.
      const bool pays_for_operands = packs_in_task || right_bytes > target_.level2_bytes / 2;
      const Expr most =
          ceiling_divide(kRowsThatAmortiseLoads * (pays_for_operands ? 3 : 1), *product_rows);
      const Expr fitting =
          clamp(target_.level2_bytes / 2 / bytes, at_least_one(kFewestRows / *product_rows), most);
      wanted = wanted.constant() && fitting.constant() ? maximum(wanted, fitting)
               : bytes.constant() ? maximum(fitting, target_.level1_bytes / 2 / bytes)
                                  : fitting;
      shared_from = 4 * least_work_ / at_least_one(work);
    }
    const plan::Schedule& schedule = kernel_.stages[0].schedule;
    wanted = chosen(schedule, "shared_rows", wanted,
                    std::min(typical_count({tiled}), 16 * estimate(wanted)));
    if (schedule.is_given("shared_rows")) shared_from = Expr::kLargestSymbol;
    return balanced_size(tiled, wanted, estimate(wanted) >= grain ? grain : 1, others, shared_from);
  }

  /// For one value of the shared variables.
  Expr local_bytes() const {
    Expr bytes;
    std::set<plan::BufferId> counted;
    for (const Stage& stage : kernel_.stages) {
      if (stage.is_fallback) continue;
      // An elementwise stage mostly overwrites what it reads.
      const bool is_new =
          stage.reduction || &stage == kernel_.stages.data() || stage.stores.size() > 1;
      for (const plan::Store& store : stage.stores) {
        const plan::Buffer& buffer = plan_.buffers[store.buffer];
        if (buffer.storage == plan::Storage::local && counted.insert(store.buffer).second && is_new)
          bytes = bytes + element_count(buffer.shape) * size_of(buffer.type);
      }
    }
    return bytes;
  }

  void cut_shared(const Expr& work) {
    // A tile of rows shares one right operand, so it cannot span batches.
    std::vector<Expr> tiled = kernel_.shared;
    std::erase_if(tiled, [&](const Expr& variable) {
      return std::ranges::any_of(products_, [&](const auto& product) {
        return product && varies_with(product->contraction.right, variable, plan_);
      });
    });
    tiled = flattenable_suffix(kernel_.stages, tiled);
    tasks_.variables = kernel_.shared;
    std::erase_if(tasks_.variables,
                  [&](const Expr& variable) { return std::ranges::count(tiled, variable) > 0; });
    may_be_small_ = !tasks_.variables.empty();
    if (tiled.empty()) return;
    const Expr whole = plan::fresh_variable(count_of(tiled));
    tasks_.shared_count = shared_tile(whole, work);
    const Tile tile = cut_variable(whole, tasks_.shared_count);
    tasks_.variables.push_back(tile.outer);
    tasks_.row = tile.inner;
    const Coordinates digits = unflatten(tile.value, extents_of(tiled));
    Substitution values;
    for (size_t digit = 0; digit < tiled.size(); ++digit)
      values[number_of(tiled[digit])] = digits[digit];
    const auto in_tile = [&](plan::BufferId id, const Expr& position) {
      const plan::Buffer& buffer = plan_.buffers[id];
      return buffer.storage == plan::Storage::local
                 ? position + tile.inner * element_count(buffer.shape)
                 : position;
    };
    for (Stage& stage : tasks_.stages) {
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
  }

  const plan::Kernel& kernel_;
  const std::vector<std::optional<Product>>& products_;
  const plan::Plan& plan_;
  const CpuTarget& target_;
  int64_t threads_;
  int64_t least_work_;
  int64_t most_work_;
  Tasks tasks_;
  /// Whether open sizes can leave many pieces with little work in each.
  bool may_be_small_ = false;
};

}  // namespace

Tasks cut_into_tasks(const plan::Kernel& kernel,
                     const std::vector<std::optional<Product>>& products, const plan::Plan& plan,
                     const Machine& machine) {
  return Cutter(kernel, products, plan, machine).run();
}

}  // namespace sessile::cpu
