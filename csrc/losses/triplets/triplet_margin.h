/* max(0, margin + d(anchor, positive) - d(anchor, negative)) in any p-norm.
 *
 * The peak is the largest size of a gap, or minus the smallest for a negative p. With p = 0 the
 * sums count. It saves the three slopes, then the distances as references. */
#pragma once

#include "formulas/triplets.h"

/* Sizes are divided by this. For a finite p its reciprocal is a normal number. */
FORMULA real norm_reference(real size, real p) {
  return isinf(p) ? fabs(size) : fmin(fmax(fabs(size), REAL_MIN), 1 / REAL_MIN);
}

/* The sums' reference is a power of two where that cannot overflow. Most parts of a row then share
 * one, and so are merged without an approximate power. */
enum { LARGEST_TAME_NORM = 32 };

FORMULA real sum_reference(real peak, real p) {
  return fabs(p) <= LARGEST_TAME_NORM ? reciprocal(binary_scale(fabs(peak)))
                                      : norm_reference(peak, p);
}

/* (size / reference)^exponent. For an infinite p it only asks whether they are equal. */
FORMULA real relative_power(real size, real reference, real exponent) {
  const real power = rough_pow(size * reciprocal(reference), exponent);
  return size == reference ? 1 : isinf(exponent) && !isnan(size) ? 0 : power;
}

FORMULA void triplet_margin_peaks(const real *x, const row_state *row, real *peak) {
  const real direction = row->parameter[NORM] < 0 ? (real)-1 : (real)1;
  for (int pair = 0; pair < 3; pair++) peak[pair] = direction * fabs(triplet_gap(pair, x, row));
}

FORMULA void triplet_margin_rebase(const row_state *row, const real *peak, real *sum) {
  const real p = row->parameter[NORM];
  for (int pair = 0; pair < 3; pair++) {
    const real from = sum_reference(row->peak[pair], p), to = sum_reference(peak[pair], p);
    sum[pair] = p == 0 || sum[pair] == 0 ? sum[pair] : sum[pair] * relative_power(from, to, p);
  }
}

FORMULA void triplet_margin_accumulate(const real *x, place at, const row_state *row, real *sum) {
  const real p = row->parameter[NORM];
  for (int pair = 0; pair < 3; pair++) {
    const real size = fabs(triplet_gap(pair, x, row));
    const real power = relative_power(size, sum_reference(row->peak[pair], p), p);
    sum[pair] += p != 0 ? power : size > 0 ? 1 : size;
  }
}

FORMULA double term_of_norms(bool swap, const row_state *row, real *saved) {
  const real p = row->parameter[NORM];
  double distance[3] = {0, 0, 0};
  for (int pair = 0; pair < 3; pair++) {
    if (pair == 2 && !swap) break;
    const double sum = row->wide_sum[pair];
    const real reference = sum_reference(row->peak[pair], p);
    if (p == 0 || isnan(sum) || isinf(row->inverse_width)) {
      distance[pair] = sum;
    } else if (isinf(p)) {
      distance[pair] = sum == 0 ? (double)INFINITY : (double)reference;
    } else { /* the same reciprocal as in the sum, so that its rounding cancels */
      distance[pair] = rough_pow(sum, 1 / (double)p) / (double)reciprocal(reference);
    }
  }
  const real term = triplet_hinge(distance, swap, row, saved);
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

FORMULA double triplet_margin_term(const row_state *row, real *saved) {
  return term_of_norms(triplet_swaps(row), row, saved);
}

FORMULA real triplet_margin_derivative(int input, const real *x, place at, const row_state *row) {
  real by_gap[3];
  for (int pair = 0; pair < 3; pair++) {
    const real gap = triplet_gap(pair, x, row), slope = row->saved[pair];
    const real power = relative_power(fabs(gap), row->saved[3 + pair], row->parameter[NORM] - 1);
    by_gap[pair] = gap == 0 || slope == 0 ? 0 : slope * copysign(power, gap);
  }
  return triplet_chain(input, by_gap);
}

PLANNING const char *faster_triplet(const double *parameter, bool weighted) {
  const double p = parameter[NORM];
  if (p == 1) return "manhattan_triplet";
  if (p == 2) return parameter[SWAP] == 0 ? "euclidean_triplet" : "swapped_triplet";
  return p > 1.001 && p <= LARGEST_TAME_NORM && parameter[SWAP] == 0 ? "power_triplet" : NULL;
}

/* From p = 1 on, a norm's slopes are at most 1, and each input is in two norms. */
PLANNING double triplet_steepest(int input, const double *parameter) {
  return parameter[NORM] >= 1 ? 2 : HUGE_VAL;
}

LOSS(triplet_margin) = {
    .loss = {OF_TRIPLETS, .peaks = 3, .sums = 3, .saved = 6, .cancels = true,
             .choose = faster_triplet, .steepest = triplet_steepest},
    .row = {.peaks = triplet_margin_peaks,
            .rebase = triplet_margin_rebase,
            .accumulate = triplet_margin_accumulate,
            .term = triplet_margin_term,
            .derivative = triplet_margin_derivative},
};
