// `float4` and its kin, with a GPU's alignment.

#define KS_VECTORS(NAME, T)                                                     \
  struct NAME##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) NAME##2 { T x, y; };                            \
  struct NAME##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) NAME##4 { T x, y, z, w; }; \
  inline NAME##1 make_##NAME##1(T x) { return {x}; }                            \
  inline NAME##2 make_##NAME##2(T x, T y) { return {x, y}; }                    \
  inline NAME##3 make_##NAME##3(T x, T y, T z) { return {x, y, z}; }            \
  inline NAME##4 make_##NAME##4(T x, T y, T z, T w) { return {x, y, z, w}; }
KS_VECTORS(char, signed char)
KS_VECTORS(uchar, unsigned char)
KS_VECTORS(short, short)
KS_VECTORS(ushort, unsigned short)
KS_VECTORS(int, int)
KS_VECTORS(uint, unsigned)
KS_VECTORS(long, long)
KS_VECTORS(ulong, unsigned long)
KS_VECTORS(longlong, long long)
KS_VECTORS(ulonglong, unsigned long long)
KS_VECTORS(float, float)
KS_VECTORS(double, double)

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 from) : x(from.x), y(from.y), z(from.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
