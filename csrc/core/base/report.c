#include <stdarg.h>
#include <stdio.h>

#include "core/base/report.h"

gpuloss_status gl_fail(gpuloss_report *report, gpuloss_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(report->message, sizeof report->message, format, arguments);
  va_end(arguments);
  return status;
}

gpuloss_status gl_require_workspace(const gl_context *context, size_t bytes) {
  if ((context->workspace ? context->workspace_bytes : 0) >= bytes) return GPULOSS_OK;
  context->report->workspace_bytes = bytes;
  return gl_fail(context->report, GPULOSS_SHORT_BUFFER, "workspace needs %zu bytes", bytes);
}

const char *gpuloss_status_message(int status) {
  /* Without a default, so that the compiler reports a status that has no case. */
  switch ((gpuloss_status)status) {
    case GPULOSS_OK:
      return "success";
    case GPULOSS_INVALID_ARGUMENT:
      return "an argument is invalid";
    case GPULOSS_UNSUPPORTED:
      return "the call is past a limit, or needs what this build lacks";
    case GPULOSS_SHORT_BUFFER:
      return "the saved buffer or the workspace is too short";
    case GPULOSS_NO_KERNEL_IMAGE:
      return "this build has no kernels that the GPU and its driver can run";
    case GPULOSS_CUDA_ERROR:
      return "the CUDA runtime reported an error";
    case GPULOSS_CALLBACK_FAILED:
      return "a callback failed";
    case GPULOSS_BAD_DATA:
      return "an input holds a value outside the loss's domain";
  }
  return "unknown status";
}
