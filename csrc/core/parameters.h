/* The ranges that losses/table.h may give a parameter. Only the registry expands them. */
#ifndef GL_CORE_PARAMETERS_H
#define GL_CORE_PARAMETERS_H

#include <float.h>
#include <math.h>

typedef struct gl_parameter {
  const char *name, *range; /* for the message */
  double least, most;
  enum { GL_UNCHECKED, GL_REAL, GL_WHOLE, GL_OR_ZERO } kind;
} gl_parameter;

/* clang-format off */
#define ANY(name)          {#name, "", 0, 0, GL_UNCHECKED}
#define FLAG(name)         {#name, "0 or 1", 0, 1, GL_WHOLE}
#define ONE_OR_TWO(name)   {#name, "1 or 2", 1, 2, GL_WHOLE}
#define ONE_OF_THREE(name) {#name, "0, 1 or 2", 0, 2, GL_WHOLE}
#define NATURAL(name)      {#name, "a positive integer", 1, DBL_MAX, GL_WHOLE}
#define POSITIVE(name)     {#name, "positive", DBL_TRUE_MIN, HUGE_VAL, GL_REAL}
#define FROM_ZERO(name)    {#name, "at least 0", 0, HUGE_VAL, GL_REAL}
#define UP_TO_ONE(name)    {#name, "at most 1", -HUGE_VAL, 1, GL_REAL}
#define FROM_ONE(name)     {#name, "at least 1", 1, HUGE_VAL, GL_REAL}
#define PAST_ONE(name)     {#name, "above 1", 1 + DBL_EPSILON, HUGE_VAL, GL_REAL}
#define SHARE(name)        {#name, "from 0 to 1", 0, 1, GL_REAL}
#define INNER_SHARE(name)  {#name, "between 0 and 1", DBL_TRUE_MIN, 1 - DBL_EPSILON / 2, GL_REAL}
#define FACTOR(name)       {#name, "from 2^-64 to 2^64", 0x1p-64, 0x1p64, GL_REAL}
#define CAP(name)          {#name, "0, or from 2^-64 to 2^64", 0x1p-64, 0x1p64, GL_OR_ZERO}
/* clang-format on */

#endif
