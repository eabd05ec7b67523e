/* The C ABI of gpuloss: fused losses and their gradients, on the host or on a CUDA device.
 *
 * Fill in a zeroed gpuloss_call and pass it to gpuloss_forward, then to gpuloss_backward. The
 * library allocates nothing, never waits for the device, and may be called from any thread. A call
 * that is refused writes nothing but its report.
 *
 * gpuloss_call, gpuloss_head and gpuloss_scaling start with their size, and later releases only
 * append fields, for which zero means the earlier behaviour. So an older caller works with a newer
 * library, and a newer one with an older library unless it sets such a field. gpuloss_loss_info
 * grows likewise; check gpuloss_version before reading a later field. The other structs never
 * change.
 *
 * gpuloss_loss_info names each loss's inputs and parameters, in their order, and docs/c-library.md
 * has them as a table. A parameter out of its range is refused, by name. A rowwise scale multiplies
 * the logits, and a softcap of 0 means none. Chi-square needs a float64 output if eps is below
 * 1e-15.
 *
 * "ppo_policy" clamps the ratio to [low, high], and low <= 1 <= high. `dual` is above 1, or
 * infinite. Its statistics are the share of ratios outside that range, and the mean of r - 1 - log
 * r. That of "clipped_value" is the share of clipped values. Its distance is 0 (l2), 1 (l1) or 2
 * (smooth l1). A gradient exactly at a clip or at a hinge's margin is that of the sloped side,
 * but in the two multi-class margins that of the flat one. See GPULOSS_OPEN_BOUNDS.
 *
 * "token_stats" is never reduced. Its output has a first axis of 4, for the log-probability, the
 * entropy, logsumexp and the argmax, so it is float32 up to 2^24 classes, or float64.
 * "capped_token_stats" is the same with a softcap.
 *
 * Nor is "shard_sums", which is one shard's part of a cross-entropy, and leaves smoothing and
 * z_loss to the caller. Let a gap be how far a scaled and capped logit lies below the row's
 * largest. The five outputs are the class's gap, log(sum exp(-gap)), sum(mass gap), sum(mass), and
 * that largest logit divided by the softcap, or without one by the scale. Gradients treat the last
 * as constant.
 *
 * A strips loss tells its inputs apart by their axes: matrices [N, D] and [M, D], a vector with an
 * entry for each row of one, and 0-d numbers. An input scale multiplies the parameter, and an input
 * bias, which needs an input scale, is added to it. With `own`, the gallery starts with the rows
 * themselves, and none is paired with itself. `symmetric` needs a reduction and no target. With
 * `narrows`, products may take the embeddings' half type whatever the weight's. With `shard`, a
 * term is the logsumexp of the other classes' logits alone, and the label -1 names no class.
 *
 * An overlap loss's input is [N, C, ...], and its target has that shape or holds classes as
 * [N, ...], in any dtype. The mask broadcasts to [N, ...]. Its terms are [N, C], or [C] with
 * `batch`, and one that is left out is 0. `activation` is a softmax, a sigmoid or none, `absent`
 * keeps, zeroes or skips, and `smooth_below` is the denominator's. "overlap_sums" has the outputs
 * I, P and Y. "dice_cross_entropy_sums" adds the cross-entropy's sum and what its mean divides by,
 * both at class 0. docs/dense-prediction.md has the rest.
 *
 * A lattice loss sums over the alignments of each of B sequences with its target. Its lengths are
 * [B] and its targets [B, S], in any integer dtypes. "ctc" has an input of [T, B, C], and also
 * takes the targets end to end, as one vector. Its mean divides each term by its target's length,
 * or by 1. "rnnt" has an input of [B, T, U + 1, C]. "linear_rnnt" makes that a strip at a time, as
 * tanh(encoded[b, t] + predicted[b, u]) weight^T + bias, or with `relu` in place of the tanh. Those
 * are [B, T, H], [B, U + 1, H], [C, H] and [C]. Products have the weight's dtype. The bias and all
 * four gradients have it too, or float32 in place of a half type, and the gradients are contiguous.
 * A `clamp` of 0 means none. docs/sequences.md has the rest.
 *
 * Other inputs broadcast together, with these exceptions, none of which has a gradient. A class or
 * label broadcasts to the terms, a list of classes has the input's shape, and a class weight is a
 * vector with one entry per class. Classes are int64 or uint8.
 *
 * The unreduced losses are the "terms". A pointwise loss has one per element of its broadcast
 * inputs, a rowwise loss one per row along `dim`, a strips loss one per row of its first input, and
 * a lattice loss one per sequence. docs/losses.md gives the formulas.
 *
 * A rowwise loss of logits may take them from linear layers, a strip of rows at a time, so that
 * they never exist whole. See gpuloss_head.
 */
