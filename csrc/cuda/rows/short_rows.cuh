/* The rowwise kernel for short rows in any layout, such as the pixels of an image, and for all
 * passes. A block works on one sheet of them in shared memory while the next arrives.
 *
 * A team of lanes, or one alone, takes a row into its registers. It finds the peaks there, then the
 * sums, then the gradients, and puts those back into the sheet, which the block then stores. */
#ifndef GL_CUDA_ROWS_SHORT_ROWS_CUH
#define GL_CUDA_ROWS_SHORT_ROWS_CUH

#include "cuda/rows/held_rows.cuh"
#include "cuda/rows/merging.cuh"
#include "cuda/rows/row_gradients.cuh"
#include "cuda/rows/sheets.cuh"

template <class Formula>
using Held = HeldRow<Formula::INPUTS, PLAIN_TILE<Formula>>;

/* A sheet, with where each part starts. Rows are so short that they should not each find that. */
template <class Formula>
struct OpenSheet : Sheet {
  uint32_t inputs[Formula::INPUTS], label;

  __device__ __forceinline__ OpenSheet(const gl_plan &plan, const Sheet &sheet) : Sheet(sheet) {
#pragma unroll
    for (int i = 0; i < Formula::INPUTS; i++)
      inputs[i] = opaque(offset(plan.inputs[i], plan.launch.sheets.inputs[i]));
    if (Formula::LABEL != GL_NO_LABEL) label = opaque(offset(plan.label, plan.launch.sheets.label));
  }
};

GL_INLINE StagedRow staged_row(uint32_t start, const gl_operand &operand, const gl_sheet_part &part,
                               uint32_t own) {
  return {part, start + own * part.row_step, operand.dtype};
}

/* Most teams are small, so this stops at their size. */
template <Combine HOW, int COUNT, class real>
GL_INLINE void combine_few_lanes(const gl_plan &plan, real *values) {
#pragma unroll 1
  for (int apart = 1; COUNT > 0 && apart < 1 << plan.launch.team_log2; apart *= 2) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const real other = __shfl_xor_sync(~0u, values[i], apart);
      values[i] = HOW == ADD ? values[i] + other : fmax(values[i], other);
    }
  }
}

/* Returns the term, and replaces the row's saved numbers, and the elements by any notes. */
template <class Pass, class Row>
GL_INLINE double sum_held(const gl_plan &plan, Row &held, OpenRow<float> &row) {
  RunningSums<Pass, float, false> sums;
  sums.start(row);
  RowState<float> &state = sums.row.state;
  unsigned at_peak = 0;
  if constexpr (Pass::PEAKS > 0) {
    held.for_each([&](int e, const float *x) {
      if (held.is_inside(e)) sums.find_peaks(x, held.place(e));
    });
    combine_few_lanes<LARGEST, Pass::PEAKS>(plan, state.peak);
  }
  held.for_each([&](int e, const float *x) {
    /* Outside the test, or each element of a long formula would get a branch of its own. */
    float grown[GL_MAX_SUMS];
    memcpy(grown, state.sum, sizeof grown);
    Pass::template accumulate<float>(x, held.place(e), &state, grown);
#pragma unroll
    for (int i = 0; i < Pass::SUMS; i++) {
      if (held.is_inside(e)) state.sum[i] = grown[i];
    }
    if constexpr (LOCATES<Pass>) {
      float own[GL_MAX_SUMS];
      Pass::template peaks<float>(x, held.place(e), &state, own);
      if (held.is_inside(e) && own[0] == state.peak[0]) at_peak |= 1u << e;
    }
    if constexpr (Pass::NOTES) {
      float notes[Pass::INPUTS];
      Pass::template note<float>(plan.launch.noted_input, x, &state, notes);
#pragma unroll
      for (int i = 0; i < Pass::INPUTS; i++) held.tiles[i][e] = plan.launch.notes ? notes[i] : x[i];
    }
  });
  if (at_peak && row.kept) sums.minus_column = -(float)held.first_column(at_peak);
  combine_few_lanes<LARGEST, LOCATES<Pass>>(plan, &sums.minus_column);
  if constexpr (Pass::CANCELS) {
#pragma unroll
    for (int i = 0; i < Pass::SUMS; i++) state.wide_sum[i] = state.sum[i];
    combine_few_lanes<ADD, Pass::SUMS>(plan, state.wide_sum);
#pragma unroll
    for (int i = 0; i < Pass::SUMS; i++) state.sum[i] = (float)state.wide_sum[i];
  } else {
    combine_few_lanes<ADD, Pass::SUMS>(plan, state.sum);
  }
  float saved[GL_MAX_SAVED] = {};
  const double term = sums.finish(saved);
  memcpy(row.state.saved, saved, sizeof saved);
  return term;
}

