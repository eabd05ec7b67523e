/* A row's gradients, from the few numbers that forward saved for it. Given those, the elements are
 * independent. So a team takes any run of a row's chunks, and loads, differentiates and stores one
 * tile after another, with no barrier. */
#ifndef GL_CUDA_ROWS_ROW_GRADIENTS_CUH
#define GL_CUDA_ROWS_ROW_GRADIENTS_CUH

#include "cuda/rows/lines.cuh"

/* Of a formula without sums, only the class's own element has a gradient. */
template <class Formula, int COUNT>
GL_INLINE unsigned reached_bits(bool kept, unsigned at_label) {
  return !kept ? 0 : Formula::SUMS > 0 ? WHOLE<COUNT> : at_label;
}

/* Calls store(operand, tile) for each gradient that is wanted. */
template <class Formula, class real, int COUNT, bool PLAIN, class Store>
GL_INLINE void differentiate(const gl_plan &plan, const OpenRow<real> &row, real upstream,
                             const real (*tiles)[COUNT], Span<COUNT, PLAIN> span, unsigned at_label,
                             Store store) {
  const auto places = places_in(span, at_label);
#pragma unroll
  for (int input = 0; input < Formula::GRADIENTS; input++) {
    if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
    real gradient[COUNT], x[Formula::INPUTS];
#pragma unroll
    for (int e = 0; e < COUNT; e++) {
      element_of<Formula::INPUTS>(tiles, e, x);
      gradient[e] = upstream * Formula::template derivative<real>(input, x, places(e), &row.state);
    }
    fill_except(gradient, reached_bits<Formula, COUNT>(row.kept, at_label), (real)0);
    store(plan.gradients[input], gradient);
  }
}

template <class Formula, bool PLAIN, class real>
GL_INLINE void write_lone_gradients(const gl_plan &plan, gl_row place, uint32_t column,
                                    const OpenRow<real> &row, real upstream, const real (*x)[1]) {
  differentiate<Formula>(plan, row, upstream, x, Span<1, PLAIN>{place, column, 1, 1, 1},
                         column == row.label, [&](const gl_operand &target, const real *tile) {
                           store_real(target, offset_of<PLAIN>(plan, target, place) + column,
                                      tile[0]);
                         });
}

template <class Formula, class real, bool PLAIN>
GL_INLINE void write_edge_gradients(const gl_plan &plan, const Line<PLAIN> &line,
                                    const OpenRow<real> &row, real upstream) {
  line.for_each_edge(plan, [&](uint32_t column) {
    real edge[Formula::INPUTS][1] = {};
    if (Formula::SUMS > 0 && row.kept) load_edge<Formula>(plan, line.row, column, edge);
    write_lone_gradients<Formula, PLAIN>(plan, line.row, column, row, upstream, edge);
  });
}

/* A thread writes only elements that it alone uses, so a gradient may replace its input.
 * A dropped row is not read. */
template <class Formula, class real, bool PLAIN>
GL_INLINE void write_gradients(const gl_plan &plan, const Line<PLAIN> &line, Index<PLAIN> chunk,
                               const OpenRow<real> &row, real upstream) {
  constexpr int COUNT = TILE_OF<Formula, real, PLAIN>;
  const auto span = line.template span<COUNT>(plan, chunk);
  real tiles[Formula::INPUTS][COUNT];
  if constexpr (Formula::SUMS > 0) {
    auto read = span;
    if (!row.kept) read.inside = 0;
    load_tiles<Formula::INPUTS, SHIFTS<Formula> ? 0 : Formula::INPUTS>(plan, plan.inputs, read,
                                                                       tiles);
  } else {
    memset(tiles, 0, sizeof tiles);
  }
  differentiate<Formula>(
      plan, row, upstream, tiles, span, label_bit<Formula>(plan, row.label, span, chunk),
      [&](const gl_operand &target, const real *tile) { store_tile(plan, target, span, tile); });
}

/* Gives a row what forward saved. Returns what its derivatives are to be multiplied by. */
template <bool PLAIN, class Formula, class real>
GL_INLINE real restore_row(const gl_plan &plan, Index<PLAIN> index, gl_row place,
                           const Upstream<Formula, real> &reduced_upstream, RowState<real> &state) {
  read_saved<Formula::SAVED>(plan, index, state.saved);
#pragma unroll
  for (int i = 0; i < Formula::OUTPUTS; i++) {
    state.upstream[i] = plan.reduction != GPULOSS_NONE
                            ? reduced_upstream.factor
                            : load_real<real>(plan.output, output_at<PLAIN>(plan, place, i));
  }
  reduced_upstream.balance(state);
  return Formula::OUTPUTS > 1 ? 1 : state.upstream[0];
}

template <class Formula, bool PLAIN, class real>
GL_INLINE OpenRow<real> open_saved_row(const gl_plan &plan, Index<PLAIN> index, gl_row place,
                                       const Upstream<Formula, real> &reduced_upstream,
                                       real &upstream) {
  OpenRow<real> row = open_row<Formula, real, PLAIN>(plan, place, true);
  upstream = restore_row<PLAIN>(plan, index, place, reduced_upstream, row.state);
  return row;
}

template <class Formula, class real, bool PLAIN>
static __global__ __launch_bounds__(GL_BLOCK, (ROW_BLOCKS<Formula, PLAIN>)) void rowwise_backward(
    const __grid_constant__ gl_plan plan) {
  if (has_nothing_to_do(plan)) return;
  const Upstream<Formula, real> reduced_upstream(plan, plan.reduction != GPULOSS_NONE);
  const Index<PLAIN> runs = plan.launch.runs;
  for (Index<PLAIN> index = team_index(plan); index < (Index<PLAIN>)plan.rows * runs;
       index += team_count(plan)) {
    const bool rows_first = !PLAIN && plan.launch.rows_first;
    auto unit = unit_at<PLAIN>(plan, index, rows_first ? plan.rows : runs);
    if (rows_first) unit = {unit.chunk, unit.row};
    const Line<PLAIN> line(plan, unit.row);
    real upstream;
    const OpenRow<real> row =
        open_saved_row<Formula, PLAIN>(plan, unit.row, line.row, reduced_upstream, upstream);
    const Index<PLAIN> first = unit.chunk * plan.launch.run;
    const Index<PLAIN> end = min(first + plan.launch.run, (Index<PLAIN>)plan.launch.chunks);
#pragma unroll 1
    for (Index<PLAIN> chunk = first; chunk < end; chunk++)
      write_gradients<Formula>(plan, line, chunk, row, upstream);
    if (PLAIN && first == 0)
      write_edge_gradients<Formula>(plan, Line<PLAIN>(plan, opaque(unit.row)), row, upstream);
  }
}

template <class Formula>
static gpuloss_status launch_row_gradients(gl_plan *plan, gl_gpu gpu, const gl_context *context) {
  static const gl_variants kernels =
      GL_VARIANTS(rowwise_backward, Formula, typename General<Formula>::Type);
  gl_launch_by_row_chunk(plan, {gpu.multiprocessors, ROW_BLOCKS<Formula, true>,
                                ROW_BLOCKS<Formula, false>, PLAIN_TILE<Formula>, SHIFTS<Formula>});
  return gl_launch_plan(&kernels, plan, nullptr, context);
}

#endif