#ifndef GPULOSS_H
#define GPULOSS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPULOSS_API __attribute__((visibility("default")))

#define GPULOSS_VERSION_MAJOR 0
#define GPULOSS_VERSION_MINOR 2
#define GPULOSS_VERSION_PATCH 0
#define GPULOSS_VERSION \
  (GPULOSS_VERSION_MAJOR * 10000 + GPULOSS_VERSION_MINOR * 100 + GPULOSS_VERSION_PATCH)

/* A call may have more axes than this if the strides let them merge down to this many. */
#define GPULOSS_MAX_DIMS 8
#define GPULOSS_MAX_INPUTS 7
#define GPULOSS_MAX_STATISTICS 2
#define GPULOSS_MAX_BINS 1024
#define GPULOSS_MAX_OVERLAP_CLASSES 512
#define GPULOSS_MAX_SITE 4096
/* Of a tensor, and of the inputs once they are broadcast. Their bytes then count in 63 bits. */
#define GPULOSS_MAX_ELEMENTS (INT64_C(1) << 54)
/* Of a strips loss's matrices, an overlap loss's images, and a lattice loss's inputs. An index then
 * fits an int, and a workspace's size 63 bits. */
#define GPULOSS_MAX_SIDE (INT64_C(1) << 28)

typedef enum gpuloss_status {
  GPULOSS_OK = 0,
  GPULOSS_INVALID_ARGUMENT = 1,
  GPULOSS_UNSUPPORTED = 2,  /* valid, but past a limit or absent from this build */
  GPULOSS_SHORT_BUFFER = 3, /* nothing ran; the report has the size of `saved`, then `workspace` */
  GPULOSS_NO_KERNEL_IMAGE = 4, /* this build has no code that the GPU and its driver can run */
  GPULOSS_CUDA_ERROR = 5,
  GPULOSS_CALLBACK_FAILED = 6,
  /* Such as a class out of range; the outputs are then undefined. On CUDA the call returns
   * GPULOSS_OK, and the kernel fails a device-side assertion. */
  GPULOSS_BAD_DATA = 7
} gpuloss_status;

typedef enum gpuloss_dtype {
  GPULOSS_ABSENT = 0, /* marks an optional tensor that is not given */
  GPULOSS_FLOAT16 = 1,
  GPULOSS_BFLOAT16 = 2,
  GPULOSS_FLOAT32 = 3,
  GPULOSS_FLOAT64 = 4,
  GPULOSS_UINT8 = 5, /* also booleans */
  GPULOSS_INT8 = 6,
  GPULOSS_INT16 = 7,
  GPULOSS_INT32 = 8,
  GPULOSS_INT64 = 9
} gpuloss_dtype;

typedef enum gpuloss_reduction {
  GPULOSS_NONE = 0,
  GPULOSS_MEAN = 1,
  GPULOSS_SUM = 2
} gpuloss_reduction;

typedef enum gpuloss_device { GPULOSS_HOST = 0, GPULOSS_CUDA = 1 } gpuloss_device;

typedef enum gpuloss_engine {
  GPULOSS_POINTWISE = 0,
  GPULOSS_ROWWISE = 1,
  GPULOSS_STRIPS = 2,
  GPULOSS_OVERLAPS = 3, /* from version 0.2 on, as is the next */
  GPULOSS_LATTICE = 4
} gpuloss_engine;

