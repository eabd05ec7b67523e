/* The triplet loss for p = 2 with swap. */
#pragma once

#include "formulas/euclidean_triplets.h"

EUCLIDEAN_TRIPLET(swapped_triplet, 3);
