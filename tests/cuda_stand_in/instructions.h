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

using Halves = _Float16 __attribute__((vector_size(4)));
BUILT_IN Halves AsHalves(int word) { return __builtin_bit_cast(Halves, word); }

struct FloatFragments {
  int a[4], b[2];
  float sums[4];
};

// The manual's fragments for mma.m16n8k16 with float16, and for mma.m16n8k8 with tf32. A card adds
// in another order and with other rounding, which likewise depend on neither row nor column.
template <int kPerWord>
UNCHECKED __attribute__((optimize("O3"))) void MultiplyFloats(void* const* lanes, unsigned) {
  float a[16][8 * kPerWord], b[8 * kPerWord][8], sums[16][8] = {};
  auto value = [](int word, int i) UNCHECKED {
    return kPerWord == 2 ? float(AsHalves(word)[i]) : __builtin_bit_cast(float, word & ~0x1FFF);
  };
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto* own = static_cast<FloatFragments*>(lanes[lane]);
    for (int j = 0; j < kPerWord; ++j) {
      int group = lane / 4, k = lane % 4 * kPerWord + j, half = 4 * kPerWord;
      for (int i = 0; i < 4; ++i) a[group + i % 2 * 8][k + i / 2 * half] = value(own->a[i], j);
      for (int i = 0; i < 2; ++i) b[k + i * half][group] = value(own->b[i], j);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 8 * kPerWord; ++k) {
      for (int column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    auto* own = static_cast<FloatFragments*>(lanes[lane]);
    for (int i = 0; i < 4; ++i) own->sums[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
  ++stand_in_counters.mma_calls;
}

#define FLOAT_MMA(name, per_word)                                                                 \
  UNCHECKED __attribute__((noinline)) static void name(                                           \
      float& d0, float& d1, float& d2, float& d3, int a0, int a1, int a2, int a3, int b0, int b1, \
      float c0, float c1, float c2, float c3) {                                                   \
    Needs(80);                                                                                    \
    FloatFragments own{{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};                             \
    Meet(~0u, MultiplyFloats<per_word>, &own);                                                    \
    d0 = own.sums[0], d1 = own.sums[1], d2 = own.sums[2], d3 = own.sums[3];                       \
  }
FLOAT_MMA(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32, 2)
FLOAT_MMA(mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32, 1)

struct MatrixRow {
  const unsigned short* row;
  int taken[4];
};

template <bool kTransposed>
UNCHECKED void DealMatrices(void* const* lanes, unsigned) {
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      unsigned word = 0;
      for (int i = 0; i < 2; ++i) {
        int row = lane / 4, column = lane % 4 * 2 + i;
        auto* from = static_cast<MatrixRow*>(lanes[8 * matrix + (kTransposed ? column : row)]);
        word |= unsigned{from->row[kTransposed ? row : column]} << 16 * i;
      }
      static_cast<MatrixRow*>(lanes[lane])->taken[matrix] = word;
    }
  }
}

#define LOAD_MATRICES(name, transposed)                                                      \
  UNCHECKED __attribute__((noinline)) static void name(int& r0, int& r1, int& r2, int& r3,   \
                                                       unsigned from) {                      \
    MatrixRow own{static_cast<const unsigned short*>(ReadShared(from, 16))};                 \
    Meet(~0u, DealMatrices<transposed>, &own);                                               \
    r0 = own.taken[0], r1 = own.taken[1], r2 = own.taken[2], r3 = own.taken[3];              \
  }
LOAD_MATRICES(ldmatrix_sync_aligned_m8n8_x4_shared_b16, false)
LOAD_MATRICES(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, true)

BUILT_IN void cvt_rn_satfinite_f16x2_f32(int& pair, float high, float low) {
  Needs(80);
  auto finite = [](float x) { return _Float16(x != x ? x : min(max(x, -65504.f), 65504.f)); };
  pair = __builtin_bit_cast(int, Halves{finite(low), finite(high)});
}

BUILT_IN void cvt_rna_tf32_f32(int& bits, float x) {
  Needs(80);
  bits = (x != x ? 0x7FFFFFFF : __float_as_int(x) + 0x1000) & ~0x1FFF;
}

BUILT_IN void sub_rn_f16x2(int& d, int a, int b) {
  d = __builtin_bit_cast(int, AsHalves(a) - AsHalves(b));
}

BUILT_IN void mul_rn_f16x2(int& d, int a, int b) {
  d = __builtin_bit_cast(int, AsHalves(a) * AsHalves(b));
}

BUILT_IN void ex2_approx_ftz_f32(float& d, float x) { d = x < -126 ? 0 : exp2(x); }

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
