// The kernels inside a library, as a TVM module whose functions launch them.
#pragma once

#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/reflection/registry.h>

#include <cstring>
#include <string_view>

#include "driver.h"

namespace mlcspec {

// TVM's serialization is little endian. Strings, lists and maps start with a uint64 count.
class Reader {
 public:
  explicit Reader(std::string_view data) : rest_(data) {}
  template <class T>
  T Value() {
    T value;
    std::memcpy(&value, Take(sizeof value).data(), sizeof value);
    return value;
  }
  uint64_t Count() { return Value<uint64_t>(); }
  std::string Text() { return std::string(Take(Count())); }

 private:
  std::string_view Take(size_t size) {
    TVM_FFI_CHECK(size <= rest_.size(), RuntimeError) << "its kernels are cut short";
    std::string_view head = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return head;
  }
  std::string_view rest_;
};

using KernelSpecs = std::map<std::string, KernelSpec>;

// name -> (name, parameter types, launch tags, int32 extras)
inline KernelSpecs ReadSignatures(Reader& in) {
  static const std::map<std::string, size_t Launch::*> kExtents = {
      {"blockIdx.x", &Launch::blocks},
      {"blockIdx.y", &Launch::lines},
      {"threadIdx.x", &Launch::threads}};
  KernelSpecs specs;
  for (auto n = in.Count(); n--;) {
    KernelSpec& spec = specs[in.Text()];
    spec.name = in.Text();
    for (auto i = in.Count(); i--;) {
      DLDataType type = in.Value<DLDataType>();
      spec.is_buffer.push_back(type.code == kDLOpaqueHandle);
      TVM_FFI_ICHECK(spec.is_buffer.back() || (type.code == kDLInt && type.bits == 32));
    }
    for (auto i = in.Count(); i--;) {
      std::string tag = in.Text();
      if (tag.rfind("paramWriteAccess:", 0) == 0) continue;  // it has no argument
      spec.extents.push_back(kExtents.at(tag));
    }
    for (auto i = in.Count(); i--;) in.Value<int32_t>();
  }
  return specs;
}

inline void ReplaceAll(std::string& text, const std::string& old, const std::string& with) {
  for (size_t at = 0; (at = text.find(old, at)) != text.npos; at += with.size()) {
    text.replace(at, old.size(), with);
  }
}

// Without its number in the library, a kernel that two models share is compiled once.
inline void DropNumber(KernelSpec& spec) {
  std::string plain;
  for (char letter : spec.name) {
    if (!std::isdigit(letter) && (letter != '_' || plain.back() != '_')) plain += letter;
  }
  ReplaceAll(spec.source, spec.name, plain);
  spec.name = plain;
}

class Module final : public ffi::ModuleObj {
 public:
  Module(const char* kind, Devices* devices, KernelSpecs specs)
      : kind_(kind), devices_(devices), specs_(std::move(specs)) {
    for (auto& [name, spec] : specs_) DropNumber(spec);
  }
  const char* kind() const final { return kind_; }
  int GetPropertyMask() const final { return ffi::Module::kRunnable; }

  // Host code calls kernel(parameters..., extents...).
  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    auto found = specs_.find(name);
    if (found == specs_.end()) return std::nullopt;
    auto known = std::make_shared<std::map<int, Kernel*>>();
    return ffi::Function::FromPacked(
        [devices = devices_, spec = found->second, known](ffi::PackedArgs args, ffi::Any*) {
          Launch launch;
          int next = 0;
          for (bool is_buffer : spec.is_buffer) {
            ffi::AnyView value = args[next++];
            launch.arguments.push_back({is_buffer ? value.cast<void*>() : nullptr,
                                        is_buffer ? 0 : value.cast<int32_t>()});
          }
          for (auto extent : spec.extents) launch.*extent = args[next++].cast<int64_t>();
          if (launch.blocks && launch.lines) devices->Run(spec, *known, launch);
        });
  }

 private:
  const char* kind_;
  Devices* devices_;
  KernelSpecs specs_;
};

// `kind` is TVM's name for the device.
inline void Register(const char* kind, KernelSpecs (*parse)(Reader&),
                     std::vector<Adapter> (*find)()) {
  const std::string name = kind, api = "device_api." + name, list = "mlcspec.adapters." + name,
                    loader = "ffi.Module.load_from_bytes." + name;
  if (ffi::Function::GetGlobal(list)) return;  // another cache folder's copy is already loaded
  auto* devices = new Devices(find);
  ffi::reflection::GlobalDef()
      .def(list.c_str(), [=] { return devices->Describe(); })
      .def(("mlcspec.part." + name).c_str(),
           [=](ffi::Tensor whole, ffi::Shape shape, DLDataType dtype, int64_t offset) {
             return devices->Part(whole, shape, dtype, offset);
           })
      .def(api.c_str(), [=]() -> void* { return static_cast<tvm::runtime::DeviceAPI*>(devices); })
      .def(loader.c_str(), [=](ffi::Bytes bytes) {
        Reader in({bytes.data(), bytes.size()});
        return ffi::Module(ffi::make_object<Module>(kind, devices, parse(in)));
      });
}

}  // namespace mlcspec
