/* The losses that the engines are instantiated for. */
#ifndef GL_LOSSES_TABLE_H
#define GL_LOSSES_TABLE_H

/* X(name, inputs, parameters, switches): the first `switches` parameters are 0 or 1. The kernels
 * hold a copy of the formula for each combination, so that no element pays for a branch. */
#define GL_POINTWISE_LOSSES(X) \
  X(value, 2, 0, 0)            \
  X(hinge_embedding, 2, 1, 0)  \
  X(poisson_nll, 2, 3, 2)

/* X(name, inputs, parameters, softmaxes, sums, term_sums): the first `softmaxes` inputs are
 * logits. The term reads the first `term_sums` sums; the others serve only the derivative. */
#define GL_ROWWISE_LOSSES(X) X(chi_square, 2, 1, 2, 3, 1)

#define GL_POINTWISE_FORMULAS(X) GL_POINTWISE_LOSSES(X) X(precomputed, 1, 0, 0)

#define GL_FORMULA_INDEX(name, ...) GL_FORMULA_##name,
enum { GL_POINTWISE_FORMULAS(GL_FORMULA_INDEX) };
enum { GL_ROWWISE_LOSSES(GL_FORMULA_INDEX) };

#endif
