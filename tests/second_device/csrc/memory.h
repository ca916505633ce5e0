// Device memory and pinned memory, and the two ways across: a host's view of a tensor, and a device's copy.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>

#include "ledger.h"

namespace sim {

using at::Tensor;

struct Usage {
  int64_t allocated = 0;
  int64_t peak = 0;
};
inline std::array<Usage, kDeviceCount> usage;

struct HostBackedAllocator : at::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

class DeviceAllocator : public HostBackedAllocator {
 public:
  at::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, numbered(-1)};
    InKernel in_kernel;
    // The block's record lies before its data. As on CUDA, the address alone then frees it, which
    // copy-on-write needs.
    auto* block =
        new (c10::alloc_cpu(sizeof(Block) + bytes)) Block{static_cast<int64_t>(bytes), current_device};
    // These bits are a NaN in every floating-point type, so a read of unwritten memory shows in the result.
    std::memset(static_cast<void*>(block + 1), 0xFF, bytes);
    account(block->device, block->bytes);
    return {block + 1, block + 1, &release, numbered(-1)};
  }

 private:
  struct alignas(64) Block {
    int64_t bytes;
    c10::DeviceIndex device;
  };

  static void account(c10::DeviceIndex device, int64_t bytes) {
    std::lock_guard lock(state_mutex);
    usage[device].allocated += bytes;
    usage[device].peak = std::max(usage[device].peak, usage[device].allocated);
  }

  static void release(void* data) {
    InKernel in_kernel;
    auto* block = static_cast<Block*>(data) - 1;
    account(block->device, -block->bytes);
    c10::free_cpu(block);
  }
};
inline DeviceAllocator device_allocator;

// This maps the start of each pinned block to its end. It is never destroyed, since tensors outlive statics.
inline auto& pinned_blocks = *new std::map<const char*, const char*>;

class PinnedAllocator : public HostBackedAllocator {
 public:
  at::DataPtr allocate(size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1);
    auto* data = static_cast<char*>(c10::alloc_cpu(bytes));
    std::lock_guard lock(state_mutex);
    pinned_blocks[data] = data + bytes;
    return {data, data, &release, c10::kCPU};
  }

 private:
  static void release(void* data) {
    std::lock_guard lock(state_mutex);
    pinned_blocks.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }
};
inline PinnedAllocator pinned_allocator;

inline bool is_pinned(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  std::lock_guard lock(state_mutex);
  auto next = pinned_blocks.upper_bound(address);
  return next != pinned_blocks.begin() && address < std::prev(next)->second;
}

inline bool is_on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == kType; }

inline void copy_geometry(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline Tensor tensor_like(const Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  c10::DispatchKeySet keys(key);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  copy_geometry(model, tensor);
  tensor._set_neg(model.is_neg());
  tensor._set_conj(model.is_conj());
  return tensor;
}

// The result is a CPU tensor over the same bytes, which it keeps alive.
inline Tensor host_view(const Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  auto* owner = new c10::Storage(tensor.storage());
  auto release = [](void* context) { delete static_cast<c10::Storage*>(context); };
  at::DataPtr data(const_cast<void*>(owner->data()), owner, release, c10::kCPU);
  c10::Storage storage({}, owner->nbytes(), std::move(data), c10::GetCPUAllocator(), /*resizable=*/true);
  return tensor_like(tensor, std::move(storage), c10::DispatchKey::CPU);
}

// The storage gets a new block on its own device, which begins with the bytes of `contents`.
inline void reallocate(const c10::Storage& storage, size_t bytes, const c10::Storage& contents) {
  c10::DeviceGuard guard(storage.device());
  at::DataPtr block = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, contents.nbytes())) std::memcpy(block.get(), contents.data(), kept);
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(bytes);
}

// The result is on the current device, and has the strides of the CPU tensor.
inline Tensor device_copy(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  c10::Storage storage({}, 0, &device_allocator, /*resizable=*/true);
  reallocate(storage, tensor.storage().nbytes(), tensor.storage());
  return tensor_like(tensor, std::move(storage), c10::DispatchKey::PrivateUse1);
}

inline Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                    std::optional<c10::Device> device, std::optional<bool>,
                    std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                            std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                            std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys,
                                           c10::dtype_or_default(dtype));
}

}  // namespace sim
