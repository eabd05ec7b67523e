/* A token's statistics under a softcap. */
#include "losses/tokens/token_stats.h"

FORMULA real token_stats_cap(real logit, place at, const row_state *row, real *slope) {
  const real rate = row->parameter[SCALE] / row->parameter[SOFTCAP], squashed = tanh(logit * rate);
  *slope = (1 - squashed * squashed) * rate;
  return squashed;
}

PLANNING const char *uncapped_token_stats(const double *parameter, bool weighted) {
  return parameter[SOFTCAP] == 0 ? "token_stats" : NULL;
}

LOSS(capped_token_stats) = {
    .loss = {OF_TOKEN_STATS(FACTOR(scale), CAP(softcap)), .choose = uncapped_token_stats,
             .steepest = token_stats_steepest},
    .row = {.transform = token_stats_cap, STEPS_OF_TOKEN_STATS},
};
