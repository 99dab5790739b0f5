//! Builds the launches for all steps other than convolutions.

use super::access::select_lane_count;
use super::operator_launches::{build_fft_launches, build_radon_launches};
use super::shader::{KernelLaunch, SCRATCH_BUFFER_INDEX, ShaderBuilder, include_shader};
use crate::Grid;
use crate::graph::{Kernel, PaddingMode, PhantomQuantity, Shape, StencilTap, table};
use crate::plan::{FusedExpr, PlanStep, StoredTensor};

pub const WORKGROUP_SIZE: usize = 256;
/// Enough threads to saturate the largest GPUs.
const TARGET_THREAD_COUNT: usize = 1 << 16;
/// The number of loads that one thread of a reduction has in flight.
const SUM_LOAD_BATCH_SIZE: usize = 8;

pub fn build_non_conv_launches(step: &PlanStep) -> Vec<KernelLaunch> {
    let mut shader = ShaderBuilder::default();
    let shape = step.shape();
    let (lane_count, kernel_sources): (usize, &[&str]) = match &step.kernel {
        None => (select_max_lane_count(shape), &[include_shader!("map")]),
        Some(Kernel::Sum) => return build_reduction_launches(step),
        Some(Kernel::Stencil(taps, padding_mode)) => {
            let format_taps = |format_tap: fn(&StencilTap) -> String| {
                taps.iter().map(format_tap).collect::<Vec<_>>().join(", ")
            };
            let offsets =
                format_taps(|StencilTap { offset: [x, y, z], .. }| format!("vec3i({x}, {y}, {z})"));
            let weights = format_taps(|tap| format!("{:e}f", tap.weight as f32));
            shader.append_line(format!(
                "const OFFSETS = array({offsets});\nconst WEIGHTS = array({weights});"
            ));
            shader
                .declare_constants([("TAP_COUNT", taps.len())])
                .declare_flag("USES_NEAREST_PADDING", *padding_mode == PaddingMode::Nearest);
            (select_lane_count(shape), &[include_shader!("padding"), include_shader!("stencil")])
        }
        &Some(Kernel::Matmul { is_transposed }) => {
            return vec![build_matmul_launch(step, is_transposed)];
        }
        &Some(Kernel::Fft(fft)) => return build_fft_launches(step, fft),
        &Some(Kernel::Radon { geometry, is_adjoint }) => {
            return build_radon_launches(step, geometry, is_adjoint);
        }
        &Some(Kernel::ComplexProduct { is_conjugate }) => {
            shader.declare_flag("IS_CONJUGATE", is_conjugate);
            shader.declare_reader("factors", &step.sources[1], 1);
            (1, &[include_shader!("complex_product")])
        }
        &Some(Kernel::Interpolation { is_adjoint }) => {
            shader.declare_flag("IS_ADJOINT", is_adjoint);
            shader.declare_reader("points", &step.sources[1], 1);
            shader.declare_reader("cells", &step.sources[2], 1);
            (1, &[include_shader!("interpolation")])
        }
        &Some(Kernel::Gather { source_axes }) => {
            shader.declare_vector("SOURCE_AXES", source_axes);
            shader.declare_reader("indices", &step.sources[1], 1);
            (1, &[include_shader!("gather")])
        }
        Some(Kernel::PeriodicFilter { window }) => {
            shader.declare_vector("WINDOW_SIZE", window.sizes());
            shader.declare_reader("weights", &step.sources[1], 1);
            (1, &[include_shader!("periodic_filter")])
        }
        Some(Kernel::PixelUnshuffle | Kernel::PixelShuffle) => {
            (1, &[include_shader!("pixel_shuffle")])
        }
        Some(Kernel::OffsetCopy(offsets)) => return vec![build_offset_copy_launch(step, offsets)],
        Some(Kernel::Noise) => (1, &[include_shader!("random"), include_shader!("noise")]),
        Some(Kernel::Phantom(quantity)) => {
            shader
                .declare_constants(table::SHADER_CONSTANTS.iter().copied())
                .declare_flag("RENDERS_LABELS", *quantity == PhantomQuantity::Label);
            (1, &[include_shader!("random"), include_shader!("phantom")])
        }
        Some(kernel) => unreachable!("kernel `{}` requires a convolution variant", kernel.name()),
    };
    if let Some(source) = step.sources.first() {
        shader.declare_reader("image", source, lane_count);
    }
    vec![build_pointwise_launch(
        shader,
        step.format_label(),
        &step.epilogue,
        &step.outputs,
        lane_count,
        kernel_sources,
    )]
}

/// Builds a kernel that reads each output element from the one input that covers it, if any.
fn build_offset_copy_launch(step: &PlanStep, offsets: &[[isize; 5]]) -> KernelLaunch {
    // A vector of four channels must not straddle two inputs.
    let is_aligned = step
        .sources
        .iter()
        .zip(offsets)
        .all(|(source, offset)| source.shape.channel_count % 4 == 0 && offset[0] % 4 == 0);
    let lane_count = if is_aligned { select_lane_count(step.shape()) } else { 1 };
    let mut shader = ShaderBuilder::default();
    let mut body = String::new();
    for (index, (source, offset)) in step.sources.iter().zip(offsets).enumerate() {
        shader.declare_reader(&format!("input{index}"), source, lane_count);
        // Negative offsets wrap around, as do the coordinates that they push out of bounds.
        let [channel, x, y, z, batch] = offset.map(|offset| offset as u32);
        body += &format!(
            "let voxel{index} = voxel + vec4u({x}u, {y}u, {z}u, {batch}u);
let channel{index} = channel + {channel}u;
if is_in_bounds(voxel{index}, INPUT{index}_SIZE) && channel{index} < INPUT{index}_CHANNELS {{
return load_input{index}(voxel{index}, channel{index});
}}
"
        );
    }
    shader.append_line(format!("fn compute_output(voxel: vec4u, channel: u32) -> OutputValue {{\n{body}return OutputValue();\n}}"));
    build_pointwise_launch(
        shader,
        step.format_label(),
        &step.epilogue,
        &step.outputs,
        lane_count,
        &[],
    )
}

