// Runs a pass on PyTorch's tensors without linking to PyTorch: views and the stream come through DLPack's table of C
// functions, and results from PyTorch's own allocator, through Python.
#include <nanobind/ndarray.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "bindings/forms.hpp"
#include "bindings/parts.hpp"
#include "bindings/request.hpp"

namespace swath::python {
namespace {

namespace dl = nb::dlpack;

// DLPackExchangeAPI, whose layout is fixed within major version 1.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* previous;
  void *allocate, *owned_from_object, *owned_to_object;
  int (*view_from_object)(void* object, dl::dltensor* view);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

swath_dtype dtype_of(dl::dtype type) {
  const auto is = [&](dl::dtype_code code, uint8_t bits) {
    return type == dl::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(dl::dtype_code::Bfloat, 16)) return SWATH_BFLOAT16;
  if (is(dl::dtype_code::Float, 16)) return SWATH_FLOAT16;
  if (is(dl::dtype_code::Float, 32)) return SWATH_FLOAT32;
  if (is(dl::dtype_code::Int, 32)) return SWATH_INT32;
  if (is(dl::dtype_code::Int, 64)) return SWATH_INT64;
  if (is(dl::dtype_code::Bool, 8)) return SWATH_BOOL;
  if (is(dl::dtype_code::Float8_E4M3FN, 8)) return SWATH_FLOAT8_E4M3;
  if (is(dl::dtype_code::Float8_E5M2, 8)) return SWATH_FLOAT8_E5M2;
  return SWATH_ABSENT;
}

swath_tensor tensor_of(const dl::dltensor& view) {
  swath_tensor tensor{static_cast<char*>(view.data) + view.byte_offset, dtype_of(view.dtype), view.ndim};
  std::copy_n(view.shape, view.ndim, tensor.shape);
  std::copy_n(view.strides, view.ndim, tensor.strides);
  return tensor;
}

// Of a contiguous float32 tensor, so that what follows it is as well aligned as an allocation.
int64_t padded_bytes(const swath_tensor& tensor) {
  constexpr int64_t kAlignment = 512;
  const int64_t bytes =
      std::reduce(tensor.shape, tensor.shape + tensor.rank, int64_t{sizeof(float)}, std::multiplies());
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// Gives a tensor the strides that leave no gaps, and keep its axes in their order in memory.
void close_gaps(swath_tensor& tensor) {
  std::array<int64_t, SWATH_MAX_RANK> given{};
  std::ranges::copy(tensor.strides, given.begin());
  for (int axis = 0; axis < tensor.rank; ++axis) {
    uint64_t stride = 1;  // may wrap, but only for a tensor that no memory holds
    for (int inner = 0; inner < tensor.rank; ++inner) {
      if (std::pair(given[inner], -inner) < std::pair(given[axis], -axis))
        stride *= std::max<int64_t>(tensor.shape[inner], 1);
    }
    tensor.strides[axis] = static_cast<int64_t>(stride);
  }
}

// What a call needs from the torch module, looked up once.
struct Torch {
  explicit Torch(const nb::module_& torch)
      : tensor(torch.attr("Tensor")),
        parameter(torch.attr("nn").attr("Parameter")),
        is_neg(tensor.attr("is_neg")),
        new_empty_strided(tensor.attr("new_empty_strided")),
        empty_like(torch.attr("empty_like")),
        empty_strided_cpu(torch.attr("_C").attr("_dynamo").attr("guards").attr("_empty_strided_cpu")),
        empty_strided_cuda(torch.attr("_C").attr("_dynamo").attr("guards").attr("_empty_strided_cuda")),
        current_gpu(nb::getattr(torch.attr("_C"), "_cuda_getDevice", nb::none())),  // not in builds without CUDA
        is_deterministic(torch.attr("_C").attr("_get_deterministic_algorithms")),
        get_num_threads(torch.attr("get_num_threads")),
        dtypes{torch.attr("uint8"),   torch.attr("bfloat16"),      torch.attr("float16"),
               torch.attr("float32"), torch.attr("int32"),         torch.attr("int64"),
               torch.attr("bool"),    torch.attr("float8_e4m3fn"), torch.attr("float8_e5m2")},
        api(static_cast<const ExchangeApi*>(
            nb::cast<nb::capsule>(tensor.attr("__dlpack_c_exchange_api__")).data("dlpack_exchange_api"))) {
    if (api->major != 1) throw nb::import_error("this PyTorch uses a version of DLPack other than 1");
  }

  nb::object tensor, parameter, is_neg, new_empty_strided, empty_like, empty_strided_cpu, empty_strided_cuda,
      current_gpu, is_deterministic, get_num_threads;
  std::array<nb::object, SWATH_FLOAT8_E5M2 + 1> dtypes;  // by swath_dtype; a tensor without one holds bytes
  const ExchangeApi* api;
};

const Torch* torch = nullptr;  // set when swath.torch is imported, and never freed

class Call {
 public:
  swath_request request = SWATH_REQUEST_INIT;
  std::size_t inputs_given = 0;  // up to the last that is not None

  explicit Call(bool dispatched) : dispatched_(dispatched) {}

  // False if the tensor has no memory of its own to hand over, as with subclasses, the meta device and lazy negation.
  // The first tensor settles the device.
  bool read(const char* name, nb::handle object, swath_tensor& tensor) {
    const bool required = &tensor == &request.q || &tensor == &request.k || &tensor == &request.v;
    if (object.is_none() && !required) return true;
    if (!object.type().is(torch->tensor) && !object.type().is(torch->parameter)) {
      if (!nb::isinstance(object, torch->tensor)) reject_type(name, object, "a torch.Tensor");
      if (!dispatched_) return false;
    }
    if (torch->is_neg(object).is(Py_True)) return false;
    dl::dltensor view;
    if (torch->api->view_from_object(object.ptr(), &view) != 0) {
      if (dispatched_) throw nb::python_error();
      PyErr_Clear();
      return false;
    }
    read_device(name, object, view.device);
    expect_rank(name, view.ndim);
    tensor = tensor_of(view);
    if (tensor.dtype == SWATH_ABSENT)
      reject_dtype(name, nb::str("{}").format(object.attr("dtype")).attr("removeprefix")("torch."));
    return true;
  }

  // Absent inputs may be left off the end.
  bool read_inputs(const nb::tuple& inputs, const nb::tuple& options, Form form = {}) {
    if (inputs.size() < 3 || inputs.size() > kInputs.size()) reject_type("inputs", inputs, "the fields of Inputs");
    read_options(request, options);
    request.seqlens_are_sums = form.has_summed_lengths();
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const auto& [name, member] = kInputs[index];
      const nb::handle input = PyTuple_GET_ITEM(inputs.ptr(), index);
      if (index >= 3 && input.is_none()) continue;
      if (!read(name, input, request.*member)) return false;
      if (index < 3) form.to_plain_input(request.*member);
      inputs_given = index + 1;
    }
    return true;
  }

  // A contiguous tensor of the type and shape that `tensor` has.
  nb::object allocate(swath_tensor& tensor) {
    std::ranges::fill(tensor.strides, 0);
    return allocate_dense(tensor);
  }

  // As empty_like. A registered operator has to match its very strides, and a broadcast axis has no place in memory.
  nb::object allocate_like(nb::handle model, swath_tensor& tensor, int32_t dtype) {
    tensor = view_of(model);
    tensor.dtype = dtype;
    if (!dispatched_ && std::count(tensor.strides, tensor.strides + tensor.rank, 0) == 0) return allocate_dense(tensor);
    return adopt(torch->empty_like(model, nb::arg("dtype") = torch->dtypes[dtype]), tensor);
  }

  // That of d_q, d_k and d_v.
  int32_t result_dtype() const {
    if (request.q.dtype != SWATH_FLOAT8_E4M3) return request.q.dtype;
    return request.result_dtype == SWATH_FLOAT16 ? SWATH_FLOAT16 : SWATH_BFLOAT16;
  }

  // PyTorch's threads, or its current stream.
  swath_execution resources() const {
    swath_execution execution = SWATH_EXECUTION_INIT;
    if (request.device_type == SWATH_CPU) {
      execution.threads = nb::cast<int32_t>(torch->get_num_threads());
    } else if (torch->api->current_stream(device_.device_type, device_.device_id, &execution.stream) != 0) {
      throw nb::python_error();
    }
    return execution;
  }

  // An lse that nobody wants shares the workspace's allocation.
  void run(swath_pass pass, bool lends_lse = false) {
    swath_execution execution = resources();
    check(swath_workspace_bytes(&request, pass, &execution.workspace_bytes));
    const int64_t lent = lends_lse ? padded_bytes(request.lse) : 0;
    swath_tensor bytes{.rank = 1, .shape = {lent + static_cast<int64_t>(execution.workspace_bytes)}};
    alignas(64) std::array<char, 8192> little;  // a CPU pass has ended when it returns
    bytes.data = little.data();
    const bool allocates = bytes.shape[0] > (request.device_type == SWATH_CPU ? std::ssize(little) : 0);
    const nb::object workspace = allocates ? allocate(bytes) : nb::object();
    if (lends_lse) request.lse.data = bytes.data;
    if (execution.workspace_bytes > 0) execution.workspace = static_cast<char*>(bytes.data) + lent;
    check([&] {
      const nb::gil_scoped_release release;
      return (pass == SWATH_FORWARD ? swath_forward : swath_backward)(&request, &execution);
    }());
  }

 private:
  static swath_tensor view_of(nb::handle object) {
    dl::dltensor view;
    if (torch->api->view_from_object(object.ptr(), &view) != 0) throw nb::python_error();
    return tensor_of(view);
  }

  static nb::object adopt(nb::object result, swath_tensor& tensor) {
    tensor = view_of(result);
    return result;
  }

  // Inductor's way to allocate passes by the argument parser and the dispatcher, which are most of the cost. But it
  // knows only the current device, and does not fill new tensors as the deterministic mode promises.
  nb::handle direct_allocator() const {
    if (torch->is_deterministic().is(Py_True)) return {};
    if (request.device_type == SWATH_CPU) return torch->empty_strided_cpu;
    if (nb::cast<int32_t>(torch->current_gpu()) != device_.device_id) return {};
    return torch->empty_strided_cuda;
  }

  nb::object allocate_dense(swath_tensor& tensor) {
    close_gaps(tensor);
    const nb::tuple shape = shape_of(tensor), strides = tuple_of({tensor.strides, tensor.strides + tensor.rank});
    const nb::handle dtype = torch->dtypes[tensor.dtype];
    return adopt(allocator_ ? allocator_(shape, strides, dtype)
                            : torch->new_empty_strided(first_, shape, strides, nb::arg("dtype") = dtype),
                 tensor);
  }

  void read_device(const char* name, nb::handle object, dl::device device) {
    const auto reject = [&](const nb::str& expected) {
      throw nb::value_error(
          nb::str("{} is on device {}; expected {}").format(name, object.attr("device"), expected).c_str());
    };
    if (first_) {
      if (device.device_type == device_.device_type && device.device_id == device_.device_id) return;
      reject(nb::str("{}, as the tensors before it").format(first_.attr("device")));
    }
    const bool cuda = device.device_type == nb::device::cuda::value;
    if (!cuda && device.device_type != nb::device::cpu::value) reject(nb::str("cpu or cuda"));
    first_ = object;
    device_ = device;
    request.device_type = cuda ? SWATH_CUDA : SWATH_CPU;
    request.device_index = device.device_id;
    allocator_ = direct_allocator();
  }

  nb::handle first_, allocator_;
  dl::device device_;
  bool dispatched_;
};

// Both passes return None if a tensor has to go through PyTorch's dispatcher, unless the call is `dispatched` already.
// The forward one gives (out, lse, max_logit, how many of the inputs the backward one needs).
nb::object forward(const nb::tuple& inputs, const nb::tuple& options, bool with_max_logit, bool dispatched, int flags,
                   bool with_lse) {
  const Form form(flags);
  Call call(dispatched);
  swath_request& request = call.request;
  if (!call.read_inputs(inputs, options, form)) return nb::none();
  check(swath_describe_results(&request));

  swath_tensor formed = form.formed_out(request.out);
  const nb::object out = call.allocate(formed);
  request.out.data = formed.data;
  const nb::object lse = with_lse ? call.allocate(request.lse) : nb::none();
  nb::object max_logit = nb::none();
  if (with_max_logit) {
    request.max_logit = {.dtype = SWATH_FLOAT32, .rank = 1, .shape = {request.lse.shape[request.lse.rank - 2]}};
    max_logit = call.allocate(request.max_logit);
  }
  call.run(SWATH_FORWARD, !with_lse);
  return nb::make_tuple(out, lse, max_logit, call.inputs_given);
}

nb::object backward(const nb::tuple& inputs, const nb::tuple& options, nb::handle out, nb::handle lse, nb::handle d_out,
                    nb::handle d_lse, nb::handle d_out_scale, bool with_d_bias, bool with_d_sinks, bool dispatched,
                    int flags) {
  const Form form(flags);
  Call call(dispatched);
  swath_request& request = call.request;
  if (!call.read_inputs(inputs, options, form) || !call.read("out", out, request.out) ||
      !call.read("lse", lse, request.lse) || !call.read("d_out", d_out, request.d_out) ||
      !call.read("d_lse", d_lse, request.d_lse) || !call.read("d_out_scale", d_out_scale, request.d_out_scale)) {
    return nb::none();
  }
  const auto gradient = [&](std::size_t input, swath_tensor& tensor, bool wanted = true) {
    const int32_t dtype = input < 3 ? call.result_dtype() : (request.*kInputs[input].member).dtype;
    return wanted ? call.allocate_like(inputs[input], tensor, dtype) : nb::none();
  };
  nb::object gradients =
      nb::make_tuple(gradient(0, request.d_q), gradient(1, request.d_k), gradient(2, request.d_v),
                     gradient(3, request.d_bias, with_d_bias), gradient(4, request.d_sinks, with_d_sinks));
  for (swath_tensor* tensor : {&request.d_q, &request.d_k, &request.d_v}) form.to_plain_input(*tensor);
  for (swath_tensor* tensor : {&request.out, &request.d_out}) form.to_plain_out(*tensor, request.v);
  call.run(SWATH_BACKWARD);
  return gradients;
}

// The library does not read the q of these inputs.
void append(const nb::tuple& inputs, const nb::tuple& options, nb::handle new_k, nb::handle new_v) {
  Call call(true);
  swath_tensor keys{}, values{};
  call.read_inputs(inputs, options);
  call.read("new_k", new_k, keys);
  call.read("new_v", new_v, values);
  const swath_execution execution = call.resources();
  const nb::gil_scoped_release release;
  check(swath_append(&call.request, &keys, &values, &execution));
}

// Each cast is its name and then the tensors of kCastFields. False where the passes would return None.
bool quantize(const nb::list& casts, nb::handle layout, bool dispatched) {
  Call call(dispatched);
  swath_quantization quantization = SWATH_QUANTIZATION_INIT;
  if (casts.size() > std::size(quantization.casts)) reject_type("casts", casts, "at most three");
  for (std::size_t index = 0; index < casts.size(); ++index) {
    const auto given = nb::cast<nb::tuple>(casts[index]);
    swath_cast& cast = quantization.casts[index];
    cast.name = nb::cast<const char*>(given[0]);
    for (std::size_t field = 0; field < kCastFields.size(); ++field) {
      const auto& [name, member] = kCastFields[field];
      if (!call.read(field == 0 ? cast.name : name, given[field + 1], cast.*member)) return false;
    }
  }
  quantization.device_type = call.request.device_type;
  quantization.device_index = call.request.device_index;
  quantization.layout = read_layout(layout);
  const swath_execution execution = call.resources();
  const nb::gil_scoped_release release;
  check(swath_quantize(&quantization, &execution));
  return true;
}

// Gives (seqlens, mask, key_range) of a padding mask; None where the passes would.
nb::object read_padding(nb::handle given, bool with_mask, bool with_key_range) {
  Call call(false);
  swath_padding padding = SWATH_PADDING_INIT;
  if (!call.read("attention_mask", given, padding.hidden)) return nb::none();
  const int64_t batch = padding.hidden.shape[0];
  padding.seqlens = {.dtype = SWATH_INT64, .rank = 1, .shape = {batch}};
  if (with_key_range)
    padding.key_range = {.dtype = SWATH_INT32, .rank = 3, .shape = {batch, padding.hidden.shape[3], 2}};
  nb::object results = nb::make_tuple(call.allocate(padding.seqlens),
                                      with_mask ? call.allocate_like(given, padding.mask, SWATH_BOOL) : nb::none(),
                                      with_key_range ? call.allocate(padding.key_range) : nb::none());
  padding.device_type = call.request.device_type;
  padding.device_index = call.request.device_index;
  const swath_execution execution = call.resources();
  const nb::gil_scoped_release release;
  check(swath_read_padding(&padding, &execution));
  return results;
}

}  // namespace

void bind_torch(nb::module_& module) {
  module.def("torch_append", append);
  module.def("torch_quantize", quantize);
  module.def("torch_read_padding", read_padding);
  module.def("load_torch", [] { torch = new Torch(nb::module_::import_("torch")); });
  module.def("torch_forward", forward);
  module.def("torch_backward", backward, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace swath::python
