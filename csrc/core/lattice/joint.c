/* A joint network's logits, a strip at a time, on the products driver. The posteriors need every
 * node, so the gradient takes a second round of strips. */
#include "core/lattice/passes.h"
#include "core/plan/launch.h"

/* Enough to hide a GPU's launches, and little enough for a CPU's cache. */
static const int64_t GPU_STRIP_BYTES = 256 << 20, HOST_STRIP_BYTES = 16 << 20;

/* Tensor cores want each row to start on 16 bytes. */
enum { ROW_ALIGNMENT = 8 };
enum { ROWS_PER_PART = 128 };

static const gpuloss_tensor *gradient_of(const gl_lattice_work *work, int input) {
  const gpuloss_call *call = work->job->call;
  const bool is_wanted = work->lattice.writes_gradients && input < call->input_count &&
                         call->gradients[input].dtype != GPULOSS_ABSENT;
  return is_wanted ? &call->gradients[input] : NULL;
}

static gl_matrix take_matrix(gl_arena *arena, int dtype, int64_t rows, int64_t columns) {
  const int64_t pitch = gl_round_up(larger(columns, 1), ROW_ALIGNMENT);
  void *data = gl_take(arena, rows * pitch, (size_t)gl_dtype_bytes(dtype));
  return (gl_matrix){data, {rows, columns}, {pitch, 1}, dtype};
}

/* Of whole frames. */
static int64_t strip_height(const gl_lattice_work *work, const gpuloss_tensor *weight) {
  const gpuloss_call *call = work->job->call;
  const gl_lattice_sizes *sizes = &work->lattice.sizes;
  const int bytes =
      gl_dtype_bytes(weight->dtype) + gl_dtype_bytes(gl_at_least_float32(weight->dtype));
  const int64_t budget = call->device == GPULOSS_CUDA ? GPU_STRIP_BYTES : HOST_STRIP_BYTES;
  const int64_t fitting = budget / (bytes * (weight->sizes[0] + weight->sizes[1] + ROW_ALIGNMENT));
  const int64_t rows = smaller(call->strip_rows > 0 ? call->strip_rows : fitting, sizes->rows);
  return larger(rows / sizes->rows_per_frame, 1) * sizes->rows_per_frame;
}

void gl_plan_joint(gl_lattice_work *work, gl_arena *arena) {
  const gpuloss_tensor *inputs = work->job->call->inputs, *weight = &inputs[GL_JOINT_WEIGHT];
  const gpuloss_tensor *encoded = &inputs[GL_LOGITS], *predicted = &inputs[GL_PREDICTIONS];
  const gpuloss_tensor *by_encoded = gradient_of(work, GL_LOGITS),
                       *by_predicted = gradient_of(work, GL_PREDICTIONS);
  const int64_t rows = strip_height(work, weight), classes = weight->sizes[0],
                features = weight->sizes[1];
  const int dtype = weight->dtype, wide = gl_at_least_float32(dtype);
  gl_joint *joint = &work->joint;
  *joint = (gl_joint){.encoded = {.data = encoded->data,
                                  .sequence_stride = encoded->strides[0],
                                  .frame_stride = encoded->strides[1],
                                  .class_stride = encoded->strides[2],
                                  .dtype = encoded->dtype},
                      .predicted = {.data = predicted->data,
                                    .sequence_stride = predicted->strides[0],
                                    .column_stride = predicted->strides[1],
                                    .class_stride = predicted->strides[2],
                                    .dtype = predicted->dtype},
                      .by_encoded = by_encoded ? by_encoded->data : NULL,
                      .by_predicted = by_predicted ? by_predicted->data : NULL,
                      .relu = gl_parameter_named(work->job, "relu", 0) != 0};
  joint->hidden = take_matrix(arena, dtype, rows, features);
  joint->logits = take_matrix(arena, wide, rows, classes);
  if (work->lattice.writes_gradients) work->slopes = take_matrix(arena, dtype, rows, classes);
  if (by_encoded || by_predicted) joint->by_hidden = take_matrix(arena, wide, rows, features);
}

static gl_matrix top_of(gl_matrix matrix, gl_rows rows) {
  return gl_rows_of(matrix, (gl_rows){0, rows.count});
}

