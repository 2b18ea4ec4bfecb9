#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "backend/cpu/codegen/generate.h"
#include "base/tensor.h"
#include "loop/builder.h"

namespace sessile::testing {

/// Compiles a function, and runs its tasks in order on the tensors.
inline runtime::FaultRecord run_function(const loop::Function& function, const std::string& variant,
                                         const std::vector<Tensor>& tensors,
                                         const std::vector<int64_t>& scalars = {},
                                         int64_t tasks = 1) {
  const runtime::HostKernels kernels =
      cpu::link(cpu::generate({function}, cpu_target(variant), DiskCache(""), 1));
  std::vector<std::byte*> buffers;
  for (const Tensor& tensor : tensors) buffers.push_back(tensor.data.get());
  const runtime::Memory scratch = runtime::allocate_on_host(4096);
  runtime::FaultRecord fault;
  for (int64_t task = 0; task < tasks; ++task) {
    kernels.functions[0](buffers.data(), scalars.data(), task, scratch.get(), &fault);
  }
  return fault;
}

struct Use {
  Operation operation;
  ElementType result;
};

/// Each task applies the operations to `lanes` elements. The buffers are the operands, three of the
/// type and a condition, and then a result for each use.
inline loop::Function elementwise_function(ElementType type, int lanes,
                                           const std::vector<Use>& uses) {
  loop::Builder builder;
  const loop::Value position = builder.multiply(builder.task(), builder.integer(lanes));
  int buffers = 0;
  const auto next_address = [&](ElementType element) {
    return builder.offset(builder.buffer(buffers++, element), position);
  };
  std::vector<loop::Value> loaded;
  for (ElementType element : {type, type, type, ElementType::boolean}) {
    loaded.push_back(builder.load(next_address(element), lanes));
  }
  for (const auto [operation, result] : uses) {
    std::vector operands(loaded.begin(), loaded.begin() + arity(operation));
    if (operation == Operation::select) operands[0] = loaded[3];
    const bool converts = operation == Operation::cast || operation == Operation::bit_cast;
    builder.store(next_address(result), converts ? builder.convert(operation, operands[0], result)
                                                 : builder.apply(operation, operands));
  }
  return std::move(builder).finish();
}

/// The results of `elementwise_function` on its four operands.
inline std::vector<Tensor> run_elementwise(const std::string& variant, int lanes,
                                           const std::vector<Use>& uses,
                                           std::vector<Tensor> tensors) {
  const int64_t size = tensors[0].size();
  for (const Use& use : uses) tensors.push_back(Tensor::zeros(use.result, {size}));
  run_function(elementwise_function(tensors[0].type, lanes, uses), variant, tensors, {},
               size / lanes);
  return {tensors.begin() + 4, tensors.end()};
}

}  // namespace sessile::testing
