#pragma once

// Where each task runs. A task that is raised out of a loop of its consumer computes an array of
// tiles, which stays resident. A raised accumulation runs its own loops around that array's.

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
};

/// The rows that hold the tiles of a task that is its own home.
struct Storage {
  int64_t first_row = 0;
  int64_t pitch = 0;
};

struct Schedule {
  /// By loop.
  std::vector<int64_t> blocks;
  /// These two are by task.
  std::vector<Nest> nests;
  std::vector<Storage> storage;
  double cost = 0;

  /// At most.
  int64_t trips(const Selected& kernel, int part) const;
  /// The parts that index a task's array of tiles.
  std::vector<int> array_parts(const Selected& kernel, int task) const;
  /// The tasks directly inside the nest of `owner`, or inside none for -1, in the order they run.
  std::vector<int> tasks_inside(int owner) const;
};

/// The cheapest schedule found whose tiles fit in the buffers.
std::optional<Schedule> make_schedule(const Selected& kernel, const Repertoire& repertoire);

/// Gives addresses that meet the constraints, with no two live tiles in the same rows.
class Allocator {
 public:
  Allocator(const Selected& kernel, const Description& description);

  /// Fills in the schedule's storage, if it can.
  bool allocate(Schedule& schedule) const;

 private:
  class Attempt;
  struct Use {
    int task = 0;
    size_t port = 0;
  };

  const Selected& kernel_;
  const Description& description_;
  /// These are by home. The uses are those that restrict addresses.
  std::vector<std::vector<Use>> uses_;
  std::vector<int64_t> pitches_;
};

/// The task whose storage a port of a call names.
int home_of(const Selected& kernel, const Task& task, size_t port);

}  // namespace sessile::isa
