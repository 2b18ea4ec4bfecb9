#pragma once

// Where each task runs. A task that is raised out of a loop of its consumer computes an array of
// tiles, which stays resident. A raised accumulation runs its own loops around that array's.

#include <functional>
#include <optional>
#include <vector>

#include "backend/isa/compiler/schedule/kernel.h"

namespace sessile::isa {

/// Loop k is cut into blocks: part 2k counts those, and part 2k + 1 the tiles in one.
struct Level {
  /// The task whose nest it belongs to.
  int owner = 0;
  int part = 0;

  int loop() const { return part / 2; }
  bool operator==(const Level&) const = default;
};

struct Nest {
  /// All the loops around the task, from the outermost on.
  std::vector<Level> levels;
  /// How many of them belong to other tasks.
  size_t shared = 0;

  bool operator==(const Nest&) const = default;
};

/// The rows that hold the tiles of a task that is its own home.
struct Storage {
  int64_t first_row = 0;
  int64_t pitch = 0;
  /// So many lie side by side, this many units apart.
  int64_t across = 1;
  int64_t lanes = 0;
};

/// In one of the root's loops, the tasks from `first_late` on run a trip behind the others.
struct Skew {
  size_t level = 0;
  int first_late = 0;
};

struct Schedule {
  /// By loop.
  std::vector<int64_t> blocks;
  /// These two are by task.
  std::vector<Nest> nests;
  std::vector<Storage> storage;
  /// By buffer, up to the last.
  std::vector<int64_t> rows_used;
  double cost = 0;
  /// By task: so many copies of its storage take turns, and keep their rows for the whole kernel.
  /// Zero is one copy, whose rows are free for others outside its life.
  std::vector<int64_t> copies;
  /// Whether a raised load waits until its tile is first needed, rather than fill the array first.
  bool loads_lazily = false;
  std::optional<Skew> skew;

  /// At most.
  int64_t trips(const Selected& kernel, int part) const;
  /// On average. A block's loop and its tiles' loop together make one trip for each tile.
  double mean_trips(const Selected& kernel, int part) const;
  /// The cost of all the task's calls, with those that compute a tile again.
  double cost_of(const Selected& kernel, int task) const;
  /// The loops that are around all of the task's consumers.
  std::span<const Level> around_consumers(const Task& task) const;
  /// The parts that index a task's array of tiles.
  std::vector<int> array_parts(const Selected& kernel, int task) const;
  /// The tasks directly inside the nest of `owner`, or inside none for -1, in the order they run.
  std::vector<int> tasks_inside(int owner) const;
};

/// The cheapest schedule found whose tiles fit in the buffers. With `on_fit`, the search goes on
/// where the cost cannot fall, and shows each schedule that fits.
std::optional<Schedule> make_schedule(const Selected& kernel, const Repertoire& repertoire,
                                      const std::function<void(const Schedule&)>& on_fit = {});

/// Gives addresses that meet the constraints, with no two live tiles in the same rows.
class Allocator {
 public:
  Allocator(const Selected& kernel, const Description& description);

  /// Fills in the schedule's storage, if it can.
  bool allocate(Schedule& schedule) const;

 private:
  class Attempt;
  void find_widths();

  struct Use {
    int task = 0;
    size_t port = 0;
  };

  const Selected& kernel_;
  const Description& description_;
  /// These are by home. The uses are those that restrict addresses.
  std::vector<std::vector<Use>> uses_;
  std::vector<Storage> shapes_;
};

/// The task whose storage a port of a call names.
int home_of(const Selected& kernel, const Task& task, size_t port);

}  // namespace sessile::isa
