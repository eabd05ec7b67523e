/* CUDA's steps for heads; head_steps.h says what each does. */
#ifndef GL_CUDA_PRODUCTS_HEAD_STEPS_CUH
#define GL_CUDA_PRODUCTS_HEAD_STEPS_CUH

#include "core/products/head_steps.h"
#include "cuda/device/sums.cuh"

gpuloss_status gl_cuda_list_tokens(const gl_listing *listing, const gl_context *context);
gpuloss_status gl_cuda_move_rows(const gl_move *move, const gl_context *context);
gpuloss_status gl_cuda_pick(const gl_picking *picking, const gl_context *context);

#endif
