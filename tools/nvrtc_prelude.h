// What NVRTC knows without an include, declared for clang-tidy, which reads the kernels as CUDA device code.
#pragma once
#pragma clang system_header

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __grid_constant__ __attribute__((grid_constant))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline __attribute__((always_inline))

// As NVRTC's -default-device.
#pragma clang force_cuda_host_device begin

struct uint2 {
  unsigned x, y;
};
struct uint3 {
  unsigned x, y, z;
};
struct uint4 {
  unsigned x, y, z, w;
};
struct int2 {
  int x, y;
};
struct int4 {
  int x, y, z, w;
};
struct float2 {
  float x, y;
};
struct float4 {
  float x, y, z, w;
};
extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T __shfl_sync(unsigned, T, int, int = 32);
template <class T>
T __shfl_xor_sync(unsigned, T, int, int = 32);
template <class T>
T __shfl_up_sync(unsigned, T, unsigned, int = 32);
template <class T>
T __shfl_down_sync(unsigned, T, unsigned, int = 32);
template <class T>
T __reduce_min_sync(unsigned, T);
template <class T>
T __reduce_max_sync(unsigned, T);
template <class T>
T __reduce_add_sync(unsigned, T);
unsigned __reduce_or_sync(unsigned, unsigned);
unsigned __ballot_sync(unsigned, int);
int __any_sync(unsigned, int);
int __all_sync(unsigned, int);
int __syncthreads_or(int);
int __syncthreads_and(int);
void __syncwarp(unsigned = ~0u);
void __threadfence();
void __nanosleep(unsigned);
void __trap();

template <class T>
T __ldg(const T*);
template <class T>
T __ldcg(const T*);
template <class T>
T __ldcs(const T*);
template <class T>
void __stcg(T*, T);
template <class T>
void __stcs(T*, T);
template <class T>
T atomicAdd(T*, decltype(T{}));
template <class T>
T atomicMax(T*, decltype(T{}));
template <class T>
T atomicMin(T*, decltype(T{}));
unsigned long __cvta_generic_to_shared(const void*);
unsigned long __cvta_generic_to_global(const void*);
void* __cvta_shared_to_generic(unsigned long);

int __ffs(int);
int __clz(int);
int __popc(unsigned);
unsigned __umulhi(unsigned, unsigned);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __float_as_uint(float);
int __float_as_int(float);
float __uint_as_float(unsigned);
float __int_as_float(int);
unsigned __funnelshift_lc(unsigned, unsigned, unsigned);
template <class A, class B>
auto min(A a, B b) -> decltype(a + b);
template <class A, class B>
auto max(A a, B b) -> decltype(a + b);
int abs(int);
float nanf(const char*);
float fabsf(float), sqrtf(float), expf(float), exp2f(float), logf(float), log2f(float), tanhf(float);
int __vimax3_s32(int, int, int);
float __expf(float), __logf(float), __log2f(float), __frcp_rn(float);
float fmaxf(float, float), fminf(float, float), __fmul_rn(float, float), __fadd_rn(float, float),
    __fdividef(float, float);
float fmaf(float, float, float), __fmaf_rn(float, float, float);
