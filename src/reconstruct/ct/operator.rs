//! The projector as a linear operator, and filtered back-projection.

use std::f32::consts::PI;
use std::sync::Arc;

use super::angles::{AngularCoverage, compute_redundancy_weights, compute_view_weights};
use super::layout::{CtAxes, unpermute_axes};
use crate::graph::{Graph, PointSource, ScanGeometry, Shape, Tensor};
use crate::reconstruct::DataTerm;
use crate::reconstruct::fourier::{RealFft, duplicate_for_complex, find_fast_length};
use crate::reconstruct::frame_problem::Modality;
use crate::reconstruct::operator::{LinearOperator, run_graph};
use crate::reconstruct::validation::HOLD_OUT_INTERVAL;
use crate::{Device, Grid, Result};

/// A scan with fewer views needs them all.
const MIN_VALIDATED_VIEW_COUNT: usize = 12;
/// Frequencies that more views measure have no part in the null space.
const MAX_NULL_SPACE_DENSITY: f32 = 5.0;

/// Adds the cosine and sine of each of the `angles`, which are in degrees.
pub fn add_directions(graph: &mut Graph, angles: &[f64]) -> Tensor {
    let directions = angles
        .iter()
        .flat_map(|angle| [angle.to_radians().cos() as f32, angle.to_radians().sin() as f32]);
    graph.constant(Shape::matrix(angles.len(), 2), &directions.collect())
}

/// Returns whether a pixel lies in the inscribed circle of a square slice of `width`.
pub fn is_in_circle(width: usize, [x, y]: [usize; 2]) -> bool {
    x.abs_diff(width / 2).pow(2) + y.abs_diff(width / 2).pow(2) <= (width / 2).pow(2)
}

/// The projection of square slices that are 0 outside a support.
#[derive(Clone)]
pub struct Projector {
    pub geometry: ScanGeometry,
    /// In degrees.
    pub angles: Vec<f64>,
    pub sinogram_grid: Grid,
    /// The slices extend this many pixels beyond the detector on each side, for a truncated object.
    pub margin: usize,
    /// The width and height of an output slice. If `None`, it is the circle that the detector covers.
    pub slice_size: Option<[usize; 2]>,
    pub axes: CtAxes,
}

impl Projector {
    fn get_width(&self) -> usize {
        self.sinogram_grid.width + 2 * self.margin
    }

    /// Returns the first and last-plus-one pixel of the output along x and y.
    fn get_output_ranges(&self) -> [std::ops::Range<usize>; 2] {
        let sizes = self.slice_size.unwrap_or([self.sinogram_grid.width; 2]);
        sizes.map(|size| self.get_width() / 2 - size / 2..self.get_width() / 2 - size / 2 + size)
    }

    fn add_support_mask(&self, graph: &mut Graph, image: Tensor) -> Tensor {
        let (grid, [columns, rows]) =
            (Grid::plane(self.get_width(), self.get_width()), self.get_output_ranges());
        let is_in_support =
            |[x, y, _]: [usize; 3]| match self.slice_size.filter(|_| self.margin == 0) {
                Some(_) => columns.contains(&x) && rows.contains(&y),
                None => is_in_circle(grid.width, [x, y]),
            };
        let mask = graph.constant(
            Shape::new(1, grid, 1),
            &grid.iter_positions().map(|position| is_in_support(position).into()).collect(),
        );
        graph.map(image * mask)
    }

    /// Adds a filter of each slice within the support. Each view measures a line through the origin of
    /// Fourier space, and `compute_gain` receives the number of lines per bin and the squared frequency.
    fn add_radial_filter(
        &self,
        graph: &mut Graph,
        image: Tensor,
        damping: Option<Tensor>,
        compute_gain: impl Fn(f32, f32) -> f32,
    ) -> Tensor {
        let (width, period) = (self.get_width() as f32, find_fast_length(self.get_width()));
        let fft = RealFft(Grid::plane(period, period));
        let coverage = AngularCoverage::new(&self.angles);
        let fan_angle =
            self.geometry.source.map_or(0.0, |source| 0.5 * width / source.distance as f32);
        let gains = duplicate_for_complex(fft.spectrum_grid().iter_positions().map(|[x, y, _]| {
            let signed_y = if 2 * y > period { y as f32 - period as f32 } else { y as f32 };
            let [x, y] = [x as f32, signed_y].map(|bin| bin / period as f32);
            let radius = (width * x.hypot(y)).max(0.4);
            // The slice's support blurs its spectrum by about one bin.
            let view_density = coverage.compute_density((-y).atan2(x), fan_angle + 1.5 / radius);
            compute_gain(view_density / radius, x * x + y * y)
        }));
        let masked = self.add_support_mask(graph, image);
        let filtered = fft.add_filter(graph, masked, &gains, damping);
        self.add_support_mask(graph, filtered)
    }

