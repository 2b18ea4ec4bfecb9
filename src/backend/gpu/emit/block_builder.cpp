#include "backend/gpu/emit/block_builder.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "backend/gpu/emit/index_bound.h"
#include "base/error.h"

namespace sessile::gpu {

using loop::Opcode;

bool is_weight(plan::BufferId buffer, const plan::Plan& plan) {
  const plan::Storage storage = plan.buffers[buffer].storage;
  return storage == plan::Storage::constant || storage == plan::Storage::prepared;
}

BlockBuilder::BlockBuilder(const plan::Plan& plan, const Target& target, int threads,
                           const Expr& blocks)
    : KernelBuilder(plan), target_(target), threads_(threads), blocks_(blocks) {
  notes_indices_ = true;
  thread_ = variable_for(add_pure({.opcode = Opcode::thread}), threads);
  const auto most =
      static_cast<uint32_t>(std::clamp<int64_t>(blocks.interval().upper, 1, INT32_MAX));
  block_ = variable_for(
      add_pure({.opcode = Opcode::task, .number = static_cast<int>(std::bit_width(most - 1))}),
      blocks);
}

Expr BlockBuilder::variable_for(Value value, const Expr& extent) {
  Expr variable = plan::fresh_variable(extent);
  bind(variable, value);
  return variable;
}

void BlockBuilder::where(const Guard& guard, const std::function<void()>& body) {
  if (const auto open = simplify(guard)) branch(holds(*open), body);
}

Value BlockBuilder::lane(Value values, int number) {
  return type_of(values).lanes == 1 ? values : shuffle(values, values, {number});
}

void BlockBuilder::repeat(const Expr& count, const Expr& most,
                          const std::function<void(const Expr&)>& body) {
  loop(integer(0), index(count), [&](Value value) { body(variable_for(value, most)); }, 1);
}

void BlockBuilder::in_groups(const std::function<void()>& first,
                             const std::function<void(const Expr&)>& others) {
  const int count = threads_;
  const Expr whole = thread_;
  const Expr group =
      variable_for(emit(Opcode::uniform, {index(thread_ / kGroupThreads)}), count / kGroupThreads);
  // New values keep one group's arithmetic out of the registers of the others.
  const auto enter = [&] {
    thread_ = variable_for(index(variable_for(emit(Opcode::thread), count) % kGroupThreads),
                           kGroupThreads);
    threads_ = kGroupThreads;
  };
  branch(
      holds({-group}), [&] { enter(), first(); },
      [&] {
        enter(), others(variable_for(index(maximum(group - 1, 0)), count / kGroupThreads - 1));
      });
  thread_ = whole;
  threads_ = count;
}

void BlockBuilder::in_one_thread(const std::function<void()>& body) {
  const Value warp = emit(Opcode::uniform, {index(thread_ / kWarpSize)});
  branch(less(warp, integer(1)),
         [&] { branch(emit(Opcode::elect, {}, 0, {ElementType::boolean}), body); });
}

void BlockBuilder::await_previous() {
  has_awaited_ = true;
  if (target_.overlaps_kernels()) emit(Opcode::await_previous);
}

void BlockBuilder::approximately(const std::function<void()>& body) {
  approximates_ = target_.has_tensor_cores();
  body();
  approximates_ = false;
}

void BlockBuilder::store_results(const std::vector<plan::Store>& stores, const loop::Lanes& lanes,
                                 Value reduced, const Known& known) {
  const auto run = [&] { run_stores(stores, lanes, reduced, known); };
  const auto is_narrow = [](const plan::Store& each) { return is_narrow_float(each.value->type); };
  std::ranges::all_of(stores, is_narrow) ? approximately(run) : run();
}

int BlockBuilder::add_tile_map(plan::BufferId buffer, const std::vector<Expr>& sizes,
                               int tile_lines) {
  tile_maps_.push_back({(*this)[pointer_to(buffer)].number, add_scalars(sizes), tile_lines});
  return static_cast<int>(tile_maps_.size()) - 1;
}

Value BlockBuilder::take_shared(ElementType element, int64_t count, int alignment) {
  const int64_t start = (shared_top_ + alignment - 1) / alignment * alignment;
  shared_top_ = start + count * size_of(element);
  shared_bytes_ = std::max(shared_bytes_, shared_top_);
  return add_pure(
      {.opcode = Opcode::shared, .type = {element, 1, true}, .number = static_cast<int>(start)});
}

Value BlockBuilder::emit(Opcode opcode, std::vector<Value> operands, int number, loop::Type type,
                         std::vector<int> selection) {
  return append({.opcode = opcode,
                 .type = type,
                 .number = number,
                 .operands = std::move(operands),
                 .selection = std::move(selection)});
}

Value BlockBuilder::combine(Operation operation, Value value, int count, int stride) {
  const int first_stride = stride;
  for (; target_.has_shuffles() && count > 1 && stride < kWarpSize; count /= 2, stride *= 2) {
    value = apply(operation, {value, emit(Opcode::exchange, {value}, stride, type_of(value))});
  }
  constexpr int kMostInTurn = 16;
  for (; count > 1; count /= kMostInTurn, stride *= kMostInTurn) {
    value = combine_in_memory(operation, value, std::min(count, kMostInTurn), stride, first_stride);
  }
  return value;
}

std::vector<Value> BlockBuilder::combine_for_all(Operation operation, std::vector<Value> values,
                                                 int count) {
  if (target_.has_shuffles() && count <= kWarpSize) {
    for (Value& value : values) value = combine(operation, value, count, 1);
    return values;
  }
  const int64_t top = shared_top();
  const Value slots =
      take_shared(type_of(values[0]).element, threads_ * std::ssize(values), kVectorBytes);
  const auto slot = [&](int number, const Expr& thread) {
    return offset(slots, index(number * threads_ + thread));
  };
  for (int number = 0; number < std::ssize(values); ++number)
    store(slot(number, thread_), values[number]);
  barrier();
  for (int number = 0; number < std::ssize(values); ++number) {
    for (int other = 0; other < count; ++other) {
      const Value next = load(slot(number, thread_ / count * count + other), 1);
      values[number] = other == 0 ? next : apply(operation, {values[number], next});
    }
  }
  barrier();
  release(top);
  return values;
}

Value BlockBuilder::combine_in_memory(Operation operation, Value value, int count, int stride,
                                      int first_stride) {
  // Threads whose values are already combined share a slot.
  const loop::Type type = type_of(value);
  const int repeats = stride / first_stride;
  const int64_t elements = int64_t{threads_} / repeats * type.lanes;
  if (type.lanes > 1 && shared_top_ + elements * size_of(type.element) > target_.shared_bytes) {
    const auto lanes = [](int begin, int end) {
      std::vector<int> selection(end - begin);
      std::iota(selection.begin(), selection.end(), begin);
      return selection;
    };
    const auto half = [&](int begin) {
      return combine_in_memory(operation,
                               shuffle(value, value, lanes(begin, begin + type.lanes / 2)), count,
                               stride, first_stride);
    };
    const Value low = half(0);
    return shuffle(low, half(type.lanes / 2), lanes(0, type.lanes));
  }
  const Expr slot = thread_ / stride * first_stride + thread_ % first_stride;
  const int64_t top = shared_top();
  const Value slots = take_shared(type.element, elements, kVectorBytes);
  const Value own = offset(slots, index(slot * type.lanes));
  where({-(thread_ / first_stride % repeats)}, [&] { store(own, value); });
  barrier();
  const Value total = variable(value);
  where({-(thread_ / first_stride % (count * repeats))}, [&] {
    loop(integer(1), integer(count), [&](Value other) {
      const Value distance = multiply(other, integer(int64_t{first_stride} * type.lanes));
      write(total, apply(operation, {read(total), load(offset(own, distance), type.lanes)}));
    });
  });
  barrier();
  release(top);
  return read(total);
}

loop::Launch BlockBuilder::finish() && {
  ensure(has_awaited_, "a kernel does not wait for the previous one");
  // Fixed sizes give the printer all that it needs. A bound that is typically too large would only
  // keep the wide kernels waiting to be built.
  const auto bound = has_scalars() ? bound_of(indices_) : std::nullopt;
  const bool is_useful = bound && !bound->constant() && estimate(*bound) < kLargestNarrowIndex;
  const int bound_scalar = is_useful ? add_scalars({*bound}) : -1;
  loop::Launch launch = static_cast<KernelBuilder&&>(*this).finish(blocks_);
  launch.function.threads = threads_;
  launch.function.shared_bytes = shared_bytes_;
  launch.function.bound_scalar = bound_scalar;
  launch.function.tile_maps = std::move(tile_maps_);
  for (int number = 0; number < std::ssize(launch.buffers); ++number) {
    if (is_weight(launch.buffers[number], plan())) launch.function.weights.push_back(number);
  }
  return launch;
}

}  // namespace sessile::gpu
