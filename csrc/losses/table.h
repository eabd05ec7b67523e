/* The formulas that the engines are instantiated for. The build compiles the kernels of each line
 * on their own. A call's inputs are `inputs` that broadcast, then any label, then any weight. */
#ifndef GL_LOSSES_TABLE_H
#define GL_LOSSES_TABLE_H

typedef enum gl_label_kind {
  GL_NO_LABEL,
  GL_NUMBER, /* a number per row */
  GL_CLASS,  /* an index per row, whose element the formula sees from the start */
  /* The same, but seen only by the term. The first parameter is an index that drops its row, and a
   * mean divides by the weights of the other rows' classes. */
  GL_CLASS_OR_IGNORED,
  GL_CLASS_LIST /* indices along the row, up to the first negative one */
} gl_label_kind;

/* A weight is optional, and 1 where it is absent. */
typedef enum gl_weight_kind {
  GL_NO_WEIGHT,
  GL_TERM_WEIGHT,    /* pointwise: multiplies the term */
  GL_MEAN_WEIGHT,    /* the same, and a mean divides by the weights' sum */
  GL_ELEMENT_WEIGHT, /* rowwise: broadcasts, and follows the inputs in `x` */
  GL_LABEL_WEIGHT,   /* one per class, of which the formula sees the label's */
  GL_CLASS_WEIGHT    /* the same, and each class's follows the inputs in `x` */
} gl_weight_kind;

/* A line's `parameters` are a list in parentheses, each in a range from core/parameters.h. */
#define GL_OF_LOGITS SHARE(smoothing), FROM_ZERO(z_loss), FACTOR(scale), CAP(softcap)
#define GL_OF_LABEL ANY(ignore_index), GL_OF_LOGITS
#define GL_OF_TRIPLETS ANY(margin), ANY(p), ANY(eps), FLAG(swap)

/* X(name, inputs, parameters, switches, weight, fault): the first `switches` parameters are flags.
 * The kernels hold a copy of the formula for each combination, so that no element pays for a
 * branch. `fault` names the function that rejects bad data. */
#define GL_POINTWISE_LOSSES(X)                                                          \
  X(l1, 2, (), 0, GL_MEAN_WEIGHT, no_fault)                                             \
  X(mse, 2, (), 0, GL_MEAN_WEIGHT, no_fault)                                            \
  X(smooth_l1, 2, (POSITIVE(beta)), 0, GL_NO_WEIGHT, no_fault)                          \
  X(huber, 2, (POSITIVE(delta)), 0, GL_TERM_WEIGHT, no_fault)                           \
  X(gaussian_nll, 3, (FLAG(full), ANY(eps)), 0, GL_NO_WEIGHT, negative_variance)        \
  X(poisson_nll, 2, (FLAG(log_input), FLAG(full), ANY(eps)), 2, GL_NO_WEIGHT, no_fault) \
  X(exact_poisson_nll, 2, (FLAG(log_input), ANY(eps)), 1, GL_NO_WEIGHT, negative_count) \
  X(bce, 2, (), 0, GL_TERM_WEIGHT, not_a_probability)                                   \
  X(bce_with_logits, 2, (), 0, GL_TERM_WEIGHT, no_fault)                                \
  X(balanced_bce_with_logits, 3, (), 0, GL_TERM_WEIGHT, no_fault)                       \
  X(soft_margin, 2, (), 0, GL_NO_WEIGHT, no_fault)                                      \
  X(kl_div, 2, (FLAG(log_target)), 1, GL_NO_WEIGHT, no_fault)                           \
  X(hinge_embedding, 2, (ANY(margin)), 0, GL_NO_WEIGHT, no_fault)                       \
  X(margin_ranking, 3, (ANY(margin)), 0, GL_NO_WEIGHT, no_fault)

/* Pointwise, with means of other things than the terms. X(name, inputs, parameters, statistics) */
#define GL_MONITORED_LOSSES(X)                                          \
  X(ppo_policy, 3, (UP_TO_ONE(low), FROM_ONE(high), PAST_ONE(dual)), 2) \
  X(clipped_value, 3, (FROM_ZERO(clip), FLAG(pessimistic), ONE_OF_THREE(distance)), 1)
#define GL_MONITORED_AS(AS, name, inputs, parameters) \
  AS(name, inputs, parameters, 0, GL_NO_WEIGHT, no_fault)

/* Pointwise, with long formulas, a count second, and inputs that many rows share. Their kernels
 * hold half as many elements, and can sum a gradient over the rows. X(name, inputs, fault) */
#define GL_LIKELIHOODS(X)                     \
  X(negative_binomial_nll, 3, negative_count) \
  X(zero_inflated_nll, 4, negative_count)
#define GL_LIKELIHOOD_AS(AS, name, inputs, fault) AS(name, inputs, (), 0, GL_NO_WEIGHT, fault)

/* Rowwise, in one pass. X(name, inputs, parameters, label, weight, peaks, sums, saved, cancels):
 * a term that `cancels` is a small difference of sums, which it therefore gets in float64. */
