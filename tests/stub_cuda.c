// A stand-in for libcuda.so.1, which runs nothing. It reports each launch, and refuses work without a context.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

typedef struct {
  const char *code, *name;
} Kernel;

typedef struct {  // in place of the real, opaque one
  uint64_t address, element, shape[3], strides[2], box[3], steps[3], modes, unused[2];
} TensorMap;

int (*on_launch)(const void* config, const Kernel* kernel, void** parameters);
int capturing;
static __thread intptr_t context;  // one more than its device

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  *function = strcmp(name, "cuGetProcAddress") ? dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) : cuGetProcAddress_v2;
  if (status) *status = !*function;
  return *function ? 0 : NOT_FOUND;
}

int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuGetErrorName(int error, const char** name) { return *name = "CUDA_ERROR_STUB", 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = 227 << 10, 0; }
int cuDevicePrimaryCtxRetain(intptr_t* primary, int device) { return *primary = device + 1, 0; }
int cuCtxSetCurrent(intptr_t wanted) { return context = wanted, 0; }
int cuCtxGetDevice(int* device) { return *device = context - 1, context ? 0 : INVALID_CONTEXT; }
int cuStreamGetId(void* stream, uint64_t* id) { return *id = (uint64_t)stream, 0; }
int cuStreamIsCapturing(void* stream, int* status) { return *status = capturing, 0; }
int cuKernelGetAttribute(int* value, int attribute, Kernel* kernel, int device) { return *value = 0, 0; }
int cuKernelSetAttribute(int attribute, int value, Kernel* kernel, int device) { return 0; }
int cuLibraryLoadData(const char** library, const char* code) { return *library = strdup(code), 0; }

int cuLibraryGetKernel(Kernel** kernel, const char* library, const char* name) {
  *kernel = malloc(sizeof(Kernel));
  **kernel = (Kernel){library, strdup(name)};
  return 0;
}

int cuTensorMapReplaceAddress(TensorMap* map, uint64_t address) {
  if (!context) return INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || address % 16) return INVALID_VALUE;
  return map->address = address, 0;
}

int cuTensorMapEncodeTiled(TensorMap* map, int element, uint32_t rank, uint64_t address, const uint64_t* shape,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  TensorMap made = {address, element, .modes = ((rank * 10 + interleave) * 10 + swizzle) * 100 + promotion * 10 + fill};
  for (int i = 0; i < 3; ++i) {
    if (!shape[i] || !box[i] || box[i] > 256 || (i < 2 && strides[i] % 16)) return INVALID_VALUE;
    made.shape[i] = shape[i], made.box[i] = box[i], made.steps[i] = steps[i];
    if (i < 2) made.strides[i] = strides[i];
  }
  memcpy(map, &made, sizeof made);
  return !context ? INVALID_CONTEXT : address % 16 ? INVALID_VALUE : 0;
}

int cuLaunchKernelEx(const void* config, const Kernel* kernel, void** parameters, void** extra) {
  return !context ? INVALID_CONTEXT : on_launch ? on_launch(config, kernel, parameters) : 0;
}
