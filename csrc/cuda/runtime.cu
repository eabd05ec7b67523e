#include <algorithm>

#include "cuda/runtime.cuh"

enum { STREAM_SLOTS = 64 };

/* What the system takes of each block's shared memory. */
enum { RESERVED_SHARED_BYTES = 1024 };

/* Launches on one stream never overlap, so each stream that sums owns a slot for good. */
static __device__ gl_sum_slot stream_slots[STREAM_SLOTS];

struct gpu_record {
  std::atomic<int> multiprocessors, major_version, shared_bytes;
  std::atomic<gl_sum_slot *> slots;
  std::atomic<unsigned long long> owners[STREAM_SLOTS]; /* stream id + 1, or 0 while free */
};
static gpu_record gpus[GL_MAX_GPUS];

gpuloss_status gl_check_cuda(cudaError_t error, const gl_context *context) {
  if (error == cudaSuccess) return GPULOSS_OK;
  cudaGetLastError();
  const bool wrong_build =
      error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
      error == cudaErrorUnsupportedPtxVersion || error == cudaErrorInsufficientDriver;
  return gl_fail(context->report, wrong_build ? GPULOSS_NO_KERNEL_IMAGE : GPULOSS_CUDA_ERROR,
                 "CUDA error: %s", cudaGetErrorString(error));
}

static gpuloss_status read_attribute(cudaDeviceAttr attribute, int gpu, std::atomic<int> *cache,
                                     int *value, const gl_context *context) {
  if ((*value = *cache) != 0) return GPULOSS_OK;
  GL_TRY(gl_check_cuda(cudaDeviceGetAttribute(value, attribute, gpu), context));
  *cache = *value;
  return GPULOSS_OK;
}

/* A build for tests may plan as a small card of another compute capability would. */
static void imitate(gl_gpu *gpu) {
#ifdef GL_IMITATED
  const int kibibytes = GL_IMITATED < 80 ? 64 : GL_IMITATED == 80 ? 164 : 100;
  gpu->major_version = GL_IMITATED / 10;
  gpu->shared_bytes = std::min(gpu->shared_bytes, kibibytes * 1024);
  gpu->multiprocessors = std::min(gpu->multiprocessors, 40);
#endif
}

gpuloss_status gl_current_gpu(const gl_context *context, gl_gpu *gpu) {
  GL_TRY(gl_check_cuda(cudaGetDevice(&gpu->index), context));
  if (gpu->index >= GL_MAX_GPUS)
    return gl_fail(context->report, GPULOSS_UNSUPPORTED, "GPU %d is past the limit of %d GPUs",
                   gpu->index, GL_MAX_GPUS);
  gpu_record *record = &gpus[gpu->index];
  GL_TRY(read_attribute(cudaDevAttrMultiProcessorCount, gpu->index, &record->multiprocessors,
                        &gpu->multiprocessors, context));
  GL_TRY(read_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu->index,
                        &record->shared_bytes, &gpu->shared_bytes, context));
  GL_TRY(read_attribute(cudaDevAttrComputeCapabilityMajor, gpu->index, &record->major_version,
                        &gpu->major_version, context));
  imitate(gpu);
  return GPULOSS_OK;
}

gpuloss_status gl_most_staged_bytes(const void *kernel, gl_kernel_record *record, int blocks,
                                    gl_gpu gpu, const gl_context *context, int *bytes) {
  std::atomic<int> &own_bytes = record->own_bytes[gpu.index];
  if (own_bytes == 0) {
    cudaFuncAttributes attributes;
    GL_TRY(gl_check_cuda(cudaFuncGetAttributes(&attributes, kernel), context));
    own_bytes = attributes.ptxVersion < 80
                    ? gpu.shared_bytes
                    : (int)attributes.sharedSizeBytes + RESERVED_SHARED_BYTES;
  }
  *bytes = std::max(0, gpu.shared_bytes / blocks - own_bytes);
  return GPULOSS_OK;
}

/* Leaves `slot` alone if other streams own them all. */
static gpuloss_status claim_stream_slot(gpu_record *gpu, const gl_context *context,
                                        gl_sum_slot **slot) {
  unsigned long long id;
  GL_TRY(gl_check_cuda(cudaStreamGetId((cudaStream_t)context->stream, &id), context));
  gl_sum_slot *slots = gpu->slots;
  if (!slots) {
    GL_TRY(gl_check_cuda(cudaGetSymbolAddress((void **)&slots, stream_slots), context));
    gpu->slots = slots;
  }
  for (int i = 0; i < STREAM_SLOTS; i++) {
    unsigned long long owner = gpu->owners[i];
    if ((owner == 0 && gpu->owners[i].compare_exchange_strong(owner, id + 1)) || owner == id + 1) {
      *slot = slots + i;
      break;
    }
  }
  return GPULOSS_OK;
}

