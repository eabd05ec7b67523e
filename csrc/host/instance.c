/* One family of losses in one precision. The build compiles this file twice for each, with GL_BITS,
 * its GL_LOSSES, and GL_FAMILY, a header that includes them. */
#include "formulas/descriptor.h"
#include "formulas/prelude.h"

#if GL_BITS == 32
typedef float real;
#else
typedef double real;
#endif

/* All formulas of a kind have one signature, of which each uses a part. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "formulas/steps.h"
#include GL_FAMILY

#if GL_BITS == 32
#define EXPORT(name) const declaration *const gl_float32_##name = &(name);
#else
#define EXPORT(name)                                    \
  const declaration *const gl_float64_##name = &(name); \
  const gl_loss *const gl_descriptor_##name = &(name).loss;
#endif
GL_LOSSES(EXPORT)
