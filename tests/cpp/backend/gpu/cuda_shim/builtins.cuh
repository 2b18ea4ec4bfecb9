// What CUDA C++ has built in, for running kernels on the host. Each thread is a coroutine. A warp
// runs as far as it can before the next starts, so that a missing barrier gives a wrong result.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx;

#define MATH(name)                                                                      \
  template <class T, class... Rest>                                                     \
  static T name(T first, Rest... rest) {                                                \
    return sizeof(T) == 4 ? __builtin_##name##f(first, rest...) : __builtin_##name(first, rest...); \
  }
MATH(atan) MATH(ceil) MATH(copysign) MATH(cos) MATH(erf) MATH(exp) MATH(exp2) MATH(expm1) MATH(fabs) MATH(floor) MATH(fma)
MATH(fmod) MATH(log) MATH(log1p) MATH(pow) MATH(rint) MATH(sin) MATH(sqrt) MATH(tanh)

namespace shim {

inline void expect(bool holds, const char* fault) {
  if (holds) return;
  fprintf(stderr, "CUDA shim: %s\n", fault);
  abort();
}

enum State { kReady, kAtWarp, kAtBlock, kAtSignal, kDone };

/// An asynchronous instruction. It takes effect as late as it may.
struct Deferred {
  void (*run)(const Deferred&);
  void* to;
  const void* first;
  const void* second;
  int number;
  int group;
  /// A left operand from registers: the terms of the thread's two rows.
  float held[2][16];
};

struct Pipeline {
  Deferred waiting[512];
  int count, group;

  void add(Deferred deferred) {
    expect(count < 512, "too many instructions are unfinished");
    deferred.group = group;
    waiting[count++] = deferred;
  }
  void await(int pending) {
    int done = 0;
    for (; done < count && waiting[done].group < group - pending; ++done) waiting[done].run(waiting[done]);
    memmove(waiting, waiting + done, (count -= done) * sizeof(Deferred));
  }
};

struct Thread {
  ucontext_t context;
  State state;
  Pipeline copies, products;
  const struct Signal* awaited;
  int parity;
  /// What it shows to its warp. Two slots let one wait serve each exchange.
  char shown[2][32];
  int turn;
  char stack[128 << 10];
};

/// An `mbarrier`.
struct Signal {
  int count, missing, bytes, parity;

  void change(int arrivals, int more_bytes) {
    expect(count > 0 && (missing -= arrivals) >= 0, "a signal gets too many arrivals");
    if ((bytes += more_bytes) == 0 && missing == 0) missing = count, parity ^= 1;
  }
};

inline Thread threads[1024];
inline ucontext_t scheduler;
alignas(1024) inline char shared[256 << 10];
inline Signal signals[sizeof(shared) / 8];
/// Copies that end in a signal. They land only when no thread can go on without them.
inline Deferred in_flight[1 << 16];
inline int in_flight_count;
inline long long tensor_core_terms;
inline unsigned shared_bytes;
inline void (*body)(void**);
inline void** arguments;

inline Thread& self() { return threads[threadIdx.x]; }
inline int lane() { return threadIdx.x % 32; }

/// `wgmma` reads shared memory through the async proxy. It is sure to see a write only after
/// `fence.proxy.async`: in the thread that stored, or in one that has seen a copy's signal.
namespace proxy {

constexpr short kClean = -1, kLanded = -2;
inline bool is_used, has_landed, has_written[128];
inline char noted[sizeof(shared)];
/// For each 16 bytes, the thread that has written them since its last fence.
inline short writers[sizeof(shared) / 16];

inline void start() {
  memset(noted, 0xff, shared_bytes + 1024);
  memset(writers, 0xff, sizeof(writers));
}

inline void note(const void* start, unsigned bytes, short writer) {
  const unsigned begin = static_cast<const char*>(start) - shared;
  memcpy(noted + begin, start, bytes);
  for (unsigned byte = begin; byte < begin + bytes; byte += 16) writers[byte / 16] = writer;
  has_landed |= writer == kLanded;
}

/// Whatever has changed, the running thread wrote. Only the first group writes tiles.
inline void note_writes() {
  for (unsigned page = 0; is_used && threadIdx.x < 128 && page < shared_bytes; page += 1024) {
    if (memcmp(noted + page, shared + page, 1024) == 0) continue;
    has_written[threadIdx.x] = true;
    for (unsigned byte = page; byte < page + 1024; byte += 16) {
      if (memcmp(noted + byte, shared + byte, 16) != 0) note(shared + byte, 16, threadIdx.x);
    }
  }
}

inline void fence() {
  note_writes();
  if (!has_landed && !(threadIdx.x < 128 && has_written[threadIdx.x])) return;
  for (short& writer : writers) writer = writer == kLanded || writer == threadIdx.x ? kClean : writer;
  has_landed = false;
  if (threadIdx.x < 128) has_written[threadIdx.x] = false;
}

inline void expect_visible(const void* element) {
  expect(writers[(static_cast<const char*>(element) - shared) / 16] == kClean,
         "wgmma reads a write that no fence.proxy.async has followed");
}

}  // namespace proxy

inline void wait(State state) {
  proxy::note_writes();
  self().state = state;
  swapcontext(&self().context, &scheduler);
}

template <class T>
void show(const T& value) {
  memcpy(self().shown[self().turn ^= 1], &value, sizeof(T));
  wait(kAtWarp);
}

template <class T>
T shown_by(int lane) {
  T value;
  memcpy(&value, threads[threadIdx.x / 32 * 32 + lane].shown[self().turn], sizeof(T));
  return value;
}

/// Lets the threads go on if they have all reached this state.
inline bool release(unsigned begin, unsigned end, State state) {
  for (unsigned thread = begin; thread < end; ++thread) {
    if (threads[thread].state != state) return false;
  }
  for (unsigned thread = begin; thread < end; ++thread) threads[thread].state = kReady;
  return true;
}

/// Says whether any of its threads could run.
inline bool run_warp(unsigned first) {
  for (bool has_moved = false;; has_moved = true) {
    bool moves = release(first, first + 32, kAtWarp);
    for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
      const bool is_signalled = self().state == kAtSignal && self().awaited->parity != self().parity;
      if (self().state != kReady && !is_signalled) continue;
      swapcontext(&scheduler, &self().context);
      moves = true;
    }
    if (!moves) return has_moved;
  }
}

