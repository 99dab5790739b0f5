//! Interprets fused expressions over chunks of elements, with one vectorized loop per instruction.

use std::ops::Range;

use bytemuck::Pod;
use fearless_simd::dispatch;

use super::CpuKernelContext;
use super::arena::ScratchBuffer;
use crate::graph::{Axis, BinaryOp, Shape};
use crate::plan::{FusedExpr, Instruction, PlanStep, StoredTensor};

/// Elements per chunk: enough to amortize the interpreter's overhead, and few enough for L1 cache.
const CHUNK_LENGTH: usize = 1024;

/// The storage type of a value: `f32`, or `u16` for bfloat16.
pub trait StorageElement: Pod + Send + Sync {
    const IS_HALF: bool;
    fn to_f32(self) -> f32;
    fn from_f32(value: f32) -> Self;
}

impl StorageElement for f32 {
    const IS_HALF: bool = false;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        value
    }
}

// Unlike `half::bf16`, this has no branch for NaN, and so vectorizes to a few instructions.
impl StorageElement for u16 {
    const IS_HALF: bool = true;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }

    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        (value.to_bits().saturating_add(0x8000) >> 16) as u16
    }
}

#[inline(always)]
fn convert_elements<Source: StorageElement, Target: StorageElement>(
    values: &[Source],
    output: &mut [Target],
) {
    output
        .iter_mut()
        .zip(values)
        .for_each(|(element, value)| *element = Target::from_f32(value.to_f32()));
}

/// Applies the epilogue of `step` to `kernel_output`, which covers `voxels`, and stores the
/// results.
///
/// Concurrent calls must have disjoint `voxels`.
pub fn apply_epilogue(
    context: CpuKernelContext,
    step: &PlanStep,
    voxels: Range<usize>,
    kernel_output: &[f32],
) {
    let start = voxels.start * step.shape().channel_count;
    let arena = context.arena;
    dispatch!(context.simd_level, _ => evaluate_fused_expr(
        context,
        &step.epilogue,
        voxels,
        kernel_output,
        #[inline(always)]
        |result_index, offset, chunk| {
            let stored = step.outputs[result_index];
            let elements = start + offset..start + offset + chunk.len();
            // SAFETY: no other task accesses these voxels, and the planner lets a step write only
            // buffers that its kernel does not read. The epilogue has already copied its operands.
            unsafe {
                match stored.is_half {
                    true => convert_elements(chunk, arena.get_slice_mut::<u16>(stored, elements)),
                    false => convert_elements(chunk, arena.get_slice_mut::<f32>(stored, elements)),
                }
            }
        }
    ));
}

/// Evaluates the kernel input `source` at `voxels` into `output`.
pub fn load_voxels<E: StorageElement>(
    context: CpuKernelContext,
    source: &FusedExpr,
    voxels: Range<usize>,
    output: &mut [E],
) {
    let channel_count = source.shape.channel_count;
    match source.as_stored() {
        Some(stored) if stored.is_half == E::IS_HALF => {
            let elements = voxels.start * channel_count..voxels.end * channel_count;
            output.copy_from_slice(context.arena.get_slice(stored, elements));
        }
        _ => dispatch!(context.simd_level, _ => evaluate_fused_expr(context, source, voxels, &[],
            #[inline(always)]
            |_, offset, chunk| convert_elements(chunk, &mut output[offset..])
        )),
    }
}

/// Evaluates `fused_expr` at `voxels`. For each chunk and result, calls `consume_chunk` with the
/// result index, the element offset from the start of `voxels`, and the values.
#[inline(always)]
pub fn evaluate_fused_expr(
    context: CpuKernelContext,
    fused_expr: &FusedExpr,
    voxels: Range<usize>,
    kernel_output: &[f32],
    mut consume_chunk: impl FnMut(usize, usize, &[f32]),
) {
    let shape = fused_expr.shape;
    let voxels_per_chunk = CHUNK_LENGTH.div_ceil(shape.channel_count);
    let pitch = (voxels_per_chunk * shape.channel_count).next_multiple_of(16) + 16;
    let mut registers = ScratchBuffer::<f32>::from_pool(fused_expr.instructions.len() * pitch);
    for first_voxel in voxels.clone().step_by(voxels_per_chunk) {
        let offset = (first_voxel - voxels.start) * shape.channel_count;
        let length = voxels_per_chunk.min(voxels.end - first_voxel) * shape.channel_count;
        let kernel_output = kernel_output.get(offset..offset + length).unwrap_or_default();
        for (index, instruction) in fused_expr.instructions.iter().enumerate() {
            let (earlier_registers, output) = registers.split_at_mut(index * pitch);
            let output = &mut output[..length];
            let get_register = |register: usize| match fused_expr.instructions[register] {
                Instruction::KernelOutput => kernel_output,
                _ => &earlier_registers[register * pitch..][..length],
            };
            match *instruction {
                Instruction::KernelOutput => {}
                Instruction::Constant(constant) => output.fill(constant),
                Instruction::Operand(operand) => match fused_expr.operands[operand] {
                    stored if stored.is_half => {
                        read_broadcast_tensor::<u16>(context, stored, shape, first_voxel, output)
                    }
                    stored => {
                        read_broadcast_tensor::<f32>(context, stored, shape, first_voxel, output)
                    }
                },
                Instruction::Coordinate(axis) => fill_coordinates(axis, shape, first_voxel, output),
                Instruction::Unary(op, argument) => {
                    output
                        .iter_mut()
                        .zip(get_register(argument))
                        .for_each(|(element, &input)| *element = op.apply(input));
                }
                Instruction::Binary(op, left, right) => {
                    apply_binary_op(op, get_register(left), get_register(right), output)
                }
            }
        }
        for (result_index, &register) in fused_expr.result_indices.iter().enumerate() {
            let is_kernel_output = fused_expr.instructions[register] == Instruction::KernelOutput;
            consume_chunk(
                result_index,
                offset,
                if is_kernel_output {
                    kernel_output
                } else {
                    &registers[register * pitch..][..length]
                },
            );
        }
    }
}

