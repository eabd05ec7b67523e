/* The launch for short rows, which move through shared memory in sheets. See sheets.cuh. */
#include "core/plan/launch.h"

enum {
  OTHER_SHARED_BYTES = 2048, /* of a block: the system's, and those for its sum */
  BANK_BYTES = 128,          /* of all banks together */
  SECTOR_BYTES = 2 * GL_PACKET_BYTES,
  FEWEST_THREADS = 64, /* that a sheet must keep busy */
  FEWEST_HELD = 4,     /* elements of a lane, where a team grows to fill the GPU */
  PACKET_LOG2 = 2,
  SHEETS_PER_BLOCK = 8 /* so that an uneven last round costs little */
};

typedef struct cut {
  int64_t lines, length, line_stride; /* in bytes */
  int64_t run;                        /* what a warp reads of one line at a time */
  bool is_aligned;
} cut;

static int64_t packets_of(cut lines) {
  return divide_up(lines.length + (lines.is_aligned ? 0 : GL_PACKET_BYTES - 1), GL_PACKET_BYTES);
}

/* An odd number of runs puts the next lines' in other banks. */
static int64_t pitch_of(cut lines) {
  const int64_t bytes = packets_of(lines) * GL_PACKET_BYTES;
  const int64_t run = larger(lines.run, GL_PACKET_BYTES);
  const bool pads = lines.lines > 1 && run < BANK_BYTES;
  return (pads ? (divide_up(bytes, run) | 1) * run : bytes) + lines.line_stride % GL_PACKET_BYTES;
}

/* HUGE_VAL if the kernel cannot count that far. */
static double bytes_of(cut lines) {
  if (lines.length > INT32_MAX || lines.line_stride > UINT32_MAX) return HUGE_VAL;
  const int64_t packets = divide_up(lines.lines * pitch_of(lines), GL_PACKET_BYTES);
  return (double)((packets + !lines.is_aligned) * GL_PACKET_BYTES);
}

static void plan_turns(cut lines, gl_sheet_part *part) {
  if (!lines.is_aligned || lines.length % GL_PACKET_BYTES != 0) return;
  const uint32_t each = GL_BLOCK / part->packets;
  if (lines.lines == 1) {
    part->movers = (uint32_t)smaller(GL_BLOCK, part->packets);
    part->turn_pitch = part->turn_stride = GL_BLOCK * GL_PACKET_BYTES;
  } else if (each * lines.line_stride <= UINT32_MAX) {
    part->movers = each * part->packets;
    part->turn_pitch = each * part->pitch;
    part->turn_stride = each * part->line_stride;
  }
}

/* What a team reads of its row at a time, if that is contiguous. */
static int64_t run_of(const gl_launch *launch, int64_t bytes) {
  return bytes << (launch->team_log2 + launch->sheets.lane_log2);
}

/* Chooses the lines that take the least room, and returns that. Those that are `written` have no
 * gaps. */
static double cut_part(const gl_plan *plan, const gl_operand *operand, int64_t width, bool written,
                       gl_sheet_part *part) {
  const gl_launch *launch = &plan->launch;
  const int64_t rows = launch->sheets.rows, bytes = operand->bytes;
  const int64_t row_step = rows > 1 ? operand->row_strides[0] * bytes : 0;
  const int64_t column_step = width > 1 ? operand->column_stride * bytes : 0;
  if (row_step < 0 || column_step < 0) return HUGE_VAL;
  const int64_t row_span = (width - 1) * column_step + bytes, down = (rows - 1) * row_step;
  const int64_t sheet_step = launch->sheets.per_axis > 1 ? rows * operand->row_strides[0] : 0;
  const bool is_aligned = ((uintptr_t)operand->data | (uintptr_t)(sheet_step * bytes) |
                           (uintptr_t)(operand->row_strides[1] * bytes)) %
                              GL_PACKET_BYTES ==
                          0;
  const cut whole = {1, down + row_span, 0, 0, is_aligned};
  const cut by_row = {rows, row_span, row_step, run_of(launch, bytes),
                      is_aligned && row_step % GL_PACKET_BYTES == 0};
  const cut by_column = {width, down + bytes, column_step, bytes << (WARP_LOG2 - launch->team_log2),
                         is_aligned && column_step % GL_PACKET_BYTES == 0};

  const bool has_dense_rows = row_span == width * bytes;
  const bool is_dense = has_dense_rows && down == (rows - 1) * row_span;
  /* Without padding, these would all start in the same few banks. */
  const bool conflicts =
      is_dense && row_step > 0 && row_step % SECTOR_BYTES == 0 && launch->team_log2 < WARP_LOG2;
  const bool skips_gaps =
      !is_dense && (written || (has_dense_rows && row_step >= row_span + GL_PACKET_BYTES));
  const double as_one = conflicts || skips_gaps ? HUGE_VAL : bytes_of(whole);
  const double as_rows = written && !has_dense_rows ? HUGE_VAL : bytes_of(by_row);
  const bool has_gaps_down = written && down != (rows - 1) * bytes;
  const double as_columns =
      has_gaps_down || (width > 1 && launch->sheets.lane_log2 > 0) ? HUGE_VAL : bytes_of(by_column);
  const double least = fmin(as_one, fmin(as_rows, as_columns));
  if (least > launch->most_shared_bytes) return HUGE_VAL;

  const bool is_by_row = least < as_one && least == as_rows;
  const bool is_by_column = least < as_one && !is_by_row;
  const cut lines = is_by_row ? by_row : is_by_column ? by_column : whole;
  const int64_t pitch = pitch_of(lines), packets = packets_of(lines);
  *part = (gl_sheet_part){.end = gl_end_of(plan, operand),
                          .row_step = (uint32_t)(is_by_row ? pitch : row_step),
                          .column_step = (uint32_t)(is_by_column ? pitch : column_step),
                          .lines = (uint32_t)lines.lines,
                          .pitch = (uint32_t)pitch,
                          .line_stride = (uint32_t)lines.line_stride,
                          .length = (uint32_t)(is_by_column ? bytes : row_span),
                          .growth = (uint32_t)(is_by_row ? 0 : row_step),
                          .packets = (uint32_t)packets,
                          .inverse_packets = (uint32_t)divide_up(INT64_C(1) << 31, packets),
                          .has_line_per_row = is_by_row};
  part->element_step = part->column_step << launch->sheets.step_log2;
  part->group_step = part->column_step << launch->sheets.group_log2;
  part->last_group = part->column_step * (uint32_t)launch->sheets.last_column;
  plan_turns(lines, part);
  return least;
}

