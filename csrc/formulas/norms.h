/* A norm is summed relative to its largest element, so it is finite wherever the true norm is. */
#pragma once

/* What a sum of products that were scaled for the peak `from` needs, per factor, to suit `to`. */
FORMULA real rescaling(real from, real to) {
  return binary_scale(to) * reciprocal(binary_scale(from));
}
