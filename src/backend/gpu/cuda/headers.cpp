#include "backend/gpu/cuda/headers.h"

#include <fmt/format.h>

#include <string>

#include "backend/gpu/cuda/group_header.h"
#include "backend/gpu/instructions.h"

namespace sessile::gpu {
namespace {

constexpr std::string_view kPortable = R"cuda(// The types and operations of Sessile's kernels.
#pragma once

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
enum class float16 : uint16 {};
enum class bfloat16 : uint16 {};
using float32 = float;
using float64 = double;

#define DEVICE __device__ __forceinline__

template <class To, class From> DEVICE To bit_cast(From value) {
  if constexpr (sizeof(To) == 1) return To(value);
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

#include "sessile_ptx.cuh"

struct Fault { uint64 is_set; int64 launch, index, extent; };

DEVICE void report_fault(Fault* fault, int64 launch, int64 index, int64 extent) {
  if (atomicExch(&fault->is_set, 1) == 0) *fault = {1, launch, index, extent};
}

template <class T, int N> DEVICE void fill(T (&lanes)[N], T value) {
#pragma unroll
  for (int lane = 0; lane < N; ++lane) lanes[lane] = value;
}

template <int Bytes> struct Word;
template <> struct Word<2> { using Type = uint16; };
template <> struct Word<4> { using Type = uint32; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

// These two move a vector in aligned words.
template <int Bytes, class T, int N> DEVICE void load(T (&lanes)[N], const T* from) {
#pragma unroll
  for (int lane = 0; lane < N; lane += Bytes / sizeof(T)) {
    const auto word = *reinterpret_cast<const typename Word<Bytes>::Type*>(from + lane);
    memcpy(&lanes[lane], &word, Bytes);
  }
}

template <int Bytes, class T, int N> DEVICE void store(T* to, const T (&lanes)[N]) {
#pragma unroll
  for (int lane = 0; lane < N; lane += Bytes / sizeof(T)) {
    typename Word<Bytes>::Type word;
    memcpy(&word, &lanes[lane], Bytes);
    *reinterpret_cast<typename Word<Bytes>::Type*>(to + lane) = word;
  }
}

template <class T> DEVICE T exchange(T value, int bits) {
  return T(__shfl_xor_sync(0xffffffff, +value, bits));
}

template <class T> constexpr bool kIsFloat = T(0.5) != T(0) && T(0.5) != T(1);
template <class T> constexpr bool kIsSigned = T(-1) < T(0);
template <class T> constexpr bool kIsBoolean = T(2) == T(1);
template <int Bytes> struct Unsigned { using Type = uint32; };
template <> struct Unsigned<8> { using Type = uint64; };

template <class T, class Float> DEVICE T saturate(Float value) {
  constexpr T most = T(~0ull >> (64 - 8 * sizeof(T) + kIsSigned<T>));
  constexpr T least = T(~most);
  if (value != value) return 0;
  return value >= Float(most) ? most : value <= Float(least) ? least : T(value);
}

namespace op {

// Signed overflow is undefined, so integers that may wrap are computed without a sign.
template <class T> DEVICE auto bits(T a) { return typename Unsigned<sizeof(T)>::Type(a); }
template <class T> DEVICE T add(T a, T b) { return T(bits(a) + bits(b)); }
template <class T> DEVICE T subtract(T a, T b) { return T(bits(a) - bits(b)); }
// These are never fused with a product, so that x * scale - max(x * scale) is not above zero.
template <> DEVICE float subtract(float a, float b) { return __fsub_rn(a, b); }
template <> DEVICE double subtract(double a, double b) { return __dsub_rn(a, b); }
template <class T> DEVICE T multiply(T a, T b) { return T(bits(a) * bits(b)); }
template <class T> DEVICE T negate(T a) {
  if constexpr (kIsFloat<T>) return -a; else return subtract<T>(0, a);
}
template <class T> DEVICE T divide(T a, T b) {
  return b == 0 ? T(0) : kIsSigned<T> && b == T(-1) ? negate(a) : T(a / b);
}
template <class T> DEVICE T remainder(T a, T b) {
  if constexpr (kIsFloat<T>) return fmod(a, b);
  else return b == 0 || (kIsSigned<T> && b == T(-1)) ? T(0) : T(a % b);
}
template <class T> DEVICE T multiply_add(T a, T b, T c) {
  if constexpr (kIsFloat<T>) return fma(a, b, c); else return add(multiply(a, b), c);
}
template <class T> DEVICE T absolute(T a) {
  if constexpr (kIsFloat<T>) return fabs(a); else return a < T(0) ? negate(a) : a;
}
template <class T> DEVICE T minimum(T a, T b) { return a != a || a < b ? a : b; }
template <class T> DEVICE T maximum(T a, T b) { return a != a || a > b ? a : b; }
template <> DEVICE float minimum(float a, float b) { return minimum_or_nan(a, b); }
template <> DEVICE float maximum(float a, float b) { return maximum_or_nan(a, b); }
template <class T> DEVICE T bitwise_not(T a) {
  if constexpr (kIsBoolean<T>) return !a; else return T(~a);
}
template <class T> DEVICE T shift_left(T a, T b) {
  return uint64(b) >= 8 * sizeof(T) ? T(0) : T(bits(a) << b);
}
template <class T> DEVICE T shift_right(T a, T b) {
  return uint64(b) >= 8 * sizeof(T) ? T(a < T(0) ? -1 : 0) : T(a >> b);
}
template <class T> DEVICE T power(T a, T b) { return a == 2 ? exp2(b) : pow(a, b); }
template <class T> DEVICE T floor(T a) { return ::floor(a); }
template <class T> DEVICE T ceiling(T a) { return ceil(a); }
template <class T> DEVICE T round(T a) { return rint(a); }
template <class T> DEVICE T square_root(T a) { return sqrt(a); }
template <class T> DEVICE T exponential(T a) { return exp(a); }
template <class T> DEVICE T exponential_minus_one(T a) { return expm1(a); }
template <class T> DEVICE T logarithm(T a) { return log(a); }
template <class T> DEVICE T logarithm_one_plus(T a) { return log1p(a); }
template <class T> DEVICE T sigmoid(T a) { return 1 / (1 + exp(-a)); }
template <class T> DEVICE T hyperbolic_tangent(T a) { return tanh(a); }
template <class T> DEVICE T error_function(T a) { return erf(a); }
template <class T> DEVICE T sine(T a) { return sin(a); }
template <class T> DEVICE T cosine(T a) { return cos(a); }
template <class T> DEVICE T arc_tangent(T a) { return atan(a); }

}  // namespace op

// For results that end in narrow floats. Their relative errors are below 3e-5.
namespace rough {

DEVICE float exponential(float a) { return rough_power_of_two(a * 1.44269504f); }
DEVICE float sigmoid(float a) { return rough_reciprocal(1 + exponential(-a)); }
DEVICE float error_function(float a) {
  // The polynomial is the logarithm of what the result lacks of one.
  const float x = fabs(a);
  const float tail = x * (-1.62790501f + x * (-0.918433189f + x * (-0.148734912f + x * (0.0295651406f - x * 0.00291533559f))));
  return x < 0x1p-7f ? a * 1.12837917f : copysign(1 - rough_power_of_two(tail), a);
}

}  // namespace rough

template <class T> DEVICE uint32 pack(T low, T high) { return uint32(low) | uint32(high) << 16; }
template <class T> DEVICE T low(uint32 pair) { return T(uint16(pair)); }
template <class T> DEVICE T high(uint32 pair) { return T(uint16(pair >> 16)); }

// The left operand is sums of an earlier product, which are rounded on the way in.
template <class T>
DEVICE void warp_product(T type, float (&sums)[4], const float (&a)[8], const uint32 (&b)[2]) {
  const uint32 pairs[4] = {narrow_pair(type, a[0], a[1]), narrow_pair(type, a[2], a[3]),
                           narrow_pair(type, a[4], a[5]), narrow_pair(type, a[6], a[7])};
  warp_product(type, sums, pairs, b);
}
)cuda";

constexpr std::string_view kInstructions =
    R"cuda(// The PTX instructions of Sessile's kernels, from sm_80 on.
#pragma once

template <class T> DEVICE T* shared_memory(int bytes) {
  extern __shared__ __align__(1024) char memory[];
  return reinterpret_cast<T*>(memory + bytes);
}

DEVICE uint32 shared_address(const void* pointer) {
  return uint32(__cvta_generic_to_shared(pointer));
}

DEVICE float widen(bfloat16 value) { return __uint_as_float(uint32(value) << 16); }
DEVICE float widen(float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(uint16(value)));
  return result;
}

DEVICE uint32 narrow_pair(bfloat16, float low, float high) {
  uint32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE uint32 narrow_pair(float16, float low, float high) {
  uint32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Converting a pair is faster than converting one.
template <class T> DEVICE T narrow(float value) { return T(uint16(narrow_pair(T(), value, 0))); }

#define PAIRS(Type, name, one)                                                      \
  DEVICE uint32 multiply_add_pairs(Type, uint32 a, uint32 b, uint32 c) {            \
    asm("fma.rn." name " %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));              \
    return a;                                                                       \
  }                                                                                 \
  DEVICE uint32 add_pairs(Type type, uint32 a, uint32 b) { return multiply_add_pairs(type, a, one, b); } \
  DEVICE uint32 subtract_pairs(Type type, uint32 a, uint32 b) { return multiply_add_pairs(type, b, one | 0x80008000, a); } \
  DEVICE uint32 multiply_pairs(Type type, uint32 a, uint32 b) { return multiply_add_pairs(type, a, b, 0x80008000); } \
  DEVICE uint32 minimum_pairs(Type, uint32 a, uint32 b) {                           \
    asm("min.NaN." name " %0, %0, %1;" : "+r"(a) : "r"(b));                         \
    return a;                                                                       \
  }                                                                                 \
  DEVICE uint32 maximum_pairs(Type, uint32 a, uint32 b) {                           \
    asm("max.NaN." name " %0, %0, %1;" : "+r"(a) : "r"(b));                         \
    return a;                                                                       \
  }
PAIRS(float16, "f16x2", 0x3c003c00)
PAIRS(bfloat16, "bf16x2", 0x3f803f80)

DEVICE float rough_power_of_two(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
DEVICE float rough_reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" :: "l"(from)); }

DEVICE float minimum_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float maximum_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <int Bytes> DEVICE void start_copy(void* to, const void* from, bool is_present) {
  const int present = is_present ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(present));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(shared_address(to)), "l"(from), "n"(Bytes), "r"(present));
  }
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int Pending> DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

template <bool Transposed> DEVICE void load_matrices(uint32 (&to)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  }
}

// An operand's register.
DEVICE uint32 word(uint32 elements) { return elements; }
DEVICE uint32 word(float value) {
  uint32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

#define WARP_PRODUCT(Type, Word, Sum, kind, variant)                                        \
  DEVICE void warp_product(Type, Sum (&sums)[4], const Word (&a)[4], const Word (&b)[2]) {  \
    asm volatile("mma.sync.aligned." variant                                                \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
                 : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])               \
                 : "r"(word(a[0])), "r"(word(a[1])), "r"(word(a[2])), "r"(word(a[3])),      \
                   "r"(word(b[0])), "r"(word(b[1])));                                       \
  }

#if __CUDA_ARCH__ >= 900
// The next kernel's blocks start after this, and so after the end of all but this kernel and those
// that it runs beside. One that need not wait still drops what its processor has cached.
DEVICE void await_previous(bool waits) {
  if (waits) asm volatile("griddepcontrol.wait;" ::: "memory");
  else asm volatile("fence.acq_rel.gpu;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}
// Whoever waits for this kernel then also waits for those beside it.
DEVICE void outlast_previous(bool waits) {
  if (!waits && blockIdx.x == 0) asm volatile("griddepcontrol.wait;" ::: "memory");
}
#endif
)cuda";

std::string instruction_header() {
  std::string text(kInstructions);
  for (const MatrixInstruction& each : matrix_instructions()) {
    if (each.unit != Unit::warp) continue;
    text +=
        fmt::format(R"(WARP_PRODUCT({0}, {1}, {2}, "+{3}", "m16n8k{4}.row.col.{5}.{6}.{6}.{5}"))"
                    "\n",
                    name_of(each.operand), each.rounds ? "float" : "uint32", name_of(each.sum),
                    is_float(each.sum) ? 'f' : 'r', each.terms, each.sum_name, each.operand_name);
  }
  return text;
}

}  // namespace

const std::vector<runtime::cuda::Header>& cuda_headers() {
  static const std::vector<runtime::cuda::Header> kHeaders{
      {"sessile.cuh", std::string(kPortable)},
      {"sessile_ptx.cuh", instruction_header()},
      {"sessile_groups.cuh", group_header()}};
  return kHeaders;
}

}  // namespace sessile::gpu
