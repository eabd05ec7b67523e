/* Steps that several formulas share. */

/* Zero cancels an infinity, but not a NaN. */
FORMULA real product(real factor, real value) {
  return factor == 0 && !isnan(value) ? 0 : factor * value;
}

/* Unlike fmax, this keeps a NaN. */
FORMULA real at_least(real value, real floor) { return value < floor ? floor : value; }

/* Whether a clamp at `ceiling` passes a gradient on, or stops it. For a NaN both are false. */
FORMULA bool clamp_passes(real value, real ceiling) {
  return GL_OPEN_BOUNDS ? value < ceiling : value <= ceiling;
}

FORMULA bool clamp_stops(real value, real ceiling) {
  return GL_OPEN_BOUNDS ? value >= ceiling : value > ceiling;
}

FORMULA real sign_of(real value) { return value > 0 ? (real)1 : value < 0 ? (real)-1 : (real)0; }

/* A fault function returns what is wrong with an element, or NULL. */
FORMULA const char *no_fault(const real *x) { return NULL; }