/* Whether each element of a gradient can take the place of its input's. */
static bool replaces(const gl_plan *plan, int input) {
  const gl_operand *read = &plan->inputs[input], *written = &plan->gradients[input];
  const gl_sheet_part *from = &plan->launch.sheets.inputs[input];
  const gl_sheet_part *to = &plan->launch.sheets.gradients[input];
  return from->lines > 0 && read->bytes == written->bytes && from->row_step == to->row_step &&
         from->column_step == to->column_step && read->row_strides[0] == written->row_strides[0] &&
         read->row_strides[1] == written->row_strides[1] &&
         ((uintptr_t)read->data - (uintptr_t)written->data) % GL_PACKET_BYTES == 0;
}

static bool has_whole_packets(const gl_operand *operand, int size) {
  if (operand->dtype == GPULOSS_ABSENT) return true;
  const int64_t start = (int64_t)((uintptr_t)operand->data / operand->bytes);
  return operand->column_stride == 1 &&
         (start | operand->row_strides[0] | operand->row_strides[1]) % size == 0;
}

static bool moves_in_packets(const gl_plan *plan, int size) {
  bool all = plan->width % size == 0;
  for (int i = 0; i < plan->input_count; i++)
    all &=
        has_whole_packets(&plan->inputs[i], size) && has_whole_packets(&plan->gradients[i], size);
  return all;
}

static void share_columns(gl_plan *plan) {
  gl_sheets *sheets = &plan->launch.sheets;
  const bool in_packets = moves_in_packets(plan, GL_PACKET);
  sheets->lane_log2 = in_packets ? PACKET_LOG2 : 0;
  sheets->step_log2 = in_packets ? 0 : plan->launch.team_log2;
  sheets->group_log2 = plan->launch.team_log2 + PACKET_LOG2;
  sheets->groups = (int32_t)divide_up(plan->width, 1 << sheets->group_log2);
  sheets->last_column = (sheets->groups - 1) << sheets->group_log2;
}

/* Returns how many such blocks a multiprocessor holds. */
static int lay_out_sheet(gl_plan *plan, int64_t rows, bool reads_inputs, int shared_bytes) {
  gl_sheets *sheets = &plan->launch.sheets;
  share_columns(plan);
  sheets->rows = (uint32_t)smaller(rows, sheets->axis);
  sheets->per_axis = (uint32_t)divide_up(sheets->axis, sheets->rows);
  double used = 0;
  if (plan->label.dtype != GPULOSS_ABSENT)
    used += cut_part(plan, &plan->label, 1, false, &sheets->label);
  for (int i = 0; i < plan->input_count && used < HUGE_VAL; i++) {
    const uint32_t offset = (uint32_t)used;
    if (reads_inputs)
      used += cut_part(plan, &plan->inputs[i], plan->width, false, &sheets->inputs[i]);
    sheets->inputs[i].offset = offset;
    if (plan->gradients[i].dtype == GPULOSS_ABSENT || used == HUGE_VAL) continue;
    const double own =
        cut_part(plan, &plan->gradients[i], plan->width, true, &sheets->gradients[i]);
    const bool is_in_place = own < HUGE_VAL && replaces(plan, i);
    sheets->gradients[i].offset = is_in_place ? offset : (uint32_t)used;
    if (!is_in_place) used += own;
  }
  if (2 * used > plan->launch.most_shared_bytes) return 0;
  sheets->buffer_bytes = (uint32_t)used;
  plan->launch.staged_bytes = 2 * sheets->buffer_bytes;
  return shared_bytes / (int)(plan->launch.staged_bytes + OTHER_SHARED_BYTES);
}

