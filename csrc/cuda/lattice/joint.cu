/* A strip of a joint network's hidden layer, with a warp for each row. On the way back a thread
 * sums one feature, over a frame's columns or over a column's frames. */
#include "cuda/lattice/lattice.cuh"

template <int DTYPE>
struct Constant {
  __device__ constexpr operator int() const { return DTYPE; }
};

/* Calls work(dtype), with a constant if `real` is float. A test of the dtype between two loads
 * would make the second wait for the first. */
template <class real, class Work>
GL_INLINE void with_constant(int dtype, Work work) {
  if constexpr (!REAL_IS_FLOAT) {
    work(dtype);
  } else if (dtype == GPULOSS_BFLOAT16) {
    work(Constant<GPULOSS_BFLOAT16>());
  } else if (dtype == GPULOSS_FLOAT16) {
    work(Constant<GPULOSS_FLOAT16>());
  } else {
    work(Constant<GPULOSS_FLOAT32>());
  }
}

template <class real>
GL_INLINE gl_joint_dtypes dtypes_with(const gl_joint &joint, int hidden) {
  return {joint.encoded.dtype, joint.predicted.dtype, hidden,
          REAL_IS_FLOAT ? GPULOSS_FLOAT32 : joint.logits.dtype};
}

template <class real>
static __global__ void __launch_bounds__(GL_BLOCK)
    join_strip(const __grid_constant__ gl_lattice lattice, const __grid_constant__ gl_joint joint,
               gl_rows rows) {
  with_constant<real>(joint.hidden.dtype, [&](auto hidden) {
    const auto join = [&](auto encoded, auto predicted) {
      const gl_joint_dtypes dtypes = {encoded, predicted, hidden,
                                      dtypes_with<real>(joint, hidden).by_hidden};
      FOR_EACH_ITEM(row, rows.count, WARP)
        Alignments<real>::join_row(&lattice, &joint, dtypes, rows, row, threadIdx.x % WARP, WARP);
    };
    if (REAL_IS_FLOAT && joint.encoded.dtype == joint.predicted.dtype) {
      with_constant<real>(joint.encoded.dtype, [&](auto both) { join(both, both); });
    } else {
      join(joint.encoded.dtype, joint.predicted.dtype);
    }
  });
}

/* The columns' sums are the longer ones, so they start first. */
template <class real>
static __global__ void __launch_bounds__(GL_BLOCK)
    unjoin_strip(const __grid_constant__ gl_lattice lattice, const __grid_constant__ gl_joint joint,
                 gl_rows rows, gl_joint_elements elements) {
  with_constant<real>(joint.hidden.dtype, [&](auto hidden) {
    const gl_joint_dtypes dtypes = dtypes_with<real>(joint, hidden);
    FOR_EACH_ITEM(element, elements.predicted + elements.encoded, 1) {
      if (element < elements.predicted) {
        Alignments<real>::unjoin_predicted(&lattice, &joint, dtypes, rows, element);
      } else {
        Alignments<real>::unjoin_encoded(&lattice, &joint, dtypes, rows,
                                         element - elements.predicted);
      }
    }
  });
}

template <class real>
static __global__ void __launch_bounds__(GL_BLOCK)
    sum_strip_rows(const __grid_constant__ gl_row_sums sums) {
  with_constant<real>(sums.from.dtype, [&](auto dtype) {
    FOR_EACH_ITEM(element, sums.to.sizes[0] * sums.to.sizes[1], 1)
      Alignments<real>::sum_rows_at(&sums, dtype, element);
  });
}

template <class real>
gpuloss_status LatticeSteps<real>::join(const gl_lattice *lattice, const gl_joint *joint,
                                        gl_rows rows, const gl_context *context) {
  return launch_over_items(join_strip<real>, rows.count * WARP, context, *lattice, *joint, rows);
}

template <class real>
gpuloss_status LatticeSteps<real>::unjoin(const gl_lattice *lattice, const gl_joint *joint,
                                          gl_rows rows, const gl_context *context) {
  const gl_joint_elements elements = gl_elements_to_unjoin(lattice, joint, rows);
  return launch_over_items(unjoin_strip<real>, elements.predicted + elements.encoded, context,
                           *lattice, *joint, rows, elements);
}

template <class real>
gpuloss_status LatticeSteps<real>::sum_rows(const gl_row_sums *sums, const gl_context *context) {
  return launch_over_items(sum_strip_rows<real>, sums->to.sizes[0] * sums->to.sizes[1], context,
                           *sums);
}
