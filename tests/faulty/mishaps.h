// What the faulty server's device can be asked for.
#pragma once

namespace attnd::test {

inline constexpr float kScaleThatBreaks = 13;
inline constexpr float kScaleThatHangs = 17;
inline constexpr float kScaleThatSuspends = 19;  // The process, until it gets SIGCONT.
inline constexpr int kHeadsThatGiveZeros = 7;

}  // namespace attnd::test
