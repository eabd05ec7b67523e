/* The second pass of an overlap loss.
 *
 * Each lane holds the slopes by its own classes' sums. A team activates a pixel again, and leaves
 * its gradient in shared memory, from where the block stores the sheet's. Sheets go last to first,
 * since the cache still holds the end of the first pass. */
#include "core/overlaps/ratios.h"
#include "cuda/overlaps/pixels.cuh"

/* A softmax stays in two factors, so that a confident pixel's 1 - p is not rounded twice. */
template <class Lane>
struct Probabilities {
  typename Lane::real powers[Lane::COUNT], shares[Lane::PIXELS];

  __device__ __forceinline__ auto operator[](int e) const {
    return powers[e] * shares[e / Lane::SLOTS];
  }
};

template <class Lane>
struct LaneSlopes {
  using real = typename Lane::real;
  using Formulas = OverlapFormulas<real>;
  using Table = typename Lane::Table;
  static constexpr int COUNT = Lane::COUNT, SLOTS = Lane::SLOTS, PIXELS = Lane::PIXELS;
  Lane lane;
  const Table &by_surprise, &by_actual;
  real by_intersection[SLOTS], by_predicted[SLOTS];

  /* The objective's derivative by each probability, through the sums. */
  __device__ __forceinline__ void by_p(gl_overlap_kind kind, const Probabilities<Lane> &p,
                                       const real (&y)[COUNT], real (&slopes)[COUNT]) const {
    EACH(e, COUNT) slopes[e] = y[e];
    if (kind.takes_lesser) {
      EACH(e, COUNT) slopes[e] = Formulas::lesser_slope(p[e], y[e]);
    }
    if (kind.dense) {
      EACH(e, COUNT) slopes[e] = by_intersection[e % SLOTS] == 0 ? 0 : slopes[e];
    }
    if (kind.squared) {
      EACH(e, COUNT)
        slopes[e] = fma(by_intersection[e % SLOTS], slopes[e],
                        Formulas::unless_zero(by_predicted[e % SLOTS], 2 * p[e]));
    } else {
      EACH(e, COUNT)
        slopes[e] = fma(by_intersection[e % SLOTS], slopes[e], by_predicted[e % SLOTS]);
    }
  }

  __device__ __forceinline__ void by_y(gl_overlap_kind kind, const Pixels<Lane> &pixels,
                                       const Probabilities<Lane> &p, real (&slopes)[COUNT]) const {
    EACH(e, COUNT) {
      const real y = pixels.y[e],
                 share = kind.takes_lesser ? Formulas::lesser_slope(y, p[e]) : p[e];
      const real log_sum = kind.activation == GL_SOFTMAX ? pixels.log_sum(e / SLOTS) : 0;
      slopes[e] = Formulas::unless_zero(by_intersection[e % SLOTS], share) +
                  Formulas::unless_zero(lane.of_element(by_actual, e), kind.squared ? 2 * y : 1) +
                  Formulas::unless_zero(lane.of_element(by_surprise, e), log_sum - pixels.x[e]);
    }
  }

  /* These two turn derivatives by p into those by the logits, and add the surprise's. */
  __device__ __forceinline__ void through_softmax(gl_overlap_kind kind, Pixels<Lane> &pixels,
                                                  const Probabilities<Lane> &p,
                                                  real (&slopes)[COUNT]) const {
    if (kind.dense) {
      EACH(e, COUNT)
        pixels.y[e] = Formulas::unless_zero(lane.of_element(by_surprise, e), pixels.y[e]);
    }
    EACH(j, PIXELS) {
      const real *y = pixels.y + j * SLOTS, *powers = p.powers + j * SLOTS, share = p.shares[j];
      const real pull = kind.dense ? share : share * lane.of_class(by_surprise, pixels.labels[j]);
      const real mass = kind.dense ? lane.template combined<ADD>(sum_of<SLOTS>(y)) : 1;
      real *own = slopes + j * SLOTS, shift = 0;
      EACH(k, SLOTS) shift = fma(powers[k], own[k], shift);
      shift = lane.template combined<ADD>(shift) * share;
      EACH(k, SLOTS)
        own[k] = fma(powers[k], fma(own[k], share, -shift * share),
                     pull * fma(-y[k], pixels.sums[j], powers[k] * mass));
    }
  }

