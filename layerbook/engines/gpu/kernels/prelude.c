// What CUDA and OpenCL spell differently. Neither may contract a * b + c into an FMA:
// expressions that are rounded to indices must give exactly what the reference gives.
#ifdef __OPENCL_VERSION__
  #ifdef cl_khr_fp64
    #pragma OPENCL EXTENSION cl_khr_fp64 : enable
  #endif
  #pragma OPENCL FP_CONTRACT OFF
  #define KERNEL __kernel void
  #define GLOBAL __global
  #define SHARED __local
  #define RESTRICT restrict
  #define UNROLL
  #define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
  #define THREAD ((int)get_local_id(0))
  #define GROUP ((I)get_group_id(0))
  #define HIGH_WORD mul_hi
  #define LOAD_HALF(p, i) vload_half(i, p)
  #define STORE_HALF(p, i, v) vstore_half_rte(v, i, p)
  typedef long i64;
  typedef unsigned long u64;
  static inline float from_half(ushort bits) { return vload_half(0, (half *)&bits); }
  static inline ushort to_half(float v) {
    ushort bits;
    vstore_half_rte(v, 0, (half *)&bits);
    return bits;
  }
#else
  #define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
  #define GLOBAL
  #define SHARED __shared__
  #define RESTRICT __restrict__
  #define UNROLL _Pragma("unroll")
  #define BARRIER() __syncthreads()
  #define THREAD ((int)threadIdx.x)
  #define GROUP ((I)blockIdx.x)
  #define HIGH_WORD __umulhi
  #define LOAD_HALF(p, i) from_half((p)[i])
  #define STORE_HALF(p, i, v) ((p)[i] = to_half(v))
  #define INFINITY __int_as_float(0x7f800000)
  typedef long long i64;
  typedef unsigned long long u64;
  typedef unsigned short half;  // converted in PTX, so that no header is needed
  static __device__ inline float from_half(half bits) {
    float v;
    asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
    return v;
  }
  static __device__ inline half to_half(float v) {
    half bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(v));
    return bits;
  }
#endif

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;

#define round_to_half(v) from_half(to_half(v))
#define AS_IT_IS(v) (v)
#define LOAD_PLAIN(p, i) ((p)[i])
#define STORE_PLAIN(p, i, v) ((p)[i] = (v))
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))  // NaN wins
#define SMALLER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define BEATS(a, b) ((a) > (b) || ((a) != (a) && (b) == (b)))  // the first NaN wins

// I is the index type. GPUs have no integer divider, so 32-bit indices divide by multiplying.
#ifdef WIDE
  typedef i64 I;
  #define DIVIDE(n, d) ((n) / d)
#else
  typedef int I;
  #define DIVIDE(n, d) ((I)((HIGH_WORD((unsigned)(n), d##_magic) + (unsigned)(n)) >> d##_shift))
#endif

// A thread may take LANES neighbouring elements at once (see vectors.py). A kernel defines FIRST,
// the offset of the first lane in an array. FETCH and PUT move all the lanes, in words of 16 bytes.
#ifdef LANES
  #define IN_LANE(array) (FIRST(array) + lane * STEP_##array)
#else
  #define LANES 1
  #define IN_LANE(array) FIRST(array)
  #define STEP_out 0
  #define FETCH_OPERANDS
#endif
#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)
#define PACKET(type) union { uint4 words[LANES * sizeof(type) / 16]; type items[LANES]; } packet;
#define EACH_WORD UNROLL for (int word = 0; word < (int)sizeof(packet) / 16; word++)
#define FETCH(p, type, widened, i, to) {                                   \
  PACKET(type)                                                             \
  EACH_WORD packet.words[word] = ((GLOBAL const uint4 *)(p + (i)))[word];  \
  EACH_LANE (to)[lane] = widened(packet.items[lane]);                      \
}
#define PUT(p, type, narrowed, i, from) {                                  \
  PACKET(type)                                                             \
  EACH_LANE packet.items[lane] = narrowed((from)[lane]);                   \
  EACH_WORD ((GLOBAL uint4 *)(p + (i)))[word] = packet.words[word];        \
}
#ifndef PUT_out
  #define PUT_out(i, from) { EACH_LANE STORE_out((i) + lane * STEP_out, (from)[lane]); }
#endif