inline void run_block(unsigned count) {
  memset(shared, 0xff, shared_bytes + 1024);
  if (proxy::is_used) proxy::start();
  for (Thread* thread = threads; thread < threads + count; ++thread) {
    getcontext(&thread->context);
    thread->context.uc_stack = {thread->stack, 0, sizeof(thread->stack)};
    makecontext(&thread->context, [] { body(arguments), wait(kDone); }, 0);
    thread->state = kReady;
    thread->turn = thread->copies.count = thread->products.count = 0;
  }
  memset(signals, 0, shared_bytes / 8 * sizeof(Signal));
  while (!release(0, count, kDone)) {
    bool has_moved = false;
    for (unsigned step = 0; step < count; step += 32)
      has_moved |= run_warp(blockIdx.x % 2 == 0 ? step : count - 32 - step);
    if (has_moved || release(0, count, kAtBlock)) continue;
    expect(in_flight_count > 0, "threads wait for each other forever");
    for (int copy = 0; copy < in_flight_count; ++copy) in_flight[copy].run(in_flight[copy]);
    in_flight_count = 0;
  }
  expect(in_flight_count == 0, "a block ends before its copies");
  for (unsigned byte = shared_bytes; byte < shared_bytes + 1024; ++byte) {
    expect(shared[byte] == char(0xff), "a kernel writes past its shared memory");
  }
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned count, unsigned bytes, void** given) {
  static void (*chosen)(Parameters...);
  chosen = kernel;
  body = [](void** next) {
    struct InOrder {
      InOrder(Parameters... values) { chosen(values...); }
    };
    InOrder{*static_cast<Parameters*>(*next++)...};
  };
  expect(count % 32 == 0 && count <= 1024, "a block is not whole warps");
  arguments = given;
  shared_bytes = bytes;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block(count);
}

template <class... Parameters>
const int* parameter_bytes(void (*)(Parameters...)) {
  static const int kBytes[] = {sizeof(Parameters)..., 0};
  return kBytes;
}

struct HostKernel {
  long long (*launch)(unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments);
  const int* parameter_bytes;
};

#define SHIM_EXPORT(name, uses_proxy)                                        \
  __attribute__((visibility("default"))) shim::HostKernel name##_on_host = { \
      [](auto... given) {                                                    \
        shim::proxy::is_used = uses_proxy, shim::tensor_core_terms = 0;      \
        return shim::launch(name, given...), shim::tensor_core_terms;        \
      },                                                                     \
      shim::parameter_bytes(name)};

}  // namespace shim

inline float __fsub_rn(float a, float b) { return a - b; }
inline double __dsub_rn(double a, double b) { return a - b; }

inline void __syncwarp() { shim::wait(shim::kAtWarp); }
inline void __syncthreads() { shim::wait(shim::kAtBlock); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int bits) {
  shim::show(value);
  return shim::shown_by<T>(shim::lane() ^ bits);
}

inline unsigned long long atomicExch(unsigned long long* address, unsigned long long value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}
