#include "runtime/frame.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "index/draws.h"
#include "index/messages.h"
#include "runtime/calls.h"
#include "runtime/entropy.h"
#include "runtime/host/commons.h"
#include "runtime/host/device.h"
#include "runtime/interruption.h"
#include "runtime/listener.h"

namespace sessile::runtime {
namespace {

bool can_overwrite(std::span<const Tensor> arguments, int position, int64_t alignment) {
  const auto start = [](const Tensor& each) {
    return reinterpret_cast<uintptr_t>(each.data.get());
  };
  const Tensor& tensor = arguments[position];
  const uintptr_t end = start(tensor) + tensor.bytes();
  const auto overlaps = [&](const Tensor& other) {
    return &other != &tensor && start(other) < end && start(tensor) < start(other) + other.bytes();
  };
  return start(tensor) % alignment == 0 && std::ranges::none_of(arguments, overlaps);
}

bool can_receive(const Tensor& destination, const Tensor& wanted) {
  constexpr uintptr_t kWidestVector = 64;
  return destination.data && destination.type == wanted.type && destination.shape == wanted.shape &&
         reinterpret_cast<uintptr_t>(destination.data.get()) % kWidestVector == 0;
}

bool owns_elements(const Tensor& tensor) { return tensor.data.use_count() > 0; }

/// The inputs with the shapes of their filled parts.
std::vector<Tensor> without_room(std::vector<Tensor> inputs, const Program& program,
                                 const Lengths& lengths) {
  ensure(lengths.size() == program.extensions.size(), "expected a length for each extension");
  for (size_t number = 0; number < lengths.size(); ++number) {
    const Extension& extension = program.extensions[number];
    std::vector<int64_t>& shape = inputs[extension.input].shape;
    if (lengths[number] < 0) continue;
    ensure(extension.axis < std::ssize(shape) && lengths[number] <= shape[extension.axis],
           "a length exceeds its room");
    shape[extension.axis] = lengths[number];
  }
  return inputs;
}

int64_t next_draw(const AtomNode& symbol, const LoadedProgram& loaded) {
  return symbol.name == kSeededDraw ? loaded.draws[symbol.number]++ : next_unseeded_draw();
}

}  // namespace

struct Frame::SegmentState {
  struct Workspace {
    Memory memory;
    int64_t bytes = 0;
    /// Where it lay when it was last laid out.
    std::byte* address = nullptr;
  };

  /// Borrows again what was given back. Returns whether all of it lies where it did.
  bool reclaim(Frame& frame) {
    bool is_unmoved = true;
    for (Workspace& workspace : workspaces) {
      if (workspace.memory || workspace.address == nullptr) continue;
      workspace.memory = frame.take_workspace(workspace.bytes);
      is_unmoved &= workspace.memory.get() == workspace.address;
    }
    return is_unmoved;
  }

  /// The symbols for which the rest was evaluated.
  std::optional<std::vector<int64_t>> symbols;
  std::vector<Workspace> workspaces;
  std::vector<std::vector<int64_t>> output_shapes;
  Sequence sequence;
  std::vector<Activation> nested;
};

struct Frame::Activation {
  explicit Activation(const Routine& loaded)
      : routine(&loaded), program(loaded.program), addresses(loaded.weights.addresses) {
    for (int64_t slot = 0; slot < std::ssize(addresses); ++slot)
      spans.push_back({-slot - 1, -slot});
    for (const Segment& segment : loaded.segments) {
      SegmentState& state = states.emplace_back();
      state.workspaces.resize(segment.arenas.size());
      int number = segment.first_launch;
      for (const Launch* launch : segment.launches) {
        state.sequence.calls.push_back({.kernel = launch->kernel,
                                        .launch = number++,
                                        .buffers = std::vector<std::byte*>(launch->slots.size())});
      }
      for (const Routine& nested : segment.nested) state.nested.emplace_back(nested);
    }
  }

  void hold(SlotId slot, const Memory& memory) {
    addresses[slot] = memory.get();
    if (routine->segments.size() > 1) held.emplace_back(slot, memory);
  }

