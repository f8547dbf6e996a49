// From a request to a running back end. Failures are exceptions here; the C API turns them into statuses.
#pragma once

#include "api/selection.hpp"
#include "swath/swath.h"

namespace swath {

// On `gpu`, or on the request's device if there is none.
std::vector<Verdict> explain(const swath_request& request, const std::optional<Device>& gpu);
std::size_t workspace_bytes(const swath_request& request, Pass pass);
void run(const swath_request& request, Pass pass, const swath_execution& execution);
void run(const swath_quantization& quantization, const swath_execution& execution);
void run(const swath_padding& padding, const swath_execution& execution);

}  // namespace swath
