/* What every formula may use. */

/* Zero cancels an infinity, but not a NaN. */
FORMULA real product(real factor, real value) {
  return ((factor == 0) & !isnan(value)) ? 0 : factor * value;
}

/* Unlike fmax, this keeps a NaN. */
FORMULA real at_least(real value, real floor) { return value < floor ? floor : value; }

/* Whether a clamp at `ceiling` passes a gradient on, or stops it. For a NaN both are false. */
FORMULA bool clamp_passes(real value, real ceiling, const real *parameter) {
  return (value < ceiling) | ((value == ceiling) & (parameter[GL_OPEN_BOUNDS] == 0));
}

FORMULA bool clamp_stops(real value, real ceiling, const real *parameter) {
  return (value > ceiling) | ((value == ceiling) & (parameter[GL_OPEN_BOUNDS] != 0));
}

FORMULA real sign_of(real value) { return value > 0 ? (real)1 : value < 0 ? (real)-1 : (real)0; }

FORMULA real by_prediction_or_target(int input, real slope) { return input == 0 ? slope : -slope; }

PLANNING double slope_of_one(int input, const double *parameter) { return 1; }
