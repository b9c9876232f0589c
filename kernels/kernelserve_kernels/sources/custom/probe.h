// Follows a caller's source. A probe's mangled name spells out the parameters of a kernel.
template <class ks_type, int ks_bytes> struct ks_parameter;
template <class... ks_types> struct ks_list;
template <class ks_type, bool = __is_enum(ks_type)> struct ks_plain { using ks_is = ks_type; };
template <class ks_type> struct ks_plain<ks_type, true> { using ks_is = __underlying_type(ks_type); };
template <class... ks_types>
ks_list<ks_parameter<typename ks_plain<ks_types>::ks_is, sizeof(ks_types)>...>*
ks_parameters_of(void (*)(ks_types...));
#define KS_PROBE(NUMBER, ...) \
  __global__ void ks_probe_##NUMBER(decltype(ks_parameters_of(&__VA_ARGS__))) {}
