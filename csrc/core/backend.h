/* What the host and CUDA engines each provide to the core. */
#ifndef GL_CORE_BACKEND_H
#define GL_CORE_BACKEND_H

#include "core/fast_ap.h"
#include "core/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The workspace of a reduced forward pass whose stream has no slot of its own. */
enum { GL_SUM_WORKSPACE_BYTES = 16 + 16 * GL_MAX_PARTIAL_SUMS };

typedef struct gl_context {
  void *stream;
  void *workspace;
  size_t workspace_bytes;
  gpuloss_report *report;
} gl_context;

typedef struct gl_backend {
  gpuloss_status (*pointwise)(gl_plan *plan, bool backward, const gl_context *context);
  gpuloss_status (*rowwise)(gl_plan *plan, bool backward, const gl_context *context);
  gpuloss_status (*normalize)(const gl_fast_ap *loss, bool backward, const gl_context *context);
  gpuloss_status (*rank)(const gl_fast_ap *loss, const gl_strip *strip, const gl_context *context);
  bool (*multiplies_halves)(void); /* into float32, for split products; NULL if it never does */
} gl_backend;

extern const gl_backend gl_host_backend;
extern const gl_backend gl_cuda_backend;

/* Writes the message to the report and returns `status`. */
__attribute__((format(printf, 3, 4))) gpuloss_status gl_fail(gpuloss_report *report,
                                                             gpuloss_status status,
                                                             const char *format, ...);

/* Fails with GPULOSS_SHORT_BUFFER unless the context has this much workspace. */
gpuloss_status gl_require_workspace(const gl_context *context, size_t bytes);

/* Fill in plan->launch for a GPU with this many multiprocessors. */
void gl_launch_by_chunk(gl_plan *plan, bool backward, int multiprocessors);
void gl_launch_by_row(gl_plan *plan, int multiprocessors);

#define GL_TRY(step)                           \
  do {                                         \
    const gpuloss_status status_ = (step);     \
    if (status_ != GPULOSS_OK) return status_; \
  } while (0)

#ifdef __cplusplus
}
#endif
#endif
