//! The Fourier transform along one axis.

use std::cell::RefCell;

use num_complex::Complex32;
use rayon::prelude::*;
use rustfft::{FftDirection, FftPlanner};

use super::arena::ScratchBuffer;
use super::{CpuKernelContext, evaluate};
use crate::graph::Fft;
use crate::plan::PlanStep;

/// A task transforms this many lines. They fit in L2 cache, and amortize the calls of the epilogue.
const LINES_PER_TASK: usize = 48;

thread_local! {
    /// The planner caches its plans.
    static PLANNER: RefCell<FftPlanner<f32>> = RefCell::new(FftPlanner::new());
}

pub fn run_fft(context: CpuKernelContext, step: &PlanStep, fft: Fft) {
    match [step.sources[0].shape, step.shape()].map(|shape| shape.channel_count) {
        [1, 1] => transform_lines::<1, 1>(context, step, fft),
        [1, _] => transform_lines::<1, 2>(context, step, fft),
        [_, 1] => transform_lines::<2, 1>(context, step, fft),
        _ => transform_lines::<2, 2>(context, step, fft),
    }
}

/// Runs `step`, whose input and output have `INPUT` and `OUTPUT` channels.
fn transform_lines<const INPUT: usize, const OUTPUT: usize>(
    context: CpuKernelContext,
    step: &PlanStep,
    fft: Fft,
) {
    let (stored, shape) = (step.sources[0].expect_stored(), step.shape());
    let input: &[f32] = context.arena.get_slice(stored, 0..stored.shape.element_count());
    let input = input.as_chunks::<INPUT>().0;
    let direction = if fft.is_inverse { FftDirection::Inverse } else { FftDirection::Forward };
    let plan = PLANNER.with_borrow_mut(|planner| planner.plan_fft(fft.length, direction));
    let sizes = [stored.shape, shape].map(|shape| shape.grid.sizes()[fft.axis]);
    let [input_samples, output_samples] = [0, 1].map(|side| -> Vec<usize> {
        (0..sizes[side]).map(|index| fft.get_sample_index(side, index)).collect()
    });
    let scale = (fft.length as f32).sqrt().recip();
    // The padding keeps the lines in different cache sets.
    let (stride, pitch) = (shape.grid.strides()[fft.axis], fft.length.next_multiple_of(16) + 8);
    let line_count = shape.voxel_count() / sizes[1];
    // The lines of a task are consecutive rows if they run along x, and else adjacent columns.
    let group_size = if stride == 1 { line_count } else { stride };
    let task_size = group_size.div_ceil(group_size.div_ceil(LINES_PER_TASK));
    let tasks_per_group = group_size.div_ceil(task_size);
    (0..line_count / group_size * tasks_per_group).into_par_iter().for_each(|task_index| {
        let (group, first_line) =
            (task_index / tasks_per_group, task_index % tasks_per_group * task_size);
        let count = task_size.min(group_size - first_line);
        let mut buffer = ScratchBuffer::<Complex32>::new_zeroed(count * pitch);
        let add_voxel = |sum: &mut Complex32, voxel: &[f32; INPUT]| {
            *sum += Complex32::new(voxel[0], if INPUT == 2 { voxel[INPUT - 1] } else { 0.0 });
        };
        if stride == 1 {
            let rows = input[first_line * sizes[0]..].chunks_exact(sizes[0]);
            for (line, row) in buffer.chunks_exact_mut(pitch).zip(rows) {
                input_samples
                    .iter()
                    .zip(row)
                    .for_each(|(&i, voxel)| add_voxel(&mut line[i], voxel));
            }
        } else {
            for (index, &sample) in input_samples.iter().enumerate() {
                let voxels = &input[(group * sizes[0] + index) * stride + first_line..][..count];
                let lines = buffer.chunks_exact_mut(pitch);
                lines.zip(voxels).for_each(|(line, voxel)| add_voxel(&mut line[sample], voxel));
            }
        }
        let mut scratch = ScratchBuffer::<Complex32>::from_pool(plan.get_inplace_scratch_len());
        for line in buffer.chunks_exact_mut(pitch) {
            plan.process_with_scratch(&mut line[..fft.length], &mut scratch);
        }
        let to_voxel = |value: Complex32| std::array::from_fn(|i| [value.re, value.im][i] * scale);
        let mut values = ScratchBuffer::<f32>::from_pool(OUTPUT * count.max(sizes[1]));
        let voxels = values.as_chunks_mut::<OUTPUT>().0;
        let store_voxels = |first_voxel: usize, voxels: &[[f32; OUTPUT]]| {
            let range = first_voxel..first_voxel + voxels.len();
            evaluate::apply_epilogue(context, step, range, voxels.as_flattened());
        };
        if stride == 1 {
            for (row, line) in (first_line..).zip(buffer.chunks_exact(pitch)) {
                voxels.iter_mut().zip(&output_samples).for_each(|(v, &i)| *v = to_voxel(line[i]));
                store_voxels(row * sizes[1], &voxels[..sizes[1]]);
            }
        } else {
            for (index, &sample) in output_samples.iter().enumerate() {
                let lines = buffer.chunks_exact(pitch);
                voxels.iter_mut().zip(lines).for_each(|(v, line)| *v = to_voxel(line[sample]));
                store_voxels((group * sizes[1] + index) * stride + first_line, &voxels[..count]);
            }
        }
    });
}
