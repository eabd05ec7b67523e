/* What every rowwise kernel does per row: open it, and record its term. */
#ifndef GL_CUDA_ROWS_ROWS_CUH
#define GL_CUDA_ROWS_ROWS_CUH

#include "cuda/device/formulas.cuh"
#include "cuda/device/sums.cuh"
#include "cuda/device/tile.cuh"

template <bool PLAIN>
GL_INLINE double load_per_row(const gl_plan &plan, const gl_operand &operand, gl_row row) {
  return gl_load(operand.data, operand.dtype, offset_of<PLAIN>(plan, operand, row));
}

template <bool PLAIN>
GL_INLINE bool is_kept(const gl_plan &plan, gl_row row) {
  return plan.mask.dtype == GPULOSS_ABSENT ||
         mask_keeps(load_per_row<PLAIN>(plan, plan.mask, row), plan.mask.dtype);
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

GL_INLINE void store_real(const gl_operand &operand, int64_t index, float value) {
  if (operand.dtype == GPULOSS_FLOAT32) {
    ((float *)operand.data)[index] = value;
  } else {
    ((uint16_t *)operand.data)[index] = operand.dtype == GPULOSS_FLOAT16
                                            ? __half_as_ushort(__float2half(value))
                                            : __bfloat16_as_ushort(__float2bfloat16(value));
  }
}

/* Where one of a row's outputs is. */
template <bool PLAIN>
GL_INLINE int64_t output_at(const gl_plan &plan, gl_row row, int output) {
  return offset_of<PLAIN>(plan, plan.output, row) + output * plan.output_step;
}

/* A block takes as many rows at a time as it has teams. All its threads loop alike, so that they
 * meet every barrier; a team past the last row idles. */
#define FOR_EACH_ROW_OF_TEAM(PLAIN, plan, index)                                     \
  for (Index<PLAIN> index = team_index(plan);                                        \
       index - (threadIdx.x >> (plan).launch.team_log2) < (Index<PLAIN>)(plan).rows; \
       index += team_count(plan))

/* Which of the blocks that share a row this is. They take its chunks in turn. */
GL_INLINE uint32_t own_part() { return gridDim.y - 1 - blockIdx.y; }

/* The last part has the fewest chunks, so it does the rest of the work. */
GL_INLINE bool records_rows() { return blockIdx.y == 0; }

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

/* Where each element of a tile is. `at_label` has the bit of the one in the row's class. */
template <int COUNT, bool PLAIN>
GL_INLINE auto places_in(Span<COUNT, PLAIN> span, unsigned at_label) {
  return [=](int e) { return Place{(int64_t)column_of(span, e), has_bit(at_label, e)}; };
}

GL_INLINE Place place_in_row(int64_t column, int64_t label) { return {column, column == label}; }

template <class real>
struct OpenRow {
  RowState<real> state;
  int64_t label;
  bool kept;
};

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

template <class Formula, class real>
GL_INLINE void set_number(const gl_plan &plan, OpenRow<real> &row, real number) {
  row.state.label = number;
  const char *fault = Formula::template fault<real>(number, plan.width);
  if (row.kept && fault) reject(fault);
}

template <class Formula, class real, bool PLAIN>
GL_INLINE OpenRow<real> open_row(const gl_plan &plan, gl_row place, bool exists) {
  const int64_t offset = offset_of<PLAIN>(plan, plan.label, place);
  auto row = open_row<Formula, real>(plan, exists ? class_at<Formula>(plan, offset) : -1,
                                     exists && is_kept<PLAIN>(plan, place));
  if (Formula::LABEL == GL_NUMBER && row.kept)
    set_number<Formula>(plan, row, load_real<real>(plan.label, offset));
  return row;
}

/* `offset` is the row's place in the first input. */
template <class Formula, class real>
GL_INLINE void pick(const gl_plan &plan, int64_t offset, OpenRow<real> &row) {
  const gl_operand &input = plan.inputs[0];
  if (HAS_CLASS<Formula> && row.kept)
    row.state.picked = load_real<real>(input, offset + row.label * input.column_stride);
}

template <class real>
GL_INLINE real count_of(const gl_plan &plan, const OpenRow<real> &row) {
  return !row.kept ? 0 : plan.counts_weights ? row.state.weight : 1;
}

/* A reduced loss's upstream gradient for each row. A mean over huge or tiny class weights takes it
 * out of float32's range, so a power of two then moves from it to the weights. */
template <class Formula, class real>
struct Upstream {
  static constexpr bool BALANCES = REAL_IS_FLOAT && Formula::SCALES_SLOPES;
  real factor = 0, moved = 1;

  __device__ __forceinline__ Upstream(const gl_plan &plan, bool needed) {
    if (!needed) return;
    double exact = gl_reduced_upstream(&plan);
    if (BALANCES && exact != 0 && fabs(exact) < 0x1p-120) moved = 0x1p-64f, exact *= 0x1p64;
    if (BALANCES && fabs(exact) > 0x1p120) moved = 0x1p64f, exact *= 0x1p-64;
    factor = (real)exact;
  }

  /* Once the row's saved numbers are in its state. */
  __device__ __forceinline__ void balance(RowState<real> &state) const {
    if constexpr (BALANCES) Formula::template scale_slopes<real>(&state, moved);
  }
};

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
    gl_store(plan.output.data, plan.output.dtype, output_at<PLAIN>(plan, place, 0), term);
}

template <class Formula, bool PLAIN, class real>
GL_INLINE void record_own_row(const gl_plan &plan, int64_t index, gl_row place,
                              const OpenRow<real> &row, double term, Total &total) {
  record_term<PLAIN>(plan, place, term, count_of(plan, row), total);
  write_saved<Formula::SAVED>(plan, index, row.state.saved);
#pragma unroll
  for (int i = 1; i < Formula::OUTPUTS; i++)
    gl_store(plan.output.data, plan.output.dtype, output_at<PLAIN>(plan, place, i),
             row.state.saved[Formula::SAVED + i - 1]);
}

/* The whole team calls this. */
template <class Formula, bool PLAIN, class real>
GL_INLINE void record_row(const gl_plan &plan, int64_t index, gl_row place,
                          const OpenRow<real> &row, double term, Total &total) {
  if (team_lane(plan) == 0 && index < plan.rows && records_rows())
    record_own_row<Formula, PLAIN>(plan, index, place, row, term, total);
}

template <int MOST_THREADS = GL_BLOCK>
GL_INLINE void finish_rows(const gl_plan &plan, gl_sum_slot *slot, Total total) {
  if (plan.reduction != GPULOSS_NONE && records_rows())
    finish_sum<MOST_THREADS>(plan, slot, total.sum, total.count);
}

gpuloss_status gl_count_rows(const gl_plan *plan, gl_sum_slot *slot, const gl_context *context);
gpuloss_status gl_cuda_count_rows(gl_plan *plan, const gl_context *context);

template <class Formula>
static gl_row_needs row_needs() {
  return {Formula::SUMS > 0 ? Formula::PASSES : 0, Formula::TRANSFORMS, Formula::NOTES};
}

/* For a kernel that has only a PLAIN instance. */
template <class Formula>
static gpuloss_status launch_plain_rows(const void *kernel, gl_plan *plan, gl_pass pass, gl_gpu gpu,
                                        const gl_context *context) {
  const gl_variants variants = {kernel};
  if (pass == GL_FORWARD) return gl_launch_summing(&variants, plan, gpu, context);
  if (pass == GL_BACKWARD) return gl_launch_plan(&variants, plan, nullptr, context);
  return gl_count_and_step(&variants, plan, gl_count_rows, gpu, context);
}

#endif
