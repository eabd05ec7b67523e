/* The rowwise kernel for several passes: those of a divergence, and a step's. A row is copied into
 * shared memory once, that of a cluster of blocks if need be. Each pass sums over it there, and the
 * team merges those sums for the next. A step's last pass writes the gradient. The last pass also
 * refills each slot that it has read, from the next row.
 *
 * The last sums may leave their work in the row's place: transformed logits, or a formula's notes.
 *
 * Teams wait for each merge, so others must have work meanwhile. A thread therefore takes one
 * packet at a time, which leaves registers for many warps. Packets need no tests: a row's edges
 * and its class's element are kept apart. */
#ifndef GL_CUDA_ROWS_RESIDENT_ROWS_CUH
#define GL_CUDA_ROWS_RESIDENT_ROWS_CUH

#include "cuda/rows/clusters.cuh"
#include "cuda/rows/row_gradients.cuh"
#include "cuda/rows/slots.cuh"

/* One element of each input, which a thread keeps for all passes. */
template <class Formula>
struct Lone {
  static constexpr uint32_t NONE = ~0u;
  float x[Formula::INPUTS][1] = {};
  uint32_t column = NONE;

  __device__ __forceinline__ void load(const gl_plan &plan, uint32_t index, bool kept,
                                       uint32_t own) {
    column = own;
    if (kept) load_edge<Formula>(plan, row_at<true>(plan, opaque(index)), own, x);
  }

  /* A team's first warp has a lane for each. */
  __device__ __forceinline__ void load_own_edge(const gl_plan &plan, uint32_t index, bool kept) {
    if (!plan.launch.ragged || !in_first_warp(plan) || !records_rows() || index >= plan.rows)
      return;
    const Line<true> line(plan, opaque(index));
    const uint32_t lane = team_lane(plan), body = line.body(plan);
    if (lane < (uint32_t)plan.width - body)
      load(plan, index, kept, lane < line.head(plan) ? lane : body + lane);
  }

  __device__ __forceinline__ void write_gradients(const gl_plan &plan, uint32_t index,
                                                  const OpenRow<float> &row, float upstream) const {
    write_lone_gradients<Formula, true>(plan, row_at<true>(plan, opaque(index)), column, row,
                                        upstream, x);
  }
};

GL_INLINE auto places_from(uint32_t first, int64_t label) {
  return [=](int e) { return Place{first + e, (uint32_t)label - first == e}; };
}

/* The two loops are apart, or the sums would keep all that they share with the notes. */
template <class Pass, bool NOTES, int SIZE>
GL_INLINE void sum_slots(const gl_plan &plan, const Brief &row, bool refills, const Brief &next,
                         RunningSums<Pass, float, Pass::CANCELS> &sums) {
  constexpr int INPUTS = Pass::INPUTS;
  const uint32_t head = row.head, packets = row.staged_packets;
  const Refill<INPUTS> refill(refills ? next : row); /* the next is complete only after a barrier */
  RowState<float> &state = sums.row.state;
  Slot<INPUTS, SIZE> slot(plan);
#pragma unroll 1
  for (; slot.packet < packets; slot.advance(plan)) {
    float tiles[INPUTS][SIZE];
    slot.read(plan, tiles);
    if (!NOTES && refills) refill.copy(plan, slot);
    const auto places = places_from(head + slot.packet * SIZE, sums.row.label);
    if constexpr (Pass::TRANSFORMS) {
#pragma unroll
      for (int e = 0; e < SIZE; e++)
        tiles[0][e] = Pass::template transform<float>(tiles[0][e], places(e), &state);
      slot.replace(0, tiles[0]);
    }
    sums.add(tiles, WHOLE<SIZE>, places);
    if constexpr (NOTES) {
#pragma unroll
      for (int e = 0; e < SIZE; e++) {
        float x[INPUTS], notes[INPUTS];
        element_of<INPUTS>(tiles, e, x);
        Pass::template note<float>(plan.launch.noted_input, x, &state, notes);
#pragma unroll
        for (int i = 0; i < INPUTS; i++) tiles[i][e] = notes[i];
      }
#pragma unroll
      for (int i = 0; i < INPUTS; i++) slot.replace(i, tiles[i]);
    }
  }
  if (!NOTES && refills) refill.finish(plan, slot);
}

