// Checks a kernel's `Args` against the fields that its launch passes. `jit/source.py` appends this
// file to the kernel, followed by a line for each field. Nothing here generates code.

#ifdef __CUDACC_RTC__  // NVRTC 13.0 has no `offsetof` under any of its usual names
#define KS_OFFSET(field) __INTADDR__(&((Args*)0)->field)
#else
#define KS_OFFSET(field) __builtin_offsetof(Args, field)
#endif

namespace field_kinds {
template <class T> constexpr bool integer = false;
template <> constexpr bool integer<long long&> = true;
template <> constexpr bool integer<unsigned long long&> = true;
template <class T> constexpr bool f64 = false;
template <> constexpr bool f64<double&> = true;
template <class T> constexpr bool pointer = false;
template <class T> constexpr bool pointer<T*&> = true;
}  // namespace field_kinds

#define KS_KIND(field, kind) static_assert(field_kinds::kind<decltype((((Args*)0)->field))>, \
  "the launch passes " #field " as an 8-byte " #kind ", but Args gives it another type")
#define KS_FIRST(field) static_assert(KS_OFFSET(field) == 0, \
  "the launch passes " #field " first, but Args starts with another field")
#define KS_NEXT(previous, field) static_assert(KS_OFFSET(field) == KS_OFFSET(previous) + 8, \
  "the launch passes " #field " after " #previous ", but Args has another field there")
#define KS_LAST(field, spare) static_assert(sizeof(Args) == KS_OFFSET(field) + 8 + spare, \
  "the launch ends with " #field ", but Args has another field after it")
// An array at the end of `Args` may be partly filled, so only its first element is checked.
#define KS_SPARE(array) sizeof(((Args*)0)->array) - sizeof(((Args*)0)->array[0])
