#include <algorithm>
#include <utility>

#include "backend/isa/compiler/schedule/schedule.h"

namespace sessile::isa {
namespace {

constexpr int kMostPlacements = 2000;
constexpr int kMostChecks = 100'000;

bool is_on_chip(const Task& task, size_t port) {
  return task.usage->instruction->port(port).buffer != kMainMemory;
}

/// Whether a call can have its ports at these rows. A negative row is not known yet.
bool can_call(const Task& task, const Values& rows) {
  const Usage& usage = *task.usage;
  for (const Variant& variant : task.variants) {
    for (const int64_t piece :
         {int64_t{0}, std::min<int64_t>(1, variant.pieces - 1), variant.pieces - 1}) {
      Values values = variant.values;
      Variables unknown = usage.addresses;
      for (size_t port = 0; port < rows.size(); ++port) {
        if (rows[port] < 0) continue;
        const int variable = usage.address_of[port];
        const int64_t before = variable < 0 ? 0 : values[variable];
        if (!usage.point(port, rows[port] + piece * variant.advances[port], values)) return false;
        if (variable < 0) continue;
        if (!unknown[variable] && values[variable] != before) return false;
        unknown.reset(variable);
      }
      if (!usage.admits(values, unknown)) return false;
      if (variant.pieces == 1) break;
    }
  }
  return true;
}

}  // namespace

int home_of(const Selected& kernel, const Task& task, size_t port) {
  return port < task.operands.size() ? kernel.tasks[task.operands[port]].home : task.home;
}

Allocator::Allocator(const Selected& kernel, const Description& description)
    : kernel_(kernel),
      description_(description),
      uses_(kernel.tasks.size()),
      shapes_(kernel.tasks.size()) {
  for (int number = 0; number < std::ssize(kernel.tasks); ++number) {
    const Task& task = kernel.tasks[number];
    shapes_[task.home].pitch = std::max(shapes_[task.home].pitch, task.place.rows);
    for (size_t port = 0; task.kind == Step::Kind::call && port < task.accesses.size(); ++port) {
      if (is_on_chip(task, port) && task.usage->is_restricted(port, task.variants[0].values))
        uses_[home_of(kernel, task, port)].push_back({number, port});
    }
  }
  // The tiles of an array lie as far apart as the first two rows that may hold them.
  for (size_t home = 0; home < uses_.size(); ++home) {
    const int64_t limit = description.buffers[kernel.tasks[home].place.buffer].dimensions[0];
    const auto first_from = [&](int64_t row) {
      const auto is_allowed = [&](const Use& use) {
        Values rows(kernel.tasks[use.task].accesses.size(), -1);
        rows[use.port] = row;
        return can_call(kernel.tasks[use.task], rows);
      };
      const int64_t end = std::min(limit, row + kMostChecks);
      while (row < end && !std::ranges::all_of(uses_[home], is_allowed)) ++row;
      return row;
    };
    const int64_t first = first_from(0);
    const int64_t second = first_from(first + shapes_[home].pitch);
    if (second < limit) shapes_[home].pitch = second - first;
  }
  find_widths();
}

// Narrow tiles lie side by side as far as every call that names them can follow.
void Allocator::find_widths() {
  for (const Task& task : kernel_.tasks) {
    if (task.place.buffer == kMainMemory) continue;
    const Buffer& buffer = description_.buffers[task.place.buffer];
    const int64_t end = task.place.offset + task.place.width(buffer).value_or(buffer.row_bytes());
    Storage& shape = shapes_[task.home];
    shape.lanes = std::max(shape.lanes, end / buffer.unit_bytes());
    shape.across = std::max<int64_t>(buffer.row_bytes() / buffer.unit_bytes() / shape.lanes, 1);
  }
  for (const Task& task : kernel_.tasks) {
    for (size_t port = 0; task.kind == Step::Kind::call && port < task.accesses.size(); ++port) {
      if (!is_on_chip(task, port)) continue;
      Storage& shape = shapes_[home_of(kernel_, task, port)];
      const Shift shift = port < task.shifts.size() ? task.shifts[port] : Shift();
      const int64_t shifted =
          shift.loop < 0 ? 0 : shift.lanes * (kernel_.loops[shift.loop].count() - 1);
      const auto allows = [&](int64_t lane) {
        return std::ranges::all_of(task.variants, [&](const Variant& variant) {
          return task.usage->allows_lane(port, lane, variant.values) &&
                 task.usage->allows_lane(
                     port, lane + shifted + variant.sideways[port] * (variant.pieces - 1),
                     variant.values);
        });
      };
      int64_t across = 1;
      while (across < shape.across && allows(across * shape.lanes)) ++across;
      shape.across = across;
    }
  }
}

class Allocator::Attempt {
 public:
  Attempt(const Allocator& allocator, Schedule& schedule)
      : allocator_(allocator),
        kernel_(allocator.kernel_),
        tasks_(kernel_.tasks),
        schedule_(schedule),
        entries_(tasks_.size()),
        calls_(tasks_.size()),
        lives_(tasks_.size()) {
    number_tasks(-1);
    for (int task = 0; task + 1 < std::ssize(tasks_); ++task) add_life(task);
    for (int task = 0; task + 1 < std::ssize(tasks_); ++task) {
      if (tasks_[task].home != task) continue;
      Life& life = lives_[task];
      for (const int part : schedule.array_parts(kernel_, task))
        life.slots = std::min(life.slots * schedule.trips(kernel_, part), kLargestBufferBytes);
      if (schedule.copies[task] > 0)
        life = {0, INT32_MAX, life.slots * schedule.copies[task], life.rows};
      life.rows += std::min(last_band(task), kLargestBufferBytes / allocator.shapes_[task].pitch) *
                   allocator.shapes_[task].pitch;
      order_.push_back(task);
    }
  }

