#pragma once

#include "runtime/device.h"
#include "runtime/opencl/binary.h"

namespace sessile::runtime::opencl {

/// The binary's device, on which calls name these of its kernels by position.
std::shared_ptr<Device> open_device(const Binary& binary, std::vector<Kernel> kernels);

}  // namespace sessile::runtime::opencl
