/* What the launcher, the back end and the generated code share. None of this C computes results. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum Kind { EXACT, INDEX, FLAGS, NUMBER };

typedef struct {
  const char *name;
  enum Kind kind;
  int code, bits, rank;
  int64_t axes[4]; /* A size, or ~field for a named size. */
  int field;
  bool optional, written, may_drop_axis, may_slide;
  uint64_t may_be; /* One bit for each argument. */
  int spared_by;   /* An argument's position, or -1. */
} Argument;

/* Defines ARGUMENTS, the counts and positions that the launcher uses, and the workers. */
#include "generated.h"

enum { MESSAGE_SIZE = sizeof(((ConvsmithContext *)0)->error) };

typedef struct {
  int64_t fields[FIELD_COUNT]; /* First, so that generated code can hand the call back. */
  const char *failed;          /* The name of the error's class. */
  char *message;
  void *const *stream; /* A C caller's, or null for tvm-ffi's current one. */
  int device;
  bool starts_early; /* Whether kernels may start before the one ahead of them has ended. */
  /* CPU: the last block to free afterwards, which begins with the address of the one before.
     GPU: the caller's workspace, and how much of it is asked for. */
  void **block;
  char *workspace;
  int64_t workspace_size, reserved;
} Call;

int32_t cs_host(int64_t *fields);
void cs_fail(Call *call, const char *error, const char *format, int64_t a, int64_t b, int64_t c,
             int64_t d);
