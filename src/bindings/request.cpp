#include "bindings/request.hpp"

#include <algorithm>
#include <cstring>
#include <new>
#include <string>
#include <string_view>

namespace swath::python {
namespace {

template <class... Values>
[[noreturn]] void raise(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw nb::python_error();
}

const char* read_text(const char* name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) reject_type(name, value, "a string");
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  if (std::strlen(text) != static_cast<std::size_t>(size))
    raise(PyExc_ValueError, "%s is %R; expected no NUL", name, value.ptr());
  return text;
}

double read_real(const char* name, nb::handle value) {
  const double real = PyFloat_AsDouble(value.ptr());
  if (real == -1 && PyErr_Occurred()) reject_type(name, value, "a float");
  return real;
}

bool read_flag(const char* name, nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  const double number = PyFloat_AsDouble(value.ptr());  // NumPy's bool, or 0 or 1
  if (number != 0 && number != 1) reject_type(name, value, "True or False");
  return number == 1;
}

void read_window(swath_request& request, nb::handle window) {
  if (window.is_none()) return;
  if (!(nb::isinstance<nb::tuple>(window) || nb::isinstance<nb::list>(window)) || nb::len(window) != 2) {
    reject_type("window", window, "a pair (left, right) or None");
  }
  request.has_window = 1;
  request.window_left = read_integer("window[0]", window[0], SWATH_OPEN);
  request.window_right = read_integer("window[1]", window[1], SWATH_OPEN);
}

}  // namespace

int32_t read_choice(const char* name, nb::handle value, std::initializer_list<std::string_view> choices) {
  const auto* found = std::ranges::find(choices, std::string_view(read_text(name, value)));
  if (found != choices.end()) return static_cast<int32_t>(found - choices.begin());
  std::string expected;
  for (const std::string_view choice : choices) expected.append(expected.empty() ? "'" : ", '").append(choice) += '\'';
  raise(PyExc_ValueError, "%s is %R; expected one of %s", name, value.ptr(), expected.c_str());
}

int64_t read_integer(const char* name, nb::handle value, int64_t if_none) {
  if (value.is_none()) return if_none;
  const Py_ssize_t integer = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (integer == -1 && PyErr_Occurred()) reject_type(name, value, "an integer or None");
  return integer;
}

void check(swath_status status) {
  switch (status) {
    case SWATH_OK:
      return;
    case SWATH_INVALID_VALUE:
      throw nb::value_error(swath_last_error());
    case SWATH_INVALID_TYPE:
      throw nb::type_error(swath_last_error());
    case SWATH_UNSUPPORTED:
      throw Unsupported(swath_last_error());
    case SWATH_OUT_OF_MEMORY:
      throw std::bad_alloc();
    default:
      throw std::runtime_error(swath_last_error());
  }
}

void reject_type(const char* name, nb::handle value, const char* expected) {
  PyErr_Clear();
  raise(PyExc_TypeError, "%s is %.80R, of type %s; expected %s", name, value.ptr(), Py_TYPE(value.ptr())->tp_name,
        expected);
}

void reject_dtype(const char* name, nb::handle dtype) {
  raise(PyExc_TypeError,
        "%s has type %S; expected bfloat16, float16, float32, float8_e4m3fn or float8_e5m2 for values, int32 or int64 "
        "for indices, bool for a mask",
        name, dtype.ptr());
}

void expect_rank(const char* name, std::size_t rank) {
  if (rank > SWATH_MAX_RANK)
    raise(PyExc_ValueError, "%s has %zu axes; expected at most %d", name, rank, SWATH_MAX_RANK);
}

int32_t read_layout(nb::handle layout) { return read_choice("layout", layout, {"bshd", "sbhd", "bhsd"}); }

void read_options(swath_request& request, const nb::tuple& options) {
  constexpr std::size_t kCount = 14;
  if (options.size() != kCount) reject_type("options", options, "the fields of Options");
  std::size_t position = 0;
  const auto next = [&] { return nb::handle(PyTuple_GET_ITEM(options.ptr(), position++)); };
  const auto read_optional_real = [&](const char* name, int32_t& given, double& real) {
    const nb::handle value = next();
    given = !value.is_none();
    if (given) real = read_real(name, value);
  };

  request.layout = read_layout(next());
  request.causal = read_flag("causal", next());
  read_window(request, next());
  request.diagonal = read_choice("diagonal", next(), {"bottom_right", "top_left"});
  read_optional_real("scale", request.has_scale, request.scale);
  read_optional_real("softcap", request.has_softcap, request.softcap);
  request.dropout_p = read_real("dropout_p", next());
  request.max_seqlen_q = read_integer("max_seqlen_q", next(), 0);
  request.max_seqlen_kv = read_integer("max_seqlen_kv", next(), 0);
  request.allow_nondeterminism = !read_flag("deterministic", next());
  request.batch_invariant = read_flag("batch_invariant", next());
  if (const nb::handle backend = next(); !backend.is_none()) request.backend = read_text("backend", backend);
  request.alibi_shift = read_integer("alibi_shift", next(), 0);
  if (const nb::handle type = next(); !type.is_none())
    request.result_dtype = SWATH_BFLOAT16 + read_choice("result_dtype", type, {"bfloat16", "float16"});
}

swath_tensor abstract_tensor(const char* name, nb::handle description) {
  static constexpr std::array<std::string_view, 8> kTypes{"bfloat16", "float16", "float32",       "int32",
                                                          "int64",    "bool",    "float8_e4m3fn", "float8_e5m2"};
  const nb::object dtype = description[0], shape = description[1];
  const auto* type = std::ranges::find(kTypes, std::string_view(read_text(name, dtype)));
  if (type == kTypes.end()) reject_dtype(name, dtype);
  expect_rank(name, nb::len(shape));

  swath_tensor tensor{.dtype = static_cast<int32_t>(SWATH_BFLOAT16 + (type - kTypes.begin())),
                      .rank = static_cast<int32_t>(nb::len(shape))};
  uint64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = read_integer(name, shape[axis], -1);
    tensor.strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(tensor.shape[axis], 1);
  }
  return tensor;
}

swath_request abstract_request(const nb::tuple& inputs, const nb::tuple& options) {
  swath_request request = SWATH_REQUEST_INIT;
  for (std::size_t index = 0; index < kInputs.size(); ++index) {
    const nb::object input = inputs[index];
    if (!input.is_none()) request.*kInputs[index].member = abstract_tensor(kInputs[index].name, input);
  }
  read_options(request, options);
  return request;
}

nb::tuple tuple_of(std::span<const int64_t> values) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(values)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (std::size_t index = 0; index < values.size(); ++index)
    PyTuple_SET_ITEM(tuple.ptr(), index, nb::int_(values[index]).release().ptr());
  return tuple;
}

}  // namespace swath::python
