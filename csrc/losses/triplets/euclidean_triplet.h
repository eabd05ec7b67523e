/* The triplet loss for p = 2 without swap. */
#pragma once

#include "formulas/euclidean_triplets.h"

EUCLIDEAN_TRIPLET(euclidean_triplet, 2);