    /// Computes the cosine of the angle between the central ray and that to `[detector, row]`.
    fn compute_obliquity(&self, offset: f64, row: usize) -> f32 {
        self.geometry.source.map_or(1.0, |PointSource { distance, is_cone, .. }| {
            let height =
                f64::from(is_cone) * (row as f64 - 0.5 * (self.sinogram_grid.depth - 1) as f64);
            (distance / (distance * distance + offset * offset + height * height).sqrt()) as f32
        })
    }

    /// Extends each view of `values` by `padding` detectors on each side: with a linear ramp
    /// that ends at the margin, and then with zeros. Weights the rays by their redundancy and obliquity.
    fn extend_views(&self, values: &[f32], padding: usize) -> Vec<f32> {
        let Grid { width, height: view_count, .. } = self.sinogram_grid;
        let offsets: Vec<f64> = (0..width + 2 * padding)
            .map(|index| index as f64 - padding as f64 - self.geometry.axis_position)
            .collect();
        let redundancy = self
            .geometry
            .source
            .map(|source| compute_redundancy_weights(&self.angles, &offsets, source.distance));
        let taper: Vec<f32> = (1..=padding)
            .map(|distance| (1.0 - distance as f32 / self.margin as f32).max(0.0))
            .collect();
        let mut extended = Vec::new();
        for (row_index, view) in values.chunks(width).enumerate() {
            let start = extended.len();
            extended.extend(
                taper.iter().rev().map(|factor| factor * view[0]).chain(view.iter().copied()),
            );
            extended.extend(taper.iter().map(|factor| factor * view[width - 1]));
            if let Some(weights) = &redundancy {
                let rays = offsets.iter().zip(&weights[row_index % view_count * offsets.len()..]);
                for (value, (&offset, weight)) in extended[start..].iter_mut().zip(rays) {
                    *value *= weight * self.compute_obliquity(offset, row_index / view_count);
                }
            }
        }
        extended
    }
}

impl LinearOperator for Projector {
    fn image_shape(&self) -> Shape {
        Shape::new(1, Grid::volume(self.get_width(), self.get_width(), self.sinogram_grid.depth), 1)
    }

    fn add_forward(&self, graph: &mut Graph, image: Tensor) -> Tensor {
        let (image, directions) =
            (self.add_support_mask(graph, image), add_directions(graph, &self.angles));
        graph.project(image, directions, self.geometry, self.sinogram_grid.width)
    }

    /// Applies a ramp filter, up to the frequency at which the lines stop overlapping. A Gaussian
    /// approximates the blur of bilinear interpolation.
    fn add_preconditioner(&self, graph: &mut Graph, image: Tensor, damping: Tensor) -> Tensor {
        self.add_radial_filter(graph, image, Some(damping), |density, square| {
            self.get_width() as f32 * density.max(0.5) * (-2.0 / 3.0 * PI * PI * square).exp()
        })
    }

    fn add_null_space_part(&self, graph: &mut Graph, image: Tensor) -> Option<Tensor> {
        Some(self.add_radial_filter(graph, image, None, |density, _| {
            (1.0 - (density / MAX_NULL_SPACE_DENSITY).powi(2)).max(0.0)
        }))
    }

    fn typical_eigenvalue(&self) -> f64 {
        self.sinogram_grid.width as f64
    }

    fn cg_step_count(&self) -> usize {
        // Beside a missing wedge the preconditioner is poor, and its error accumulates at the slice's rim.
        let missing_fraction =
            1.0 - compute_view_weights(&self.angles, 180.0, |_| true).iter().sum::<f32>() / PI;
        if missing_fraction > 0.01 {
            return 2 + (20.0 * missing_fraction) as usize;
        }
        // The preconditioner is nearly exact where the lines of a parallel beam do not overlap.
        if self.geometry.source.is_none() && 4 * self.angles.len() < self.sinogram_grid.width {
            1
        } else {
            2
        }
    }
}

