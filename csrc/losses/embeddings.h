/* Rowwise losses of norms. Each norm is summed relative to its largest element, so it is finite
 * wherever the true norm is. */

/* What a sum of products that were scaled for the peak `from` needs, per factor, to suit `to`. */
FORMULA real rescaling(real from, real to) {
  return binary_scale(to) * reciprocal(binary_scale(from));
}

/* x: first, second. parameter: margin. saved: both inverse norms, the cosine, the term's slope. */

FORMULA void cosine_embedding_peaks(const real *x, const row_state *row, real *peak) {
  peak[0] = fabs(x[0]);
  peak[1] = fabs(x[1]);
}

/* Small elements are not scaled up: eps hides what their squares lose. */
FORMULA real cosine_peak(real peak) { return fmax(peak, (real)1); }

FORMULA void cosine_embedding_rebase(const row_state *row, const real *peak, real *sum) {
  const real first = rescaling(cosine_peak(row->peak[0]), cosine_peak(peak[0]));
  const real second = rescaling(cosine_peak(row->peak[1]), cosine_peak(peak[1]));
  sum[0] = sum[0] * first * first;
  sum[1] = sum[1] * second * second;
  sum[2] = sum[2] * first * second;
}

FORMULA void cosine_embedding_accumulate(const real *x, bool at_label, const row_state *row,
                                         real *sum) {
  const real first = x[0] * binary_scale(cosine_peak(row->peak[0]));
  const real second = x[1] * binary_scale(cosine_peak(row->peak[1]));
  sum[0] += first * first;
  sum[1] += second * second;
  sum[2] += first * second;
}

FORMULA double cosine_embedding_term(const row_state *row, real *saved) {
  const real eps = (real)1e-12F; /* torch's, on each squared norm */
  real squares[2];
  for (int i = 0; i < 2; i++) {
    const real scale = binary_scale(cosine_peak(row->peak[i]));
    squares[i] = row->sum[i] + eps * scale * scale;
    saved[i] = scale / sqrt(squares[i]);
  }
  const real cosine = row->sum[2] / sqrt(squares[0] * squares[1]);
  const real excess = cosine - row->parameter[0];
  const bool pushes = row->label == -1 && clamp_passes(0, excess);
  saved[2] = cosine;
  saved[3] = row->label == 1 ? (real)-1 : pushes ? (real)1 : 0;
  if (isnan(cosine + row->label)) return (double)NAN;
  return (double)(row->label == 1 ? 1 - cosine : pushes ? excess : 0);
}

FORMULA real cosine_embedding_derivative(int input, const real *x, bool at_label,
                                         const row_state *row) {
  const real *saved = row->saved;
  const real own = x[input] * saved[input], other = x[1 - input] * saved[1 - input];
  return saved[3] * saved[input] * (other - saved[2] * own);
}

/* x: anchor, positive, negative. parameter: margin, p, eps, swap. The three distances are from the
 * anchor to the positive and to the negative, and from the positive to the negative. */

FORMULA real triplet_gap(int pair, const real *x, const row_state *row) {
  return x[pair == 2] - x[pair == 0 ? 1 : 2] + row->parameter[2];
}

FORMULA bool triplet_uses(int pair, const row_state *row) {
  return pair < 2 || row->parameter[3] != 0;
}

/* Returns the term, and writes its derivative by each distance. A tie is shared, as in torch. */
FORMULA real triplet_hinge(const double *distance, const row_state *row, real *slope) {
  const bool swap = triplet_uses(2, row);
  const real swapped = !swap || distance[1] < distance[2] ? 0
                       : distance[1] == distance[2]       ? (real)0.5
                                                          : (real)1;
  const double nearest = swapped == 1 && !isnan(distance[1]) ? distance[2] : distance[1];
  const real shortfall = (real)((double)row->parameter[0] + (distance[0] - nearest));
  slope[0] = clamp_passes(0, shortfall) ? (real)1 : 0;
  slope[1] = slope[0] * (swapped - 1);
  slope[2] = slope[0] * -swapped;
  return at_least(shortfall, 0);
}

