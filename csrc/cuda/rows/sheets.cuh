/* Moves a sheet, which is many short rows, between memory and a buffer in shared memory.
 *
 * Each operand's part is some lines of adjacent bytes: a line for each row, one for each class, or
 * one for the whole sheet. They keep their dtype and their place within 16 bytes, so lines at any
 * address move in aligned packets. */
#ifndef GL_CUDA_ROWS_SHEETS_CUH
#define GL_CUDA_ROWS_SHEETS_CUH

#include "cuda/device/copies.cuh"
#include "cuda/rows/rows.cuh"

struct Sheet {
  gl_row first;
  uint32_t rows, buffer;

  /* A sheet lies along the first row axis. */
  __device__ __forceinline__ Sheet(const gl_plan &plan, uint32_t index, uint32_t buffer)
      : buffer(buffer) {
    const gl_sheets &sheets = plan.launch.sheets;
    const uint32_t outer = plan.row_dims > 1 ? index / sheets.per_axis : 0;
    const uint32_t inner = (index - outer * sheets.per_axis) * sheets.rows;
    first = {inner, outer};
    rows = min(sheets.rows, sheets.axis - inner);
  }

  /* Where its first row starts in the buffer. */
  __device__ __forceinline__ uint32_t offset(const gl_operand &operand,
                                             const gl_sheet_part &part) const {
    const uint32_t index = (uint32_t)first.inner * (uint32_t)operand.row_strides[0] +
                           (uint32_t)first.outer * (uint32_t)operand.row_strides[1];
    const uint32_t address = (uint32_t)(uintptr_t)operand.data + index * operand.bytes;
    return buffer + part.offset + address % GL_PACKET_BYTES;
  }

  /* Calls move(offset, address, before, until) for this thread's packets. Of those bytes, the line
   * has the ones from `before` up to `until`, and either may lie outside the packet. */
  template <class Move>
  __device__ __forceinline__ void for_each_packet(const gl_plan &plan, const gl_operand &operand,
                                                  const gl_sheet_part &part, Move move) const {
    char *address = (char *)operand.data + offset_of<true>(plan, operand, first) * operand.bytes;
    if (part.movers > 0 && rows == plan.launch.sheets.rows) {
      if (threadIdx.x >= part.movers) return;
      const uint32_t line = __umulhi(2 * threadIdx.x, part.inverse_packets);
      const uint32_t at = (threadIdx.x - line * part.packets) * GL_PACKET_BYTES;
      const uint32_t start = buffer + part.offset, end = start + part.lines * part.pitch;
      address += (uint64_t)line * part.line_stride + at;
#pragma unroll 1
      for (uint32_t own = start + line * part.pitch + at; own < end;
           own += part.turn_pitch, address += part.turn_stride)
        move(own, address, 0, GL_PACKET_BYTES);
      return;
    }
    const uint32_t start = offset(operand, part);
    const uint32_t count = (part.has_line_per_row ? rows : part.lines) * part.packets;
    const int length = (int)(part.length + (rows - 1) * part.growth);
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < count; index += GL_BLOCK) {
      const uint32_t line = __umulhi(2 * index, part.inverse_packets),
                     own = start + line * part.pitch;
      const int at = (int)((index - line * part.packets) * GL_PACKET_BYTES - own % GL_PACKET_BYTES);
      move(own + at, address + (uint64_t)line * part.line_stride + at, -at, length - at);
    }
  }

  /* A line's first packet may start before it, in the same allocation. */
  __device__ __forceinline__ void fetch(const gl_plan &plan, const gl_operand &operand,
                                        const gl_sheet_part &part) const {
    for_each_packet(plan, operand, part, [&](uint32_t offset, const char *from, int, int until) {
      if (until >= GL_PACKET_BYTES) {
        copy_packet<GL_PACKET_BYTES>(offset, from);
      } else if (until > 0) {
        copy_short_packet<GL_PACKET_BYTES>(offset, from, until, part.end);
      }
    });
  }

  __device__ __forceinline__ void store(const gl_plan &plan, const gl_operand &operand,
                                        const gl_sheet_part &part) const {
    if (operand.dtype == GPULOSS_ABSENT) return;
    for_each_packet(plan, operand, part, [](uint32_t offset, char *to, int before, int until) {
      if (before <= 0 && until >= GL_PACKET_BYTES)
        return __stwb((uint4 *)to, staged_at<uint4>(offset));
#pragma unroll 1
      for (int i = max(before, 0); i < min(until, (int)GL_PACKET_BYTES); i += 2)
        *(uint16_t *)(to + i) = staged_at<uint16_t>(offset + i);
    });
  }
};

#endif
