/* What is left of a logarithm, an exponential or the gamma function without its leading terms. A
 * formula cancels those on paper, and keeps its digits. Float32 takes minimax polynomials. */
#pragma once

#define HALF_LOG_TWO_PI ((real)0.91893853320467274178)

/* The highest power comes first. */
FORMULA real polynomial(real x, const double *coefficients, int count) {
  real sum = (real)coefficients[0];
  for (int i = 1; i < count; i++) sum = sum * x + (real)coefficients[i];
  return sum;
}
#define POLYNOMIAL(x, coefficients) \
  polynomial(x, coefficients, (int)(sizeof(coefficients) / sizeof(double)))

/* exp(x) - 1 - x, given exp(x). */
FORMULA real exp_excess(real x, real power) {
  const double near[] = {0.000198756286, 0.0013981997, 0.00833345205,
                         0.0416657962,   0.166666657,  0.5};
  if (!(fabs(x) < (real)0.5)) return x == (real)INFINITY ? x : power - 1 - x;
  return REAL_IS_FLOAT ? x * x * POLYNOMIAL(x, near) : expm1(x) - x;
}

FORMULA bool is_small(real u) { return fabs(u) < (real)0.4; }

/* u - log(1 + u), given that logarithm for a `u` that is not small. */
FORMULA real log_shortfall(real u, real far_log) {
  const double near[] = {0.140360296,  -0.152024865, 0.119278729,  -0.13759318, 0.166977078,
                         -0.200241983, 0.249994472,  -0.333330363, 0.5};
  if (REAL_IS_FLOAT) {
    const real series = u * u * POLYNOMIAL(u, near);
    return is_small(u) ? series : u - far_log;
  }
  if (!is_small(u)) return u - far_log;
  /* log(1 + u) = 2 atanh(s), whose series gains a factor of at least 16 with each term. */
  const real s = u / (2 + u);
  const double odd[] = {2.0 / 27, 2.0 / 25, 2.0 / 23, 2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15,
                        2.0 / 13, 2.0 / 11, 2.0 / 9,  2.0 / 7,  2.0 / 5,  2.0 / 3};
  return s * (u - s * s * POLYNOMIAL(s * s, odd));
}

FORMULA real log_of_one_plus(real u, real far_log) {
  return is_small(u) ? u - log_shortfall(u, 0) : far_log;
}

/* For u from 0 to 1/2. In float32 the relative error is 1.4e-7. */
FORMULA real log_of_one_minus(real u) {
  const double fitted[] = {1.41455078,   -1.63959539, 1.20871842,
                           -0.180954069, 0.263691336, 0.243682563,
                           0.333632112,  0.499995232, 1};
  return REAL_IS_FLOAT ? -u * POLYNOMIAL(u, fitted) : log1p(-u);
}

/* From here on the asymptotic series are exact in float64. Below, a recurrence leads up to it. */
enum { ASYMPTOTIC = 12 };

/* lgamma(w) - (w - 1/2) log w + w - log(2 pi) / 2, for w = 1 / t from 1 on. */
FORMULA real lgamma_remainder(real w, real t) {
  const double fitted[] = {-0.000158715877, 0.000412550056, 0.000366443302,
                           -0.00291223684,  2.11588358e-05, 0.083332248};
  if (REAL_IS_FLOAT) return t * POLYNOMIAL(t, fitted);
  const double series[] = {1.0 / 156,  -691.0 / 360360, 1.0 / 1188, -1.0 / 1680,
                           1.0 / 1260, -1.0 / 360,      1.0 / 12};
  real steps = 0;
  if (w < ASYMPTOTIC) {
    const real start = w;
    real rising = 1;
    for (int i = 0; i < ASYMPTOTIC; i++) rising *= start + (real)i;
    w += ASYMPTOTIC;
    const real cube = w * w * w;
    steps = (start - (real)0.5) * log(w * t) + log(cube * cube * cube * cube / rising) - ASYMPTOTIC;
    t = 1 / w;
  }
  return steps + t * POLYNOMIAL(t * t, series);
}

/* Its derivative, digamma(w) - log w + t / 2. */
FORMULA real digamma_remainder(real w, real t) {
  const double fitted[] = {0.000559766195, -0.0010109474,  -0.00250413525,
                           0.00919662882,  -0.00012995732, -0.0833269209};
  if (REAL_IS_FLOAT) return rounded_product(t * t, POLYNOMIAL(t, fitted));
  const double series[] = {-1.0 / 12,  691.0 / 32760, -1.0 / 132, 1.0 / 240,
                           -1.0 / 252, 1.0 / 120,     -1.0 / 12};
  real steps = 0;
  if (w < ASYMPTOTIC) {
    real rising = 1, slope = 0; /* slope / rising is the sum of 1 / (w + i) */
    for (int i = 0; i < ASYMPTOTIC; i++) {
      slope = slope * (w + (real)i) + rising;
      rising *= w + (real)i;
    }
    const real first = t;
    w += ASYMPTOTIC;
    t = 1 / w;
    steps = log(w * first) - slope / rising + (first - t) / 2;
  }
  return steps + rounded_product(t * t, POLYNOMIAL(t * t, series));
}
