/* 1 - IoU of two boxes, plus the penalty of its kind, times a weight. The sums only gather the
 * row's numbers, and the term saves the derivative by each. Float64 keeps any area of float32
 * boxes in range. */
#pragma once

enum { KIND, FORMAT, EPS };
enum { PLAIN_IOU, GENERALIZED_IOU, DISTANCE_IOU, COMPLETE_IOU };
enum { CORNERS, CORNER_AND_SIZE, CENTRE_AND_SIZE };
enum { NUMBERS = 4, WEIGHT = 2 * NUMBERS }; /* of a box, and where the weight follows both */

/* The boxes along one axis. Its derivatives take the same form. */
typedef struct box_axis {
  double size[2], overlap, hull, apart; /* the last is from centre to centre */
} box_axis;

typedef struct box_ends {
  double low[2], high[2];
} box_ends;

/* 0 / 0 is 0, with no slope. */
FORMULA double ratio_of(double numerator, double denominator) {
  return denominator == 0 ? 0 : numerator / denominator;
}

FORMULA box_ends ends_of(const row_state *row, int axis) {
  const real format = row->parameter[FORMAT];
  box_ends ends;
  for (int box = 0; box < 2; box++) {
    const double first = (double)row->sum[box * NUMBERS + axis];
    const double second = (double)row->sum[box * NUMBERS + axis + 2];
    ends.low[box] = format == CENTRE_AND_SIZE ? first - second / 2 : first;
    ends.high[box] = format == CORNERS ? second : ends.low[box] + second;
  }
  return ends;
}

FORMULA box_axis axis_of(box_ends ends) {
  const double *low = ends.low, *high = ends.high;
  const box_axis axis = {{high[0] - low[0], high[1] - low[1]},
                         fmin(high[0], high[1]) - fmax(low[0], low[1]),
                         fmax(high[0], high[1]) - fmin(low[0], low[1]),
                         (low[0] - low[1] + (high[0] - high[1])) / 2};
  return axis;
}

/* Each penalty adds its derivatives to `by`. */

FORMULA double distance_penalty(const box_axis *axes, double eps, box_axis *by) {
  const double diagonal = axes[0].hull * axes[0].hull + axes[1].hull * axes[1].hull + eps;
  const double inverse = ratio_of(1, diagonal);
  const double penalty = (axes[0].apart * axes[0].apart + axes[1].apart * axes[1].apart) * inverse;
  for (int i = 0; i < 2; i++) {
    by[i].apart += 2 * axes[i].apart * inverse;
    by[i].hull -= 2 * axes[i].hull * penalty * inverse;
  }
  return penalty;
}

/* Its trade-off against the `miss`, 1 - IoU, is a constant. */
FORMULA double shape_penalty(const box_axis *axes, double miss, double eps, box_axis *by) {
  const double scale = 0.40528473456935108578; /* 4 / pi^2 */
  real angles[2];
  for (int box = 0; box < 2; box++) {
    const double width = axes[0].size[box];
    angles[box] = atan((real)(width == 0 ? 0 : width / axes[1].size[box]));
  }
  const double turn = (double)(angles[0] - angles[1]), mismatch = scale * turn * turn;
  const double trade_off = ratio_of(mismatch, miss + mismatch + eps);
  for (int box = 0; box < 2; box++) {
    const double width = axes[0].size[box], height = axes[1].size[box];
    const double by_angle = (box == 0 ? 2 : -2) * trade_off * scale * turn;
    const double slope = ratio_of(by_angle, width * width + height * height);
    by[0].size[box] += slope * height;
    by[1].size[box] -= slope * width;
  }
  return trade_off * mismatch;
}

