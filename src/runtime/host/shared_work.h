#pragma once

#include <cstddef>
#include <functional>

namespace sessile::runtime {

/// Calls `work(thread, item)` for every item below `count`, in order, on threads of its own and the
/// caller's. It is for long items, such as compiles. An exception or an interruption stops them
/// all.
void share_work(size_t count, size_t threads, const std::function<void(size_t, size_t)>& work);

}  // namespace sessile::runtime
