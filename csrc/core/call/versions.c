/* Reads the structs of a caller that was compiled against an older or a newer header. */
#include <string.h>

#include "core/call/job.h"

enum { LARGEST_STRUCT = 4096 }; /* past this, struct_size was surely left unset */

/* Every struct that can grow starts with its size. */
static gpuloss_status adopt(const gl_job *job, const char *name, const void *given, size_t least,
                            void *own, size_t own_size) {
  if (!given) return GL_INVALID(job, "%s is NULL", name);
  const size_t size = *(const size_t *)given;
  if (size < least || size > LARGEST_STRUCT || size % sizeof(size_t) != 0)
    return GL_INVALID(job, "%s has struct_size %zu, where %zu is expected", name, size, own_size);
  for (size_t i = own_size; i < size; i++) {
    if (((const char *)given)[i] != 0)
      return gl_fail(job->report, GPULOSS_UNSUPPORTED,
                     "%s sets a field at byte %zu, which needs a newer gpuloss", name, i);
  }
  memset(own, 0, own_size);
  memcpy(own, given, size < own_size ? size : own_size);
  return GPULOSS_OK;
}

gpuloss_status gl_read_descriptors(gl_job *job, const gpuloss_call *given, gl_descriptors *own) {
  gpuloss_call *call = &own->call;
  GL_TRY(adopt(job, "call", given, offsetof(gpuloss_call, gradients), call, sizeof *call));
  job->call = call;
  if (call->head_count < 0 || call->head_count > GL_MAX_HEADS)
    return GL_INVALID(job, "head_count is %d, outside 0 to %d", call->head_count, GL_MAX_HEADS);
  const char *next = (const char *)call->heads;
  for (gpuloss_head *head = own->heads; head < own->heads + call->head_count; head++) {
    GL_TRY(adopt(job, "a head", next, offsetof(gpuloss_head, bias), head, sizeof *head));
    next += head->struct_size;
  }
  call->heads = own->heads;
  return GPULOSS_OK;
}

gpuloss_status gl_read_scaling(const gl_job *job, const gpuloss_scaling *given,
                               gpuloss_scaling *own) {
  return adopt(job, "scaling", given, offsetof(gpuloss_scaling, guess), own, sizeof *own);
}
