/* What a loss declares about itself, whatever the precision. Validation, planning, the engines and
 * gpuloss_loss_info all read this. steps.h has the other half of a declaration. */
#ifndef GL_FORMULAS_DESCRIPTOR_H
#define GL_FORMULAS_DESCRIPTOR_H

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "gpuloss.h"

enum {
  GL_MAX_INPUTS = 4, /* of a pointwise or rowwise loss */
  GL_MAX_PARAMETERS = 8,
  /* The last parameter is the engine's: 1 if a clamp has no slope exactly at its bound. */
  GL_OPEN_BOUNDS = GL_MAX_PARAMETERS - 1,
  GL_MAX_DECLARED_PARAMETERS = 11, /* of an overlap loss. Others end before GL_OPEN_BOUNDS */
  GL_MAX_SUMS = 9,
  GL_MAX_SAVED = 9,  /* per row */
  GL_MAX_OUTPUTS = 5 /* per row */
};

typedef enum gl_engine_kind {
  GL_POINTWISE, /* a term per element */
  GL_ROWS,      /* a term per row, from sums over it */
  GL_LISTS,     /* a term per row, from each listed class against each other one */
  GL_PAIRS,     /* a term per row of a matrix, from its products with all rows of another */
  GL_OVERLAPS,  /* a term per image and class, from sums over the pixels */
  GL_LATTICE    /* a term per sequence, from a sum over its alignments */
} gl_engine_kind;

typedef enum gl_label_kind {
  GL_NO_LABEL,
  GL_NUMBER, /* a number per row */
  GL_CLASS,  /* an index per row, whose element the formula sees from the start */
  /* The same, but seen only by the term. The first parameter is an index that drops its row, and a
   * mean divides by the weights of the other rows' classes. */
  GL_CLASS_OR_IGNORED,
  GL_CLASS_LIST /* indices along the row, up to the first negative one */
} gl_label_kind;

/* A weight is 1 where it is absent. */
typedef enum gl_weight_kind {
  GL_NO_WEIGHT,
  GL_TERM_WEIGHT,    /* pointwise: multiplies the term */
  GL_MEAN_WEIGHT,    /* the same, and a mean divides by the weights' sum */
  GL_ELEMENT_WEIGHT, /* rowwise: broadcasts, and follows the inputs in `x` */
  GL_LABEL_WEIGHT,   /* one per class, of which the formula sees the label's */
  GL_CLASS_WEIGHT    /* the same, and each class's follows the inputs in `x` */
} gl_weight_kind;

/* A loss on pairs tells its inputs apart by their axes. */
enum { GL_SCALAR_AXES, GL_VECTOR_AXES, GL_MATRIX_AXES };

typedef struct gl_input {
  const char *name;
  bool optional;
  gl_label_kind label;
  gl_weight_kind weight;
  int axes; /* for pairs */
} gl_input;

/* clang-format off */
/* Inputs that broadcast together come first, then any label, then any weight. */
#define INPUT(name)            {#name, false, GL_NO_LABEL, GL_NO_WEIGHT, 0}
#define ROW_NUMBER(name)       {#name, false, GL_NUMBER, GL_NO_WEIGHT, 0}
#define CLASS(name)            {#name, false, GL_CLASS, GL_NO_WEIGHT, 0}
#define CLASS_OR_IGNORED(name) {#name, false, GL_CLASS_OR_IGNORED, GL_NO_WEIGHT, 0}
#define CLASS_LIST(name)       {#name, false, GL_CLASS_LIST, GL_NO_WEIGHT, 0}
#define TERM_WEIGHT(name)      {#name, true, GL_NO_LABEL, GL_TERM_WEIGHT, 0}
#define MEAN_WEIGHT(name)      {#name, true, GL_NO_LABEL, GL_MEAN_WEIGHT, 0}
#define ELEMENT_WEIGHT(name)   {#name, true, GL_NO_LABEL, GL_ELEMENT_WEIGHT, 0}
#define LABEL_WEIGHT(name)     {#name, true, GL_NO_LABEL, GL_LABEL_WEIGHT, 0}
#define CLASS_WEIGHT(name)     {#name, true, GL_NO_LABEL, GL_CLASS_WEIGHT, 0}

/* Of pairs. With ROW_LABELS, equal labels name the positives. Otherwise a row's positive is the one
 * at its TARGETS or its OWN_CLASS, or at its own index. */
