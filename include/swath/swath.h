/* Swath's C API. Thread-safe; it never aborts, throws, waits for the device or allocates device memory. */
#ifndef SWATH_SWATH_H
#define SWATH_SWATH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SWATH_API __attribute__((visibility("default")))
#define SWATH_MAX_RANK 4
#define SWATH_OPEN (-1) /* an end of the window that has no bound */

typedef enum swath_status {
  SWATH_OK = 0,
  SWATH_INVALID_VALUE = 1, /* an argument has a wrong value or shape */
  SWATH_INVALID_TYPE = 2,  /* a tensor has a wrong element type */
  SWATH_UNSUPPORTED = 3,   /* the problem is valid, but no permitted back end takes it */
  SWATH_OUT_OF_MEMORY = 4,
  SWATH_RUNTIME_ERROR = 5 /* the driver, the compiler or the system failed */
} swath_status;

typedef enum swath_dtype {
  SWATH_ABSENT = 0, /* the tensor is not given */
  SWATH_BFLOAT16 = 1,
  SWATH_FLOAT16 = 2,
  SWATH_FLOAT32 = 3,
  SWATH_INT32 = 4,
  SWATH_INT64 = 5,
  SWATH_BOOL = 6,        /* one byte */
  SWATH_FLOAT8_E4M3 = 7, /* without infinities: the largest is 448 */
  SWATH_FLOAT8_E5M2 = 8
} swath_dtype;

typedef enum swath_device_type { SWATH_CPU = 0, SWATH_CUDA = 1 } swath_device_type;
typedef enum swath_layout { SWATH_BSHD = 0, SWATH_SBHD = 1, SWATH_BHSD = 2 } swath_layout;
typedef enum swath_diagonal { SWATH_BOTTOM_RIGHT = 0, SWATH_TOP_LEFT = 1 } swath_diagonal;
typedef enum swath_pass { SWATH_FORWARD = 0, SWATH_BACKWARD = 1 } swath_pass;

/* Any strided view. All zeros means "not given". */
typedef struct swath_tensor {
  void* data;
  int32_t dtype; /* swath_dtype */
  int32_t rank;
  int64_t shape[SWATH_MAX_RANK];
  int64_t strides[SWATH_MAX_RANK]; /* in elements; not negative */
} swath_tensor;

/* One attention problem and its tensors, for both passes. Start from SWATH_REQUEST_INIT: zero is every field's
   default. Fields are only ever appended; those past `struct_size` take their defaults. */
typedef struct swath_request {
  size_t struct_size;
  int32_t device_type; /* swath_device_type; all tensors live there */
  int32_t device_index;

  swath_tensor q, k, v; /* 4-D in the order of `layout`, or packed as [token, head, dim] */
  int32_t layout;       /* swath_layout */

  int32_t causal;                    /* sets the window's right end to 0 */
  int32_t diagonal;                  /* swath_diagonal */
  int32_t has_window;                /* whether the next two count */
  int64_t window_left, window_right; /* inclusive, or SWATH_OPEN */
  int32_t has_scale;                 /* otherwise 1 / sqrt(head size of q) */
  int32_t has_softcap;
  double scale, softcap;
  double dropout_p;

  swath_tensor cu_seqlens_q, cu_seqlens_kv; /* [batch + 1] starts of packed sequences */
  swath_tensor seqlens_q, seqlens_kv;       /* [batch] true lengths */
  int64_t max_seqlen_q, max_seqlen_kv;      /* optional upper bounds; 0 for none */
  swath_tensor page_table;                  /* [batch, pages]; k and v are then [page, page size, head, dim] */

  swath_tensor bias, mask;   /* broadcast to [batch, head, query, key]; a true mask element is visible */
  swath_tensor key_range;    /* [batch or 1, query, 2], packed [token, 2] */
  swath_tensor alibi_slopes; /* [head] or [batch, head] */
  swath_tensor sinks;        /* [head] */
  swath_tensor dropout_seed; /* one int64, needed where dropout_p > 0 */

  int32_t allow_nondeterminism;
  int32_t batch_invariant;
  const char* backend; /* a back end's name, or NULL to choose */

  /* Written by the forward pass; the backward pass reads `out` and `lse`. */
  swath_tensor out;       /* like q, with v's head size */
  swath_tensor lse;       /* float32 [batch, head, query], packed [head, token] */
  swath_tensor row_max;   /* optional, like lse: each row's largest visible logit */
  swath_tensor max_logit; /* optional, float32 [head] */

  /* The backward pass alone. */
  swath_tensor d_out;
  swath_tensor d_lse; /* optional, like lse */
  swath_tensor d_q, d_k, d_v;
  swath_tensor d_bias, d_sinks; /* optional, like bias and sinks */

  int64_t alibi_shift; /* ALiBi counts from a diagonal this many keys to the right of the window's */

  /* FP8: q, k and v are all E4M3, and d_out is E5M2 or E4M3. A true value is the stored one times its scale. Scales are
     float32, positive and finite, and broadcast to [batch, head]; those of k and v count key heads. */
  swath_tensor q_scale, k_scale, v_scale, d_out_scale;
  int32_t result_dtype; /* of out, d_q, d_k and d_v: SWATH_BFLOAT16, which is the default, or SWATH_FLOAT16 */
  /* Optional results of their passes, as swath_cast's `amax`. Each costs one more read of its tensor. */
  swath_tensor out_amax, d_q_amax, d_k_amax, d_v_amax;

  /* `seqlens_q` and `seqlens_kv`, where given, are [batch + 1] running sums of the true lengths, as other libraries
     hold them. Not with the amaxes above, nor over several ranks. */
  int32_t seqlens_are_sums;
} swath_request;