static bool may_grow_team(const gl_plan *plan, int least_held) {
  const int team_log2 = plan->launch.team_log2;
  return team_log2 < WARP_LOG2 && plan->width >= (int64_t)least_held << (team_log2 + 1);
}

/* The smallest team that holds a row costs the least, as long as it leaves no thread idle. */
static void choose_team(gl_plan *plan, gl_capacity capacity) {
  gl_launch *launch = &plan->launch;
  while ((int64_t)capacity.plain_tile << launch->team_log2 < plan->width) launch->team_log2++;
  const int64_t rows = smaller(launch->sheets.axis, plan->rows / capacity.multiprocessors);
  while (may_grow_team(plan, FEWEST_HELD) && rows << (launch->team_log2 + 1) <= GL_BLOCK)
    launch->team_log2++;
}

/* Rows that follow each other reach all banks if a warp's are a whole team apart. */
static uint32_t spread_of(const gl_plan *plan) {
  const gl_sheet_part *first = &plan->launch.sheets.inputs[0];
  uint32_t spread = 1;
  while (first->lines == 1 && spread < GL_BLOCK >> WARP_LOG2 &&
         (int64_t)first->row_step * spread % run_of(&plan->launch, plan->inputs[0].bytes) != 0)
    spread *= 2;
  return spread;
}

static bool fit_sheets(gl_plan *plan, bool reads_inputs, gl_capacity capacity, int shared_bytes) {
  gl_launch *launch = &plan->launch;
  gl_sheets *sheets = &launch->sheets;
  choose_team(plan, capacity);
  int blocks = lay_out_sheet(plan, GL_BLOCK >> launch->team_log2, reads_inputs, shared_bytes);
  while (blocks < 2 && may_grow_team(plan, FEWEST_HELD))
    blocks = lay_out_sheet(plan, GL_BLOCK >> ++launch->team_log2, reads_inputs, shared_bytes);
  const bool idles =
      plan->row_dims > 1 && (int64_t)sheets->axis << launch->team_log2 < FEWEST_THREADS;
  if (blocks == 0 || idles) return false;

  /* Where there is room, a team takes several rows of a sheet in turn. */
  const int64_t wanted = SHEETS_PER_BLOCK * resident_blocks(plan, capacity);
  const int room = shared_bytes / capacity.plain_blocks - OTHER_SHARED_BYTES;
  const int64_t turns =
      smaller(room / (int)launch->staged_bytes, plan->rows / sheets->rows / wanted);
  if (turns > 1) blocks = lay_out_sheet(plan, turns * sheets->rows, reads_inputs, shared_bytes);
  if (blocks == 0) return false;
  capacity.plain_blocks = (int)smaller(blocks, capacity.plain_blocks);
  sheets->count = (uint32_t)(plan->rows / sheets->axis * sheets->per_axis);
  sheets->spread = spread_of(plan);
  launch->blocks = (uint32_t)smaller(sheets->count, resident_blocks(plan, capacity));
  return true;
}

/* The other kernels take contiguous rows in packets, which is faster once rows fill their tiles.
 * The widths are where the two cross on an H200. */
static bool sheets_pay(const gl_plan *plan, gl_pass pass, gl_row_needs needs, int tile) {
  if (plan->inputs[0].column_stride != 1) return true;
  if (pass == GL_STEP && needs.passes > 0) {
    bool in_eights = moves_in_packets(plan, 2 * GL_PACKET);
    for (int i = 0; i < plan->input_count; i++)
      in_eights &= plan->inputs[i].bytes == 2 && plan->gradients[i].bytes <= 2;
    return plan->width < (in_eights ? 512 >> plan->input_count : 16 * tile);
  }
  if (needs.passes > 1) return plan->width < 32;
  return plan->width < 64 && (plan->width % tile != 0 || needs.passes == 0);
}

bool gl_launch_by_sheet(gl_plan *plan, gl_pass pass, gl_row_needs needs, gl_capacity capacity,
                        int shared_bytes) {
  if (plan->wide || plan->width == 0 || plan->width > capacity.plain_tile << WARP_LOG2 ||
      plan->rows == 0 || plan->rows > PLAIN_UNITS || plan->row_dims > 2 ||
      !sheets_pay(plan, pass, needs, capacity.plain_tile))
    return false;
  for (int i = 0; i < plan->input_count; i++) {
    if (!gl_is_floating(plan->inputs[i].dtype)) return false;
  }
  plan->launch =
      (gl_launch){.threads = GL_BLOCK,
                  .parts = 1,
                  .plain = true,
                  .most_shared_bytes = (uint32_t)(shared_bytes - OTHER_SHARED_BYTES),
                  .sheets.axis = (uint32_t)(plan->row_dims > 0 ? plan->row_sizes[0] : 1)};
  gl_set_pass(plan, pass, needs.notes);
  if (fit_sheets(plan, needs.passes > 0, capacity, shared_bytes)) return true;
  plan->launch = (gl_launch){0};
  return false;
}
