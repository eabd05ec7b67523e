/* How a step of the core fails, and what it gets from the caller. */
#ifndef GL_CORE_BASE_REPORT_H
#define GL_CORE_BASE_REPORT_H

#include "gpuloss.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gl_context {
  void *stream;
  void *workspace;
  size_t workspace_bytes;
  gpuloss_report *report;
} gl_context;

/* Writes the message to the report and returns `status`. */
__attribute__((format(printf, 3, 4))) gpuloss_status gl_fail(gpuloss_report *report,
                                                             gpuloss_status status,
                                                             const char *format, ...);

/* Fails with GPULOSS_SHORT_BUFFER unless the context has this much workspace. */
gpuloss_status gl_require_workspace(const gl_context *context, size_t bytes);

#define GL_TRY(step)                           \
  do {                                         \
    const gpuloss_status status_ = (step);     \
    if (status_ != GPULOSS_OK) return status_; \
  } while (0)

#ifdef __cplusplus
}
#endif
#endif
