#include "runtime/host/shared_work.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "runtime/interruption.h"

namespace sessile::runtime {

void share_work(size_t count, size_t threads, const std::function<void(size_t, size_t)>& work) {
  std::atomic<size_t> next = 0;
  const auto take_items = [&](size_t thread) {
    try {
      for (size_t item = next++; item < count; item = next++) {
        poll_for_interruption();
        work(thread, item);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t thread = 1; thread < std::min(threads, count); ++thread)
    helpers.push_back(std::async(take_items, thread));
  take_items(0);
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace sessile::runtime
