/* What a site remembers of its upstream gradients, and the guess that follows from that.
 *
 * Only a power of two is guessed, since scaling from it gives the bits that scaling from 1 does.
 * None is above 1, where a gradient could overflow, or negative, which would turn its zeros.
 *
 * A history is one word, and every word means such a guess. So threads and streams share it with
 * no lock: a race can lose an update, which costs only time. */
#ifndef GL_CORE_PLAN_HISTORY_H
#define GL_CORE_PLAN_HISTORY_H

#include "core/base/elements.h"

/* Each brings a gradient's subnormals, which do not scale exactly, one binade nearer. */
enum { GL_MOST_HALVINGS = 12 };

typedef struct gl_history {
  uint32_t halvings; /* that take 1 to the last upstream gradient that could have been guessed */
  uint32_t streak;   /* how often in a row that came */
  uint32_t debt;     /* passes that the guesses have cost, and not yet saved, against guessing 1 */
} gl_history;

GL_INLINE gl_history gl_read_history(const uint32_t *place) {
#ifdef __CUDACC__
  const uint32_t word = *(const volatile uint32_t *)place;
#else
  const uint32_t word = __atomic_load_n(place, __ATOMIC_RELAXED);
#endif
  const gl_history history = {word & UINT8_MAX, word >> 16, word >> 8 & UINT8_MAX};
  return history;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the atomic store writes to it */
GL_INLINE void gl_write_history(uint32_t *place, gl_history history) {
  const uint32_t word = history.halvings | history.debt << 8 | history.streak << 16;
#ifdef __CUDACC__
  *(volatile uint32_t *)place = word;
#else
  __atomic_store_n(place, word, __ATOMIC_RELAXED);
#endif
}

/* Each pass of debt asks for a longer streak. So where factors take turns, the guess soon stays 1,
 * unless it wins as often as it loses. */
GL_INLINE double gl_remembered_guess(const uint32_t *place) {
  const gl_history history = gl_read_history(place);
  return history.streak > history.debt ? ldexp(1.0, -(int)history.halvings) : 1;
}

GL_INLINE void gl_remember_upstream(uint32_t *place, double upstream, double guess) {
  int exponent = 0;
  if (frexp(upstream, &exponent) != 0.5 || exponent > 1 || exponent <= -GL_MOST_HALVINGS) return;
  gl_history history = gl_read_history(place);
  if (guess != 1 && upstream == guess && history.debt > 0) history.debt--;
  if (guess != 1 && upstream == 1 && history.debt < UINT8_MAX) history.debt++;
  const uint32_t halvings = (uint32_t)(1 - exponent);
  if (halvings != history.halvings) history.streak = 0;
  if (history.streak < UINT16_MAX) history.streak++;
  history.halvings = halvings;
  gl_write_history(place, history);
}

#endif
