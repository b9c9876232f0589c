// A GPU's intrinsics. The fast approximations are as exact here as libm.

inline float __expf(float x) { return expf(x); }
inline float __exp10f(float x) { return exp10f(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __log10f(float x) { return log10f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __tanf(float x) { return tanf(x); }
inline void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline float fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

// A product that went through `volatile` is not fused with a sum.
#define KS_ROUNDED(PREFIX, T)                                                         \
  inline T PREFIX##add_rn(T x, T y) { return x + y; }                                 \
  inline T PREFIX##sub_rn(T x, T y) { return x - y; }                                 \
  inline T PREFIX##mul_rn(T x, T y) { volatile T product = x * y; return product; }   \
  inline T PREFIX##div_rn(T x, T y) { return x / y; }                                 \
  inline T PREFIX##rcp_rn(T x) { return 1 / x; }                                      \
  inline T PREFIX##sqrt_rn(T x) { return sqrt(x); }
KS_ROUNDED(__f, float)
KS_ROUNDED(__d, double)

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// A GPU's conversions saturate, and make zero of NaN.
template <class T> T ks_saturate(double x, T least, T most) {
  return x != x ? 0 : x <= double(least) ? least : x >= double(most) ? most : T(x);
}

#define KS_TO_INTEGER(NAME, T, LEAST, MOST)                                    \
  inline T NAME##_rn(double x) { return ks_saturate<T>(rint(x), LEAST, MOST); }  \
  inline T NAME##_rz(double x) { return ks_saturate<T>(x, LEAST, MOST); }        \
  inline T NAME##_rd(double x) { return ks_saturate<T>(floor(x), LEAST, MOST); } \
  inline T NAME##_ru(double x) { return ks_saturate<T>(ceil(x), LEAST, MOST); }
KS_TO_INTEGER(__float2int, int, INT_MIN, INT_MAX)
KS_TO_INTEGER(__float2uint, unsigned, 0, UINT_MAX)
KS_TO_INTEGER(__float2ll, long long, LLONG_MIN, LLONG_MAX)
KS_TO_INTEGER(__double2int, int, INT_MIN, INT_MAX)
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __ll2float_rn(long long x) { return x; }
inline float __double2float_rn(double x) { return x; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __mul24(int x, int y) { return x * y; }
inline unsigned __umul24(unsigned x, unsigned y) { return x * y; }
inline int __mulhi(int x, int y) { return int64_t(x) * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
inline uint64_t __umul64hi(uint64_t x, uint64_t y) { return __uint128_t(x) * y >> 64; }

inline uint64_t __brevll(uint64_t x) {
  uint64_t reversed = 0;
  for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}

inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned chosen = 0;
  for (int at = 0; at < 4; ++at)
    chosen |= ((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * at & 7) & 0xff) << 8 * at;
  return chosen;
}
