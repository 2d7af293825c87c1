// Copies a CUDA source module with machine code in the source's place. TVM can make such a
// module only where NVIDIA's driver is installed.
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/reflection/registry.h>

#include <string>

namespace {

namespace ffi = tvm::ffi;

class Serialized final : public ffi::ModuleObj {
 public:
  explicit Serialized(std::string bytes) : bytes_(std::move(bytes)) {}
  const char* kind() const final { return "cuda"; }
  int GetPropertyMask() const final { return ffi::Module::kBinarySerializable; }
  ffi::Optional<ffi::Function> GetFunction(const ffi::String&) final { return std::nullopt; }
  ffi::Bytes SaveToBytes() const final { return bytes_; }

 private:
  std::string bytes_;
};

std::string Counted(const std::string& text) {
  uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + text;
}

// A module is saved as its format, its kernels' signatures and its code.
ffi::Module WithMachineCode(ffi::Module module, ffi::Bytes fatbin) {
  const std::string old = module->SaveToBytes();
  const std::string head = Counted("cuda"), tail = Counted(module->InspectSource("cuda"));
  TVM_FFI_ICHECK(old.rfind(head, 0) == 0 && old.rfind(tail) == old.size() - tail.size());
  std::string signatures = old.substr(head.size(), old.size() - head.size() - tail.size());
  return ffi::Module(ffi::make_object<Serialized>(Counted("fatbin") + signatures + Counted(fatbin)));
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  const char* name = "mlcspec.cuda_module";  // another cache folder's copy may be loaded already
  if (!ffi::Function::GetGlobal(name)) ffi::reflection::GlobalDef().def(name, WithMachineCode);
}
