/* A token's statistics under a softcap. */
#include "losses/tokens/token_stats.h"

FORMULA real cap_rate(const row_state *row) { return row->parameter[SCALE] / row->parameter[CAP]; }

FORMULA real token_stats_cap(real logit, place at, const row_state *row) {
  return tanh(logit * cap_rate(row));
}

FORMULA real token_stats_cap_slope(real seen, place at, const row_state *row) {
  return (1 - seen * seen) * cap_rate(row);
}

PLANNING const char *uncapped_token_stats(const double *parameter, bool weighted) {
  return parameter[CAP] == 0 ? "token_stats" : NULL;
}

LOSS(capped_token_stats) = {
    .loss = {OF_TOKEN_STATS(FACTOR(scale), CAP(softcap)), .choose = uncapped_token_stats,
             .steepest = token_stats_steepest},
    .row = {.transform = token_stats_cap,
            .transform_slope = token_stats_cap_slope,
            STEPS_OF_TOKEN_STATS},
};
