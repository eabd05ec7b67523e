/* Plans launches and strips for several cards, up to the largest sizes, without running them. */
#include "core/products/heads.h"
#include "core/products/pairs_driver.h"
#include "fixture.h"

#define TWO_TO(power) (INT64_C(1) << (power))

static const int64_t sides[] = {
    0, 1, 3, 19, 64, 1000, 16385, 131072, TWO_TO(28), TWO_TO(31) + 4, TWO_TO(32) + 1, TWO_TO(50)};

static const struct card {
  int multiprocessors, shared_bytes, largest_cluster;
} cards[] = {{1, 0, 1}, {40, 32 << 10, 1}, {132, 226 << 10, 16}, {512, 227 << 10, 8}};

typedef enum launcher {
  BY_CHUNK,
  BY_COLUMNS,
  STEP_BY_CHUNK,
  BY_ROW_CHUNK,
  BY_ROW,
  BY_THREAD,
  BY_WARP,
  BY_RESIDENT_ROW,
  BY_REGISTER_ROW,
  ACROSS_ROWS,
  BY_SHEET,
  LAUNCHERS
} launcher;

static int taken[LAUNCHERS];

static bool launch_by(launcher which, gl_plan *plan, bool backward, struct card card) {
  const gl_capacity capacity = {card.multiprocessors, 2, 2, GL_TILE, true};
  gl_residence ways[GL_RESIDENCES];
  for (int i = 0; i < GL_RESIDENCES; i++) {
    const int blocks = GL_RESIDENCES - i;
    ways[i] = (gl_residence){
        blocks > 1 ? GL_BLOCK : GL_MAX_TEAM, blocks, card.shared_bytes / blocks, {0}};
    for (int size = 2; size <= card.largest_cluster; size++)
      ways[i].clusters[size] = card.multiprocessors / 16 * (16 * blocks / size);
  }
  const gl_pass pass = backward ? GL_STEP : GL_FORWARD;
  const gl_row_needs needs = {.passes = 1, .notes = plan->input_count == 2};
  switch (which) {
    case BY_CHUNK:
      gl_launch_by_chunk(plan, pass, capacity);
      return true;
    case BY_COLUMNS:
      gl_launch_by_columns(plan, pass, capacity);
      return true;
    case STEP_BY_CHUNK:
      (plan->column_sums ? gl_launch_by_columns : gl_launch_by_chunk)(plan, GL_STEP, capacity);
      return gl_can_step_by_chunk(plan);
    case BY_ROW_CHUNK:
      gl_launch_by_row_chunk(plan, capacity);
      return true;
    case BY_ROW:
      gl_launch_by_row(plan, capacity);
      return true;
    case BY_THREAD:
      gl_launch_by_thread(plan, capacity);
      return true;
    case BY_WARP:
      gl_launch_by_warp(plan, backward, capacity);
      return true;
    case BY_RESIDENT_ROW:
      return gl_launch_by_resident_row(plan, pass, needs, card.multiprocessors, ways);
    case BY_REGISTER_ROW:
      return gl_launch_by_register_row(plan, card.multiprocessors, card.shared_bytes);
    case ACROSS_ROWS:
      if (!gl_launch_across_rows(plan, pass, capacity)) return false;
      if (gl_hold_classes(plan, pass))
        CHECK(plan->width <= GL_MOST_HELD_CLASSES && plan->rows <= INT32_MAX);
      return true;
    default:
      return gl_launch_by_sheet(plan, pass, needs, capacity, (48 << 10) + card.shared_bytes);
  }
}

static void check_part(const gl_plan *plan, const gl_operand *operand, const gl_sheet_part *part) {
  const gl_sheets *sheets = &plan->launch.sheets;
  if (operand->dtype == GPULOSS_ABSENT) return;
  const int64_t last = part->offset + (int64_t)(sheets->rows - 1) * part->row_step +
                       (plan->width - 1) * part->column_step;
  CHECK(part->offset % GL_PACKET_BYTES == 0 && last + operand->bytes <= sheets->buffer_bytes);
}

