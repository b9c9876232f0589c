// HIP's arithmetic on vectors, which CUDA lacks. As templates, these give way to a source's own.

template <class> constexpr int ks_items = 0;
#define KS_ITEMS(NAME)                             \
  template <> constexpr int ks_items<NAME##2> = 2; \
  template <> constexpr int ks_items<NAME##3> = 3; \
  template <> constexpr int ks_items<NAME##4> = 4;
KS_ITEMS(int) KS_ITEMS(uint) KS_ITEMS(float) KS_ITEMS(double)

template <class V> using ks_if_vector = ks_if<(ks_items<V> > 0), V>;

template <class V> KS_DEVICE V ks_broadcast(decltype(V::x) item) {
  if constexpr (ks_items<V> == 2) return {item, item};
  else if constexpr (ks_items<V> == 3) return {item, item, item};
  else return {item, item, item, item};
}

#define KS_VECTOR_OPERATOR(SIGN)                                                        \
  template <class V> KS_DEVICE ks_if_vector<V> operator SIGN(V a, V b) {                \
    a.x SIGN##= b.x, a.y SIGN##= b.y;                                                   \
    if constexpr (ks_items<V> > 2) a.z SIGN##= b.z;                                     \
    if constexpr (ks_items<V> > 3) a.w SIGN##= b.w;                                     \
    return a;                                                                           \
  }                                                                                     \
  template <class V> KS_DEVICE ks_if_vector<V> operator SIGN(V a, decltype(V::x) b) {   \
    return a SIGN ks_broadcast<V>(b);                                                   \
  }                                                                                     \
  template <class V> KS_DEVICE ks_if_vector<V> operator SIGN(decltype(V::x) a, V b) {   \
    return ks_broadcast<V>(a) SIGN b;                                                   \
  }                                                                                     \
  template <class V, class B> KS_DEVICE ks_if_vector<V>& operator SIGN##=(V& a, B b) {  \
    return a = a SIGN b;                                                                \
  }
KS_VECTOR_OPERATOR(+) KS_VECTOR_OPERATOR(-) KS_VECTOR_OPERATOR(*) KS_VECTOR_OPERATOR(/)
