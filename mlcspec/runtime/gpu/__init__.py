"""GPUs: CUDA through TVM's own runtime, OpenCL and Vulkan through the C++ back ends here."""
