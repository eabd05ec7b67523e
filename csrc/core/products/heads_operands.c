#include "core/products/heads_operands.h"

gl_row_map gl_map_of(const gl_heads_work *work, gl_rows rows, gl_matrix factors) {
  return (gl_row_map){work->plan.listing.order + rows.first, factors.data, factors.dtype};
}

gpuloss_status gl_gather(const gl_heads_work *work, gl_rows rows, gl_matrix from, gl_matrix factors,
                         gl_matrix to) {
  const gl_move move = {.from = from,
                        .to = gl_top(to, rows),
                        .direction = GL_GATHER,
                        .map = gl_map_of(work, rows, factors)};
  return work->job->backend->heads->move_rows(&move, &work->context);
}

gpuloss_status gl_scatter(const gl_heads_work *work, gl_rows rows, gl_matrix from, gl_matrix to) {
  const gl_move move = {.from = gl_top(from, rows),
                        .to = to,
                        .direction = GL_SCATTER,
                        .map = gl_map_of(work, rows, (gl_matrix){0})};
  return work->job->backend->heads->move_rows(&move, &work->context);
}

gl_matrix gl_by_token(const gpuloss_tensor *outputs) {
  return outputs->ndim == 1 ? gl_matrix_of(outputs) : gl_transposed(gl_matrix_of(outputs));
}

gpuloss_status gl_gather_upstream(const gl_heads_work *work, gl_rows rows) {
  const gpuloss_call *call = work->call;
  if (work->plan.defers) return GPULOSS_OK;
  gl_matrix upstream = work->plan.upstream;
  if (call->flags & GPULOSS_SAVES_SLOPES) upstream.sizes[1] = 1;
  return gl_gather(work, rows, gl_by_token(call->on_strip ? &call->expected : &call->output),
                   (gl_matrix){0}, upstream);
}

gl_matrix gl_slopes_of(const gl_heads_work *work, int head, gl_rows rows) {
  const gl_run run = work->run;
  if (run.is_saved) return gl_rows_of(work->plan.saved_slopes, rows);
  rows.first = (rows.first - run.rows.first) % run.height;
  return gl_rows_of(work->plan.heads[head].slopes, rows);
}

gpuloss_status gl_prepare_scores(const gl_heads_work *work, int head, gl_rows rows,
                                 gl_product *scores) {
  const gl_head_plan *own = &work->plan.heads[head];
  *scores = (gl_product){.a = gl_top(own->left, rows),
                         .b = gl_transposed(own->right),
                         .bias = own->bias,
                         .ragged = GL_COLUMN_AXIS,
                         .role = GL_SCORES,
                         .kept = {work->plan.listing.count, rows.first},
                         .pairs = work->plan.pairs,
                         .tickets = work->plan.listing.tickets,
                         .scratch = work->plan.scratch.data,
                         .scratch_bytes = work->plan.scratch.bytes};
  return gl_gather(work, rows, own->input, (gl_matrix){0}, own->left);
}
