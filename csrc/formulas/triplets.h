/* What the triplet losses share. Their three distances are from the anchor to the positive and to
 * the negative, and from the positive to the negative. */
#pragma once

#include "formulas/norms.h"

#define OF_TRIPLETS                                                               \
  .engine = GL_ROWS, .inputs = {INPUT(anchor), INPUT(positive), INPUT(negative)}, \
  .parameters = {ANY(margin), ANY(p), ANY(eps), FLAG(swap)}, .is_long = true
enum { MARGIN, NORM, EPS, SWAP };

FORMULA bool triplet_swaps(const row_state *row) { return row->parameter[SWAP] != 0; }

FORMULA real triplet_gap(int pair, const real *x, const row_state *row) {
  return x[pair == 2] - x[pair == 0 ? 1 : 2] + row->parameter[EPS];
}

/* Returns the term, and writes its derivative by each distance. A tie is shared, as in torch. */
FORMULA real triplet_hinge(const double *distance, bool swap, const row_state *row, real *slope) {
  const real swapped = !swap || distance[1] < distance[2] ? 0
                       : distance[1] == distance[2]       ? (real)0.5
                                                          : (real)1;
  const double nearest = swapped == 1 && !isnan(distance[1]) ? distance[2] : distance[1];
  const real shortfall = (real)((double)row->parameter[MARGIN] + (distance[0] - nearest));
  slope[0] = clamp_passes(0, shortfall, row->parameter) ? (real)1 : 0;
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

/* For a positive p. */
FORMULA void largest_gaps(const real *x, const row_state *row, real *peak) {
  for (int pair = 0; pair < 3; pair++) peak[pair] = fabs(triplet_gap(pair, x, row));
}
