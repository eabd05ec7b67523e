/* The parameters that the overlap losses start with. gpuloss.h explains them. */
#pragma once

#define OF_OVERLAP_SUMS \
  ONE_OF_THREE(activation), ANY(ignore_index), FLAG(product), FLAG(squared), FLAG(batch)
#define OF_OVERLAP_RATIOS                                                             \
  OF_OVERLAP_SUMS, FLAG(include_background), ONE_OF_THREE(absent), FROM_ZERO(smooth), \
      FROM_ZERO(smooth_below)
