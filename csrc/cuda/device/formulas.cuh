/* Turns a loss's declaration into a type that kernels take. Its descriptor becomes constants, and
 * its steps become calls that are inlined. */
#ifndef GL_CUDA_DEVICE_FORMULAS_CUH
#define GL_CUDA_DEVICE_FORMULAS_CUH

#include <type_traits>

#include "core/plan/plan.h"
#include "formulas/prelude.h"

/* Each object has its own family of losses in here, or none. */
namespace {
template <class real>
struct Formulas {
#include "formulas/steps.h"
#ifdef GL_FAMILY
#include GL_FAMILY
#endif
};
}  // namespace

template <class real>
using RowState = typename Formulas<real>::row_state;

struct Place {
  int64_t column;
  bool is_label;

  template <class real>
  __device__ __forceinline__ typename Formulas<real>::place in() const {
    return {column, is_label};
  }
};

/* `Declared::In<real>::own` points to the declaration. nvcc mangles a variable template here. */
#define GL_DECLARED(real, step) Declared::template In<real>::own->step
#define GL_TRAIT(trait) Declared::template In<float>::own->loss.trait
#define GL_HAS(step) (GL_DECLARED(float, step) != nullptr)
#define GL_FORWARD_TO(group, step)                      \
  template <class real, class... Arguments>             \
  GL_INLINE auto step(Arguments... arguments) {         \
    constexpr auto own = GL_DECLARED(real, group.step); \
    return own(arguments...);                           \
  }

template <class Declared>
struct OfElements {
  static constexpr int INPUTS = gl_count_data(&GL_DECLARED(float, loss)),
                       SWITCHES = GL_TRAIT(switches),
                       STATISTICS = gl_count_names(GL_TRAIT(statistics), GPULOSS_MAX_STATISTICS),
                       APART = GL_TRAIT(apart), FLOATS = GL_TRAIT(is_long) ? GL_TILE / 2 : GL_TILE;
  static constexpr bool WEIGHTED = gl_weight_of(&GL_DECLARED(float, loss)) != GL_NO_WEIGHT,
                        CHECKED = GL_HAS(element.fault), LONG = GL_TRAIT(is_long),
                        SUMS_GRADIENTS = GL_TRAIT(sums_gradients), IDENTITY = GL_TRAIT(is_identity),
                        INTERNAL = GL_TRAIT(is_internal);

  GL_FORWARD_TO(element, term)
  GL_FORWARD_TO(element, derivative)
  GL_FORWARD_TO(element, statistics)

  template <class real>
  GL_INLINE const char *fault(const real *x) {
    constexpr auto own = GL_DECLARED(real, element.fault);
    if constexpr (CHECKED) return own(x);
    return nullptr;
  }
};

template <class Declared>
struct FirstPassOf {
  template <class real>
  struct In {
    static constexpr const auto *own = GL_DECLARED(real, row.first_pass);
  };
};