  bool run() {
    if (!std::ranges::all_of(order_, [&](int task) { return has_room_at_start(task); }))
      return false;
    schedule_.storage.assign(tasks_.size(), {-1});
    std::ranges::stable_sort(
        order_, {}, [&](int task) { return std::pair(buffer_of(task), -lives_[task].rows); });
    if (!place(0)) return false;
    schedule_.rows_used.assign(allocator_.description_.buffers.size(), 0);
    for (const int task : order_) {
      int64_t& rows = schedule_.rows_used[buffer_of(task)];
      rows = std::max(rows, schedule_.storage[task].first_row + lives_[task].rows);
    }
    return true;
  }

 private:
  /// A call has an even time, and the end of the loops around it the next one.
  struct Life {
    int begin = INT32_MAX;
    int end = 0;
    int64_t slots = 1;
    int64_t rows = 0;
    /// The call that first writes it, if it is written all at once.
    int writer = -1;
  };

  int64_t last_band(int task) const {
    return (lives_[task].slots - 1) / allocator_.shapes_[task].across;
  }
  int buffer_of(int task) const { return tasks_[task].place.buffer; }
  int64_t capacity(int task) const {
    return allocator_.description_.buffers[buffer_of(task)].dimensions[0];
  }

  void number_tasks(int owner) {
    for (const int task : schedule_.tasks_inside(owner)) {
      entries_[task] = clock_ += 2;
      if (schedule_.nests[task].levels.size() > schedule_.nests[task].shared) number_tasks(task);
      calls_[task] = clock_ += 2;
    }
  }

  void add_life(int number) {
    const Task& task = tasks_[number];
    const Nest& nest = schedule_.nests[number];
    Life& life = lives_[task.home];
    life.rows = std::max(life.rows, task.place.rows);
    const bool has_loops = nest.levels.size() > nest.shared;
    const bool is_at_once =
        !has_loops && task.kind != Step::Kind::scratch &&
        std::ranges::all_of(task.variants, [](const Variant& each) { return each.pieces == 1; });
    const int begin = is_at_once ? calls_[number] : entries_[number];
    if ((task.kind == Step::Kind::call || task.kind == Step::Kind::scratch || has_loops) &&
        begin < life.begin) {
      life.begin = begin;
      life.writer = is_at_once ? number : -1;
    }
    for (const int consumer : task.consumers) {
      const std::vector<Level>& levels = schedule_.nests[consumer].levels;
      life.end =
          std::max(life.end, levels.size() > nest.shared ? calls_[levels[nest.shared].owner] + 1
                                                         : calls_[consumer]);
    }
  }

