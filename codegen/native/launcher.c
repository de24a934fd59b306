/* A library's entry points, for tvm-ffi and for plain C. All check the DLPack arguments
   against the signature, then run. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#include "call.h"
#include "overlap.h"

/* Only the tvm-ffi entry point uses it, so a C program need not link with libtvm_ffi. */
#pragma weak TVMFFIErrorSetRaisedFromCStr

static bool fail(Call *call, const char *error, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(call->message, MESSAGE_SIZE, format, arguments);
  va_end(arguments);
  call->failed = error;
  return false;
}

void cs_fail(Call *call, const char *error, const char *format, int64_t a, int64_t b, int64_t c,
             int64_t d) {
  fail(call, error, format, a, b, c, d);
}

#include BACK_END

typedef struct {
  char text[160];
} Text;

static Text dtype_text(int code, int bits) {
  static const char *const names[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  Text t = {"bool"};
  if (code != kDLBool) snprintf(t.text, sizeof t.text, "%s%d", code < 6 ? names[code] : "float", bits);
  return t;
}

static Text shape_text(const DLTensor *tensor) {
  Text t = {"("};
  for (int i = 0; i < tensor->ndim && i < 6; i++)
    sprintf(t.text + strlen(t.text), i ? ", %ld" : "%ld", tensor->shape[i]);
  strcat(t.text, tensor->ndim == 1 ? ",)" : ")");
  return t;
}

static Text device_text(DLDevice device) {
  Text t = {"cpu"};
  if (device.device_type != kDLCPU)
    snprintf(t.text, sizeof t.text, "%s:%d", device.device_type == kDLCUDA ? "cuda" : "device",
             device.device_id);
  return t;
}

static const DLTensor *tensor_of(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFIDLTensorPtr) return value->v_ptr;
  if (value->type_index == kTVMFFITensor) return (const DLTensor *)(value->v_obj + 1);
  return NULL;
}

static bool check_dtype(Call *call, const Argument *argument, DLDataType dtype) {
  bool integer = dtype.code == kDLInt && (dtype.bits == 32 || dtype.bits == 64);
  bool fits = argument->kind == EXACT
                  ? dtype.code == argument->code && dtype.bits == argument->bits
                  : integer || (argument->kind == FLAGS && dtype.code == kDLBool);
  if (fits && dtype.lanes == 1) return true;
  Text exact = dtype_text(argument->code, argument->bits);
  const char *expected[] = {exact.text, "int32 or int64", "bool, int32 or int64"};
  return fail(call, "InvalidTypeError", "%s has dtype %s; expected %s.", argument->name,
              dtype_text(dtype.code, dtype.bits).text, expected[argument->kind]);
}

static bool check_device(Call *call, const Argument *argument, DLDevice device) {
  /* Pinned host memory is ordinary memory to a CPU kernel, and managed memory to any. */
  if (device.device_type == kDLCUDAHost) device.device_type = kDLCPU;
  if (device.device_type == kDLCUDAManaged) device.device_type = DEVICE_TYPE;
  if (device.device_type == kDLCPU) device.device_id = 0;
  if (argument == ARGUMENTS) call->device = device.device_id;
  if (device.device_type == DEVICE_TYPE && device.device_id == call->device) return true;
  return fail(call, "InvalidValueError", "%s is on %s; expected %s.", argument->name,
              device_text(device).text, device_text((DLDevice){DEVICE_TYPE, call->device}).text);
}

/* `origins` has the argument that gave each named size its value. */
static bool bind_tensor(Call *call, const Argument *argument, const DLTensor *tensor,
                        const Argument **origins, Region *region) {
  const char *name = argument->name;
  int rank = argument->rank;
  if (tensor->ndim != rank && tensor->ndim != rank - argument->may_drop_axis)
    return fail(call, "InvalidValueError",
                argument->may_drop_axis ? "%s has shape %s; expected %d dimensions, or one fewer."
                                        : "%s has shape %s; expected %d dimension(s).",
                name, shape_text(tensor).text, rank);
  if (!check_dtype(call, argument, tensor->dtype) || !check_device(call, argument, tensor->device))
    return false;
  int64_t address = (int64_t)tensor->data + tensor->byte_offset, itemsize = tensor->dtype.bits / 8;
  int64_t *fields = call->fields + argument->field, elements = 1;
  region->address = region->begin = fields[0] = address;
  region->itemsize = fields[1] = itemsize;
  region->end = address + itemsize;
  region->rank = rank;
  for (int axis = rank - 1; axis >= 0; axis--) {
    int64_t size = axis < tensor->ndim ? tensor->shape[axis] : 1, expected = argument->axes[axis];
    const Argument *origin = NULL;
    if (expected < 0) {
      if (!origins[~expected - FIRST_SIZE]) {
        origins[~expected - FIRST_SIZE] = argument;
        call->fields[~expected] = size;
      }
      origin = origins[~expected - FIRST_SIZE];
      expected = call->fields[~expected];
    }
    if (size != expected)
      return fail(call, "InvalidValueError", "%s has shape %s; expected size %ld on axis %d%s%s.",
                  name, shape_text(tensor).text, expected, axis, origin ? ", to match " : "",
                  origin ? origin->name : "");
    int64_t stride = size == 1 ? 0 : tensor->strides ? tensor->strides[axis] : elements;
    fields[2 + axis] = stride;
    region->sizes[axis] = size;
    region->steps[axis] = stride * itemsize;
    *(stride < 0 ? &region->begin : &region->end) += stride * itemsize * (size - 1);
    elements *= size;
  }
  if (elements == 0) region->end = region->begin;
  if (elements && (!tensor->data || address & (itemsize - 1)))
    return fail(call, "InvalidValueError",
                "%s is at address %#lx; expected real memory, aligned to its %ld-byte elements.",
                name, address, itemsize);
  return true;
}

