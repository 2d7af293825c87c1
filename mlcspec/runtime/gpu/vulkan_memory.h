// wgpu does not tell how much memory a device has, so this asks Vulkan. It needs no headers.
#pragma once

#include <algorithm>
#include <cstdint>

struct VkInstanceCreateInfo {
  uint32_t type = 1;
  const void* unused[7]{};
};
struct alignas(8) VkPhysicalDeviceProperties {
  uint32_t api_version, driver_version, vendor, device;
  char unused[1024];
};
struct VkPhysicalDeviceMemoryProperties {
  uint32_t type_count, types[32][2], heap_count;
  struct {
    uint64_t size;
    uint32_t flags;
  } heaps[16];
};

extern "C" {
int vkCreateInstance(const VkInstanceCreateInfo*, const void*, void**);
int vkEnumeratePhysicalDevices(void*, uint32_t*, void**);
void vkGetPhysicalDeviceProperties(void*, VkPhysicalDeviceProperties*);
void vkGetPhysicalDeviceMemoryProperties(void*, VkPhysicalDeviceMemoryProperties*);
void vkDestroyInstance(void*, const void*);
}

namespace mlcspec {

// The largest heap on the device itself.
inline uint64_t DeviceMemory(uint32_t vendor, uint32_t device) {
  constexpr uint32_t kDeviceLocal = 1;
  VkInstanceCreateInfo options;
  void *instance, *devices[64];
  uint32_t count = 64;
  uint64_t largest = 0;
  if (vkCreateInstance(&options, nullptr, &instance) != 0) return 0;
  if (vkEnumeratePhysicalDevices(instance, &count, devices) < 0) count = 0;
  for (uint32_t i = 0; i < count; ++i) {
    VkPhysicalDeviceProperties identity;
    VkPhysicalDeviceMemoryProperties memory{};
    vkGetPhysicalDeviceProperties(devices[i], &identity);
    if (identity.vendor != vendor || identity.device != device) continue;
    vkGetPhysicalDeviceMemoryProperties(devices[i], &memory);
    for (const auto& heap : memory.heaps) {
      if (heap.flags & kDeviceLocal) largest = std::max(largest, heap.size);
    }
  }
  vkDestroyInstance(instance, nullptr);
  return largest;
}

}  // namespace mlcspec
