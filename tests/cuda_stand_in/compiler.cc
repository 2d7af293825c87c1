// NVRTC and nvFatbin. Nothing is compiled yet: the "machine code" is the source, for the driver.
#include <algorithm>
#include <cstring>
#include <string>

namespace {

constexpr int kArchs[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};  // of CUDA 13.0

struct Program {
  std::string source, log;
};

struct Fatbin {
  std::string targets, source;
  std::string Image() const { return "stand-in" + targets + "\n" + source; }
};

int Add(Fatbin* fatbin, const char* kind, const char* arch, const char* source) {
  fatbin->targets += std::string(" ") + kind + "_" + arch;
  return fatbin->source = source, 0;
}

}  // namespace

#define OUTPUT(measure, copy, Handle, text)                                          \
  int measure(Handle* handle, size_t* size) { return *size = (text).size() + 1, 0; } \
  int copy(Handle* handle, char* to) { return strcpy(to, (text).c_str()), 0; }

extern "C" {

int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(kArchs), 0; }
int nvrtcGetSupportedArchs(int* archs) { return memcpy(archs, kArchs, sizeof kArchs), 0; }
int nvrtcCreateProgram(Program** program, const char* source) {
  return *program = new Program{source}, 0;
}
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }

int nvrtcCompileProgram(Program* program, int count, const char** options) {
  for (int i = 0, arch; i < count; ++i) {
    if (sscanf(options[i], "-arch=%*[a-z]_%d", &arch) != 1) continue;
    if (std::count(std::begin(kArchs), std::end(kArchs), arch)) return 0;
  }
  return program->log = "invalid value for -arch", 5;
}

OUTPUT(nvrtcGetProgramLogSize, nvrtcGetProgramLog, Program, handle->log)
OUTPUT(nvrtcGetCUBINSize, nvrtcGetCUBIN, Program, handle->source)
OUTPUT(nvrtcGetPTXSize, nvrtcGetPTX, Program, handle->source)

int nvFatbinCreate(Fatbin** fatbin) { return *fatbin = new Fatbin, 0; }
int nvFatbinDestroy(Fatbin** fatbin) { return delete *fatbin, 0; }

int nvFatbinAddCubin(Fatbin* fatbin, const char* source, size_t, const char* arch) {
  return Add(fatbin, "sm", arch, source);
}

int nvFatbinAddPTX(Fatbin* fatbin, const char* source, size_t, const char* arch) {
  return Add(fatbin, "compute", arch, source);
}

OUTPUT(nvFatbinSize, nvFatbinGet, Fatbin, handle->Image())

}  // extern "C"
