#include "backend/gpu/schedule/teams.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/gpu/emit/block_builder.h"
#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/side_by_side.h"
#include "loop/long_sums.h"

namespace sessile::gpu {
namespace {

constexpr int kUsualThreads = 256;
constexpr int kMostThreads = 512;
/// Enough threads on each processor to hide the latency of memory.
constexpr int64_t kThreadsPerProcessor = 1024;
/// Interleaved teams reach whole cache lines only if a block has this many.
constexpr int kFewestInterleavedTeams = 8;
constexpr int kLoadsInFlight = 4;
/// A thread that may add more terms compensates each addition, which waiting for memory hides.
constexpr int64_t kMostPlainTerms = 64;

/// A stage whose last variable, or that of its reduction, counts vectors.
struct Walk {
  plan::Stage stage;
  loop::Lanes lanes;
  /// Whether memory is contiguous along the reduction, so that the lanes are terms.
  bool follows_terms = false;
  /// Which of a scatter's updates are this thread's.
  Guard owned;

  int64_t results() const { return estimate(count_of(stage.variables)); }
  /// How many threads could share the work of one result.
  int64_t terms() const {
    return stage.reduction && !stage.is_sequential ? estimate(count_of(stage.reduction->variables))
                                                   : 1;
  }
};

struct Teams {
  int size = 1;
  int per_block = kUsualThreads;
  /// Whether neighbouring threads belong to neighbouring teams, rather than to one.
  bool are_interleaved = false;

  int threads() const { return size * per_block; }
};

/// A team takes one value of `shared` through all the walks.
struct Job {
  std::vector<Expr> shared;
  std::vector<Walk> walks;
  Teams teams;
  std::vector<plan::BufferId> locals;