  /// Of the workspace, to its lender.
  void give_back() {
    for (SegmentState& state : states) {
      for (SegmentState::Workspace& workspace : state.workspaces) workspace.memory.reset();
      for (Activation& nested : state.nested) nested.give_back();
    }
  }

  const Routine* routine;
  const Program* program;
  std::vector<std::byte*> addresses;  ///< By slot.
  /// By slot. Only the workspace's share memory, so the others have a number each.
  std::vector<Span> spans;
  std::vector<SegmentState> states;
  /// The memory that this call may overwrite and pass on, with the slots that lie in it.
  std::vector<std::pair<SlotId, Memory>> held;
};

Frame::Frame(const LoadedProgram& loaded, Device& device)
    : loaded_(loaded),
      device_(device),
      queue_(device.make_queue()),
      // Two of each, for a loop's trips or a caller who holds one result while asking for the next.
      recycler_(std::make_shared<Recycler>(
          device, 2 * (loaded.port_count -
                       (device.is_host() ? loaded.root.program->inputs.size() : size_t{0})))),
      symbols_(loaded.symbol_count),
      root_(std::make_unique<Activation>(loaded.root)) {}

Frame::~Frame() = default;

std::vector<Tensor> Frame::run(const std::vector<Tensor>& inputs, const Resident* resident,
                               std::vector<double>* seconds, Lengths* lengths,
                               std::span<const Tensor> destinations) {
  if (queue_->has_fault()) settle();
  lender_ = resident != nullptr && resident->allocate ? resident : nullptr;
  if (lender_ != nullptr) queue_->follow(lender_->stream);
  destinations_ = device_.is_host() ? destinations : std::span<const Tensor>();
  seconds_ = seconds;
  lengths_ = lengths;
  symbols_.forget_since(0);
  const Program& program = *root_->program;
  symbols_.match(program, program.inputs,
                 lengths ? without_room(inputs, program, *lengths) : inputs, "input");
  const bool transfers = resident == nullptr && !device_.is_host();
  std::vector<Tensor> uploaded;
  if (!device_.is_host()) {
    for (const Tensor& input : inputs)
      uploaded.push_back(transfers ? upload(input) : aligned(input));
  }
  std::vector<Tensor> outputs = execute(*root_, device_.is_host() ? inputs : uploaded);
  if (resident == nullptr || resident->waits || (resident->checks && queue_->may_show_fault())) {
    wait();
  } else {
    is_unsettled_ = true;
  }
  if (lender_ != nullptr) queue_->leave();
  if (borrows()) root_->give_back();
  if (!transfers) return outputs;
  for (size_t position = 0; position < outputs.size(); ++position) {
    Tensor& output = outputs[position];
    const int donor = donor_of(*root_->program, root_->program->outputs[position]);
    Memory host = donor >= 0 && can_overwrite(inputs, donor, size_of(output.type))
                      ? inputs[donor].data
                      : allocate_on_host(output.bytes());
    queue_->download(host.get(), output.data.get(), output.bytes());
    output.data = std::move(host);
  }
  return outputs;
}

std::vector<Tensor> Frame::execute(Activation& activation, std::span<const Tensor> arguments) {
  const Program& program = *activation.program;
  const bool is_root = &activation == root_.get();
  for (size_t position = 0; position < arguments.size(); ++position) {
    const Tensor& argument = arguments[position];
    activation.addresses[program.inputs[position]] = argument.data.get();
    if (!is_root && owns_elements(argument))
      activation.hold(program.inputs[position], argument.data);
  }
  std::vector<Tensor> outputs(program.outputs.size());
  const auto receive = [&](const DonatedPort& donation, Tensor tensor) {
    activation.hold(donation.slot, tensor.data);
    if (donation.output >= 0) outputs[donation.output] = std::move(tensor);
  };
  for (const DonatedPort& donation : activation.routine->donations) {
    const Tensor& given = arguments[donation.source];
    receive(donation, is_root                ? writable(arguments, donation.source)
                      : owns_elements(given) ? given
                                             : duplicate(given));
  }
  for (size_t number = 0; number < activation.states.size(); ++number) {
    const Segment& segment = activation.routine->segments[number];
    SegmentState& state = activation.states[number];
    extend(activation, arguments, outputs);
    const bool has_moved = borrows() && !state.reclaim(*this);
    if (has_moved || state.symbols != symbols_.values()) resize(activation, segment, state);
    for (size_t output = 0; output < segment.outputs.size(); ++output) {
      const int position = segment.outputs[output];
      const SlotId slot = program.outputs[position];
      const Tensor wanted{program.slots[slot].type, state.output_shapes[output]};
      outputs[position] = is_root && position < std::ssize(destinations_) &&
                                  can_receive(destinations_[position], wanted)
                              ? destinations_[position]
                              : allocate(wanted.type, wanted.shape);
      activation.addresses[slot] = outputs[position].data.get();
    }
    launch(activation, segment, state.sequence);

    if (!segment.last) break;
    if (const auto* extent = std::get_if<ReadExtent>(segment.last)) {
      read_extent(activation, *extent);
      continue;
    }
    const std::vector<Tensor> results = std::holds_alternative<Branch>(*segment.last)
                                            ? branch(activation, segment, state)
                                            : repeat(activation, segment, state);
    if (is_root && borrows()) {
      for (Activation& nested : state.nested) nested.give_back();
    }
    const std::span<const SlotId> slots = results_of(*segment.last);
    symbols_.match(program, slots, results, "result");
    for (size_t position = 0; position < slots.size(); ++position)
      activation.hold(slots[position], results[position].data);
    for (const DonatedPort& donation : segment.donations)
      receive(donation, results[donation.source]);
  }
  activation.held.clear();
  return outputs;
}

std::vector<Tensor> Frame::call(Activation& activation, std::span<const Tensor> arguments) {
  const size_t mark = symbols_.mark();
  symbols_.match(*activation.program, activation.program->inputs, arguments, "argument");
  std::vector<Tensor> results = execute(activation, arguments);
  symbols_.forget_since(mark);
  return results;
}

void Frame::extend(Activation& activation, std::span<const Tensor> arguments,
                   std::vector<Tensor>& outputs) {
  constexpr int64_t kLeastSpareRows = 64;
  const Program& program = *activation.program;
  for (size_t number = 0; number < program.extensions.size(); ++number) {
    const auto& [input, output, axis, room, size] = program.extensions[number];
    const AtomNode& symbol = *as_symbol(room);
    if (symbols_.is_known(symbol.number) || !symbols_.can_evaluate(size)) continue;
    const Tensor& given = arguments[input];
    const int64_t filled =
        evaluate(program.slots[program.inputs[input]].shape[axis], symbols_.values());
    const int64_t length = std::max(evaluate(size, symbols_.values()), filled);
    const bool stays =
        length <= given.shape[axis] && can_overwrite(arguments, input, size_of(given.type));
    const int64_t spare = lengths_ ? (length / 2) + kLeastSpareRows : 0;
    if (!symbols_.define(symbol, stays ? given.shape[axis] : length + spare))
      fail("output '{}': {} positions are too many", program.slots[program.outputs[output]].name,
           length);
    if (lengths_) (*lengths_)[number] = length;

    const SlotId slot = program.outputs[output];
    Tensor& grown = outputs[output] = given;
    if (!stays) {
      grown.shape = shape_of(program.slots[slot], symbols_.values());
      // Recycling would keep every size that a cache has outgrown.
      grown.data = lengths_ && lender_ == nullptr ? device_.allocate(grown.bytes())
                                                  : allocate(grown.type, grown.shape).data;
      const int64_t runs =
          Tensor{given.type, {given.shape.begin(), given.shape.begin() + axis}}.size();
      const int64_t row =
          Tensor{given.type, {given.shape.begin() + axis + 1, given.shape.end()}}.bytes();
      queue_->copy_rows({grown.data.get(), grown.shape[axis] * row},
                        {given.data.get(), given.shape[axis] * row}, filled * row, runs);
    }
    activation.addresses[slot] = grown.data.get();
  }
}

void Frame::resize(Activation& activation, const Segment& segment, SegmentState& state) {
  const Program& program = *activation.program;
  const std::vector<int64_t>& symbols = symbols_.values();
  for (const Requirement& requirement : program.requirements) symbols_.check(requirement);

  std::vector<int64_t> bytes(program.slots.size(), -1);
  const auto bytes_of_slot = [&](SlotId slot) {
    int64_t& known = bytes[activation.routine->likes[slot]];
    if (known < 0) known = bytes_of(program.slots[slot], symbols);
    return known;
  };
  for (size_t number = 0; number < segment.arenas.size(); ++number) {
    const Arena& arena = *segment.arenas[number];
    const ArenaLayout layout = lay_out(arena, bytes_of_slot);
    SegmentState::Workspace& workspace = state.workspaces[number];
    if (!workspace.memory || workspace.bytes < layout.bytes) {
      workspace.bytes = workspace.memory ? with_headroom(layout.bytes) : layout.bytes;
      workspace.memory.reset();
      workspace.memory = take_workspace(workspace.bytes);
    }
    workspace.address = workspace.memory.get();
    for (size_t position = 0; position < arena.placements.size(); ++position) {
      const SlotId slot = arena.placements[position].slot;
      activation.addresses[slot] = workspace.memory.get() + layout.offsets[position];
      const auto begin = reinterpret_cast<intptr_t>(activation.addresses[slot]);
      activation.spans[slot] = {begin, begin + bytes_of_slot(slot)};
    }
  }

  state.output_shapes.clear();
  for (int position : segment.outputs) {
    state.output_shapes.push_back(shape_of(program.slots[program.outputs[position]], symbols));
  }
  state.sequence.recording.reset();
  Formulas::Values values(activation.routine->formulas, symbols);
  for (size_t number = 0; number < segment.launches.size(); ++number) {
    Call& call = state.sequence.calls[number];
    segment.sizes[number].set(call, values);
    if (!device_.is_host()) call.bytes = buffer_bytes(program, *segment.launches[number], symbols);
  }
  find_waits(state.sequence.calls, segment.launches, activation.spans);
  state.symbols = symbols;
}

void Frame::launch(const Activation& activation, const Segment& segment, Sequence& sequence) {
  for (size_t number = 0; number < sequence.calls.size(); ++number) {
    std::byte** buffer = sequence.calls[number].buffers.data();
    for (SlotId slot : segment.launches[number]->slots) {
      // Writing only what changed also leaves the arguments in the other threads' caches.
      if (*buffer != activation.addresses[slot]) {
        *buffer = activation.addresses[slot];
        sequence.recording.reset();
      }
      ++buffer;
    }
  }
  if (seconds_) {
    time_calls(sequence);
  } else if (!sequence.calls.empty()) {
    queue_->launch(sequence);
  }
}

void Frame::time_calls(const Sequence& sequence) {
  wait();
  for (const Call& call : sequence.calls) {
    Sequence single{{call}, nullptr};
    const auto start = std::chrono::steady_clock::now();
    queue_->launch(single);
    wait();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    (*seconds_)[call.launch] += elapsed.count();
  }
}

template <typename Scalar>
Scalar Frame::read(const std::byte* address) {
  wait();
  Scalar value = 0;
  queue_->download(reinterpret_cast<std::byte*>(&value), address, sizeof(value));
  return value;
}

void Frame::read_extent(const Activation& activation, const ReadExtent& extent) {
  if (is_message(extent.symbol)) {
    const Slot& slot = activation.program->slots[extent.slot];
    const Tensor message = Tensor::zeros(slot.type, shape_of(slot, symbols_.values()));
    wait();
    queue_->download(message.data.get(), activation.addresses[extent.slot], message.bytes());
    if (const auto listen = listener.load()) listen(message);
    return;
  }
  const AtomNode* symbol = as_symbol(extent.symbol);
  const int64_t value = symbol && is_draw(*symbol)
                            ? next_draw(*symbol, loaded_)
                            : read<int64_t>(activation.addresses[extent.slot]);
  if (symbol ? symbols_.define(*symbol, value) : extent.symbol.constant() == value) return;
  const Interval range = extent.symbol.interval();
  fail("{}: expected a value from {} to {}, found {}", extent.origin, range.lower, range.upper,
       value);
}

std::vector<Tensor> Frame::branch(const Activation& activation, const Segment& segment,
                                  SegmentState& state) {
  const std::span<const SlotId> inputs = std::get<Branch>(*segment.last).inputs;
  const bool holds = read<uint8_t>(activation.addresses[inputs[0]]) != 0;
  return call(state.nested[holds ? 0 : 1],
              hand_over(activation, segment, inputs.subspan(1), inputs.size()));
}

std::vector<Tensor> Frame::repeat(const Activation& activation, const Segment& segment,
                                  SegmentState& state) {
  const auto& step = std::get<Repeat>(*segment.last);
  const auto limit = read<int64_t>(activation.addresses[step.inputs[0]]);
  bool goes_on = read<uint8_t>(activation.addresses[step.inputs[1]]) != 0;
  // The body's first argument, the trip number, takes the place of the condition.
  std::vector<Tensor> arguments =
      hand_over(activation, segment, std::span(step.inputs).subspan(1), 1 + step.carried);
  std::vector<Tensor> results(step.results.size());
  const auto result_slot = [&](size_t position) -> const Slot& {
    return activation.program->slots[step.results[position]];
  };

  Activation& body = state.nested[0];
  const bool is_plain = device_.is_host() && body.states.size() == 1 &&
                        std::ranges::all_of(body.routine->donations, [](const DonatedPort& port) {
                          return port.source == port.output;
                        });
  int64_t trip = 0;
  while (trip < limit && goes_on) {
    poll_for_interruption();
    arguments[0] = upload(Tensor::scalar(Literal::from_integer(ElementType::int64, trip++)));
    std::vector<Tensor> given = call(body, arguments);
    goes_on = read<uint8_t>(given[0].data.get()) != 0;
    const auto carried = std::span(given).subspan(1, step.carried);
    const bool is_steady = std::ranges::equal(
        carried, std::span(arguments).subspan(1, step.carried), {}, &Tensor::shape, &Tensor::shape);
    std::ranges::move(carried, arguments.begin() + 1);
    const auto push_all = [&] {
      for (size_t position = step.carried; position < results.size(); ++position)
        push(results[position], given[position + 1], result_slot(position));
    };
    push_all();
    if (is_plain && is_steady && goes_on && trip < limit) {
      trip = repeat_in_place(body, trip, limit, std::span(arguments).first(1 + step.carried), given,
                             push_all);
      break;
    }
  }

  std::move(arguments.begin() + 1, arguments.begin() + 1 + step.carried, results.begin());
  if (trip > 0) return results;
  for (int position = 0; position < std::ssize(results); ++position) {
    // An initial value may lie in workspace that is reused after this step.
    if (owns_elements(results[position])) continue;
    results[position] =
        position < step.carried ? duplicate(results[position]) : empty_stack(result_slot(position));
  }
  return results;
}

int64_t Frame::repeat_in_place(Activation& body, int64_t trip, int64_t limit,
                               std::span<Tensor> arguments, std::span<Tensor> given,
                               const std::function<void()>& push_all) {
  const Program& program = *body.program;
  for (size_t position = 1; position < arguments.size(); ++position) {
    const Tensor& carried = arguments[position];
    const bool is_donated = donor_of(program, program.outputs[position]) >= 0;
    given[position] = is_donated ? carried : allocate(carried.type, carried.shape);
  }
  for (; trip < limit && *given[0].data != std::byte{0}; ++trip) {
    poll_for_interruption();
    *reinterpret_cast<int64_t*>(arguments[0].data.get()) = trip;
    for (size_t position = 1; position < arguments.size(); ++position) {
      body.addresses[program.inputs[position]] = arguments[position].data.get();
      body.addresses[program.outputs[position]] = given[position].data.get();
      std::swap(arguments[position].data, given[position].data);
    }
    launch(body, body.routine->segments[0], body.states[0].sequence);
    wait();
    push_all();
  }
  return trip;
}

Tensor Frame::empty_stack(const Slot& slot) {
  std::vector<int64_t> shape = {0};
  for (const Expr& dimension : std::span(slot.shape).subspan(1)) {
    shape.push_back(symbols_.can_evaluate(dimension)
                        ? evaluate(dimension, symbols_.values())
                        : std::max<int64_t>(0, dimension.interval().lower));
  }
  return allocate(slot.type, std::move(shape));
}

void Frame::push(Tensor& stack, const Tensor& element, const Slot& slot) {
  if (stack.shape.empty()) {
    stack = {element.type, element.shape, nullptr};
    stack.shape.insert(stack.shape.begin(), 0);
  }
  if (!std::ranges::equal(std::span(stack.shape).subspan(1), element.shape)) {
    fail("result '{}': the loop stacks values of shape {}, but trip {} gave {}", slot.name,
         to_string(Shape(stack.shape.begin() + 1, stack.shape.end())), stack.shape[0],
         to_string(Shape(element.shape.begin(), element.shape.end())));
  }
  // The capacity is the number of trips if that is known, and otherwise the next power of two.
  const int64_t count = stack.shape[0];
  const int64_t trips =
      symbols_.can_evaluate(slot.shape[0]) ? evaluate(slot.shape[0], symbols_.values()) : 0;
  if (count < trips ? count == 0
                    : count == trips || std::has_single_bit(static_cast<uint64_t>(count))) {
    const auto rounded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count) + 1));
    std::vector<int64_t> room = stack.shape;
    room[0] = std::max(trips, rounded);
    Memory larger = allocate(stack.type, std::move(room)).data;
    queue_->copy(larger.get(), stack.data.get(), stack.bytes());
    stack.data = std::move(larger);
  }
  queue_->copy(stack.data.get() + stack.bytes(), element.data.get(), element.bytes());
  ++stack.shape[0];
}

