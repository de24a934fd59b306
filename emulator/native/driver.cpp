// Stands in for libcuda.so.1: two GPUs whose memory is the host's, and which interpret PTX.
// It keeps the hardware's launch limits and the rules of capture.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <numeric>

#include "parser.h"
#include "scheduler.h"

// What Python sets and reads.
extern "C" {
int emulator_sm = 121, emulator_driver_version = 99000, emulator_guard_end = 1;
int emulator_launches, emulator_early_launches, emulator_device;
void *emulator_stream;
// Above 0, a launch runs at most so many of its blocks, and adds a line to `emulator_profiles`.
int emulator_sample;
}

namespace {

enum { OK, INVALID_VALUE, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT,
       NO_BINARY_FOR_GPU = 209, INVALID_PTX = 218, UNSUPPORTED_PTX_VERSION = 222, NOT_FOUND = 500,
       CAPTURE_UNSUPPORTED = 900, CAPTURE_IMPLICIT = 906 };
enum { PROCESSOR_COUNT = 16, MAJOR = 75, MINOR = 76 };
enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

constexpr u32 MAX_SHARED_BYTES = 48 << 10;

std::string profiles, refusal;

struct Function {
  const Kernel &kernel;
  intptr_t context;
  bool backwards = false;
  std::vector<Warp> warps;
};

// While it exists, a touch of a guard page names the instruction before the process dies.
struct FaultReport {
  struct sigaction before, ours = {};

  FaultReport() {
    ours.sa_handler = [](int) { say("An address is outside every tensor"); };
    ours.sa_flags = SA_RESETHAND;
    sigaction(SIGSEGV, &ours, &before);
  }
  ~FaultReport() { sigaction(SIGSEGV, &before, nullptr); }
};

struct Launch {
  Function *function;
  u32 blocks, threads, dynamic_bytes;
  bool starts_early;
  std::vector<u64> parameters;

  void run() {
    static std::mutex one_at_a_time;
    std::lock_guard lock(one_at_a_time);
    const Kernel &kernel = *(running_kernel = &function->kernel);
    Block block{&kernel, kernel.variables, parameters};
    block.variables[DYNAMIC_SHARED] = {SHARED, kernel.shared_bytes, dynamic_bytes};
    block.shared.resize(kernel.shared_bytes + dynamic_bytes);
    block.starts_early = starts_early;
    FaultReport report;
    if (emulator_sample) return run_sample(block);
    bool backwards = function->backwards = !function->backwards;
    Scheduler scheduler(kernel, function->warps, backwards, nullptr);
    for (u32 k = 0; k < blocks; k++)
      scheduler.run_block(block, backwards ? blocks - 1 - k : k, blocks, threads);
  }

  void run_sample(Block &block) {
    Profile profile(*block.kernel);
    Scheduler scheduler(*block.kernel, function->warps, false, &profile);
    // Steps of the golden ratio spread evenly, and keep in time with no row of tiles.
    u64 step = blocks * 0.6180339887 + 1;
    while (std::gcd(step, blocks) > 1) step++;
    accesses = &profile.pending;
    for (u64 k = 1; k <= std::min<u64>(blocks, emulator_sample); k++)
      scheduler.run_block(block, k * step % blocks, blocks, threads);
    accesses = nullptr;
    profiles += "{\"kernel\": \"" + block.kernel->name + "\", \"blocks\": " + std::to_string(blocks) +
                ", \"threads\": " + std::to_string(threads) + ", \"shared_bytes\": " +
                std::to_string(block.shared.size()) + ", " + profile.json() + "}\n";
  }
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfiguration {
  unsigned x, y, z, threads, threads_y, threads_z, shared;
  void *stream;
  const LaunchAttribute *attributes;
  unsigned attribute_count;
};

using Graph = std::vector<Launch>;

void *capturing;
Graph *recorded;
thread_local std::vector<intptr_t> contexts;
std::map<char *, std::pair<char *, size_t>> mappings;

int outside_capture() { return recorded ? CAPTURE_UNSUPPORTED : OK; }

}  // namespace

extern "C" {

// One JSON object a line, for each launch that was sampled since the last call.
const char *emulator_profiles() {
  static std::string taken;
  return (taken = std::exchange(profiles, "")).c_str();
}

int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int *version) { return *version = emulator_driver_version, OK; }
int cuGetErrorName(int status, const char **name) {
  static char text[32];
  snprintf(text, sizeof text, "emulated error %d", status);
  return *name = status == INVALID_PTX ? refusal.c_str() : text, OK;
}
int cuDeviceGet(int *device, int index) { return *device = index, index < 2 ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int size, int) { return snprintf(name, size, "emulated GPU"), OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  if (attribute != MAJOR && attribute != MINOR && attribute != PROCESSOR_COUNT) return INVALID_VALUE;
  *value = attribute == MAJOR ? emulator_sm / 10 : attribute == MINOR ? emulator_sm % 10 : 132;
  return device < 2 ? OK : INVALID_DEVICE;
}
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { return *context = device + 1, OK; }
int cuCtxSetCurrent(intptr_t context) { return contexts = {context}, OK; }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts.push_back(context), OK; }
int cuCtxPopCurrent_v2(intptr_t *context) { return *context = contexts.back(), contexts.pop_back(), OK; }
int cuCtxSynchronize() { return outside_capture(); }

