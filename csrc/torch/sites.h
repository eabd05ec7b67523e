// Chooses the site (see gpuloss_call) at which the core remembers a step's upstream gradient.
//
// A training loop repeats itself, so a site is a loss and its turn since the last backward pass.
// That tells apart the two calls in `a + b / 2`. Calls that are mistaken for one lose only time.
#pragma once

#include "call.h"

namespace gpuloss {

// For a reduced step in plain eager mode. Returns 0 if it should guess 1.
int64_t take_site(const Call &call, int64_t wanted);

// Backward has reached a step that took one.
void restart_turns();

}  // namespace gpuloss
