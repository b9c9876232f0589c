// Exports a C function that calls the Python function of the same name in `libraries.py`.
// The process is a Python process, so the interpreter's own functions are there to link to.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyImport_ImportModule(const char*);
void* PyObject_CallMethod(void*, const char*, const char*, ...);
void* PyLong_AsVoidPtr(void*);
void PyErr_Print();
}

// No function has more than eleven arguments, all are integers or pointers, and spares do no harm.
using Function = long (*)(long, long, long, long, long, long, long, long, long, long, long);

static Function find(const char* name) {
  const int state = PyGILState_Ensure();
  void* module = PyImport_ImportModule("tests.system.hip.libraries");
  void* address = module ? PyObject_CallMethod(module, "address_of", "s", name) : nullptr;
  if (!address) {
    PyErr_Print();
    __builtin_abort();
  }
  const auto function = reinterpret_cast<Function>(PyLong_AsVoidPtr(address));
  PyGILState_Release(state);
  return function;
}

#define EXPORT(NAME)                                                                           \
  extern "C" long NAME(long a, long b, long c, long d, long e, long f, long g, long h, long i, \
                       long j, long k) {                                                       \
    static Function function;                                                                  \
    if (!function) function = find(#NAME);                                                     \
    return function(a, b, c, d, e, f, g, h, i, j, k);                                          \
  }
