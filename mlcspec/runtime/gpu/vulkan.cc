// Runs WGSL kernels on Vulkan through wgpu-native, whose headers and library are in wgpu's wheel.
// TVM knows the device as "webgpu".
#include <wgpu.h>

#include <utility>

#include "module.h"
#include "vulkan_memory.h"

namespace mlcspec {
namespace {

// Drivers reset a GPU that spends seconds on one submit. A thread's share of a kernel is small, so
// threads measure work: this many are a few layers of one row, or a part of a layer in prefill.
constexpr size_t kThreadsPerSubmit = 1 << 20;
constexpr size_t kLeastThreads = kThreadsPerSubmit / 64;  // a small launch takes time too
constexpr size_t kMostStaged = 64 << 20;

WGPUStringView View(const std::string& text) { return {text.data(), text.size()}; }
std::string Text(WGPUStringView view) { return view.data ? std::string(view.data, view.length) : ""; }

// What TVM takes for the address of a buffer, or of a part of one.
struct Range {
  WGPUBuffer buffer;
  uint64_t offset = 0, size = WGPU_WHOLE_SIZE;
};
WGPUBuffer AsBuffer(void* range) { return static_cast<Range*>(range)->buffer; }

template <class T>
std::shared_ptr<T> Own(T* object, void (*release)(T*)) {
  return std::shared_ptr<T>(object, release);
}

// Numbers travel as push constants in place of a uniform buffer. Every buffer is declared
// writable, because one dispatch may not bind a buffer both read-only and writable.
std::string Adapt(std::string code) {
  size_t uniform = code.find("var<uniform>"), line = code.rfind('\n', uniform) + 1;
  code.replace(line, uniform + std::strlen("var<uniform>") - line, "var<immediate>");
  ReplaceAll(code, "var<storage, read>", "var<storage, read_write>");
  return code;
}

class Vulkan final : public Driver {
 public:
  Vulkan(WGPUAdapter adapter, WGPULimits limits) : limits_(limits) {
    auto feature = WGPUFeatureName(WGPUNativeFeature_Immediates);
    WGPUDeviceDescriptor request{};
    request.requiredFeatureCount = 1;
    request.requiredFeatures = &feature;
    request.requiredLimits = &limits_;  // or else a browser's, such as 8 buffers for a kernel
    request.uncapturedErrorCallbackInfo = {
        nullptr,
        [](const WGPUDevice*, WGPUErrorType, WGPUStringView message, void* self, void*) {
          static_cast<Vulkan*>(self)->error_ += Text(message);
        },
        this, nullptr};
    wgpuAdapterRequestDevice(
        adapter, &request,
        {nullptr, WGPUCallbackMode_AllowSpontaneous,
         [](WGPURequestDeviceStatus, WGPUDevice device, WGPUStringView message, void* self, void*) {
           static_cast<Vulkan*>(self)->device_ = device;
           if (!device) static_cast<Vulkan*>(self)->error_ = "No device: " + Text(message);
         },
         this, nullptr});
    Check("opening the device");
    queue_ = wgpuDeviceGetQueue(device_);
  }

  void* Alloc(size_t size) final {
    return new Range{NewBuffer(size, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc)};
  }
  void* Part(void* buffer, size_t offset, size_t size) final {
    wgpuBufferAddRef(AsBuffer(buffer));
    return new Range{AsBuffer(buffer), offset, size};
  }
  void Free(void* buffer) final {
    wgpuBufferRelease(AsBuffer(buffer));  // commands hold their own
    delete static_cast<Range*>(buffer);
  }

