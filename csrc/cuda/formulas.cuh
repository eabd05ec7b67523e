/* The C formulas as types that kernels take: one struct per line of the table. */
#ifndef GL_CUDA_FORMULAS_CUH
#define GL_CUDA_FORMULAS_CUH

#include "core/plan.h"
#include "losses/prelude.h"

template <class real>
struct Formulas {
#include "losses/formulas.h"
};

template <class real>
using RowState = typename Formulas<real>::row_state;

#define FORWARD_AS(step, function)                 \
  template <class real, class... Arguments>        \
  GL_INLINE auto step(Arguments... arguments) {    \
    return Formulas<real>::function(arguments...); \
  }
#define FORWARD_TO(name, step) FORWARD_AS(step, name##_##step)

/* The bases choose a formula's kernels. */
struct Pointwise {
  static constexpr int STATISTICS = 0, FLOATS = GL_TILE, LIKELIHOOD = 0;
};
struct Summed {
  static constexpr int OUTPUTS = 1, LOCATES = 0, PASSES = 1;
};
struct OverList {};

#define POINTWISE_TYPE(name, inputs, parameters, switches, weight, fault_function)            \
  struct name##_formula : Pointwise {                                                         \
    static constexpr int INPUTS = inputs, SWITCHES = switches;                                \
    static constexpr bool WEIGHTED = weight != GL_NO_WEIGHT,                                  \
                          CHECKED =                                                           \
                              &Formulas<float>::fault_function != &Formulas<float>::no_fault; \
    FORWARD_AS(fault, fault_function)                                                         \
    FORWARD_TO(name, term)                                                                    \
    FORWARD_TO(name, derivative)                                                              \
  };

#define SUMMED_TYPE(name, inputs, parameters, label, weight, peak_count, sums, saved, cancels) \
  struct name##_formula : Summed {                                                             \
    static constexpr int INPUTS = GL_ELEMENT_SIZE(inputs, weight), PEAKS = peak_count,         \
                         SUMS = sums, SAVED = saved,                                           \
                         GRADIENTS = label == GL_NO_LABEL ? INPUTS : inputs;                   \
    static constexpr gl_label_kind LABEL = label;                                              \
    static constexpr bool CANCELS = cancels, WEIGHTED = weight != GL_NO_WEIGHT;                \
    FORWARD_TO(name, peaks)                                                                    \
    FORWARD_TO(name, rebase)                                                                   \
    FORWARD_TO(name, accumulate)                                                               \
    FORWARD_TO(name, term)                                                                     \
    FORWARD_TO(name, derivative)                                                               \
  };

/* These change constants of the type above. */
#define DERIVED_TYPE(name, ...)                  \
  struct name##_formula : base::name##_formula { \
    static constexpr int __VA_ARGS__;            \
  };

#define MONITORED_TYPE(name, inputs, parameters, count)     \
  namespace base {                                          \
  GL_MONITORED_AS(POINTWISE_TYPE, name, inputs, parameters) \
  }                                                         \
  struct name##_formula : base::name##_formula {            \
    static constexpr int STATISTICS = count;                \
    FORWARD_TO(name, statistics)                            \
  };

#define LIKELIHOOD_TYPE(name, inputs, fault)            \
  namespace base {                                      \
  GL_LIKELIHOOD_AS(POINTWISE_TYPE, name, inputs, fault) \
  }                                                     \
  DERIVED_TYPE(name, FLOATS = GL_TILE / 2, LIKELIHOOD = 1)

#define STATISTICS_TYPE(name, inputs, parameters, peaks, sums, saved, outputs, locates)           \
  namespace base {                                                                                \
  SUMMED_TYPE(name, inputs, parameters, GL_CLASS_OR_IGNORED, GL_NO_WEIGHT, peaks, sums, saved, 0) \
  }                                                                                               \
  DERIVED_TYPE(name, OUTPUTS = outputs, LOCATES = locates)

#define DIVERGENCE_TYPE(name, inputs, parameters, takes_logs) \
  namespace base {                                            \
  GL_SECOND_PASS(SUMMED_TYPE, name, inputs, parameters)       \
  }                                                           \
  DERIVED_TYPE(name, PASSES = 2, TAKES_LOGS = takes_logs)

#define LIST_TYPE(name, inputs)      \
  struct name##_formula : OverList { \
    FORWARD_TO(name, term)           \
    FORWARD_TO(name, derivative)     \
  };

GL_POINTWISE_FORMULAS(POINTWISE_TYPE)
GL_MONITORED_LOSSES(MONITORED_TYPE)
GL_LIKELIHOODS(LIKELIHOOD_TYPE)
GL_SUMMED_FORMULAS(SUMMED_TYPE)
GL_STATISTICS_FORMULAS(STATISTICS_TYPE)
GL_FIRST_PASS(SUMMED_TYPE)
GL_DIVERGENCE_FORMULAS(DIVERGENCE_TYPE)
GL_LIST_LOSSES(LIST_TYPE)

/* The plan's parameters in registers. The first SWITCHES are the bits of `switches`. */
template <int SWITCHES = 0, class real>
GL_INLINE void read_parameters(const gl_plan &plan, real *parameters, int switches = 0) {
#pragma unroll
  for (int i = 0; i < GL_MAX_PARAMETERS; i++) {
    parameters[i] = REAL_IS_FLOAT ? plan.float_parameters[i] : (real)plan.parameters[i];
    if (i < SWITCHES) parameters[i] = (real)(switches >> i & 1);
  }
}

/* Of a backward kernel. */
GL_INLINE bool has_nothing_to_do(const gl_plan &plan) {
  return gl_guess_was_right(&plan, blockIdx.x == 0 && threadIdx.x == 0);
}

#endif