FORMULA double box_loss(const box_axis *axes, real kind, double eps, box_axis *by) {
  const bool meet = axes[0].overlap > 0 && axes[1].overlap > 0;
  const double shared = meet ? axes[0].overlap * axes[1].overlap : 0;
  const double joint =
      axes[0].size[0] * axes[1].size[0] + axes[0].size[1] * axes[1].size[1] - shared;
  const double iou = ratio_of(shared, joint + eps), inverse = ratio_of(1, joint + eps);
  double loss = 1 - iou, by_joint = iou * inverse;
  if (kind == GENERALIZED_IOU) {
    const double hull = axes[0].hull * axes[1].hull, per_hull = ratio_of(1, hull + eps);
    const double penalty = (hull - joint) * per_hull;
    loss += penalty;
    by_joint -= per_hull;
    for (int i = 0; i < 2; i++) by[i].hull += (1 - penalty) * per_hull * axes[1 - i].hull;
  }
  if (kind >= DISTANCE_IOU) loss += distance_penalty(axes, eps, by);
  if (kind == COMPLETE_IOU) loss += shape_penalty(axes, 1 - iou, eps, by);
  for (int i = 0; i < 2; i++) {
    by[i].overlap = meet ? -(inverse + by_joint) * axes[1 - i].overlap : 0;
    for (int box = 0; box < 2; box++) by[i].size[box] += by_joint * axes[1 - i].size[box];
  }
  return loss;
}

/* How much of a maximum is the first's. A tie is shared, as in torch. */
FORMULA double share_above(double own, double other) {
  return own > other ? 1 : own == other ? 0.5 : 0;
}

FORMULA void save_box_slopes(const row_state *row, int axis, box_axis by, real *saved) {
  const box_ends ends = ends_of(row, axis);
  const real format = row->parameter[FORMAT];
  for (int box = 0; box < 2; box++) {
    const double higher = share_above(ends.high[box], ends.high[1 - box]);
    const double lower = share_above(ends.low[1 - box], ends.low[box]);
    const double moved = box == 0 ? by.apart / 2 : -by.apart / 2;
    const double high = moved + by.size[box] + by.hull * higher + by.overlap * (1 - higher);
    const double low = moved - by.size[box] - by.hull * lower - by.overlap * (1 - lower);
    const double first = format == CORNERS ? low : low + high;
    const double second = format == CENTRE_AND_SIZE ? (high - low) / 2 : high;
    saved[box * NUMBERS + axis] = (real)((double)row->sum[WEIGHT] * first);
    saved[box * NUMBERS + axis + 2] = (real)((double)row->sum[WEIGHT] * second);
  }
}

FORMULA void box_iou_accumulate(const real *x, place at, const row_state *row, real *sum) {
  for (int i = 0; i < NUMBERS; i++) {
    sum[i] += at.column == i ? x[0] : 0;
    sum[NUMBERS + i] += at.column == i ? x[1] : 0;
  }
  sum[WEIGHT] += at.column == 0 ? x[2] : 0;
}

FORMULA double box_iou_term(const row_state *row, real *saved) {
  const box_axis axes[] = {axis_of(ends_of(row, 0)), axis_of(ends_of(row, 1))};
  box_axis by[] = {{{0, 0}, 0, 0, 0}, {{0, 0}, 0, 0, 0}};
  const double loss = box_loss(axes, row->parameter[KIND], (double)row->parameter[EPS], by);
  for (int axis = 0; axis < 2; axis++) save_box_slopes(row, axis, by[axis], saved);
  saved[WEIGHT] = (real)loss;
  return (double)row->sum[WEIGHT] * loss;
}

/* It selects, since an index would move the saved numbers out of registers. */
FORMULA real box_iou_derivative(int input, const real *x, place at, const row_state *row) {
  real slope = input == 2 && at.column == 0 ? row->saved[WEIGHT] : 0;
  for (int i = 0; input < 2 && i < NUMBERS; i++)
    slope = at.column == i ? row->saved[input * NUMBERS + i] : slope;
  return slope;
}

LOSS(box_iou) = {
    .loss = {.engine = GL_ROWS,
             .inputs = {INPUT(boxes1), INPUT(boxes2), ELEMENT_WEIGHT(weight)},
             .parameters = {ONE_OF_FOUR(kind), ONE_OF_THREE(format), FROM_ZERO(eps)},
             .width = NUMBERS,
             .sums = WEIGHT + 1,
             .saved = WEIGHT + 1},
    .row = {.accumulate = box_iou_accumulate,
            .term = box_iou_term,
            .derivative = box_iou_derivative},
};
