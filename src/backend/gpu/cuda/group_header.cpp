#include "backend/gpu/cuda/group_header.h"

#include <fmt/format.h>

#include <vector>

namespace sessile::gpu {
namespace {

constexpr std::string_view kStart =
    R"cuda(// The PTX instructions of kernels whose groups of warps have roles, for sm_90a.
#pragma once

DEVICE int32 uniform(int32 value) { return __shfl_sync(0xffffffff, value, 0); }

DEVICE bool elect() {
  uint32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

template <int Count, int Threads> DEVICE void keep_registers() {
  if constexpr (Count * Threads > 65536) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count));
}

DEVICE void start_signal(uint64* signal, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(signal)), "r"(count) : "memory");
}

template <int Bytes> DEVICE void signal_with(uint64* signal) {
  const uint32 address = shared_address(signal);
  if constexpr (Bytes < 0) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(address) : "memory");
  } else if constexpr (Bytes == 0) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
  } else {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "n"(Bytes) : "memory");
  }
}

DEVICE void await_signal(uint64* signal, int parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               :: "r"(shared_address(signal)), "r"(parity) : "memory");
}

struct __align__(64) TileMap { uint64 words[16]; };

DEVICE void prefetch_map(const TileMap& map) {
  if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

DEVICE void copy_tile(const TileMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :: "l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}

DEVICE void copy_tile(const TileMap& map, int x, int y, int z, void* to, uint64* signal) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(signal)) : "memory");
}

DEVICE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A tile is panels of lines of 128 swizzled bytes.
template <int Offset, int PanelBytes> struct Tile {
  const void* start;

  static constexpr int kFollowsSide = PanelBytes != 0;

  // Its start, the distance between panels, that between groups of eight lines, and the swizzle.
  DEVICE uint64 describe() const {
    const uint32 low = (shared_address(start) >> 4 & 0x3fff) + (Offset >> 4) + (PanelBytes >> 4 << 16);
    return low | 1024ull >> 4 << 32 | 1ull << 62;
  }
};

DEVICE void pin(uint32 (&pair)[1]) { asm volatile("" : "+r"(pair[0]) :: "memory"); }
template <int N> DEVICE void pin(float (&sums)[N]) {
#pragma unroll
  for (int sum = 0; sum < N; ++sum) asm volatile("" : "+f"(sums[sum]) :: "memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
}

)cuda";

/// The instruction names every register of its sums.
constexpr std::string_view kProducts = R"cuda(#define SUMS_{1}(use) {2}
#define NAMES_{1} "{{{3}}}, "
#define SHARED_{1}(function, use, adds, Type, name)                                           \
  template <class A, class B> DEVICE void function(Type, float (&d)[{0}], A a, B b) {{          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n{1}k16.f32." name "." name " " NAMES_{1}   \
                 "%{0}, %{4}, " adds ", 1, 1, %{5}, %{6};" : SUMS_{1}(use)                    \
                 : "l"(a.describe()), "l"(b.describe()), "n"(A::kFollowsSide), "n"(B::kFollowsSide)); \
  }}
#define PRODUCTS_{1}(Type, name)                                                              \
  SHARED_{1}(first_product, "=f", "0", Type, name)                                            \
  SHARED_{1}(add_product, "+f", "1", Type, name)                                              \
  template <class B> DEVICE void add_product(Type, float (&d)[{0}], const uint32 (&a)[4], B b) {{ \
    asm volatile("wgmma.mma_async.sync.aligned.m64n{1}k16.f32." name "." name " " NAMES_{1}   \
                 "{{%{0}, %{4}, %{5}, %{6}}}, %{7}, 1, 1, 1, %{8};" : SUMS_{1}("+f")          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.describe()), "n"(B::kFollowsSide));           \
  }}
PRODUCTS_{1}(float16, "f16")
PRODUCTS_{1}(bfloat16, "bf16")

)cuda";

}  // namespace

std::string group_header() {
  std::string text(kStart);
  for (const int columns : {16, 32, 64, 96, 128, 192, 256}) {
    const int count = columns / 2;
    std::vector<std::string> sums;
    std::vector<std::string> names;
    for (int sum = 0; sum < count; ++sum) {
      sums.push_back(fmt::format("use(d[{}])", sum));
      names.push_back(fmt::format("%{}", sum));
    }
    text +=
        fmt::format(fmt::runtime(kProducts), count, columns, fmt::join(sums, ", "),
                    fmt::join(names, ", "), count + 1, count + 2, count + 3, count + 4, count + 5);
  }
  return text;
}

}  // namespace sessile::gpu
