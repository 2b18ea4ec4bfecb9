#include "backend/gpu/opencl/prelude.h"

namespace sessile::gpu {

std::string_view opencl_prelude() {
  return R"opencl(// The operations of Sessile's kernels. A float16 or a bfloat16 is held as a ushort.

// A product is never fused with a difference, so that x * scale - max(x * scale) is not above zero.
#pragma OPENCL FP_CONTRACT OFF

static inline void report_fault(__global long* fault, long launch, long index, long extent) {
  if (atomic_xchg((volatile __global int*)fault, 1) != 0) return;
  fault[1] = launch;
  fault[2] = index;
  fault[3] = extent;
}

static inline float widen_float16(ushort bits) { return vload_half(0, (const half*)&bits); }
static inline float widen_bfloat16(ushort bits) { return as_float((uint)bits << 16); }
static inline ushort narrow_float16(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (half*)&bits);
  return bits;
}
static inline ushort narrow_bfloat16(float value) {
  const uint bits = as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define saturate_to(T, least, most, x) \
  ((x) != (x) ? (T)0 : (x) >= (most) ? (T)(most) : (x) <= (least) ? (T)(least) : (T)(x))

#define UNARY(T, name, result) static inline T name##_##T(T a) { return result; }
#define BINARY(T, name, result) static inline T name##_##T(T a, T b) { return result; }

// Signed overflow is undefined, so integers that may wrap are computed in the unsigned type U.
#define INTEGER_OPERATIONS(T, U, is_signed)                                                   \
  BINARY(T, add, (U)a + (U)b)                                                                 \
  BINARY(T, subtract, (U)a - (U)b)                                                            \
  BINARY(T, multiply, (U)a * (U)b)                                                            \
  UNARY(T, negate, -(U)a)                                                                     \
  BINARY(T, divide, b == 0 ? (T)0 : is_signed && b == (T)-1 ? negate_##T(a) : (T)(a / b))     \
  BINARY(T, remainder, b == 0 || (is_signed && b == (T)-1) ? 0 : a % b)                       \
  UNARY(T, absolute, a < 0 ? negate_##T(a) : a)                                               \
  BINARY(T, minimum, a < b ? a : b)                                                           \
  BINARY(T, maximum, a > b ? a : b)                                                           \
  UNARY(T, bitwise_not, ~a)                                                                   \
  BINARY(T, shift_left, (ulong)b >= 8 * sizeof(T) ? 0 : (U)a << b)                            \
  BINARY(T, shift_right, (ulong)b >= 8 * sizeof(T) ? (T)(a < 0 ? -1 : 0) : (T)(a >> b))       \
  static inline T multiply_add_##T(T a, T b, T c) { return (U)a * (U)b + (U)c; }

INTEGER_OPERATIONS(char, uint, true)
INTEGER_OPERATIONS(short, uint, true)
INTEGER_OPERATIONS(int, uint, true)
INTEGER_OPERATIONS(long, ulong, true)
INTEGER_OPERATIONS(uchar, uint, false)
INTEGER_OPERATIONS(ushort, uint, false)
INTEGER_OPERATIONS(uint, uint, false)
INTEGER_OPERATIONS(ulong, ulong, false)

static inline bool minimum_bool(bool a, bool b) { return a && b; }
static inline bool maximum_bool(bool a, bool b) { return a || b; }
static inline bool bitwise_not_bool(bool a) { return !a; }

#define FLOAT_OPERATIONS(T)                       \
  BINARY(T, subtract, a - b)                      \
  BINARY(T, remainder, fmod(a, b))                \
  BINARY(T, minimum, a != a || a < b ? a : b)     \
  BINARY(T, maximum, a != a || a > b ? a : b)     \
  BINARY(T, power, pow(a, b))                     \
  UNARY(T, negate, -a)                            \
  UNARY(T, absolute, fabs(a))                     \
  UNARY(T, floor, floor(a))                       \
  UNARY(T, ceiling, ceil(a))                      \
  UNARY(T, round, rint(a))                        \
  UNARY(T, square_root, sqrt(a))                  \
  UNARY(T, exponential, exp(a))                   \
  UNARY(T, exponential_minus_one, expm1(a))       \
  UNARY(T, logarithm, log(a))                     \
  UNARY(T, logarithm_one_plus, log1p(a))          \
  UNARY(T, sigmoid, 1 / (1 + exp(-a)))            \
  UNARY(T, hyperbolic_tangent, tanh(a))           \
  UNARY(T, error_function, erf(a))                \
  UNARY(T, sine, sin(a))                          \
  UNARY(T, cosine, cos(a))                        \
  UNARY(T, arc_tangent, atan(a))

// The multiply-adds fuse only where that is fast, which `fma` does not promise.
FLOAT_OPERATIONS(float)
static inline float multiply_add_float(float a, float b, float c) {
#pragma OPENCL FP_CONTRACT ON
  return a * b + c;
}

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
FLOAT_OPERATIONS(double)
static inline double multiply_add_double(double a, double b, double c) {
#pragma OPENCL FP_CONTRACT ON
  return a * b + c;
}
#endif
)opencl";
}

}  // namespace sessile::gpu
