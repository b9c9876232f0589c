// Barriers, shuffles and votes. Each passes on the line of its call.

#define __syncthreads() void(ks_sim_barrier(__LINE__, false))
#define __syncthreads_count(...) ks_sim_barrier(__LINE__, bool(__VA_ARGS__))
#define __syncthreads_or(...) int(__syncthreads_count(__VA_ARGS__) != 0)
#define __syncthreads_and(...) int(__syncthreads_count(!(__VA_ARGS__)) == 0)

#define __ballot(...) ks_sim_exchange(__LINE__, KS_SIM_BALLOT, bool(__VA_ARGS__), 0)
#define __any(...) int(__ballot(__VA_ARGS__) != 0)
#define __all(...) int(__ballot(!(__VA_ARGS__)) == 0)
#define __activemask() __ballot(true)
#define __syncwarp(...) void(__activemask())

#define __shfl(...) ks_shuffle(__LINE__, KS_LANE_GIVEN, __VA_ARGS__)
#define __shfl_up(...) ks_shuffle(__LINE__, KS_LANE_UP, __VA_ARGS__)
#define __shfl_down(...) ks_shuffle(__LINE__, KS_LANE_DOWN, __VA_ARGS__)
#define __shfl_xor(...) ks_shuffle(__LINE__, KS_LANE_XOR, __VA_ARGS__)

inline unsigned __lane_id() { return ks_sim_place().thread & (warpSize - 1); }

enum ks_Lane { KS_LANE_GIVEN, KS_LANE_UP, KS_LANE_DOWN, KS_LANE_XOR };

// A lane whose source is outside its run of `width` lanes keeps its own value.
inline unsigned ks_source_lane(ks_Lane which, unsigned operand, unsigned width) {
  const unsigned self = __lane_id(), rank = self & (width - 1), first = self - rank;
  if (which == KS_LANE_GIVEN) return first + (operand & (width - 1));
  if (which == KS_LANE_UP) return operand <= rank ? self - operand : self;
  if (which == KS_LANE_DOWN) return operand < width - rank ? self + operand : self;
  return (self ^ operand) < first + width ? self ^ operand : self;
}

template <class T>
T ks_shuffle(int line, ks_Lane which, T value, int operand, int width = warpSize) {
  static_assert(sizeof(T) <= 8, "a shuffle moves 8 bytes at most");
  if (width < 1 || width > warpSize || width & (width - 1))
    ks_sim_trap(line, "a shuffle's width must be a power of two, and at most warpSize");
  ks_sim_Word word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  word = ks_sim_exchange(line, KS_SIM_FROM_LANE, word, ks_source_lane(which, operand, width));
  __builtin_memcpy(static_cast<void*>(&value), &word, sizeof value);
  return value;
}
