#include <algorithm>

#include "cuda/device/runtime.cuh"

enum { STREAM_SLOTS = 64 };

/* What the system takes of each block's shared memory. */
enum { RESERVED_SHARED_BYTES = 1024 };

/* Launches on one stream never overlap, so each stream that sums owns a slot for good. */
static __device__ gl_sum_slot stream_slots[STREAM_SLOTS];

struct gpu_record {
  std::atomic<int> multiprocessors, major_version, shared_bytes;
  std::atomic<unsigned long long> owners[STREAM_SLOTS]; /* stream id + 1, or 0 while free */
  /* By owner: cudaDeviceReset frees the slots, but also ends every stream, and no id returns. */
  std::atomic<gl_sum_slot *> slots[STREAM_SLOTS];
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

gpuloss_status gl_most_staged_bytes(const void *kernel, gl_kernel_record *record, gl_gpu gpu,
                                    const gl_context *context, int *bytes) {
  std::atomic<int> &own_bytes = record->own_bytes[gpu.index];
  if (own_bytes == 0) {
    cudaFuncAttributes attributes;
    GL_TRY(gl_check_cuda(cudaFuncGetAttributes(&attributes, kernel), context));
    own_bytes = attributes.ptxVersion < 80
                    ? gpu.shared_bytes
                    : (int)attributes.sharedSizeBytes + RESERVED_SHARED_BYTES;
  }
  *bytes = gpu.shared_bytes - own_bytes;
  return GPULOSS_OK;
}

/* Always the same values for a kernel, so that calls from several threads cannot undercut them. */
static gpuloss_status raise_limits(const void *kernel, int shared_bytes, bool clustered,
                                   const gl_context *context) {
  GL_TRY(gl_check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      context));
  if (!clustered) return GPULOSS_OK;
  return gl_check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), context);
}

/* A launch in which each row's parts are a cluster. */
struct clustered_launch : cudaLaunchConfig_t {
  cudaLaunchAttribute size = {cudaLaunchAttributeClusterDimension};

  clustered_launch(dim3 blocks, unsigned threads, size_t shared_bytes, const gl_context *context)
      : cudaLaunchConfig_t{blocks, threads, shared_bytes, (cudaStream_t)context->stream, &size, 1} {
    size.val.clusterDim = {1, blocks.y, 1};
  }
};

static gpuloss_status find_largest_cluster(const void *kernel, const gl_residence &way,
                                           int most_bytes, const gl_context *context, int *blocks) {
  cudaFuncAttributes attributes;
  GL_TRY(gl_check_cuda(cudaFuncGetAttributes(&attributes, kernel), context));
  *blocks = 1;
  if (!GL_TOOLKIT_HAS_CLUSTERS || attributes.ptxVersion < 90) return GPULOSS_OK;
  GL_TRY(raise_limits(kernel, most_bytes, true, context));
  const cudaLaunchConfig_t any = {GL_LARGEST_CLUSTER, (unsigned)way.threads,
                                  (size_t)way.shared_bytes};
  GL_TRY(gl_check_cuda(cudaOccupancyMaxPotentialClusterSize(blocks, kernel, &any), context));
  *blocks = std::clamp<int>(*blocks, 1, GL_LARGEST_CLUSTER);
  return GPULOSS_OK;
}

gpuloss_status gl_find_residences(const void *kernel, gl_kernel_record *record, gl_gpu gpu,
                                  const gl_context *context, gl_residence *ways) {
  int most_bytes;
  GL_TRY(gl_most_staged_bytes(kernel, record, gpu, context, &most_bytes));
  for (int i = 0; i < GL_RESIDENCES; i++) {
    gl_residence &way = ways[i];
    way = {i + 1 < GL_RESIDENCES ? GL_BLOCK : GL_MAX_TEAM, GL_RESIDENCES - i};
    way.shared_bytes = std::max(0, gpu.shared_bytes / way.blocks - (gpu.shared_bytes - most_bytes));
    auto &known = record->clusters[gpu.index][i];
    int largest = known.largest;
    if (largest == 0) {
      GL_TRY(find_largest_cluster(kernel, way, most_bytes, context, &largest));
      for (int size = 2, count; size <= largest; size++) {
        const clustered_launch launch(dim3(1, size), way.threads, way.shared_bytes, context);
        GL_TRY(gl_check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, &launch), context));
        known.counts[size] = count;
      }
      known.largest = largest;
    }
    std::copy_n(known.counts, largest + 1, way.clusters);
  }
  return GPULOSS_OK;
}

