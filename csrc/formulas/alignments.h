/* One column's step through a lattice, in and back out. Include prelude.h, and define `real`,
 * first.
 *
 * A sum over paths leaves every floating range, and the states of one step may lie further apart
 * than any. A logarithm would lose their digits as it grows. So each has an exponent of its own. */

/* mantissa 2^exponent. The exponent is whole, or -inf for 0, and the mantissa stays positive. */
typedef struct mass {
  real mantissa, exponent;
} mass;

/* The paths that end in a column's blank, and in its label. A transducer has only the second, for
 * those that end in its node. */
typedef struct column_state {
  mass blank, label;
} column_state;

typedef struct node_pair {
  real blank, label;
} node_pair;

/* In so many steps a mantissa grows or shrinks by less than 2^48. */
enum { STEPS_PER_RESCALING = 16 };

FORMULA mass mass_with(real mantissa, real exponent) {
  const mass result = {mantissa, exponent};
  return result;
}

FORMULA mass no_mass(void) { return mass_with(1, -(real)INFINITY); }

/* For x within log(2) / 2 of 0. Its errors add up over the frames, so they must have no bias. */
FORMULA real central_exp(real x) {
  if (!REAL_IS_FLOAT) return exp(x);
  real sum = (real)(1.0 / 5040);
  sum = sum * x + (real)(1.0 / 720);
  sum = sum * x + (real)(1.0 / 120);
  sum = sum * x + (real)(1.0 / 24);
  sum = sum * x + (real)(1.0 / 6);
  sum = sum * x + (real)0.5;
  sum = sum * x + 1;
  return sum * x + 1;
}

FORMULA mass mass_of_log(real logarithm) {
  const real high = (real)0.6931471805599453;
  const real low = (real)(0.6931471805599453 - (double)high + 2.3190468138462996e-17);
  const real exponent = rint(logarithm * (real)1.4426950408889634);
  const real rest = fma(exponent, -low, fma(exponent, -high, logarithm));
  return mass_with(central_exp(fabs(logarithm) > 1 / (4 * REAL_EPSILON) ? 0 : rest), exponent);
}

FORMULA double log_of_mass(mass given) {
  return (double)given.exponent * 0.6931471805599453 + log((double)given.mantissa);
}

FORMULA mass times(mass a, mass b) {
  return mass_with(a.mantissa * b.mantissa, a.exponent + b.exponent);
}

FORMULA mass rescaled(mass given) {
  const real shift = logb(given.mantissa);
  return mass_with(given.mantissa * power_of_two(-shift), given.exponent + shift);
}

/* `share` becomes the smaller part's share of the sum, so that both keep their digits. It has a
 * minus sign if that part is `own`. */
FORMULA mass merged(mass own, mass other, real *share) {
  const bool leads = own.exponent >= other.exponent;
  const real decay = power_of_two(fmax(-fabs(own.exponent - other.exponent), -REAL_MAX));
  const real first = leads ? own.mantissa : own.mantissa * decay;
  const real second = leads ? other.mantissa * decay : other.mantissa;
  const real sum = first + second;
  *share = copysign(fmin(first, second) * reciprocal(sum), first - second);
  return mass_with(sum, leads ? own.exponent : other.exponent);
}

FORMULA mass plus(mass a, mass b) {
  real share;
  return merged(a, b, &share);
}

/* Undoes `merged` for a posterior: leaves the own part, and returns the other. */
FORMULA real parted(real *posterior, real share) {
  const real small = *posterior * fabs(share), large = *posterior - small;
  *posterior = signbit(share) ? small : large;
  return signbit(share) ? large : small;
}

FORMULA real all_from_the_left(void) { return -(real)0; }

FORMULA column_state first_state(bool transduces, int column) {
  const mass start = column == 0 ? mass_with(1, 0) : no_mass();
  const column_state state = {transduces ? no_mass() : start, transduces ? start : no_mass()};
  return state;
}

/* Where a frame's paths go before they emit. `left` is the left neighbour's label. */
FORMULA column_state arrivals(column_state own, mass left, bool skips, node_pair *shares) {
  column_state next;
  next.blank = merged(own.blank, left, &shares->blank);
  next.label = merged(own.label, skips ? next.blank : own.blank, &shares->label);
  return next;
}

/* Returns the shares, of which a transducer has only the first. */
FORMULA node_pair step_in(bool transduces, bool skips, column_state *own, mass left,
                          node_pair logs) {
  const mass blank = mass_of_log(logs.blank), label = mass_of_log(logs.label);
  node_pair shares = {0, 0};
  if (transduces) {
    own->label = merged(times(own->label, blank), times(left, label), &shares.blank);
  } else {
    const column_state next = arrivals(*own, left, skips, &shares);
    own->blank = times(next.blank, blank);
    own->label = times(next.label, label);
  }
  return shares;
}

FORMULA column_state rescaled_state(column_state own) {
  const column_state result = {rescaled(own.blank), rescaled(own.label)};
  return result;
}

/* Takes a column's posteriors one step back, and gives those of what the step `emitted`. Returns
 * what the left neighbour must add to its label's. */
FORMULA real step_out(bool transduces, bool skips, node_pair *own, node_pair shares,
                      node_pair *emitted) {
  if (transduces) {
    emitted->label = parted(&own->label, shares.blank);
    emitted->blank = own->label;
    return emitted->label;
  }
  *emitted = *own;
  const real entered = parted(&own->label, shares.label);
  own->blank += skips ? entered : 0;
  const real to_left = parted(&own->blank, shares.blank);
  own->blank += skips ? 0 : entered;
  return to_left;
}

FORMULA real ratio_of(mass part, mass whole) {
  return part.mantissa / whole.mantissa * power_of_two(part.exponent - whole.exponent);
}
