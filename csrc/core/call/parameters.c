#include <string.h>

#include "core/call/job.h"

static bool allows(const gpuloss_parameter *parameter, double value) {
  if (parameter->kind == GPULOSS_ANY || (parameter->kind == GPULOSS_REAL_OR_ZERO && value == 0))
    return true;
  return value >= parameter->least && value <= parameter->most &&
         (parameter->kind != GPULOSS_WHOLE || value == floor(value));
}

gpuloss_status gl_check_parameters(const gl_job *job) {
  for (int i = 0; i < job->loss->info.parameter_count; i++) {
    const gpuloss_parameter *parameter = &job->loss->info.parameters[i];
    const double value = job->call->parameters[i];
    if (!allows(parameter, value))
      return GL_INVALID(job, "%s must be %s, not %g", parameter->name, parameter->range, value);
  }
  return GPULOSS_OK;
}

double gl_parameter_named(const gl_job *job, const char *name, double otherwise) {
  for (int i = 0; i < job->loss->info.parameter_count; i++) {
    if (strcmp(job->loss->info.parameters[i].name, name) == 0) return job->call->parameters[i];
  }
  return otherwise;
}
