//! The weighted samples to which a group of Gaussians is fitted.

use glam::DVec3;

use super::samples::{Samples, compute_dot_product};
use super::{Baseline, Decomposition, Gaussian};
use crate::analysis::coordinates::to_dvec3;
use crate::analysis::locate::geometry::{FrameGeometry, VoxelBox};
use crate::filter::add_scaled;

/// The radius of a window, in standard deviations. Beyond it, a Gaussian has under 1% of the Fisher
/// information about its position.
const WINDOW_RADIUS: f64 = 3.3;
/// The additional radius in local units, which gives a narrow Gaussian some background.
const WINDOW_MARGIN: f64 = 1.0;
/// Wide Gaussians are fitted to block means, with at least this many blocks per standard deviation.
/// The first value is used that limits the bounding box to the requested number of blocks.
const BLOCKS_PER_WIDTH: [f64; 5] = [2.0, 1.4, 1.0, 0.7, 0.5];
/// The number of blocks in the bounding box during the search, and for the final measurement.
const SEARCH_BLOCK_COUNT: usize = 8_000;
const MEASUREMENT_BLOCK_COUNT: usize = 30_000;
/// A window whose diameter exceeds this fraction of the frame is confounded with the background.
const MAX_LOCAL_FRACTION: f64 = 0.7;

/// The factors by which a fit may widen a new Gaussian and a component. In a window that is much
/// too small, the amplitude is confounded with the baseline.
const MAX_CANDIDATE_GROWTH: f64 = 3.0;
const MAX_COMPONENT_GROWTH: f64 = 1.6;

/// The samples around a group of Gaussians, with the background and other components subtracted.
pub struct Window {
    pub samples: Samples,
    /// The terms that are fitted in addition to the Gaussians.
    pub baseline: Baseline,
    /// The largest standard deviation that the samples determine.
    pub max_width: f64,
    /// See [`FrameGeometry::center_limits`].
    pub center_limits: [DVec3; 2],
    pub voxel_count: usize,
    /// The part of the residual's chi-square that the block means omit.
    pub within_block_cost: f64,
    /// The largest magnitude of the sum of all components, at any voxel of the window.
    pub max_signal: f32,
}

/// Computes the radius of the window of `gaussian`, in its standard deviations.
fn compute_window_radius(gaussian: &Gaussian) -> f64 {
    WINDOW_RADIUS + WINDOW_MARGIN / gaussian.compute_width()
}

/// Computes the bounding box of the window of `gaussians`.
pub fn compute_window_box(gaussians: &[Gaussian], geometry: &FrameGeometry) -> VoxelBox {
    let boxes = gaussians
        .iter()
        .map(|gaussian| gaussian.compute_bounding_box(compute_window_radius(gaussian), geometry));
    boxes.fold(VoxelBox::EMPTY, VoxelBox::compute_union)
}

/// Returns the number of blocks for the search. It is smaller on an irregular background, whose
/// error limits the precision.
fn get_search_block_count(decomposition: &Decomposition) -> usize {
    if decomposition.baseline == Baseline::Constant {
        SEARCH_BLOCK_COUNT / 4
    } else {
        SEARCH_BLOCK_COUNT
    }
}

/// Selects the size of the blocks that are averaged in `bounds`, for Gaussians of at least
/// `min_width` along every axis.
fn select_block_sizes(
    bounds: VoxelBox,
    min_width: f64,
    max_block_count: usize,
    geometry: &FrameGeometry,
) -> [usize; 3] {
    let mut block_sizes = [1; 3];
    for blocks_per_width in BLOCKS_PER_WIDTH {
        block_sizes = geometry
            .convert_to_voxels(min_width / blocks_per_width)
            .map(|size| (size as usize).max(1));
        let block_counts = (0..3)
            .map(|axis| bounds.end[axis].saturating_sub(bounds.start[axis]) / block_sizes[axis]);
        if block_counts.product::<usize>() <= max_block_count {
            break;
        }
    }
    block_sizes
}

