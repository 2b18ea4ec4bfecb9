#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/courier.h"
#include "runtime/program.h"

namespace sessile::runtime {

/// A caller whose inputs and outputs lie on the device. Unless it `waits`, its runs return once
/// their work is queued.
struct Resident {
  /// If set, it gives the outputs and the workspace, and the work goes to `stream`. Whatever is
  /// released must go only to later work on that stream.
  std::function<Memory(ElementType type, std::span<const int64_t> shape)> allocate;
  void* stream = nullptr;
  bool waits = false;
  /// For a caller who makes no later call that would: it waits if a kernel can meet a fault.
  bool checks = false;
};

/// For each of a program's extensions, how much of its axis holds elements: of the input before a
/// run, or -1 for all, and of the output after it. The rest is room for later runs. A run that is
/// given no lengths leaves none.
using Lengths = std::vector<int64_t>;

/// Runs a program on a device. Any number of threads may run it at once. While shapes repeat, and
/// the caller releases its outputs, each run launches the same sequences at the same addresses.
class Executor {
 public:
  using Deferral = std::function<void(const std::function<void()>& load)>;

  /// Runs the preparation, and keeps on the device only the weights that runs read.
  /// With `defer`, that waits for the first run, which calls `defer` to have it done. If that
  /// throws, the next run tries again.
  Executor(Program program, std::shared_ptr<Device> device, Deferral defer = {});
  ~Executor();

  /// Checks the count, types and shapes of the inputs. The outputs belong to the caller.
  /// The host writes an output into its entry of `destinations` if that fits and is aligned to 64.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const Resident* resident = nullptr,
                          Lengths* lengths = nullptr,
                          std::span<const Tensor> destinations = {}) const;
  /// Waits for the runs of resident callers, and raises their first fault. So does any other run.
  void synchronize() const;
  /// Runs once, and gives the seconds spent in each launch, in the order of `visit_launches`.
  std::vector<double> profile(const std::vector<Tensor>& inputs) const;

  /// Null for the host.
  std::shared_ptr<Courier> courier() const;
  /// The program, without the elements of its constants.
  const Program& program() const;
  /// Whether a weight of that program lies in the memory of an equal one.
  bool has_twin(const Slot& slot) const;
  /// The value of each symbol that the latest successful run defined, by number.
  std::vector<std::optional<int64_t>> latest_symbols() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sessile::runtime
