#include <cstring>
#include <span>

#include "pjrt/table.h"
#include "runtime/host/device.h"

namespace sessile::pjrt {
namespace {

using enum ElementType;
/// In PJRT's order, from number one on.
constexpr std::array kTypes = {boolean, int8,    int16,    int32,   int64,
                               uint8,   uint16,  uint32,   uint64,  float16,
                               float32, float64, bfloat16, float32, float64};
/// From here on, the table has the type of each part.
constexpr int kFirstComplex = 14;

ElementType type_of(int number) {
  if (number >= 1 && number <= std::ssize(kTypes)) return kTypes[number - 1];
  fail("8-bit floats and types narrower than a byte are not supported");
}

/// Copies elements that lie at these strides to `destination`, and moves that on.
void pack(std::byte*& destination, const std::byte* source, std::span<const int64_t> shape,
          const int64_t* strides, int64_t run) {
  // Inner axes that are dense already make one run.
  while (!shape.empty() && (strides[shape.size() - 1] == run || shape.back() == 1)) {
    run *= shape.back();
    shape = shape.first(shape.size() - 1);
  }
  if (shape.empty()) {
    std::memcpy(std::exchange(destination, destination + run), source, run);
    return;
  }
  for (int64_t position = 0; position < shape[0]; ++position)
    pack(destination, source + position * strides[0], shape.subspan(1), strides + 1, run);
}

void expect_row_major(const Layout* layout, size_t rank) {
  if (layout == nullptr) return;
  bool is_plain = layout->has_strides == 0 && layout->tile_count == 0 && layout->axes.count == rank;
  for (size_t axis = 0; is_plain && axis < rank; ++axis)
    is_plain = layout->axes.items[axis] == static_cast<int64_t>(rank - 1 - axis);
  if (!is_plain) fail("only row-major layouts are supported");
}

void from_host(FromHost& call) {
  if (call.shape.count > kLargestRank)
    fail("an array has rank {}, above the limit of {}", call.shape.count, kLargestRank);
  expect_row_major(call.layout, call.shape.count);
  Tensor tensor{type_of(call.type), {call.shape.items, call.shape.items + call.shape.count}};
  const bool is_complex = call.type >= kFirstComplex;
  if (is_complex) tensor.shape.push_back(2);
  tensor.data = runtime::allocate_on_host(tensor.bytes());
  std::byte* next = tensor.data.get();
  if (tensor.size() != 0 && call.byte_strides.count != 0) {
    pack(next, call.data, {call.shape.items, call.shape.count}, call.byte_strides.items,
         int64_t{is_complex ? 2 : 1} * size_of(tensor.type));
  } else {
    std::copy_n(call.data, tensor.bytes(), next);
  }
  call.buffer = new Buffer{std::move(tensor), is_complex};
  call.done = kSingleton;
}

void to_host(ToHost& call) {
  const Tensor tensor = call.buffer->get();
  expect_row_major(call.layout, call.buffer->rank());
  if (call.destination == nullptr) {
    call.bytes = tensor.bytes();
    return;
  }
  if (static_cast<int64_t>(call.bytes) < tensor.bytes())
    fail("{} bytes do not fit in {}", tensor.bytes(), call.bytes);
  std::copy_n(tensor.data.get(), tensor.bytes(), call.destination);
  call.done = kSingleton;
}

Layout layout_of(Buffer& buffer) {
  static constexpr auto kDescending = [] {
    std::array<int64_t, kLargestRank> axes{};
    for (int axis = 0; axis < kLargestRank; ++axis) axes[axis] = kLargestRank - 1 - axis;
    return axes;
  }();
  const size_t rank = buffer.rank();
  return {.header = {sizeof(Layout)}, .axes = {kDescending.data() + kLargestRank - rank, rank}};
}

}  // namespace

Tensor Buffer::get(const std::shared_ptr<runtime::Courier>& wanted) {
  const std::scoped_lock lock(mutex);
  if (is_deleted) fail("the array has been deleted or donated");
  if (!wanted || !courier || wanted->memory_space() != courier->memory_space()) {
    if (courier && !tensor.data)
      tensor.data = courier->download({tensor.type, tensor.shape, resident}).data;
    if (!wanted) return tensor;
    resident = wanted->upload(tensor).data;
    courier = wanted;
  }
  return {tensor.type, tensor.shape, resident};
}

void Buffer::consume() {
  const std::scoped_lock lock(mutex);
  if (std::exchange(is_deleted, true)) fail("the array has been deleted or donated");
  tensor.data.reset();
  resident.reset();
}

int number_of(ElementType type, bool is_complex) {
  if (is_complex) return kFirstComplex + (type == float64 ? 1 : 0);
  return static_cast<int>(std::ranges::find(kTypes, type) - kTypes.begin()) + 1;
}

void define_buffers(Api& api) {
  define<FromHost>(api, "Client_BufferFromHostBuffer", [](FromHost& call) { from_host(call); });
  define<ToHost>(api, "Buffer_ToHostBuffer", [](ToHost& call) { to_host(call); });
  // Elements are shared until one of their owners is donated.
  for (const char* name : {"Buffer_CopyToDevice", "Buffer_CopyToMemory"})
    define<CopyBuffer>(api, name, [](CopyBuffer& call) {
      Buffer& source = *call.buffer;
      const std::scoped_lock lock(source.mutex);
      if (source.is_deleted) fail("the array has been deleted or donated");
      call.copy = new Buffer{source.tensor, source.is_complex, source.resident, source.courier};
    });
  define<On<Buffer>>(api, "Buffer_Destroy", [](auto& call) { delete call.object; });
  define<On<Buffer>>(api, "Buffer_Delete", [](auto& call) {
    const std::scoped_lock lock(call.object->mutex);
    call.object->is_deleted = true;
    call.object->tensor.data.reset();
    call.object->resident.reset();
  });
  define<On<Buffer>>(api, "Buffer_IncreaseExternalReferenceCount", [](auto& call) {
    const Tensor tensor = call.object->get();
    const std::scoped_lock lock(call.object->mutex);
    call.object->lent.push_back(tensor.data);
  });
  define<On<Buffer>>(api, "Buffer_DecreaseExternalReferenceCount", [](auto& call) {
    const std::scoped_lock lock(call.object->mutex);
    if (call.object->lent.empty()) fail("the buffer has no external reference");
    call.object->lent.pop_back();
  });
  answer<Buffer>(api, "Buffer_IsDeleted", [](Buffer& buffer) {
    const std::scoped_lock lock(buffer.mutex);
    return buffer.is_deleted;
  });
  answer<Buffer>(api, "Buffer_ReadyEvent", [](Buffer&) { return kSingleton; });
  answer<Buffer>(api, "Buffer_ElementType",
                 [](Buffer& buffer) { return number_of(buffer.tensor.type, buffer.is_complex); });
  for (const char* name : {"Buffer_Dimensions", "Buffer_UnpaddedDimensions"})
    answer<Buffer>(api, name, [](Buffer& buffer) {
      return List<int64_t>{buffer.tensor.shape.data(), buffer.rank()};
    });
  answer<Buffer>(api, "Buffer_DynamicDimensionIndices", [](Buffer&) { return List<size_t>(); });
  answer<Buffer>(api, "Buffer_GetMemoryLayout", [](Buffer& buffer) { return layout_of(buffer); });
  answer<Buffer>(api, "Buffer_OnDeviceSizeInBytes",
                 [](Buffer& buffer) { return buffer.tensor.bytes(); });
  for (const char* name : {"Buffer_OpaqueDeviceMemoryDataPointer", "Buffer_UnsafePointer"})
    answer<Buffer>(api, name, [](Buffer& buffer) { return buffer.get().data.get(); });
}

}  // namespace sessile::pjrt
