//! The native CPU back end, with rayon threads and SIMD dispatch at run time.

mod arena;
mod blocks;
mod conv;
mod conv_kernel;
mod divergent_beam;
mod evaluate;
mod fft;
mod general_conv;
mod matmul;
mod peak_flops;
mod prefetch;
mod radon;
mod simd;
mod sum;
mod weight_gradient;
mod weight_gradient_kernel;
mod winograd;

use std::time::Instant;

use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use self::arena::{Arena, ScratchBuffer};
use self::simd::InstructionSet;
use super::{Executor, KernelTime, Precision, rows};
use crate::Result;
use crate::graph::{Kernel, Tensor};
use crate::plan::{ExecutionPlan, MIN_HALF_CHANNELS, PlanStep, VoxelRegion, build_full_region};

/// The minimum element count of a memory-bound task that amortizes the scheduling overhead.
const ELEMENTS_PER_TASK: usize = 8192;

/// The instruction sets that the CPU back end uses.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    simd_level: Level,
    bf16_isa: Option<InstructionSet>,
}

impl Cpu {
    pub fn detect_features() -> Self {
        let simd_level = Level::new();
        Self { simd_level, bf16_isa: InstructionSet::detect_bf16(simd_level) }
    }

    /// Lists a configuration for each SIMD level that this processor supports.
    #[cfg(any(test, feature = "testing"))]
    pub fn list_supported_levels() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let lower_levels =
            [Level::new().as_avx2().map(Level::Avx2), Level::new().as_sse2().map(Level::Sse2)];
        #[cfg(not(target_arch = "x86_64"))]
        let lower_levels: [Option<Level>; 0] = [];
        let lower_levels = lower_levels
            .into_iter()
            .flatten()
            .map(|simd_level| Self { simd_level, bf16_isa: None });
        lower_levels.chain([Self::detect_features()]).collect()
    }

    pub fn has_bf16(self) -> bool {
        self.bf16_isa.is_some()
    }

    pub fn format_name(self) -> String {
        let level_name = format!("{:?}", self.simd_level).to_uppercase();
        let level_name = level_name.split('(').next().unwrap_or_default();
        let bf16_suffix = if self.has_bf16() { " with bf16" } else { "" };
        format!("CPU ({level_name}{bf16_suffix}, {} threads)", rayon::current_num_threads())
    }
}

/// The buffers and instruction sets that are passed to every kernel.
#[derive(Clone, Copy)]
struct CpuKernelContext<'a> {
    arena: &'a Arena,
    simd_level: Level,
    /// `Some` if convolutions may round their factors to bfloat16.
    bf16_isa: Option<InstructionSet>,
}

impl CpuKernelContext<'_> {
    /// Selects the instruction set for a convolution whose input has `channel_count` channels.
    fn select_instruction_set(self, channel_count: usize) -> InstructionSet {
        let can_use_bf16 = channel_count >= MIN_HALF_CHANNELS && channel_count.is_multiple_of(2);
        self.bf16_isa.filter(|_| can_use_bf16).unwrap_or(InstructionSet::F32(self.simd_level))
    }
}

/// An execution plan with its buffers in host memory.
pub struct CpuProgram {
    cpu: Cpu,
    plan: ExecutionPlan,
    arena: Arena,
    /// Indexed by step: convolution weights in the order of the inner loop, cached until they
    /// change.
    packed_weights: Vec<Option<conv::PackedWeights>>,
    /// Indexed by step: the required voxels. Only convolutions are costly enough to skip the rest.
    regions: Vec<VoxelRegion>,
}

impl CpuProgram {
    pub fn new(cpu: Cpu, plan: ExecutionPlan, precision: Precision) -> Result<Self> {
        let cpu = Cpu { bf16_isa: cpu.bf16_isa.filter(|_| precision == Precision::Mixed), ..cpu };
        let packed_weights = plan.steps.iter().map(|_| None).collect();
        let regions = plan.steps.iter().map(|step| build_full_region(step.shape().grid)).collect();
        Ok(Self { cpu, arena: Arena::new(&plan.buffer_bytes)?, plan, packed_weights, regions })
    }