impl Window {
    /// Gathers the samples around `components`, which `decomposition` has subtracted already.
    pub fn from_components(decomposition: &Decomposition, components: &[Gaussian]) -> Self {
        Self::gather_samples(decomposition, components, get_search_block_count(decomposition))
            .restore_components(components)
    }

    /// Like [`Self::from_components`], at the resolution that attains the Cramér-Rao bound.
    pub fn for_measurement(decomposition: &Decomposition, components: &[Gaussian]) -> Self {
        Self::gather_samples(decomposition, components, MEASUREMENT_BLOCK_COUNT)
            .restore_components(components)
    }

    /// Gathers the samples of the residual around `gaussians`.
    pub fn from_residual(decomposition: &Decomposition, gaussians: &[Gaussian]) -> Self {
        Self::gather_samples(decomposition, gaussians, get_search_block_count(decomposition))
    }

    /// Adds `components` to the samples of the residual.
    fn restore_components(mut self, components: &[Gaussian]) -> Self {
        self.max_width *= MAX_COMPONENT_GROWTH / MAX_CANDIDATE_GROWTH;
        // Only the residual is averaged, so the blocks do not widen the fitted Gaussians.
        for component in components {
            let profile = self.samples.compute_profile(component);
            add_scaled(&mut self.samples.standardized_values, &profile, component.amplitude as f32);
        }
        self
    }

    fn gather_samples(
        decomposition: &Decomposition,
        gaussians: &[Gaussian],
        max_block_count: usize,
    ) -> Self {
        let geometry = decomposition.geometry;
        let (min_width, max_width) = gaussians
            .iter()
            .map(Gaussian::compute_principal_axes)
            .fold((f64::MAX, 1.0), |(min, max), axes| {
                (axes.min_width.min(min), axes.max_width.max(max))
            });
        let spans_frame = decomposition.baseline == Baseline::Quadratic
            && 2.0 * (WINDOW_RADIUS * min_width + WINDOW_MARGIN)
                > MAX_LOCAL_FRACTION * geometry.max_extent;
        let (bounds, baseline) = match decomposition.baseline {
            _ if spans_frame => {
                (VoxelBox { start: [0; 3], end: geometry.grid.sizes() }, Baseline::Quadratic)
            }
            Baseline::Zero => (compute_window_box(gaussians, geometry), Baseline::Zero),
            _ => (compute_window_box(gaussians, geometry), Baseline::Constant),
        };
        let block_sizes = select_block_sizes(bounds, min_width, max_block_count, geometry);
        let block_center = (to_dvec3(block_sizes) - 1.0) / 2.0;
        let block_count = (0..3)
            .map(|axis| {
                bounds.end[axis].saturating_sub(bounds.start[axis]).div_ceil(block_sizes[axis])
            })
            .product();
        let mut window = Self {
            samples: Samples::with_capacity(gaussians[0].center, block_count),
            baseline,
            max_width: MAX_CANDIDATE_GROWTH * max_width,
            center_limits: geometry.center_limits,
            voxel_count: 0,
            within_block_cost: 0.0,
            max_signal: 0.0,
        };
        let radii: Vec<f64> = gaussians.iter().map(compute_window_radius).collect();
        let mut chords = Vec::new();
        for [_, y, z] in bounds.iter_rows(block_sizes) {
            let row = (to_dvec3([0, y, z]) + block_center).with_x(0.0);
            chords.clear();
            chords.extend(
                (gaussians.iter().zip(&radii))
                    .filter_map(|(gaussian, &radius)| gaussian.find_chord(row, radius, geometry)),
            );
            for x in (bounds.start[0]..bounds.end[0]).step_by(block_sizes[0]) {
                let center_x = x as f64 + block_center.x;
                if !spans_frame && !chords.iter().any(|&[min, max]| (min..=max).contains(&center_x))
                {
                    continue;
                }
                let start = [x, y, z];
                if block_sizes == [1; 3] {
                    window.add_voxel(decomposition, start);
                } else {
                    let end =
                        [0, 1, 2].map(|axis| bounds.end[axis].min(start[axis] + block_sizes[axis]));
                    window.add_block(decomposition, VoxelBox { start, end });
                }
            }
        }
        window
    }

