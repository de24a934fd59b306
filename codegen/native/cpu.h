/* Threads and scratch memory on a CPU. OpenMP gives the kernels PyTorch's pool and thread count. */
#include <pthread.h>

/* libgomp's own entry points. With `#pragma omp`, clang would bring a second pool, in libomp. */
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
int omp_get_max_threads(void), omp_get_num_threads(void), omp_get_thread_num(void);
void omp_set_num_threads(int threads);

#define DEVICE_TYPE kDLCPU

static bool has_pool, lost_pool;

/* OpenMP would wait for ever on the threads that a forked child does not have. */
static void after_fork(void) {
  lost_pool = has_pool;
  if (lost_pool) omp_set_num_threads(1);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

#ifdef __x86_64__
#include <cpuid.h>

/* Whether this CPU has AVX512_BF16, which no target requires. */
__attribute__((visibility("hidden"))) int32_t cs_has_bfloat16;

__attribute__((constructor)) static void find_bfloat16(void) {
  unsigned flags, b, c, d;
  cs_has_bfloat16 = __get_cpuid_count(7, 1, &flags, &b, &c, &d) && flags >> 5 & 1;
}
#endif

int64_t cs_threads(Call *call) { return lost_pool ? 1 : omp_get_max_threads(); }

typedef struct {
  Call *call;
  int64_t worker, parts;
} Job;

static void run_part(void *data) {
  Job *job = data;
  int64_t threads = omp_get_num_threads(), used = job->parts < threads ? job->parts : threads;
  if (omp_get_thread_num() < used) WORKERS[job->worker](job->call->fields, omp_get_thread_num(), used);
}

void cs_parallel(Call *call, int64_t worker, int64_t parts) {
  if (parts <= 1 || cs_threads(call) == 1) {
    WORKERS[worker](call->fields, 0, 1);
    return;
  }
  has_pool = true;
  /* Always all threads: asking for fewer makes OpenMP end the others and start them anew. */
  GOMP_parallel(run_part, &(Job){call, worker, parts}, 0, 0);
}

int64_t cs_reserve(Call *call, int64_t bytes) {
  void **block = malloc(bytes + 64);
  if (!block) return fail(call, "MachineError", "Out of memory for %ld bytes of scratch.", bytes);
  *block = call->block;
  call->block = block;
  return ((int64_t)block + 64) & -64;
}
