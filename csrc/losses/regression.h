/* x: value, return. */

FORMULA real value_term(const real *x, const real *parameter) {
  (void)parameter;
  const real error = x[0] - x[1];
  return error * error;
}

FORMULA real value_derivative(int input, const real *x, const real *parameter) {
  (void)parameter;
  return (input == 0 ? (real)2 : (real)-2) * (x[0] - x[1]);
}
