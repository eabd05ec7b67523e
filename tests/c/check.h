/* A test program prints each check that fails, and returns `failures != 0`. */
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>

static int failures;
static char situation[200]; /* what a loop is trying */

static inline void check(int holds, const char *condition, int line) {
  if (!holds && failures++ < 20) printf("line %d: %s %s\n", line, condition, situation);
}

/* Takes one choice out of a number that counts through all their combinations. */
static inline int next_digit(int *rest, int base) {
  const int digit = *rest % base;
  *rest /= base;
  return digit;
}

#define CHECK(condition) check(condition, #condition, __LINE__)
#define TRYING(...) (void)snprintf(situation, sizeof situation, __VA_ARGS__)
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

#endif