static gpuloss_status list_logits(const void *state, gl_rows rows, gl_products *products) {
  const gl_lattice_work *work = state;
  const gpuloss_call *call = work->job->call;
  if (rows.count == 0) return GPULOSS_OK;
  gl_product product = {.a = top_of(work->joint.hidden, rows),
                        .b = gl_transposed(gl_matrix_of(&call->inputs[GL_JOINT_WEIGHT])),
                        .out = top_of(work->joint.logits, rows),
                        .ragged = GL_COLUMN_AXIS};
  if (call->input_count > GL_JOINT_BIAS) product.bias = gl_matrix_of(&call->inputs[GL_JOINT_BIAS]);
  gl_add_product(products, product);
  return work->steps->join(&work->lattice, &work->joint, rows, &work->context);
}

static gl_node_view view_of_strip(const gl_lattice *lattice, gl_matrix strip, gl_rows rows) {
  const int64_t pitch = strip.strides[0], frame = pitch * lattice->sizes.rows_per_frame;
  return (gl_node_view){
      strip.data, -rows.first * pitch, frame * lattice->sizes.frames, frame, pitch, 1, strip.dtype};
}

static gpuloss_status pass_over_strip(const gl_lattice_work *work, gl_rows rows,
                                      bool differentiates) {
  const gl_matrix logits = top_of(work->joint.logits, rows), slopes = top_of(work->slopes, rows);
  const gpuloss_tensor input = gl_tensor_of(&logits), gradient = gl_tensor_of(&slopes);
  const gl_window window = {rows, view_of_strip(&work->lattice, logits, rows),
                            view_of_strip(&work->lattice, slopes, rows)};
  return gl_pass_over_rows(work, &window, &input, differentiates ? &gradient : NULL);
}

static gpuloss_status read_strip(const void *state, gl_rows rows) {
  return pass_over_strip(state, rows, false);
}

static gpuloss_status write_slopes(const void *state, gl_rows rows) {
  return pass_over_strip(state, rows, true);
}

static bool reaches_inputs(const gl_joint *joint) { return joint->by_hidden.sizes[1] > 0; }

static gpuloss_status list_gradients(const void *state, gl_rows rows, gl_products *products) {
  const gl_lattice_work *work = state;
  const gpuloss_tensor *by_weight = gradient_of(work, GL_JOINT_WEIGHT);
  if (by_weight && by_weight->sizes[1] > 0)
    gl_add_product(products, (gl_product){.a = gl_transposed(top_of(work->slopes, rows)),
                                          .b = top_of(work->joint.hidden, rows),
                                          .out = gl_dense(by_weight->data, by_weight->dtype,
                                                          by_weight->sizes[0], by_weight->sizes[1]),
                                          .accumulates = rows.first > 0,
                                          .ragged = GL_ROW_AXIS});
  if (reaches_inputs(&work->joint) && rows.count > 0)
    gl_add_product(products,
                   (gl_product){.a = top_of(work->slopes, rows),
                                .b = gl_matrix_of(&work->job->call->inputs[GL_JOINT_WEIGHT]),
                                .out = top_of(work->joint.by_hidden, rows),
                                .ragged = GL_DEPTH_AXIS});
  return GPULOSS_OK;
}

/* In two stages, so that a GPU has enough to do. The first one's sums take the logits' place. */
static gpuloss_status add_to_bias_gradient(const gl_lattice_work *work, gl_rows rows) {
  const gpuloss_tensor *by_bias = gradient_of(work, GL_JOINT_BIAS);
  if (!by_bias) return GPULOSS_OK;
  const gl_rows parts = {0, divide_up(rows.count, ROWS_PER_PART)};
  const gl_row_sums first = {top_of(work->slopes, rows), top_of(work->joint.logits, parts),
                             ROWS_PER_PART, false};
  const gl_row_sums second = {first.to, gl_transposed(gl_matrix_of(by_bias)), parts.count,
                              rows.first > 0};
  GL_TRY(work->steps->sum_rows(&first, &work->context));
  return work->steps->sum_rows(&second, &work->context);
}

static gpuloss_status unjoin(const void *state, gl_rows rows) {
  const gl_lattice_work *work = state;
  GL_TRY(add_to_bias_gradient(work, rows));
  if (!reaches_inputs(&work->joint)) return GPULOSS_OK;
  return work->steps->unjoin(&work->lattice, &work->joint, rows, &work->context);
}

gpuloss_status gl_pass_over_joint(const gl_lattice_work *work, bool differentiates) {
  return gl_run_strips(&(gl_strips){.job = work->job,
                                    .state = work,
                                    .rows = {0, work->lattice.sizes.rows},
                                    .height = work->joint.hidden.sizes[0],
                                    .list_scores = list_logits,
                                    .epilogue = differentiates ? write_slopes : read_strip,
                                    .list_gradients = differentiates ? list_gradients : NULL,
                                    .conclusion = differentiates ? unjoin : NULL});
}