static bool check_overlaps(Call *call, const Region *regions) {
  for (int i = 0; i < ARGUMENT_COUNT; i++) {
    const Argument *output = ARGUMENTS + i;
    if (!output->written || !regions[i].itemsize) continue;
    if (output->spared_by >= 0 && regions[output->spared_by].itemsize) continue;
    Region distinct = output->may_slide ? without_sliding(regions[i]) : regions[i];
    if (overlaps_itself(&distinct))
      return fail(call, "InvalidValueError",
                  "%s overlaps itself, as an expanded tensor does; expected an output with separate "
                  "memory for each element.", output->name);
    for (int j = 0; j < ARGUMENT_COUNT; j++)
      if (j != i && regions[j].itemsize && overlaps(regions + i, regions + j) &&
          !(output->may_be >> j & 1 && identical(regions + i, regions + j)))
        return fail(call, "InvalidValueError", "%s overlaps %s; expected separate memory.",
                    output->name, ARGUMENTS[j].name);
  }
  return true;
}

static bool bind(Call *call, const TVMFFIAny *values, int32_t count) {
  const Argument *origins[SIZE_COUNT] = {0};
  Region regions[ARGUMENT_COUNT];
  if (count > ARGUMENT_COUNT + 1)
    return fail(call, "InvalidTypeError", "The kernel got %d arguments; expected at most %d.", count,
                ARGUMENT_COUNT + 1);
  for (int i = 0; i < ARGUMENT_COUNT; i++) {
    const Argument *argument = ARGUMENTS + i;
    const TVMFFIAny *value = values + i + (i >= WORKSPACE_AT);
    int type = value < values + count ? value->type_index : kTVMFFINone;
    regions[i].itemsize = 0;
    if (type == kTVMFFINone) {
      if (!argument->optional)
        return fail(call, "InvalidTypeError", "%s is None; expected a tensor.", argument->name);
    } else if (argument->kind == NUMBER) {
      if (type != kTVMFFIInt && type != kTVMFFIBool)
        return fail(call, "InvalidTypeError", "%s has another type; expected an integer.",
                    argument->name);
      call->fields[argument->field] = value->v_int64;
    } else if (!tensor_of(value)) {
      return fail(call, "InvalidTypeError", "%s is a plain Python or C value; expected a tensor.",
                  argument->name);
    } else if (!bind_tensor(call, argument, tensor_of(value), origins, regions + i)) {
      return false;
    }
  }
  const DLTensor *workspace = count > WORKSPACE_AT ? tensor_of(values + WORKSPACE_AT) : NULL;
  if (workspace) {
    static const Argument bytes = {"workspace", EXACT, kDLUInt, 8};
    if (!check_dtype(call, &bytes, workspace->dtype) || !check_device(call, &bytes, workspace->device))
      return false;
    call->workspace = (char *)workspace->data + workspace->byte_offset;
    call->workspace_size = workspace->ndim == 1 ? workspace->shape[0] : 0;
  }
  return check_overlaps(call, regions);
}

/* Returns 0, or the bytes of workspace that it must be called with. */
static int64_t run(Call *call, const TVMFFIAny *values, int32_t count) {
  if (bind(call, values, count)) cs_host(call->fields);
  for (void **before; call->block; call->block = before) before = *call->block, free(call->block);
  return !call->failed && call->reserved > call->workspace_size ? call->reserved : 0;
}

static int run_for_ffi(const TVMFFIAny *values, int32_t count, TVMFFIAny *result, bool early) {
  char kind[64], message[MESSAGE_SIZE];
  Call call = {.message = message, .starts_early = early};
  int64_t needed = run(&call, values, count);
  if (call.failed) {
    snprintf(kind, sizeof kind, "convsmith.%s", call.failed);
    TVMFFIErrorSetRaisedFromCStr(kind, message);
    return -1;
  }
  *result = (TVMFFIAny){.type_index = kTVMFFIInt};
  result->v_int64 = needed;
  return 0;
}

int __tvm_ffi_run(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  return run_for_ffi(values, count, result, false);
}

/* Programmatic dependent launch is safe only for kernels that wait before they touch memory. */
#if KERNELS_WAIT
int __tvm_ffi_run_early(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  return run_for_ffi(values, count, result, true);
}
#endif

/* The header's struct of arguments has one 8-byte member for each, in the signature's order. */
ConvsmithStatus C_ENTRY(const void *arguments, ConvsmithContext *context) {
  if (!context) return CONVSMITH_INVALID_ARGUMENT;
  TVMFFIAny values[ARGUMENT_COUNT + 1] = {0};
  for (int i = 0; arguments && i < ARGUMENT_COUNT; i++) {
    TVMFFIAny *value = values + i + (i >= WORKSPACE_AT);
    memcpy(&value->v_int64, (const int64_t *)arguments + i, sizeof(int64_t));
    if (ARGUMENTS[i].kind == NUMBER) value->type_index = kTVMFFIInt;
    else if (value->v_ptr) value->type_index = kTVMFFIDLTensorPtr;
  }
  Call call = {.message = context->error, .stream = &context->stream};
  if (context->workspace && context->workspace_bytes > 0) {
    call.workspace = context->workspace;
    call.workspace_size = context->workspace_bytes;
  }
  context->error[0] = 0;
  context->workspace_needed = run(&call, values, ARGUMENT_COUNT + 1);
  if (!call.failed) return context->workspace_needed ? CONVSMITH_NEEDS_WORKSPACE : CONVSMITH_OK;
  return strcmp(call.failed, "MachineError") ? CONVSMITH_INVALID_ARGUMENT : CONVSMITH_MACHINE_ERROR;
}
