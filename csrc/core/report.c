#include <stdarg.h>
#include <stdio.h>

#include "core/backend.h"

gpuloss_status gl_fail(gpuloss_report *report, gpuloss_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(report->message, sizeof report->message, format, arguments);
  va_end(arguments);
  return status;
}

gpuloss_status gl_require_workspace(const gl_context *context, size_t bytes) {
  if (context->workspace && context->workspace_bytes >= bytes) return GPULOSS_OK;
  context->report->workspace_bytes = bytes;
  return gl_fail(context->report, GPULOSS_SHORT_BUFFER, "workspace needs %zu bytes", bytes);
}