#[inline(always)]
fn apply_binary_op(op: BinaryOp, left: &[f32], right: &[f32], output: &mut [f32]) {
    // Matching outside the loop gives each operator its own branch-free loop.
    macro_rules! dispatch_binary_op {
        ($($name:ident)*) => {
            match op {$(BinaryOp::$name => {
                for ((element, &left), &right) in output.iter_mut().zip(left).zip(right) {
                    *element = BinaryOp::$name.apply(left, right);
                }
            })*}
        };
    }
    dispatch_binary_op!(Add Sub Mul Div Min Max Gate Poisson);
}

/// Fills `output` with each element's coordinate along `axis`, starting at `first_voxel`.
fn fill_coordinates(axis: Axis, shape: Shape, first_voxel: usize, output: &mut [f32]) {
    let extents = shape.extents();
    let stride: usize = extents[..axis as usize].iter().product();
    for (coordinate, element_index) in output.iter_mut().zip(first_voxel * shape.channel_count..) {
        *coordinate = (element_index / stride % extents[axis as usize]) as f32;
    }
}

/// Reads `stored`, broadcast to `shape`, into `output`, starting at `first_voxel`.
#[inline(always)]
fn read_broadcast_tensor<E: StorageElement>(
    context: CpuKernelContext,
    stored: StoredTensor,
    shape: Shape,
    first_voxel: usize,
    output: &mut [f32],
) {
    let (channel_count, width, source_shape) =
        (shape.channel_count, shape.grid.width, stored.shape);
    if source_shape == shape {
        let start = first_voxel * channel_count;
        return convert_elements(
            context.arena.get_slice::<E>(stored, start..start + output.len()),
            output,
        );
    }
    let [channel_factor, x_factor, y_factor, z_factor, batch_factor] =
        source_shape.compute_repeat_factors(shape);
    let source_row_length = source_shape.grid.width * source_shape.channel_count;
    let (mut row, mut x, mut remaining_output) = (first_voxel / width, first_voxel % width, output);
    while !remaining_output.is_empty() {
        let output = remaining_output
            .split_off_mut(..remaining_output.len().min((width - x) * channel_count))
            .unwrap_or_default();
        let [y, z, sample] = shape.row_position(row);
        let start = source_shape.row_index([y / y_factor, z / z_factor, sample / batch_factor])
            * source_row_length;
        let source_row: &[E] = context.arena.get_slice(stored, start..start + source_row_length);
        if source_row_length == 1 {
            output.fill(source_row[0].to_f32());
        } else if [channel_factor, x_factor] == [1, 1] {
            convert_elements(&source_row[x * channel_count..], output);
        } else if channel_factor > 1 {
            for (index, element) in output.iter_mut().enumerate() {
                *element = source_row[(x + index / channel_count) / x_factor].to_f32();
            }
        } else {
            let (mut source_offset, mut remaining_repeats) =
                (x / x_factor * channel_count, x_factor - x % x_factor);
            for voxel in output.chunks_exact_mut(channel_count) {
                convert_voxel(&source_row[source_offset..source_offset + channel_count], voxel);
                remaining_repeats -= 1;
                if remaining_repeats == 0 {
                    (source_offset, remaining_repeats) = (source_offset + channel_count, x_factor);
                }
            }
        }
        (row, x) = (row + 1, 0);
    }
}

/// Converts the channels of one voxel to `f32`, in fixed-size chunks. The compiler's loop for an
/// unknown length would use vectors only for long slices, and a voxel is one or two vectors.
#[inline(always)]
fn convert_voxel<E: StorageElement>(values: &[E], output: &mut [f32]) {
    let ((vectors, remainder), (output_vectors, output_remainder)) =
        (values.as_chunks::<16>(), output.as_chunks_mut::<16>());
    for (output_vector, vector) in output_vectors.iter_mut().zip(vectors) {
        let vector = *vector;
        convert_elements(&vector, output_vector);
    }
    convert_elements(remainder, output_remainder);
}
