// PTX for the host. translate.py makes a call of each instruction in an `asm` statement: the name
// is the opcode with underscores, and the arguments are its operands in the order written. So a new
// instruction needs one function here.
#pragma once
#include "language.h"

namespace ptx {

using namespace stand_in;

BUILT_IN void Needs(int arch) {
  if (__CUDA_ARCH__ < 10 * arch) Fail(kLaunchFailed, "an instruction needs sm_%d", arch);
}

BUILT_IN void cvt_f32_f16(float& value, unsigned short half) {
  value = __builtin_bit_cast(_Float16, half);
}

struct Fragments {
  int a[4], b[2], sums[4];
};

// The PTX manual's "Matrix Fragments for mma.m16n8k32", for 8-bit integers.
UNCHECKED __attribute__((optimize("O3"))) inline void Multiply(void* const* lanes, unsigned) {
  short a[16][32], b[8][32];  // [row][k] and [column][k]
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto* own = static_cast<Fragments*>(lanes[lane]);
    int group = lane / 4, first = lane % 4 * 4;
    for (int byte = 0; byte < 4; ++byte) {
      for (int i = 0; i < 4; ++i) {
        a[group + i % 2 * 8][first + i / 2 * 16 + byte] = (signed char)(own->a[i] >> 8 * byte);
      }
      for (int i = 0; i < 2; ++i) {
        b[group][first + i * 16 + byte] = (signed char)(own->b[i] >> 8 * byte);
      }
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2, sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[row][k] * b[column][k];
      static_cast<Fragments*>(lanes[lane])->sums[i] += sum;
    }
  }
  ++stand_in_counters.mma_calls;
}

UNCHECKED __attribute__((noinline)) static Fragments Multiplied(Fragments own) {
  Meet(~0u, Multiply, &own);
  return own;
}

BUILT_IN void mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32(int& d0, int& d1, int& d2, int& d3,
                                                              int a0, int a1, int a2, int a3,
                                                              int b0, int b1, int c0, int c1,
                                                              int c2, int c3) {
  Needs(80);
  Fragments done = Multiplied({{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}});
  d0 = done.sums[0], d1 = done.sums[1], d2 = done.sums[2], d3 = done.sums[3];
}

BUILT_IN void cp_async_ca_shared_global(unsigned to, const void* from, int bytes, int given = 16) {
  Needs(80);
  StartCopy(to, from, bytes, min(given, bytes));
}

BUILT_IN void cp_async_cg_shared_global(unsigned to, const void* from, int bytes, int given = 16) {
  cp_async_ca_shared_global(to, from, bytes, given);
}

BUILT_IN void cp_async_commit_group() { Needs(80), CloseCopies(); }
BUILT_IN void cp_async_wait_group(int pending) { Needs(80), AwaitCopies(pending); }

BUILT_IN void cp_async_bulk_prefetch_L2_global(const void* from, unsigned bytes) {
  Needs(90);
  if ((Size(from) | bytes) % 16) Fail(kMisaligned, "a misaligned prefetch of %u bytes", bytes);
  if (bytes) CheckGlobal(from, bytes);
}

BUILT_IN void griddepcontrol_launch_dependents() { Needs(90); }
BUILT_IN void griddepcontrol_wait() { Needs(90), AwaitEarlierKernels(); }

}  // namespace ptx
