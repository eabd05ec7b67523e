/* The kernels of one family. The build compiles this file once for each, with its GL_LOSSES and
 * with GL_FAMILY, a header that includes them. */
#include "cuda/pointwise/pointwise.cuh"
#include "cuda/rows/choice.cuh"
#include "cuda/rows/list_rows.cuh"

template <class Declared>
static gpuloss_status launch_declared(gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                      const gl_context *context) {
  static_assert(GL_TRAIT(engine) == GL_OVERLAPS || !GL_TRAIT(parameters[GL_OPEN_BOUNDS].name),
                "a plan has no room for so many parameters");
  if constexpr (GL_HAS(row.term)) {
    return launch_rows<OfRows<Declared>>(plan, pass, gpu, context);
  } else if constexpr (GL_TRAIT(engine) == GL_LISTS) {
    return launch_lists<OfElements<Declared>>(plan, pass, gpu, context);
  } else if constexpr (GL_HAS(element.term)) {
    return launch_elements<OfElements<Declared>>(plan, pass, gpu, context);
  } else {
    return GPULOSS_UNSUPPORTED; /* another loss's kernels serve it, or a whole engine's */
  }
}

/* Profilers show the struct's name. */
#define INSTANTIATE(name)                                                                 \
  struct name##_formula {                                                                 \
    template <class real>                                                                 \
    struct In {                                                                           \
      static constexpr const auto *own = &Formulas<real>::name;                           \
    };                                                                                    \
  };                                                                                      \
  gpuloss_status gl_cuda_##name(gl_plan *plan, gl_pass pass, const gl_context *context) { \
    gl_gpu gpu;                                                                           \
    GL_TRY(gl_current_gpu(context, &gpu));                                                \
    return launch_declared<name##_formula>(plan, pass, gpu, context);                     \
  }
GL_LOSSES(INSTANTIATE)
