// Runs any operator with the CPU's kernel, after checking its arguments as CUDA would.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <set>

#include "copies.h"
#include "generator.h"

namespace sim {

using c10::IValue;
using torch::jit::Stack;

// This replaces the tensor in a value, or each tensor in a list.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

inline c10::Device device_of(c10::ArrayRef<IValue> arguments) {
  std::optional<c10::Device> found;
  for (const IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().type() == kType) return numbered(value.toDevice().index());
    map_tensors(value, [&](const Tensor& tensor) {
      if (!found && is_on_device(tensor)) found = tensor.device();
      return tensor;
    });
    if (found) break;
  }
  return found.value_or(numbered(-1));
}

// The host needs a value from the device to return from these, usually the size of the result.
inline bool always_waits(const std::string& name) {
  static const std::set<std::string> names = {"_local_scalar_dense",
                                              "equal",
                                              "nonzero",
                                              "masked_select",
                                              "bincount",
                                              "_unique",
                                              "_unique2",
                                              "unique_dim",
                                              "unique_consecutive",
                                              "unique_dim_consecutive"};
  return names.count(name) > 0;
}

// CUDA passes a CPU tensor without dimensions to these as a number.
inline bool takes_host_scalars(const c10::OperatorHandle& op, const std::string& name) {
  static const std::set<std::string> names = {"add",         "add_",
                                              "sub",         "sub_",
                                              "mul",         "mul_",
                                              "div",         "div_",
                                              "eq",          "ne",
                                              "lt",          "le",
                                              "gt",          "ge",
                                              "where",       "index",
                                              "fill_",       "floor_divide",
                                              "remainder",   "masked_fill_",
                                              "index_fill_", "_index_put_impl_"};
  return op.hasTag(at::Tag::pointwise) || names.count(name) > 0 || name.starts_with("_foreach_") ||
         name.starts_with("_fused_");
}

// One call of an operator. It turns the arguments on the stack into the host's, and the results back.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack& stack)
      : op_(op),
        stack_(stack),
        name_(op.schema().name().substr(op.schema().name().rfind(':') + 1)),
        first_(stack.size() - op.schema().arguments().size()),
        device_(device_of(c10::ArrayRef<IValue>(stack).slice(first_))) {}

  void run() {
    c10::DeviceGuard on_device(device_);
    if (always_waits(name_) || (name_ == "repeat_interleave" && stack_.back().isNone())) {
      wait_for_device(name_);
    }
    size_t position = first_;
    for (const c10::Argument& argument : op_.schema().arguments()) to_host(argument, stack_[position++]);
    if (name_ != "_local_scalar_dense") count_launch(name_);
    compute();
    for (const auto& [tensor, view] : written_) follow_resize(tensor, view);
    for (position = first_; position < stack_.size(); position++) {
      stack_[position] =
          map_tensors(stack_[position], [&](const Tensor& result) { return to_device(result); });
    }
  }

 private:
  void to_host(const c10::Argument& argument, IValue& value) {
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (argument.name() == "generator") {
      at::Generator generator = value.isNone() ? default_generator(-1) : value.toGenerator();
      TORCH_CHECK(generator.device().type() == kType, "Expected a '", kType,
                  "' device type for generator but found '", generator.device().type(), "'");
      value = Generator::engine_of(generator);
      has_generator_ = true;
    } else {
      value = map_tensors(value, [&](const Tensor& tensor) { return checked_view(argument, tensor); });
    }
  }

  Tensor checked_view(const c10::Argument& argument, const Tensor& tensor) {
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = argument.name() == "indices" && (name_ == "index" || name_ == "_index_put_impl_");
    if (is_index && tensor.is_cpu()) {
      if (tensor.dim() > 0) {
        observer("upload", "pageable");
        wait_for_device("upload");
      }
      return tensor;
    }
    // Indexing turns a mask into the positions of its true elements.
    if (is_index && tensor.scalar_type() == at::kBool) wait_for_device("nonzero");
    bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !is_written && takes_host_scalars(op_, name_);
    TORCH_CHECK(is_number || tensor.device() == device_,
                "Expected all tensors to be on the same device, but ", name_, " got ", argument.name(),
                " on ", tensor.device(), " and other tensors on ", device_);
    if (is_written) tensor.storage().mutable_data();  // a storage that is shared until a write is copied now
    Tensor view = host_view(tensor);
    if (is_written) written_.emplace_back(tensor, view);
    return view;
  }

  void compute() {
    std::optional<LentGenerator> lent;
    if (!has_generator_ && op_.hasTag(at::Tag::nondeterministic_seeded)) lent.emplace();
    c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
  }

  // A kernel may have given its `out` argument another shape, and new memory for it.
  static void follow_resize(const Tensor& tensor, const Tensor& view) {
    if (view.storage().data() != tensor.storage().data()) {
      reallocate(tensor.storage(), view.storage().nbytes(), view.storage());
    }
    if (view.sizes() != tensor.sizes() || view.strides() != tensor.strides()) copy_geometry(view, tensor);
  }

  Tensor to_device(const Tensor& result) const {
    for (const auto& [tensor, view] : written_) {
      if (result.is_same(view)) return tensor;
    }
    return device_copy(result);
  }

  const c10::OperatorHandle& op_;
  Stack& stack_;
  const std::string name_;
  const size_t first_;
  const c10::Device device_;
  bool has_generator_ = false;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

inline void run_kernel(const c10::OperatorHandle& op, Stack* stack) {
  InKernel in_kernel;
  Call(op, *stack).run();
}

// A view or a resize reads no values, so the CPU's code serves the device's tensor as it is.
inline void run_on_metadata(const c10::OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard on_device((stack->end() - op.schema().arguments().size())->toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace sim
