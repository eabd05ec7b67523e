/* Every pointwise and rowwise formula. Include prelude.h and define `real` first.
 *
 * A pointwise loss defines, for one element `x` of its inputs:
 *   name_term(x, parameter)               the loss
 *   name_derivative(input, x, parameter)  its derivative by x[input]
 *
 * A rowwise loss sees probabilities in place of the inputs that are logits, and defines:
 *   name_accumulate(x, parameter, sum)         adds one element to the row's sums
 *   name_term(sum, parameter)                  the row's loss
 *   name_derivative(input, x, parameter, sum)  its derivative by that element of the input
 */
#include "losses/counts.h"
#include "losses/divergences.h"
#include "losses/margins.h"
#include "losses/precomputed.h"
#include "losses/regression.h"
