// Copies to, from and between the devices, which wait where CUDA's do.
#pragma once

#include <vector>

#include "memory.h"

namespace sim {

// The bytes of a download stay here until the host has waited for them.
struct Download {
  Tensor target;
  std::string bytes;
};
inline auto& downloads = *new std::vector<Download>;

inline void deliver_downloads() {
  std::vector<Download> arrived;
  {
    std::lock_guard lock(state_mutex);
    arrived.swap(downloads);
  }
  for (const auto& [target, bytes] : arrived) std::memcpy(target.data_ptr(), bytes.data(), bytes.size());
}

inline void wait_for_device(const std::string& what) {
  deliver_downloads();
  report_wait(what);
}

inline void hold_back(const Tensor& target) {
  if (!target.is_non_overlapping_and_dense()) return;
  auto* data = static_cast<char*>(target.data_ptr());
  std::lock_guard lock(state_mutex);
  downloads.push_back({target, std::string(data, target.nbytes())});
  std::memset(data, 0xFF, target.nbytes());
}

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  InKernel in_kernel;
  {
    c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    target.storage().mutable_data();
    host_view(target).copy_(host_view(source));
  }
  if (target.numel() == 0) return target;
  if (is_on_device(source) && is_on_device(target)) {
    count_launch("copy_");
  } else if (is_on_device(target)) {
    observer("upload", is_pinned(source.const_data_ptr()) ? "pinned" : "pageable");
    if (!non_blocking) wait_for_device("upload");
  } else if (non_blocking && is_pinned(target.const_data_ptr())) {
    hold_back(target);
  } else {
    wait_for_device("download");
  }
  return target;
}

}  // namespace sim