#define GL_SUMMED_LOSSES(X)                                                               \
  X(nll, 1, (ANY(ignore_index)), GL_CLASS_OR_IGNORED, GL_LABEL_WEIGHT, 0, 0, 0, 0)        \
  X(cross_entropy, 1, (GL_OF_LABEL), GL_CLASS_OR_IGNORED, GL_LABEL_WEIGHT, 1, 3, 2, 0)    \
  X(soft_cross_entropy, 2, (GL_OF_LOGITS), GL_NO_LABEL, GL_ELEMENT_WEIGHT, 1, 3, 3, 0)    \
  X(multilabel_soft_margin, 2, (ANY(factor)), GL_NO_LABEL, GL_ELEMENT_WEIGHT, 0, 1, 0, 0) \
  X(multi_margin, 1, (ONE_OR_TWO(p), ANY(margin)), GL_CLASS, GL_LABEL_WEIGHT, 0, 2, 2, 0) \
  X(kl_divergence, 2, (FACTOR(scale)), GL_NO_LABEL, GL_NO_WEIGHT, 2, 5, 6, 0)             \
  X(cosine_embedding, 2, (ANY(margin)), GL_NUMBER, GL_NO_WEIGHT, 2, 3, 4, 0)              \
  X(triplet_margin, 3, (GL_OF_TRIPLETS), GL_NO_LABEL, GL_NO_WEIGHT, 3, 3, 6, 1)

/* Rowwise, of logits and a class, with several outputs per row.
 * X(name, inputs, parameters, peaks, sums, saved, outputs, locates): if it `locates`, the last
 * output is the first column that holds the first peak. */
#define GL_STATISTICS(X)                                               \
  X(token_stats, 1, (ANY(ignore_index), FACTOR(scale)), 1, 2, 3, 4, 1) \
  X(shard_sums, 2, (GL_OF_LABEL), 1, 3, 2, 5, 0)

/* Rowwise, of two softmaxes, in two passes. X(name, inputs, parameters, takes_logs): the last is 0
 * if it reads only the two probabilities of a pair. */
#define GL_DIVERGENCES(X)                                    \
  X(chi_square, 2, (FACTOR(scale), FROM_ZERO(eps)), 0)       \
  X(js_divergence, 2, (FACTOR(scale), INNER_SHARE(beta)), 1) \
  X(total_variation, 2, (FACTOR(scale)), 1)                  \
  X(hellinger, 2, (FACTOR(scale)), 1)

/* Their passes, as lines of GL_SUMMED_LOSSES. The second keeps what the first saves. */
#define GL_FIRST_PASS(AS) AS(softmaxes, 2, (FACTOR(scale)), GL_NO_LABEL, GL_NO_WEIGHT, 2, 2, 5, 0)
#define GL_SECOND_PASS(AS, name, inputs, parameters) \
  AS(name, inputs, parameters, GL_NO_LABEL, GL_NO_WEIGHT, 0, 3, 7, 0)

/* Rowwise, of each listed class against each other class. X(name, inputs) */
#define GL_LIST_LOSSES(X) X(multilabel_margin, 1)

/* These add formulas that no caller names. The core chooses one in place of a loss that saves as
 * many numbers. */
#define GL_POINTWISE_FORMULAS(X) \
  GL_POINTWISE_LOSSES(X)         \
  X(precomputed, 1, (), 0, GL_NO_WEIGHT, no_fault)
#define GL_SUMMED_FORMULAS(X)                                                                      \
  GL_SUMMED_LOSSES(X)                                                                              \
  X(weighted_smoothing, 1, (GL_OF_LABEL), GL_CLASS_OR_IGNORED, GL_CLASS_WEIGHT, 1, 3, 2, 0)        \
  X(capped_cross_entropy, 1, (GL_OF_LABEL), GL_CLASS_OR_IGNORED, GL_LABEL_WEIGHT, 1, 3, 2, 0)      \
  X(capped_weighted_smoothing, 1, (GL_OF_LABEL), GL_CLASS_OR_IGNORED, GL_CLASS_WEIGHT, 1, 3, 2, 0) \
  X(capped_soft_cross_entropy, 2, (GL_OF_LOGITS), GL_NO_LABEL, GL_ELEMENT_WEIGHT, 1, 3, 3, 0)      \
  X(euclidean_triplet, 3, (GL_OF_TRIPLETS), GL_NO_LABEL, GL_NO_WEIGHT, 3, 3, 6, 1)                 \
  X(manhattan_triplet, 3, (GL_OF_TRIPLETS), GL_NO_LABEL, GL_NO_WEIGHT, 0, 3, 6, 1)                 \
  X(power_triplet, 3, (GL_OF_TRIPLETS), GL_NO_LABEL, GL_NO_WEIGHT, 2, 2, 6, 1)
#define GL_STATISTICS_FORMULAS(X) \
  GL_STATISTICS(X)                \
  X(capped_shard_sums, 2, (GL_OF_LABEL), 1, 3, 2, 5, 0)
#define GL_DIVERGENCE_FORMULAS(X) \
  GL_DIVERGENCES(X)               \
  X(symmetric_js, 2, (FACTOR(scale), INNER_SHARE(beta)), 1)

#define GL_FORMULAS(X)     \
  GL_POINTWISE_FORMULAS(X) \
  GL_MONITORED_LOSSES(X)   \
  GL_LIKELIHOODS(X)        \
  GL_SUMMED_FORMULAS(X) GL_STATISTICS_FORMULAS(X) GL_DIVERGENCE_FORMULAS(X) GL_LIST_LOSSES(X)

#define GL_FORMULA_INDEX(name, ...) GL_FORMULA_##name,
enum { GL_FORMULAS(GL_FORMULA_INDEX) };

/* How many numbers a rowwise formula's `x` holds. */
#define GL_ELEMENT_SIZE(inputs, weight) \
  ((inputs) + ((weight) == GL_ELEMENT_WEIGHT || (weight) == GL_CLASS_WEIGHT))

#endif
