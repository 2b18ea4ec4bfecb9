#pragma once

// A PJRT plugin with one device. Its buffers lie where they were last needed, and all calls are
// synchronous.

#include <array>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "driver/model.h"

namespace sessile::pjrt {

struct Compiled {
  driver::Model model;
  std::string name;
  /// The positions of the arguments that a run consumes.
  std::vector<int> donated;
  /// Those of the results whose last axis holds the parts of complex numbers.
  std::vector<int> complex;
};

/// It gets MLIR's bytecode, which only the framework's own libraries can turn into text.
using Compiler = std::function<Compiled(std::string_view bytecode)>;

using Version = std::array<int64_t, 3>;

/// It sees each exception that is not Sessile's own, which PJRT can pass on only as text.
using Witness = void (*)(const std::exception& error);

/// The process's `PJRT_Api`. `version` is the newest StableHLO that the compiler can read.
const void* start_plugin(Compiler compiler, Version version, Witness witness);

}  // namespace sessile::pjrt
