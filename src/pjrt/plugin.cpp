// Errors, events, and the client with its one device.

#include "pjrt/plugin.h"

#include <utility>

#include "pjrt/table.h"

namespace sessile::pjrt {
namespace {

Version readable_version;

template <size_t... kPositions>
void refuse_all(Api& api, std::index_sequence<kPositions...> /*positions*/) {
  api.functions = {[](void*) -> void* {
    return new Failure{ErrorCode::unimplemented, "Sessile does not implement PJRT_" +
                                                     std::string(kFunctionNames[kPositions])};
  }...};
}

void define_errors_and_events(Api& api) {
  define<On<Failure>>(api, "Error_Destroy", [](auto& call) { delete call.object; });
  answer<Failure>(api, "Error_Message", [](Failure& failure) { return text_of(failure.message); });
  answer<Failure>(api, "Error_GetCode", [](Failure& failure) { return failure.code; });
  for (const char* name : {"Client_Destroy", "Error_ForEachPayload", "Event_Await", "Event_Destroy",
                           "Event_Error", "Plugin_Initialize"})
    define<Header>(api, name, [](Header&) {});
  define<Query<Singleton, Callback>>(api, "Event_OnReady", [](auto& call) {
    call.answer.function(nullptr, call.answer.argument);
  });
}

void define_client(Api& api) {
  define<PluginAttributes>(api, "Plugin_Attributes", [](PluginAttributes& call) {
    static const NamedIntegers kVersion{
        .name = text_of("stablehlo_current_version"),
        .integers = {readable_version.data(), readable_version.size()}};
    call.attributes = {&kVersion, 1};
  });
  define<CreateClient>(api, "Client_Create", [](CreateClient& call) { call.client = kSingleton; });
  for (const char* name : {"Client_LookupDevice", "Client_LookupAddressableDevice"}) {
    define<LookUpDevice>(api, name, [](LookUpDevice& call) {
      if (call.number != 0) fail("there is no device {}", call.number);
      call.device = kSingleton;
    });
  }
  define<AssignDevices>(api, "Client_DefaultDeviceAssignment", [](AssignDevices& call) {
    if (call.replicas != 1 || call.partitions != 1) fail("there is only one device");
    call.assignment[0] = 0;
  });
  for (const char* name :
       {"Client_PlatformName", "Client_PlatformVersion", "DeviceDescription_Kind"})
    answer<Singleton>(api, name, [](Singleton&) { return text_of("sessile"); });
  for (const char* name : {"DeviceDescription_DebugString", "DeviceDescription_ToString"})
    answer<Singleton>(api, name, [](Singleton&) { return text_of("SessileDevice(id=0)"); });
  for (const char* name : {"Memory_DebugString", "Memory_Kind", "Memory_ToString"})
    answer<Singleton>(api, name, [](Singleton&) { return text_of(kMemoryKind); });
  for (const char* name :
       {"Client_ProcessIndex", "DeviceDescription_Id", "DeviceDescription_ProcessIndex",
        "Device_LocalHardwareId", "Memory_Id", "Memory_Kind_Id"})
    answer<Singleton>(api, name, [](Singleton&) { return 0; });
  for (const char* name : {"Buffer_IsOnCpu", "Device_IsAddressable", "Event_IsReady"})
    answer<Singleton>(api, name, [](Singleton&) { return true; });
  for (const char* name :
       {"Buffer_Device", "Buffer_Memory", "Device_DefaultMemory", "Device_GetDescription"})
    answer<Singleton>(api, name, [](Singleton&) { return kSingleton; });
  for (const char* name : {"Client_AddressableDevices", "Client_AddressableMemories",
                           "Client_Devices", "Device_AddressableMemories",
                           "LoadedExecutable_AddressableDevices", "Memory_AddressableByDevices"}) {
    answer<Singleton>(api, name, [](Singleton&) { return List<Singleton*>{&kSingleton, 1}; });
  }
  answer<Singleton>(api, "DeviceDescription_Attributes",
                    [](Singleton&) { return DescriptionAttributes{}; });
  answer<Singleton>(api, "Device_GetAttributes",
                    [](Singleton&) { return DeviceAttributes{.release = [](void*) {}}; });
}

}  // namespace

const void* start_plugin(Compiler compiler, Version version, Witness witness) {
  static Api api;
  exception_witness = witness;
  readable_version = version;
  refuse_all(api, std::make_index_sequence<kFunctionNames.size()>());
  define_errors_and_events(api);
  define_client(api);
  define_buffers(api);
  define_executables(api, std::move(compiler));
  return &api;
}

}  // namespace sessile::pjrt