/* One pass of sums. Returns the term, which only the first warp has, and its saved numbers. */
template <class Pass, class Formula>
GL_INLINE double sum_resident_row(const gl_plan &plan, unsigned &merges, const Brief &brief,
                                  OpenRow<float> &row, const Lone<Formula> &edge, bool is_last,
                                  const Brief &next) {
  using Seen = typename Pass::Seen;
  RunningSums<Seen, float, Pass::CANCELS> sums; /* so few packets do not drift */
  sums.start(row);
  with_packet_size(plan, [&](auto size) {
    constexpr int SIZE = decltype(size)::value;
    if constexpr (Pass::NOTES) {
      if (plan.launch.notes) return sum_slots<Seen, true, SIZE>(plan, brief, false, next, sums);
    }
    sum_slots<Seen, false, SIZE>(plan, brief, is_last, next, sums);
  });
  if (edge.column != edge.NONE && row.kept) {
    const auto places = places_from(edge.column, row.label);
    Lone<Formula> seen = edge;
    seen.x[0][0] = Pass::template transform<float>(edge.x[0][0], places(0), &sums.row.state);
    sums.add(seen.x, 1, places);
  }
  /* This waits for the load: after the merge, another block may put a gradient in its place. */
  if (HAS_CLASS<Pass>) sums.row.state.picked = __shfl_sync(~0u, sums.row.state.picked, threadIdx.x);
  merge_team<GL_MAX_TEAM_LOG2>(plan, merges, sums);
  if (block_is_idle(plan, row.kept)) __syncthreads(); /* for the next brief, in the merge's place */
  if (gridDim.y > 1 && row.kept && in_first_warp(plan))
    merge_cluster(plan, merges - 1, !is_last, sums);
  return finish_row(plan, sums, row);
}

/* Calls visit(tiles, packet) for each slot of the row, and refills all that the next one takes. */
template <int INPUTS, int SIZE, int WIDENED, class Visit>
GL_INLINE void drain_slots(const gl_plan &plan, const Brief &row, const Brief &next, Visit visit) {
  const uint32_t packets = row.staged_packets;
  const Refill<INPUTS> refill(next);
  Slot<INPUTS, SIZE> slot(plan);
#pragma unroll 1
  for (; slot.packet < packets; slot.advance(plan)) {
    float tiles[INPUTS][SIZE];
    slot.template read<WIDENED>(plan, tiles);
    refill.copy(plan, slot);
    visit(tiles, slot.packet);
  }
  refill.finish(plan, slot);
}

template <class Formula, int SIZE>
GL_INLINE void recall_slots(const gl_plan &plan, const Brief &row, const RowState<float> &state,
                            float upstream, const Brief &next) {
  constexpr int INPUTS = Formula::INPUTS;
  const int input = plan.launch.noted_input;
  char *body = row.gradients[input];
  drain_slots<INPUTS, SIZE, INPUTS>(
      plan, row, next, [&](const float(*tiles)[SIZE], uint32_t packet) {
        float gradient[SIZE], notes[INPUTS];
#pragma unroll
        for (int e = 0; e < SIZE; e++) {
          element_of<INPUTS>(tiles, e, notes);
          gradient[e] = upstream * Formula::template recall<float>(input, notes, &state);
        }
        store_packet(plan.gradients[input], body, packet, gradient);
      });
}

template <class Formula, int SIZE>
GL_INLINE void differentiate_slots(const gl_plan &plan, const Brief &row,
                                   const RowState<float> &state, float upstream,
                                   const Brief &next) {
  constexpr int INPUTS = Formula::INPUTS, GRADIENTS = Formula::GRADIENTS;
  if constexpr (Formula::NOTES) {
    if (plan.launch.notes) return recall_slots<Formula, SIZE>(plan, row, state, upstream, next);
  }
  const uint32_t head = row.head;
  char *bodies[GRADIENTS];
  memcpy(bodies, row.gradients, sizeof bodies);
  drain_slots<INPUTS, SIZE, Formula::TRANSFORMS>(
      plan, row, next, [&](const float(*tiles)[SIZE], uint32_t packet) {
        float gradients[GRADIENTS][SIZE];
        const auto find = [&](int input, int e) {
          float x[INPUTS];
          element_of<INPUTS>(tiles, e, x);
          const Place at = {head + packet * SIZE + e, false};
          gradients[input][e] =
              upstream * Formula::Seen::template derivative<float>(input, x, at, &state);
        };
#pragma unroll
        for (int i = 0; Formula::LONG && i < GRADIENTS * SIZE; i++) {
          find(i % GRADIENTS, i / GRADIENTS);
          asm volatile("" : "+f"(gradients[i % GRADIENTS][i / GRADIENTS])); /* before any branch */
        }
#pragma unroll
        for (int input = 0; input < GRADIENTS; input++) {
          if (plan.gradients[input].dtype == GPULOSS_ABSENT) continue;
#pragma unroll
          for (int e = 0; !Formula::LONG && e < SIZE; e++) find(input, e);
          store_packet(plan.gradients[input], bodies[input], packet, gradients[input]);
        }
      });
}

