/* Hopper's matrix instruction (wgmma). Four warps, a crew, add the product of 64 x 16 halves and
 * 16 x WIDTH halves, both in shared memory, to float32 sums in their registers.
 *
 * Each warp gets 16 rows. Lane l holds rows l / 4 and l / 4 + 8, and of every eight columns the two
 * from l % 4 * 2 on: sums[4 j + 2 h + i] is the row h, and the column i of the eight j. */
#ifndef GL_CUDA_DEVICE_TENSOR_CORES_CUH
#define GL_CUDA_DEVICE_TENSOR_CORES_CUH

#include <type_traits>

#include "cuda/device/tensor_copies.cuh"

enum { CREW = 128, CREW_ROWS = 64, INSTRUCTION_DEPTH = 16 };

/* Only machine code for "9.0a" has these instructions. */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && GL_TOOLKIT_HAS_CLUSTERS
#define GL_HAS_WGMMA 1

/* Describes boxes in shared memory. A factor's lines run along the depth, or else ACROSS it, and
 * its boxes of 64 lines then follow each other. Adding n moves on by 16 n bytes. */
template <bool ACROSS>
GL_INLINE uint64_t factor_at(const void *boxes) {
  constexpr uint64_t NEXT_BOX = ACROSS ? 64 * BOX_LINE_BYTES : 16, NEXT_EIGHT = 8 * BOX_LINE_BYTES;
  constexpr uint64_t SWIZZLED = 1;
  return (shared_address(boxes) & 0x3ffff) >> 4 | NEXT_BOX >> 4 << 16 | NEXT_EIGHT >> 4 << 32 |
         SWIZZLED << 62;
}

/* What to add for the next instruction along the depth. */
template <bool ACROSS>
constexpr int FACTOR_STEP = INSTRUCTION_DEPTH * (ACROSS ? BOX_LINE_BYTES : 2) >> 4;

/* Inline assembly has no arrays. */
/* clang-format off */
#define GL_NAMES_192 \
  "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21" \
  ", %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39" \
  ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57" \
  ", %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75" \
  ", %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93" \
  ", %94, %95, %96, %97"
#define GL_NAMES_224 GL_NAMES_192 \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112" \
  ", %113"
#define GL_NAMES_256 GL_NAMES_224 \
  ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128" \
  ", %129"
#define GL_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define GL_SIXTEEN(i) GL_FOUR(i), GL_FOUR(i + 4), GL_FOUR(i + 8), GL_FOUR(i + 12)
#define GL_SUMS_192 \
  GL_SIXTEEN(0), GL_SIXTEEN(16), GL_SIXTEEN(32), GL_SIXTEEN(48), GL_SIXTEEN(64), GL_SIXTEEN(80)
#define GL_SUMS_224 GL_SUMS_192, GL_SIXTEEN(96)
#define GL_SUMS_256 GL_SUMS_224, GL_SIXTEEN(112)
#define GL_WGMMA(width, types, layouts)                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32" types   \
               " {" GL_NAMES_##width "}, %0, %1, 1, 1, 1, " layouts ";"     \
               : "+l"(a), "+l"(b), GL_SUMS_##width                          \
               : "n"((int)A_ACROSS), "n"((int)B_ACROSS))
#define GL_WGMMA_OF(width, layouts)                                         \
  if constexpr (COUNT * 2 == width && std::is_same_v<Half, __half>)         \
    GL_WGMMA(width, ".f16.f16", layouts);                                   \
  if constexpr (COUNT * 2 == width && std::is_same_v<Half, __nv_bfloat16>)  \
    GL_WGMMA(width, ".bf16.bf16", layouts)
/* clang-format on */

/* Only starts the work. */
template <class Half, bool A_ACROSS, bool B_ACROSS, int COUNT>
GL_INLINE void multiply_add(float (&sums)[COUNT], uint64_t a, uint64_t b) {
  GL_WGMMA_OF(192, "%98, %99");
  GL_WGMMA_OF(224, "%114, %115");
  GL_WGMMA_OF(256, "%130, %131");
}

/* These two enclose a batch of instructions. */
GL_INLINE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GL_INLINE void close_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int UNFINISHED>
GL_INLINE void await_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
}

/* Keeps the compiler from moving other uses of the sums in among the instructions. */
template <int COUNT>
GL_INLINE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

/* A whole crew gives up registers, or takes those that another gave up. */
template <int REGISTERS>
GL_INLINE void shrink_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
GL_INLINE void grow_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

#endif
#endif