/* The steps here take the inputs as they are and apply any transform, unless it IS_APPLIED. */
template <class Declared, bool IS_APPLIED = false>
struct OfRows {
  static constexpr gl_label_kind LABEL = gl_label_of(&GL_DECLARED(float, loss));
  static constexpr gl_weight_kind WEIGHT = gl_weight_of(&GL_DECLARED(float, loss));
  static constexpr int DATA = gl_count_data(&GL_DECLARED(float, loss)),
                       INPUTS = DATA + (WEIGHT == GL_ELEMENT_WEIGHT || WEIGHT == GL_CLASS_WEIGHT),
                       GRADIENTS = LABEL == GL_NO_LABEL ? INPUTS : DATA, PEAKS = GL_TRAIT(peaks),
                       WIDTH = GL_TRAIT(width), SUMS = GL_TRAIT(sums), SAVED = GL_TRAIT(saved),
                       OUTPUTS = gl_count_outputs(&GL_DECLARED(float, loss)),
                       PASSES = 1 + GL_HAS(row.first_pass);
  static constexpr bool WEIGHTED = WEIGHT != GL_NO_WEIGHT, CANCELS = GL_TRAIT(cancels),
                        LOCATES = GL_TRAIT(locates), TAKES_LOGS = GL_TRAIT(takes_logs),
                        TAKES_IMAGES = GL_TRAIT(takes_images), NOTES = GL_HAS(row.note),
                        LONG = GL_TRAIT(is_long), TRANSFORMS = GL_HAS(row.transform),
                        SUMS_GRADIENTS = GL_TRAIT(sums_gradients),
                        SCALES_SLOPES = GL_HAS(row.scale_slopes),
                        NEVER_STEPS = GL_TRAIT(never_steps);
  static_assert(LABEL != GL_CLASS || !(TAKES_IMAGES || TRANSFORMS), "these pick the class late");
  static_assert(PASSES == 1 || !TRANSFORMS, "a second pass takes -inf for an absent class");
  using FirstPass = OfRows<FirstPassOf<Declared>>;
  using Seen = OfRows<Declared, TRANSFORMS>;

  template <class real>
  GL_INLINE const char *fault(real label, int64_t width) {
    constexpr auto own = GL_DECLARED(real, row.fault);
    if constexpr (GL_HAS(row.fault)) return own(label, width);
    return nullptr;
  }

  template <class real>
  GL_INLINE real transform(real logit, Place at, const RowState<real> *row) {
    constexpr auto own = GL_DECLARED(real, row.transform);
    if constexpr (TRANSFORMS) return own(logit, at.in<real>(), row);
    return logit;
  }

  template <class real>
  struct Transformed {
    real x[INPUTS];

    __device__ __forceinline__ Transformed(const real *given, Place at, const RowState<real> *row) {
#pragma unroll
      for (int i = 0; i < INPUTS; i++) x[i] = given[i];
      if (!IS_APPLIED) x[0] = transform<real>(x[0], at, row);
    }
  };

  template <class real>
  GL_INLINE void peaks(const real *x, Place at, const RowState<real> *row, real *peak) {
    constexpr auto own = GL_DECLARED(real, row.peaks);
    if constexpr (PEAKS > 0) own(Transformed<real>(x, at, row).x, row, peak);
  }

  template <class real>
  GL_INLINE void rebase(const RowState<real> *row, const real *peak, real *sum) {
    constexpr auto own = GL_DECLARED(real, row.rebase);
    if constexpr (PEAKS > 0) own(row, peak, sum);
  }

  template <class real>
  GL_INLINE void accumulate(const real *x, Place at, const RowState<real> *row, real *sum) {
    constexpr auto own = GL_DECLARED(real, row.accumulate);
    if constexpr (SUMS > 0) own(Transformed<real>(x, at, row).x, at.in<real>(), row, sum);
  }

  template <class real>
  GL_INLINE double term(const RowState<real> *row, real *saved, int64_t label = -1) {
    constexpr auto own = GL_DECLARED(real, row.term);
    if constexpr (TRANSFORMS && LABEL == GL_CLASS_OR_IGNORED) {
      RowState<real> seen = *row;
      seen.picked = transform<real>(row->picked, {label, true}, row);
      return own(&seen, saved);
    } else {
      return own(row, saved);
    }
  }

  template <class real>
  GL_INLINE real derivative(int input, const real *x, Place at, const RowState<real> *row) {
    constexpr auto own = GL_DECLARED(real, row.derivative);
    const Transformed<real> seen(x, at, row);
    const real slope = own(input, seen.x, at.in<real>(), row);
    constexpr auto inner = GL_DECLARED(real, row.transform_slope);
    if constexpr (TRANSFORMS)
      return input == 0 ? slope * inner(seen.x[0], at.in<real>(), row) : slope;
    return slope;
  }

  GL_FORWARD_TO(row, note)
  GL_FORWARD_TO(row, recall)
  GL_FORWARD_TO(row, scale_slopes)
};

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
