/* Chooses how CUDA threads cover the pixels and classes, and how a sheet lies in shared memory. */
#include "core/overlaps/overlaps.h"
#include "core/plan/launch.h"

enum {
  PIXEL_COST = 5,    /* what a lane spends on a pixel itself, in classes */
  MOST_TURNS = 8,    /* of a lane in a sheet */
  MOST_ADDENDS = 64, /* of a lane's sums, which are float32 */
  MORE_WAVES = 4,    /* of blocks, that may be added so that the last wave is full */
  RESERVED_BYTES = 1024,
  SHORTEST_LINE = 32, /* bytes of a class's pixels */
  FEWEST_PIXELS = 32  /* of a sheet, unless even a block on its own has no room for those */
};

static void choose_team(gl_overlaps *overlaps, bool wide) {
#define LISTED(slots) slots,
  static const int choices[] = {GL_OVERLAP_SLOTS(LISTED)};
  enum { CHOICES = sizeof choices / sizeof *choices };
  int least = INT32_MAX;
  for (int i = 0; i < CHOICES; i += wide ? CHOICES - 1 : 1) {
    int team_log2 = 0;
    while (choices[i] << team_log2 < overlaps->classes) team_log2++;
    const int cost = (choices[i] + PIXEL_COST + team_log2) << team_log2;
    if (team_log2 > (GL_OVERLAP_PIXELS(choices[i]) > 1 ? 0 : WARP_LOG2) || cost >= least) continue;
    least = cost;
    overlaps->launch.slots = choices[i];
    overlaps->launch.team_log2 = team_log2;
  }
}

/* Whether one stride, which is not negative, leads from each pixel to the next. */
static bool is_linear(const gl_overlaps *overlaps, const gl_map *map) {
  bool linear = map->image_stride >= 0 && map->class_stride >= 0 && map->pixel_strides[0] > 0;
  for (int axis = 1; axis < overlaps->pixel_axes; axis++)
    linear &=
        map->pixel_strides[axis] == map->pixel_strides[axis - 1] * overlaps->pixel_sizes[axis - 1];
  return linear;
}

/* Returns the bytes that the map's part of a sheet takes. An odd number of packets to a line, or of
 * elements to a pixel, spreads those over the banks. */
static uint32_t lay_lines(const gl_overlaps *overlaps, gl_map *map, uint32_t pixels) {
  const uint32_t bytes = (uint32_t)map->bytes, classes = (uint32_t)map->classes;
  const int64_t step = map->pixel_strides[0];
  const bool linear = is_linear(overlaps, map) && pixels * step % GL_PACKET_BYTES == 0;
  const bool classes_adjoin = linear && (classes == 1 || map->class_stride == bytes);
  gl_map_lines lines = {.class_step = bytes, .pixel_step = classes * bytes};
  if (classes_adjoin && step == lines.pixel_step && step % GL_PACKET_BYTES != 0) {
    lines.count = 1;
    lines.length_per_pixel = lines.pixel_step;
  } else if (classes_adjoin && classes > 1) {
    lines.count_per_pixel = 1;
    lines.length = classes * bytes;
    lines.stride = step;
  } else if (linear && step == bytes && pixels * bytes >= SHORTEST_LINE) {
    lines.count = classes;
    lines.length_per_pixel = lines.pixel_step = bytes;
    lines.stride = map->class_stride;
  } else {
    map->lines = (gl_map_lines){
        .class_step = bytes, .pixel_step = (classes | 1) * bytes, .movers = GL_BLOCK};
    return pixels * map->lines.pixel_step;
  }
  const uint32_t length = lines.length + pixels * lines.length_per_pixel;
  const int64_t phases = (int64_t)(uintptr_t)map->data | map->image_stride | lines.stride;
  lines.aligned = (phases | length) % GL_PACKET_BYTES == 0;
  lines.packets = (uint32_t)divide_up(length, GL_PACKET_BYTES) + !lines.aligned;
  while (lines.across_log2 < GL_BLOCK_LOG2 && 1U << lines.across_log2 < lines.packets)
    lines.across_log2++;
  lines.pitch = (lines.packets | 1) * GL_PACKET_BYTES + (uint32_t)(lines.stride % GL_PACKET_BYTES);
  if (lines.count_per_pixel) lines.pixel_step = lines.pitch;
  if (lines.count > 1) lines.class_step = lines.pitch;
  lines.end = map->data + (overlaps->images - 1) * map->image_stride +
              (classes - 1) * map->class_stride + (overlaps->pixels - 1) * step + bytes;
  lines.movers = lines.count == 1 && lines.packets <= 8 << WARP_LOG2 ? 1 << WARP_LOG2 : GL_BLOCK;
  map->lines = lines;
  return (lines.count + pixels * lines.count_per_pixel) * lines.pitch;
}

