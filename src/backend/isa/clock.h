#pragma once

// When each call starts and ends. An engine runs its calls in order. A call also waits for each
// earlier one that writes a byte or a register that it uses, or reads one that it writes.

#include <array>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "backend/isa/footprint.h"

namespace sessile::isa {

/// For each byte of a buffer, when the latest access of one kind by one engine ends.
class AccessTimes {
 public:
  void note(const Footprint& footprint, int64_t end, int64_t horizon);
  /// The later of `start` and the end of each access to these bytes. No later question has a start
  /// before `horizon`.
  int64_t wait(const Footprint& footprint, int64_t start, int64_t horizon);
  int64_t latest() const { return latest_; }

 private:
  struct Access {
    int64_t offset = 0;
    Run rows;
    int64_t bytes = 0;
    int64_t end = 0;
  };
  /// It reaches to the start of the next.
  struct Stretch {
    int64_t start = 0;
    int64_t end_time = 0;
  };
  struct Page {
    int64_t latest = 0;
    std::vector<Stretch> stretches = {{}};
  };

  void add(const Access& access);
  void settle(int64_t horizon);
  void raise(int64_t begin, int64_t end, int64_t time);

  int64_t latest_ = 0;
  /// Most accesses are over before anything asks for them, and so never reach the pages.
  std::vector<Access> pending_;
  /// Positions in that, by a hash of the offset, since a tile is often used again.
  std::array<uint32_t, 1024> recent_{};
  std::vector<std::unique_ptr<Page>> pages_;
};

class Clock {
 public:
  explicit Clock(const Description& description);

  /// Gives the cycle at which the call starts. The footprints are by port.
  int64_t issue(int instruction, std::span<const Footprint> footprints, int64_t cost);
  int64_t cycles() const;

 private:
  /// One engine's reads or writes of a buffer, and the engines that wait for them.
  struct Log {
    AccessTimes times;
    std::vector<int> waiters;
  };
  struct Link {
    size_t port = 0;
    Log* log = nullptr;
  };
  /// Only what another engine takes part in.
  struct Links {
    int engine = 0;
    std::vector<Link> waits;
    std::vector<Link> notes;
    std::vector<int> registers_read;
    std::vector<int> registers_written;
  };

  int64_t horizon_of(const Log& log) const;

  std::vector<int64_t> free_;
  /// By buffer, whether they write, and engine.
  std::map<std::tuple<int, bool, int>, Log> logs_;
  std::vector<Links> links_;
  std::vector<int64_t> register_reads_;
  std::vector<int64_t> register_writes_;
};

}  // namespace sessile::isa