  Expr blocks() const { return ceiling_divide(count_of(shared), teams.per_block); }
};

Walk walk_of(plan::Stage stage, int most_lanes) {
  Walk walk{std::move(stage)};
  std::vector<Expr>* list = &walk.stage.variables;
  std::vector<Access> accesses = accesses_of(walk.stage);
  if (auto& reduction = walk.stage.reduction; walk.terms() > 1) {
    const std::vector<Access> terms = accesses_of({reduction->term});
    put_adjacent_last(reduction->variables, terms);
    const Expr& last = reduction->variables.back();
    walk.follows_terms =
        list->empty() || (estimate(extent_of(last)) >= 8 &&
                          adjacent_bytes(terms, last) > adjacent_bytes(terms, list->back()));
    if (walk.follows_terms) {
      list = &reduction->variables;
      accesses = terms;
    }
  }
  if (list->empty()) return walk;
  walk.lanes = split_lanes(walk.stage, list->back(),
                           std::min(most_lanes, widest_lanes(accesses, list->back())));
  *list = plan::without_constants(*list);
  return walk;
}

/// Teams for `count` pieces of work, each of which has `steps` independent steps.
Teams choose_teams(int64_t count, int64_t steps, bool are_interleaved, const Target& target) {
  const int most = std::min(kMostThreads, target.most_threads);
  const int largest = are_interleaved ? most / kFewestInterleavedTeams : most;
  int size = 1;
  const auto should_grow = [&] {
    if (size >= largest || size >= steps) return false;
    const int64_t each = steps / size;
    if (count * size < target.processors * kThreadsPerProcessor &&
        each >= (are_interleaved ? 16 : 2))
      return true;
    if (are_interleaved) return false;
    return size < 4 || each > (size < kWarpSize ? kLoadsInFlight : 4 * kLoadsInFlight);
  };
  while (should_grow()) size *= 2;
  // Smaller blocks spread a small kernel over more processors.
  const int usual =
      count * size < int64_t{target.processors} * kUsualThreads ? kUsualThreads / 2 : kUsualThreads;
  return {size,
          std::max(std::min(usual, most) / size, are_interleaved ? kFewestInterleavedTeams : 1),
          are_interleaved};
}

/// Orders a copy's variables so that a warp covers a patch, in which the reads are as compact as
/// the writes. Transposes need it.
void tile_for_transposes(Walk& walk) {
  std::vector<Expr>& variables = walk.stage.variables;
  if (walk.stage.reduction || variables.size() < 2) return;
  const std::vector<Access> loads = accesses_of(roots_of(walk.stage));
  std::vector<Expr> others(variables.begin(), variables.end() - 1);
  put_adjacent_last(others, loads);
  const Expr written = variables.back();
  const Expr read = others.back();
  const Expr& innermost = walk.lanes.count > 1 ? walk.lanes.variable : written;
  if (2 * adjacent_bytes(loads, read) <= adjacent_bytes(loads, innermost)) return;
  others.pop_back();
  std::vector<Expr> inner;
  for (const auto& [variable, widest] :
       {std::pair(read, 32), std::pair(written, std::max(2, 16 / walk.lanes.count))}) {
    int width = widest;
    while (!exact_quotient(extent_of(variable), width)) --width;
    others.push_back(plan::fresh_variable(extent_of(variable) / width));
    inner.push_back(plan::fresh_variable(width));
    substitute(walk.stage, {{number_of(variable), others.back() * width + inner.back()}});
  }
  others.insert(others.end(), inner.begin(), inner.end());
  variables = plan::without_constants(others);
}

/// Shares a scatter's destinations among threads. Each reads all the indices and applies its own
/// updates, so duplicates keep their order, and no thread waits for memory at every update.
std::optional<Walk> share_destinations(const plan::Stage& stage, const Target& target) {
  constexpr int64_t kFewestUpdates = 16;
  if (!stage.reduction || stage.reduction->term || stage.stores.size() != 1) return std::nullopt;
  const int64_t lines = std::max<int64_t>(estimate(count_of(stage.variables)), 1);
  int64_t owners = std::min(int64_t{target.processors} * kUsualThreads / lines,
                            estimate(count_of(stage.reduction->variables)) / kFewestUpdates);
  if (owners < 5) return std::nullopt;
  // A prime shares no factor with the destinations' stride.
  for (int64_t factor = 2; factor * factor <= owners; ++factor) {
    if (owners % factor != 0) continue;
    --owners;
    factor = 1;
  }
  // Neighbouring lines get the same owner, so that a warp does not diverge.
  Expr key = stage.stores[0].coordinates[0];
  for (const Expr& variable : stage.variables)
    key = key - stride_of(key, variable).value_or(0) * variable;
  const Expr owner = plan::fresh_variable(owners);
  Walk walk{.stage = stage, .owned = {key % owners - owner, owner - key % owners}};
  walk.stage.variables.insert(walk.stage.variables.begin(), owner);
  return walk;
}

std::pair<Walk, Teams> schedule_alone(const plan::Stage& stage, const Target& target) {
  if (auto walk = share_destinations(stage, target)) return {*walk, {1, kFewestThreads}};
  // Vectors would leave a small kernel with too few threads.
  const int64_t terms =
      stage.reduction && !stage.is_sequential ? estimate(count_of(stage.reduction->variables)) : 1;
  const int64_t work = estimate(count_of(stage.variables)) * std::max<int64_t>(terms / 16, 1);
  const auto most_lanes = std::bit_floor(
      static_cast<uint64_t>(std::clamp<int64_t>(work / (int64_t{target.processors} * 64), 1, 8)));
  Walk walk = walk_of(stage, static_cast<int>(most_lanes));
  tile_for_transposes(walk);
  const Teams teams = choose_teams(walk.results(), walk.terms(), !walk.follows_terms, target);
  return {std::move(walk), teams};
}

int64_t padded_count(const plan::Buffer& local) {
  const int64_t step = kVectorBytes / size_of(local.type);
  return (estimate(element_count(local.shape)) + step - 1) / step * step;
}

class TeamEmitter {
 public:
  TeamEmitter(BlockBuilder& builder, const Job& job, const Expr& block)
      : builder_(builder), job_(job), teams_(job.teams) {
    const Expr& thread = builder_.thread();
    member_ = teams_.are_interleaved ? thread / teams_.per_block : thread % teams_.size;
    team_ = teams_.are_interleaved ? thread % teams_.per_block : thread / teams_.size;
    const Expr piece = block * teams_.per_block + team_;
    // A spare team still meets the barriers, and touches no memory.
    has_work_ = {count_of(job.shared) - 1 - piece};
    builder_.bind_digits(job.shared, builder_.index(piece));
  }

