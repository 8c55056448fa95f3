// The part of <type_traits> and <cstdint> that templates of device functions lean on. NVRTC has no standard library.
#pragma once
#include <prelude.cuh>

namespace std {

using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::intptr_t, ::uintptr_t;
using size_t = decltype(sizeof 0);

template <class T, T Value> struct integral_constant {
  using value_type = T;
  using type = integral_constant;
  static constexpr T value = Value;
  __device__ constexpr operator T() const { return Value; }
};
template <bool Value> using bool_constant = integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool Holds, class T = void> using enable_if_t = typename enable_if<Holds, T>::type;

template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool Holds, class A, class B> using conditional_t = typename conditional<Holds, A, B>::type;

#define PT_REMOVE(what, Pattern) \
  template <class T> struct remove_##what { using type = T; }; \
  template <class T> struct remove_##what<Pattern> { using type = T; }; \
  template <class T> using remove_##what##_t = typename remove_##what<T>::type;
PT_REMOVE(const, const T) PT_REMOVE(volatile, volatile T) PT_REMOVE(reference, T&) PT_REMOVE(pointer, T*)
#undef PT_REMOVE
template <class T> struct remove_reference<T&&> { using type = T; };
template <class T> struct remove_pointer<T* const> { using type = T; };
template <class T> struct remove_cv : remove_const<remove_volatile_t<T>> {};
template <class T> using remove_cv_t = typename remove_cv<T>::type;

template <class A, class B> constexpr bool is_same_v = pt::same<A, B>;
template <class A, class B> struct is_same : bool_constant<is_same_v<A, B>> {};
template <class T, class... Kinds> constexpr bool __is_among = (is_same_v<remove_cv_t<T>, Kinds> || ...);

#define PT_TRAIT(name, ...) \
  template <class T> constexpr bool is_##name##_v = __VA_ARGS__; \
  template <class T> struct is_##name : bool_constant<is_##name##_v<T>> {};
PT_TRAIT(pointer, !is_same_v<remove_pointer_t<T>, T>)
PT_TRAIT(floating_point, __is_among<T, float, double>)
PT_TRAIT(integral, pt::is_integer<remove_cv_t<T>> || __is_among<T, bool, char, long, unsigned long>)
PT_TRAIT(arithmetic, is_integral_v<T> || is_floating_point_v<T>)
PT_TRAIT(unsigned, conditional_t<is_integral_v<T>, T, int>(-1) > 0)
PT_TRAIT(signed, is_arithmetic_v<T> && !is_unsigned_v<T>)
#undef PT_TRAIT

}  // namespace std

namespace cuda {
namespace std = ::std;
}
