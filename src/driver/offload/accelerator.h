#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "backend/isa/compiler/offload.h"

namespace sessile::driver {

/// A description, with the simulator and the compiler that it gives.
class Accelerator {
 public:
  Accelerator(const isa::Source& source, int64_t search_budget, const std::string& cache_directory);

  const isa::Description& description() const { return simulator_.description(); }
  isa::Simulator& simulator() { return simulator_; }
  /// Why the compiler passes over an instruction, by name. Raises `Error` if one is malformed
  /// whatever its attributes.
  std::map<std::string, std::string> unused_instructions();
  isa::Offload offload(const graph::Graph& graph);

 private:
  const isa::Repertoire& repertoire();

  isa::Simulator simulator_;
  int64_t search_budget_;
  std::mutex mutex_;
  std::optional<isa::Repertoire> repertoire_;
};

}  // namespace sessile::driver
