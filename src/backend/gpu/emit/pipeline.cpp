#include "backend/gpu/emit/pipeline.h"

namespace sessile::gpu {

using loop::Opcode;

Value Ring::tile(BlockBuilder& builder, const Expr& step) const {
  return builder.offset(start, builder.index(step % count * layout.elements()));
}

Ring take_ring(BlockBuilder& builder, const TileLayout& layout, int count) {
  return {layout, builder.take_shared(layout.type, layout.elements() * count, layout.alignment()),
          count};
}

Ring stage_once(BlockBuilder& builder, Stager stager, const Corner& corner) {
  const Ring ring = take_ring(builder, stager.layout(), 1);
  stager.reserve_registers();
  stager.begin(corner, ring.start);
  stager.end(ring.start);
  return ring;
}

Ring Pipeline::feed(Stager stager, CornerOfStep corner) {
  const Ring ring = take_ring(builder_, stager.layout(), tiling_.stages);
  feeds_.push_back({std::move(stager), std::move(corner), ring});
  return ring;
}

/// Stages a step if there is one. Even a step past the end is a group of copies, to keep count.
void Pipeline::stage(const Expr& step, const std::function<void()>& meanwhile) {
  const Guard exists{steps_ - 1 - step};
  const Expr known = builder_.variable_for(builder_.index(step), most_steps_);
  for (Feed& feed : feeds_) feed.stager.reserve_registers();
  builder_.where(exists, [&] {
    for (Feed& feed : feeds_)
      feed.stager.begin(feed.corner(known), feed.ring.tile(builder_, known));
  });
  builder_.emit(Opcode::commit_copies);
  meanwhile();
  builder_.where(exists, [&] {
    for (Feed& feed : feeds_) feed.stager.end(feed.ring.tile(builder_, known));
  });
}

void Pipeline::run(const std::function<void(const Expr&)>& compute, bool needs_registers) {
  const bool holds_all = is_nonnegative(tiling_.stages - most_steps_);
  const int ahead = holds_all ? tiling_.stages : tiling_.stages - 1;
  builder_.repeat(ahead, ahead, [&](const Expr& step) { stage(step, [] {}); });
  builder_.repeat(steps_, most_steps_, [&](const Expr& step) {
    builder_.emit(Opcode::await_copies, {}, ahead - 1);
    // After this, the step's tiles are whole, and nothing reads the ones that are written next.
    builder_.barrier();
    if (needs_registers) {
      stage(step + ahead, [] {});
      compute(step);
    } else {
      stage(step + ahead, [&] { compute(step); });
    }
  });
  // Without steps, nothing has waited for the tiles that were staged once.
  if (!is_nonnegative(steps_ - 1)) builder_.emit(Opcode::await_copies, {}, 0);
}

}  // namespace sessile::gpu