/* The gradients' parts come first, and then two stages of the others. */
static void lay_sheet(gl_overlaps *overlaps, bool backward, uint32_t pixels) {
  gl_overlap_launch *launch = &overlaps->launch;
  uint32_t offset = 0, gradient_bytes = 0;
  for (int i = backward ? GL_MAPS - 1 : GL_MASK; i >= 0; i--) {
    gl_map *map = &overlaps->maps[i];
    if (i == GL_MASK) gradient_bytes = offset;
    if (map->dtype == GPULOSS_ABSENT) continue;
    const uint32_t bytes = lay_lines(overlaps, map, pixels);
    map->lines.offset = offset;
    offset += (uint32_t)gl_round_up(bytes + GL_PACKET_BYTES, GL_PACKET_BYTES);
  }
  launch->sheet_pixels = pixels;
  launch->sheets = divide_up(overlaps->pixels, pixels);
  launch->stage_bytes = offset - gradient_bytes;
  launch->shared_bytes = (uint32_t)larger(offset + launch->stage_bytes, GL_OVERLAP_EXCHANGE_BYTES);
}

static int64_t blocks_that_fit(const gl_overlap_launch *launch, int shared_bytes) {
  return shared_bytes / (launch->shared_bytes + (shared_bytes - launch->most_shared_bytes));
}

/* Of each image: at least `least`, in the fewest waves of blocks that are nearly full. */
static int64_t parts_in_waves(int64_t images, int64_t least, int64_t wave) {
  const int64_t fewest = divide_up(images * larger(least, 1), wave);
  int64_t waves = fewest;
  while (waves < fewest + MORE_WAVES && 10 * (waves * wave % images) > waves * wave) waves++;
  return waves * wave / images;
}

void gl_launch_overlaps(gl_overlaps *overlaps, bool wide, bool backward, int multiprocessors,
                        int shared_bytes) {
  gl_overlap_launch *launch = &overlaps->launch;
  choose_team(overlaps, wide);
  /* The system takes some, and a kernel has two numbers for each slot of a warp. */
  launch->most_shared_bytes =
      (uint32_t)(shared_bytes - RESERVED_BYTES - (2 * launch->slots << WARP_LOG2) * (wide ? 8 : 4));
  const int64_t at_once =
      (wide ? 1 : GL_OVERLAP_PIXELS(launch->slots)) * GL_BLOCK >> launch->team_log2;
  const int64_t images = larger(overlaps->images, 1),
                each = wide ? 1 : GL_OVERLAP_BLOCKS(launch->slots);
  int64_t pixels = at_once * MOST_TURNS;
  while (pixels > at_once && (pixels / 2 >= overlaps->pixels ||
                              images * overlaps->pixels < pixels * each * multiprocessors))
    pixels /= 2;
  for (;; pixels /= 2) {
    lay_sheet(overlaps, backward, (uint32_t)pixels);
    const bool is_least = pixels <= larger(at_once, FEWEST_PIXELS);
    if (blocks_that_fit(launch, shared_bytes) >= (is_least ? 1 : each) || pixels == 1) break;
  }
  const int64_t wave =
      larger(1, smaller(each, blocks_that_fit(launch, shared_bytes)) * multiprocessors);
  const int64_t most_sheets = backward ? INT32_MAX - 1 : MOST_ADDENDS / divide_up(pixels, at_once);
  const int64_t parts = parts_in_waves(images, divide_up(launch->sheets, most_sheets), wave);
  launch->parts = (uint32_t)larger(1, smaller(parts, launch->sheets));
}