// Like a GPU of a later generation it refuses every cubin, so the launcher falls back on the PTX.
int cuModuleLoadData(Parser **module, const char *image) {
  if (contexts.empty()) return INVALID_CONTEXT;
  if (!strncmp(image, "\177ELF", 4)) return NO_BINARY_FOR_GPU;
  if (!strstr(image, ".entry")) return INVALID_IMAGE;
  try {
    *module = new Parser(image);
  } catch (const Unknown &error) {
    return refusal = error.what(), INVALID_PTX;
  }
  // PTX 8 came with CUDA 12, and PTX 9 with CUDA 13.
  if ((*module)->version / 10 + 4 > emulator_driver_version / 1000) return UNSUPPORTED_PTX_VERSION;
  return (*module)->sm > emulator_sm ? NO_BINARY_FOR_GPU : OK;
}

int cuModuleGetFunction(Function **function, Parser *module, const char *name) {
  if (!module->kernels.count(name)) return NOT_FOUND;
  return *function = new Function{module->kernels[name], contexts.back()}, OK;
}

int cuLaunchKernelEx(const LaunchConfiguration *c, Function *function, void **parameters, void **) {
  const Kernel &kernel = function->kernel;
  if (contexts.empty() || contexts.back() != function->context) return INVALID_CONTEXT;
  // The other axes, whose limits are lower, are not emulated, so they must not be used.
  if (c->x < 1 || c->x > INT32_MAX || c->y != 1 || c->z != 1 || c->threads < 1 || c->threads_y != 1 ||
      c->threads_z != 1 || c->threads > std::min(kernel.max_threads, 1024u) ||
      c->shared + kernel.shared_bytes > MAX_SHARED_BYTES || kernel.parameter_bytes.size() * 8 > 4096)
    return INVALID_VALUE;
  Launch launch{function, c->x, c->threads, c->shared, false, {}};
  for (unsigned k = 0; k < c->attribute_count; k++)
    if (c->attributes[k].id == PROGRAMMATIC_STREAM_SERIALIZATION)
      launch.starts_early = c->attributes[k].value[0];
  emulator_launches++, emulator_early_launches += launch.starts_early;
  emulator_stream = c->stream, emulator_device = function->context - 1;
  for (int bytes : kernel.parameter_bytes) memcpy(&launch.parameters.emplace_back(), *parameters++, bytes);
  if (!recorded) return launch.run(), OK;
  recorded->push_back(launch);
  return c->stream == capturing ? OK : CAPTURE_IMPLICIT;
}

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, void *stream,
                   void **parameters, void **extra) {
  LaunchConfiguration configuration{x, y, z, threads, threads_y, threads_z, shared, stream};
  return cuLaunchKernelEx(&configuration, function, parameters, extra);
}

// A block lies against a page that cannot be touched: at its end or, when asked, at its start.
int cuMemAlloc_v2(char **address, size_t size) {
  size_t page = getpagesize(), room = (size + page - 1) / page * page;
  char *base = (char *)mmap(nullptr, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED || mprotect(base + page, room, PROT_READ | PROT_WRITE)) return INVALID_VALUE;
  *address = base + page + (emulator_guard_end ? room - size : 0);
  mappings[*address] = {base, room + 2 * page};
  return outside_capture();
}
int cuMemFree_v2(char *address) {
  munmap(mappings[address].first, mappings[address].second);
  return mappings.erase(address), OK;
}
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { return memcpy(to, from, size), outside_capture(); }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { return cuMemcpyHtoD_v2(to, from, size); }

int cuStreamCreate(void **stream, unsigned) { return *stream = new char, OK; }
int cuStreamBeginCapture_v2(void *stream, int) { return capturing = stream, recorded = new Graph, OK; }
int cuStreamEndCapture(void *, Graph **graph) { return *graph = recorded, recorded = nullptr, OK; }
int cuGraphInstantiateWithFlags(Graph **to, Graph *from, uint64_t) { return *to = new Graph(*from), OK; }
int cuGraphUpload(Graph *, void *) { return OK; }
int cuGraphDestroy(Graph *graph) { return delete graph, OK; }
int cuGraphExecDestroy(Graph *graph) { return delete graph, OK; }
int cuGraphLaunch(Graph *graph, void *) {
  for (Launch &launch : *graph) launch.run();
  return OK;
}

using Time = std::chrono::steady_clock::time_point;
int cuEventCreate(Time **event, unsigned) { return *event = new Time, OK; }
int cuEventDestroy_v2(Time *event) { return delete event, OK; }
int cuEventRecord(Time *event, void *) { return *event = std::chrono::steady_clock::now(), OK; }
int cuEventElapsedTime(float *milliseconds, Time *start, Time *end) {
  return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), OK;
}
}
