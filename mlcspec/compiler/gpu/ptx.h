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
