// libcudart, as far as TVM links to it. Its errors have the driver's numbers.
#include <cuda.h>

namespace {

thread_local CUresult last_error;

CUresult Noted(CUresult error) { return error ? last_error = error : error; }

}  // namespace

extern "C" {

CUresult cudaSetDevice(int device) {
  CUcontext context;
  CUresult error = cuDevicePrimaryCtxRetain(&context, device);
  return Noted(error ? error : cuCtxSetCurrent(context));
}

CUresult cudaGetDevice(int* device) { return *device = 0, cuCtxGetDevice(device), CUDA_SUCCESS; }

// Unlike the driver, the runtime gives a thread a context when it first needs one.
static void Bind() {
  if (int device; cuCtxGetDevice(&device)) cudaSetDevice(0);
}

#define FORWARD(signature, call) \
  CUresult signature { return Bind(), Noted(call); }

FORWARD(cudaGetDeviceCount(int* count), cuDeviceGetCount(count))
FORWARD(cudaDeviceGetAttribute(int* value, CUdevice_attribute key, int device),
        cuDeviceGetAttribute(value, key, device))
FORWARD(cudaMemGetInfo(size_t* free, size_t* total), cuMemGetInfo(free, total))
FORWARD(cudaMalloc(CUdeviceptr* pointer, size_t bytes),
        bytes ? cuMemAlloc(pointer, bytes) : (*pointer = 0, CUDA_SUCCESS))
FORWARD(cudaFree(CUdeviceptr pointer), pointer ? cuMemFree(pointer) : CUDA_SUCCESS)
FORWARD(cudaMemcpyAsync(void* to, void* from, size_t bytes, int kind, CUstream stream),
        kind == 1   ? cuMemcpyHtoDAsync(CUdeviceptr(to), from, bytes, stream)
        : kind == 2 ? cuMemcpyDtoHAsync(to, CUdeviceptr(from), bytes, stream)
                    : cuMemcpyDtoDAsync(CUdeviceptr(to), CUdeviceptr(from), bytes, stream))
FORWARD(cudaStreamCreateWithFlags(CUstream* stream, unsigned flags), cuStreamCreate(stream, flags))
FORWARD(cudaStreamDestroy(CUstream stream), cuStreamDestroy(stream))
FORWARD(cudaStreamSynchronize(CUstream stream), cuStreamSynchronize(stream))

CUresult cudaPeekAtLastError() { return last_error; }

CUresult cudaGetLastError() {
  CUresult error = last_error;
  return last_error = CUDA_SUCCESS, error;
}

const char* cudaGetErrorName(CUresult error) {
  const char* name;
  return cuGetErrorName(error, &name), name;
}

const char* cudaGetErrorString(CUresult error) {
  const char* text;
  return cuGetErrorString(error, &text), text;
}

// TVM links to these, and mlcspec never leads it to call them.
#define UNSUPPORTED(name) \
  CUresult cuda##name() { return Noted(CUDA_ERROR_NOT_SUPPORTED); }
UNSUPPORTED(EventCreate)
UNSUPPORTED(EventDestroy)
UNSUPPORTED(EventElapsedTime)
UNSUPPORTED(EventRecord)
UNSUPPORTED(EventSynchronize)
UNSUPPORTED(FreeHost)
UNSUPPORTED(GetDeviceProperties)
UNSUPPORTED(GraphDestroy)
UNSUPPORTED(GraphExecDestroy)
UNSUPPORTED(GraphInstantiate)
UNSUPPORTED(GraphLaunch)
UNSUPPORTED(MallocHost)
UNSUPPORTED(MemcpyPeerAsync)
UNSUPPORTED(StreamBeginCapture)
UNSUPPORTED(StreamCreate)
UNSUPPORTED(StreamEndCapture)
UNSUPPORTED(StreamWaitEvent)

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // extern "C"