/* The class's element, `labelled`, is written again at the end, which spares the others a test. */
template <class Formula>
GL_INLINE void differentiate_held(const gl_plan &plan, const Sheet &sheet, uint32_t own,
                                  Held<Formula> &held, const float *labelled,
                                  const OpenRow<float> &row, float upstream) {
  constexpr int GRADIENTS = Formula::GRADIENTS;
  const auto gradient = [&](int input, const float *x, Place at) {
    const float slope = Formula::template derivative<float>(input, x, at, &row.state);
    return reached_bits<Formula, 1>(true, at.is_label) ? upstream * slope : 0;
  };
  const auto write = [&](int input, float *tile) {
    if (!row.kept) held.clear(tile);
    const gl_operand &operand = plan.gradients[input];
    const gl_sheet_part &part = plan.launch.sheets.gradients[input];
    const StagedRow target = staged_row(sheet.offset(operand, part), operand, part, own);
    const float of_class = HAS_CLASS<Formula> ? gradient(input, labelled, {held.label, true}) : 0;
    target.with_elements([&](auto elements) {
      held.write(target, elements, tile);
      if (HAS_CLASS<Formula> && held.labelled >= 0) elements.write(target.at(held.label), of_class);
    });
  };
  if constexpr (Formula::NOTES) {
    const int input = plan.launch.noted_input;
    if (plan.launch.notes) {
      held.for_each([&](int e, const float *notes) {
        held.tiles[0][e] = upstream * Formula::template recall<float>(input, notes, &row.state);
      });
      return write(input, held.tiles[0]);
    }
  }
  /* Gradients take their inputs' registers, once no other needs those. */
  constexpr int APART = Formula::LONG ? 0 : GRADIENTS - 1;
#pragma unroll
  for (int input = 0; input < APART; input++) {
    if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
    float found[PLAIN_TILE<Formula>];
    fill_with_anything<PLAIN_TILE<Formula>>(found);
    held.for_each(
        [&](int e, const float *x) { found[e] = gradient(input, x, {held.column(e), false}); });
    write(input, found);
  }
  if (APART > 0 && plan.gradients[APART].dtype == GPULOSS_ABSENT) return;
  held.for_each([&](int e, const float *x) {
#pragma unroll
    for (int input = APART; input < GRADIENTS; input++)
      held.tiles[input][e] = gradient(input, x, {held.column(e), false});
  });
#pragma unroll
  for (int input = APART; input < GRADIENTS; input++) {
    if (plan.gradients[input].dtype != GPULOSS_ABSENT) write(input, held.tiles[input]);
  }
}

template <class Formula>
GL_INLINE OpenRow<float> open_short_row(const gl_plan &plan, const OpenSheet<Formula> &sheet,
                                        uint32_t own, gl_row place, bool exists) {
  const void *label = &staged_at<char>(sheet.label + own * plan.launch.sheets.label.row_step);
  auto row = open_row<Formula, float>(
      plan, HAS_CLASS<Formula> ? gl_load_class(label, plan.label.dtype, 0) : -1,
      exists && is_kept<true>(plan, place));
  if (Formula::LABEL == GL_NUMBER)
    set_number<Formula>(plan, row, (float)gl_load(label, plan.label.dtype, 0));
  return row;
}

/* Fills the tiles, and `labelled` with each input's element of the class. */
template <class Formula>
GL_INLINE void hold_row(const gl_plan &plan, const OpenSheet<Formula> &sheet, uint32_t own,
                        Held<Formula> &held, float *labelled, RowState<float> &state) {
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; i++) {
    const StagedRow row =
        staged_row(sheet.inputs[i], plan.inputs[i], plan.launch.sheets.inputs[i], own);
    row.with_elements([&](auto elements) {
      if (HAS_CLASS<Formula>) labelled[i] = elements.read(row.at(max(held.label, 0)));
      held.read(row, elements, held.tiles[i]);
    });
  }
  state.picked = labelled[0];
  if constexpr (Formula::TRANSFORMS) {
    labelled[0] = Formula::template transform<float>(labelled[0], {held.label, true}, &state);
    held.for_each([&](int e, const float *x) {
      held.tiles[0][e] = Formula::template transform<float>(x[0], held.place(e), &state);
    });
  }
}

