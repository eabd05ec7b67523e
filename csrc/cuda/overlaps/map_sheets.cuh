/* Moves a sheet, which is some adjacent pixels with all their classes, between a map and shared
 * memory. It keeps its dtype there, and its lines move in aligned packets wherever they start. */
#ifndef GL_CUDA_OVERLAPS_MAP_SHEETS_CUH
#define GL_CUDA_OVERLAPS_MAP_SHEETS_CUH

#include "cuda/device/copies.cuh"
#include "cuda/device/tile.cuh"
#include "cuda/overlaps/overlaps.cuh"

struct Sheet {
  int64_t first; /* pixel */
  uint32_t image, pixels;
  uint32_t stage; /* where its inputs are, from the first stage's */
};

/* A block's sheets are `parts` apart, so the blocks together read long runs of each class. */
struct BlockSheets {
  uint32_t image, part;
  int count;

  __device__ __forceinline__ explicit BlockSheets(const gl_overlap_launch &launch, bool reversed) {
    const uint32_t block = reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    image = block / launch.parts, part = block % launch.parts;
    count = (int)((launch.sheets - part + launch.parts - 1) / launch.parts);
  }

  __device__ __forceinline__ Sheet at(const gl_overlaps &overlaps, int turn) const {
    const gl_overlap_launch &launch = overlaps.launch;
    const int64_t first = (part + (int64_t)turn * launch.parts) * launch.sheet_pixels;
    return {first, image, (uint32_t)min(overlaps.pixels - first, (int64_t)launch.sheet_pixels),
            turn % 2 * launch.stage_bytes};
  }
};

/* Of a map that has lines. */
GL_INLINE char *start_of(const gl_map &map, Sheet sheet) {
  return map.data + sheet.image * map.image_stride + sheet.first * map.pixel_strides[0];
}

GL_INLINE uint32_t phase_of(const char *address) { return (uintptr_t)address % GL_PACKET_BYTES; }

/* Where the first element of each of an image's sheets is, in the first stage. */
GL_INLINE uint32_t origin_of(const gl_map &map, uint32_t image) {
  return map.lines.offset + phase_of(map.data + image * map.image_stride);
}

template <bool STORES, class Element>
GL_INLINE void move_classes(const gl_map &map, char *pixel, uint32_t offset, int first, int step) {
#pragma unroll 4
  for (int column = first; column < map.classes; column += step) {
    Element *there = (Element *)(pixel + column * map.class_stride);
    Element &here = staged_at<Element>(offset + column * map.lines.class_step);
    if (STORES) *there = here;
    if (!STORES) here = __ldg(there);
  }
}

/* For any strides. Where a sheet has fewer pixels than the block threads, those share the classes.
 */
template <bool STORES>
static __device__ __noinline__ void move_elements(const gl_overlaps &overlaps, const gl_map &map,
                                                  Sheet sheet, uint32_t origin) {
  const uint32_t span = min(overlaps.launch.sheet_pixels, map.lines.movers);
  const int first = threadIdx.x / span, step = map.lines.movers / span;
  for (uint32_t pixel = threadIdx.x % span; pixel < sheet.pixels; pixel += span) {
    char *there = map.data + sheet.image * map.image_stride +
                  gl_pixel_offset(&overlaps, &map, sheet.first + pixel);
    const uint32_t offset = origin + pixel * map.lines.pixel_step;
    if (map.bytes == 1) move_classes<STORES, uint8_t>(map, there, offset, first, step);
    if (map.bytes == 2) move_classes<STORES, uint16_t>(map, there, offset, first, step);
    if (map.bytes == 4) move_classes<STORES, uint32_t>(map, there, offset, first, step);
    if (map.bytes == 8) move_classes<STORES, unsigned long long>(map, there, offset, first, step);
  }
}

struct SheetLines {
  char *start;
  uint32_t count;
  int length;

  __device__ __forceinline__ SheetLines(const gl_map &map, Sheet sheet)
      : start(start_of(map, sheet)),
        count(map.lines.count + sheet.pixels * map.lines.count_per_pixel),
        length(map.lines.length + sheet.pixels * map.lines.length_per_pixel) {}

