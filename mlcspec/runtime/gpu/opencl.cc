// OpenCL 1.2. It needs no OpenCL headers, and portable.py has opened the loader library.
#include <array>
#include <deque>

#include "module.h"

using Handle = void*;
using Status = int32_t;
using u32 = uint32_t;
using u64 = uint64_t;

#define WAIT_LIST u32 = 0, const Handle* = nullptr, Handle* = nullptr
extern "C" {
Status clGetPlatformIDs(u32, Handle*, u32*);
Status clGetDeviceIDs(Handle, u64, u32, Handle*, u32*);
Status clGetDeviceInfo(Handle, u32, size_t, void*, size_t*);
Handle clCreateContext(const intptr_t*, u32, const Handle*, void*, void*, Status*);
Handle clCreateCommandQueue(Handle, Handle, u64, Status*);
Handle clCreateBuffer(Handle, u64, size_t, void*, Status*);
Handle clCreateSubBuffer(Handle, u64, u32, const void*, Status*);
Handle clCreateProgramWithSource(Handle, u32, const char**, const size_t*, Status*);
Status clBuildProgram(Handle, u32, const Handle*, const char*, void*, void*);
Status clGetProgramBuildInfo(Handle, Handle, u32, size_t, void*, size_t*);
Handle clCreateKernel(Handle, const char*, Status*);
Status clGetKernelWorkGroupInfo(Handle, Handle, u32, size_t, void*, size_t*);
Status clSetKernelArg(Handle, u32, size_t, const void*);
Status clEnqueueWriteBuffer(Handle, Handle, u32, size_t, size_t, const void*, WAIT_LIST);
Status clEnqueueReadBuffer(Handle, Handle, u32, size_t, size_t, void*, WAIT_LIST);
Status clEnqueueNDRangeKernel(Handle, Handle, u32, const size_t*, const size_t*, const size_t*,
                              WAIT_LIST);
Status clFinish(Handle);
Status clReleaseMemObject(Handle);
Status clReleaseProgram(Handle);
}

namespace mlcspec {
namespace {

// Values fixed by the OpenCL specification.
constexpr u64 kTypeGpu = 1 << 2, kTypeAll = 0xFFFFFFFF, kReadWrite = 1;
constexpr u32 kType = 0x1000, kMaxThreads = 0x1004, kMaxAlloc = 0x1010, kMemory = 0x101F,
              kSharedMemory = 0x1023, kName = 0x102B, kDriverVersion = 0x102D, kVersion = 0x102F,
              kUnifiedMemory = 0x1035, kBuildLog = 0x1183, kKernelMaxThreads = 0x11B0,
              kAlignmentBits = 0x1019, kRegion = 0x1220, kVendor = 0x1001, kNvidia = 0x10DE,
              kNvidiaGeneration = 0x4000;
constexpr size_t kMostStaged = 4 << 20;

// dot4 adds the products of two words' signed bytes, for which OpenCL 1.2 has no function.
constexpr char kPreamble[] = R"(#pragma OPENCL FP_CONTRACT OFF
int dot4(int a, int b, int start) {
#ifdef HAS_DP4A
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(start) : "r"(a), "r"(b));
  return start;
#else
  return start + (int)dot(convert_float4(as_char4(a)), convert_float4(as_char4(b)));
#endif
}
)";

void Check(Status status, std::string_view doing) {
  if (status == 0) return;
  static const std::map<Status, const char*> kCauses = {
      {-2, "the device is busy"},
      {-4, "the device is out of memory"},
      {-5, "the device is out of memory or other resources"},
      {-6, "the host is out of memory"},
      {-54, "the device does not allow so many threads in a block"},
      {-61, "the buffer is larger than the device allows"}};
  auto cause = kCauses.find(status);
  TVM_FFI_THROW(DeviceError) << "OpenCL failed in " << doing << ": "
                             << (cause == kCauses.end() ? "driver error" : cause->second) << " ("
                             << status << ").";
}

template <class T>
T Info(Handle device, u32 key) {
  T value{};
  Check(clGetDeviceInfo(device, key, sizeof value, &value, nullptr), "describing a device");
  return value;
}

class OpenCL final : public Driver {
 public:
  OpenCL(Handle device, bool is_gpu) : device_(device), is_gpu_(is_gpu) {
    Status status;
    context_ = clCreateContext(nullptr, 1, &device_, nullptr, nullptr, &status);
    Check(status, "opening the device");
    queue_ = clCreateCommandQueue(context_, device_, 0, &status);
    Check(status, "opening the device");
    u32 generation = 0;  // stays so under a driver that is not NVIDIA's own
    if (Info<u32>(device_, kVendor) == kNvidia) {
      clGetDeviceInfo(device_, kNvidiaGeneration, sizeof generation, &generation, nullptr);
    }
    options_ = generation >= 7 ? "-w -DHAS_DP4A" : "-w";
  }

  void* Alloc(size_t size) final {
    Status status;
    Handle buffer = clCreateBuffer(context_, kReadWrite, size, nullptr, &status);
    Check(status, "allocating " + std::to_string(size) + " bytes");
    return buffer;
  }
  void* Part(void* buffer, size_t offset, size_t size) final {
    Status status;
    const size_t region[] = {offset, size};
    Handle part = clCreateSubBuffer(buffer, kReadWrite, kRegion, region, &status);
    Check(status, "dividing a buffer");
    return part;
  }
  void Free(void* buffer) final { clReleaseMemObject(buffer); }  // queued commands hold their own

