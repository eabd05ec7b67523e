/* Negative log-likelihoods over classes. */

/* A logit that was masked with the lowest float must survive its class's weight. */
FORMULA double wide_product(real factor, real value) {
  return (double)factor * (double)(factor == 0 && isinf(value) ? 0 : value);
}

/* x: log-probability. parameter: ignore_index. */

WITHOUT_PEAKS(nll)

FORMULA void nll_accumulate(const real *x, bool at_label, const row_state *row, real *sum) {}

FORMULA double nll_term(const row_state *row, real *saved) {
  return wide_product(row->weight, -row->picked);
}

FORMULA real nll_derivative(int input, const real *x, bool at_label, const row_state *row) {
  return at_label ? -row->weight : 0;
}

/* The cross-entropies' parameters end with these options. A softcap of 0 means none. */
enum { SMOOTHING, Z_LOSS, LOGIT_SCALE, SOFTCAP };

/* What x[0] is multiplied by to give the logit. Under a softcap, x[0] is the tanh. */
FORMULA real logit_unit(const real *option) {
  return option[SOFTCAP] != 0 ? option[SOFTCAP] : option[LOGIT_SCALE];
}

/* They put a mass of share * unit on each class. With the largest x[0] as the peak and
 * gap = peak - x[0], they sum exp(-gap * logit_unit), mass * gap and share. So no logit is ever
 * added to a logarithm, where a huge one would swallow it. */
enum { EXP_SUM, GAP_SUM, SHARE_SUM };

FORMULA void add_class(const real *option, real gap, real share, real weighted_gap, real *sum) {
  sum[EXP_SUM] += softmax_exp(-gap, logit_unit(option));
  sum[GAP_SUM] += weighted_gap;
  sum[SHARE_SUM] += share;
}

FORMULA void raise_largest_logit(const real *option, real rise, real unit, real *sum) {
  sum[EXP_SUM] *= softmax_exp(-rise, logit_unit(option));
  sum[GAP_SUM] += product(unit * sum[SHARE_SUM], rise);
}

/* Saves the peak, and what exp(-gap * logit_unit) is multiplied by in the derivative. Returns the
 * z-loss. */
FORMULA double close_softmax(const real *option, const row_state *row, real mass, real log_sum,
                             real *saved) {
  const real logsumexp = option[Z_LOSS] == 0 ? 0 : row->peak[0] * logit_unit(option) + log_sum;
  const real z_mass = option[Z_LOSS] * logsumexp;
  saved[0] = row->peak[0];
  saved[1] = product((mass + 2 * z_mass) * logit_unit(option), 1 / row->sum[EXP_SUM]);
  return (double)z_mass * (double)logsumexp;
}

FORMULA real softmax_slope(const real *option, real logit, real mass, const row_state *row) {
  return softmax_exp(logit - row->saved[0], logit_unit(option)) * row->saved[1] - mass;
}

/* x: logit. parameter: ignore_index, then the options. */

FORMULA const real *cross_entropy_options(const row_state *row) { return row->parameter + 1; }

FORMULA real smoothing_unit(const row_state *row) {
  return cross_entropy_options(row)[SMOOTHING] * row->inverse_width;
}

FORMULA real label_mass(const row_state *row) {
  return (1 - cross_entropy_options(row)[SMOOTHING]) * row->weight;
}

FORMULA void cross_entropy_peaks(const real *x, const row_state *row, real *peak) {
  peak[0] = x[0];
}

FORMULA void cross_entropy_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(cross_entropy_options(row), peak[0] - row->peak[0], smoothing_unit(row), sum);
}

FORMULA void cross_entropy_accumulate(const real *x, bool at_label, const row_state *row,
                                      real *sum) {
  const real gap = row->peak[0] - x[0];
  add_class(cross_entropy_options(row), gap, 1, smoothing_unit(row) * gap, sum);
}

/* `spread` is the mass that smoothing puts on all classes together. */
FORMULA double smoothed_term(const row_state *row, real spread, real *saved) {
  const real *option = cross_entropy_options(row);
  const real log_sum = log(row->sum[EXP_SUM]);
  const real smoothing =
      option[SMOOTHING] == 0 ? 0 : spread * log_sum + row->sum[GAP_SUM] * logit_unit(option);
  const real surprise = (row->peak[0] - row->picked) * logit_unit(option) + log_sum;
  return wide_product(label_mass(row), surprise) + (double)smoothing +
         close_softmax(option, row, label_mass(row) + spread, log_sum, saved);
}

FORMULA double cross_entropy_term(const row_state *row, real *saved) {
  return smoothed_term(row, smoothing_unit(row) * row->sum[SHARE_SUM], saved);
}

FORMULA real smoothed_slope(real logit, real share, bool at_label, const row_state *row) {
  const real *option = cross_entropy_options(row), unit = logit_unit(option);
  const real spread = smoothing_unit(row) * unit * share;
  return softmax_slope(option, logit, at_label ? spread + label_mass(row) * unit : spread, row);
}

FORMULA real cross_entropy_derivative(int input, const real *x, bool at_label,
                                      const row_state *row) {
  return smoothed_slope(x[0], 1, at_label, row);
}

