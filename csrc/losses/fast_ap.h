/* FastAP for one anchor. Include prelude.h and define `real` first.
 *
 * Both binnings use bins + 2 cells, 4 / bins apart, and a pair splits its weight between the two
 * around its distance. "edges" scores cells 0 to bins. "centers" shifts distances by half a cell
 * and scores cells 1 to bins. Tables hold [2 * cell] for negatives, [2 * cell + 1] for positives.
 */

/* Returns the table entry below a pair, and in `upper` the weight that goes to the cell above. */
FORMULA int fast_ap_locate(real distance, int positive, int bins, int centers, real *upper) {
  const real clamped = distance < 0 ? 0 : distance > 4 ? 4 : distance;
  const real position = clamped * ((real)bins / 4) + (centers ? (real)0.5 : 0);
  /* fmin drops a NaN, so the entry is always in range; `upper` carries the NaN instead. */
  const int cell = (int)fmin(position, (real)(bins - 1 + centers));
  *upper = position - (real)cell;
  return 2 * cell + positive;
}

/* Turns the histogram into running sums over the scored cells: [2 * cell] of all pairs and
 * [2 * cell + 1] of positives. Returns the sum of h+ H+ / H, or NaN if any weight is NaN. */
FORMULA double fast_ap_area(double *table, int bins, int centers) {
  const double eps = centers ? 1e-10 : 0;
  double all = 0, positives = 0, area = 0;
  if (centers) table[0] = table[1] = 0;
  for (int entry = 2 * centers; entry <= 2 * bins; entry += 2) {
    const double here = table[entry + 1];
    all += table[entry] + here;
    positives += here;
    table[entry] = all;
    table[entry + 1] = positives;
    if (all != 0) area += here * (positives / (all + eps));
  }
  return area;
}

/* Fills slope[entry] with `upstream` times the loss's derivative by the dot product of a pair that
 * fast_ap_locate puts at that entry. `table` holds the running sums. */
FORMULA void fast_ap_slopes(const double *table, int bins, int centers, double area,
                            double upstream, real *slope) {
  const double eps = centers ? 1e-10 : 0;
  const double mass = table[2 * bins + 1] + eps;
  /* The loss is 1 - area / mass, and a pair's position falls by bins / 2 per unit dot product. */
  const double scale = mass == 0 ? 0 : upstream * bins / (2 * mass);
  double by_all = 0, by_positives = 0, negative_above = 0, positive_above = 0;
  for (int entry = 2 * bins; entry >= 0; entry -= 2) {
    double negative = 0, positive = 0;
    if (entry >= 2 * centers && table[entry] != 0) {
      const double inverse = 1 / (table[entry] + eps);
      const double precision = table[entry + 1] * inverse;
      const double here = table[entry + 1] - (entry > 0 ? table[entry - 1] : 0);
      by_all -= here * precision * inverse;
      by_positives += here * inverse;
      negative = by_all;
      positive = by_all + by_positives + precision - (centers ? area / mass : 0);
    }
    slope[entry] = (real)(scale * (negative_above - negative));
    slope[entry + 1] = (real)(scale * (positive_above - positive));
    negative_above = negative;
    positive_above = positive;
  }
}

/* Consumes the histogram and returns the anchor's loss. `counted` says whether a mean includes it.
 * `slope` may be NULL. */
FORMULA double fast_ap_term(double *table, int bins, int centers, double upstream, real *slope,
                            int *counted) {
  const double area = fast_ap_area(table, bins, centers);
  const double mass = table[2 * bins + 1] + (centers ? 1e-10 : 0);
  if (slope) fast_ap_slopes(table, bins, centers, area, isnan(area) ? area : upstream, slope);
  *counted = mass != 0 || isnan(area);
  return *counted ? 1 - area / mass : 0;
}