  // A round's small inputs are copied aside, so that the host need not wait for the queue.
  void Write(void* to, size_t offset, const void* host, size_t size) final {
    staged_bytes_ += size;
    bool waits = staged_bytes_ > kMostStaged;
    if (!waits) host = staged_.emplace_back(static_cast<const char*>(host), size).data();
    Check(clEnqueueWriteBuffer(queue_, to, waits, offset, size, host), "copying to the device");
    if (waits) Sync();
  }
  void Read(void* from, size_t offset, void* host, size_t size) final {
    Check(clEnqueueReadBuffer(queue_, from, true, offset, size, host), "copying from the device");
  }
  void Sync() final {
    Check(clFinish(queue_), "running kernels");
    staged_.clear();
    staged_bytes_ = 0;
  }

  Kernel Compile(const KernelSpec& spec) final {
    Status status;
    std::string source = kPreamble + spec.source;
    // Unrolling keeps a GPU's small arrays in registers. It doubles a software driver's build.
    if (is_gpu_) ReplaceAll(source, "for (int unrolled", "\n#pragma unroll\nfor (int unrolled");
    const char* text = source.c_str();
    Handle program = clCreateProgramWithSource(context_, 1, &text, nullptr, &status);
    Check(status, "loading " + spec.name);
    std::shared_ptr<void> release(program, clReleaseProgram);
    if (clBuildProgram(program, 1, &device_, options_, nullptr, nullptr) != 0) {
      size_t size = 0;
      clGetProgramBuildInfo(program, device_, kBuildLog, 0, nullptr, &size);
      std::string log(size, '\0');
      clGetProgramBuildInfo(program, device_, kBuildLog, size, log.data(), nullptr);
      TVM_FFI_THROW(DeviceError) << "The OpenCL driver cannot build " << spec.name << ":\n"
                                 << log.c_str();
    }
    Handle kernel = clCreateKernel(program, spec.name.c_str(), &status);
    Check(status, "loading " + spec.name);
    return [this, kernel, name = spec.name](const Launch& launch) {
      u32 index = 0;
      for (const auto& [buffer, number] : launch.arguments) {
        Check(buffer ? clSetKernelArg(kernel, index++, sizeof buffer, &buffer)
                     : clSetKernelArg(kernel, index++, sizeof number, &number),
              name);
      }
      size_t total[] = {launch.blocks * launch.threads, launch.lines}, block[] = {launch.threads, 1};
      Status status = clEnqueueNDRangeKernel(queue_, kernel, 2, nullptr, total, block);
      if (status != 0) CheckThreads(kernel, name, launch.threads);
      Check(status, name);
    };
  }

 private:
  // A kernel that takes many registers gets fewer threads than the device's limit.
  void CheckThreads(Handle kernel, const std::string& name, size_t threads) {
    size_t most = threads;
    clGetKernelWorkGroupInfo(kernel, device_, kKernelMaxThreads, sizeof most, &most, nullptr);
    if (threads <= most) return;
    TVM_FFI_THROW(DeviceError) << "The OpenCL driver gives a block of " << name << " up to " << most
                               << " threads, but it needs " << threads << ". Use another --device.";
  }

  Handle device_, context_, queue_;
  bool is_gpu_;
  const char* options_;  // for the compiler
  std::deque<std::string> staged_;
  size_t staged_bytes_ = 0;
};

std::vector<Adapter> Find() {
  using Text = std::array<char, 1024>;
  constexpr u32 kMost = 64;
  std::vector<Adapter> found;
  Handle platforms[kMost]{};
  clGetPlatformIDs(kMost, platforms, nullptr);  // fails where there are none
  for (Handle platform : platforms) {
    Handle devices[kMost]{};
    if (platform) clGetDeviceIDs(platform, kTypeAll, kMost, devices, nullptr);
    for (Handle device : devices) {
      if (!device) break;
      bool is_gpu = Info<u64>(device, kType) & kTypeGpu;
      Hardware gpu = Info<u32>(device, kUnifiedMemory) ? kIntegrated : kDiscrete;
      auto text = [=](u32 key) { return std::string(Info<Text>(device, key).data()); };
      // OpenCL does not tell what other programs hold.
      auto free_bytes = [=](int64_t held) { return Info<int64_t>(device, kMemory) - held; };
      found.push_back({text(kName), text(kDriverVersion) + " for " + text(kVersion),
                       is_gpu ? gpu : kSoftware, Info<size_t>(device, kMaxThreads),
                       Info<u64>(device, kSharedMemory), Info<u64>(device, kMaxAlloc),
                       Info<u32>(device, kAlignmentBits) / 8, free_bytes,
                       [=] { return new OpenCL(device, is_gpu); }});
    }
  }
  return found;
}

// "cl", the signatures, and one text in which a comment starts each self-contained kernel.
KernelSpecs Parse(Reader& in) {
  in.Text();
  KernelSpecs specs = ReadSignatures(in);
  const std::string text = in.Text(), marker = "// Function: ";
  for (auto& [name, spec] : specs) {
    size_t begin = text.find(marker + name + "\n");
    TVM_FFI_CHECK(begin != text.npos, RuntimeError) << "it has no source for " << name;
    begin = text.rfind("__kernel", text.find('{', begin));  // past the others' declarations
    spec.source = text.substr(begin, text.find(marker, begin) - begin);
  }
  return specs;
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() { Register("opencl", Parse, Find); }

}  // namespace mlcspec
