#pragma once

#include <map>
#include <vector>

#include "runtime/device.h"
#include "runtime/forks.h"

namespace sessile::runtime {

/// The host memory that a process's programs have in common: a framework makes many of one model,
/// which take turns and have the same weights. It lasts as long as one of them does.
class Commons : public std::enable_shared_from_this<Commons> {
 public:
  static std::shared_ptr<Commons> of_process();

  /// Workspace, which the next borrower gets once this one lets go.
  Memory lend(int64_t bytes);
  /// Memory with the same contents, which nobody may write any more. If there is an earlier copy,
  /// this one's pages go back to the system.
  Memory intern(Memory weight, int64_t bytes);

 private:
  ForkSafeMutex mutex_;
  std::multimap<int64_t, Memory> idle_;  ///< By size.
  /// By size and hash.
  std::map<std::pair<int64_t, uint64_t>, std::weak_ptr<std::byte>> weights_;
};

}  // namespace sessile::runtime