static void check_sheets(const gl_plan *plan) {
  const gl_sheets *sheets = &plan->launch.sheets;
  CHECK((int64_t)sheets->count * sheets->rows >= plan->rows &&
        plan->launch.blocks <= sheets->count);
  CHECK(sheets->groups * GL_PACKET <= GL_TILE &&
        sheets->groups * GL_PACKET << plan->launch.team_log2 >= plan->width);
  check_part(plan, &plan->label, &sheets->label);
  for (int i = 0; i < plan->input_count; i++) {
    check_part(plan, &plan->inputs[i], &sheets->inputs[i]);
    check_part(plan, &plan->gradients[i], &sheets->gradients[i]);
  }
}

static void check_launch(launcher which, const gl_plan *plan, bool backward, struct card card) {
  const gl_launch *launch = &plan->launch;
  CHECK(launch->blocks >= 1 && launch->blocks <= INT32_MAX && launch->parts >= 1);
  CHECK(launch->threads <= GL_MAX_TEAM && 1 << launch->team_log2 <= launch->threads);
  if ((!backward || which == STEP_BY_CHUNK) && which != BY_ROW_CHUNK && gl_has_totals(plan))
    CHECK(launch->blocks <= GL_MAX_PARTIAL_SUMS);
  if (launch->parts > 1 && which == BY_RESIDENT_ROW) { /* only a cluster's blocks wait for others */
    CHECK((int)launch->parts <= card.largest_cluster);
    CHECK(launch->staged_bytes + GL_INBOX_BYTES <= launch->most_shared_bytes);
  } else if (launch->parts > 1) {
    CHECK(which == BY_ROW && gl_part_workspace_bytes(plan) <= GL_ROW_WORKSPACE_BYTES);
  }
  CHECK(launch->staged_bytes <= launch->most_shared_bytes);
  if (which == BY_SHEET) check_sheets(plan);
  if (which == BY_RESIDENT_ROW) {
    const int64_t slots = launch->briefs / launch->slot_bytes, packet = GL_PACKET << launch->eights;
    CHECK(slots * launch->leap >= plan->width / packet);
    CHECK(launch->parts == 1 || 1 << launch->team_log2 == launch->threads);
  }
  if (which >= BY_RESIDENT_ROW) return;
  const int64_t chunk = (int64_t)(plan->wide ? GL_PACKET : GL_TILE) << launch->team_log2;
  CHECK(launch->chunks * chunk >= plan->width);
  if (which == BY_ROW_CHUNK) CHECK(launch->runs * launch->run >= launch->chunks);
  if (launch->flat) CHECK(plan->rows == 1 && plan->width <= INT32_MAX && !launch->plain);
  if (launch->plain) CHECK(plan->width + chunk <= UINT32_MAX && plan->rows <= INT32_MAX);
}

static void test_launches(const gl_job *job) {
  gl_plan plan;
  if (gl_make_plan(job, &plan) != GPULOSS_OK) { /* a summed gradient may not suit the layout */
    CHECK(job->loss->info.sums_gradients);
    return;
  }
  CHECK(plan.rows * (job->class_axis < 0 ? plan.width : 1) == job->term_count);
  if (plan.group_sums) {
    gl_plan own = plan;
    gl_launch_by_groups(&own);
    CHECK(own.groups * own.group_size == own.rows && own.launch.row_groups >= 1 &&
          own.launch.blocks >= 1);
    CHECK(own.launch.chunks * GL_PACKET << own.launch.team_log2 >= own.width &&
          gl_group_workspace_bytes(&own) <= 1 << 24);
  }
  const bool pointwise = job->loss->info.engine == GPULOSS_POINTWISE;
  for (launcher which = pointwise ? BY_CHUNK : BY_ROW_CHUNK;
       which < (pointwise ? BY_ROW_CHUNK : LAUNCHERS); which++) {
    if (which == BY_COLUMNS && !plan.column_sums) continue;
    for (int card = 0; card < COUNT(cards); card++) {
      gl_plan own = plan;
      if (!launch_by(which, &own, job->backward, cards[card])) continue;
      taken[which]++;
      check_launch(which, &own, job->backward, cards[card]);
    }
  }
}

static bool yes(void) { return true; }

static gpuloss_status unused(const gl_product *products, int count, const gl_context *context) {
  (void)products, (void)count, (void)context;
  return GPULOSS_UNSUPPORTED;
}