static gpuloss_status slot_in_workspace(size_t bytes, size_t zeros, const gl_context *context,
                                        gl_sum_slot **slot) {
  GL_TRY(gl_require_workspace(context, bytes));
  *slot = (gl_sum_slot *)context->workspace;
  return gl_check_cuda(cudaMemsetAsync(*slot, 0, zeros, (cudaStream_t)context->stream), context);
}

gpuloss_status gl_find_sum_slot(const gl_plan *plan, gl_gpu gpu, const gl_context *context,
                                gl_sum_slot **slot) {
  *slot = nullptr;
  if (plan->launch.parts > 1) {
    /* It asks for enough for any plan, since another takes over if this one cannot be launched. */
    const size_t most = GL_MOST_SHARING_BLOCKS * gpu.multiprocessors,
                 own = plan->launch.blocks * plan->launch.parts;
    return slot_in_workspace(sizeof(gl_sum_slot) + most * sizeof(gl_mailboxes),
                             sizeof(gl_sum_slot) + own * sizeof(gl_mailboxes), context, slot);
  }
  const bool sums = gl_has_totals(plan) || gl_summed_inputs(plan);
  if (!sums || plan->launch.blocks == 1) return GPULOSS_OK;
  const cudaStream_t stream = (cudaStream_t)context->stream;
  /* A graph captured on one stream may replay on any other, so it cannot use the stream's slot. */
  cudaStreamCaptureStatus capture;
  GL_TRY(gl_check_cuda(cudaStreamIsCapturing(stream, &capture), context));
  if (capture == cudaStreamCaptureStatusNone)
    GL_TRY(claim_stream_slot(&gpus[gpu.index], context, slot));
  if (*slot) return GPULOSS_OK;
  return slot_in_workspace(sizeof(gl_sum_slot), offsetof(gl_sum_slot, partials), context, slot);
}

gpuloss_status gl_launch_plan(const gl_variants *variants, gl_plan *plan, gl_sum_slot *slot,
                              const gl_context *context) {
  const void *narrow = plan->launch.plain ? variants->plain : variants->general;
  const void *kernel = plan->wide ? variants->wide : narrow;
  void *partial_columns = slot ? slot->partials : nullptr;
  if (gl_column_workspace_bytes(plan) > 0) partial_columns = (gl_sum_slot *)context->workspace + 1;
  void *arguments[] = {plan, &slot, &partial_columns};
  const gl_launch &launch = plan->launch;
  const size_t shared_bytes = launch.staged_bytes;
  /* Always the same value for a kernel, so that calls from several threads cannot undercut it. */
  if (shared_bytes > GL_GRANTED_SHARED_BYTES)
    GL_TRY(gl_check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              (int)launch.most_shared_bytes),
                         context));
  if (launch.parts == 1)
    return gl_launch_kernel(kernel, launch.blocks, launch.threads, arguments, shared_bytes,
                            context);
  const cudaError_t error =
      cudaLaunchCooperativeKernel(kernel, dim3(launch.blocks, launch.parts), GL_BLOCK, arguments,
                                  shared_bytes, (cudaStream_t)context->stream);
  const gpuloss_status status = gl_check_cuda(error, context);
  const bool refused =
      error == cudaErrorCooperativeLaunchTooLarge || error == cudaErrorNotSupported;
  return refused ? GPULOSS_UNSUPPORTED : status;
}

#ifndef __CUDA_ARCH__
#define DECLARE_LAUNCHER(name, ...) GL_LAUNCHER(name);
GL_FORMULAS(DECLARE_LAUNCHER)

static gpuloss_status launch_formula(gl_plan *plan, gl_pass pass, const gl_context *context) {
#define NAME_LAUNCHER(name, ...) gl_cuda_##name,
  static constexpr decltype(&launch_formula) launchers[] = {GL_FORMULAS(NAME_LAUNCHER)};
  return launchers[plan->formula](plan, pass, context);
}

static gpuloss_status engine(gl_plan *plan, bool backward, const gl_context *context) {
  return launch_formula(plan, backward ? GL_BACKWARD : GL_FORWARD, context);
}

static gpuloss_status step(gl_plan *plan, const gl_context *context) {
  if (gl_summed_inputs(plan)) {
    /* Asks now, while nothing has run, for all that a later backward pass may need. */
    const size_t columns = gl_column_workspace_bytes(plan);
    GL_TRY(gl_require_workspace(context, columns > 0 ? columns : GL_SUM_WORKSPACE_BYTES));
  }
  return launch_formula(plan, GL_STEP, context);
}

const gl_backend gl_cuda_backend = {engine, engine, gl_cuda_save_guess, step, &gl_cuda_pair_steps};
#endif
