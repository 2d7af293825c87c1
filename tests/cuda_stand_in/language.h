// As much of CUDA C++ as our kernels use.
#pragma once
#include "thread.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define BUILT_IN static __forceinline__
// For code that touches only a thread's own values.
#define UNCHECKED __attribute__((no_sanitize_thread))

namespace stand_in {

UNCHECKED __attribute__((const, noinline)) static Place Where() { return place; }

// One access of the vector's whole size, so that its alignment is checked.
template <class Whole>
__forceinline__ void Move(void* to, const void* from) {
  Whole whole = *static_cast<const Whole*>(from);
  asm("" : "+r"(whole));
  *static_cast<Whole*>(to) = whole;
}

template <class T>
struct alignas(8) Pair {
  T x, y;
  Pair() = default;
  __forceinline__ Pair(T x, T y) : x(x), y(y) {}
  __forceinline__ Pair(const Pair& other) { *this = other; }
  __forceinline__ void operator=(const Pair& other) { Move<long>(this, &other); }
};

template <class T>
struct alignas(16) Quad {
  T x, y, z, w;
  Quad() = default;
  __forceinline__ Quad(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  __forceinline__ Quad(const Quad& other) { *this = other; }
  __forceinline__ void operator=(const Quad& other) { Move<__int128>(this, &other); }
};

struct Shuffle {
  unsigned given, source, taken;
};

UNCHECKED inline void Exchange(void* const* lanes, unsigned mask) {
  for (int lane = 0; lane < kWarp; ++lane) {
    if (!(mask >> lane & 1)) continue;
    auto* own = static_cast<Shuffle*>(lanes[lane]);
    if (!(mask >> own->source & 1)) Fail(kLaunchFailed, "a shuffle reads a lane outside its mask");
    own->taken = static_cast<Shuffle*>(lanes[own->source])->given;
  }
}

template <class T>
UNCHECKED T TakeFrom(unsigned mask, T value, unsigned source) {
  Shuffle own{__builtin_bit_cast(unsigned, value), source};
  Meet(mask, Exchange, &own);
  return __builtin_bit_cast(T, own.taken);
}

BUILT_IN int Lane() {
  Place at = Where();
  return (at.thread.x + at.block_size.x * (at.thread.y + at.block_size.y * at.thread.z)) % kWarp;
}

}  // namespace stand_in

#define threadIdx (stand_in::Where().thread)
#define blockIdx (stand_in::Where().block)
#define blockDim (stand_in::Where().block_size)
#define gridDim (stand_in::Where().grid_size)
#define __syncthreads() stand_in::Barrier(__LINE__)

#define NUMBERS(T, name)                                                       \
  using name##2 = stand_in::Pair<T>;                                           \
  using name##4 = stand_in::Quad<T>;                                           \
  BUILT_IN name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  BUILT_IN name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; } \
  BUILT_IN T min(T a, T b) { return a < b || b != b ? a : b; }                 \
  BUILT_IN T max(T a, T b) { return a > b || b != b ? a : b; }
NUMBERS(int, int)
NUMBERS(unsigned, uint)
NUMBERS(float, float)

BUILT_IN float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
BUILT_IN float sqrt(float x) { return __builtin_sqrtf(x); }
BUILT_IN float exp2(float x) { return __builtin_exp2f(x); }
BUILT_IN float rint(float x) { return __builtin_rintf(x); }
BUILT_IN float fabs(float x) { return __builtin_fabsf(x); }
BUILT_IN float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
BUILT_IN int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

BUILT_IN int __dp4a(int a, int b, int start) {
  using Byte = signed char;
  return start + Byte(a) * Byte(b) + Byte(a >> 8) * Byte(b >> 8) + Byte(a >> 16) * Byte(b >> 16) +
         (a >> 24) * (b >> 24);
}

BUILT_IN unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long bytes = low | (unsigned long)high << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T>
BUILT_IN T __ldg(const T* from) {
  stand_in::CheckGlobal(from, sizeof(T));
  return *from;
}

template <class T>
BUILT_IN T __shfl_sync(unsigned mask, T value, int source, int width = stand_in::kWarp) {
  return stand_in::TakeFrom(mask, value, (stand_in::Lane() & -width) | (source & (width - 1)));
}

// A lane may read from an earlier group of `width` lanes, but not from a later one.
template <class T>
BUILT_IN T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = stand_in::kWarp) {
  int lane = stand_in::Lane(), source = lane ^ flipped;
  return stand_in::TakeFrom(mask, value, source > (lane | (width - 1)) ? lane : source);
}

BUILT_IN void __syncwarp(unsigned mask = ~0u) { stand_in::SyncWarp(mask); }
BUILT_IN void __trap() { stand_in::Fail(stand_in::kLaunchFailed, "the kernel trapped"); }
BUILT_IN stand_in::Size __cvta_generic_to_shared(const void* pointer) {
  return stand_in::SharedAddress(pointer);
}
