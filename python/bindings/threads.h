#pragma once

// Letting go of the GIL, in ways that are safe while another thread exits or forks.

#include <nanobind/nanobind.h>

namespace sessile::python {

/// Lets go of the GIL around a run. The process's exit waits for it, and a daemon thread that
/// returns after that stays where it is.
class Running {
 public:
  Running();
  ~Running();
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;

 private:
  PyThreadState* state_;
};

/// The same for all other work. Forks wait for it too, since a child could not release the locks
/// that it takes, such as LLVM's.
class Unlocked {
 public:
  Unlocked() = default;

 private:
  struct ForkDelay {
    ForkDelay();
    ~ForkDelay();
    ForkDelay(const ForkDelay&) = delete;
    ForkDelay& operator=(const ForkDelay&) = delete;
  } delay_;
  Running running_;
};

/// Takes the GIL. Raises `Error` if Python is exiting.
class Locked {
 public:
  Locked();
  ~Locked();
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  PyGILState_STATE state_;
};

/// Also lets Ctrl-C, and the process's exit, end a long run.
void watch_exits_and_forks();

}  // namespace sessile::python
