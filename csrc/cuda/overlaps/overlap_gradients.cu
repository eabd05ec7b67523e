/* The second pass of an overlap loss.
 *
 * Each lane holds the slopes by its own classes' sums. A team activates a pixel again, and leaves
 * its gradient in shared memory, from where the block stores the sheet's. Sheets go last to first,
 * since the cache still holds the end of the first pass. */
#include "core/overlaps/ratios.h"
#include "cuda/overlaps/pixels.cuh"

template <class real, int SLOTS>
struct LaneSlopes {
  using Formulas = OverlapFormulas<real>;
  real by_intersection[SLOTS], by_predicted[SLOTS];
  const real (*by_surprise)[WARP], (*by_actual)[WARP];

  /* The objective's derivative by each probability, through the sums. */
  __device__ __forceinline__ void by_p(gl_overlap_kind kind, const real (&p)[SLOTS],
                                       const real (&y)[SLOTS], real (&slopes)[SLOTS]) const {
    if (!kind.dense && !kind.squared) {
      EACH_SLOT(k) slopes[k] = fma(by_intersection[k], y[k], by_predicted[k]);
      return;
    }
    EACH_SLOT(k) {
      const real share = kind.takes_lesser ? Formulas::lesser_slope(p[k], y[k]) : y[k];
      slopes[k] = Formulas::unless_zero(by_intersection[k], share) +
                  Formulas::unless_zero(by_predicted[k], kind.squared ? 2 * p[k] : 1);
    }
  }

  __device__ __forceinline__ void by_y(gl_overlap_kind kind, Team team,
                                       const Pixel<real, SLOTS> &pixel, const real (&p)[SLOTS],
                                       real (&slopes)[SLOTS]) const {
    const real log_sum = kind.activation == GL_SOFTMAX ? pixel.log_sum() : 0;
    EACH_SLOT(k) {
      const real y = pixel.y[k];
      const real share = kind.takes_lesser ? Formulas::lesser_slope(y, p[k]) : p[k];
      slopes[k] = Formulas::unless_zero(by_intersection[k], share) +
                  Formulas::unless_zero(by_actual[k][team.lane], kind.squared ? 2 * y : 1) +
                  Formulas::unless_zero(by_surprise[k][team.lane], log_sum - pixel.x[k]);
    }
  }

  /* These two turn derivatives by p into those by the logits, and add the surprise's. */
  __device__ __forceinline__ void through_softmax(gl_overlap_kind kind, Team team,
                                                  Pixel<real, SLOTS> &pixel, const real (&p)[SLOTS],
                                                  real (&slopes)[SLOTS]) const {
    real shift = 0, pull = 1;
    EACH_SLOT(k) shift = fma(p[k], slopes[k], shift);
    if (kind.dense) {
      EACH_SLOT(k)
      shift -= pixel.y[k] = Formulas::unless_zero(by_surprise[k][team.lane], pixel.y[k]);
      shift = team.combined<ADD>(shift);
    } else {
      pull = by_surprise[pixel.label >> team.log2][pixel.label & ((1 << team.log2) - 1)];
      shift = team.combined<ADD>(shift) - pull;
    }
    EACH_SLOT(k) slopes[k] = fma(p[k], slopes[k] - shift, -pull * pixel.y[k]);
  }

  __device__ __forceinline__ void through_sigmoids(Team team, const Pixel<real, SLOTS> &pixel,
                                                   real (&slopes)[SLOTS]) const {
    EACH_SLOT(k) {
      const real odds = Formulas::odds_of(pixel.x[k]);
      slopes[k] =
          Formulas::unless_zero(slopes[k], Formulas::sigmoid_slope(odds)) +
          Formulas::unless_zero(by_surprise[k][team.lane],
                                Formulas::binary_surprise_slope(pixel.x[k], odds, pixel.y[k]));
    }
  }
};

