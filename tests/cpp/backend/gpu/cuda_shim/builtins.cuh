// What CUDA C++ has built in, for running kernels on the host. Each thread is a coroutine. A warp
// runs as far as it can before the next starts, so that a missing barrier gives a wrong result.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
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
MATH(atan) MATH(ceil) MATH(cos) MATH(erf) MATH(exp) MATH(exp2) MATH(expm1) MATH(fabs) MATH(floor) MATH(fma)
MATH(fmod) MATH(log) MATH(log1p) MATH(pow) MATH(rint) MATH(sin) MATH(sqrt) MATH(tanh)

namespace shim {

inline void expect(bool holds, const char* fault) {
  if (holds) return;
  fprintf(stderr, "CUDA shim: %s\n", fault);
  abort();
}

enum State { kReady, kAtWarp, kAtBlock, kDone };

/// An asynchronous instruction. It takes effect as late as it may.
struct Deferred {
  void (*run)(const Deferred&);
  void* to;
  const void* first;
  const void* second;
  int number;
  int group;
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
  /// What it shows to its warp. Two slots let one wait serve each exchange.
  char shown[2][32];
  int turn;
  char stack[128 << 10];
};

inline Thread threads[1024];
inline ucontext_t scheduler;
alignas(1024) inline char shared[256 << 10];
inline unsigned shared_bytes;
inline void (*body)(void**);
inline void** arguments;

inline Thread& self() { return threads[threadIdx.x]; }
inline int lane() { return threadIdx.x % 32; }

/// `wgmma` reads shared memory through the async proxy. It is sure to see a write only after the
/// thread that made it has executed `fence.proxy.async`, and the block has then met at a barrier.
namespace proxy {

inline bool is_used;
inline char noted[sizeof(shared)], fenced[sizeof(shared)], visible[sizeof(shared)];
/// For each thread, the bytes that it has written since its last fence.
inline struct { unsigned bytes[4096], count; } unfenced[1024];

inline void start() {
  memset(noted, 0xff, shared_bytes);
  memset(fenced, 0xff, shared_bytes);
  memset(visible, 0xff, shared_bytes);
  for (auto& own : unfenced) own.count = 0;
}

/// Whatever has changed, the running thread wrote.
inline void note_writes() {
  auto& own = unfenced[threadIdx.x];
  for (unsigned page = 0; is_used && page < shared_bytes; page += 1024) {
    if (memcmp(noted + page, shared + page, 1024) == 0) continue;
    for (unsigned byte = page; byte < page + 1024; ++byte) {
      if (noted[byte] != shared[byte] && own.count < 4096) own.bytes[own.count++] = byte;
    }
    memcpy(noted + page, shared + page, 1024);
  }
}

inline void fence() {
  note_writes();
  for (auto& [bytes, count] = unfenced[threadIdx.x]; count > 0; --count)
    fenced[bytes[count - 1]] = shared[bytes[count - 1]];
}

inline void expect_visible(const void* tile, unsigned bytes) {
  expect(memcmp(tile, visible + (static_cast<const char*>(tile) - shared), bytes) == 0,
         "wgmma reads a write that no fence.proxy.async and barrier have followed");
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
  do {
    for (unsigned step = 0; step < count; step += 32) {
      const unsigned first = blockIdx.x % 2 == 0 ? step : count - 32 - step;
      do {
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) swapcontext(&scheduler, &self().context);
      } while (release(first, first + 32, kAtWarp));
      for (unsigned thread = first; thread < first + 32; ++thread) {
        expect(threads[thread].state == threads[first].state, "a warp diverges at a wait");
      }
    }
    if (proxy::is_used) memcpy(proxy::visible, proxy::fenced, shared_bytes);
  } while (release(0, count, kAtBlock));
  expect(release(0, count, kDone), "not all threads reach a barrier");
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
constexpr int count_parameters(void (*)(Parameters...)) { return sizeof...(Parameters); }

struct HostKernel {
  void (*launch)(unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments);
  int parameter_count;
};

#define SHIM_EXPORT(name, uses_proxy)                                                       \
  __attribute__((visibility("default"))) shim::HostKernel name##_on_host = {                \
      [](auto... given) { shim::proxy::is_used = uses_proxy, shim::launch(name, given...); }, \
      shim::count_parameters(name)};

}  // namespace shim

inline float __fsub_rn(float a, float b) { return a - b; }
inline double __dsub_rn(double a, double b) { return a - b; }

inline void __syncthreads() { shim::wait(shim::kAtBlock); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int bits) {
  shim::show(value);
  return shim::shown_by<T>(shim::lane() ^ bits);
}

inline unsigned long long atomicExch(unsigned long long* address, unsigned long long value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}