impl Modality for Projector {
    /// Computes the filtered back-projection with the unwindowed ramp (Ram-Lak) filter; for a cone beam,
    /// that of Feldkamp, Davis and Kress (1984).
    fn reconstruct_direct(
        &self,
        device: &Device,
        data: &DataTerm,
        _strength: f64,
    ) -> Result<Vec<f32>> {
        let Grid { width, height: view_count, depth } = self.sinogram_grid;
        let axis_offset = (self.geometry.axis_position - (width / 2) as f64).abs().ceil() as usize;
        let max_padding = self.geometry.source.map_or(usize::MAX, |source| {
            (source.distance / PointSource::MIN_DISTANCE_RATIO - width as f64) as usize / 2
        });
        let padding = (self.margin + axis_offset + self.geometry.source.map_or(0, |_| width / 8))
            .min(max_padding);
        let grid = Grid::volume(width + 2 * padding, view_count, depth);
        let fft = RealFft(Grid::plane(find_fast_length(2 * grid.width), 1));
        let compute_ramp_tap = |index: usize| match index.abs_diff(grid.width - 1) {
            0 => 0.25,
            distance => -((distance % 2) as f32) / (PI * distance as f32).powi(2),
        };
        let ramp: Vec<f32> = (0..2 * grid.width - 1).map(compute_ramp_tap).collect();
        let spectrum = fft.compute_spectrum(
            device,
            (&ramp, Grid::plane(ramp.len(), 1)),
            [grid.width - 1, 0, 0],
        )?;
        let gains = duplicate_for_complex(spectrum.iter().map(|gain| gain.re));
        let has_weight = |view: usize| {
            data.weights[view * width..]
                .chunks(width)
                .step_by(view_count)
                .any(|weights| weights.iter().any(|&weight| weight > 0.0))
        };
        let period = if self.geometry.source.is_some() { 360.0 } else { 180.0 };
        let view_weights: Arc<[f32]> =
            compute_view_weights(&self.angles, period, has_weight).into();
        let geometry = ScanGeometry {
            axis_position: self.geometry.axis_position + padding as f64,
            source: self
                .geometry
                .source
                .map(|source| PointSource { is_magnification_weighted: !source.is_cone, ..source }),
        };
        let detector_grid = Grid { height: 1, ..grid };
        // The back-projector has the reciprocal of this factor.
        let obliquities = detector_grid
            .iter_positions()
            .map(|[x, _, z]| self.compute_obliquity(x as f64 - geometry.axis_position, z));
        run_graph(
            device,
            Shape::new(1, grid, 1),
            &self.extend_views(&data.values, padding),
            |graph, views| {
                let view_weights =
                    graph.constant(Shape::new(1, Grid::plane(1, view_count), 1), &view_weights);
                let obliquities =
                    graph.constant(Shape::new(1, detector_grid, 1), &obliquities.collect());
                let filtered =
                    fft.add_filter(graph, views, &gains, None) * view_weights * obliquities;
                let (filtered, directions) =
                    (graph.map(filtered), add_directions(graph, &self.angles));
                let image = graph.back_project(filtered, directions, geometry, self.get_width());
                self.add_support_mask(graph, image)
            },
        )
    }

    fn extract_output_image(&self, image: &[f32]) -> Vec<f32> {
        let (full_grid, [columns, rows]) = (self.image_shape().grid, self.get_output_ranges());
        let grid = Grid::volume(columns.len(), rows.len(), full_grid.depth);
        let get_voxel = |[x, y, z]: [usize; 3]| match self.slice_size.is_some()
            || is_in_circle(grid.width, [x, y])
        {
            true => image[full_grid.linear_index([columns.start + x, rows.start + y, z])],
            false => 0.0,
        };
        unpermute_axes(
            &grid.iter_positions().map(get_voxel).collect::<Vec<_>>(),
            grid,
            self.axes.image,
        )
    }

    /// Bilinear interpolation attenuates the highest frequencies, so even many views do not measure all.
    fn compute_measured_fraction(&self, _data: &DataTerm) -> f64 {
        (0.7 * self.angles.len() as f64 / self.get_width() as f64).min(0.9)
    }

    /// Holds out whole views, because the noise of adjacent detectors is often correlated.
    fn is_held_out(&self, index: usize) -> bool {
        let (view_count, view) =
            (self.angles.len(), index / self.sinogram_grid.width % self.angles.len());
        let interval = HOLD_OUT_INTERVAL.min(view_count);
        view_count >= MIN_VALIDATED_VIEW_COUNT && view % interval == interval / 3
    }

    fn describe_mismatch(&self) -> &'static str {
        match self.geometry.source {
            None => {
                "the angles or the rotation axis may be wrong, the beam may not be parallel, or edges may \
                 have phase-contrast fringes"
            }
            Some(_) => {
                "the angles, their direction, the distances or the rotation axis may be wrong"
            }
        }
    }
}