/* Whole warps come here. A team past the sheet's end reads and writes no element. */
template <class Formula>
GL_INLINE void take_short_row(const gl_plan &plan, const OpenSheet<Formula> &sheet, uint32_t own,
                              const HeldColumns &columns,
                              const Upstream<Formula, float> &reduced_upstream, Total &total) {
  using Seen = typename Formula::Seen;
  const gl_pass pass = plan.launch.pass;
  const bool exists = own < sheet.rows;
  own = min(own, sheet.rows - 1);
  const gl_row place = {(uint32_t)sheet.first.inner + own, sheet.first.outer};
  const uint32_t index = (uint32_t)place.outer * plan.launch.sheets.axis + (uint32_t)place.inner;
  OpenRow<float> row = open_short_row<Formula>(plan, sheet, own, place, exists);
  Held<Formula> held(plan, columns, HAS_CLASS<Formula> && row.kept ? (int)row.label : -1);
  float labelled[Formula::INPUTS] = {}, upstream = reduced_upstream.factor;
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; i++) fill_with_anything<PLAIN_TILE<Formula>>(held.tiles[i]);
  if (Formula::SUMS > 0 && exists) hold_row<Formula>(plan, sheet, own, held, labelled, row.state);
  if (Formula::SUMS == 0 && pass != GL_BACKWARD)
    pick<Formula>(plan, offset_of<true>(plan, plan.inputs[0], place), row);
  if (pass == GL_BACKWARD) {
    upstream = restore_row<true>(plan, index, place, reduced_upstream, row.state);
  } else {
    if constexpr (Formula::PASSES > 1) sum_held<typename Formula::FirstPass>(plan, held, row);
    const double term = sum_held<Seen>(plan, held, row);
    if (exists && held.first == 0)
      record_own_row<Formula, true>(plan, index, place, row, term, total);
    if (pass == GL_FORWARD || Formula::OUTPUTS > 1) return;
    reduced_upstream.balance(row.state);
  }
  __syncwarp(); /* lanes have read each other's elements, which the gradients may replace */
  if (exists) differentiate_held<Seen>(plan, sheet, own, held, labelled, row, upstream);
}

/* Spreads a warp's teams over the rows of several warps, and so over the banks of the sheet. */
GL_INLINE uint32_t first_own_row(const gl_plan &plan) {
  const uint32_t teams = WARP >> plan.launch.team_log2, spread = plan.launch.sheets.spread;
  const uint32_t warp = threadIdx.x / WARP, team = threadIdx.x % WARP >> plan.launch.team_log2;
  return (warp & -spread) * teams + team * spread + (warp & (spread - 1));
}

template <class Formula>
GL_INLINE void fetch_sheet(const gl_plan &plan, const Sheet &sheet) {
  const gl_sheets &sheets = plan.launch.sheets;
#pragma unroll
  for (int i = 0; Formula::SUMS > 0 && i < Formula::INPUTS; i++)
    sheet.fetch(plan, plan.inputs[i], sheets.inputs[i]);
  if (Formula::LABEL != GL_NO_LABEL) sheet.fetch(plan, plan.label, sheets.label);
  end_copies();
}

template <class Formula>
static __global__ __launch_bounds__(GL_BLOCK, (ROW_BLOCKS<Formula, true>)) void rowwise_short(
    const __grid_constant__ gl_plan plan, gl_sum_slot *slot) {
  const gl_sheets &sheets = plan.launch.sheets;
  const gl_pass pass = plan.launch.pass;
  if (pass == GL_BACKWARD && has_nothing_to_do(plan)) return;
  fetch_sheet<Formula>(plan, Sheet(plan, blockIdx.x, 0));
  const Upstream<Formula, float> upstream(
      plan, pass == GL_STEP || (pass == GL_BACKWARD && plan.reduction != GPULOSS_NONE));
  Total total = {0, 0};
  const uint32_t first_own = opaque(first_own_row(plan));
  const HeldColumns columns(plan);
  uint32_t buffer = 0;
  for (uint32_t index = blockIdx.x; index < sheets.count; index += gridDim.x) {
    const OpenSheet<Formula> sheet(plan, Sheet(plan, index, buffer));
    buffer ^= sheets.buffer_bytes;
    await_copies<0>();
    __syncthreads(); /* this sheet has arrived, and the other buffer is stored */
    if (index + gridDim.x < sheets.count)
      fetch_sheet<Formula>(plan, Sheet(plan, index + gridDim.x, buffer));
#pragma unroll 1
    for (uint32_t first = 0; first < sheet.rows; first += GL_BLOCK >> plan.launch.team_log2)
      take_short_row<Formula>(plan, sheet, first + first_own, columns, upstream, total);
    if (pass == GL_FORWARD) continue;
    __syncthreads(); /* all gradients are in the sheet */
#pragma unroll
    for (int i = 0; i < Formula::GRADIENTS; i++)
      sheet.store(plan, plan.gradients[i], sheets.gradients[i]);
  }
  if (pass != GL_BACKWARD) finish_rows(plan, slot, total);
}

/* Returns GPULOSS_UNSUPPORTED if another kernel suits the plan better. */
template <class Formula>
static gpuloss_status launch_short_rows(gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                        const gl_context *context) {
  const gl_capacity capacity = {gpu.multiprocessors, ROW_BLOCKS<Formula, true>, 0,
                                PLAIN_TILE<Formula>};
  if (!gl_launch_by_sheet(plan, pass, row_needs<Formula>(), capacity, gpu.shared_bytes))
    return GPULOSS_UNSUPPORTED;
  return launch_plain_rows<Formula>((const void *)rowwise_short<Formula>, plan, pass, gpu, context);
}

#endif
