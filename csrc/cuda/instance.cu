/* The kernels of one loss. The build compiles this file once for each, with GL_LOSS and its
 * GL_LOSS_FILE set. */
#include "cuda/pointwise/pointwise.cuh"
#include "cuda/rows/choice.cuh"
#include "cuda/rows/list_rows.cuh"

#define PASTE(first, second) first##second
#define NAMED(first, second) PASTE(first, second)

/* Profilers show this name. */
#define DECLARED NAMED(GL_LOSS, _formula)
struct DECLARED {
  template <class real>
  struct In {
    static constexpr const auto *own = &Formulas<real>::GL_LOSS;
  };
};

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

gpuloss_status NAMED(gl_cuda_, GL_LOSS)(gl_plan *plan, gl_pass pass, const gl_context *context) {
  gl_gpu gpu;
  GL_TRY(gl_current_gpu(context, &gpu));
  return launch_declared<DECLARED>(plan, pass, gpu, context);
}
