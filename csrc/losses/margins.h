/* x: distance, label. parameter: margin. A label other than 1 or -1 takes both terms. */

FORMULA real hinge_embedding_term(const real *x, const real *parameter) {
  const real distance = x[0], label = x[1];
  const real shortfall = parameter[0] - distance;
  const real push = label == 1 || shortfall < 0 ? 0 : shortfall;
  const real excess = label + 1; /* 0 for -1, and NaN for a NaN label, at one comparison */
  return push + (fabs(excess) > 0 ? distance : excess);
}

FORMULA real hinge_embedding_derivative(int input, const real *x, const real *parameter) {
  const real distance = x[0], label = x[1];
  const real push = label != 1 && distance <= parameter[0] ? (real)-1 : 0;
  const real pull = label != -1 ? (real)1 : 0;
  return input == 0 ? push + pull : 0;
}
