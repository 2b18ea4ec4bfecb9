#pragma once

#include <atomic>

#include "base/tensor.h"

namespace sessile::runtime {

/// Gets the messages of `index/messages.h`, on the thread that started the run. It ends the run by
/// throwing.
inline std::atomic<void (*)(const Tensor& message)> listener = nullptr;

}  // namespace sessile::runtime
