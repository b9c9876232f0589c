// Follows a kernel's source, and gives the scheduler one way to call any kernel.
template <class Arguments> Arguments sim_arguments_of(void (*)(Arguments));
using SimArguments = decltype(sim_arguments_of(kernel));

extern "C" long long ks_sim_argument_bytes() { return sizeof(SimArguments); }

extern "C" void ks_sim_entry(const SimArguments* arguments) { kernel(*arguments); }

// The loader makes a thread's copy of the library's thread-local data when it is first asked for.
extern "C" void* ks_sim_prepare(int) {
  __shared__ char anchor;
  return &anchor;
}
