/* An anchor's average precision from soft histograms, as in FastAP. Include prelude.h and define
 * `real` first.
 *
 * Both binnings use bins + 2 cells, 4 / bins apart, and a pair splits its weight between the two
 * around its distance. "edges" scores cells 0 to bins. "centers" shifts distances by half a cell
 * and scores cells 1 to bins. Tables hold [2 * cell] for negatives, [2 * cell + 1] for positives.
 */

/* Returns the table entry below a pair, and in `upper` the weight that goes to the cell above. */
FORMULA int histogram_locate(real distance, int positive, int bins, int centers, real *upper) {
  const real clamped = distance < 0 ? 0 : distance > 4 ? 4 : distance;
  const real position = clamped * ((real)bins / 4) + (centers ? (real)0.5 : 0);
  /* fmin drops a NaN, so the entry is always in range; `upper` carries the NaN instead. */
  const int cell = (int)fmin(position, (real)(bins - 1 + centers));
  *upper = position - (real)cell;
  return 2 * cell + positive;
}

/* A range of the scored cells. The steps below take it through the table, in their order. Where
 * several share the cells, each step starts from the sum of what the one before returned: for the
 * ranges below on the way up, and for those above on the way down. */
typedef struct histogram_range {
  double *table;
  int first, end, centers;
} histogram_range;

/* A number for all pairs, and one for the positives. */
typedef struct histogram_sums {
  double all, positives;
} histogram_sums;

FORMULA double histogram_eps(int centers) { return centers ? 1e-10 : 0; }

FORMULA histogram_sums histogram_weights(histogram_range range) {
  histogram_sums sums = {0, 0};
  for (int entry = 2 * range.first; entry < 2 * range.end; entry += 2) {
    sums.all += range.table[entry] + range.table[entry + 1];
    sums.positives += range.table[entry + 1];
  }
  return sums;
}

/* Turns the cells into their running sums H and H+. Adds h+ H+ / H to `area`, and returns the sums
 * of its derivatives by them. */
FORMULA histogram_sums histogram_ascend(histogram_range range, histogram_sums below, double *area) {
  histogram_sums by = {0, 0};
  for (int entry = 2 * range.first; entry < 2 * range.end; entry += 2) {
    const double here = range.table[entry + 1];
    range.table[entry] = below.all += range.table[entry] + here;
    range.table[entry + 1] = below.positives += here;
    if (below.all == 0) continue;
    const double inverse = 1 / (below.all + histogram_eps(range.centers));
    *area += here * (below.positives * inverse);
    by.all -= here * (below.positives * inverse) * inverse;
    by.positives += here * inverse;
  }
  return by;
}

/* Turns the running sums into the area's derivatives by each entry's weight. "centers" also divides
 * by the positives' weight, and passes area / mass as `offset`. */
FORMULA void histogram_descend(histogram_range range, histogram_sums below, histogram_sums above,
                               double offset) {
  double *table = range.table;
  for (int entry = 2 * range.end - 2; entry >= 2 * range.first; entry -= 2) {
    if (table[entry] == 0) continue; /* and so is the positives' entry */
    const double inverse = 1 / (table[entry] + histogram_eps(range.centers));
    const double precision = table[entry + 1] * inverse;
    const double here =
        table[entry + 1] - (entry > 2 * range.first ? table[entry - 1] : below.positives);
    above.all -= here * precision * inverse;
    above.positives += here * inverse;
    table[entry] = above.all;
    table[entry + 1] = above.all + above.positives + precision - offset;
  }
}

/* `mass` is the positives' weight plus eps. An anchor without any does not count in a mean. */
FORMULA int histogram_counts(double area, double mass) { return mass != 0 || isnan(area); }

FORMULA double histogram_term(double area, double mass) {
  return histogram_counts(area, mass) ? 1 - area / mass : 0;
}

/* A pair's position falls by bins / 2 per unit of its dot product. */
FORMULA double histogram_slope_scale(double area, double mass, int bins, double upstream) {
  return isnan(area) ? area : mass == 0 ? 0 : upstream * bins / (2 * mass);
}

/* The gradient by the dot product of a pair that histogram_locate puts at `entry`. */
FORMULA real histogram_slope(const double *table, int entry, int bins, int centers, double scale) {
  const double lower = entry < 2 * centers ? 0 : table[entry];
  return (real)(scale * ((entry < 2 * bins ? table[entry + 2] : 0) - lower));
}
