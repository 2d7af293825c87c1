// Preloaded, it counts submits, and plays a driver with a memory budget on one that may have none.
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

extern "C" {

int submits;
void* wgpu;              // the real library's handle
uint64_t budget, usage;  // of each heap. With no budget, the extension is not offered

void wgpuQueueSubmit(void* queue, size_t count, const void* commands) {
  ++submits;
  reinterpret_cast<decltype(&wgpuQueueSubmit)>(dlsym(wgpu, __func__))(queue, count, commands);
}

int vkEnumerateDeviceExtensionProperties(void*, const char*, uint32_t* count, char* first_name) {
  *count = budget != 0;
  if (first_name && budget) strcpy(first_name, "VK_EXT_memory_budget");
  return 0;
}

struct Chained {
  uint32_t type;
  Chained* next;
  uint64_t budgets[16], usages[16];  // of VkPhysicalDeviceMemoryBudgetPropertiesEXT
};

void vkGetPhysicalDeviceMemoryProperties2(void* device, Chained* memory) {
  void* real = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), __func__);
  reinterpret_cast<decltype(&vkGetPhysicalDeviceMemoryProperties2)>(real)(device, memory);
  if (!memory->next || memory->next->type != 1000237000) return;
  for (int heap = 0; heap < 16; ++heap) {
    memory->next->budgets[heap] = budget, memory->next->usages[heap] = usage;
  }
}
}