    /// Runs every step in order, and calls `on_step_done` after each.
    fn run_steps(&mut self, mut on_step_done: impl FnMut(&PlanStep) + Send) {
        let context = CpuKernelContext {
            arena: &self.arena,
            simd_level: self.cpu.simd_level,
            bf16_isa: self.cpu.bf16_isa,
        };
        // Running inside the thread pool keeps the workers from sleeping between steps.
        rayon::scope(|_| {
            for ((step, cached_weights), region) in
                self.plan.steps.iter().zip(&mut self.packed_weights).zip(&self.regions)
            {
                match &step.kernel {
                    None => run_pointwise(context, step),
                    Some(Kernel::Sum) => sum::run_sum(context, step),
                    Some(kernel)
                        if let Some(conv) = kernel.as_conv()
                            && !conv.has_fast_path() =>
                    {
                        match kernel {
                            Kernel::ConvWeightGradient(_) => {
                                general_conv::run_weight_gradient(context, step, conv)
                            }
                            _ => general_conv::run_conv(
                                context,
                                step,
                                conv,
                                matches!(kernel, Kernel::ConvInputGradient(_)),
                            ),
                        }
                    }
                    Some(Kernel::Conv(conv) | Kernel::ConvInputGradient(conv)) => {
                        let weights = cached_weights
                            .get_or_insert_with(|| conv::pack_weights(context, step, *conv));
                        conv::run_conv(context, step, *conv, weights, region);
                        if !self
                            .plan
                            .is_constant_buffer(step.sources[1].expect_stored().buffer_index)
                        {
                            *cached_weights = None;
                        }
                    }
                    Some(Kernel::ConvWeightGradient(conv)) => {
                        weight_gradient::run_conv_weight_gradient(context, step, *conv);
                    }
                    Some(Kernel::Matmul { is_transposed }) => {
                        matmul::run_matmul(context, step, *is_transposed)
                    }
                    Some(Kernel::Fft(fft)) => fft::run_fft(context, step, *fft),
                    &Some(Kernel::Radon { geometry, is_adjoint }) => match geometry.source {
                        None => radon::run_radon(context, step, geometry.axis_position, is_adjoint),
                        Some(source) => {
                            let geometry = (source, geometry.axis_position);
                            divergent_beam::run_divergent_beam(context, step, geometry, is_adjoint)
                        }
                    },
                    Some(kernel) => run_row_kernel(context, step, kernel),
                }
                on_step_done(step);
            }
        });
    }
}

/// Splits `item_count` items into tasks, and calls `run_task` in parallel with the first item index
/// and the item count of each task.
fn run_parallel_tasks(
    item_count: usize,
    elements_per_item: usize,
    run_task: impl Fn(usize, usize) + Sync,
) {
    let items_per_task = ELEMENTS_PER_TASK.div_ceil(elements_per_item);
    let task_starts = (0..item_count.div_ceil(items_per_task))
        .into_par_iter()
        .map(|task_index| task_index * items_per_task);
    task_starts
        .for_each(|first_item| run_task(first_item, items_per_task.min(item_count - first_item)));
}

fn run_pointwise(context: CpuKernelContext, step: &PlanStep) {
    run_parallel_tasks(
        step.shape().voxel_count(),
        step.shape().channel_count,
        |first_voxel, voxel_count| {
            evaluate::apply_epilogue(context, step, first_voxel..first_voxel + voxel_count, &[]);
        },
    );
}

/// Runs a kernel that [`rows::compute_row`] implements.
fn run_row_kernel(context: CpuKernelContext, step: &PlanStep, kernel: &Kernel) {
    let shape = step.shape();
    let (width, row_length) = (shape.grid.width, shape.grid.width * shape.channel_count);
    let inputs = step.sources.iter().map(|source| source.expect_stored());
    let inputs: Vec<_> = inputs
        .map(|input| (context.arena.get_slice(input, 0..input.shape.element_count()), input.shape))
        .collect();
    run_parallel_tasks(shape.row_count(), row_length, |first_row, row_count| {
        let mut values = ScratchBuffer::<f32>::from_pool(row_count * row_length);
        dispatch!(context.simd_level, _ => {
            for (row, output) in (first_row..).zip(values.chunks_exact_mut(row_length)) {
                rows::compute_row(kernel, &inputs, shape, row, output);
            }
        });
        let voxels = first_row * width..(first_row + row_count) * width;
        evaluate::apply_epilogue(context, step, voxels, &values);
    });
}

impl Executor for CpuProgram {
    fn write(&mut self, input: Tensor, values: &[f32]) -> Result<()> {
        let stored = self.plan.io_tensors[&input];
        for (step, cached_weights) in self.plan.steps.iter().zip(&mut self.packed_weights) {
            cached_weights.take_if(|_| step.sources[1].expect_stored() == stored);
        }
        // SAFETY: `&mut self` guarantees exclusive access to the arena.
        unsafe { self.arena.get_slice_mut(stored, 0..values.len()) }.copy_from_slice(values);
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        self.run_steps(|_| ());
        Ok(())
    }

    fn set_output_region(&mut self, output: Tensor, region: &VoxelRegion) {
        self.regions = self.plan.compute_step_regions(self.plan.io_tensors[&output], region);
    }

    fn read(&mut self, tensor: Tensor, destination: &mut [f32]) -> Result<()> {
        destination.copy_from_slice(
            self.arena.get_slice(self.plan.io_tensors[&tensor], 0..destination.len()),
        );
        Ok(())
    }

    fn profile_kernels(&mut self) -> Result<Vec<KernelTime>> {
        let (mut times, mut start) = (Vec::new(), Instant::now());
        self.run_steps(|step| {
            let seconds = start.elapsed().as_secs_f64();
            times.push(KernelTime {
                label: step.format_label(),
                flops: step.count_flops(),
                seconds,
            });
            start = Instant::now();
        });
        Ok(times)
    }
}
