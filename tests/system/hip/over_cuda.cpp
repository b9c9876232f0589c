// The HIP runtime and hiprtc, as far as kernelserve uses them, over the CUDA driver and NVRTC.
// The two vendors number their errors and their stream flags alike.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

namespace {

using Handle = void*;

constexpr int NO_DEVICE = 100, INVALID_DEVICE = 101, LAUNCH_FAILURE = 719, COMPILER_MISSING = 11;
constexpr int MAX_DEVICES = 64, MAX_OPTIONS = 64;
// Asking for a version of the interface spares us the suffixes of the exported names.
constexpr int CUDA_INTERFACE = 12000;
constexpr unsigned MAPPED_TO_DEVICE = 2, DISABLE_SYSTEM_FENCE = 0x20000000;

enum Attribute { WARP_SIZE = 10, MULTIPROCESSORS = 16, L2_BYTES = 38, MAJOR = 75, MINOR = 76 };

// The fields of `hipDeviceProp_t` that we fill, at their offsets since ROCm 6.
struct Properties {
  char name[256], gap0[32];
  size_t total_memory;
  char gap1[12];
  int warp_size;
  char gap2[76];
  int multiprocessors;
  char gap3[224];
  int l2_bytes;
  char gap4[540], architecture[256], gap5[56];
};
static_assert(sizeof(Properties) == 1472);

void* open_library(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) fprintf(stderr, "over_cuda: %s\n", dlerror());
  return library;
}

void* find_in_driver(const char* name) {
  static void* const library = open_library("libcuda.so.1");
  using Lookup = int (*)(const char*, void**, int, unsigned long long, int*);
  const auto lookup = library ? Lookup(dlsym(library, "cuGetProcAddress_v2")) : nullptr;
  void* function = nullptr;
  if (lookup && (lookup(name, &function, CUDA_INTERFACE, 0, nullptr) || !function))
    fprintf(stderr, "over_cuda: the driver has no %s\n", name);
  return function;
}

void* find_in_nvrtc(const char* name) {
  static void* const library = open_library(getenv("HIP_OVER_CUDA_NVRTC"));
  return library ? dlsym(library, name) : nullptr;
}

template <class... Arguments> int call(void* function, int if_missing, Arguments... arguments) {
  if (!function) return if_missing;
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  // HIP has no names for the hardware's traps.
  return 714 <= status && status <= 718 ? LAUNCH_FAILURE : status;
}

#define FOUND_ONCE(FIND, NAME) ([] { static void* const found = FIND(#NAME); return found; }())
#define CUDA(NAME, ...) call(FOUND_ONCE(find_in_driver, NAME), NO_DEVICE, __VA_ARGS__)
#define NVRTC(NAME, ...) call(FOUND_ONCE(find_in_nvrtc, NAME), COMPILER_MISSING, __VA_ARGS__)
#define TRY(CALL) if (const int status = CALL) return status

}  // namespace

extern "C" {

int hipInit(unsigned flags) { return CUDA(cuInit, flags); }
int hipGetDeviceCount(int* count) { return CUDA(cuDeviceGetCount, count); }

// Cached kernels are keyed by this, so it follows the compiler.
int hipRuntimeGetVersion(int* version) {
  int major = 0, minor = 0;
  if (NVRTC(nvrtcVersion, &major, &minor)) return NO_DEVICE;
  *version = major * 10'000'000 + minor * 100'000;
  return 0;
}

int hipGetDevicePropertiesR0600(Properties* properties, int number) {
  int device, major, minor;
  *properties = {};
  TRY(CUDA(cuDeviceGet, &device, number));
  TRY(CUDA(cuDeviceGetName, properties->name, int(sizeof properties->name), device));
  TRY(CUDA(cuDeviceTotalMem, &properties->total_memory, device));
  TRY(CUDA(cuDeviceGetAttribute, &properties->warp_size, WARP_SIZE, device));
  TRY(CUDA(cuDeviceGetAttribute, &properties->multiprocessors, MULTIPROCESSORS, device));
  TRY(CUDA(cuDeviceGetAttribute, &properties->l2_bytes, L2_BYTES, device));
  TRY(CUDA(cuDeviceGetAttribute, &major, MAJOR, device));
  TRY(CUDA(cuDeviceGetAttribute, &minor, MINOR, device));
  snprintf(properties->architecture, sizeof properties->architecture, "sm_%d%d", major, minor);
  return 0;
}

int hipSetDevice(int number) {
  static thread_local Handle contexts[MAX_DEVICES];
  if (number < 0 || number >= MAX_DEVICES) return INVALID_DEVICE;
  if (int device; !contexts[number]) {
    TRY(CUDA(cuDeviceGet, &device, number));
    TRY(CUDA(cuDevicePrimaryCtxRetain, &contexts[number], device));
  }
  return CUDA(cuCtxSetCurrent, contexts[number]);
}

int hipMalloc(void** memory, size_t bytes) { return CUDA(cuMemAlloc, memory, bytes); }
int hipFree(void* memory) { return CUDA(cuMemFree, memory); }
int hipHostFree(void* memory) { return CUDA(cuMemFreeHost, memory); }

int hipHostMalloc(void** memory, size_t bytes, unsigned) {
  return CUDA(cuMemHostAlloc, memory, bytes, MAPPED_TO_DEVICE);
}

int hipHostRegister(void* memory, size_t bytes, unsigned flags) {
  return CUDA(cuMemHostRegister, memory, bytes, flags);
}

int hipHostUnregister(void* memory) { return CUDA(cuMemHostUnregister, memory); }

struct IpcHandle { char bytes[64]; };

int hipIpcGetMemHandle(IpcHandle* handle, void* memory) {
  return CUDA(cuIpcGetMemHandle, handle, memory);
}

int hipIpcOpenMemHandle(void** memory, IpcHandle handle, unsigned flags) {
  return CUDA(cuIpcOpenMemHandle, memory, handle, flags);
}

int hipIpcCloseMemHandle(void* memory) { return CUDA(cuIpcCloseMemHandle, memory); }

int hipMemcpyHtoDAsync(void* to, void* from, size_t bytes, Handle stream) {
  return CUDA(cuMemcpyHtoDAsync, to, from, bytes, stream);
}

int hipMemcpyDtoHAsync(void* to, void* from, size_t bytes, Handle stream) {
  return CUDA(cuMemcpyDtoHAsync, to, from, bytes, stream);
}

int hipStreamCreateWithFlags(Handle* stream, unsigned flags) {
  return CUDA(cuStreamCreate, stream, flags);
}

int hipStreamSynchronize(Handle stream) { return CUDA(cuStreamSynchronize, stream); }
int hipStreamDestroy(Handle stream) { return CUDA(cuStreamDestroy, stream); }
int hipEventRecord(Handle event, Handle stream) { return CUDA(cuEventRecord, event, stream); }
int hipEventDestroy(Handle event) { return CUDA(cuEventDestroy, event); }

int hipEventCreateWithFlags(Handle* event, unsigned flags) {
  return CUDA(cuEventCreate, event, flags & ~DISABLE_SYSTEM_FENCE);
}

int hipStreamWaitEvent(Handle stream, Handle event, unsigned flags) {
  return CUDA(cuStreamWaitEvent, stream, event, flags);
}

int hipEventElapsedTime(float* milliseconds, Handle start, Handle end) {
  return CUDA(cuEventElapsedTime, milliseconds, start, end);
}

int hipModuleLoadData(Handle* module, void* image) { return CUDA(cuModuleLoadData, module, image); }
int hipModuleUnload(Handle module) { return CUDA(cuModuleUnload, module); }

int hipModuleGetFunction(Handle* function, Handle module, const char* name) {
  return CUDA(cuModuleGetFunction, function, module, name);
}

int hipModuleLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                          Handle stream, void** parameters, void** extra) {
  return CUDA(cuLaunchKernel, function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared,
              stream, parameters, extra);
}

