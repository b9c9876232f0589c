// Checks a kernel's `Args` against the fields that its launch passes. `jit/source.py` appends this
// file to the kernel, followed by a line for each field. Nothing here generates code.

#ifdef __CUDACC_RTC__  // NVRTC 13.0 has no `offsetof` under any of its usual names
#define KS_OFFSET(field) __INTADDR__(&((Args*)0)->field)
#else
#define KS_OFFSET(field) __builtin_offsetof(Args, field)
#endif

// These are types, because GPU compilers would emit `constexpr` variables as device data.
template <class T> struct FieldKind { enum { integer = 0, f64 = 0, pointer = 0 }; };
template <> struct FieldKind<long long&> { enum { integer = 1, f64 = 0, pointer = 0 }; };
template <> struct FieldKind<unsigned long long&> : FieldKind<long long&> {};
template <> struct FieldKind<double&> { enum { integer = 0, f64 = 1, pointer = 0 }; };
template <class T> struct FieldKind<T*&> { enum { integer = 0, f64 = 0, pointer = 1 }; };

#define KS_KIND(field, kind) static_assert(FieldKind<decltype((((Args*)0)->field))>::kind, \
  "the launch passes " #field " as an 8-byte " #kind ", but Args gives it another type")
#define KS_FIRST(field) static_assert(KS_OFFSET(field) == 0, \
  "the launch passes " #field " first, but Args starts with another field")
#define KS_NEXT(previous, field) static_assert(KS_OFFSET(field) == KS_OFFSET(previous) + 8, \
  "the launch passes " #field " after " #previous ", but Args has another field there")
#define KS_LAST(field, spare) static_assert(sizeof(Args) == KS_OFFSET(field) + 8 + spare, \
  "the launch ends with " #field ", but Args has another field after it")
// An array at the end of `Args` may be partly filled, so only its first element is checked.
#define KS_SPARE(array) sizeof(((Args*)0)->array) - sizeof(((Args*)0)->array[0])
