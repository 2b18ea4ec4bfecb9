#pragma once

#include <algorithm>
#include <mutex>
#include <new>

#include "base/error.h"
#include "base/tensor.h"
#include "pjrt/abi.h"
#include "pjrt/plugin.h"

namespace sessile::pjrt {

inline Witness exception_witness = nullptr;
inline Singleton singleton;
inline Singleton* const kSingleton = &singleton;
inline constexpr std::string_view kMemoryKind = "device";

inline Text text_of(std::string_view text) { return {text.data(), text.size()}; }

struct Buffer {
  /// These two raise `Error` if it is deleted. They give the elements in the host's memory, or with
  /// a courier in its device's, and keep any copy that this takes.
  Tensor get(const std::shared_ptr<runtime::Courier>& wanted = nullptr);
  void consume();
  size_t rank() const { return tensor.shape.size() - (is_complex ? 1 : 0); }

  /// Its type and shape never change. The mutex guards its elements and the rest.
  Tensor tensor;
  /// If so, the tensor has a last axis for the parts, which the caller does not see.
  bool is_complex = false;
  /// The elements on a GPU, if they are there. The tensor then has none until they are asked for.
  runtime::Memory resident;
  std::shared_ptr<runtime::Courier> courier;
  std::mutex mutex;
  bool is_deleted = false;
  /// The elements, once for each reference that the caller holds to them.
  std::vector<std::shared_ptr<std::byte>> lent;
};

/// PJRT's number for the type.
int number_of(ElementType type, bool is_complex);

/// Sets a function to a lambda without captures. What it throws becomes an error.
template <typename Arguments, typename Body>
void define(Api& api, std::string_view name, Body /*body*/) {
  api.functions.at(std::ranges::find(kFunctionNames, name) -
                   kFunctionNames.begin()) = [](void* given) -> void* {
    try {
      Body()(*static_cast<Arguments*>(given));
      return nullptr;
    } catch (const Error& error) {
      return new Failure{ErrorCode::invalid_argument, fmt::format("Sessile: {}", error.what())};
    } catch (const std::bad_alloc&) {
      return new Failure{ErrorCode::resource_exhausted, "Sessile: out of memory"};
    } catch (const std::exception& error) {
      auto* failure = new Failure{ErrorCode::internal, error.what()};
      exception_witness(error);
      return failure;
    }
  };
}

/// Sets a function that asks about an object to a lambda that takes the object.
template <typename Object, typename Body>
void answer(Api& api, std::string_view name, Body /*body*/) {
  using Arguments = Query<Object, std::invoke_result_t<Body, Object&>>;
  define<Arguments>(api, name, [](Arguments& query) { query.answer = Body()(*query.object); });
}

void define_buffers(Api& api);
void define_executables(Api& api, Compiler compiler);

}  // namespace sessile::pjrt
