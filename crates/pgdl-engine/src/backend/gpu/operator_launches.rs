//! Builds the launches of Fourier transforms and projectors, which take several dispatches.

use super::launches::{WORKGROUP_SIZE, build_pointwise_launch};
use super::shader::{
    KernelLaunch, MAX_WORKGROUPS_PER_DIMENSION, SCRATCH_BUFFER_INDEX, ShaderBuilder, include_shader,
};
use crate::graph::{Fft, ScanGeometry};
use crate::plan::{FusedExpr, PlanStep, StoredTensor};

/// Limits the ray-marching steps of one dispatch, to stay below a desktop GPU's watchdog timeout.
const MAX_RAY_STEP_COUNT: usize = 1 << 31;
/// A ray-marching step takes about as long as this many operations of a convolution.
const FLOPS_PER_RAY_STEP: f64 = 100.0;

/// Builds the two passes of a Cooley-Tukey transform, whose radices are as equal as possible.
pub fn build_fft_launches(step: &PlanStep, fft: Fft) -> Vec<KernelLaunch> {
    let radix = (1..=fft.length.isqrt()).rfind(|&radix| fft.length.is_multiple_of(radix));
    let mut sizes = step.shape().grid.sizes();
    sizes[fft.axis] = fft.length;
    let shape = step.shape().with_grid(sizes.into()).with_channels(2);
    let scratch = StoredTensor { buffer_index: SCRATCH_BUFFER_INDEX, shape, is_half: false };
    let build_pass = |index: usize, source: &FusedExpr, epilogue: &FusedExpr, outputs: &[_]| {
        let mut shader = ShaderBuilder::default();
        shader
            .declare_constants([
                ("AXIS", fft.axis),
                ("LENGTH", fft.length),
                ("RADIX", radix.unwrap_or(1)),
                ("ORIGIN", fft.origins[index] % fft.length),
            ])
            .declare_flag("IS_INVERSE", fft.is_inverse)
            .declare_flag("IS_FIRST_PASS", index == 0)
            .declare_reader("image", source, 1);
        let sources = [include_shader!("fft")];
        build_pointwise_launch(shader, step.format_label(), epilogue, outputs, 1, &sources)
    };
    vec![
        build_pass(0, &step.sources[0], &FusedExpr::identity(shape), &[scratch]),
        build_pass(1, &FusedExpr::from_stored(scratch), &step.epilogue, &step.outputs),
    ]
}

/// Builds a projection or back-projection, split into dispatches of bounded duration.
pub fn build_radon_launches(
    step: &PlanStep,
    geometry: ScanGeometry,
    is_adjoint: bool,
) -> Vec<KernelLaunch> {
    let input_grid = step.sources[0].shape.grid;
    let width = if is_adjoint { step.shape().grid.width } else { input_grid.width };
    let mut shader = ShaderBuilder::default();
    shader
        .declare_constants([("WIDTH", width)])
        .append_line(format!("const AXIS_POSITION = {:e}f;", geometry.axis_position as f32))
        .declare_flag("IS_ADJOINT", is_adjoint)
        .declare_flag("USES_NEAREST_PADDING", false)
        .declare_reader("directions", &step.sources[1], 1)
        .declare_reader("image", &step.sources[0], 1)
        .declare_writer(&step.epilogue, &step.outputs, 1);
    let mut sources = vec![include_shader!("tomography"), include_shader!("pointwise")];
    if let Some(source) = geometry.source {
        shader
            .append_line(format!("const SOURCE_DISTANCE = {:e}f;", source.distance as f32))
            .declare_flag("IS_CONE", source.is_cone)
            .declare_flag("IS_MAGNIFICATION_WEIGHTED", source.is_magnification_weighted);
        sources.push(include_shader!("divergent_beam"));
    } else {
        sources.extend([include_shader!("padding"), include_shader!("radon")]);
    }
    // A thread marches through the rows of a slice, or through the views.
    let steps_per_workgroup = WORKGROUP_SIZE * input_grid.height;
    let workgroup_count = step.shape().element_count().div_ceil(WORKGROUP_SIZE);
    let max_count =
        (MAX_RAY_STEP_COUNT / steps_per_workgroup).clamp(1, MAX_WORKGROUPS_PER_DIMENSION);
    let build_launch = |first_workgroup: usize| {
        let (mut shader, count) =
            (shader.clone(), max_count.min(workgroup_count - first_workgroup));
        shader.first_workgroup = first_workgroup;
        KernelLaunch {
            flop_count: FLOPS_PER_RAY_STEP * (count * steps_per_workgroup) as f64,
            ..shader.build_launch(step.format_label(), &sources, WORKGROUP_SIZE, count)
        }
    };
    (0..workgroup_count).step_by(max_count).map(build_launch).collect()
}
