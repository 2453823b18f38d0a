// A second device for tests. Its memory is the host's, and the CPU's kernels do its work.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace pretend {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const c10::Device ONLY(TYPE, 0);

class Memory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* start = c10::alloc_cpu(bytes);
    return c10::DataPtr(start, start, c10::free_cpu, ONLY);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

// One device with one stream, on which work is never queued.
class Context final : public c10::impl::NoOpDeviceGuardImpl<TYPE> {
 public:
  c10::Device getDevice() const override { return ONLY; }
  c10::Device exchangeDevice(c10::Device) const override { return ONLY; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, ONLY); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(ONLY); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(const c10::DeviceIndex) const override {}
};

class Presence final : public at::PrivateUse1HooksInterface {
 public:
  Presence() { at::RegisterPrivateUse1HooksInterface(this); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

Memory memory;
Presence presence;
REGISTER_ALLOCATOR(TYPE, &memory);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Context);

const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

// The same bytes, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Tensor seen = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::dtype(tensor.scalar_type()));
  seen._set_neg(tensor.is_neg());
  seen._set_conj(tensor.is_conj());
  return seen;
}

Tensor transfer(const Tensor& from, const Tensor& to, bool /*non_blocking*/) {
  if (to.numel() > 0) on_host(to).copy_(on_host(from));
  return to;
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { at::native::cpu_fallback(op, stack); }

const Tensor& resized(const Tensor& tensor, IntArrayRef size, optional<at::MemoryFormat> format) {
  return at::native::resize_(tensor, size, format);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, ops) {
  using Dtype = optional<at::ScalarType>;
  ops.impl("empty.memory_format", +[](IntArrayRef size, Dtype dtype, optional<at::Layout>, optional<at::Device>,
                                     optional<bool>, optional<at::MemoryFormat> format) -> Tensor {
    return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
  });
  ops.impl("empty_strided", +[](IntArrayRef size, IntArrayRef stride, Dtype dtype, optional<at::Layout>,
                               optional<at::Device>, optional<bool>) -> Tensor {
    return at::detail::empty_strided_generic(size, stride, &memory, KEYS, c10::dtype_or_default(dtype));
  });
  ops.impl("resize_", resized);
  ops.impl("_copy_from", transfer);
  ops.impl("_copy_from_and_resize", +[](const Tensor& from, const Tensor& to) {
    return transfer(from, from.sizes() == to.sizes() ? to : resized(to, from.sizes(), {}), false);
  });
  ops.impl("_local_scalar_dense", +[](const Tensor& tensor) { return on_host(tensor).item(); });
  ops.impl("_has_compatible_shallow_copy_type", +[](const Tensor&, const Tensor&) { return true; });

  // A view must share its memory, so it cannot go by way of a copy on the CPU.
  ops.impl("view", at::native::view);
  ops.impl("view_as_complex", at::native::view_as_complex);
  ops.impl("view_as_real", at::native::view_as_real);
  ops.impl("_reshape_alias", at::native::_reshape_alias);
  ops.impl("as_strided", at::native::as_strided_tensorimpl);
  ops.impl("unfold", +[](const Tensor& tensor, int64_t dim, int64_t size, int64_t step) {
    return at::native::unfold(tensor, dim, size, step);
  });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, rest) { rest.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>()); }

// Autocast as on CUDA, whose lists differ from the CPU's.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  using namespace at::autocast;
#define IN_16_BITS(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
  AT_FORALL_LOWER_PRECISION_FP(IN_16_BITS)
#define IN_32_BITS(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
  AT_FORALL_FP32(IN_32_BITS)
#define IN_32_BITS_UNLESS_TOLD(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
  AT_FORALL_FP32_SET_OPT_DTYPE(IN_32_BITS_UNLESS_TOLD)
#define IN_THE_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_PROMOTE(IN_THE_WIDEST)
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, rest) { rest.fallback(torch::CppFunction::makeFallthrough()); }

}  // namespace pretend