typedef enum gpuloss_flag {
  /* `multiply` takes float16 and bfloat16 factors with a float32 result. Large float32 products
   * then run on tensor cores, as sums of products of high and low halves. */
  GPULOSS_SPLIT_PRODUCTS = 1,
  /* For backward: `gradients` still hold what forward wrote for its expected upstream gradient.
   * They are left as they are if that was right, which is found on the device. Otherwise they are
   * computed again, or with heads, scaled. */
  GPULOSS_GRADIENTS_WRITTEN = 2,
  /* `multiply` takes those factors too, and large products of a strips loss may keep the dtype of
   * float16 or bfloat16 matrices. FastAP's never do. */
  GPULOSS_HALF_PRODUCTS = 4,
  /* For both passes of a reduced strips loss, whose forward pass finds the gradients: backward will
   * not be asked for that of the first matrix, or of the second. */
  GPULOSS_FIRST_IS_CONSTANT = 8,
  GPULOSS_SECOND_IS_CONSTANT = 16,
  /* A clamp has no slope exactly at its bound. Frameworks, and their versions, differ in this. */
  GPULOSS_OPEN_BOUNDS = 32,
  /* For forward: it writes `gradients` too, for a guess of the upstream gradient. gpuloss_scale
   * then takes the place of backward, and needs neither the inputs nor `saved`.
   *
   * The guess is the expected gradient, or 1 if there is none or its size is not from 2^-24 to
   * 2^24. Unreduced, it is that of each term, and gradients have the broadcast shape. An overlap
   * loss and "linear_rnnt" must be reduced, and so must a strips loss, which always guesses 1.
   * Several outputs are refused, unless the loss has heads. `saved` is only room to work in, and
   * not for gpuloss_backward.
   *
   * Heads must be unreduced, and get only their inputs' gradients. Those are of the first output,
   * for a guess of 1. A float16 head must have a bound on its slopes, as for `guess`. */
  GPULOSS_SCALED_LATER = 64,
  /* For both passes of an unreduced loss with one head, bounded likewise, with the same
   * `strip_rows`. Only the first output has an upstream gradient, and only the head has gradients,
   * which are 16-byte aligned. Forward leaves the logits' gradient in `saved`, as far as it fits,
   * and backward computes only the other tokens' logits again. A token takes 8 bytes, and its
   * classes, rounded up to a positive multiple of 64, in the head's dtype. */
  GPULOSS_SAVES_SLOPES = 128
} gpuloss_flag;

/* A strided view. `data` is on the call's device; `sizes` and `strides` (in elements) are on the
 * host and are read only during the call. */
typedef struct gpuloss_tensor {
  void *data;
  const int64_t *sizes;
  const int64_t *strides;
  int32_t ndim;
  int32_t dtype; /* a gpuloss_dtype */
} gpuloss_tensor;

/* Computes out = a b + addend on the call's stream, and returns 0 on success. `addend` is NULL,
 * `out` itself, or a vector that is added to each row. `out` is row-major, with gaps between rows.
 * `a` and `b` are row- or column-major, or have the strides of the caller's tensors. They share a
 * dtype, which `out` has too, unless it is float32 for float16 or bfloat16 factors. */
typedef int (*gpuloss_multiply)(void *context, const gpuloss_tensor *a, const gpuloss_tensor *b,
                                const gpuloss_tensor *addend, const gpuloss_tensor *out);

/* Fills `rows` rows of `expected` from `first` on, given those of `output`, on the call's stream.
 * Returns 0 on success. */
typedef int (*gpuloss_strip_hook)(void *context, int64_t first, int64_t rows);

/* A linear layer. Its input is [N, H], and the loss sees input weight^T + bias in its place.
 *
 * The gradients of the input, weight and bias have those tensors' shapes and are contiguous. Their
 * dtype is `dtype`, or float32 if that is float16 or bfloat16. Backward computes the logits again.
 * A forward pass with an expected gradient spares that fourth product, as do GPULOSS_SCALED_LATER
 * and GPULOSS_SAVES_SLOPES. That guess must be from 2^-64 to 2^64 in size, and is not rounded to
 * the output's dtype.
 *
 * Logits are never rounded to a half type. On Hopper the library multiplies halves itself, where H
 * is a multiple of 8 and the weight's rows and the gradients start on 16 bytes. */
typedef struct gpuloss_head {
  size_t struct_size; /* sizeof(gpuloss_head) */
  int32_t dtype;      /* that the input, weight and bias are rounded to */

  gpuloss_tensor weight;                         /* [C, H] */
  gpuloss_tensor bias;                           /* optional: [C] */
  gpuloss_tensor weight_gradient, bias_gradient; /* optional, written along with `gradients` */

  /* From version 0.2 on, and optional. The loss sees softcap tanh(logit logit_scale / softcap). */
  double logit_scale, softcap;
  /* Of "cross_entropy": [4, N], to which forward writes the outputs of "capped_token_stats". */
  gpuloss_tensor statistics;
  /* Of an unreduced loss: int64 classes [N, K]. Forward writes their logits to `picked`, which is
   * [N, K] too, and backward reads those logits' upstream gradient from there. */
  gpuloss_tensor ids, picked;
} gpuloss_head;

/* Arithmetic is float64 if `output` or an input is, and float32 otherwise. Labels and a strips
 * loss's numbers do not count. */
