// The areas of tensors that a kernel makes at an address.
//
// One that starts inside an argument must stay inside it. Of other memory, only the pages are known.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"

namespace pt::host {

inline Area* page_of(const char* at) {
  const size_t number = (size_t)at / page_bytes;
  Tensor& page = launch->other_pages[number];
  if (!page.pages) {
    const bool exists = !msync((void*)((size_t)at & -(size_t)sysconf(_SC_PAGESIZE)), 1, MS_ASYNC);
    (Area&)page = {(char*)(number * page_bytes), exists ? (i64)page_bytes : 0, Scope::global};
    page.name = text(exists ? "the memory at %#zx" : "the illegal address %#zx", number * page_bytes);
    page.history.resize(1);
    page.pages = page.history.data();
    page.first_page = number;
  }
  return &page;
}

#pragma GCC visibility push(default)

Area* indirect_area(const char* start, const char* at, int alignment) {
  MachineCall call;
  if ((size_t)start % alignment)
    fault(0, "misaligned access: %s uses a tensor that starts at %p, which is no multiple of %d; give T.make_tensor the "
          "`alignment` that its addresses have", me(), start, alignment);
  for (const char* inside : {start, at})
    if (find_tensor(inside, false) != &launch->tensors.back()) return find_tensor(inside, true);
  return page_of(at);
}

#pragma GCC visibility pop

}  // namespace pt::host