  /// Blocks that start while the previous kernel runs can already use the memory's bandwidth.
  void prefetch_weights() {
    constexpr int kLineBytes = 128;
    constexpr int kMostLines = 2;
    const Walk& walk = job_.walks[0];
    if (job_.walks.size() > 1 || !walk.follows_terms || !walk.stage.variables.empty()) return;
    const std::vector<Expr>& terms = walk.stage.reduction->variables;
    builder_.bind(walk.lanes.variable, builder_.integer(0));
    for (const plan::Scalar& load : unguarded_loads({walk.stage.reduction->term})) {
      if (!is_weight(load->buffer, builder_.plan()) || has_lookups(load->indices[0])) continue;
      const int step = std::max(kLineBytes / size_of(load->type) / walk.lanes.count, 1);
      for (int line = 0; line < kMostLines; ++line) {
        const Expr term = (line * teams_.size + member_) * step;
        builder_.where({has_work_[0], count_of(terms) - 1 - term}, [&] {
          builder_.bind_digits(terms, builder_.index(term));
          builder_.prefetch(builder_.address(load->buffer, load->indices[0]), 2);
        });
      }
    }
  }

  void run() {
    const int64_t top = builder_.shared_top();
    for (const plan::BufferId id : job_.locals) place(id);
    for (const Walk& walk : job_.walks) {
      if (&walk != job_.walks.data()) builder_.barrier();
      run(walk);
    }
    builder_.release(top);
  }

 private:
  void place(plan::BufferId id) {
    const plan::Buffer& local = builder_.plan().buffers[id];
    const int64_t count = padded_count(local);
    const Value all = builder_.take_shared(local.type, count * teams_.per_block, kVectorBytes);
    builder_.place(id, builder_.offset(all, builder_.index(team_ * count)));
  }

  void run(const Walk& walk) {
    builder_.bind(walk.lanes.variable, builder_.integer(0));
    const bool shares_terms =
        teams_.size > 1 && walk.terms() > 1 &&
        (walk.results() == 1 || (walk.results() < teams_.size && walk.terms() > walk.results()));
    if (shares_terms) {
      builder_.loops(walk.stage.variables, [&] { reduce_together(walk); });
    } else {
      builder_.where(has_work_, [&] { share_out(walk.stage.variables, [&] { run_alone(walk); }); });
    }
  }

  /// Runs the body for each value of the variables, on one member.
  void share_out(const std::vector<Expr>& variables, const std::function<void()>& body) {
    if (teams_.size == 1) {
      builder_.loops(variables, body);
      return;
    }
    const Expr count = count_of(variables);
    const Expr whole_rounds = count / teams_.size;
    const auto run_round = [&](const Expr& round) {
      builder_.bind_digits(variables, builder_.index(round * teams_.size + member_));
      body();
    };
    builder_.loop(
        builder_.integer(0), builder_.index(whole_rounds),
        [&](Value round) { run_round(builder_.variable_for(round, whole_rounds)); },
        kLoadsInFlight);
    builder_.where({count % teams_.size - 1 - member_}, [&] { run_round(whole_rounds); });
  }

