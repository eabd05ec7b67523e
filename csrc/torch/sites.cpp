#include "sites.h"

#include <atomic>

#include "eager.h"

namespace gpuloss {
namespace {

// Of gradients. On a GPU a remembered guess costs forward an allocation and a launch, and a smaller
// step waits for the host even if backward scales it.
constexpr size_t kFewestGpuBytes = size_t{32} << 20, kFewestHostBytes = size_t{64} << 10;
constexpr uint32_t kTurns = 16;

// Of all threads, since backward runs on its own.
std::atomic<uint32_t> next_turn;

}  // namespace

int64_t take_site(const Call &call, int64_t wanted) {
  size_t bytes = 0;
  bool on_gpu = false;
  for (size_t i = 0; i < call.tensors.size(); i++) {
    const at::Tensor &tensor = call.tensors[i];
    on_gpu |= tensor.is_cuda();
    if (!has_bit(wanted, i)) continue;
    if (tensor.scalar_type() == at::kHalf) return 0;  // backward scales those in any case
    bytes += tensor.nbytes();
  }
  // A checkpoint runs forward again, out of turn, and must save the same tensors.
  if (bytes < (on_gpu ? kFewestGpuBytes : kFewestHostBytes) || hooks_saved_tensors()) return 0;
  const uint32_t turn = next_turn.fetch_add(1, std::memory_order_relaxed) % kTurns;
  const size_t first = std::hash<std::string_view>()(call.name);
  return 1 + static_cast<int64_t>((first + turn) % GPULOSS_MAX_SITE);
}

void restart_turns() { next_turn.store(0, std::memory_order_relaxed); }

}  // namespace gpuloss
