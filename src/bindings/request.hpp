// What the front ends share: a request read from Python values, and statuses raised as Python exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <span>
#include <stdexcept>
#include <string_view>

#include "swath/swath.h"

namespace swath::python {

namespace nb = nanobind;

struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(swath_status status);
[[noreturn]] void reject_type(const char* name, nb::handle value, const char* expected);

// The position of the value among the choices, which is its value in the C API.
int32_t read_choice(const char* name, nb::handle value, std::initializer_list<std::string_view> choices);
// Integers too wide for 64 bits are clipped, which keeps their meaning as bounds.
int64_t read_integer(const char* name, nb::handle value, int64_t if_none);

struct TensorField {
  const char* name;
  swath_tensor swath_request::* member;
};

// In the order of swath._request.Inputs.
inline constexpr auto kInputs = std::to_array<TensorField>({
    {"q", &swath_request::q},
    {"k", &swath_request::k},
    {"v", &swath_request::v},
    {"bias", &swath_request::bias},
    {"sinks", &swath_request::sinks},
    {"mask", &swath_request::mask},
    {"key_range", &swath_request::key_range},
    {"alibi_slopes", &swath_request::alibi_slopes},
    {"cu_seqlens_q", &swath_request::cu_seqlens_q},
    {"cu_seqlens_kv", &swath_request::cu_seqlens_kv},
    {"seqlens_q", &swath_request::seqlens_q},
    {"seqlens_kv", &swath_request::seqlens_kv},
    {"page_table", &swath_request::page_table},
    {"dropout_seed", &swath_request::dropout_seed},
    {"q_scale", &swath_request::q_scale},
    {"k_scale", &swath_request::k_scale},
    {"v_scale", &swath_request::v_scale},
});

// The tensors of a swath_cast, in its order.
struct CastField {
  const char* name;
  swath_tensor swath_cast::* member;
};
inline constexpr auto kCastFields = std::to_array<CastField>({
    {"values", &swath_cast::values},
    {"cu_seqlens", &swath_cast::cu_seqlens},
    {"seqlens", &swath_cast::seqlens},
    {"given_scale", &swath_cast::given_scale},
    {"expected_amax", &swath_cast::expected_amax},
    {"stored", &swath_cast::stored},
    {"rounded", &swath_cast::rounded},
    {"scale", &swath_cast::scale},
    {"amax", &swath_cast::amax},
});

int32_t read_layout(nb::handle layout);
// Takes the fields of swath._request.Options, which have to outlive the request.
void read_options(swath_request& request, const nb::tuple& options);

[[noreturn]] void reject_dtype(const char* name, nb::handle dtype);
void expect_rank(const char* name, std::size_t rank);

// A contiguous tensor without data, from (name of type, shape).
swath_tensor abstract_tensor(const char* name, nb::handle description);
// A request without data. Each input is None or such a description.
swath_request abstract_request(const nb::tuple& inputs, const nb::tuple& options);

nb::tuple tuple_of(std::span<const int64_t> values);
inline nb::tuple shape_of(const swath_tensor& tensor) { return tuple_of({tensor.shape, tensor.shape + tensor.rank}); }

}  // namespace swath::python
