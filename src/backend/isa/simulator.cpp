#include "backend/isa/simulator.h"

#include <fmt/ranges.h>

#include <array>
#include <cstring>
#include <optional>
#include <utility>

#include "backend/isa/clock.h"
#include "base/error.h"
#include "runtime/interruption.h"

namespace sessile::isa {
namespace {

constexpr int64_t kStepsBetweenPolls = 4096;
constexpr uintptr_t kWidestElement = 8;

/// Rows of a tile are mostly this short, and the library's call would cost more than their copy.
void copy_run(std::byte* target, const std::byte* source, int64_t bytes) {
  constexpr int64_t kChunk = 16;
  if (bytes % kChunk != 0 || bytes > 4 * kChunk) {
    std::memcpy(target, source, bytes);
    return;
  }
  for (int64_t done = 0; done < bytes; done += kChunk)
    std::memcpy(target + done, source + done, kChunk);
}

/// In place. The first of two codes is in the low bits.
void unpack_halves(std::byte* data, int64_t bytes) {
  while (bytes-- > 0) {
    data[2 * bytes + 1] = data[bytes] >> 4;
    data[2 * bytes] = data[bytes] & std::byte{15};
  }
}

void pack_halves(std::byte* target, const std::byte* codes, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; ++byte)
    target[byte] = (codes[2 * byte] & std::byte{15}) | codes[2 * byte + 1] << 4;
}

std::vector<int64_t> values_of(const std::vector<Formula>& formulas, const int64_t* values) {
  std::vector<int64_t> result;
  for (const Formula& formula : formulas) result.push_back(formula(values));
  return result;
}

}  // namespace

void Counts::add(const Counts& other, int64_t runs) {
  calls.resize(other.calls.size());
  traffic.resize(other.traffic.size());
  engines.resize(other.engines.size());
  for (size_t number = 0; number < calls.size(); ++number)
    calls[number] += runs * other.calls[number];
  for (size_t number = 0; number < traffic.size(); ++number) {
    traffic[number].read += runs * other.traffic[number].read;
    traffic[number].written += runs * other.traffic[number].written;
  }
  for (size_t number = 0; number < engines.size(); ++number)
    engines[number] += runs * other.engines[number];
  cost += runs * other.cost;
  cycles += runs * other.cycles;
}

Machine::Machine(const Description& description, int64_t memory_bytes)
    : registers(description.initial_state) {
  if (memory_bytes < 0 || memory_bytes > kLargestBufferBytes)
    fail("expected 0 to {} bytes of main memory, found {}", kLargestBufferBytes, memory_bytes);
  for (const Buffer& buffer : description.buffers) {
    std::vector<int64_t> shape = buffers.empty() ? std::vector{memory_bytes} : buffer.dimensions;
    shape.insert(shape.end(), buffer.unit.begin(), buffer.unit.end());
    buffers.push_back(Tensor::zeros(buffer.type, shape));
    tags.push_back(Tensor::zeros(ElementType::uint8, {buffers.back().bytes()}));
  }
}

void Machine::check(int64_t address, int64_t bytes) const {
  const int64_t size = buffers[kMainMemory].bytes();
  if (address < 0 || bytes > size || address > size - bytes)
    fail("{} bytes at address {} do not lie within the {} of main memory", bytes, address, size);
}

void Machine::define(int64_t address, int64_t bytes) {
  check(address, bytes);
  std::memset(tags[kMainMemory].data.get() + address, kAnyValue, bytes);
}

void Machine::write(int64_t address, const Tensor& tensor) {
  define(address, tensor.bytes());
  if (tensor.bytes() > 0)
    std::memmove(buffers[kMainMemory].data.get() + address, tensor.data.get(), tensor.bytes());
}

Tensor Machine::read(int64_t address, ElementType type, std::vector<int64_t> shape) const {
  Tensor tensor{type, std::move(shape), nullptr};
  check(address, tensor.bytes());
  const std::shared_ptr<std::byte>& memory = buffers[kMainMemory].data;
  tensor.data = {memory, memory.get() + address};
  return tensor;
}