  __device__ __forceinline__ void through_sigmoids(bool adds_surprise, const Pixels<Lane> &pixels,
                                                   const real (&p)[COUNT],
                                                   real (&slopes)[COUNT]) const {
    real q[COUNT];
    EACH(e, COUNT) {
      q[e] = Formulas::complement_of(pixels.x[e], p[e]);
      slopes[e] = Formulas::unless_zero(slopes[e], p[e] * q[e]);
    }
    if (!adds_surprise) return;
    EACH(e, COUNT)
      slopes[e] += lane.of_element(by_surprise, e) *
                   Formulas::binary_surprise_slope(p[e], q[e], pixels.y[e]);
  }

  template <class Store>
  __device__ __forceinline__ void write(const gl_overlaps &overlaps, gl_overlap_kind kind,
                                        Pixels<Lane> pixels, Store store) const {
    Probabilities<Lane> p;
    real slopes[COUNT];
    EACH(j, PIXELS) p.shares[j] = 1;
    if (kind.activation == GL_SOFTMAX) {
      pixels.exponentiate(lane, p.powers, p.shares);
    } else if (kind.activation == GL_SIGMOID) {
      EACH(e, COUNT)
        p.powers[e] = Formulas::sigmoid_of(pixels.x[e], Formulas::odds_of(pixels.x[e]));
    } else {
      EACH(e, COUNT) p.powers[e] = pixels.x[e];
    }
    if (kind.dense && overlaps.maps[GL_BY_TARGET].dtype != GPULOSS_ABSENT) {
      by_y(kind, pixels, p, slopes);
      fill_except(slopes, pixels.kept, (real)0);
      store(GL_BY_TARGET, slopes);
      if (overlaps.maps[GL_BY_INPUT].dtype == GPULOSS_ABSENT) return;
    }
    by_p(kind, p, pixels.y, slopes);
    if (kind.activation == GL_SOFTMAX) through_softmax(kind, pixels, p, slopes);
    if (kind.activation == GL_SIGMOID)
      through_sigmoids(overlaps.adds_surprise, pixels, p.powers, slopes);
    fill_except(slopes, pixels.kept, (real)0);
    store(GL_BY_INPUT, slopes);
  }
};

template <class real, int SLOTS>
__global__ void __launch_bounds__(GL_BLOCK, REAL_IS_FLOAT ? GL_OVERLAP_BLOCKS(SLOTS) : 1)
    write_overlap_gradients(const __grid_constant__ gl_overlaps overlaps,
                            const __grid_constant__ gl_plan totals) {
  using Own = Lane<real, SLOTS>;
  __shared__ typename Own::Table first_table, second_table;
  const BlockSheets sheets(overlaps.launch, true);
  const Own lane(overlaps);
  const int64_t group = overlaps.groups == 1 ? 0 : sheets.image;
  const auto fill = [&](auto &table, int sum) {
    lane.fill(table, overlaps.classes,
              [&](int column) { return gl_slope_by_sum(&overlaps, &totals, sum, group, column); });
  };
  LaneSlopes<Own> slopes = {lane, first_table, second_table};
  fill(first_table, GL_INTERSECTION), fill(second_table, GL_PREDICTED);
  __syncthreads();
  EACH(k, SLOTS) {
    slopes.by_intersection[k] = lane.of_element(first_table, k);
    slopes.by_predicted[k] = lane.of_element(second_table, k);
  }
  __syncthreads();
  fill(second_table, GL_ACTUAL);
  lane.fill(first_table, overlaps.classes, [&](int column) {
    return OverlapFormulas<double>::unless_zero(gl_slope_by_surprise(&overlaps, &totals, group),
                                                gl_class_weight(&overlaps, column));
  });

  const Inputs<Own> inputs(overlaps, sheets.image, lane);
  const Strand<Own> by_input(overlaps.maps[GL_BY_INPUT], sheets.image, lane);
  for (int turn = sheets.count; turn >= 0; turn--) {
    await_copies<0>();
    __syncthreads(); /* this sheet is there, and the last one's gradients have left */
    if (turn > 0) ask_for_sheet(overlaps, sheets.at(overlaps, turn - 1));
    if (turn == sheets.count) continue;
    const Sheet sheet = sheets.at(overlaps, turn);
    each_pixel(overlaps.kind, sheet, lane, [&](gl_overlap_kind kind, Own lane, auto at) {
      auto own = slopes;
      own.lane = lane;
      own.write(overlaps, kind, {overlaps, kind, inputs, lane, at}, [&](int map, auto &values) {
        if (map == GL_BY_INPUT) return by_input.store(at, lane, values);
        Strand<Own>(overlaps.maps[map], sheet.image, lane).store(at, lane, values);
      });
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
