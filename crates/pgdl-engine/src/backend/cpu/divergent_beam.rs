//! The distance-driven fan-beam and cone-beam projectors. `shaders/divergent_beam.wgsl` has the
//! equations.
//!
//! Both tensors are transposed to columns along z, because all rows of a detector column share their
//! footprint within the slices.

use std::ops::Range;

use fearless_simd::dispatch;
use rayon::prelude::*;

use super::{CpuKernelContext, evaluate};
use crate::graph::PointSource;
use crate::plan::PlanStep;

/// The zeros before and after a column of voxels. A detector row overlaps at most this many voxels.
const PADDING: usize = 3;

/// The rays of one detector column in one view. Coordinates are relative to the rotation axis, along
/// the major axis (the one nearer to the central ray) and then along the minor axis.
#[derive(Clone, Copy)]
struct RayColumn {
    is_y_major: bool,
    source: [f32; 2],
    /// The reciprocal of the major component of the vector from the source to the column.
    inverse_major: f32,
    /// The ratios of minor to major component at the two edges of the column.
    edge_slopes: [f32; 2],
    /// The squared length of that vector.
    squared_length: f32,
}

impl RayColumn {
    fn new([cos, sin]: [f32; 2], offset: f32, distance: f32) -> Self {
        let is_y_major = cos.abs() >= sin.abs();
        let to_major_minor = |[x, y]: [f32; 2]| if is_y_major { [y, x] } else { [x, y] };
        let compute_direction = |offset: f32| {
            to_major_minor([offset * cos + distance * sin, distance * cos - offset * sin])
        };
        let edges = [offset - 0.5, offset + 0.5].map(compute_direction);
        Self {
            is_y_major,
            source: to_major_minor([-distance * sin, -distance * cos]),
            inverse_major: compute_direction(offset)[0].recip(),
            edge_slopes: edges.map(|[major, minor]| minor / major),
            squared_length: offset * offset + distance * distance,
        }
    }
}

/// The intersection of a [`RayColumn`] with a slab: one layer of voxels across the major axis.
struct Footprint {
    /// The voxels that it overlaps along the minor axis.
    voxels: Range<usize>,
    /// Its extent along the minor axis, where voxel `j` spans `j..j + 1`.
    bounds: [f32; 2],
    /// The weight per unit of overlap.
    density: f32,
    /// The distance from the source relative to that of the rotation axis, or 1 / magnification.
    depth_ratio: f32,
}

impl Footprint {
    #[inline(always)]
    fn compute_weight(&self, voxel: usize) -> f32 {
        let start = voxel as i32 as f32;
        (self.bounds[1].min(start + 1.0) - self.bounds[0].max(start)) * self.density
    }
}

#[derive(Clone, Copy)]
struct DivergentBeam {
    source: PointSource,
    width: usize,
    depth: usize,
}

impl DivergentBeam {
    #[inline(always)]
    fn compute_footprint(self, rays: &RayColumn, slab: usize) -> Option<Footprint> {
        let center = (self.width / 2) as i32 as f32;
        let distance = slab as i32 as f32 - center - rays.source[0];
        let [a, b] = rays.edge_slopes.map(|slope| rays.source[1] + distance * slope + center + 0.5);
        let (bounds, depth_ratio) =
            (if a < b { [a, b] } else { [b, a] }, distance * rays.inverse_major);
        let voxels = bounds[0] as i32 as isize..(bounds[1] + 1.0) as i32 as isize;
        let voxels =
            voxels.start.max(0) as usize..voxels.end.clamp(0, self.width as isize) as usize;
        let divisor = if self.source.is_magnification_weighted { depth_ratio } else { 1.0 };
        let density = ((bounds[1] - bounds[0]) * divisor).recip();
        (!voxels.is_empty()).then_some(Footprint { voxels, bounds, density, depth_ratio })
    }

    /// Computes the length of the ray to detector `row` within one slab.
    fn compute_path_length(self, rays: &RayColumn, row: usize) -> f32 {
        let height = f32::from(self.source.is_cone) * (row as f32 - 0.5 * (self.depth - 1) as f32);
        (rays.squared_length + height * height).sqrt() * rays.inverse_major.abs()
    }

    /// Calls `visit` with each detector row of a cone beam, the first element of the padded column
    /// of voxels that it overlaps, and the weights from there on.
    #[inline(always)]
    fn visit_rows(self, depth_ratio: f32, mut visit: impl FnMut(usize, usize, [f32; PADDING])) {
        let first_edge = 0.5 * self.depth as f32 * (1.0 - depth_ratio) + PADDING as f32;
        let (scale, max_edge) = (depth_ratio.recip(), (self.depth + PADDING) as f32);
        for row in 0..self.depth {
            let edge = first_edge + row as i32 as f32 * depth_ratio;
            if edge > 0.0 && edge < max_edge {
                // SAFETY: `edge` is finite, and within the range of `i32`.
                let index = unsafe { edge.to_int_unchecked::<i32>() };
                let first = ((index + 1) as f32 - edge) * scale;
                let [one, two] =
                    [first, first + scale].map(|sum| if sum < 1.0 { sum } else { 1.0 });
                visit(row, index as usize, [one, two - one, 1.0 - two]);
            }
        }
    }

