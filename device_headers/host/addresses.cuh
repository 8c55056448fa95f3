// The CPU twin of ../addresses.cuh.
#pragma once
#include <primitives.cuh>

namespace pt {
namespace host {

#pragma GCC visibility push(default)
// What an access at `at` may reach, through a tensor that starts at `start`.
Area* indirect_area(const char* start, const char* at, int alignment);
#pragma GCC visibility pop

// Its area is found with each access, since one that makes none may have any address.
template <class T, int Alignment> struct Indirect {
  char* start;
  ptr<T> operator+(Index i) const {
    char* const at = start + i.value * (i64)sizeof(T);
    return {indirect_area(start, at, Alignment), at};
  }
  Element<T> operator[](Index i) const {
    const ptr<T> element = *this + i;
    return {element.area, element.at};
  }
};

}  // namespace host

template <class T, int Alignment> PT_DEVICE host::Indirect<T, Alignment> at(i64 address) { return {(char*)address}; }

}  // namespace pt