typedef struct gpuloss_call {
  size_t struct_size; /* sizeof(gpuloss_call) */
  const char *loss;
  int32_t device; /* a gpuloss_device; for CUDA, the calling thread's current device */
  uint32_t flags; /* gpuloss_flag bits */
  void *stream;   /* a cudaStream_t */

  const gpuloss_tensor *inputs; /* read */
  const double *parameters;
  int32_t input_count;
  int32_t parameter_count;
  int32_t dim;       /* rowwise only: the class axis; negative counts from the last */
  int32_t reduction; /* a gpuloss_reduction */

  /* Optional, read: broadcasts to the terms. 0 drops a term and 1 keeps it. Other values are bad
   * data, except that GPULOSS_UINT8 holds booleans, which keep a term unless they are 0. */
  gpuloss_tensor mask;
  gpuloss_tensor divisor;     /* optional, read: 0-d; replaces the denominator of a mean */
  const double *host_divisor; /* optional: the same, from host memory */

  /* Floating, with the terms' shape for GPULOSS_NONE and 0-d otherwise. Forward writes the loss
   * here; backward reads the upstream gradient from here. */
  gpuloss_tensor output;
  /* Written by backward: one per input, GPULOSS_ABSENT where it is not wanted. Each is floating
   * and has the broadcast shape of the inputs (for a strips or lattice loss, its input's shape). In
   * the backward pass of a cross-entropy, the first may be the logits themselves.
   *
   * If the loss `sums_gradients`, a broadcast input's may have that input's shape instead, and is
   * summed in a fixed order. A pointwise loss covers an input of one element, and one that runs
   * along the axes that are fastest in memory. A rowwise loss covers inputs that have all classes,
   * and are broadcast over the same rows. Others, and a call without terms, give
   * GPULOSS_UNSUPPORTED. */
  const gpuloss_tensor *gradients;

  /* Written by forward and read by backward, 16-byte aligned. Pass NULL to forward only if no
   * backward follows. gpuloss_loss_info gives its size, and so does forward's report if this is not
   * NULL and too short. */
  void *saved;
  size_t saved_bytes;
  /* Scratch, 16-byte aligned, free again once the stream has run the call. Most calls need none:
   * try without, and on GPULOSS_SHORT_BUFFER repeat with the size in the report. */
  void *workspace;
  size_t workspace_bytes;

  gpuloss_multiply multiply; /* for strips, heads and "linear_rnnt" */
  void *callback_context;

  /* Optional, read by a reduced pointwise or rowwise forward pass: the upstream gradient that the
   * caller expects, as a 0-d tensor or from host memory. Forward rounds it to the output's dtype,
   * and then writes `gradients` too. It needs `saved`. An overlap or lattice loss takes it with
   * GPULOSS_SCALED_LATER. */
  gpuloss_tensor expected;
  const double *host_expected;

  /* Optional: a head for each of the first `head_count` inputs. */
  const gpuloss_head *heads;
  int32_t head_count;
  int64_t strip_rows; /* or 0, for the library to choose */
  /* Optional, for an unreduced forward pass with heads. It then writes the gradients for
   * `expected`, which has the output's shape and dtype, and which this fills strip by strip. */
  gpuloss_strip_hook on_strip;

  /* Optional, written by forward: a floating 0-d tensor for each of the loss's statistics. They are
   * means over the kept terms whatever the reduction, and 0 if there are none. */
  const gpuloss_tensor *statistics;

  /* With GPULOSS_SCALED_LATER: a 0-d tensor of the arithmetic's dtype, to which forward writes its
   * guess. It is needed with an expected gradient, and for float16 gradients. Those get the guess
   * that fills their range, so there must be no weight, and gpuloss_steepest_slope must be finite.
   * An overlap loss finds that guess for its input itself, and "linear_rnnt" needs one with a
   * float16 weight. Other gradients of float16 inputs need float32 until they are scaled. */
  gpuloss_tensor guess;

  /* From version 0.2 on. Optional, in place of an expected gradient of a reduced loss with
   * GPULOSS_SCALED_LATER: a number from 1 to GPULOSS_MAX_SITE that the caller gives to this place
   * in its program. It needs `guess`, and no gradient may be float16.
   *
   * The guess is then the last power of two from 2^-12 to 1 that gpuloss_scale had as its upstream
   * gradient, for this site on this device, or 1 while such guesses have lost more than they won.
   * Scaled gradients have the bits that a guess of 1 gives, unless a number on the way is subnormal
   * or overflows. Threads, streams and captured graphs may share a site. */
  int64_t site;
} gpuloss_call;

/* result = gradient x upstream / guess, where a zero stays as it is. Nothing runs if `result` is
 * the gradient itself and a 0-d upstream gradient equals the guess, which is found on the device.
 */
