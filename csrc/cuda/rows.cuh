/* What every rowwise kernel does per row: open it, and record its term. */
#ifndef GL_CUDA_ROWS_CUH
#define GL_CUDA_ROWS_CUH

#include "cuda/formulas.cuh"
#include "cuda/sums.cuh"
#include "cuda/tile.cuh"

template <bool PLAIN>
GL_INLINE double load_per_row(const gl_plan &plan, const gl_operand &operand, gl_row row) {
  return gl_load(operand.data, operand.dtype, offset_of<PLAIN>(plan, operand, row));
}

template <bool PLAIN>
GL_INLINE bool is_kept(const gl_plan &plan, gl_row row) {
  return plan.mask.dtype == GPULOSS_ABSENT || load_per_row<PLAIN>(plan, plan.mask, row) != 0;
}

/* Float32 and absent operands, the usual ones, skip the way through double. */
template <class real>
GL_INLINE real load_real(const gl_operand &operand, int64_t index) {
  if (operand.dtype == GPULOSS_ABSENT) return 1;
  if (operand.dtype == GPULOSS_FLOAT32) return __ldg((const float *)operand.data + index);
  if (operand.dtype == GPULOSS_BFLOAT16)
    return __uint_as_float((uint32_t)__ldg((const uint16_t *)operand.data + index) << 16);
  return (real)gl_load(operand.data, operand.dtype, index);
}

/* A block takes as many rows at a time as it has teams. All its threads loop alike, so that they
 * meet every barrier; a team past the last row idles. */
GL_INLINE bool block_has_rows(const gl_plan &plan, int64_t own_row) {
  return own_row - (threadIdx.x >> plan.launch.team_log2) < plan.rows;
}

#define FOR_EACH_ROW_OF_TEAM(plan, index) \
  for (int64_t index = team_index(plan); block_has_rows(plan, index); index += team_count(plan))

template <class real>
GL_INLINE RowState<real> blank_state(const gl_plan &plan) {
  RowState<real> state = {};
  read_parameters(plan, state.parameter);
  state.inverse_width = REAL_IS_FLOAT ? plan.float_inverse_width : (real)plan.inverse_width;
  state.weight = 1;
  return state;
}

template <class Formula>
constexpr bool HAS_CLASS = Formula::LABEL == GL_CLASS || Formula::LABEL == GL_CLASS_OR_IGNORED;

template <class real>
struct OpenRow {
  RowState<real> state;
  int64_t label;
  bool kept;
};

GL_INLINE void reject_class() { reject("a class index in target is out of bounds"); }

template <class Formula>
GL_INLINE int64_t class_at(const gl_plan &plan, int64_t offset) {
  return HAS_CLASS<Formula> ? gl_load_class(plan.label.data, plan.label.dtype, offset) : -1;
}

template <class Formula, class real>
GL_INLINE OpenRow<real> open_row(const gl_plan &plan, int64_t label, bool kept) {
  OpenRow<real> row = {blank_state<real>(plan), label, kept};
  if (HAS_CLASS<Formula> && kept) {
    const bool ignored = Formula::LABEL == GL_CLASS_OR_IGNORED && row.label == plan.ignore_index;
    row.kept = !ignored && (uint64_t)row.label < (uint64_t)plan.width;
    if (row.kept) {
      row.state.weight = load_real<real>(plan.inputs[1], row.label * plan.inputs[1].column_stride);
    } else if (!ignored) {
      reject_class();
    }
  }
  return row;
}

template <class Formula, class real, bool PLAIN>
GL_INLINE OpenRow<real> open_row(const gl_plan &plan, gl_row place, bool exists) {
  const int64_t offset = offset_of<PLAIN>(plan, plan.label, place);
  auto row = open_row<Formula, real>(plan, exists ? class_at<Formula>(plan, offset) : -1,
                                     exists && is_kept<PLAIN>(plan, place));
  if (Formula::LABEL == GL_NUMBER && row.kept)
    row.state.label = load_real<real>(plan.label, offset);
  return row;
}

/* `offset` is the row's place in the first input. */
template <class Formula, class real>
GL_INLINE void pick(const gl_plan &plan, int64_t offset, OpenRow<real> &row) {
  const gl_operand &input = plan.inputs[0];
  if (HAS_CLASS<Formula> && row.kept)
    row.state.picked = load_real<real>(input, offset + row.label * input.column_stride);
}

/* A dropped row is an empty span: it is not read, but its threads still meet the barriers. */
template <int COUNT, bool PLAIN>
GL_INLINE Span<COUNT, PLAIN> span_if(bool kept, const gl_plan &plan, gl_row row, int64_t chunk) {
  auto span = span_of<COUNT, PLAIN>(plan, row, chunk);
  if (!kept) span.inside = 0;
  return span;
}

/* The bit of this thread's tile that holds the row's class, or 0. */
template <class Formula, int COUNT, bool PLAIN>
GL_INLINE unsigned label_bit(const gl_plan &plan, int64_t label, Index<PLAIN> chunk) {
  if constexpr (!HAS_CLASS<Formula>) return 0;
  const Seat seat = seat_of<COUNT, PLAIN>(plan, (Index<PLAIN>)label, chunk);
  return seat.lane == team_lane(plan) ? seat.bit : 0;
}

/* `index` counts in groups of COUNT numbers. Each moves in the widest pieces that divide it. */
template <int COUNT, class real>
struct alignas(COUNT % 4 == 0   ? 16
               : COUNT % 2 == 0 ? 2 * sizeof(real)
                                : sizeof(real)) Saved {
  real at[COUNT];
};

template <int COUNT, class real>
GL_INLINE void write_saved(const gl_plan &plan, int64_t index, const real *numbers) {
  if constexpr (COUNT > 0) {
    Saved<COUNT, real> group;
#pragma unroll
    for (int i = 0; i < COUNT; i++) group.at[i] = numbers[i];
    if (plan.row_statistics) ((Saved<COUNT, real> *)plan.row_statistics)[index] = group;
  }
}

template <int COUNT, class real>
GL_INLINE void read_saved(const gl_plan &plan, int64_t index, real *numbers) {
  if constexpr (COUNT > 0) {
    const auto group = ((const Saved<COUNT, real> *)plan.row_statistics)[index];
#pragma unroll
    for (int i = 0; i < COUNT; i++) numbers[i] = group.at[i];
  }
}

struct Total {
  double sum, count;
};

template <bool PLAIN>
GL_INLINE void record_term(const gl_plan &plan, gl_row place, double term, double count,
                           Total &total) {
  total.sum += term;
  total.count += count;
  if (plan.reduction == GPULOSS_NONE)
    gl_store(plan.output.data, plan.output.dtype, offset_of<PLAIN>(plan, plan.output, place), term);
}

GL_INLINE void finish_rows(const gl_plan &plan, gl_sum_slot *slot, Total total) {
  if (plan.reduction != GPULOSS_NONE) finish_sum(plan, slot, total.sum, total.count);
}

#endif
