// wgpu does not tell how much memory a device has free, so this asks Vulkan. It needs no headers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

struct VkApplicationInfo {
  uint32_t type = 0;
  const void* unused[4]{};
  uint32_t engine_version = 0, api_version = 1 << 22 | 1 << 12;  // 1.1
};
struct VkInstanceCreateInfo {
  uint32_t type = 1;
  const void* next = nullptr;
  uint32_t flags = 0;
  const VkApplicationInfo* application = nullptr;
  const void* unused[4]{};
};
struct alignas(8) VkPhysicalDeviceProperties {
  uint32_t api_version, driver_version, vendor, device;
  char unused[1024];
};
struct VkExtensionProperties {
  char name[256];
  uint32_t version;
};
struct VkPhysicalDeviceMemoryBudgetPropertiesEXT {
  uint32_t type = 1000237000;
  void* next = nullptr;
  uint64_t budget[16]{}, usage[16]{};
};
struct VkPhysicalDeviceMemoryProperties2 {
  uint32_t type = 1000059006;
  void* next = nullptr;
  uint32_t type_count = 0, types[32][2]{}, heap_count = 0;
  struct {
    uint64_t size;
    uint32_t flags;
  } heaps[16]{};
};

extern "C" {
int vkCreateInstance(const VkInstanceCreateInfo*, const void*, void**);
int vkEnumeratePhysicalDevices(void*, uint32_t*, void**);
int vkEnumerateDeviceExtensionProperties(void*, const char*, uint32_t*, VkExtensionProperties*);
void vkGetPhysicalDeviceProperties(void*, VkPhysicalDeviceProperties*);
void vkGetPhysicalDeviceMemoryProperties2(void*, VkPhysicalDeviceMemoryProperties2*);
void vkDestroyInstance(void*, const void*);
}

namespace mlcspec {

struct Card {
  uint32_t vendor, model;
  int earlier_alike;  // wgpu lists cards of one model in Vulkan's order
};

inline bool TellsBudget(void* device) {
  uint32_t count = 0;
  vkEnumerateDeviceExtensionProperties(device, nullptr, &count, nullptr);
  std::vector<VkExtensionProperties> extensions(count);
  vkEnumerateDeviceExtensionProperties(device, nullptr, &count, extensions.data());
  return std::any_of(extensions.begin(), extensions.end(), [](const auto& extension) {
    return std::string_view(extension.name) == "VK_EXT_memory_budget";
  });
}

// In the largest heap on the device itself. Only a budget leaves out what other programs hold.
inline int64_t FreeInHeap(void* device, int64_t held) {
  constexpr uint32_t kDeviceLocal = 1;
  VkPhysicalDeviceMemoryBudgetPropertiesEXT now;
  VkPhysicalDeviceMemoryProperties2 memory;
  if (TellsBudget(device)) memory.next = &now;
  vkGetPhysicalDeviceMemoryProperties2(device, &memory);
  auto local_size = [&](int i) {
    return memory.heaps[i].flags & kDeviceLocal ? int64_t(memory.heaps[i].size) : 0;
  };
  int heap = 0;
  for (uint32_t i = 1; i < memory.heap_count; ++i) {
    if (local_size(i) > local_size(heap)) heap = i;
  }
  int64_t free = local_size(heap) - held;
  if (memory.next) free = std::min(free, int64_t(now.budget[heap] - now.usage[heap]));
  return std::max<int64_t>(free, 0);
}

inline int64_t FreeBytes(Card card, int64_t held) {
  VkApplicationInfo application;
  VkInstanceCreateInfo options;
  options.application = &application;
  void *instance, *devices[64];
  uint32_t count = 64;
  int64_t free = 0;
  if (vkCreateInstance(&options, nullptr, &instance) != 0) return 0;
  if (vkEnumeratePhysicalDevices(instance, &count, devices) < 0) count = 0;
  for (uint32_t i = 0; i < count; ++i) {
    VkPhysicalDeviceProperties identity;
    vkGetPhysicalDeviceProperties(devices[i], &identity);
    bool alike = identity.vendor == card.vendor && identity.device == card.model;
    if (alike && card.earlier_alike-- == 0) free = FreeInHeap(devices[i], held);
  }
  vkDestroyInstance(instance, nullptr);
  return free;
}

}  // namespace mlcspec
