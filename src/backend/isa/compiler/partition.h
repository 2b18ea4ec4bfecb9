#pragma once

// Decides which nodes the accelerator computes and stores, and which are left to the host.

#include <string>
#include <vector>

#include "backend/isa/compiler/schedule/search.h"

namespace sessile::isa {

struct Assignment {
  /// Whether anything reads it, outside a kernel that computes it on the way.
  bool is_needed = false;
  /// Whether it, or anything before it, has a size that only a run can tell.
  bool is_dynamic = false;
  /// One, or else one for each part of a concatenation, or none if the host computes it.
  std::vector<Scheduled> kernels;
  /// What its memory must hold where they do not write.
  std::optional<Literal> fill;
  /// Why the host computes it. Empty for what is no work of its own, such as a view.
  std::string reason;
  bool is_out_of_budget = false;
};

/// Gets the share of the work that is done.
using Progress = std::function<void(double)>;

/// By node.
std::vector<Assignment> partition(const Terms& terms, const Repertoire& repertoire, int64_t budget,
                                  const Progress& progress);

}  // namespace sessile::isa
