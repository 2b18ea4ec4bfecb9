#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "backend/isa/compiler/offload.h"

namespace sessile::driver {

class OffloadedModel;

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
  /// The share that is done of the compile that is going on. Any thread may ask.
  double progress() const { return progress_; }
  void remember(const std::shared_ptr<const OffloadedModel>& model);
  /// Those that were compiled for it and still exist, from the oldest on.
  std::vector<std::shared_ptr<const OffloadedModel>> models();

 private:
  const isa::Repertoire& repertoire();

  isa::Simulator simulator_;
  int64_t search_budget_;
  std::atomic<double> progress_ = 0;
  std::mutex mutex_;
  std::optional<isa::Repertoire> repertoire_;
  std::vector<std::weak_ptr<const OffloadedModel>> models_;
};

}  // namespace sessile::driver
