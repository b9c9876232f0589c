// `min` and `max` of any two numbers. As templates of two types, these give way to NVRTC's own and
// to a source's.

#define KS_EXTREME(NAME, BEATS)                                                             \
  template <class A, class B> __device__ constexpr auto NAME(A a, B b) -> decltype(a + b) { \
    using Common = decltype(a + b);                                                         \
    if constexpr (ks_is_same<Common, float>) return f##NAME##f(a, b);                       \
    else if constexpr (ks_is_same<Common, double>) return f##NAME(double(a), double(b));    \
    else return Common(b) BEATS Common(a) ? Common(b) : Common(a);                          \
  }
KS_EXTREME(min, <)
KS_EXTREME(max, >)