class Simulator::Execution {
 public:
  /// Without a machine, it can only count.
  Execution(Simulator& simulator, Machine* machine, int64_t memory_bytes,
            const Observers& observers, bool compiles)
      : simulator_(simulator),
        description_(simulator.description()),
        machine_(machine),
        observers_(observers),
        compiles_(compiles),
        units_(description_.instructions.size()) {
    std::ranges::copy(description_.initial_state, values_.begin());
    counts_.calls.resize(units_.size());
    counts_.traffic.resize(description_.buffers.size());
    counts_.engines.resize(description_.engines.size());
    if (observers.counts_cycles && description_.engines.size() > 1) clock_.emplace(description_);
    for (const Buffer& buffer : description_.buffers)
      sizes_.push_back(sizes_.empty() ? memory_bytes : buffer.bytes());
  }

  Counts run(const Program& program) && {
    const std::scoped_lock lock(simulator_.mutex_);
    execute(program.body);
    publish_registers();
    if (observers_.counts_cycles) counts_.cycles = clock_ ? clock_->cycles() : counts_.cost;
    return std::move(counts_);
  }

 private:
  struct Code {
    /// Null for a plain copy.
    const Kernel* kernel = nullptr;
    /// By port, whether its region holds two codes in each byte.
    std::vector<char> is_packed;
  };

  /// What is kept from one call of an instruction to the next.
  struct Unit {
    std::vector<Footprint> footprints;
    std::vector<std::vector<std::byte>> staging;
    std::vector<std::byte*> inputs;
    /// By the values of the holes and the sizes of the regions.
    std::map<Values, Code> kernels;
    const std::pair<const Values, Code>* latest = nullptr;
    bool has_strayed = false;
  };

  void publish_registers() {
    if (machine_ != nullptr)
      machine_->registers.assign(values_.begin(), values_.begin() + description_.register_count());
  }

  void poll() {
    if (++steps_ % kStepsBetweenPolls == 0) runtime::poll_for_interruption();
  }

  void execute(const Block& block) {
    for (const Statement& statement : block)
      std::visit([&](const auto& kind) { execute(kind); }, statement.kind);
  }

  void execute(const Loop& loop) {
    const int64_t end = loop.end(counters_.data());
    const int64_t step = loop.step(counters_.data());
    if (step == 0) fail("a loop's step is zero");
    int64_t& counter = counters_.at(depth_++);
    for (counter = loop.begin(counters_.data()); step > 0 ? counter < end : counter > end;) {
      poll();
      execute(loop.body);
      if (__builtin_add_overflow(counter, step, &counter)) break;
    }
    --depth_;
  }

  void execute(const Branch& branch) {
    execute(branch.condition(counters_.data()) != 0 ? branch.then_block : branch.else_block);
  }

  void execute(const Probe& probe) {
    publish_registers();
    if (observers_.on_probe) observers_.on_probe(probe.number);
  }

  void execute(const Call& call) {
    const Instruction& instruction = description_.instructions[call.instruction];
    int64_t* attribute = values_.data() + description_.register_count();
    poll();
    try {
      for (const Formula& formula : call.attributes) *attribute++ = formula(counters_.data());
      if (observers_.on_call)
        observers_.on_call(description_.call_text(call.instruction, values_.data()));
      perform(call, instruction, units_[call.instruction]);
    } catch (const Error& error) {
      fail("{}", located(call, error.what()));
    }
    ++executed_;
  }

  std::string located(const Call& call, std::string_view cause) const {
    return fmt::format("{}, in call {} of the program, {}: {}",
                       description_.instructions[call.instruction].title(), executed_,
                       description_.call_text(call.instruction, values_.data()), cause);
  }

  void perform(const Call& call, const Instruction& instruction, Unit& unit) {
    const int64_t* values = values_.data();
    for (const Constraint& constraint : instruction.constraints) {
      if (constraint.holds(values) == 0) fail("the constraint \"{}\" is broken", constraint.text);
    }
    locate(instruction, unit);
    check_overlaps(instruction, unit);
    if (observers_.on_stray_read) follow_values(call, instruction, unit);
    if (instruction.port_count() > 0 && compiles_) {
      const Code& code = code_for(call.instruction, unit);
      if (observers_.computes) compute(instruction, unit, code);
    }
    ++counts_.calls[call.instruction];
    count_time(call.instruction, unit, instruction.cost(values));
    key_.clear();
    for (const Update& update : instruction.updates) key_.push_back(update.value(values));
    for (size_t position = 0; position < key_.size(); ++position)
      values_[instruction.updates[position].target] = key_[position];
  }