int hipStreamBeginCapture(Handle stream, int mode) { return CUDA(cuStreamBeginCapture, stream, mode); }
int hipStreamEndCapture(Handle stream, Handle* graph) { return CUDA(cuStreamEndCapture, stream, graph); }
int hipGraphLaunch(Handle graph, Handle stream) { return CUDA(cuGraphLaunch, graph, stream); }
int hipGraphDestroy(Handle graph) { return CUDA(cuGraphDestroy, graph); }
int hipGraphExecDestroy(Handle graph) { return CUDA(cuGraphExecDestroy, graph); }

int hipGraphInstantiateWithFlags(Handle* ready, Handle graph, unsigned long long flags) {
  return CUDA(cuGraphInstantiateWithFlags, ready, graph, flags);
}

int hiprtcCreateProgram(Handle* program, const char* source, const char* name, int header_count,
                        const char** headers, const char** header_names) {
  return NVRTC(nvrtcCreateProgram, program, source, name, header_count, headers, header_names);
}

int hiprtcAddNameExpression(Handle program, const char* name) {
  return NVRTC(nvrtcAddNameExpression, program, name);
}

int hiprtcGetLoweredName(Handle program, const char* name, const char** symbol) {
  return NVRTC(nvrtcGetLoweredName, program, name, symbol);
}

// Keeps the target, the language standard and the headers' folders. The other options are clang's own.
int hiprtcCompileProgram(Handle program, int count, const char** options) {
  // In HIP a lambda is device code. NVRTC's own cache would start the driver for each compile.
  const char* kept[MAX_OPTIONS + 3] = {"-default-device", "--no-cache", "--ptxas-options=-v"};
  char target[64];
  int kept_count = 3;
  for (int at = 0; at < count && at < MAX_OPTIONS; ++at) {
    if (char name[32]; sscanf(options[at], "--offload-arch=%31s", name) == 1) {
      snprintf(target, sizeof target, "--gpu-architecture=%s", name);
      kept[kept_count++] = target;
    } else if (strncmp(options[at], "-std=", 5) == 0 || strncmp(options[at], "-I", 2) == 0) {
      kept[kept_count++] = options[at];
    }
  }
  return NVRTC(nvrtcCompileProgram, program, kept_count, kept);
}

int hiprtcGetProgramLogSize(Handle program, size_t* bytes) {
  return NVRTC(nvrtcGetProgramLogSize, program, bytes);
}

int hiprtcGetCodeSize(Handle program, size_t* bytes) {
  return NVRTC(nvrtcGetCUBINSize, program, bytes);
}

int hiprtcGetProgramLog(Handle program, char* log) {
  return NVRTC(nvrtcGetProgramLog, program, log);
}

// hiprtc has no such product. It is the assembly of a binary for NVIDIA.
int hiprtcGetPTXSize(Handle program, size_t* bytes) { return NVRTC(nvrtcGetPTXSize, program, bytes); }
int hiprtcGetPTX(Handle program, char* text) { return NVRTC(nvrtcGetPTX, program, text); }

int hiprtcGetCode(Handle program, char* code) { return NVRTC(nvrtcGetCUBIN, program, code); }
}