  __device__ __forceinline__ bool are_whole_packets(const gl_map_lines &lines) const {
    return lines.aligned && length % GL_PACKET_BYTES == 0;
  }

  /* Calls `move` with a packet's address, its offset in shared memory, and its place in its line,
   * which is negative if it starts before that. */
  template <bool WHOLE_PACKETS, class Move>
  __device__ __forceinline__ void each_packet(const gl_map_lines &lines, uint32_t origin,
                                              Move move) const {
    const uint32_t thread = opaque(threadIdx.x);
    if (count == 1) {
#pragma unroll 2
      for (int place = thread * GL_PACKET_BYTES - phase_of(start); place < length;
           place += lines.movers * GL_PACKET_BYTES)
        move(start + place, origin + place, place);
      return;
    }
    const uint32_t first = thread >> lines.across_log2, turn = GL_BLOCK >> lines.across_log2;
#pragma unroll 1
    for (uint32_t packet = thread - (first << lines.across_log2); packet < lines.packets;
         packet += GL_BLOCK) {
      const int place = packet * GL_PACKET_BYTES;
      if (WHOLE_PACKETS && place >= length) return;
      char *there = start + first * lines.stride + place;
      uint32_t offset = origin + first * lines.pitch + place;
#pragma unroll 2
      for (uint32_t line = first; line < count; line += turn) {
        const int phase = WHOLE_PACKETS ? 0 : phase_of(there);
        if (WHOLE_PACKETS || place - phase < length)
          move(there - phase, offset - phase, place - phase);
        there += turn * lines.stride, offset += turn * lines.pitch;
      }
    }
  }
};

/* A line's first and last packets may hold more than the line, but nothing outside the map. */
GL_INLINE void ask_for_map(const gl_overlaps &overlaps, const gl_map &map, Sheet sheet) {
  if (threadIdx.x >= map.lines.movers) return; /* as for a map that is absent */
  const SheetLines lines(map, sheet);
  const uint32_t origin = origin_of(map, sheet.image) + sheet.stage;
  const auto copy = [](const char *there, uint32_t offset, int) {
    copy_packet<GL_PACKET_BYTES>(offset, there);
  };
  if (lines.are_whole_packets(map.lines)) return lines.each_packet<true>(map.lines, origin, copy);
  const char *last = lines.start + (lines.count - 1) * map.lines.stride + lines.length - 1;
  if (map.lines.packets == 0 || lines.start - phase_of(lines.start) < map.data ||
      last - phase_of(last) + GL_PACKET_BYTES > map.lines.end) {
    move_elements<false>(overlaps, map, sheet, origin);
  } else {
    lines.each_packet<false>(map.lines, origin, copy);
  }
}

GL_INLINE void ask_for_sheet(const gl_overlaps &overlaps, Sheet sheet) {
#pragma unroll
  for (int i = GL_INPUT; i <= GL_MASK; i++) ask_for_map(overlaps, overlaps.maps[i], sheet);
  end_copies();
}

GL_INLINE void store_map(const gl_overlaps &overlaps, const gl_map &map, Sheet sheet) {
  if (threadIdx.x >= map.lines.movers) return;
  const SheetLines lines(map, sheet);
  const uint32_t origin = origin_of(map, sheet.image);
  const auto store = [](char *there, uint32_t offset, int) {
    __stwb((uint4 *)there, staged_at<uint4>(offset));
  };
  if (lines.are_whole_packets(map.lines)) return lines.each_packet<true>(map.lines, origin, store);
  if (map.lines.packets == 0) return move_elements<true>(overlaps, map, sheet, origin);
  lines.each_packet<false>(map.lines, origin, [&](char *there, uint32_t offset, int place) {
    if (place >= 0 && place + GL_PACKET_BYTES <= lines.length) return store(there, offset, place);
    const int end = min(lines.length - place, (int)GL_PACKET_BYTES);
#pragma unroll 1
    for (int i = max(-place, 0); i < end; i += 2)
      __stwb((uint16_t *)(there + i), staged_at<uint16_t>(offset + i));
  });
}

#endif
