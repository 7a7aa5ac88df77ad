// How a kernel's loop over an item's keys serves index lists too. It counts places, which without
// lists are the keys themselves.
#pragma once

#include <cstdint>

#include "kernels/gpu/kernels/launch.h"

namespace attnd::gpu {

// Leaves the item the places that hold a key. Those have passed the mask already.
ATTND_SHARED void NarrowToList(const Arguments& arguments, WorkItem& item, Sequence& sequence) {
  if (arguments.lists.keys == nullptr) return;
  item.keys = arguments.lists.PlacesOf(sequence, item);
  sequence.mask_keys = 0;
}

// The item must have places. Those past its last repeat that one.
ATTND_SHARED int32_t KeyAt(const Arguments& arguments, const Sequence& sequence,
                           const WorkItem& item, int32_t place) {
  if (place >= item.keys.end) place = item.keys.end - 1;
  return arguments.lists.keys == nullptr ? place : arguments.lists.KeysOf(sequence, item)[place];
}

}  // namespace attnd::gpu
