#pragma once

// Points an instruction's regions in main memory at tensors.

#include "backend/isa/compiler/select/step.h"

namespace sessile::isa {

/// Chooses layouts for the ports of one call, and the strides that go with them.
class MemoryPorts {
 public:
  /// `piece` is the variable that counts the call's pieces, or zero.
  MemoryPorts(const Market& market, const Usage& usage, Variant& variant, Expr piece)
      : market_(market), usage_(usage), variant_(variant), piece_(std::move(piece)) {}

  /// The access that needs the least of the host. With a guide, it is that one or nothing.
  std::optional<Access> read(size_t port, const Tile& tile, const Access* guide);
  /// The tile's element names the node to write, and is not looked through.
  std::optional<Access> write(size_t port, const Tile& tile, const Access* guide);
  /// Writes the tile into a larger node, in which its own starts at `origin`.
  std::optional<Access> write_within(size_t port, const Tile& tile, NodeId whole,
                                     const Coordinates& origin, const Access* guide);

 private:
  std::optional<Access> read_constant(size_t port, const Tile& tile, const Access* guide);
  std::optional<Access> attempt(size_t port, const Tile& tile, const Element& element,
                                Access access, const Access* guide);
  bool adopt(size_t port, const Whereabouts& whereabouts);
  bool is_aligned(size_t port, const Whereabouts& whereabouts, Values values,
                  const Variables& known) const;

  const Market& market_;
  const Usage& usage_;
  Variant& variant_;
  Expr piece_;
  /// The strides that earlier ports have settled.
  Variables settled_;
};

}  // namespace sessile::isa
