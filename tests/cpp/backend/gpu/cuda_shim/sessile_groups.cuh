// Stands in for the header of sm_90's instructions, with the layouts that the PTX manual gives them.
#pragma once

inline int32 uniform(int32 value) {
  shim::show(value);
  shim::expect(shim::shown_by<int32>(0) == value, "a value differs within a warp");
  return value;
}
inline bool elect() { return shim::lane() == 0; }
template <int Count, int Threads> void keep_registers() { static_assert(Count % 8 == 0 && Count >= 24 && Count <= 256); }

inline shim::Signal& signal_at(const void* address) {
  return shim::signals[(static_cast<const char*>(address) - shim::shared) / 8];
}
inline void start_signal(uint64* signal, int count) { signal_at(signal) = {count, count}; }

inline void send(const shim::Deferred& copy) {
  shim::expect(shim::in_flight_count < 1 << 16, "too many copies are unfinished");
  shim::in_flight[shim::in_flight_count++] = copy;
}

template <int Bytes> void signal_with(uint64* signal) {
  shim::proxy::note_writes();
  if (Bytes >= 0) return signal_at(signal).change(1, Bytes);
  shim::Pipeline& copies = shim::self().copies;
  for (int copy = 0; copy < copies.count; ++copy) send(copies.waiting[copy]);
  copies.count = 0;
  send({[](const shim::Deferred& arrival) { signal_at(arrival.to).change(1, 0); }, signal});
}

inline void await_signal(uint64* signal, int parity) {
  shim::self().awaited = &signal_at(signal);
  shim::self().parity = parity;
  if (signal_at(signal).parity == parity) shim::wait(shim::kAtSignal);
}

/// As the shim's driver encodes it.
struct alignas(64) TileMap { const char* start; uint64 sizes[3], strides[2], lines, unused[9]; };

/// The 128-byte swizzle acts on addresses: bits 7 to 9 flip bits 4 to 6.
#define SWIZZLED(address) reinterpret_cast<char*>(uint64(address) ^ (uint64(address) >> 3 & 0x70))

inline void prefetch_map(const TileMap&) {}
inline void copy_tile(const TileMap&, int, int, int) {}
inline void copy_tile(const TileMap& map, int x, int y, int z, void* to, uint64* signal) {
  shim::expect(uint64(to) % 1024 == 0 && x % 8 == 0 && map.lines > 0, "a tile is not aligned");
  const int bytes = map.lines * 128;
  memset(to, 0xff, bytes);
  shim::proxy::note(to, bytes, shim::proxy::kClean);
  for (int piece = 0; piece < bytes / 16; ++piece) {
    const uint64 column = x + piece % 8 * 8, line = y + piece / 8;
    const bool is_inside = column < map.sizes[0] && line < map.sizes[1] && uint64(z) < map.sizes[2];
    const auto run = [](const shim::Deferred& copy) {
      copy.number ? memcpy(copy.to, copy.first, 16) : memset(copy.to, 0, 16);
      shim::proxy::note(copy.to, 16, shim::proxy::kClean);
      signal_at(copy.second).change(0, -16);
    };
    send({run, SWIZZLED(static_cast<char*>(to) + 16 * piece),
          map.start + 2 * column + line * map.strides[0] + z * map.strides[1], signal, is_inside});
  }
}

inline void publish_to_products() { shim::proxy::fence(); }

template <int Offset, int PanelBytes> struct Tile {
  const void* start;

  /// The 16 terms of a row or a column.
  template <class T> void read(int side, float* terms) const {
    shim::expect(uint64(start) % 1024 == 0, "a swizzled tile is not aligned");
    const char* first = static_cast<const char*>(start) + Offset + (PanelBytes ? side / 64 * PanelBytes + side % 64 * 2 : side * 128);
    for (int k = 0; k < 16; ++k) {
      const char* element = SWIZZLED(first + k * (PanelBytes ? 128 : 2));
      if (PanelBytes || k % 8 == 0) shim::proxy::expect_visible(element);
      terms[k] = widen(*reinterpret_cast<const T*>(element));
    }
  }
};

template <class T, int N, class A, class B> void finish_product(const shim::Deferred& product) {
  float rows[2][16], column[16];
  memcpy(rows, product.held, sizeof(rows));
  for (int half = 0; product.first && half < 2; ++half)
    A{product.first}.template read<T>(threadIdx.x % 128 / 32 * 16 + shim::lane() / 4 + 8 * half, rows[half]);
  for (int own = 0; own < N / 2; ++own) {
    B{product.second}.template read<T>(own / 2 * 8 + shim::lane() % 4 * 2 + own % 2, column);
    for (int half = 0; half < 2; ++half) {
      float& sum = static_cast<float*>(product.to)[own / 2 * 4 + half * 2 + own % 2];
      if (!product.number) sum = 0;
      for (int k = 0; k < 16; ++k) sum += rows[half][k] * column[k];
    }
  }
  shim::tensor_core_terms += 16 * N;
}

template <class T, int N, class A, class B> void first_product(T, float (&sums)[N], A a, B b) {
  shim::self().products.add({finish_product<T, N, A, B>, sums, a.start, b.start, false});
}
template <class T, int N, class A, class B> void add_product(T, float (&sums)[N], A a, B b) {
  shim::self().products.add({finish_product<T, N, A, B>, sums, a.start, b.start, true});
}
template <class T, int N, class B> void add_product(T, float (&sums)[N], const uint32 (&a)[4], B b) {
  struct Fragment { T terms[8]; };
  shim::show(*reinterpret_cast<const Fragment*>(a));
  shim::Deferred product{finish_product<T, N, B, B>, sums, nullptr, b.start, true};
  for (int half = 0; half < 2; ++half) {
    for (int k = 0; k < 16; ++k)
      product.held[half][k] = widen(shim::shown_by<Fragment>(shim::lane() / 4 * 4 + k % 8 / 2).terms[k / 8 * 4 + half * 2 + k % 2]);
  }
  shim::self().products.add(product);
}

template <class T> void pin(T&) {}
inline void begin_products() {}
inline void commit_products() { ++shim::self().products.group; }
template <int Pending> void await_products() {
  shim::self().products.await(Pending);
  // The warp waits as one.
  __syncwarp();
}
