/* Launching on a GPU, through the driver alone: no CUDA runtime is needed, of any version.
   Nothing here synchronises or allocates device memory, so a CUDA graph can capture a call. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#define DEVICE_TYPE kDLCUDA

__attribute__((weak)) void *TVMFFIEnvGetStream(int32_t device_type, int32_t device_id);
extern const char cs_cubin[], cs_ptx[];

enum { MAX_DEVICES = 64, ALIGNMENT = 256 };

/* The driver's CUlaunchAttribute and CUlaunchConfig. */
enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

typedef struct {
  int id;
  union {
    char bytes[64];
    void *pointer;
    int flag;
  } value;
} LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  LaunchAttribute *attributes;
  unsigned attribute_count;
} LaunchConfig;

static struct {
  int (*Init)(unsigned);
  int (*DriverGetVersion)(int *);
  int (*DeviceGet)(int *, int);
  int (*DevicePrimaryCtxRetain)(void **, int);
  int (*CtxPushCurrent_v2)(void *);
  int (*CtxPopCurrent_v2)(void **);
  int (*ModuleLoadData)(void **, const void *);
  int (*ModuleGetFunction)(void **, void *, const char *);
  int (*LaunchKernelEx)(const LaunchConfig *, void *, void **, void **);
  int (*GetErrorName)(int, const char **);
} cu;

typedef struct {
  void *context, *kernels[KERNEL_COUNT];
  bool ready;
} Device;

static Device devices[MAX_DEVICES];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static bool succeeded(Call *call, int status, const char *action) {
  const char *name = "an unknown error";
  if (status == 0) return true;
  cu.GetErrorName(status, &name);
  return fail(call, "MachineError", "%s on cuda:%d gave %s. The kernels are for %s. A newer GPU "
              "runs them too, with a driver for CUDA %s or newer.", action, call->device, name, TARGET, CUDA_RELEASE);
}

static bool find_driver(Call *call) {
  if (cu.GetErrorName) return true;
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) (cu.name = dlsym(driver, "cu" #name))
  return (driver && FIND(Init) && FIND(DriverGetVersion) && FIND(DeviceGet) &&
          FIND(DevicePrimaryCtxRetain) && FIND(CtxPushCurrent_v2) && FIND(CtxPopCurrent_v2) &&
          FIND(ModuleLoadData) && FIND(ModuleGetFunction) && FIND(LaunchKernelEx) &&
          FIND(GetErrorName)) ||
         fail(call, "MachineError", "No NVIDIA driver for CUDA 12 or newer was found (libcuda.so.1).");
}

/* A cubin runs on any driver of its major version. Only the PTX needs the minor one too. */
static bool check_driver(Call *call) {
  int version = 0;
  cu.DriverGetVersion(&version);
  return version / 1000 >= atoi(CUDA_RELEASE) ||
         fail(call, "MachineError", "The NVIDIA driver runs CUDA %d.%d; these kernels need one for "
              "CUDA %d.0 or newer. Update it, or build for CUDA 12: pip install '.[cuda12]', and "
              "set CONVSMITH_CUDA=12.", version / 1000, version % 1000 / 10, atoi(CUDA_RELEASE));
}

static bool load_kernels(Call *call, Device *device) {
  int handle;
  void *module, *popped;
  if (!find_driver(call) || !check_driver(call) ||
      !succeeded(call, cu.Init(0), "Starting the driver") ||
      !succeeded(call, cu.DeviceGet(&handle, call->device), "Finding the GPU") ||
      !succeeded(call, cu.DevicePrimaryCtxRetain(&device->context, handle), "Opening the GPU") ||
      !succeeded(call, cu.CtxPushCurrent_v2(device->context), "Selecting the GPU"))
    return false;
  /* A GPU of a later generation refuses the cubin, and its driver compiles the PTX. */
  int refusal = cu.ModuleLoadData(&module, cs_cubin);
  int status = refusal ? cu.ModuleLoadData(&module, cs_ptx) : 0;
  char action[160] = "Loading the kernels";
  if (status) {
    const char *name = "an unknown error";
    cu.GetErrorName(refusal, &name);
    snprintf(action, sizeof action, "The cubin gave %s. Loading the kernels from PTX", name);
  }
  for (int i = 0; i < KERNEL_COUNT && !status; i++)
    status = cu.ModuleGetFunction(device->kernels + i, module, KERNELS[i].name);
  cu.CtxPopCurrent_v2(&popped);
  return succeeded(call, status, action);
}

void cs_launch(Call *call, int64_t number, int64_t blocks, int64_t threads) {
  if (call->failed || call->reserved > call->workspace_size || blocks <= 0) return;
  if (blocks > INT32_MAX || (unsigned)call->device >= MAX_DEVICES) {
    fail(call, "InvalidValueError", "The call needs %ld blocks on cuda:%d; expected fewer than "
         "2^31, on one of the first %d GPUs.", blocks, call->device, MAX_DEVICES);
    return;
  }
  Device *device = devices + call->device;
  pthread_mutex_lock(&loading);
  bool ready = device->ready = device->ready || load_kernels(call, device);
  pthread_mutex_unlock(&loading);
  if (!ready || !succeeded(call, cu.CtxPushCurrent_v2(device->context), "Selecting the GPU")) return;
  void *parameters[2 * FIELD_COUNT], *popped;
  for (int i = 0; i < KERNELS[number].count; i++)
    parameters[i] = call->fields + KERNELS[number].fields[i];
  void *stream = call->stream ? *call->stream : TVMFFIEnvGetStream(kDLCUDA, call->device);
  LaunchAttribute early = {PROGRAMMATIC_STREAM_SERIALIZATION, {.flag = 1}};
  LaunchConfig config = {{blocks, 1, 1}, {threads, 1, 1}, 0, stream};
  if (call->starts_early) config.attributes = &early, config.attribute_count = 1;
  int status = cu.LaunchKernelEx(&config, device->kernels[number], parameters, NULL);
  cu.CtxPopCurrent_v2(&popped);
  succeeded(call, status, "Launching a kernel");
}

/* Every reservation comes before the first launch, so a workspace that is too small stops all. */
int64_t cs_reserve(Call *call, int64_t bytes) {
  int64_t start = ((int64_t)call->workspace + call->reserved + ALIGNMENT) & -ALIGNMENT;
  call->reserved += bytes + ALIGNMENT;
  return start;
}
