#include "driver/cuda_trials.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "runtime/cuda/blas.h"

namespace sessile::driver {
namespace {

/// The position of the variable's value among the choices. It is the first if there is no value.
int choice_of(const char* variable, const std::vector<std::string_view>& choices) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  if (value == nullptr) return 0;
  const auto found = std::ranges::find(choices, value);
  if (found == choices.end())
    fail("{}: expected one of {}, found '{}'", variable, fmt::join(choices, ", "), value);
  return static_cast<int>(found - choices.begin());
}

}  // namespace

gpu::Target with_cuda_trials(gpu::Target target) {
  const int library = choice_of("_SESSILE_CUBLAS", {"never", "faster", "always"});
  if (library != 0 && runtime::cuda::installed_blas() != nullptr)
    target.library = static_cast<gpu::LibraryUse>(library);
  target.overlaps_kernels =
      choice_of("_SESSILE_OVERLAP", {"never", "always"}) != 0 && target.architecture >= 90;
  return target;
}

}  // namespace sessile::driver
