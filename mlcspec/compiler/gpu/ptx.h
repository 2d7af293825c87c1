// The instructions that CUDA C++ has no words for. Every kernels.cu starts with this text.
using uint = unsigned int;
#define INSTRUCTION static __device__ __forceinline__

// The float16 in a word's upper half.
INSTRUCTION float from_half(uint top) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(top >> 16)));
  return value;
}

// A warp's d[16, 8] = a[16, 32] b[32, 8] + start, in signed bytes. Never called before sm_80.
INSTRUCTION void mma_s8(int* d, int a0, int a1, int a2, int a3, int b0, int b1, int start) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(start));
#else
  __trap();
#endif
}

// A warp's d[16, 8] += a[16, 16] b[16, 8], of float16 pairs. Never called before sm_80.
INSTRUCTION void mma_f16(float* d, int a0, int a1, int a2, int a3, int b0, int b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// The bits of the nearest float with 11 significant ones. NaN stays NaN. Never called before sm_80.
INSTRUCTION int to_tf32(int bits) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__int_as_float(bits)));
#endif
  return bits;
}

// A warp's d[16, 8] += a[16, 8] b[8, 8], of floats that are cut to 11 significant bits.
INSTRUCTION void mma_tf32(float* d, int a0, int a1, int a2, int a3, int b0, int b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// Four 8 x 8 matrices of 16-bit values, from shared memory. Each lane names a row, as some
// words after a start. Added here, a constant count of them becomes part of the instruction.
INSTRUCTION void load_matrices(int* to, const void* start, int words) {
  uint place = uint(__cvta_generic_to_shared(start)) + 4 * words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(place));
}

INSTRUCTION void load_transposed_matrices(int* to, const void* start, int words) {
  uint place = uint(__cvta_generic_to_shared(start)) + 4 * words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(place));
}

// The nearest finite float16s, in one word. Never called before sm_80.
INSTRUCTION int to_halves(float low, float high) {
  int pair = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

// Four signed bytes, each over 128 and times a float16, as two words of float16s.
INSTRUCTION void scale_bytes(int* to, int bytes, int scales) {
  for (int i = 0; i < 2; ++i) {
    // Under the exponent of 8, a byte counts in steps of 1/128. Its offset then makes 9.
    int pair = __byte_perm(bytes ^ 0x80808080, 0x48, i ? 0x4342 : 0x4140), nines = 0x48804880;
    asm("sub.rn.f16x2 %0, %0, %1;\n\tmul.rn.f16x2 %0, %0, %2;"
        : "+r"(pair)
        : "r"(nines), "r"(scales));
    to[i] = pair;
  }
}

// Exactly 1 at 0, and exactly 0 far below.
INSTRUCTION float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INSTRUCTION float from_lane_xor(float value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// Starts to copy 16 bytes into shared memory.
INSTRUCTION void copy_async(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  uint place = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(place), "l"(from) : "memory");
#else
  *static_cast<int4*>(to) = *static_cast<const int4*>(from);
#endif
}

// Until this thread's copies have arrived.
INSTRUCTION void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;\n\tcp.async.wait_group 0;" ::: "memory");
#endif
}

// Asks for a range in the L2 cache. Its start and size are multiples of 16.
INSTRUCTION void prefetch(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// In a graph, the next kernel may start from here on, and this one before the last has ended.
// So before this call a kernel may read weights, and must touch no other global memory.
INSTRUCTION void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;\n\tgriddepcontrol.wait;" ::: "memory");
#endif
}