#define MATRIX(name)           {#name, false, GL_NO_LABEL, GL_NO_WEIGHT, GL_MATRIX_AXES}
#define GALLERY(name)          {#name, true, GL_NO_LABEL, GL_NO_WEIGHT, GL_MATRIX_AXES}
#define ROW_LABELS(name)       {#name, false, GL_NUMBER, GL_NO_WEIGHT, GL_VECTOR_AXES}
#define GALLERY_LABELS(name)   {#name, true, GL_NUMBER, GL_NO_WEIGHT, GL_VECTOR_AXES}
#define TARGETS(name)          {#name, true, GL_CLASS, GL_NO_WEIGHT, GL_VECTOR_AXES}
#define OWN_CLASS(name)        {#name, false, GL_CLASS, GL_NO_WEIGHT, GL_VECTOR_AXES}
#define SCALAR(name)           {#name, true, GL_NO_LABEL, GL_NO_WEIGHT, GL_SCALAR_AXES}

/* Of a lattice. Its engine finds the inputs by their places. */
#define OPTIONAL_INPUT(name)   {#name, true, GL_NO_LABEL, GL_NO_WEIGHT, 0}

/* Parameters, by their range. */
#define ANY(name)          {#name, "", 0, 0, GPULOSS_ANY}
#define FLAG(name)         {#name, "0 or 1", 0, 1, GPULOSS_WHOLE}
#define ONE_OR_TWO(name)   {#name, "1 or 2", 1, 2, GPULOSS_WHOLE}
#define ONE_OF_THREE(name) {#name, "0, 1 or 2", 0, 2, GPULOSS_WHOLE}
#define ONE_OF_FOUR(name)  {#name, "0, 1, 2 or 3", 0, 3, GPULOSS_WHOLE}
#define INDEX(name)        {#name, "an integer from 0 on", 0, DBL_MAX, GPULOSS_WHOLE}
#define NATURAL(name)      {#name, "a positive integer", 1, DBL_MAX, GPULOSS_WHOLE}
#define POSITIVE(name)     {#name, "positive", DBL_TRUE_MIN, HUGE_VAL, GPULOSS_REAL}
#define FROM_ZERO(name)    {#name, "at least 0", 0, HUGE_VAL, GPULOSS_REAL}
#define UP_TO_ONE(name)    {#name, "at most 1", -HUGE_VAL, 1, GPULOSS_REAL}
#define FROM_ONE(name)     {#name, "at least 1", 1, HUGE_VAL, GPULOSS_REAL}
#define PAST_ONE(name)     {#name, "above 1", 1 + DBL_EPSILON, HUGE_VAL, GPULOSS_REAL}
#define SHARE(name)        {#name, "from 0 to 1", 0, 1, GPULOSS_REAL}
#define INNER_SHARE(name)  {#name, "between 0 and 1", DBL_TRUE_MIN, 1 - DBL_EPSILON / 2, GPULOSS_REAL}
#define FINITE(name)       {#name, "finite", -DBL_MAX, DBL_MAX, GPULOSS_REAL}
#define ANGLE(name)        {#name, "from 0 to pi", 0, 3.141592653589793, GPULOSS_REAL}
#define FACTOR(name)       {#name, "from 2^-64 to 2^64", 0x1p-64, 0x1p64, GPULOSS_REAL}
#define CAP(name)          {#name, "0, or from 2^-64 to 2^64", 0x1p-64, 0x1p64, GPULOSS_REAL_OR_ZERO}
/* clang-format on */

/* How an anchor's scores become its term. histograms.h, contrastive.h and mining.h have the
 * formulas. */
typedef enum gl_ranking {
  GL_HISTOGRAMS,
  GL_SOFTMAX_OF_ALL,
  GL_SOFTMAX_OF_NEGATIVES,
  GL_SOFTMAX_WITH_MARGIN, /* the positive's logit comes from the two rows, and not from its score */
  GL_SIGMOIDS,
  GL_SOFTMAX_OF_EACH_KIND,
  GL_HARDEST_PAIRS
} gl_ranking;

/* The engine for pairs finds the parameters by name, in pairs_describe.c. */
typedef struct gl_pair_traits {
  gl_ranking ranking;
  bool normalizes; /* unless a parameter says otherwise */
  bool turns;      /* its margin is an angle */
  bool needs_exact_scores;
  bool has_unbounded_slopes; /* so float16 cannot hold them */
} gl_pair_traits;

/* overlaps.h of the core has the term, and finds the parameters by name. */
typedef struct gl_overlap_traits {
  double hit;         /* what the intersection counts for */
  bool adds_surprise; /* the pixels' cross-entropy */
} gl_overlap_traits;

/* How an alignment spells its target. alignments.h has the recursions. */
typedef enum gl_topology {
  GL_LABEL_PER_FRAME, /* every frame emits once, and then repeats merge and blanks go */
  GL_TRANSDUCER       /* a blank ends a frame, which may have any number of labels before that */
} gl_topology;