/* Leaves `slot` alone if other streams own them all. */
static gpuloss_status claim_stream_slot(gpu_record *gpu, const gl_context *context,
                                        gl_sum_slot **slot) {
  unsigned long long id;
  GL_TRY(gl_check_cuda(cudaStreamGetId((cudaStream_t)context->stream, &id), context));
  for (int i = 0; i < STREAM_SLOTS; i++) {
    unsigned long long owner = gpu->owners[i];
    if (owner == 0 && gpu->owners[i].compare_exchange_strong(owner, id + 1)) owner = id + 1;
    if (owner != id + 1) continue;
    if ((*slot = gpu->slots[i])) break;
    GL_TRY(gl_check_cuda(cudaGetSymbolAddress((void **)slot, stream_slots), context));
    gpu->slots[i] = *slot += i;
    break;
  }
  return GPULOSS_OK;
}

gpuloss_status gl_find_sum_slot(const gl_plan *plan, gl_gpu gpu, const gl_context *context,
                                gl_sum_slot **slot) {
  *slot = nullptr;
  const bool sums = gl_has_totals(plan) || gl_summed_inputs(plan);
  if (!sums || plan->launch.blocks == 1) return GPULOSS_OK;
  const cudaStream_t stream = (cudaStream_t)context->stream;
  /* A graph captured on one stream may replay on any other, so it cannot use the stream's slot. */
  cudaStreamCaptureStatus capture;
  GL_TRY(gl_check_cuda(cudaStreamIsCapturing(stream, &capture), context));
  if (capture == cudaStreamCaptureStatusNone)
    GL_TRY(claim_stream_slot(&gpus[gpu.index], context, slot));
  if (*slot) return GPULOSS_OK;
  GL_TRY(gl_require_workspace(context, sizeof(gl_sum_slot)));
  *slot = (gl_sum_slot *)context->workspace;
  return gl_check_cuda(cudaMemsetAsync(*slot, 0, offsetof(gl_sum_slot, partials), stream), context);
}

gpuloss_status gl_launch_plan(const gl_variants *variants, gl_plan *plan, gl_sum_slot *slot,
                              const gl_context *context) {
  const void *narrow = plan->launch.plain ? variants->plain : variants->general;
  const void *kernel = plan->wide ? variants->wide : narrow;
  const gl_launch &launch = plan->launch;
  void *partial_sums = slot ? slot->partials : nullptr;
  if (launch.summed_parts > 0 || gl_column_workspace_bytes(plan) > 0)
    partial_sums = (gl_sum_slot *)context->workspace + 1;
  void *arguments[] = {plan, &slot, &partial_sums};
  const dim3 blocks(launch.blocks, launch.parts);
  const bool clustered = launch.parts > 1 && launch.staged_bytes > 0;
  if (clustered || launch.staged_bytes > GL_GRANTED_SHARED_BYTES)
    GL_TRY(raise_limits(kernel, (int)launch.most_shared_bytes, clustered, context));
  if (!clustered)
    return gl_launch_kernel(kernel, blocks, launch.threads, arguments, launch.staged_bytes,
                            context);
  const clustered_launch clusters(blocks, launch.threads, launch.staged_bytes + GL_INBOX_BYTES,
                                  context);
  const cudaError_t error = cudaLaunchKernelExC(&clusters, kernel, arguments);
  const gpuloss_status status = gl_check_cuda(error, context);
  return error == cudaErrorInvalidClusterSize ? GPULOSS_UNSUPPORTED : status;
}

gpuloss_status gl_launch_parts(const gl_variants *variants, gl_plan *plan, unsigned passes,
                               const gl_context *context) {
  GL_TRY(gl_require_workspace(context, gl_part_workspace_bytes(plan)));
  for (; plan->launch.summed_passes < passes; plan->launch.summed_passes++)
    GL_TRY(gl_launch_plan(variants, plan, nullptr, context));
  gl_launch_merge_of_parts(plan);
  return GPULOSS_OK;
}