/// Builds a matrix multiplication that splits the inner dimension among threads, because the Gram
/// matrices of the Muon optimizer have too few elements to saturate the device.
fn build_matmul_launch(step: &PlanStep, is_transposed: bool) -> KernelLaunch {
    let lane_count = select_lane_count(step.shape());
    let inner_size = step.sources[1].shape.voxel_count();
    let threads_per_output =
        inner_size.div_ceil(2 * SUM_LOAD_BATCH_SIZE).next_power_of_two().min(32);
    let workgroup_count =
        (step.shape().element_count() / lane_count).div_ceil(WORKGROUP_SIZE / threads_per_output);
    ShaderBuilder::default()
        .declare_constants([
            ("THREADS_PER_OUTPUT", threads_per_output),
            ("LOAD_BATCH_SIZE", SUM_LOAD_BATCH_SIZE),
        ])
        .declare_flag("IS_TRANSPOSED", is_transposed)
        .declare_reader("left", &step.sources[0], 1)
        .declare_reader("right", &step.sources[1], lane_count)
        .declare_writer(&step.epilogue, &step.outputs, lane_count)
        .build_launch(
            step.format_label(),
            &[include_shader!("matmul")],
            WORKGROUP_SIZE,
            workgroup_count,
        )
}

/// Returns the largest of 8, 4 and 1 that divides the channel count of `shape`.
fn select_max_lane_count(shape: Shape) -> usize {
    if shape.channel_count.is_multiple_of(8) { 8 } else { select_lane_count(shape) }
}

/// Builds a launch that evaluates the WGSL function `compute_output`, which `kernel_sources` must
/// define, for every `lane_count` channels of every output voxel.
pub fn build_pointwise_launch(
    mut shader: ShaderBuilder,
    label: String,
    epilogue: &FusedExpr,
    outputs: &[StoredTensor],
    lane_count: usize,
    kernel_sources: &[&str],
) -> KernelLaunch {
    let workgroup_count = (epilogue.shape.element_count() / lane_count).div_ceil(WORKGROUP_SIZE);
    let kernel_sources = [kernel_sources, &[include_shader!("pointwise")]].concat();
    shader.declare_writer(epilogue, outputs, lane_count);
    shader.build_launch(label, &kernel_sources, WORKGROUP_SIZE, workgroup_count)
}

/// Builds a reduction, in two passes if one workgroup per output would underutilize the device.
/// Two passes also keep loops short: Mesa 22's software driver silently ends a loop after 65,535
/// iterations.
fn build_reduction_launches(step: &PlanStep) -> Vec<KernelLaunch> {
    const TERMS_PER_PARTIAL_SUM: usize = 2 * SUM_LOAD_BATCH_SIZE * WORKGROUP_SIZE;
    let (source, shape, label) = (&step.sources[0], step.shape(), step.format_label());
    let term_count = source.shape.element_count() / shape.element_count();
    let split_count = (term_count / TERMS_PER_PARTIAL_SUM)
        .min(SUM_LOAD_BATCH_SIZE * WORKGROUP_SIZE / shape.element_count());
    if split_count <= 2 {
        return vec![build_sum_launch(label, source, &step.epilogue, &step.outputs, 1)];
    }
    let shape = shape.with_grid(Grid { width: shape.grid.width * split_count, ..shape.grid });
    let partial_sums = StoredTensor { buffer_index: SCRATCH_BUFFER_INDEX, shape, is_half: false };
    vec![
        build_sum_launch(label, source, &FusedExpr::identity(shape), &[partial_sums], split_count),
        build_sum_launch(
            "reduce partial sums".into(),
            &FusedExpr::from_stored(partial_sums),
            &step.epilogue,
            &step.outputs,
            1,
        ),
    ]
}

/// Builds one pass that sums blocks of `source` to the shape of `epilogue`. Each block yields
/// `split_count` partial sums, which are consecutive along x.
pub fn build_sum_launch(
    label: String,
    source: &FusedExpr,
    epilogue: &FusedExpr,
    outputs: &[StoredTensor],
    split_count: usize,
) -> KernelLaunch {
    let shape = epilogue.shape;
    let term_count = source.shape.element_count().div_ceil(shape.element_count());
    let lane_count = if term_count <= SUM_LOAD_BATCH_SIZE {
        select_max_lane_count(shape)
    } else {
        select_lane_count(shape)
    };
    let output_count = shape.element_count() / lane_count;
    let threads_per_output = if split_count > 1 {
        WORKGROUP_SIZE
    } else {
        let useful_thread_count = term_count
            .div_ceil(SUM_LOAD_BATCH_SIZE)
            .min(TARGET_THREAD_COUNT.div_ceil(output_count));
        useful_thread_count.next_power_of_two().min(WORKGROUP_SIZE)
    };
    let workgroup_count = output_count.div_ceil(WORKGROUP_SIZE / threads_per_output);
    ShaderBuilder::default()
        .declare_constants([
            ("THREADS_PER_OUTPUT", threads_per_output),
            ("SPLIT_COUNT", split_count),
            ("LOAD_BATCH_SIZE", term_count.min(SUM_LOAD_BATCH_SIZE)),
        ])
        .declare_reader("image", source, lane_count)
        .declare_writer(epilogue, outputs, lane_count)
        .build_launch(label, &[include_shader!("sum")], WORKGROUP_SIZE, workgroup_count)
}
