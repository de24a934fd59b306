/* Calls a kernel with no TVM library at all. After the library's path, each word is `none`, an
   integer, or FILE:CODE:BITS:SIZE/STRIDE:... for a tensor that is mapped from a file. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) {
  fprintf(stderr, "%s: %s\n", kind, message);
}

int main(int count, char **words) {
  static TVMFFIAny values[32], result;
  static DLTensor tensors[32];
  static int64_t shapes[32][4], strides[32][4];
  void *library = dlopen(words[1], RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
  for (int i = 0; i < count - 2; i++) {
    char *word = words[i + 2], *axis;
    if (!strcmp(word, "none")) continue;
    if (word[0] != '/') {
      values[i].type_index = kTVMFFIInt, values[i].v_int64 = atol(word);
      continue;
    }
    DLTensor *tensor = tensors + i;
    int file = open(strtok(word, ":"), O_RDWR);
    tensor->data = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    tensor->dtype.code = atoi(strtok(NULL, ":"));
    tensor->dtype.bits = atoi(strtok(NULL, ":"));
    tensor->dtype.lanes = 1, tensor->device.device_type = kDLCPU;
    tensor->shape = shapes[i], tensor->strides = strides[i];
    for (; (axis = strtok(NULL, ":")); tensor->ndim++)
      sscanf(axis, "%ld/%ld", shapes[i] + tensor->ndim, strides[i] + tensor->ndim);
    values[i].type_index = kTVMFFIDLTensorPtr, values[i].v_ptr = tensor;
  }
  TVMFFISafeCallType run = dlsym(library, "__tvm_ffi_run");
  return run(NULL, values, count - 2, &result) != 0;
}