  void Write(void* to, size_t offset, const void* host, size_t size) final {
    if (pass_) Submit();  // or else the write would overtake the launches recorded before it
    wgpuQueueWriteBuffer(queue_, AsBuffer(to), offset, host, size);
    Check("copying to the device");
    Encoder();  // makes the next Submit happen, which releases wgpu's copy
    if ((staged_bytes_ += size) > kMostStaged) Sync();
  }
  void Read(void* from, size_t offset, void* host, size_t size) final {
    if (!readable_ || wgpuBufferGetSize(readable_.get()) < size) {
      readable_ = Own(NewBuffer(size, WGPUBufferUsage_MapRead), wgpuBufferRelease);
    }
    EndPass();
    wgpuCommandEncoderCopyBufferToBuffer(Encoder(), AsBuffer(from), offset, readable_.get(), 0, size);
    Submit();
    wgpuBufferMapAsync(readable_.get(), WGPUMapMode_Read, 0, size,
                       {nullptr, WGPUCallbackMode_AllowSpontaneous,
                        [](WGPUMapAsyncStatus status, WGPUStringView message, void* self, void*) {
                          if (status == WGPUMapAsyncStatus_Success) return;
                          static_cast<Vulkan*>(self)->error_ += "No result: " + Text(message);
                        },
                        this, nullptr});
    Sync();
    std::memcpy(host, wgpuBufferGetConstMappedRange(readable_.get(), 0, size), size);
    wgpuBufferUnmap(readable_.get());
  }
  void Sync() final {
    Submit();
    wgpuDevicePoll(device_, true, nullptr);
    staged_bytes_ = 0;
    Check("running kernels");
  }

  Kernel Compile(const KernelSpec& spec) final {
    // Loop counters against hangs would keep drivers from unrolling; bounds are still checked.
    const std::string code = Adapt(spec.source);
    WGPUShaderSourceWGSL source{{nullptr, WGPUSType_ShaderSourceWGSL}, View(code)};
    WGPUShaderModuleDescriptor shader_options{&source.chain, View(spec.name)};
    auto shader = Own(wgpuDeviceCreateShaderModuleTrusted(device_, &shader_options,
                                                          WGPUShaderRuntimeChecks_BoundsChecks),
                      wgpuShaderModuleRelease);
    Check("building " + spec.name);

    // An automatic layout would drop the buffers that a kernel never touches.
    std::vector<WGPUBindGroupLayoutEntry> slots(
        std::count(spec.is_buffer.begin(), spec.is_buffer.end(), true));
    for (uint32_t i = 0; i < slots.size(); ++i) {
      slots[i].binding = i;
      slots[i].visibility = WGPUShaderStage_Compute;
      slots[i].buffer.type = WGPUBufferBindingType_Storage;
    }
    WGPUBindGroupLayoutDescriptor group_options{nullptr, {}, slots.size(), slots.data()};
    WGPUBindGroupLayout group = wgpuDeviceCreateBindGroupLayout(device_, &group_options);
    uint32_t number_bytes = 4 * (spec.is_buffer.size() - slots.size() + 1);
    WGPUPipelineLayoutDescriptor layout_options{nullptr, {}, 1, &group, number_bytes};
    auto layout =
        Own(wgpuDeviceCreatePipelineLayout(device_, &layout_options), wgpuPipelineLayoutRelease);
    WGPUComputePipelineDescriptor options{
        nullptr, View(spec.name), layout.get(), {nullptr, shader.get(), View(spec.name), 0, nullptr}};
    WGPUComputePipeline pipeline = wgpuDeviceCreateComputePipeline(device_, &options);
    Check("building " + spec.name);
    return [=](const Launch& launch) { Dispatch(pipeline, group, launch); };
  }