#define SWATH_REQUEST_INIT {.struct_size = sizeof(swath_request)}

/* The caller's resources for one pass. */
typedef struct swath_execution {
  size_t struct_size;
  void* stream;    /* a CUDA stream */
  void* workspace; /* on the request's device, aligned to 16 bytes; its contents do not matter */
  size_t workspace_bytes;
  int32_t threads; /* on the CPU; 0 for one a core */
} swath_execution;

#define SWATH_EXECUTION_INIT {.struct_size = sizeof(swath_execution)}

/* A GPU that need not be present. */
typedef struct swath_gpu {
  size_t struct_size;
  int32_t sm; /* compute capability, such as 90 */
  int32_t multiprocessors;
  int32_t shared_bytes; /* the most that one block can have */
  int32_t l2_bytes;
  int64_t cudnn_version; /* such as 91900 for 9.19.0, or 0 for the latest */
} swath_gpu;

typedef struct swath_verdict {
  const char* backend;
  const char* refusal; /* why it does not run the problem, or NULL for the one that does */
} swath_verdict;

/* Checks the inputs, and sets `out` and `lse` to contiguous tensors of the right type and shape, without data. */
SWATH_API swath_status swath_describe_results(swath_request* request);

/* Gives a verdict for each back end, in order of preference, on `gpu` or, if that is NULL, on the request's device.
   Needs no data and no results. The verdicts are valid until this thread's next call. */
SWATH_API swath_status swath_explain(const swath_request* request, const swath_gpu* gpu, const swath_verdict** verdicts,
                                     size_t* count);

/* The workspace that a pass needs. Reads shapes, strides and the alignment of pointers, never data. */
SWATH_API swath_status swath_workspace_bytes(const swath_request* request, swath_pass pass, size_t* bytes);
SWATH_API swath_status swath_forward(const swath_request* request, const swath_execution* execution);
SWATH_API swath_status swath_backward(const swath_request* request, const swath_execution* execution);

/* One tensor on its way to FP8. Scales and amaxes are float32 and broadcast to [batch, head], so their shape says
   which values share one. */
typedef struct swath_cast {
  const char* name;                 /* for error messages, or NULL */
  swath_tensor values;              /* bfloat16 or float16, 4-D in the order of `layout` or packed */
  swath_tensor cu_seqlens, seqlens; /* as those of q in a request; padding is never read */
  /* Without a given scale, it is the least power of two that fits `expected_amax` where that is positive and finite,
     and else `amax`. `expected_amax` and `amax` then have the shape of `scale`, and one of them is needed. */
  swath_tensor given_scale, expected_amax;

  /* Results, which overlap nothing else. Without `stored`, the cast only measures `amax`. */
  swath_tensor stored;  /* values / scale as E4M3 or E5M2, saturated; NaN for NaN or infinity, and 0 for padding */
  swath_tensor rounded; /* optional, like `values`: stored * scale */
  swath_tensor scale;   /* unless it is given */
  swath_tensor amax;    /* the largest finite magnitude, or 0 */
} swath_cast;