  void count_time(int number, const Unit& unit, int64_t cost) {
    const int engine = description_.instructions[number].engine;
    int64_t start = counts_.cost;
    if (__builtin_add_overflow(start, cost, &counts_.cost)) fail("the total cost overflows");
    counts_.engines[engine] += cost;
    if (clock_) {
      if (cost < 0) fail("its cost is {}, but an engine cannot run backward", cost);
      start = clock_->issue(number, unit.footprints, cost);
    }
    if (observers_.on_interval) observers_.on_interval(engine, start, start + cost);
  }

  void locate(const Instruction& instruction, Unit& unit) {
    unit.footprints.resize(instruction.port_count());
    for (size_t port = 0; port < unit.footprints.size(); ++port) {
      const Region& region = instruction.port(port);
      const Buffer& buffer = description_.buffers[region.buffer];
      const bool is_input = port < instruction.inputs.size();
      Footprint& footprint = unit.footprints[port];
      if (!footprint.locate(region, buffer, sizes_[region.buffer], values_.data())) {
        const auto list = [&](const auto& formulas) { return values_of(formulas, values_.data()); };
        fail("it {} out of bounds: the region starts at {} with lengths {}{}, and '{}' has size {}",
             is_input ? "reads" : "writes", list(region.starts), list(region.lengths),
             region.strides.empty() ? "" : fmt::format(" and strides {}", list(region.strides)),
             buffer.name,
             region.buffer == kMainMemory ? Values{sizes_[kMainMemory]} : buffer.dimensions);
      }
      Counts::Traffic& traffic = counts_.traffic[region.buffer];
      (is_input ? traffic.read : traffic.written) += footprint.bytes;
    }
  }

  static void check_overlaps(const Instruction& instruction, const Unit& unit) {
    for (size_t input = 0; input < instruction.overlaps.size(); ++input) {
      const auto [is_in_place, is_apart, is_never_partial] = instruction.overlaps[input];
      if (!(is_in_place || is_apart || is_never_partial) ||
          instruction.inputs[input].buffer != instruction.outputs[0].buffer)
        continue;
      const Footprint& output = unit.footprints[instruction.inputs.size()];
      const bool is_same = unit.footprints[input].offset == output.offset;
      if (is_in_place && !is_same) fail("input {} must lie where the output does", input);
      if ((is_apart || (is_never_partial && !is_same)) && output.overlaps(unit.footprints[input]))
        fail("input {} {}overlaps the output", input, is_apart ? "" : "partly ");
    }
  }

  void follow_values(const Call& call, const Instruction& instruction, Unit& unit) {
    for (size_t port = 0; port < unit.footprints.size(); ++port) {
      const int buffer = instruction.port(port).buffer;
      auto* tags = reinterpret_cast<Tag*>(machine_->tags[buffer].data.get());
      const Tag tag =
          call.tags.empty() ? kAnyValue : static_cast<Tag>(call.tags[port](counters_.data()));
      if (tag == 0 && port < instruction.inputs.size()) continue;
      unit.footprints[port].visit([&](int64_t start, int64_t bytes) {
        if (port >= instruction.inputs.size()) {
          std::memset(tags + start, tag, bytes);
          return;
        }
        Tag difference = 0;
        for (int64_t byte = 0; byte < bytes; ++byte) difference |= tags[start + byte] ^ tag;
        if (difference == 0 || std::exchange(unit.has_strayed, true)) return;
        while (tags[start] == tag) ++start;
        const Buffer& memory = description_.buffers[buffer];
        observers_.on_stray_read(
            located(call, fmt::format("input {} reads {}[{}], which {}", port, memory.name,
                                      start / memory.row_bytes(),
                                      tags[start] == 0 ? "nothing wrote" : "holds another value")));
      });
    }
  }