 private:
  void Dispatch(WGPUComputePipeline pipeline, WGPUBindGroupLayout layout, const Launch& launch) {
    std::vector<WGPUBindGroupEntry> entries;
    std::vector<int32_t> numbers;
    for (const auto& [buffer, number] : launch.arguments) {
      uint32_t binding = entries.size();
      const auto* range = static_cast<Range*>(buffer);
      if (range) entries.push_back({nullptr, binding, range->buffer, range->offset, range->size});
      if (!range) numbers.push_back(number);
    }
    // A long grid is folded into z, and kernels skip the blocks after the one named here.
    numbers.push_back(launch.blocks - 1);
    size_t most = limits_.maxComputeWorkgroupsPerDimension;
    size_t z = (launch.blocks + most - 1) / most, x = (launch.blocks + z - 1) / z;

    WGPUBindGroupDescriptor options{nullptr, {}, layout, entries.size(), entries.data()};
    auto group = Own(wgpuDeviceCreateBindGroup(device_, &options), wgpuBindGroupRelease);
    Check("launching a kernel");
    size_t work = std::max(launch.blocks * launch.lines * launch.threads, kLeastThreads);
    if (recorded_threads_ + work > kThreadsPerSubmit) Submit();
    recorded_threads_ += work;
    if (!pass_) pass_ = wgpuCommandEncoderBeginComputePass(Encoder(), nullptr);
    wgpuComputePassEncoderSetPipeline(pass_, pipeline);
    wgpuComputePassEncoderSetBindGroup(pass_, 0, group.get(), 0, nullptr);
    wgpuComputePassEncoderSetImmediates(pass_, 0, numbers.data(), 4 * numbers.size());
    wgpuComputePassEncoderDispatchWorkgroups(pass_, x, launch.lines, z);
  }
  WGPUBuffer NewBuffer(size_t size, WGPUBufferUsage usage) {
    WGPUBufferDescriptor options{nullptr, {}, usage | WGPUBufferUsage_CopyDst, size, false};
    WGPUBuffer buffer = wgpuDeviceCreateBuffer(device_, &options);
    if (!error_.empty()) wgpuBufferRelease(buffer);
    Check("allocating " + std::to_string(size) + " bytes");
    return buffer;
  }
  WGPUCommandEncoder Encoder() {
    if (!encoder_) encoder_ = wgpuDeviceCreateCommandEncoder(device_, nullptr);
    return encoder_;
  }
  void EndPass() {
    if (!pass_) return;
    wgpuComputePassEncoderEnd(pass_);
    wgpuComputePassEncoderRelease(std::exchange(pass_, nullptr));
  }
  void Submit() {
    if (!encoder_) return;
    EndPass();
    WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder_, nullptr);
    wgpuCommandEncoderRelease(std::exchange(encoder_, nullptr));
    recorded_threads_ = 0;
    if (error_.empty()) wgpuQueueSubmit(queue_, 1, &commands);  // it aborts on invalid commands
    wgpuCommandBufferRelease(commands);
    Check("running kernels");
  }
  void Check(std::string_view doing) {
    if (error_.empty()) return;
    TVM_FFI_THROW(DeviceError) << "Vulkan failed in " << doing << ": " << std::exchange(error_, "");
  }

  WGPULimits limits_;
  WGPUDevice device_ = nullptr;
  WGPUQueue queue_ = nullptr;
  WGPUCommandEncoder encoder_ = nullptr;
  WGPUComputePassEncoder pass_ = nullptr;
  std::shared_ptr<WGPUBufferImpl> readable_;
  size_t recorded_threads_ = 0, staged_bytes_ = 0;
  std::string error_;
};

std::vector<Adapter> Find() {
  WGPUInstanceExtras extras{};
  extras.chain.sType = WGPUSType(WGPUSType_InstanceExtras);
  extras.backends = WGPUInstanceBackend_Vulkan;
  WGPUInstanceDescriptor options{};
  options.nextInChain = &extras.chain;
  WGPUInstance instance = wgpuCreateInstance(&options);
  std::vector<WGPUAdapter> adapters(wgpuInstanceEnumerateAdapters(instance, nullptr, nullptr));
  if (!adapters.empty()) wgpuInstanceEnumerateAdapters(instance, nullptr, adapters.data());

  std::vector<Adapter> found;
  std::map<std::pair<uint32_t, uint32_t>, int> alike;
  for (WGPUAdapter adapter : adapters) {
    WGPUAdapterInfo info{};
    WGPULimits limits{};
    wgpuAdapterGetInfo(adapter, &info);
    wgpuAdapterGetLimits(adapter, &limits);
    Hardware gpu = info.adapterType == WGPUAdapterType_DiscreteGPU ? kDiscrete : kIntegrated;
    Card card{info.vendorID, info.deviceID, alike[{info.vendorID, info.deviceID}]++};
    found.push_back({Text(info.device), Text(info.description),
                     info.adapterType == WGPUAdapterType_CPU ? kSoftware : gpu,
                     std::min(limits.maxComputeInvocationsPerWorkgroup,
                              limits.maxComputeWorkgroupSizeX),
                     limits.maxComputeWorkgroupStorageSize,
                     std::min<uint64_t>(limits.maxBufferSize, limits.maxStorageBufferBindingSize),
                     limits.minStorageBufferOffsetAlignment,
                     [=](int64_t held) { return FreeBytes(card, held); },
                     [=] { return new Vulkan(adapter, limits); }});
  }
  return found;
}

// The signatures, then name -> WGSL.
KernelSpecs Parse(Reader& in) {
  KernelSpecs specs = ReadSignatures(in);
  for (auto n = in.Count(); n--;) {
    std::string name = in.Text();
    specs[name].source = in.Text();
  }
  return specs;
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() { Register("webgpu", Parse, Find); }

}  // namespace mlcspec
