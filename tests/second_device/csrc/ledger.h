// Counts launches and the time inside kernels, and tells Python of each wait and each copy.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <string>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDeviceCount = 2;

inline thread_local c10::DeviceIndex current_device = 0;

// A device without an index means the current one.
inline c10::Device numbered(c10::DeviceIndex index) { return {kType, index < 0 ? current_device : index}; }

// This guards all shared containers, because autograd and the pinning thread call in from their own threads.
inline std::mutex state_mutex;

inline std::map<std::string, int64_t> launches;
inline std::atomic<int64_t> kernel_nanoseconds = 0;
inline thread_local int kernel_depth = 0;
inline thread_local std::chrono::steady_clock::time_point kernel_start;

inline void enter_kernel() {
  if (kernel_depth++ == 0) kernel_start = std::chrono::steady_clock::now();
}

inline void leave_kernel() {
  if (--kernel_depth > 0) return;
  kernel_nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - kernel_start).count();
}

// While one of these lives, time passes on the device's account and not on the host's.
struct InKernel {
  InKernel() { enter_kernel(); }
  ~InKernel() { leave_kernel(); }
};

// Call this inside a kernel. A kernel that runs within another is part of that one's launch.
inline void count_launch(const std::string& name) {
  if (kernel_depth > 1) return;
  std::lock_guard lock(state_mutex);
  launches[name]++;
}

using Observer = void (*)(const char* kind, const char* what);
inline Observer observer = nullptr;

// The values are those of `torch.cuda.set_sync_debug_mode`: 0 is silent, 1 warns and 2 raises.
inline std::atomic<int> sync_debug_mode = 0;

inline void report_wait(const std::string& what) {
  observer("wait", what.c_str());
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

}  // namespace sim