typedef struct swath_quantization {
  size_t struct_size;
  int32_t device_type; /* swath_device_type */
  int32_t device_index;
  int32_t layout;      /* swath_layout */
  swath_cast casts[3]; /* they share their launches; those without `values` are skipped */
} swath_quantization;

#define SWATH_QUANTIZATION_INIT {.struct_size = sizeof(swath_quantization)}

/* Needs no workspace. */
SWATH_API swath_status swath_quantize(const swath_quantization* quantization, const swath_execution* execution);

/* A padding mask as other libraries give it, and the fields of a request that say the same. */
typedef struct swath_padding {
  size_t struct_size;
  int32_t device_type; /* swath_device_type */
  int32_t device_index;
  swath_tensor hidden; /* bool [batch, 1, 1, row], true at padding, which may be on either side or in holes */

  /* Results, which overlap nothing else. The last two are optional. */
  swath_tensor seqlens;   /* int64 [batch]: where each sequence's last token ends */
  swath_tensor mask;      /* for keys: the opposite of `hidden` */
  swath_tensor key_range; /* for queries: int32 [batch, row, 2], which leaves a token all keys and padding none */
} swath_padding;

#define SWATH_PADDING_INIT {.struct_size = sizeof(swath_padding)}

/* Needs no workspace. */
SWATH_API swath_status swath_read_padding(const swath_padding* padding, const swath_execution* execution);

/* Writes a step's keys and values into the request's paged `k` and `v`, as the last of each sequence's `seqlens_kv`.
   They lie as the request's `q` would, which is not read. E4M3 pages take 16-bit tokens, and cast them with `k_scale`
   and `v_scale`. Needs no workspace. */
SWATH_API swath_status swath_append(const swath_request* request, const swath_tensor* new_k, const swath_tensor* new_v,
                                    const swath_execution* execution);

/* Hands out the pages of a KV cache, whose memory is the caller's. For one thread at a time. */
typedef struct swath_cache swath_cache;

typedef struct swath_cache_limits {
  size_t struct_size;
  int64_t max_batch_size, max_sequence_length;
  int64_t page_size, total_num_pages;
  int64_t window_left; /* the furthest that a query looks back, or SWATH_OPEN; pages behind it are returned */
} swath_cache_limits;

/* Host arrays that a step fills for the fields of a request. Sequences past those of the step are empty. */
typedef struct swath_cache_tables {
  size_t struct_size;
  int32_t *seqlens_kv, *seqlens_q; /* [max_batch_size] */
  int32_t* cu_seqlens_q;           /* [max_batch_size + 1] */
  int32_t* page_table;             /* [max_batch_size, max_sequence_length / page_size rounded up] */
} swath_cache_tables;

SWATH_API swath_status swath_cache_create(const swath_cache_limits* limits, swath_cache** cache);
SWATH_API void swath_cache_destroy(swath_cache* cache);
/* Makes room for new_tokens[b] more tokens in sequence ids[b], and ends the sequences that are not named. A failure
   changes nothing. */
SWATH_API swath_status swath_cache_step(swath_cache* cache, size_t sequences, const int64_t* ids,
                                        const int64_t* new_tokens, const swath_cache_tables* tables);
SWATH_API int64_t swath_cache_free_pages(const swath_cache* cache);

/* Context parallelism: the tokens of one problem are spread over ranks. Swath plans, and the caller sends. */
typedef enum swath_order { SWATH_DUAL_CHUNK = 0, SWATH_CONTIGUOUS = 1, SWATH_STRIPED = 2 } swath_order;
typedef enum swath_mode {
  SWATH_AUTO = 0,
  SWATH_P2P = 1,
  SWATH_ALL_GATHER = 2,
  SWATH_A2A = 3,
  SWATH_A2A_P2P = 4
} swath_mode;

