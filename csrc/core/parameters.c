#include "core/parameters.h"

#include "core/job.h"

static bool allows(const gl_parameter *parameter, double value) {
  if (parameter->kind == GL_UNCHECKED || (parameter->kind == GL_OR_ZERO && value == 0)) return true;
  return value >= parameter->least && value <= parameter->most &&
         (parameter->kind != GL_WHOLE || value == floor(value));
}

gpuloss_status gl_check_parameters(const gl_job *job) {
  for (int i = 0; i < job->loss->info.parameter_count; i++) {
    const gl_parameter *parameter = &job->loss->parameters[i];
    const double value = job->call->parameters[i];
    if (!allows(parameter, value))
      return GL_INVALID(job, "%s must be %s, not %g", parameter->name, parameter->range, value);
  }
  return GPULOSS_OK;
}
