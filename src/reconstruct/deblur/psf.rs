//! Point-spread functions (PSFs), and their alignment with an image's axes.

use std::ops::Range;

use pgdl_core::{ensure, ensure_memory, format_significant_digits};
use pgdl_image::statistics::compute_median;

use super::Objective;
use super::beads::average_beads;
use crate::error::ReconstructError;
use crate::io::Header;
use crate::{Error, Grid, Image, Result};

/// A Gaussian's full width at half maximum (FWHM), in standard deviations.
const FWHM_PER_SIGMA: f64 = 2.354_820_045;
/// A tail of a PSF is cropped if it holds less than this fraction of the PSF's L1 norm.
const MAX_TRUNCATED_MASS_FRACTION: f64 = 1e-6;
/// Voxel sizes whose ratio is below this value count as equal.
const MAX_VOXEL_SIZE_RATIO: f64 = 1.05;

/// A point-spread function. Any constant background is subtracted from it, and it is normalized to
/// a sum of 1, so that the result keeps the units of the input.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Psf {
    /// Samples with the image's voxel size and axes, whose origin is at index `size / 2` of each
    /// axis, or an image of beads, which are centered and averaged.
    Sampled(Box<Image>),
    /// Full widths at half maximum, in the image's length unit or else in voxels: one for all axes,
    /// or one for each of x, y and z.
    Gaussian(Vec<f64>),
    /// The PSF of a microscope.
    Optical(Objective),
}

/// A PSF in an image's memory order.
pub struct PsfKernel {
    /// Normalized to a sum of 1.
    pub weights: Vec<f32>,
    pub grid: Grid,
    /// The position of zero displacement in `grid`.
    pub origin: [usize; 3],
}

impl PsfKernel {
    /// Computes how many voxels before and after it a blurred voxel depends on along `axis`, without a
    /// tail of `max_tail_mass` on each side.
    pub fn compute_margins(&self, axis: usize, max_tail_mass: f64) -> [usize; 2] {
        let weights: Vec<f64> = self.weights.iter().copied().map(f64::from).collect();
        let range =
            find_support_range(&weights, self.grid, (axis, self.origin[axis]), max_tail_mass);
        [range.end - 1 - self.origin[axis], self.origin[axis] - range.start]
    }
}

impl Psf {
    /// Validates, crops and normalizes the PSF for an image with `image_header`.
    pub(super) fn build_kernel(&self, image_header: &Header) -> Result<PsfKernel> {
        let (weights, grid) = match self {
            Self::Sampled(psf) => {
                let (mut weights, mut grid) = align_psf_axes(psf, image_header)?;
                ensure!(
                    weights.iter().all(|weight| weight.is_finite()),
                    ReconstructError::NonFiniteArray { array_name: "PSF" }
                );
                validate_not_wrapped(&weights, grid)?;
                // A smaller array is a kernel, which has no room for a background.
                if grid.voxel_count() >= 49
                    && !grid.sizes().iter().any(|size| (2..7).contains(size))
                {
                    (weights, grid) = average_beads(&weights, grid).unwrap_or((weights, grid));
                    subtract_background(&mut weights, grid);
                }
                (weights, grid)
            }
            Self::Gaussian(fwhm) => build_gaussian_psf(fwhm, image_header)?,
            Self::Optical(objective) => objective.sample_psf(image_header)?,
        };
        let sum: f64 = weights.iter().sum();
        let l1_norm: f64 = weights.iter().map(|weight| weight.abs()).sum();
        ensure!(l1_norm > 0.0, ReconstructError::AllZeroArray { array_name: "PSF" });
        ensure!(sum > 1e-3 * l1_norm, ReconstructError::NonPositivePsfSum { sum });
        let center = grid.sizes().map(|size| size / 2);
        let support = [0, 1, 2].map(|axis| {
            find_support_range(
                &weights,
                grid,
                (axis, center[axis]),
                MAX_TRUNCATED_MASS_FRACTION * l1_norm,
            )
        });
        let cropped_grid = Grid::from(support.clone().map(|range| range.len()));
        let compute_weight = |position: [usize; 3]| {
            let uncropped_position = [0, 1, 2].map(|axis| position[axis] + support[axis].start);
            (weights[grid.linear_index(uncropped_position)] / sum) as f32
        };
        Ok(PsfKernel {
            weights: cropped_grid.iter_positions().map(compute_weight).collect(),
            grid: cropped_grid,
            origin: [0, 1, 2].map(|axis| center[axis] - support[axis].start),
        })
    }
}

