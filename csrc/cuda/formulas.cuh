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

#define FORWARD_TO(name, step)                          \
  template <class real, class... Arguments>             \
  GL_INLINE auto step(Arguments... arguments) {         \
    return Formulas<real>::name##_##step(arguments...); \
  }

#define POINTWISE_TYPE(name, inputs, parameters, switches)     \
  struct name##_formula {                                      \
    static constexpr int INPUTS = inputs, SWITCHES = switches; \
    FORWARD_TO(name, term)                                     \
    FORWARD_TO(name, derivative)                               \
  };

#define ROWWISE_TYPE(name, inputs, parameters, softmaxes, sums, term_sums)    \
  struct name##_formula {                                                     \
    static constexpr int INPUTS = inputs, SOFTMAXES = softmaxes, SUMS = sums, \
                         TERM_SUMS = term_sums;                               \
    FORWARD_TO(name, accumulate)                                              \
    FORWARD_TO(name, term)                                                    \
    FORWARD_TO(name, derivative)                                              \
  };

GL_POINTWISE_FORMULAS(POINTWISE_TYPE)
GL_ROWWISE_LOSSES(ROWWISE_TYPE)

/* The plan's parameters in registers. The first SWITCHES are the bits of `switches`. */
template <class real, int SWITCHES = 0>
struct Parameters {
  real at[GL_MAX_PARAMETERS];

  __device__ __forceinline__ explicit Parameters(const gl_plan &plan, int switches = 0) {
#pragma unroll
    for (int i = 0; i < GL_MAX_PARAMETERS; i++) {
      at[i] = sizeof(real) == sizeof(float) ? plan.float_parameters[i] : (real)plan.parameters[i];
      if (i < SWITCHES) at[i] = (real)(switches >> i & 1);
    }
  }
};

#endif