/* The derivative by an input, from those by the gaps. */
FORMULA real triplet_chain(int input, const real *by_gap) {
  return input == 0   ? by_gap[0] + by_gap[1]
         : input == 1 ? by_gap[2] - by_gap[0]
                      : -by_gap[1] - by_gap[2];
}

/* p = 2. saved: each slope over its distance. */

FORMULA void euclidean_triplet_peaks(const real *x, const row_state *row, real *peak) {
  for (int pair = 0; pair < 3; pair++) peak[pair] = fabs(triplet_gap(pair, x, row));
}

FORMULA void euclidean_triplet_rebase(const row_state *row, const real *peak, real *sum) {
  for (int pair = 0; pair < 3; pair++) {
    const real factor = rescaling(row->peak[pair], peak[pair]);
    sum[pair] = sum[pair] * factor * factor;
  }
}

FORMULA void euclidean_triplet_accumulate(const real *x, bool at_label, const row_state *row,
                                          real *sum) {
  for (int pair = 0; pair < 3; pair++) {
    const real gap = triplet_gap(pair, x, row) * binary_scale(row->peak[pair]);
    sum[pair] += gap * gap;
  }
}

FORMULA double euclidean_triplet_term(const row_state *row, real *saved) {
  double distance[3];
  for (int pair = 0; pair < 3; pair++)
    distance[pair] = sqrt(row->wide_sum[pair]) * (double)reciprocal(binary_scale(row->peak[pair]));
  const real term = triplet_hinge(distance, row, saved);
  for (int pair = 0; pair < 3; pair++) {
    const bool flat = saved[pair] == 0 || distance[pair] < (double)REAL_MIN;
    saved[pair] = flat ? 0 : (real)((double)saved[pair] / distance[pair]);
  }
  return (double)term;
}

FORMULA real euclidean_triplet_derivative(int input, const real *x, bool at_label,
                                          const row_state *row) {
  real by_gap[3];
  for (int pair = 0; pair < 3; pair++)
    by_gap[pair] = row->saved[pair] == 0 ? 0 : row->saved[pair] * triplet_gap(pair, x, row);
  return triplet_chain(input, by_gap);
}

/* p = 1. saved: the slopes. */

WITHOUT_PEAKS(manhattan_triplet)

FORMULA void manhattan_triplet_accumulate(const real *x, bool at_label, const row_state *row,
                                          real *sum) {
  /* Scaled down, so that 2^32 of the largest gaps add up to a finite number. */
  for (int pair = 0; pair < 3; pair++) sum[pair] += fabs(triplet_gap(pair, x, row)) * (real)0x1p-32;
}

FORMULA double manhattan_triplet_term(const row_state *row, real *saved) {
  double distance[3];
  for (int pair = 0; pair < 3; pair++) distance[pair] = row->wide_sum[pair] * 0x1p32;
  return (double)triplet_hinge(distance, row, saved);
}

FORMULA real manhattan_triplet_derivative(int input, const real *x, bool at_label,
                                          const row_state *row) {
  real by_gap[3];
  for (int pair = 0; pair < 3; pair++)
    by_gap[pair] = row->saved[pair] * sign_of(triplet_gap(pair, x, row));
  return triplet_chain(input, by_gap);
}

/* Any other p. The peak is the largest size of a gap, or minus the smallest for a negative p. With
 * p = 0 the sums count. saved: the three slopes, then the distances as references. */

/* Sizes are divided by this. For a finite p its reciprocal is a normal number. */
FORMULA real norm_reference(real size, real p) {
  return isinf(p) ? fabs(size) : fmin(fmax(fabs(size), REAL_MIN), 1 / REAL_MIN);
}

/* (size / reference)^exponent. For an infinite p it only asks whether they are equal. */
FORMULA real relative_power(real size, real reference, real exponent) {
  const real power = rough_pow(size * reciprocal(reference), exponent);
  return size == reference ? 1 : isinf(exponent) && !isnan(size) ? 0 : power;
}