    /// Adds the line integrals of `rays` through `volume`, which has z fastest, to `sums`.
    #[inline(always)]
    fn project_column(self, volume: &[f32], rays: &RayColumn, line: &mut [f32], sums: &mut [f32]) {
        let strides = if rays.is_y_major { [self.width, 1] } else { [1, self.width] };
        for slab in 0..self.width {
            let Some(footprint) = self.compute_footprint(rays, slab) else { continue };
            let target = if self.source.is_cone { &mut line[PADDING..] } else { &mut *sums };
            for voxel in footprint.voxels.clone() {
                let column = &volume[(slab * strides[0] + voxel * strides[1]) * self.depth..];
                add_scaled(target, &column[..self.depth], footprint.compute_weight(voxel));
            }
            if self.source.is_cone {
                self.visit_rows(footprint.depth_ratio, |row, start, [a, b, c]| {
                    let values = &line[start..start + PADDING];
                    sums[row] += a * values[0] + b * values[1] + c * values[2];
                });
                line.fill(0.0);
            }
        }
    }

    /// Adds the back-projection of the `values` of `rays` to `sums`, the voxels of `slab`.
    #[inline(always)]
    fn back_project_column(
        self,
        (rays, values): (&RayColumn, &[f32]),
        slab: usize,
        line: &mut [f32],
        sums: &mut [f32],
    ) {
        let Some(footprint) = self.compute_footprint(rays, slab) else { return };
        if self.source.is_cone {
            line.fill(0.0);
            self.visit_rows(footprint.depth_ratio, |row, start, weights| {
                add_scaled(&mut line[start..start + PADDING], &weights, values[row]);
            });
        }
        let column = if self.source.is_cone { &line[PADDING..][..self.depth] } else { values };
        for voxel in footprint.voxels.clone() {
            add_scaled(&mut sums[voxel * self.depth..], column, footprint.compute_weight(voxel));
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], values: &[f32], weight: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
}

pub fn run_divergent_beam(
    context: CpuKernelContext,
    step: &PlanStep,
    (source, axis_position): (PointSource, f64),
    is_adjoint: bool,
) {
    let (input_grid, grid) = (step.sources[0].shape.grid, step.shape().grid);
    let [input, directions]: [&[f32]; 2] = [0, 1].map(|index| {
        let stored = step.sources[index].expect_stored();
        context.arena.get_slice(stored, 0..stored.shape.element_count())
    });
    let [width, detector_count] =
        if is_adjoint { [grid.width, input_grid.width] } else { [input_grid.width, grid.width] };
    let (beam, depth) = (DivergentBeam { source, width, depth: grid.depth }, grid.depth);
    let build_ray_column = |index: usize| {
        let offset = ((index % detector_count) as f64 - axis_position) as f32;
        RayColumn::new(
            directions.as_chunks().0[index / detector_count],
            offset,
            source.distance as f32,
        )
    };
    let ray_count = directions.len() / 2 * detector_count;
    let ray_columns: Vec<_> = (0..ray_count).into_par_iter().map(build_ray_column).collect();
    let mut columns = vec![0.0; input.len()];
    columns.par_chunks_mut(depth).enumerate().with_min_len(64).for_each(|(index, column)| {
        for (z, value) in column.iter_mut().enumerate() {
            let length =
                if is_adjoint { beam.compute_path_length(&ray_columns[index], z) } else { 1.0 };
            *value = length * input[z * (input.len() / depth) + index];
        }
    });
    // Stores output row `y` of every plane.
    let store_rows = |y: usize, get_value: &dyn Fn(usize, usize) -> f32| {
        for z in 0..depth {
            let values: Vec<f32> = (0..grid.width).map(|x| get_value(x, z)).collect();
            let start = grid.linear_index([0, y, z]);
            evaluate::apply_epilogue(context, step, start..start + grid.width, &values);
        }
    };
    let allocate_buffers = || (vec![0.0; depth + 2 * PADDING], vec![0.0; grid.width * depth]);
    if !is_adjoint {
        return ray_columns.par_chunks(detector_count).enumerate().for_each(|(view, view_rays)| {
            let (mut line, mut sums) = allocate_buffers();
            dispatch!(context.simd_level, _ => {
                for (rays, sums) in view_rays.iter().zip(sums.chunks_mut(depth)) {
                    beam.project_column(&columns, rays, &mut line, sums);
                }
            });
            store_rows(view, &|x, z| {
                sums[x * depth + z] * beam.compute_path_length(&view_rays[x], z)
            });
        });
    }
    let back_project_slab = |is_y_major: bool, slab: usize| {
        let (mut line, mut sums) = allocate_buffers();
        dispatch!(context.simd_level, _ => {
            for column in ray_columns.iter().zip(columns.chunks(depth)) {
                if column.0.is_y_major == is_y_major {
                    beam.back_project_column(column, slab, &mut line, &mut sums);
                }
            }
        });
        sums
    };
    let x_slabs: Vec<_> = (0..width).into_par_iter().map(|x| back_project_slab(false, x)).collect();
    (0..width).into_par_iter().for_each(|y| {
        let y_slab = back_project_slab(true, y);
        store_rows(y, &|x, z| y_slab[x * depth + z] + x_slabs[x][y * depth + z]);
    });
}
