// The CPU's micro-kernels in SVE. They take the vector length from the processor, and are shaped
// for A64FX: 32 registers of 512 bits, and two pipes whose multiply-add has a latency of 9 cycles,
// so that a product needs 18 independent sums to keep them busy.
//
// All of this is built for SVE, so call it only where SveBits() is not 0. The functions are those
// of cpu::MicroKernels.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd/micro_kernels.h"

namespace attnd::a64fx::sve {

int VectorBits();
cpu::MicroKernels Table();

void Widen(DType type, const void* from, int count, float* to);
void Dequantize(DType type, const void* from, int count, float scale, float* to);
void Narrow(DType type, const float* from, int count, void* to);
void Quantize(DType type, const float* from, int count, float scale, void* to);

void Modify(const cpu::Panel& panel, int32_t first_key, int count, float softcap);
void Hide(const cpu::Panel& panel, int32_t first_key, int count);
void Softmax(const cpu::Panel& panel, int count);
void AddRectified(cpu::FloatRows products, const float* weights, float* totals);

// Prefill's register tile is kStrip lines of kPanelVectors.
inline constexpr int kStrip = 8;
inline constexpr int kPanelVectors = 3;
void Score(const cpu::Panel& panel, cpu::FloatRows keys, float scale);
void Accumulate(const cpu::Panel& panel, cpu::FloatRows values);

void ScoreStored(const cpu::Panel& panel, cpu::StoredRows keys, float scale, cpu::Upcoming& ahead);
void AccumulateStored(const cpu::Panel& panel, cpu::StoredRows values, cpu::Upcoming& ahead);
void ScaleKeys(const cpu::Panel& panel, const float* factors, int count);
void ListPieces(const char* const* rows, int count, int row_pieces, const char** pieces);

cpu::ProductKernels ProductTable();

}  // namespace attnd::a64fx::sve
