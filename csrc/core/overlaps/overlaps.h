/* A validated call of an overlap loss, reduced to images, classes and pixels.
 *
 * One pass adds up I, P and Y for each class of each group, which is an image or the whole batch.
 * ratios.h turns those into the loss and its slopes, and a second pass those into gradients. */
#ifndef GL_CORE_OVERLAPS_OVERLAPS_H
#define GL_CORE_OVERLAPS_OVERLAPS_H

#include "core/call/overlap_inputs.h"
#include "core/plan/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { GL_PIXEL_AXES = GPULOSS_MAX_DIMS - 1 };
enum { GL_INTERSECTION, GL_PREDICTED, GL_ACTUAL };
/* The sums of a further class, after the last. The excess is that of formulas/overlaps.h. */
enum { GL_SURPRISE, GL_SURPRISE_COUNT, GL_EXCESS };
typedef enum gl_absence { GL_KEEP_ABSENT, GL_ZERO_ABSENT, GL_SKIP_ABSENT } gl_absence;

/* How a map's part of a sheet lies in shared memory, in bytes. Without `packets` it moves element
 * by element. Otherwise it is lines without gaps, each as far from 16 bytes as in the map. */
typedef struct gl_map_lines {
  uint32_t offset, class_step, pixel_step;
  uint32_t count, count_per_pixel, length, length_per_pixel;
  uint32_t pitch;      /* from line to line */
  uint32_t packets;    /* of a line at most */
  int32_t across_log2; /* threads that share a line */
  uint32_t movers;     /* the threads that ask for its packets */
  bool aligned;        /* every line of a whole sheet is whole packets */
  int64_t stride;      /* from line to line in the map */
  const char *end;     /* past the map's highest element */
} gl_map_lines;

/* A number for each pixel, or for each of its classes. Strides are in bytes. */
typedef struct gl_map {
  char *data;
  int64_t image_stride, class_stride, pixel_strides[GL_PIXEL_AXES];
  int32_t dtype, bytes, classes;
  gl_map_lines lines;
} gl_map;

/* The last two maps are gradients. */
enum { GL_INPUT, GL_TARGET, GL_MASK, GL_BY_INPUT, GL_BY_TARGET, GL_MAPS };

/* A block takes every `parts`th sheet of an image's pixels. A team of lanes holds one pixel. */
typedef struct gl_overlap_launch {
  int32_t team_log2, slots; /* classes in a lane */
  uint32_t sheet_pixels, parts;
  int64_t sheets; /* of an image */
  /* Of dynamic shared memory: the inputs of one sheet, all, and what a block can have. */
  uint32_t stage_bytes, shared_bytes, most_shared_bytes;
} gl_overlap_launch;

typedef struct gl_overlap_kind {
  gl_activation activation;
  bool dense, takes_lesser, squared; /* the first: the target has a number for each class */
} gl_overlap_kind;

typedef struct gl_overlaps {
  int64_t images, groups, pixels;     /* the last of each image */
  int64_t pixel_sizes[GL_PIXEL_AXES]; /* fastest axis first */
  int32_t pixel_axes, classes;
  gl_map maps[GL_MAPS];
  const void *weight;
  int64_t weight_stride;
  int32_t weight_dtype;

  gl_overlap_kind kind;
  bool adds_surprise;
  int64_t ignore_index;

  /* A term is 1 - (hit I + smooth) / (hit I + alpha (P - I) + beta (Y - I) + smooth_below). */
  double hit, alpha, beta, smooth, smooth_below;
  double ratio_factor, surprise_factor;
  int32_t first_class;
  gl_absence absent;

  int32_t outputs;                                /* more than 1 if they are the sums */
  int64_t output_step, group_stride, term_stride; /* of the output, in elements */
  void *saved;
  gl_overlap_launch launch;
} gl_overlaps;

/* `totals` says what becomes of the terms: their output, their reduction and any guess. */
typedef gpuloss_status (*gl_overlap_pass)(gl_overlaps *overlaps, gl_plan *totals,
                                          const gl_context *context);

typedef struct gl_overlap_steps {
  gl_overlap_pass add_up, write_gradients;
} gl_overlap_steps;

gpuloss_status gl_run_overlaps(const gl_job *job);

/* The classes in a lane for which there are kernels. Float64 has only the first and the last. */
#define GL_OVERLAP_SLOTS(X) X(1) X(2) X(4) X(6) X(10) X(14) X(16)
/* The pixels that a lane holds at once in float32. Where those are several, it is a team of one. */
#define GL_OVERLAP_PIXELS(slots) ((slots) <= 4 ? 8 / (slots) : (slots) <= 6 ? 2 : 1)
#define GL_OVERLAP_BLOCKS(slots) ((slots) <= 10 ? 3 : 2) /* of a multiprocessor */

enum { GL_OVERLAP_EXCHANGE_BYTES = 12 * 1024 }; /* for a block's warps to merge their sums */

/* Fills in `launch` and the maps' lines. `shared_bytes` is a multiprocessor's. */
void gl_launch_overlaps(gl_overlaps *overlaps, bool wide, bool backward, int multiprocessors,
                        int shared_bytes);

GL_INLINE int64_t gl_pixel_offset(const gl_overlaps *overlaps, const gl_map *map, int64_t pixel) {
  int64_t offset = 0;
  int axis = 0;
  for (; axis + 1 < overlaps->pixel_axes; axis++) {
    const int64_t outer = (int64_t)((uint64_t)pixel / (uint64_t)overlaps->pixel_sizes[axis]);
    offset += (pixel - outer * overlaps->pixel_sizes[axis]) * map->pixel_strides[axis];
    pixel = outer;
  }
  return offset + pixel * map->pixel_strides[axis];
}

/* A floating one is rounded toward 0. One that is no int64 comes out as a negative. */
GL_INLINE int64_t gl_class_in(const void *element, int dtype) {
  if (dtype == GPULOSS_INT64 || dtype == GPULOSS_UINT8) return gl_load_class(element, dtype, 0);
  const double value = gl_load(element, dtype, 0);
  return fabs(value) < 0x1p63 ? (int64_t)value : INT64_MIN + 1;
}

GL_INLINE double gl_class_weight(const gl_overlaps *overlaps, int64_t column) {
  return gl_load(overlaps->weight, overlaps->weight_dtype, column * overlaps->weight_stride);
}

#ifdef __cplusplus
}
#endif
#endif
