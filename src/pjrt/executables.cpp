#include <span>

#include "ops/value.h"
#include "pjrt/table.h"

namespace sessile::pjrt {

/// It stands for both of PJRT's kinds, the loaded and the plain.
struct Executable {
  explicit Executable(Compiled given)
      : compiled(std::move(given)), donors(compiled.model.donors()) {
    for (const driver::Port& output : compiled.model.outputs()) {
      auto shape = ops::fixed_sizes(output.type.shape);
      if (!shape) fail("the shape of a result depends on values, which is not supported");
      const bool has_parts = is_complex(types.size());
      if (has_parts) shape->pop_back();
      types.push_back(number_of(output.type.element, has_parts));
      sizes.insert(sizes.end(), shape->begin(), shape->end());
      ranks.push_back(shape->size());
    }
    kinds.assign(std::max(types.size(), compiled.model.inputs().size()), kMemoryKind.data());
    kind_lengths.assign(kinds.size(), kMemoryKind.size());
  }

  bool is_complex(size_t output) const {
    return std::ranges::count(compiled.complex, static_cast<int>(output)) != 0;
  }

  Compiled compiled;
  std::vector<int> donors;
  bool is_deleted = false;
  // What the caller may ask for, in the form that it wants.
  std::vector<int> types;
  std::vector<int64_t> sizes;
  std::vector<size_t> ranks;
  std::vector<const char*> kinds;
  std::vector<size_t> kind_lengths;
};

namespace {

/// It is never destroyed, because the interpreter that it calls may be gone by then.
const Compiler* installed_compiler = nullptr;

void execute(Execute& call) {
  const Executable& executable = *call.executable;
  const std::span<Buffer* const> arguments(call.arguments[0], call.argument_count);
  if (const size_t count = executable.compiled.model.inputs().size(); arguments.size() != count)
    fail("expected {} arguments, found {}", count, arguments.size());
  const driver::Model& model = executable.compiled.model;
  const std::shared_ptr<runtime::Courier> courier = model.courier();
  std::vector<Tensor> inputs;
  inputs.reserve(arguments.size());
  for (Buffer* argument : arguments) inputs.push_back(argument->get(courier));
  const std::span<const int64_t> kept(call.options->kept_inputs.items,
                                      call.options->kept_inputs.count);
  std::vector<Buffer*> consumed;
  for (const int position : executable.compiled.donated) {
    if (std::ranges::count(kept, position) == 0) consumed.push_back(arguments[position]);
  }
  std::ranges::sort(consumed);
  if (std::ranges::adjacent_find(consumed) != consumed.end()) fail("one array is donated twice");
  for (Buffer* buffer : consumed) buffer->consume();
  // Another array, or a view in NumPy, may still read these elements.
  for (const int donor : executable.donors) {
    if (donor < 0 || inputs[donor].data.use_count() <= 1) continue;
    inputs[donor] =
        courier ? courier->upload(courier->download(inputs[donor])) : inputs[donor].copy();
  }
  std::vector<Tensor> outputs =
      courier ? model.run_on_device(inputs, {.waits = true}) : model.run(inputs);
  for (size_t position = 0; position < outputs.size(); ++position) {
    runtime::Memory resident = courier ? std::move(outputs[position].data) : nullptr;
    call.outputs[0][position] =
        new Buffer{std::move(outputs[position]), executable.is_complex(position),
                   std::move(resident), courier};
  }
  if (call.done != nullptr) call.done[0] = kSingleton;
}

}  // namespace

void define_executables(Api& api, Compiler compiler) {
  installed_compiler = new Compiler(std::move(compiler));
  define<Compile>(api, "Client_Compile", [](Compile& call) {
    const auto [format, length] = call.program->format;
    if (std::string_view(format, length) != "mlir") fail("expected a program in MLIR");
    call.executable =
        new Executable((*installed_compiler)({call.program->code.items, call.program->code.count}));
  });
  define<Execute>(api, "LoadedExecutable_Execute", [](Execute& call) { execute(call); });
  for (const char* name : {"Executable_Destroy", "LoadedExecutable_Destroy"})
    define<On<Executable>>(api, name, [](auto& call) { delete call.object; });
  define<On<Executable>>(api, "LoadedExecutable_Delete",
                         [](auto& call) { call.object->is_deleted = true; });
  answer<Executable>(api, "LoadedExecutable_IsDeleted",
                     [](Executable& own) { return own.is_deleted; });
  answer<Executable>(api, "LoadedExecutable_GetExecutable",
                     [](Executable& own) { return new Executable(own); });
  answer<Executable>(api, "LoadedExecutable_GetDeviceAssignment", [](Executable&) {
    // A DeviceAssignmentProto of one replica and one computation, on device 0.
    using namespace std::string_view_literals;
    return OwnedBytes{text_of("\x08\x01\x10\x01\x1a\x03\x0a\x01\x00"sv), nullptr, [](void*) {}};
  });
  answer<Executable>(api, "LoadedExecutable_AddressableDeviceLogicalIds", [](Executable&) {
    static constexpr std::array<int, 2> kReplicaAndPartition{};
    return List<int>{kReplicaAndPartition.data(), 1};
  });
  answer<Executable>(api, "Executable_Name",
                     [](Executable& own) { return text_of(own.compiled.name); });
  for (const char* name : {"Executable_NumPartitions", "Executable_NumReplicas"})
    answer<Executable>(api, name, [](Executable&) { return size_t{1}; });
  // JAX ends the process if this one fails. No code lies in the memory that it counts.
  answer<Executable>(api, "Executable_SizeOfGeneratedCodeInBytes",
                     [](Executable&) { return int64_t{0}; });
  for (const char* name : {"Executable_Fingerprint", "LoadedExecutable_Fingerprint"})
    answer<Executable>(api, name, [](Executable&) { return Text(); });
  answer<Executable>(api, "Executable_NumOutputs",
                     [](Executable& own) { return own.types.size(); });
  answer<Executable>(api, "Executable_OutputElementTypes",
                     [](Executable& own) { return List<int>{own.types.data(), own.types.size()}; });
  answer<Executable>(api, "Executable_OutputDimensions", [](Executable& own) {
    return OutputShapes{own.ranks.size(), own.sizes.data(), own.ranks.data()};
  });
  answer<Executable>(api, "Executable_OutputMemoryKinds", [](Executable& own) {
    return MemoryKinds{own.types.size(), own.kinds.data(), own.kind_lengths.data()};
  });
  answer<Executable>(api, "Executable_ParameterMemoryKinds", [](Executable& own) {
    return MemoryKinds{own.compiled.model.inputs().size(), own.kinds.data(),
                       own.kind_lengths.data()};
  });
}

}  // namespace sessile::pjrt
