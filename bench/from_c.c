/* A C caller of the library, for the benchmarks that interfaces.py builds it for. */
#include <swath/swath.h>

/* The tensors of a training step; `starts` is absent unless they are packed. */
typedef struct step {
  swath_tensor q, k, v, out, lse, d_out, d_q, d_k, d_v, starts;
  int64_t left, right, longest;
  int32_t device_type, threads;
} step;

static swath_request request_of(const step* given) {
  return (swath_request){.struct_size = sizeof(swath_request),
                         .device_type = given->device_type,
                         .q = given->q,
                         .k = given->k,
                         .v = given->v,
                         .has_window = 1,
                         .window_left = given->left,
                         .window_right = given->right,
                         .cu_seqlens_q = given->starts,
                         .cu_seqlens_kv = given->starts,
                         .max_seqlen_q = given->longest,
                         .max_seqlen_kv = given->longest,
                         .out = given->out,
                         .lse = given->lse,
                         .d_out = given->d_out,
                         .d_q = given->d_q,
                         .d_k = given->d_k,
                         .d_v = given->d_v};
}

swath_status measure_workspace(const step* given, swath_pass pass, size_t* bytes) {
  const swath_request request = request_of(given);
  return swath_workspace_bytes(&request, pass, bytes);
}

swath_status run_pass(const step* given, swath_pass pass, void* workspace, size_t bytes, void* stream) {
  const swath_request request = request_of(given);
  const swath_execution execution = {sizeof(swath_execution), stream, workspace, bytes, given->threads};
  return pass == SWATH_FORWARD ? swath_forward(&request, &execution) : swath_backward(&request, &execution);
}