  /// In variables. It has a residual only if it is a long sum.
  loop::Compensated start_total(const Walk& walk, int threads) {
    const plan::Reduction& reduction = *walk.stage.reduction;
    const Value identity =
        builder_.literal(identity_of(reduction.operation, reduction.term->type), walk.lanes.count);
    const bool is_long = loop::is_long_sum(reduction, kMostPlainTerms * threads);
    return {builder_.variable(identity), is_long ? builder_.variable(identity) : kNoValue};
  }

  void add_term(const Walk& walk, loop::Compensated total) {
    const plan::Reduction& reduction = *walk.stage.reduction;
    const Value term = builder_.evaluate({reduction.term}, walk.lanes)[0];
    const Value before = builder_.read(total.sum);
    if (total.residual == kNoValue) {
      builder_.write(total.sum, builder_.apply(reduction.operation, {before, term}));
      return;
    }
    const auto [sum, residual] =
        loop::add_compensated(builder_, {before, builder_.read(total.residual)}, term);
    builder_.write(total.sum, sum);
    builder_.write(total.residual, residual);
  }

  Value finish_total(const Walk& walk, loop::Compensated total) {
    Value value = builder_.read(total.sum);
    if (!walk.follows_terms || walk.lanes.count == 1) return value;
    Value result = builder_.shuffle(value, value, {0});
    for (int lane = 1; lane < walk.lanes.count; ++lane) {
      result = builder_.apply(walk.stage.reduction->operation,
                              {result, builder_.shuffle(value, value, {lane})});
    }
    return result;
  }

  void store(const Walk& walk, Value reduced) {
    builder_.store_results(walk.stage.stores, walk.follows_terms ? loop::Lanes{} : walk.lanes,
                           reduced);
  }

  void run_alone(const Walk& walk) {
    const plan::Stage& stage = walk.stage;
    if (!stage.reduction) {
      store(walk, kNoValue);
    } else if (!stage.reduction->term) {
      builder_.loops(stage.reduction->variables,
                     [&] { builder_.where(walk.owned, [&] { store(walk, kNoValue); }); });
    } else {
      const loop::Compensated total = start_total(walk, 1);
      builder_.loops(stage.reduction->variables, [&] {
        add_term(walk, total);
        if (stage.is_sequential) store(walk, builder_.read(total.sum));
      });
      if (!stage.is_sequential) store(walk, finish_total(walk, total));
    }
  }

  void reduce_together(const Walk& walk) {
    const plan::Reduction& reduction = *walk.stage.reduction;
    const loop::Compensated total = start_total(walk, teams_.size);
    builder_.where(has_work_,
                   [&] { share_out(reduction.variables, [&] { add_term(walk, total); }); });
    const Value reduced =
        builder_.combine(reduction.operation, finish_total(walk, total), teams_.size,
                         teams_.are_interleaved ? teams_.per_block : 1);
    builder_.where({has_work_[0], -member_}, [&] { store(walk, reduced); });
  }

