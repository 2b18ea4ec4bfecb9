#pragma once

// Runs programs, with each instruction's semantics as native code.

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/isa/program.h"

namespace sessile::isa {

/// Takes dense inputs, each aligned to its type, and gives outputs that last until its next call.
using Kernel = std::function<std::byte* const*(std::byte* const* inputs)>;

struct Counts {
  struct Traffic {
    int64_t read = 0;
    int64_t written = 0;
  };

  std::vector<int64_t> calls;    ///< By instruction.
  std::vector<Traffic> traffic;  ///< By buffer, in bytes.
  std::vector<int64_t> engines;  ///< The cost, by engine.
  int64_t cost = 0;
  /// When the last call ends. Zero unless `Observers::counts_cycles`.
  int64_t cycles = 0;

  /// Adds so many runs of a program, each of which starts when all before it is over.
  void add(const Counts& other, int64_t runs);
};

/// The contents of an accelerator's memories.
class Machine {
 public:
  Machine(const Description& description, int64_t memory_bytes);

  /// These two raise `Error` if the tensor does not lie within main memory.
  void write(int64_t address, const Tensor& tensor);
  /// It shares the machine's memory.
  Tensor read(int64_t address, ElementType type, std::vector<int64_t> shape) const;
  /// Notes that something outside the program has written these bytes of main memory.
  void define(int64_t address, int64_t bytes);

  std::vector<Tensor> buffers;
  std::vector<Tensor> tags;
  Values registers;

 private:
  void check(int64_t address, int64_t bytes) const;
};

struct Observers {
  /// Without this, a run only checks addresses and constraints, and counts.
  bool computes = true;
  /// If set, gets the first read of unwritten or overwritten memory by each instruction.
  std::function<void(const std::string&)> on_stray_read;
  std::function<void(const std::string&)> on_call;
  std::function<void(int probe)> on_probe;
  bool counts_cycles = false;
  /// With `counts_cycles`, gets each call's engine and time.
  std::function<void(int engine, int64_t start, int64_t end)> on_interval;
};

/// Keeps the code of the semantics that programs have used. Runs take turns.
class Simulator {
 public:
  Simulator(std::shared_ptr<const Description> description,
            std::function<Kernel(const graph::Graph&)> compile)
      : description_(std::move(description)), compile_(std::move(compile)) {}

  const Description& description() const { return *description_; }
  /// Raises `Error`, with the call, for an access out of bounds or a broken constraint.
  Counts run(const Program& program, Machine& machine, const Observers& observers = {});
  /// Also compiles all that a run will need, even if this one does not compute.
  Counts prepare(const Program& program, Machine& machine, const Observers& observers);
  /// Counts, cycles too, on a machine that has so much main memory and holds no data.
  Counts time(const Program& program, int64_t memory_bytes, Observers observers = {});

 private:
  class Execution;

  std::shared_ptr<const Description> description_;
  std::function<Kernel(const graph::Graph&)> compile_;
  std::mutex mutex_;
  std::map<const hlo::Semantics*, Kernel> kernels_;
};

}  // namespace sessile::isa