/// Rejects a PSF whose origin is at index 0, so that it wraps around the corners of `grid`.
fn validate_not_wrapped(weights: &[f64], grid: Grid) -> Result<()> {
    let center = grid.sizes().map(|size| size / 2);
    let center_weight = weights[grid.linear_index(center)];
    ensure!(
        grid.sizes().iter().all(|&size| size < 4)
            || weights[0] < 2.0 * center_weight
            || weights.iter().any(|&weight| weight >= weights[0] * 1.001)
            || weights[grid.voxel_count() - 1] <= center_weight,
        ReconstructError::UncenteredPsf { corner_weight: weights[0], center_weight }
    );
    Ok(())
}

/// Subtracts a constant background from `weights`, if there is one. An image of a bead includes the
/// camera offset, which would act as a blur as wide as that image.
fn subtract_background(weights: &mut [f64], grid: Grid) {
    let compute_squared_radius = |position: [usize; 3]| {
        let compute_offset =
            |axis: usize| (position[axis] as f64 + 0.5) / grid.sizes()[axis] as f64 - 0.5;
        (0..3).map(|axis| compute_offset(axis).powi(2)).sum::<f64>()
    };
    let mut by_radius: Vec<_> =
        grid.iter_positions().map(compute_squared_radius).zip(weights.iter()).collect();
    by_radius.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut outermost_first: Vec<f32> =
        by_radius.into_iter().map(|(_, &weight)| weight as f32).collect();
    let decile_length = outermost_first.len() / 10;
    let outer_median = compute_median(&mut outermost_first[..decile_length]);
    let inner_median = compute_median(&mut outermost_first[decile_length..3 * decile_length]);
    // Unlike a background, the tails of a PSF still decay at this radius, or have minima between
    // them.
    let low_weight_count = weights.iter().filter(|&&weight| weight < 0.5 * outer_median).count();
    let is_constant = inner_median < 1.15 * outer_median && low_weight_count < decile_length;
    let background = compute_median(&mut outermost_first[..3 * decile_length]);
    let is_significant = background * weights.len() as f64 > 0.05 * weights.iter().sum::<f64>();
    if is_constant && is_significant && weights.iter().any(|&weight| weight > 2.0 * background) {
        log::info!(
            "subtracting a constant background of {} from the PSF",
            format_significant_digits(background)
        );
        weights.iter_mut().for_each(|weight| *weight -= background);
    }
}

/// Returns the index range along `axis` that remains after cropping, from each end, a tail whose
/// absolute weights sum to less than `max_tail_mass`. The range always includes `origin`.
fn find_support_range(
    weights: &[f64],
    grid: Grid,
    (axis, origin): (usize, usize),
    max_tail_mass: f64,
) -> Range<usize> {
    let mut profile = vec![0.0; grid.sizes()[axis]];
    grid.iter_positions()
        .zip(weights)
        .for_each(|(position, weight)| profile[position[axis]] += weight.abs());
    let count_tail_planes = |masses: &mut dyn Iterator<Item = &f64>| {
        masses
            .scan(0.0, |cumulative_mass, mass| {
                *cumulative_mass += mass;
                Some(*cumulative_mass)
            })
            .take_while(|&cumulative_mass| cumulative_mass < max_tail_mass)
            .count()
    };
    let (lower_half, upper_half) = profile.split_at(origin);
    count_tail_planes(&mut lower_half.iter())
        ..profile.len() - count_tail_planes(&mut upper_half[1..].iter().rev())
}

