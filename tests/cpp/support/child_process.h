#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <functional>

namespace sessile::testing {

/// Runs the check in a forked child, which is ended if it hangs.
inline pid_t start_child(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(60);
  try {
    _exit(check() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

inline bool succeeds(pid_t child) {
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace sessile::testing