static void test_pairs(gl_job *job) {
  static const gl_pair_steps steps = {.multiply_small = unused, .multiplies_halves = yes};
  static const gl_backend tensor_cores = {.pairs = &steps};
  job->backend = &tensor_cores;
  gl_pairs pairs = gl_describe_pairs(job);
  CHECK(gl_choose_pair_products(job, &pairs) == GPULOSS_OK);
  gl_plan_pair_strips(job, &pairs);
  CHECK(pairs.piece > 0 && pairs.piece <= pairs.height);
  const int64_t height = pairs.height, rows = pairs.sides[GL_LEFT].padded_rows;
  CHECK(height > 0 && height <= rows && height % GL_PAIR_ALIGNMENT == 0);
  /* Memory grows with the matrices, not with the pairs. */
  const double matrix = (double)rows * (double)pairs.padded_depth;
  CHECK((double)gl_lay_out_workspace(&pairs, job->backward, NULL) <= 0x1p30 + 128 * matrix);
}

static void test_heads(const fixture *f, const gl_job *job) {
  static const int64_t chosen[] = {0, 1, INT64_MAX};
  for (int i = 0; i < COUNT(chosen); i++) {
    gpuloss_call call = f->call;
    call.strip_rows = chosen[i];
    gl_heads_plan plan;
    for (int pairs = 0; pairs <= 66; pairs += 66) {
      const size_t bytes = gl_plan_heads(&call, job, job->backward, pairs, NULL, &plan);
      const gl_run run = plan.other_run;
      CHECK(run.rows.count == f->with.rows && run.height >= run.piece && run.piece > 0);
      CHECK(bytes < (size_t)1 << 62);
    }
  }
}

static void test_a_plan(const gpuloss_loss_info *info, settings with, bool backward) {
  TRYING("%s %lldx%lld, dtype %d, reduction %d, layout %d, head %d, backward %d", info->name,
         (long long)with.rows, (long long)with.columns, with.dtype, with.reduction, with.order,
         with.headed, backward);
  fixture f;
  set_up(&f, info, with);
  f.call.saved_bytes = SIZE_MAX;
  f.call.flags = GPULOSS_SPLIT_PRODUCTS | GPULOSS_HALF_PRODUCTS;
  const int last = info->input_count - 1;
  if (info->sums_gradients) f.gradients[last] = f.inputs[last] = filled(&f, 1, with.columns, 0, 0);
  gl_job job = {.call = &f.call, .report = &f.report, .backward = backward};
  gl_logits_call logits;
  CHECK(gl_check_options(&job) == GPULOSS_OK);
  const gpuloss_status status =
      with.headed ? gl_validate_heads(&f.call, &logits, &job) : gl_validate(&job);
  f.call.device = GPULOSS_CUDA;
  if (status != GPULOSS_OK) {
    CHECK(strstr(f.report.message, "limit of 2^28") || strstr(f.report.message, "2^54"));
  } else if (with.headed) {
    test_heads(&f, &job);
  } else if (info->engine == GPULOSS_STRIPS) {
    test_pairs(&job);
  } else {
    test_launches(&job);
  }
  tear_down(&f);
}

int main(void) {
  static const char *const losses[] = {"mse",        "negative_binomial_nll", "cross_entropy",
                                       "chi_square", "triplet_margin",        "fast_ap",
                                       "info_nce",   "multilabel_soft_margin"};
  for (int loss = 0; loss < COUNT(losses); loss++) {
    const gpuloss_loss_info *info = gpuloss_find_loss(losses[loss]);
    const int choices = COUNT(sides) * COUNT(sides) * 3 * 2 * 2 * 2 * (1 + info->takes_heads);
    for (int choice = 0; choice < choices; choice++) {
      int rest = choice;
      settings with = {.rows = sides[next_digit(&rest, COUNT(sides))], .unbacked = true};
      with.columns = sides[next_digit(&rest, COUNT(sides))];
      with.dtype = GPULOSS_BFLOAT16 + next_digit(&rest, 3);
      with.reduction = next_digit(&rest, 2);
      with.order = (layout)next_digit(&rest, 2);
      const bool backward = next_digit(&rest, 2);
      with.headed = rest;
      if ((double)with.rows * (double)with.columns <= 0x1p60) test_a_plan(info, with, backward);
    }
  }
  TRYING("all");
  for (int which = 0; which < LAUNCHERS; which++) CHECK(taken[which] > 0);
  return failures != 0;
}
