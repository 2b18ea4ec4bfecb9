#include "runtime/interruption.h"

#include <atomic>
#include <chrono>

namespace sessile::runtime {
namespace {

std::atomic<void (*)()> installed_check = nullptr;

}  // namespace

void set_interruption_check(void (*check)()) { installed_check = check; }

void poll_for_interruption() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local Clock::time_point latest = Clock::now();
  if (Clock::now() - latest < kInterval) return;
  if (const auto check = installed_check.load()) check();
  latest = Clock::now();
}

}  // namespace sessile::runtime