typedef struct swath_sharding {
  size_t struct_size;
  int64_t ranks;
  int32_t order;       /* swath_order */
  int32_t mode;        /* swath_mode */
  int64_t stripe_size; /* with SWATH_STRIPED; 0 for 1 */
  int64_t team_size;   /* with SWATH_A2A_P2P */
} swath_sharding;

/* Rows of a team's k and v that another team needs. Their gradients go the other way. */
typedef struct swath_transfer {
  int32_t stage, sender, receiver;
  int32_t row, rows;
} swath_transfer;

/* How a plan serves the sequences of a dense batch, whose bottom-right diagonals differ with their lengths. */
typedef enum swath_diagonals {
  SWATH_ONE_DIAGONAL = 0,     /* they do not differ, or the batch is packed */
  SWATH_MOVED_REACH = 1,      /* add a sequence's seqlens_kv to `begin` and `end` of its reach, and subtract its
                                 seqlens_q, each if given. The result may lie outside the sequence */
  SWATH_CALLS_BY_SEQUENCE = 2 /* with ALiBi: a call has only the sequence that its piece names */
} swath_diagonals;

/* Queries and keys of one sequence. In a dense batch, of every sequence, unless SWATH_CALLS_BY_SEQUENCE. */
typedef struct swath_piece {
  int32_t sequence;
  int32_t query_row, queries, query_position; /* the first's row in the team's q, and its position in the sequence */
  int32_t key_row, keys, key_position;        /* likewise, among the keys of the stage */
} swath_piece;

/* An ordinary attention call, whose sequences are pieces. It has one piece if the batch is dense, or if there is a
   bias, a mask, ALiBi or dropout. */
typedef struct swath_call {
  int32_t stage, first_piece, pieces;
  int32_t window_left, window_right, diagonal, alibi_shift;
  int32_t needs_key_range;     /* the window shows too much, and the call has to be held to the plan's `reach` */
  int32_t seed_low, seed_high; /* to add to the halves of the dropout seed, each modulo 2^32 */
} swath_call;

/* The keys that a query sees. */
typedef struct swath_reach {
  int32_t origin;     /* the row of the whole k at which its sequence starts; -1 for a query that is padding */
  int32_t begin, end; /* from there */
} swath_reach;

/* What one rank does. First each `team_size` consecutive ranks trade rows for heads, so that all of them hold the
   team's rows, in ascending order. Then come the stages. The keys of stage 0 are the team's own k and v, and those of
   a later stage are the rows that it receives, in the order of the whole. All ranks have the same stages. A single
   team has none: it makes the call that one device would. */
typedef struct swath_plan {
  int32_t mode; /* never SWATH_AUTO */
  int32_t team_size, stages;
  int32_t seed_high; /* to add to the high half of the dropout seed, for this rank's heads */
  int32_t diagonals; /* swath_diagonals */
  size_t transfer_count, call_count, piece_count, reach_count;
  const swath_transfer* transfers; /* to and from this rank's team; each peer's ascend */
  const swath_call* calls;
  const swath_piece* pieces;
  const swath_reach* reach; /* for each row of the team's q */
} swath_plan;

/* Fills `table`, [ranks, rows / ranks], with the rows that each rank holds. `cu_seqlens` is on the host, or NULL. */
SWATH_API swath_status swath_shard_rows(const swath_sharding* sharding, int64_t rows, const swath_tensor* cu_seqlens,
                                        int32_t* table);
/* `whole` is the problem as one device would have it. Only its starts and lengths are read, on the host; the lengths
   of a dense batch may lack data. Every rank gets the same error. A plan is valid until this thread makes another. */
SWATH_API swath_status swath_plan_rank(const swath_request* whole, const swath_sharding* sharding, int64_t rank,
                                       const swath_plan** plan);

/* Why this thread's last call failed. Valid until its next call. */
SWATH_API const char* swath_last_error(void);
SWATH_API const char* swath_version(void);

/* 0 where there is no working CUDA driver. */
SWATH_API int32_t swath_gpu_count(void);
/* Lines about the back ends, devices, compiler and kernel cache. Valid until this thread's next call. */
SWATH_API swath_status swath_system_report(const char** text);

#ifdef __cplusplus
}
#endif

#endif
