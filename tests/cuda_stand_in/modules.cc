// The driver's modules and launches. A kernel is compiled when it is first asked for.
#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "driver.h"

using namespace stand_in;

struct CUmod_st {
  std::string path;  // of the source
  int arch;
  std::map<std::string, std::shared_ptr<CUfunc_st>> functions;
};

namespace {

constexpr SharedArray kNoArrays{};
constexpr Kernel kIdle{nullptr, nullptr, &kNoArrays};

const Kernel* Compile(const CUmod_st& module, const std::string& name) {
  if (getenv("CUDA_STAND_IN_IDLE")) return &kIdle;
  auto command = TRANSLATE " '" + module.path + "' " + name + " " + std::to_string(module.arch);
  char path[4096] = {};
  FILE* output = popen(command.c_str(), "re");
  bool printed = fread(path, 1, sizeof path - 1, output);
  pclose(output);
  void* library = printed ? dlopen(path, RTLD_NOW) : nullptr;
  return library ? static_cast<const Kernel*>(dlsym(library, "kernel")) : nullptr;
}

CUresult CheckLimits(const Launch& launch) {
  const auto& [function, grid, block, dynamic_shared, values, memory] = launch;
  auto refuse = [name = function->name.c_str()](const char* what, Dim size) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "%s has %s: (%u, %u, %u)", name, what, size.x, size.y,
                  size.z);
  };
  auto within = [](Dim size, Dim most) {  // zero wraps round
    return size.x - 1 < most.x && size.y - 1 < most.y && size.z - 1 < most.z;
  };
  if (!within(grid, {INT32_MAX, 65535, 65535})) return refuse("an impossible grid", grid);
  unsigned threads = block.x * block.y * block.z;
  if (!within(block, {1024, 1024, 64}) || threads > 1024)
    return refuse("an impossible block", block);
  if (threads > function->kernel->launch_bound) return refuse("a block over its bounds", block);
  if (dynamic_shared > function->most_dynamic_shared) {
    return Refuse(CUDA_ERROR_INVALID_VALUE,
                  "%s asks for %zu bytes of shared memory, and may have %zu",
                  function->name.c_str(), dynamic_shared, function->most_dynamic_shared);
  }
  return CUDA_SUCCESS;
}

}  // namespace

// The image is nvcc.py's: "stand-in", its targets, a line break and the source.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER();
  auto* text = static_cast<const char*>(image);
  if (strncmp(text, "stand-in", 8)) {
    return Refuse(CUDA_ERROR_INVALID_IMAGE, "this library was compiled for a real card");
  }
  int machine_code = 0, portable = 0, arch, read;
  char kind[8];
  for (text += 8; *text == ' ' && sscanf(text, " %7[a-z]_%d%n", kind, &arch, &read) == 2;
       text += read) {
    if (arch > current->arch) continue;
    if (!strcmp(kind, "compute"))
      portable = std::max(portable, arch);
    else if (arch / 10 == current->arch / 10)
      machine_code = std::max(machine_code, arch);
  }
  if (!machine_code && !portable) {
    return Refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "this library has no code for sm_%d",
                  current->arch);
  }
  auto path = FOLDER "/kernels/" + std::to_string(std::hash<std::string_view>{}(text)) + ".cu";
  auto partial = path + std::to_string(getpid());
  FILE* file = fopen(partial.c_str(), "we");
  if (!file || fputs(text, file) < 0 || fclose(file) || rename(partial.c_str(), path.c_str())) {
    return Refuse(CUDA_ERROR_UNKNOWN, "cannot write %s", path.c_str());
  }
  return *module = new CUmod_st{path, machine_code ? machine_code : portable}, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER();
  return delete module, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER();
  if (!module->functions.count(name)) {
    const Kernel* kernel = Compile(*module, name);
    if (!kernel) return Refuse(CUDA_ERROR_NOT_FOUND, "%s of %s", name, module->path.c_str());
    Size shared = 0;
    for (auto* array = kernel->shared; array->name; ++array) {
      shared += -shared % array->alignment + array->bytes;
    }
    if (shared > kUsualShared) {
      return Refuse(CUDA_ERROR_INVALID_IMAGE, "%s has %zu bytes of static shared memory", name,
                    shared);
    }
    module->functions[name] = std::make_shared<CUfunc_st>(name, kernel, shared);
  }
  return *function = module->functions[name].get(), CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int bytes) {
  ENTER();
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return Refuse(CUDA_ERROR_NOT_SUPPORTED, "modules.cc lacks attribute %d", attribute);
  }
  if (function->static_shared + bytes > current->MostShared()) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "the card has %zu bytes of shared memory for a block",
                  current->MostShared());
  }
  return function->most_dynamic_shared = bytes, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  ENTER();
  if (function->kernel == &kIdle) return CUDA_SUCCESS;
  if (config->numAttrs)
    return Refuse(CUDA_ERROR_NOT_SUPPORTED, "modules.cc lacks launch attributes");
  Launch launch{function,
                {config->gridDimX, config->gridDimY, config->gridDimZ},
                {config->blockDimX, config->blockDimY, config->blockDimZ},
                config->sharedMemBytes};
  TRY(CheckLimits(launch));
  for (auto* parameter = function->kernel->parameters; parameter->name; ++parameter) {
    uint64_t& value = launch.values.emplace_back();
    memcpy(&value, *arguments++, parameter->bytes);
    launch.memory.push_back(parameter->is_pointer ? Holder(reinterpret_cast<void*>(value))
                                                  : nullptr);
  }
  auto run = [launch, loaded = function->weak_from_this(), name = function->name](bool early) {
    bool freed = loaded.expired();
    for (const auto& held : launch.memory) freed |= held && held->freed;
    if (!freed) return Run(launch, early);
    current->fault =
        Refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "%s uses freed memory or code", name.c_str());
  };
  return Submit(config->hStream, {true, run});
}