/// Transposes `psf` to the memory order of the image, and validates its shape and voxel size.
fn align_psf_axes(psf: &Image, image_header: &Header) -> Result<(Vec<f64>, Grid)> {
    let (psf_grid, image_grid) = (psf.grid(), image_header.grid());
    let has_nifti = psf.header().is_nifti() || image_header.is_nifti();
    let [mut psf_axes, mut image_axes] =
        [psf.header(), image_header].map(|header| header.get_spatial_axis_order(has_nifti));
    if psf_axes.len() != image_axes.len() {
        psf_axes.retain(|&axis| psf_grid.sizes()[axis] > 1);
        image_axes.retain(|&axis| image_grid.sizes()[axis] > 1);
    }
    let (psf_shape, image_shape) = (psf.shape().to_vec(), image_header.shape().to_vec());
    ensure!(psf.frames().len() == 1, ReconstructError::MultiFramePsf { psf_shape, image_shape });
    ensure!(
        psf_axes.len() == image_axes.len() || psf_axes.is_empty(),
        ReconstructError::PsfAxisCountMismatch {
            psf_shape,
            image_shape,
            psf_axis_count: psf_axes.len(),
            image_axis_count: image_axes.len()
        }
    );
    let (mut sizes, mut strides) = ([1; 3], [0; 3]);
    for (psf_axis, image_axis) in psf_axes.into_iter().zip(image_axes) {
        sizes[image_axis] = psf_grid.sizes()[psf_axis];
        strides[image_axis] = psf_grid.strides()[psf_axis];
        if let Some(psf_spacing) = psf.header().geometry().get_voxel_size_micrometers(psf_axis)
            && let Some(image_spacing) =
                image_header.geometry().get_voxel_size_micrometers(image_axis)
        {
            let ratio = psf_spacing / image_spacing;
            ensure!(
                sizes[image_axis] == 1
                    || ratio.max(image_spacing / psf_spacing) < MAX_VOXEL_SIZE_RATIO,
                ReconstructError::PsfVoxelSizeMismatch { ratio }
            );
        }
    }
    let get_weight = |position: [usize; 3]| {
        f64::from(psf.samples()[(0..3).map(|axis| position[axis] * strides[axis]).sum::<usize>()])
    };
    Ok((Grid::from(sizes).iter_positions().map(get_weight).collect(), sizes.into()))
}

/// Samples an unnormalized Gaussian to four standard deviations. See [`Psf::Gaussian`] for `fwhm`.
fn build_gaussian_psf(fwhm: &[f64], image_header: &Header) -> Result<(Vec<f64>, Grid)> {
    let (image_grid, spacing) = (image_header.grid(), image_header.geometry().spacing());
    let (image_sizes, axis_count) = (image_grid.sizes(), image_grid.dimension_count());
    ensure!(
        fwhm.len() == 1 || fwhm.len() == axis_count,
        ReconstructError::FwhmCountMismatch { fwhm_count: fwhm.len(), axis_count }
    );
    ensure!(
        fwhm.iter().all(|&width| width >= 0.0),
        Error::from_parameter("fwhm", "non-negative widths", format!("{fwhm:?}"))
    );
    let fwhm_voxels = [0, 1, 2].map(|axis| {
        if image_sizes[axis] > 1 { fwhm[axis % fwhm.len()] / spacing[axis] } else { 0.0 }
    });
    ensure!(
        (0..3).all(|axis| fwhm_voxels[axis] <= image_sizes[axis] as f64 / 2.0),
        ReconstructError::FwhmTooLarge {
            fwhm_voxels,
            grid: image_grid,
            spacing,
            unit: image_header.geometry().unit.map(|unit| unit.to_string()).unwrap_or_default(),
        }
    );
    log::debug!("PSF FWHM: {fwhm_voxels:.2?} voxels");
    let grid = Grid::from(
        fwhm_voxels.map(|width| 2 * (4.0 * width / FWHM_PER_SIGMA).round() as usize + 1),
    );
    ensure_memory(12 * grid.voxel_count())?;
    let compute_weight = |position: [usize; 3]| {
        let compute_offset_in_sigmas = |axis: usize| {
            position[axis].abs_diff(grid.sizes()[axis] / 2) as f64 * FWHM_PER_SIGMA
                / fwhm_voxels[axis].max(1e-9)
        };
        (-0.5 * (0..3).map(|axis| compute_offset_in_sigmas(axis).powi(2)).sum::<f64>()).exp()
    };
    Ok((grid.iter_positions().map(compute_weight).collect(), grid))
}