  const Code& code_for(int number, Unit& unit) {
    key_.clear();
    for (const Formula& hole : description_.instructions[number].semantics.holes)
      key_.push_back(hole(values_.data()));
    for (const Footprint& footprint : unit.footprints) key_.push_back(footprint.bytes);
    if (unit.latest != nullptr && unit.latest->first == key_) return unit.latest->second;
    auto found = unit.kernels.find(key_);
    if (found == unit.kernels.end()) {
      const hlo::Semantics& semantics = description_.semantics(number, values_.data());
      Kernel* kernel = semantics.is_verbatim() ? nullptr : &simulator_.kernels_[&semantics];
      if (kernel != nullptr && !*kernel) *kernel = simulator_.compile_(semantics.graph);
      Code code{kernel};
      for (const bool has_halves : semantics.has_halves) {
        const Region& region = description_.instructions[number].port(code.is_packed.size());
        code.is_packed.push_back(
            has_halves && !description_.buffers[region.buffer].holds_halves() ? 1 : 0);
      }
      found = unit.kernels.emplace(key_, std::move(code)).first;
    }
    unit.latest = &*found;
    return found->second;
  }

  void compute(const Instruction& instruction, Unit& unit, const Code& code) {
    const auto& [kernel, is_packed] = code;
    const size_t count = instruction.inputs.size();
    unit.inputs.resize(count);
    unit.staging.resize(count);
    for (size_t input = 0; input < count; ++input) {
      const Footprint& footprint = unit.footprints[input];
      const int buffer = instruction.inputs[input].buffer;
      std::byte* memory = machine_->buffers[buffer].data.get();
      if (footprint.runs.size() == 1 && is_packed[input] == 0 &&
          (kernel != nullptr ? footprint.offset % kWidestElement == 0
                             : buffer != instruction.outputs[0].buffer)) {
        unit.inputs[input] = memory + footprint.offset;
        continue;
      }
      std::vector<std::byte>& staging = unit.staging[input];
      if (std::ssize(staging) < 2 * footprint.bytes)
        staging.resize(footprint.bytes << is_packed[input]);
      std::byte* next = unit.inputs[input] = staging.data();
      footprint.visit([&](int64_t start, int64_t bytes) {
        copy_run(std::exchange(next, next + bytes), memory + start, bytes);
      });
      if (is_packed[input] != 0) unpack_halves(staging.data(), footprint.bytes);
    }
    std::byte* const* results =
        kernel != nullptr ? (*kernel)(unit.inputs.data()) : unit.inputs.data();
    for (size_t output = 0; output < instruction.outputs.size(); ++output) {
      std::byte* memory = machine_->buffers[instruction.outputs[output].buffer].data.get();
      const std::byte* next = results[output];
      unit.footprints[count + output].visit([&](int64_t start, int64_t bytes) {
        if (is_packed[count + output] == 0)
          return copy_run(memory + start, std::exchange(next, next + bytes), bytes);
        pack_halves(memory + start, std::exchange(next, next + 2 * bytes), bytes);
      });
    }
  }

  Simulator& simulator_;
  const Description& description_;
  Machine* machine_;
  const Observers& observers_;
  bool compiles_;
  std::vector<Unit> units_;
  std::vector<int64_t> sizes_;
  std::array<int64_t, kMostVariables> values_{};
  std::array<int64_t, kDeepestLoops> counters_{};
  std::optional<Clock> clock_;
  int depth_ = 0;
  int64_t steps_ = 0;
  int64_t executed_ = 0;
  Values key_;
  Counts counts_;
};

Counts Simulator::run(const Program& program, Machine& machine, const Observers& observers) {
  return Execution(*this, &machine, machine.buffers[kMainMemory].bytes(), observers,
                   observers.computes)
      .run(program);
}

Counts Simulator::prepare(const Program& program, Machine& machine, const Observers& observers) {
  return Execution(*this, &machine, machine.buffers[kMainMemory].bytes(), observers, true)
      .run(program);
}

Counts Simulator::time(const Program& program, int64_t memory_bytes, Observers observers) {
  observers.computes = false;
  observers.counts_cycles = true;
  return Execution(*this, nullptr, memory_bytes, observers, false).run(program);
}

}  // namespace sessile::isa
