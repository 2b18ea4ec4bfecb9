#pragma once

// Layers that are alike are solved once.

#include <map>

#include "backend/isa/compiler/schedule/search.h"

namespace sessile::isa {

class Precedents {
 public:
  explicit Precedents(const Market& market) : market_(market) {}

  /// What `search` gives, or has given for a job whose surroundings are the same.
  Found solve(const Job& job, const std::function<Found()>& search);

 private:
  struct Precedent {
    /// In the order in which they were described.
    std::vector<NodeId> nodes;
    Found found;
  };

  std::vector<uint64_t> describe(const Job& job, std::vector<NodeId>& nodes) const;

  const Market& market_;
  std::map<std::vector<uint64_t>, Precedent> known_;
};

}  // namespace sessile::isa