FORMULA void triplet_margin_peaks(const real *x, const row_state *row, real *peak) {
  const real direction = row->parameter[1] < 0 ? (real)-1 : (real)1;
  for (int pair = 0; pair < 3; pair++) peak[pair] = direction * fabs(triplet_gap(pair, x, row));
}

FORMULA void triplet_margin_rebase(const row_state *row, const real *peak, real *sum) {
  const real p = row->parameter[1];
  for (int pair = 0; pair < 3; pair++) {
    const real from = norm_reference(row->peak[pair], p), to = norm_reference(peak[pair], p);
    sum[pair] = p == 0 || sum[pair] == 0 ? sum[pair] : sum[pair] * relative_power(from, to, p);
  }
}

FORMULA void triplet_margin_accumulate(const real *x, bool at_label, const row_state *row,
                                       real *sum) {
  const real p = row->parameter[1];
  for (int pair = 0; pair < 3; pair++) {
    const real size = fabs(triplet_gap(pair, x, row));
    const real power = relative_power(size, norm_reference(row->peak[pair], p), p);
    sum[pair] += p != 0 ? power : size > 0 ? 1 : size;
  }
}

FORMULA double triplet_margin_term(const row_state *row, real *saved) {
  const real p = row->parameter[1];
  double distance[3];
  for (int pair = 0; pair < 3; pair++) {
    const double sum = row->wide_sum[pair];
    const real reference = norm_reference(row->peak[pair], p);
    if (p == 0 || isnan(sum) || isinf(row->inverse_width)) {
      distance[pair] = sum;
    } else if (isinf(p)) {
      distance[pair] = sum == 0 ? (double)INFINITY : (double)reference;
    } else { /* the same reciprocal as in the sum, so that its rounding cancels */
      distance[pair] = rough_pow(sum, 1 / (double)p) / (double)reciprocal(reference);
    }
  }
  const real term = triplet_hinge(distance, row, saved);
  for (int pair = 0; pair < 3; pair++) {
    const real size = (real)distance[pair], reference = norm_reference(size, p);
    if (p == 0 || size == 0) saved[pair] = 0;
    if (isinf(p))
      saved[pair] = product(saved[pair], 1 / (real)row->wide_sum[pair]); /* ties share */
    if (reference != size && saved[pair] != 0)
      saved[pair] *= (real)rough_pow((double)reference / distance[pair], (double)p - 1);
    saved[3 + pair] = reference;
  }
  return (double)term;
}

FORMULA real triplet_margin_derivative(int input, const real *x, bool at_label,
                                       const row_state *row) {
  real by_gap[3];
  for (int pair = 0; pair < 3; pair++) {
    const real gap = triplet_gap(pair, x, row), slope = row->saved[pair];
    const real power = relative_power(fabs(gap), row->saved[3 + pair], row->parameter[1] - 1);
    by_gap[pair] = gap == 0 || slope == 0 ? 0 : slope * copysign(power, gap);
  }
  return triplet_chain(input, by_gap);
}

/* The same for a p between 1 and 64 without swap, which needs two sums and no special case. */

#define power_triplet_peaks euclidean_triplet_peaks
#define power_triplet_rebase triplet_margin_rebase
#define power_triplet_term triplet_margin_term

FORMULA void power_triplet_accumulate(const real *x, bool at_label, const row_state *row,
                                      real *sum) {
  for (int pair = 0; pair < 2; pair++) {
    const real scale = reciprocal(norm_reference(row->peak[pair], 1));
    sum[pair] += rough_pow(fabs(triplet_gap(pair, x, row)) * scale, row->parameter[1]);
  }
}

FORMULA real power_triplet_derivative(int input, const real *x, bool at_label,
                                      const row_state *row) {
  real by_gap[3] = {0, 0, 0};
  for (int pair = 0; pair < 2; pair++) {
    const real gap = triplet_gap(pair, x, row);
    const real power =
        rough_pow(fabs(gap) * reciprocal(row->saved[3 + pair]), row->parameter[1] - 1);
    by_gap[pair] = product(row->saved[pair], copysign(power, gap));
  }
  return triplet_chain(input, by_gap);
}
