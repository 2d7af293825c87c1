// What a back end provides, and the TVM DeviceAPI that is made of it.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/runtime/device_api.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace mlcspec {

namespace ffi = tvm::ffi;

struct Launch {
  struct Argument {
    void* buffer;  // null for a number
    int32_t number;
  };
  std::vector<Argument> arguments;
  size_t blocks = 1, lines = 1, threads = 1;
};

struct KernelSpec {
  std::string name, source;
  std::vector<bool> is_buffer;            // for each parameter; the others are int32
  std::vector<size_t Launch::*> extents;  // the arguments after them
};

using Kernel = std::function<void(const Launch&)>;

// One device and one in-order queue. Failures throw DeviceError, which Python shows to the user.
struct Driver {
  virtual ~Driver() = default;
  virtual void* Alloc(size_t size) = 0;
  virtual void* Part(void* buffer, size_t offset, size_t size) = 0;  // for kernels alone
  virtual void Free(void* buffer) = 0;                               // or a part
  // Both have finished with the host's memory when they return. Ranges are whole 4-byte words.
  virtual void Write(void* to, size_t offset, const void* host, size_t size) = 0;
  virtual void Read(void* from, size_t offset, void* host, size_t size) = 0;
  virtual void Sync() = 0;
  virtual Kernel Compile(const KernelSpec& spec) = 0;
};

enum Hardware { kDiscrete, kIntegrated, kSoftware };  // best first

struct Adapter {
  std::string name, driver;
  Hardware hardware;
  uint64_t max_threads, max_shared, max_buffer, alignment;
  std::function<int64_t(int64_t held)> free_bytes;  // given what this process holds
  std::function<Driver*()> open;
};

class Devices final : public tvm::runtime::DeviceAPI {
 public:
  explicit Devices(std::vector<Adapter> (*find)()) : find_(find) {}

  // The fields of base.py's Adapter, for each index.
  ffi::Array<ffi::Array<ffi::Any>> Describe() {
    std::lock_guard lock(mutex_);
    ffi::Array<ffi::Array<ffi::Any>> found;
    for (const Adapter& adapter : Adapters()) {
      found.push_back({adapter.name, adapter.driver, int{adapter.hardware},
                       int64_t(adapter.max_threads), int64_t(adapter.max_shared),
                       int64_t(adapter.max_buffer), int64_t(adapter.alignment)});
    }
    return found;
  }

  void Run(const KernelSpec& spec, std::map<int, Kernel*>& known, const Launch& launch) {
    std::lock_guard lock(mutex_);
    Kernel*& kernel = known[current_];
    Opened& device = Open(current_);
    if (!kernel) kernel = &device.kernels[spec.source];  // libraries have kernels in common
    if (!*kernel) *kernel = device.driver->Compile(spec);
    (*kernel)(launch);
  }

  ffi::Tensor Part(ffi::Tensor whole, ffi::Shape shape, DLDataType dtype, size_t offset) {
    struct Borrower {
      Devices* devices;
      ffi::Tensor whole;
      size_t offset;
      void AllocData(DLTensor* part) {
        std::lock_guard lock(devices->mutex_);
        Driver* driver = devices->Open(part->device.device_id).driver;
        part->data = driver->Part(whole.data_ptr(), offset, InQuads(ffi::GetDataSize(*part)));
      }
      void FreeData(DLTensor* part) { devices->FreeDataSpace(part->device, part->data); }
    };
    return ffi::Tensor::FromNDAlloc(Borrower{this, whole, offset}, shape, dtype, whole.device());
  }

  void SetDevice(DLDevice device) final { current_ = device.device_id; }
  void GetAttr(DLDevice device, tvm::runtime::DeviceAttrKind kind, ffi::Any* out) final {
    std::lock_guard lock(mutex_);
    if (kind != tvm::runtime::kAvailableGlobalMemory) return;
    int64_t held = 0;
    for (auto [buffer, size] : Open(device.device_id).sizes) held += size;
    *out = Adapters().at(device.device_id).free_bytes(held);
  }
  void* AllocDataSpace(DLDevice on, size_t size, size_t, DLDataType) final {
    std::lock_guard lock(mutex_);
    Opened& device = Open(on.device_id);
    void* buffer = device.driver->Alloc(InQuads(size));
    device.sizes[buffer] = size;
    return buffer;
  }
  void FreeDataSpace(DLDevice on, void* buffer) final {
    std::lock_guard lock(mutex_);
    Open(on.device_id).sizes.erase(buffer);
    Open(on.device_id).driver->Free(buffer);
  }
  void StreamSync(DLDevice on, TVMStreamHandle) final {
    std::lock_guard lock(mutex_);
    Open(on.device_id).driver->Sync();
  }

 protected:
  void CopyDataFromTo(const void* source, size_t from_offset, void* to, size_t to_offset,
                      size_t size, DLDevice from_device, DLDevice to_device, DLDataType,
                      TVMStreamHandle) final {
    std::lock_guard lock(mutex_);
    if (size == 0) return;
    void* from = const_cast<void*>(source);
    if (from_device.device_type == kDLCPU) {
      char* host = static_cast<char*>(from) + from_offset;
      Open(to_device.device_id).driver->Write(to, to_offset, host, size);
    } else {
      TVM_FFI_ICHECK(to_device.device_type == kDLCPU);
      char* host = static_cast<char*>(to) + to_offset;
      Open(from_device.device_id).driver->Read(from, from_offset, host, size);
    }
  }

 private:
  struct Opened {
    Driver* driver = nullptr;  // never freed: tensors can outlive static destructors
    std::map<void*, size_t> sizes;
    std::map<std::string, Kernel> kernels;
  };

  static size_t InQuads(size_t bytes) { return (std::max<size_t>(bytes, 1) + 15) / 16 * 16; }

  const std::vector<Adapter>& Adapters() {
    if (adapters_.empty()) {
      for (Adapter& adapter : find_()) {
        auto worse = [&](const Adapter& other) { return other.hardware > adapter.hardware; };
        adapters_.insert(std::find_if(adapters_.begin(), adapters_.end(), worse), adapter);
      }
    }
    return adapters_;
  }
  Opened& Open(int index) {
    Opened& device = opened_[index];
    if (!device.driver) device.driver = Adapters().at(index).open();
    return device;
  }

  std::vector<Adapter> (*find_)();
  std::vector<Adapter> adapters_;
  std::map<int, Opened> opened_;
  std::mutex mutex_;
  static inline thread_local int current_ = 0;
};

}  // namespace mlcspec