/* The lattice engine finds these parameters by name: blank, from_logits, zero_infinity, clamp,
 * fastemit and relu. */
typedef struct gl_lattice_traits {
  gl_topology topology;
  bool has_joint; /* the logits are a linear layer's, of each frame's sum with each prediction */
} gl_lattice_traits;

/* Of a softmax against a class: its log-probability, the entropy, logsumexp and the argmax. */
enum { GL_CLASS_STATISTICS = 4 };

/* A head's product can find these in its own epilogue. It reads the parameters scale, softcap,
 * smoothing and z_loss by name. */
typedef enum gl_softmax_kind {
  GL_OTHER_LOSS,
  GL_SURPRISE_OF_CLASS, /* minus its log-probability, times its weight */
  GL_STATISTICS_OF_CLASS,
  GL_RELATIVE_ENTROPY /* of the first input's softmax to the second's */
} gl_softmax_kind;

/* A declaration gives its fields in this order, as C++ demands. */
typedef struct gl_loss {
  gl_engine_kind engine;
  gl_input inputs[GPULOSS_MAX_INPUTS];
  gpuloss_parameter parameters[GL_MAX_DECLARED_PARAMETERS];

  /* Pointwise. */
  const char *statistics[GPULOSS_MAX_STATISTICS]; /* means that forward finds beside the loss */
  int switches; /* how many first parameters are flags, for which the kernels copy the formula */
  /* A long formula gets shorter tiles, and its derivatives are found together, but for that by the
   * input that stands `apart`. A rowwise one may be long too, for its derivatives alone. */
  bool is_long;
  int apart;
  bool is_identity; /* it also scales gradients, which it may write over its input */

  /* Rowwise. */
  const char *outputs[GL_MAX_OUTPUTS]; /* if a row has several */
  int width;                           /* of every row, or 0 for any */
  int peaks, sums, saved;              /* how many of each a row has */
  bool cancels;      /* the term is a small difference of sums, which it gets in float64 */
  bool locates;      /* the last output is the first column that holds the first peak */
  bool takes_logs;   /* a second pass reads the logits, and not only their softmaxes */
  bool takes_images; /* it is worth kernels for [N, C, ...] alone */
  bool takes_heads;
  gl_softmax_kind softmax;
  const char *statistics_by; /* the loss that gives a head's statistics */

  gl_pair_traits pairs;
  gl_overlap_traits overlaps;
  gl_lattice_traits lattice;

  /* The engine can sum a broadcast input's gradient: over groups of rows, or over all elements. */
  bool sums_gradients;
  bool is_internal; /* no caller can name it */
  bool never_steps; /* another engine calls its passes one by one */
  /* Names a loss that takes this one's place and saves as many numbers, or returns NULL. */
  const char *(*choose)(const double *parameter, bool weighted);
  /* Bounds an unweighted term's derivative by a float16 input, or that of the first of several
   * outputs. NULL, or HUGE_VAL, if nothing does. */
  double (*steepest)(int input, const double *parameter);
} gl_loss;

#ifdef __cplusplus
#define GL_OF_LOSS static constexpr
#else
#define GL_OF_LOSS static inline
#endif

GL_OF_LOSS int gl_count_inputs(const gl_loss *loss) {
  int count = 0;
  while (count < GPULOSS_MAX_INPUTS && loss->inputs[count].name) count++;
  return count;
}

GL_OF_LOSS int gl_count_names(const char *const *names, int most) {
  int count = 0;
  while (count < most && names[count]) count++;
  return count;
}

/* These are not for losses on pairs. */

GL_OF_LOSS gl_weight_kind gl_weight_of(const gl_loss *loss) {
  return loss->inputs[gl_count_inputs(loss) - 1].weight;
}

GL_OF_LOSS gl_label_kind gl_label_of(const gl_loss *loss) {
  return loss->inputs[gl_count_inputs(loss) - 1 - (gl_weight_of(loss) != GL_NO_WEIGHT)].label;
}

/* Without the label and the weight. */
GL_OF_LOSS int gl_count_data(const gl_loss *loss) {
  return gl_count_inputs(loss) - (gl_label_of(loss) != GL_NO_LABEL) -
         (gl_weight_of(loss) != GL_NO_WEIGHT);
}

GL_OF_LOSS int gl_count_outputs(const gl_loss *loss) {
  return loss->outputs[0] ? gl_count_names(loss->outputs, GL_MAX_OUTPUTS) : 1;
}

#endif