    /// Counts the voxel at `index` and returns its residual and reciprocal sigma, if it is valid.
    #[inline]
    fn read_voxel(&mut self, decomposition: &Decomposition, index: usize) -> Option<(f32, f32)> {
        let value = Some(decomposition.residual[index]).filter(|value| !value.is_nan())?;
        let signal = (decomposition.corrected[index] - value).abs();
        if signal > self.max_signal {
            self.max_signal = signal;
        }
        self.voxel_count += 1;
        Some((value, decomposition.inverse_sigmas[index]))
    }

    /// Adds the voxel at `position` as a sample, if it is valid.
    #[inline]
    fn add_voxel(&mut self, decomposition: &Decomposition, position: [usize; 3]) {
        let geometry = decomposition.geometry;
        let index = geometry.grid.linear_index(position);
        if let Some((value, inverse_sigma)) = self.read_voxel(decomposition, index) {
            self.samples.push(geometry.voxel_to_local * to_dvec3(position), value, inverse_sigma);
        }
    }

    /// Adds the weighted mean of the valid voxels of `block` as a sample, if there are any.
    fn add_block(&mut self, decomposition: &Decomposition, VoxelBox { start, end }: VoxelBox) {
        let geometry = decomposition.geometry;
        let (mut total_weight, mut sum, mut square_sum, mut moment) = (0.0, 0.0, 0.0, DVec3::ZERO);
        for z in start[2]..end[2] {
            for y in start[1]..end[1] {
                let mut position = to_dvec3([start[0], y, z]);
                let row_index = geometry.grid.linear_index([0, y, z]);
                for index in row_index + start[0]..row_index + end[0] {
                    if let Some((value, inverse_sigma)) = self.read_voxel(decomposition, index) {
                        let (value, weight) = (f64::from(value), f64::from(inverse_sigma).powi(2));
                        total_weight += weight;
                        sum += weight * value;
                        square_sum += weight * value * value;
                        moment += weight * position;
                    }
                    position.x += 1.0;
                }
            }
        }
        if total_weight > 0.0 {
            let variance = total_weight.recip();
            self.within_block_cost += square_sum - sum * sum * variance;
            self.samples.push(
                geometry.voxel_to_local * (moment * variance),
                (sum * variance) as f32,
                total_weight.sqrt() as f32,
            );
        }
    }

    /// Computes the sum of the squared values of `gaussian` over the noise variance.
    pub fn compute_energy(&self, gaussian: &Gaussian) -> f64 {
        let profile = self.samples.compute_profile(gaussian);
        gaussian.amplitude.powi(2) * compute_dot_product(&profile, &profile)
    }

    /// Fits the amplitude of `gaussian` and the baseline's constant by linear regression. Returns
    /// the amplitude and its z-score under white noise.
    pub fn regress_amplitude(&self, gaussian: &Gaussian) -> (f64, f64) {
        /// With less of its energy left, the profile is constant to within rounding.
        const MIN_ENERGY_FRACTION: f64 = 1e-10;
        let mut profile = self.samples.compute_profile(gaussian);
        let min_energy = MIN_ENERGY_FRACTION * compute_dot_product(&profile, &profile);
        if self.baseline != Baseline::Zero {
            let mean = self.samples.regress_constant(&profile);
            add_scaled(&mut profile, &self.samples.inverse_sigmas, -mean as f32);
        }
        let energy = compute_dot_product(&profile, &profile);
        let product = compute_dot_product(&profile, &self.samples.standardized_values);
        if energy > min_energy { (product / energy, product / energy.sqrt()) } else { (0.0, 0.0) }
    }
}
