// Holds a stream until the host has queued the work behind it, so that the time between two events
// is the device's alone. It gives up after a while: a slow host costs accuracy, and never a hang.
struct Args {
  const volatile long long* opened;  // counts the gates that the host has opened; in pinned memory
  long long number, polls;
};

extern "C" __global__ void kernel(Args args) {
  for (long long poll = 0; poll < args.polls && *args.opened < args.number; ++poll) {}
}