std::vector<Tensor> Frame::hand_over(const Activation& activation, const Segment& segment,
                                     std::span<const SlotId> slots, size_t given) const {
  std::vector<Tensor> tensors;
  for (SlotId id : slots) {
    const Slot& slot = activation.program->slots[id];
    Memory memory(Memory(), activation.addresses[id]);
    if (tensors.size() < given && std::ranges::count(segment.dying, id) != 0) {
      const auto held = std::ranges::find(activation.held, id, &std::pair<SlotId, Memory>::first);
      if (held != activation.held.end()) memory = held->second;
    }
    tensors.push_back({slot.type, shape_of(slot, symbols_.values()), std::move(memory)});
  }
  return tensors;
}

Memory Frame::take_workspace(int64_t bytes) {
  if (lender_ != nullptr) return lender_->allocate(ElementType::uint8, {&bytes, 1});
  return device_.commons() != nullptr ? device_.commons()->lend(bytes) : device_.allocate(bytes);
}

Tensor Frame::allocate(ElementType type, std::vector<int64_t> shape) {
  Tensor tensor{type, std::move(shape), nullptr};
  tensor.data = lender_ != nullptr ? lender_->allocate(type, tensor.shape)
                                   : recycler_->allocate(tensor.bytes());
  return tensor;
}

