#include "threads.h"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "base/error.h"
#include "runtime/interruption.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;

constexpr std::chrono::milliseconds kPollInterval(1);
/// A call that Python has stopped within a callback may hold a lock that others wait for.
constexpr std::chrono::seconds kLongestWaitAtExit(10);

std::atomic<int> calls = 0;
thread_local int own_calls = 0;
std::atomic<bool> is_exiting = false;
// The GIL guards these.
int fork_delays = 0;
thread_local int own_fork_delays = 0;
int waiting_forks = 0;

[[noreturn]] void park() {
  calls -= own_calls;
  while (true) pause();
}

/// Python ends a thread that wants the GIL during its exit by unwinding it, which would abort.
template <typename Action>
void or_park(const Action& action) {
  try {
    action();
  } catch (const abi::__forced_unwind&) {
    park();
  }
}

void wait_a_moment() {
  const Running unlocked;
  std::this_thread::sleep_for(kPollInterval);
}

void check_for_interruption() {
  if (is_exiting) fail("Python is exiting");
  // Python handles signals in the main thread alone, so no other need wait for the GIL.
  if (gettid() != getpid()) return;
  const Locked locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// The destructors of static objects come next, and calls still use those.
void wait_for_calls() {
  is_exiting = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitAtExit;
  while (calls > own_calls && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(kPollInterval);
}

}  // namespace

Running::Running() {
  ++calls, ++own_calls;
  state_ = PyEval_SaveThread();
}

Running::~Running() {
  --calls, --own_calls;
  or_park([&] { PyEval_RestoreThread(state_); });
}

Unlocked::ForkDelay::ForkDelay() {
  while (waiting_forks > 0 && own_fork_delays == 0) wait_a_moment();
  ++fork_delays, ++own_fork_delays;
}

Unlocked::ForkDelay::~ForkDelay() { --fork_delays, --own_fork_delays; }

Locked::Locked() {
  if (Py_IsInitialized() == 0) fail("Python is exiting");
  or_park([&] { state_ = PyGILState_Ensure(); });
}

Locked::~Locked() {
  if (Py_IsInitialized() == 0 && gettid() != getpid()) park();
  PyGILState_Release(state_);
}

void watch_exits_and_forks() {
  runtime::set_interruption_check(check_for_interruption);
  Py_AtExit(wait_for_calls);
  pthread_atfork(nullptr, nullptr, [] {
    calls = own_calls;
    fork_delays = own_fork_delays;
    waiting_forks = 0;
  });
  nb::module_::import_("os").attr("register_at_fork")(
      nb::arg("before") = nb::cpp_function([] {
        ++waiting_forks;
        while (fork_delays > own_fork_delays) wait_a_moment();
      }),
      nb::arg("after_in_parent") = nb::cpp_function([] { --waiting_forks; }));
}

}  // namespace sessile::python
