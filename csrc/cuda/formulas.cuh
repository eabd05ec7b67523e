/* The C formulas as types that kernels take: one struct per line of the table. */
#ifndef GL_CUDA_FORMULAS_CUH
#define GL_CUDA_FORMULAS_CUH

#include "core/plan.h"
#include "losses/prelude.h"
#include "losses/table.h"

template <class real>
struct Formulas {
#include "losses/formulas.h"
};

#define FORWARD_TO(name, step)                                       \
  template <class real, class... Arguments>                          \
  GL_INLINE auto step(Arguments... arguments) {                      \
    return Formulas<real>::name##_##step(arguments...);              \
  }

#define POINTWISE_TYPE(name, inputs, parameters) \
  struct name##_formula {                        \
    static constexpr int INPUTS = inputs;        \
    FORWARD_TO(name, term)                       \
    FORWARD_TO(name, derivative)                 \
  };

#define ROWWISE_TYPE(name, inputs, parameters, softmaxes, sums)                    \
  struct name##_formula {                                                          \
    static constexpr int INPUTS = inputs, SOFTMAXES = softmaxes, SUMS = sums;      \
    FORWARD_TO(name, accumulate)                                                   \
    FORWARD_TO(name, term)                                                         \
    FORWARD_TO(name, derivative)                                                   \
  };

GL_POINTWISE_FORMULAS(POINTWISE_TYPE)
GL_ROWWISE_LOSSES(ROWWISE_TYPE)

template <class real>
GL_INLINE const real *parameters_of(const gl_plan &plan) {
  if constexpr (sizeof(real) == sizeof(float)) {
    return plan.float_parameters;
  } else {
    return plan.parameters;
  }
}

#endif