typedef struct gpuloss_scaling {
  size_t struct_size; /* sizeof(gpuloss_scaling) */
  int32_t device;     /* as in gpuloss_call */
  void *stream;

  gpuloss_tensor gradient, result; /* floating, of one shape; the same memory or apart */
  gpuloss_tensor upstream;         /* floating; broadcasts to them */
  gpuloss_tensor guess;            /* what forward wrote, or absent for 1 */

  /* From version 0.2 on. Optional: forward's site, which then remembers a 0-d upstream gradient.
   * Give it with only one of a call's gradients. */
  int64_t site;
  /* From version 0.2 on. If not 0, an upstream gradient of 0 gives 0, even of a NaN. A lattice loss
   * needs that, for its sequences that have no alignment. */
  int64_t zero_cancels;
} gpuloss_scaling;

/* The message gives the cause of any status but GPULOSS_OK. */
typedef struct gpuloss_report {
  size_t saved_bytes;
  size_t workspace_bytes;
  char message[240];
} gpuloss_report;

typedef enum gpuloss_range {
  GPULOSS_ANY = 0,         /* NaN too */
  GPULOSS_REAL = 1,        /* from `least` to `most` */
  GPULOSS_WHOLE = 2,       /* and an integer */
  GPULOSS_REAL_OR_ZERO = 3 /* or else 0 */
} gpuloss_range;

typedef struct gpuloss_parameter {
  const char *name, *range; /* the second in words */
  double least, most;
  int32_t kind; /* a gpuloss_range */
} gpuloss_parameter;

/* `saved` holds this many numbers of the arithmetic's type:
 *   pointwise: two for a mean with a mask or a weight;
 *   rowwise:   `saved_per_row` for each term, and one more if reduced;
 *   strips:    if reduced, eight, and one for each element of each matrix, with its sizes rounded
 *              up to positive multiples of 8. A constant second matrix takes none, and with
 *              GPULOSS_SCALED_LATER neither does;
 *   overlaps:  three for each term, and two more. None if the outputs are sums;
 *   lattice:   for "ctc", 2 T (2 B + the targets' elements), and otherwise 4 B T (U + 1).
 * An expected upstream gradient adds one, except with GPULOSS_SCALED_LATER. */
typedef struct gpuloss_loss_info {
  const char *name;
  int32_t engine;      /* a gpuloss_engine */
  int32_t input_count; /* without those that may be left out */
  int32_t parameter_count;
  int32_t saved_per_row;
  int32_t label_input;    /* the index of a rowwise loss's classes or labels, or 0 */
  int32_t takes_weight;   /* 1 if a weight may follow the other inputs */
  int32_t outputs;        /* per term; if more than 1, the size of the output's first axis */
  int32_t statistics;     /* how many it has */
  int32_t sums_gradients; /* see gpuloss_call.gradients */

  /* From version 0.2 on. */
  int32_t most_inputs;     /* with those that may be left out, which come last */
  int32_t mean_by_weights; /* 1 if a mean divides by the sum of the weight input */
  int32_t takes_heads;
  int32_t width; /* that a rowwise loss's rows must have, or 0 */
  const char *const *input_names, *const *statistic_names;
  const gpuloss_parameter *parameters;
} gpuloss_loss_info;

/* The GPULOSS_VERSION of the library, which may be later than the header's. */
GPULOSS_API int gpuloss_version(void);

/* What a status means in general; a report gives the cause. Never NULL, whatever the number. */
GPULOSS_API const char *gpuloss_status_message(int status);

/* Returns NULL for an unknown name. */
GPULOSS_API const gpuloss_loss_info *gpuloss_find_loss(const char *name);

/* Lists the losses from index 0, and returns NULL past the last. The order may change. */
GPULOSS_API const gpuloss_loss_info *gpuloss_loss_at(size_t index);

/* A bound on the derivative of one term, without a weight, by a float16 input. It is infinite if
 * there is none. */
GPULOSS_API double gpuloss_steepest_slope(const gpuloss_loss_info *loss, int input,
                                          const double *parameters);

/* Returns 1 if this build holds CUDA kernels. */
GPULOSS_API int gpuloss_has_cuda(void);

/* Writes `output` and, if given, `saved`. `report` may be NULL. */
GPULOSS_API gpuloss_status gpuloss_forward(const gpuloss_call *call, gpuloss_report *report);

/* Writes `gradients`, given forward's arguments and what it saved. `report` may be NULL. */
GPULOSS_API gpuloss_status gpuloss_backward(const gpuloss_call *call, gpuloss_report *report);

/* Finishes one gradient of a forward pass with GPULOSS_SCALED_LATER. `report` may be NULL. */
GPULOSS_API gpuloss_status gpuloss_scale(const gpuloss_scaling *scaling, gpuloss_report *report);

#ifdef __cplusplus
}
#endif
#endif
