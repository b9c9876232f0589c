// The host's libm, with C++'s overloads for float. Other types of argument choose double.

template <class... T> using ks_if_floats = ks_if<(ks_is_same<T, float> && ...), float>;

#define KS_LIBM(NAME, FLOATS, DOUBLES)       \
  extern "C" float NAME##f FLOATS noexcept;  \
  extern "C" double NAME DOUBLES noexcept;
#define KS_OVERLOADED(NAME, FLOATS, DOUBLES) \
  KS_LIBM(NAME, FLOATS, DOUBLES)             \
  template <class... T> ks_if_floats<T...> NAME(T... values) { return NAME##f(values...); }
#define KS_UNARY(NAME) KS_OVERLOADED(NAME, (float), (double))
#define KS_BINARY(NAME) KS_OVERLOADED(NAME, (float, float), (double, double))
KS_UNARY_MATH(KS_UNARY)
KS_BINARY_MATH(KS_BINARY)
KS_OVERLOADED(fma, (float, float, float), (double, double, double))
KS_LIBM(ldexp, (float, int), (double, int))
KS_LIBM(scalbn, (float, int), (double, int))
KS_LIBM(frexp, (float, int*), (double, int*))
KS_LIBM(modf, (float, float*), (double, double*))

inline float modf(float x, float* whole) { return modff(x, whole); }
inline float rsqrtf(float x) { return 1 / sqrt(double(x)); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <class T> ks_if_floats<T> rsqrt(T x) { return rsqrtf(x); }
inline float normcdff(float x) { return erfc(-x * M_SQRT1_2) / 2; }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float sinpif(float x) { return sin(M_PI * fmodf(x, 2)); }
inline float cospif(float x) { return cos(M_PI * fmodf(x, 2)); }
inline void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
inline void sincos(double x, double* sine, double* cosine) { *sine = sin(x), *cosine = cos(x); }
inline long lrintf(float x) { return rintf(x); }
inline long lrint(double x) { return rint(x); }
inline long lroundf(float x) { return roundf(x); }
inline long lround(double x) { return round(x); }
inline long long llrintf(float x) { return rintf(x); }
inline long long llrint(double x) { return rint(x); }
inline long long llroundf(float x) { return roundf(x); }

inline float nanf(const char*) { return NAN; }
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }

// With the pack, it gives way to a source's own template.
template <class T, class... None> constexpr auto abs(T x, None...) -> decltype(+x) {
  return x <= T(0) ? T(0) - x : +x;
}

inline long labs(long x) { return abs(x); }
inline long long llabs(long long x) { return abs(x); }