Tensor Frame::upload(const Tensor& tensor) {
  Tensor copy = allocate(tensor.type, tensor.shape);
  queue_->upload(copy.data.get(), tensor.data.get(), tensor.bytes());
  return copy;
}

Tensor Frame::duplicate(const Tensor& tensor) {
  Tensor copy = allocate(tensor.type, tensor.shape);
  queue_->copy(copy.data.get(), tensor.data.get(), tensor.bytes());
  return copy;
}

Tensor Frame::aligned(const Tensor& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.data.get());
  return address % kDeviceInputAlignment == 0 ? tensor : duplicate(tensor);
}

Tensor Frame::writable(std::span<const Tensor> arguments, int position) {
  const Tensor& tensor = arguments[position];
  const int64_t alignment = device_.is_host() ? size_of(tensor.type) : kDeviceInputAlignment;
  return can_overwrite(arguments, position, alignment) ? tensor : duplicate(tensor);
}

void Frame::settle() {
  if (!std::exchange(is_unsettled_, false) && !queue_->has_fault()) return;
  if (lender_ != nullptr) queue_->leave();
  if (const std::optional<Fault> fault = queue_->wait())
    raise_fault(*fault, *loaded_.launches[fault->launch], "in an earlier run, ");
}

void Frame::wait() {
  if (const std::optional<Fault> fault = queue_->wait()) {
    raise_fault(*fault, *loaded_.launches[fault->launch]);
  }
}

}  // namespace sessile::runtime
