// Stands in for the header of PTX instructions, with the layouts that the PTX manual gives them.
#pragma once

template <class T> T* shared_memory(int bytes) { return reinterpret_cast<T*>(shim::shared + bytes); }

inline float widen(bfloat16 value) { return bit_cast<float>(uint32(value) << 16); }
inline float widen(float16 value) { return bit_cast<_Float16>(value); }

template <class T> T narrow(float value);
template <> inline float16 narrow(float value) { return bit_cast<float16>(_Float16(value)); }
template <> inline bfloat16 narrow(float value) {
  const uint32 bits = bit_cast<uint32>(value);
  return bfloat16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <class T> uint32 narrow_pair(T, float low, float high) {
  return uint32(narrow<T>(low)) | uint32(narrow<T>(high)) << 16;
}

inline float minimum_or_nan(float a, float b) { return a != a || a < b ? a : b; }
inline float maximum_or_nan(float a, float b) { return a != a || a > b ? a : b; }

#define PAIRS(name, result)                                                          \
  template <class T> uint32 name##_pairs(T, uint32 left, uint32 right) {             \
    const auto half = [&](int shift) {                                               \
      const float a = widen(T(uint16(left >> shift))), b = widen(T(uint16(right >> shift))); \
      return result;                                                                 \
    };                                                                               \
    return narrow_pair(T(), half(0), half(16));                                      \
  }
PAIRS(add, a + b) PAIRS(subtract, a - b) PAIRS(multiply, a * b)
PAIRS(minimum, minimum_or_nan(a, b)) PAIRS(maximum, maximum_or_nan(a, b))

inline float flushed(float a) { return fabs(a) < 0x1p-126f ? 0 : a; }
inline float rough_power_of_two(float a) { return flushed(exp2(a)); }
inline float rough_reciprocal(float a) { return flushed(1 / a); }

inline void prefetch(const void*) {}

template <int Bytes> void start_copy(void* to, const void* from, bool is_present) {
  shim::expect((uint64(to) | (is_present ? uint64(from) : 0)) % Bytes == 0, "a copy is not aligned");
  memset(to, 0xff, Bytes);
  const auto run = [](const shim::Deferred& copy) {
    copy.number ? memcpy(copy.to, copy.first, Bytes) : memset(copy.to, 0, Bytes);
    if (shim::proxy::is_used) shim::proxy::note(copy.to, Bytes, shim::proxy::kLanded);
  };
  shim::self().copies.add({run, to, from, nullptr, is_present});
}
inline void commit_copies() { ++shim::self().copies.group; }
template <int Pending> void await_copies() { shim::self().copies.await(Pending); }

template <bool Transposed> void load_matrices(uint32 (&to)[4], const void* row) {
  shim::expect(uint64(row) % 16 == 0, "a row of a matrix is not aligned");
  struct Row { uint16 elements[8]; };
  shim::show(*static_cast<const Row*>(row));
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](int half) -> uint32 {
      const int line = shim::lane() / 4, column = shim::lane() % 4 * 2 + half;
      return shim::shown_by<Row>(8 * matrix + (Transposed ? column : line)).elements[Transposed ? line : column];
    };
    to[matrix] = at(0) | at(1) << 16;
  }
}

template <class T> void warp_product(T, float (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  struct Fragments { T a[8], b[4]; } own;
  memcpy(own.a, a, sizeof(a));
  memcpy(own.b, b, sizeof(b));
  shim::show(own);
  shim::tensor_core_terms += 4 * 16;
  for (int sum = 0; sum < 4; ++sum) {
    const int row = shim::lane() / 4 + sum / 2 * 8, column = shim::lane() % 4 * 2 + sum % 2;
    for (int k = 0; k < 16; ++k) {
      sums[sum] += widen(shim::shown_by<Fragments>(row % 8 * 4 + k % 8 / 2).a[k / 8 * 4 + row / 8 * 2 + k % 2]) *
                   widen(shim::shown_by<Fragments>(column * 4 + k % 8 / 2).b[k / 8 * 2 + k % 2]);
    }
  }
}

inline void warp_product(int8, int32 (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  struct Fragments { int8 a[16], b[8]; } own;
  memcpy(own.a, a, sizeof(a));
  memcpy(own.b, b, sizeof(b));
  shim::show(own);
  shim::tensor_core_terms += 4 * 32;
  for (int sum = 0; sum < 4; ++sum) {
    const int row = shim::lane() / 4 + sum / 2 * 8, column = shim::lane() % 4 * 2 + sum % 2;
    for (int k = 0; k < 32; ++k) {
      sums[sum] += uint32(shim::shown_by<Fragments>(row % 8 * 4 + k % 16 / 4).a[k / 16 * 8 + row / 8 * 4 + k % 4] *
                          shim::shown_by<Fragments>(column * 4 + k % 16 / 4).b[k / 16 * 4 + k % 4]);
    }
  }
}

/// Ten bits of fraction, with ties away from zero.
inline float to_tf32(float value) {
  return value != value ? value : bit_cast<float>((bit_cast<uint32>(value) + 0x1000) & ~0x1fffu);
}

inline void warp_product(float32, float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
  struct Fragments { float a[4], b[2]; };
  shim::show(Fragments{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  for (int sum = 0; sum < 4; ++sum) {
    const int row = shim::lane() / 4 + sum / 2 * 8, column = shim::lane() % 4 * 2 + sum % 2;
    for (int k = 0; k < 8; ++k) {
      sums[sum] += to_tf32(shim::shown_by<Fragments>(row % 8 * 4 + k % 4).a[k / 4 * 2 + row / 8]) *
                   to_tf32(shim::shown_by<Fragments>(column * 4 + k % 4).b[k / 4]);
    }
  }
}

inline void await_previous(bool) {}
inline void outlast_previous(bool) {}