template <int SIZE>
GL_INLINE void write_zeros(const gl_plan &plan, const Brief &row) {
  const float zeros[SIZE] = {};
#pragma unroll 1
  for (int i = 0; i < plan.input_count; i++) {
    const gl_operand &target = plan.gradients[i];
    if (target.dtype == GPULOSS_ABSENT) continue;
#pragma unroll 1
    for (Slot<1, SIZE> slot(plan); slot.packet < row.packets; slot.advance(plan))
      store_packet(target, row.gradients[i], slot.packet, zeros);
  }
}

/* The bound gives it the registers for all its ways to fill a multiprocessor. */
template <class Formula>
static __global__ __launch_bounds__(GL_RESIDENCES *GL_BLOCK,
                                    1) void rowwise_resident(const __grid_constant__ gl_plan plan,
                                                             gl_sum_slot *slot) {
  const bool is_step = Formula::PASSES == 1 || plan.launch.pass == GL_STEP;
  Total total = {0, 0};
  unsigned merges = 0;
  Briefs briefs;
  if (team_lane(plan) == 0) write_brief<Formula>(plan, team_index(plan), briefs.at(plan, 0));
  __syncthreads();
  with_packet_size(plan, [&](auto size) {
    Refill<Formula::INPUTS>(briefs.at(plan, 0))
        .finish(plan, Slot<Formula::INPUTS, decltype(size)::value>(plan));
  });
  const Upstream<Formula, float> upstream(plan, is_step);
  open_inbox(plan);
  FOR_EACH_ROW_OF_TEAM(true, plan, index) {
    const Brief &brief = briefs.at(plan, briefs.turn);
    Brief &next = briefs.at(plan, briefs.turn = briefs.next_turn());
    OpenRow<float> row = brief.open<Formula>(plan);
    const bool has_class = HAS_CLASS<Formula> && brief.label_thread == threadIdx.x;
    Lone<Formula> edge, labelled;
    edge.load_own_edge(plan, index, row.kept);
    if (HAS_CLASS<Formula> && (has_class || in_first_warp(plan)))
      labelled.load(plan, index, row.kept, brief.label);
    if (Formula::LABEL == GL_CLASS_OR_IGNORED) row.state.picked = labelled.x[0][0];
    if (team_lane(plan) == 0) write_brief<Formula>(plan, index + (uint32_t)team_count(plan), next);
    if (plan.launch.gathered && row.kept)
      gather_inputs<Formula::INPUTS>(plan, Line<true>(plan, opaque(index)));
    await_copies<0>();
    __syncwarp(); /* a team within a warp meets no barrier before it reads the next brief */
    if constexpr (Formula::PASSES > 1) {
      sum_resident_row<typename Formula::FirstPass>(plan, merges, brief, row, edge, false, next);
      share_saved<typename Formula::FirstPass>(plan, row.kept, row.state.saved);
    }
    const double term = sum_resident_row<Formula>(plan, merges, brief, row, edge, !is_step, next);
    if (team_lane(plan) == 0)
      record_row<Formula, true>(plan, index, row_at<true>(plan, opaque(index)), row, term, total);
    if (!is_step) continue;
    share_saved<Formula>(plan, row.kept, row.state.saved);
    upstream.balance(row.state);
    with_packet_size(plan, [&](auto size) {
      constexpr int SIZE = decltype(size)::value;
      differentiate_slots<Formula, SIZE>(plan, brief, row.state, upstream.factor, next);
      if (!row.kept) write_zeros<SIZE>(plan, brief);
    });
    if (edge.column != edge.NONE) edge.write_gradients(plan, index, row, upstream.factor);
    if (has_class)
      labelled.write_gradients(plan, index, row, upstream.factor); /* over its packet's */
  }
  finish_rows<GL_MAX_TEAM>(plan, slot, total);
}

/* Returns GPULOSS_UNSUPPORTED if the layout or the GPU does not allow it. */
template <class Formula>
static gpuloss_status launch_resident_rows(gl_plan plan, gl_pass pass, gl_gpu gpu,
                                           const gl_context *context) {
  const void *kernel = (const void *)rowwise_resident<Formula>;
  static gl_kernel_record record;
  gl_residence ways[GL_RESIDENCES];
  GL_TRY(gl_find_residences(kernel, &record, gpu, context, ways));
  if (!gl_launch_by_resident_row(&plan, pass, row_needs<Formula>(), gpu.multiprocessors, ways))
    return GPULOSS_UNSUPPORTED;
  return launch_plain_rows<Formula>(kernel, &plan, pass, gpu, context);
}

#endif