/* Multiplies the derivatives of NLL, and of each cross-entropy of class indices. */
FORMULA void scale_class_slopes(row_state *row, real factor) {
  row->weight *= factor;
  row->inverse_width *= factor;
  row->saved[1] *= factor;
}

/* Cross-entropy with both smoothing and class weights, which then need reading. x: logit, weight.
 * The shares hold the smoothing's unit, since the weights' own sum may overflow. */

#define weighted_smoothing_options cross_entropy_options
#define weighted_smoothing_peaks cross_entropy_peaks

FORMULA void weighted_smoothing_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(cross_entropy_options(row), peak[0] - row->peak[0], 1, sum);
}

FORMULA void weighted_smoothing_accumulate(const real *x, bool at_label, const row_state *row,
                                           real *sum) {
  const real gap = row->peak[0] - x[0], mass = smoothing_unit(row) * x[1];
  add_class(cross_entropy_options(row), gap, mass, mass * (x[1] == 0 ? 0 : gap), sum);
}

FORMULA double weighted_smoothing_term(const row_state *row, real *saved) {
  return smoothed_term(row, row->sum[SHARE_SUM], saved);
}

FORMULA real weighted_smoothing_derivative(int input, const real *x, bool at_label,
                                           const row_state *row) {
  return smoothed_slope(x[0], x[1], at_label, row);
}

/* x: logit, probability, weight. parameter: the options. saved: as above, then log_sum. */

FORMULA const real *soft_cross_entropy_options(const row_state *row) { return row->parameter; }

FORMULA real smoothed_probability(const real *x, const row_state *row) {
  return x[1] * (1 - row->parameter[SMOOTHING]) + row->parameter[SMOOTHING] * row->inverse_width;
}

/* An infinite weight may belong to a class that never occurs. */
FORMULA real class_mass(const real *x, const row_state *row) {
  const real probability = smoothed_probability(x, row);
  return probability * (probability == 0 && isinf(x[2]) ? 0 : x[2]);
}

#define soft_cross_entropy_peaks cross_entropy_peaks

FORMULA void soft_cross_entropy_rebase(const row_state *row, const real *peak, real *sum) {
  raise_largest_logit(row->parameter, peak[0] - row->peak[0], 1, sum);
}

FORMULA void soft_cross_entropy_accumulate(const real *x, bool at_label, const row_state *row,
                                           real *sum) {
  const real gap = row->peak[0] - x[0], mass = class_mass(x, row);
  add_class(row->parameter, gap, mass, mass * (mass == 0 ? 0 : gap), sum);
}

FORMULA double soft_cross_entropy_term(const row_state *row, real *saved) {
  const real *option = row->parameter, mass = row->sum[SHARE_SUM];
  saved[2] = log(row->sum[EXP_SUM]);
  return (double)(product(mass, saved[2]) + row->sum[GAP_SUM] * logit_unit(option)) +
         close_softmax(option, row, mass, saved[2], saved);
}

FORMULA real soft_cross_entropy_derivative(int input, const real *x, bool at_label,
                                           const row_state *row) {
  const real *option = row->parameter, unit = logit_unit(option);
  if (input == 0) return softmax_slope(option, x[0], class_mass(x, row) * unit, row);
  return product(input == 1 ? x[2] * (1 - option[SMOOTHING]) : smoothed_probability(x, row),
                 (row->saved[0] - x[0]) * unit + row->saved[2]);
}

/* Each of the three under a softcap. `size` is how many numbers its `x` holds. */

FORMULA real squash_rate(const real *option) { return option[LOGIT_SCALE] / option[SOFTCAP]; }

FORMULA void squash(const real *option, const real *x, int size, real *squashed) {
  squashed[0] = tanh(x[0] * squash_rate(option));
  for (int i = 1; i < size; i++) squashed[i] = x[i];
}

#define CAPPED(name, size)                                                                    \
  FORMULA void capped_##name##_peaks(const real *x, const row_state *row, real *peak) {       \
    squash(name##_options(row), x, 1, peak);                                                  \
  }                                                                                           \
  FORMULA void capped_##name##_rebase(const row_state *row, const real *peak, real *sum) {    \
    name##_rebase(row, peak, sum);                                                            \
  }                                                                                           \
  FORMULA void capped_##name##_accumulate(const real *x, bool at_label, const row_state *row, \
                                          real *sum) {                                        \
    real squashed[size];                                                                      \
    squash(name##_options(row), x, size, squashed);                                           \
    name##_accumulate(squashed, at_label, row, sum);                                          \
  }                                                                                           \
  FORMULA double capped_##name##_term(const row_state *row, real *saved) {                    \
    row_state squashed = *row;                                                                \
    squash(name##_options(row), &row->picked, 1, &squashed.picked);                           \
    return name##_term(&squashed, saved);                                                     \
  }                                                                                           \
  FORMULA real capped_##name##_derivative(int input, const real *x, bool at_label,            \
                                          const row_state *row) {                             \
    real squashed[size];                                                                      \
    squash(name##_options(row), x, size, squashed);                                           \
    const real inner = (1 - squashed[0] * squashed[0]) * squash_rate(name##_options(row));    \
    return name##_derivative(input, squashed, at_label, row) * (input == 0 ? inner : 1);      \
  }

CAPPED(cross_entropy, 1)
CAPPED(weighted_smoothing, 2)
CAPPED(soft_cross_entropy, 3)
