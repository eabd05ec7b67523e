/* One loss in one precision. The build compiles this file twice for each, with GL_LOSS, its
 * GL_LOSS_FILE and GL_BITS set. */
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
#include GL_LOSS_FILE

#define PASTE(prefix, name) prefix##name
#define NAMED(prefix, name) PASTE(prefix, name)

#if GL_BITS == 32
const declaration *const NAMED(gl_float32_, GL_LOSS) = &GL_LOSS;
#else
const declaration *const NAMED(gl_float64_, GL_LOSS) = &GL_LOSS;
const gl_loss *const NAMED(gl_descriptor_, GL_LOSS) = &GL_LOSS.loss;
#endif