  BlockBuilder& builder_;
  const Job& job_;
  Teams teams_;
  Expr member_;
  Expr team_;
  Guard has_work_;
};

Job schedule_group(const plan::Kernel& kernel, const plan::Plan& plan, const Target& target) {
  std::vector<Walk> walks;
  std::vector<Access> global;
  int64_t steps = 1;
  double adjacent_within = 0;
  for (const plan::Stage& stage : kernel.stages) {
    std::vector<Access> accesses = accesses_of(stage);
    std::erase_if(accesses, [&](const Access& access) {
      return plan.buffers[access.buffer].storage == plan::Storage::local;
    });
    for (const Expr& variable : stage.variables)
      adjacent_within += adjacent_bytes(accesses, variable);
    if (stage.reduction) {
      for (const Expr& variable : stage.reduction->variables)
        adjacent_within += adjacent_bytes(accesses, variable);
    }
    global.insert(global.end(), accesses.begin(), accesses.end());
    const Walk& walk = walks.emplace_back(walk_of(stage, kVectorBytes));
    steps = std::max({steps, walk.results(), walk.terms()});
  }
  std::vector<Expr> shared = kernel.shared;
  put_adjacent_last(shared, global);
  const bool interleaves =
      !shared.empty() && adjacent_bytes(global, shared.back()) > adjacent_within;
  Teams teams = choose_teams(estimate(count_of(shared)), steps, interleaves, target);

  const std::vector<plan::BufferId> locals = locals_of(kernel, plan);
  int64_t bytes = 0;
  for (const plan::BufferId id : locals)
    bytes += padded_count(plan.buffers[id]) * size_of(plan.buffers[id].type);
  for (; teams.per_block > 1 && teams.per_block * bytes > target.local_bytes();
       teams.per_block /= 2)
    teams.size *= 2;
  return {shared, walks, teams, locals};
}

Job schedule(const plan::Kernel& kernel, const plan::Plan& plan, const Target& target) {
  if (kernel.stages.size() != 1 || !kernel.shared.empty() || !locals_of(kernel, plan).empty())
    return schedule_group(kernel, plan, target);
  auto [walk, teams] = schedule_alone(kernel.stages[0], target);
  std::vector<Expr> shared = std::exchange(walk.stage.variables, {});
  return {std::move(shared), {std::move(walk)}, teams};
}

}  // namespace

std::vector<plan::BufferId> locals_of(const plan::Kernel& kernel, const plan::Plan& plan) {
  std::vector<plan::BufferId> locals;
  for (const plan::Stage& stage : kernel.stages) {
    for (const plan::Store& store : stage.stores) {
      if (plan.buffers[store.buffer].storage == plan::Storage::local &&
          std::ranges::find(locals, store.buffer) == locals.end()) {
        locals.push_back(store.buffer);
      }
    }
  }
  return locals;
}

int64_t parts_for_teams(const plan::Stage& stage, const Target& target) {
  const auto [walk, teams] = schedule_alone(stage, target);
  const int64_t threads = std::max<int64_t>(walk.results(), 1) * teams.size;
  const int64_t wanted = target.processors * kThreadsPerProcessor / threads;
  const int64_t steps = walk.terms() / teams.size;
  // A second kernel costs about as much as a few rounds of loads.
  return wanted < 2 || steps < 8 * kLoadsInFlight ? 1
                                                  : std::min(wanted, steps / (2 * kLoadsInFlight));
}

loop::Launch lower_teams(const plan::Kernel& kernel, const plan::Plan& plan, const Target& target) {
  std::vector<Job> jobs;
  int threads = 1;
  for (const plan::Kernel& part : independent_parts(kernel))
    threads = std::max(threads, jobs.emplace_back(schedule(part, plan, target)).teams.threads());
  Expr blocks = 0;
  for (Job& job : jobs) {
    (!job.locals.empty() || job.walks.size() > 1 ? job.teams.size : job.teams.per_block) *=
        threads / job.teams.threads();
    blocks = blocks + job.blocks();
  }
  // Long chains of stages start first.
  std::ranges::stable_sort(jobs, std::greater(), [](const Job& job) { return job.walks.size(); });

  BlockBuilder builder(plan, target, threads, blocks);
  Expr block = builder.block();
  if (jobs.size() == 1 && target.overlaps_kernels())
    TeamEmitter(builder, jobs[0], block).prefetch_weights();
  builder.await_previous();
  for (const Job& job : jobs) {
    if (jobs.size() == 1) {
      TeamEmitter(builder, job, block).run();
      break;
    }
    // The bounds keep the index arithmetic as narrow as the job's own.
    const Expr own = maximum(minimum(block, job.blocks() - 1), 0);
    builder.where({block, job.blocks() - 1 - block}, [&] {
      TeamEmitter(builder, job, builder.variable_for(builder.index(own), job.blocks())).run();
    });
    block = block - job.blocks();
  }
  return std::move(builder).finish();
}

}  // namespace sessile::gpu