  bool meet(int first, int second) const {
    return buffer_of(first) == buffer_of(second) && lives_[first].begin <= lives_[second].end &&
           lives_[second].begin <= lives_[first].end;
  }

  /// A result may start exactly where an operand does that dies in the same call.
  bool can_replace(int result, int operand) const {
    const int writer = lives_[result].writer;
    if (writer < 0 || lives_[operand].end != lives_[result].begin) return false;
    const Task& task = tasks_[writer];
    for (size_t port = 0; port < task.operands.size(); ++port) {
      if (is_on_chip(task, port) && home_of(kernel_, task, port) == operand &&
          (task.usage->instruction->overlaps[port].is_apart || task.shifts[port].loop >= 0))
        return false;
    }
    return lives_[result].slots == 1 && lives_[operand].slots == 1;
  }

  bool has_room_at_start(int task) const {
    int64_t rows = 0;
    for (const int other : order_) {
      if (meet(task, other) && lives_[other].begin <= lives_[task].begin &&
          !can_replace(task, other))
        rows += lives_[other].rows;
    }
    return rows <= capacity(task);
  }

  bool meets_constraints(int home) {
    for (const Use& use : allocator_.uses_[home]) {
      const Task& task = tasks_[use.task];
      // The first, second and last tiles of each array stand for the rest.
      for (const int64_t slot : {int64_t{0}, int64_t{1}, kLargestBufferBytes}) {
        Values rows(task.accesses.size(), -1);
        int64_t most_slots = 1;
        for (size_t port = 0; port < rows.size(); ++port) {
          if (!is_on_chip(task, port)) continue;
          const int owner = home_of(kernel_, task, port);
          const Storage& storage = schedule_.storage[owner];
          if (storage.first_row >= 0)
            rows[port] = storage.first_row + storage.pitch * std::min(slot, last_band(owner));
          most_slots = std::max(most_slots, lives_[owner].slots);
        }
        if (++checks_ > kMostChecks || !can_call(task, rows)) return false;
        if (most_slots == 1) break;
      }
    }
    return true;
  }

  /// The first row from this one on that is clear of the tiles that have been placed.
  int64_t first_free(size_t position, int64_t row) const {
    const int task = order_[position];
    for (int64_t before = -1; std::exchange(before, row) != row;) {
      for (const int other : std::span(order_).first(position)) {
        const int64_t start = schedule_.storage[other].first_row;
        if (!meet(task, other) || row + lives_[task].rows <= start ||
            row >= start + lives_[other].rows)
          continue;
        const bool can_share = can_replace(task, other) || can_replace(other, task);
        row = can_share && row <= start ? start : start + lives_[other].rows;
      }
    }
    return row;
  }

  bool place(size_t position) {
    if (position == order_.size()) return true;
    const int task = order_[position];
    Storage& storage = schedule_.storage[task] = allocator_.shapes_[task];
    for (int64_t row = first_free(position, 0); row + lives_[task].rows <= capacity(task) &&
                                                checks_ <= kMostChecks &&
                                                placements_ <= kMostPlacements;) {
      storage.first_row = row;
      const bool is_allowed = meets_constraints(task);
      placements_ += is_allowed ? 1 : 0;
      if (is_allowed && place(position + 1)) return true;
      row = first_free(position, row + (is_allowed ? lives_[task].rows : 1));
    }
    storage.first_row = -1;
    return false;
  }

  const Allocator& allocator_;
  const Selected& kernel_;
  const std::vector<Task>& tasks_;
  Schedule& schedule_;
  std::vector<int> entries_;
  std::vector<int> calls_;
  std::vector<Life> lives_;
  std::vector<int> order_;
  int clock_ = 0;
  int checks_ = 0;
  int placements_ = 0;
};

bool Allocator::allocate(Schedule& schedule) const { return Attempt(*this, schedule).run(); }

}  // namespace sessile::isa