template <class real, int SLOTS>
GL_INLINE void write_pixel(const gl_overlaps &overlaps, gl_overlap_kind kind,
                           const LaneSlopes<real, SLOTS> &lane, const Strands &strands,
                           Strand by_input, Sheet sheet, Team team, uint32_t index, bool is_own) {
  using Formulas = OverlapFormulas<real>;
  Pixel<real, SLOTS> pixel(overlaps, kind, strands, team, index, is_own);
  real p[SLOTS], slopes[SLOTS];
  const auto store = [&](int map) {
    fill_except(slopes, pixel.kept, (real)0);
    if (is_own)
      (map == GL_BY_INPUT ? by_input : Strand(overlaps.maps[map], sheet, 0, team))
          .store(index, team.slots, slopes);
  };
  if (kind.activation == GL_SOFTMAX) {
    pixel.softmax(team, p);
  } else if (kind.activation == GL_SIGMOID) {
    EACH_SLOT(k) p[k] = Formulas::sigmoid_of(pixel.x[k], Formulas::odds_of(pixel.x[k]));
  } else {
    EACH_SLOT(k) p[k] = pixel.x[k];
  }
  if (kind.dense && overlaps.maps[GL_BY_TARGET].dtype != GPULOSS_ABSENT) {
    lane.by_y(kind, team, pixel, p, slopes);
    store(GL_BY_TARGET);
    if (overlaps.maps[GL_BY_INPUT].dtype == GPULOSS_ABSENT) return;
  }
  lane.by_p(kind, p, pixel.y, slopes);
  if (kind.activation == GL_SOFTMAX) lane.through_softmax(kind, team, pixel, p, slopes);
  if (kind.activation == GL_SIGMOID) lane.through_sigmoids(team, pixel, slopes);
  store(GL_BY_INPUT);
}

template <class real, int SLOTS>
__global__ void __launch_bounds__(GL_BLOCK, REAL_IS_FLOAT ? GL_OVERLAP_BLOCKS(SLOTS) : 1)
    write_overlap_gradients(const __grid_constant__ gl_overlaps overlaps,
                            const __grid_constant__ gl_plan totals) {
  __shared__ real first_table[SLOTS][WARP], second_table[SLOTS][WARP];
  const BlockSheets sheets(overlaps.launch, true);
  const Team team(overlaps);
  const int64_t group = overlaps.groups == 1 ? 0 : sheets.image;
  LaneSlopes<real, SLOTS> lane;
  lane.by_surprise = first_table, lane.by_actual = second_table;
  ask_for_sheet(overlaps, sheets.at(overlaps, sheets.count - 1));

  const auto fill = [&](auto &table, int sum) {
    fill_by_class(overlaps, table, [&](int column) {
      return gl_slope_by_sum(&overlaps, &totals, sum, group, column);
    });
  };
  fill(first_table, GL_INTERSECTION), fill(second_table, GL_PREDICTED);
  __syncthreads();
  EACH_SLOT(k) {
    lane.by_intersection[k] = first_table[k][team.lane];
    lane.by_predicted[k] = second_table[k][team.lane];
  }
  __syncthreads();
  fill(second_table, GL_ACTUAL);
  fill_by_class(overlaps, first_table, [&](int column) {
    return OverlapFormulas<double>::unless_zero(gl_slope_by_surprise(&overlaps, &totals, group),
                                                gl_class_weight(&overlaps, column));
  });

  for (int turn = sheets.count - 1; turn >= 0; turn--) {
    await_copies<0>();
    __syncthreads(); /* this sheet is there, and the last one's gradients have left */
    if (turn > 0) ask_for_sheet(overlaps, sheets.at(overlaps, turn - 1));
    const Sheet sheet = sheets.at(overlaps, turn);
    const Strands strands(overlaps, sheet, team);
    const Strand by_input(overlaps.maps[GL_BY_INPUT], sheet, 0, team);
    each_pixel<real>(
        overlaps.kind, sheet, team, [&](gl_overlap_kind kind, uint32_t index, bool is_own) {
          write_pixel(overlaps, kind, lane, strands, by_input, sheet, team, index, is_own);
        });
    __syncthreads();
    store_map(overlaps, overlaps.maps[GL_BY_INPUT], sheet);
    store_map(overlaps, overlaps.maps[GL_BY_TARGET], sheet);
  }
}

template <class real, int SLOTS>
struct WritesGradients {
  static const void *get() { return (const void *)write_overlap_gradients<real, SLOTS>; }
};

gpuloss_status gl_cuda_write_overlap_gradients(gl_overlaps *overlaps, gl_plan *totals,
                                               const gl_context *context) {
  gl_gpu gpu;
  GL_TRY(gl_current_gpu(context, &gpu));
  gl_launch_overlaps(overlaps, totals->wide, true, gpu.multiprocessors, gpu.shared_bytes);
  void *arguments[] = {overlaps, totals};
  return launch_over_sheets(overlap_kernel<WritesGradients>(overlaps->launch, totals->wide),
                            *overlaps, arguments, context);
}
