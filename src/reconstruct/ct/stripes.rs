//! Finds the offsets of single detectors, which are stripes in a sinogram and rings in its slice.
//!
//! The fourth difference along the detector removes the object except at its edges. Those move between
//! views, so the median over the views leaves the fourth difference of the offsets.

use std::ops::Range;

use pgdl_image::statistics::{compute_median, estimate_robust_std};
use rayon::prelude::*;

use super::defects::OUTLIER_THRESHOLD;
use super::sinogram::Sinogram;
use crate::filter::add_scaled;

/// A detector is faulty only if it deviates in each of this many parts of the scan.
pub const SCAN_PART_COUNT: usize = 4;
const KERNEL: [f32; 5] = [1.0 / 6.0, -4.0 / 6.0, 1.0, -4.0 / 6.0, 1.0 / 6.0];
const RADIUS: usize = KERNEL.len() / 2;
/// The largest number of adjacent detectors with a common offset.
const MAX_STRIPE_WIDTH: usize = 8;
/// A stripe explains at least this fraction of the energy of the differences around it.
const MIN_EXPLAINED_FRACTION: f32 = 0.7;
const DECONVOLUTION_STEP_COUNT: usize = 200;

fn compute_dot_product(a: &[f32], b: &[f32]) -> f32 {
    crate::reconstruct::operator::compute_dot_product(a, b) as f32
}

/// Convolves `values` with [`KERNEL`], as if they were 0 beyond their ends.
fn compute_differences(values: &[f32]) -> Vec<f32> {
    let padded = [&[0.0; RADIUS], values, &[0.0; RADIUS]].concat();
    padded.windows(KERNEL.len()).map(|window| compute_dot_product(window, &KERNEL)).collect()
}

/// Returns whether the object explains a stripe of `offset` at `detectors`: an edge that is concentric
/// with the rotation axis causes `differences` on both sides of it, and a detector only on one.
fn has_mirror_image(
    differences: &[f32],
    (detectors, offset): (&Range<usize>, f32),
    axis_position: f64,
    noise_level: f32,
) -> bool {
    let sum = (2.0 * axis_position).round() as usize;
    let dilate = |start: usize, end: usize| start.saturating_sub(RADIUS)..end + RADIUS;
    let mirror =
        dilate((sum + 1).saturating_sub(detectors.end), (sum + 1).saturating_sub(detectors.start));
    // A wire on the axis is its own mirror image, but cannot lower the attenuation.
    let is_wire = offset > 0.0 && (detectors.start + detectors.end - 1).abs_diff(sum) <= 1;
    let mut others = mirror.filter(|other| !dilate(detectors.start, detectors.end).contains(other));
    is_wire
        || others.any(|other| {
            differences
                .get(other)
                .is_some_and(|value| value.abs() > noise_level.max(0.1 * offset.abs()))
        })
}

/// Finds the runs of detectors whose common offset explains `differences` above `threshold`, by
/// matching pursuit. Returns each with its offset.
fn find_stripes(differences: &[f32], threshold: f32) -> Vec<(Range<usize>, f32)> {
    let (mut residual, mut stripes) = (differences.to_vec(), Vec::new());
    let atoms: Vec<Vec<f32>> = (1..=MAX_STRIPE_WIDTH)
        .map(|width| {
            compute_differences(&[&[0.0; RADIUS][..], &vec![1.0; width], &[0.0; RADIUS]].concat())
        })
        .collect();
    while stripes.len() < differences.len() / 4 {
        let fit_atom = |(start, window): (usize, &[f32]), atom: &[f32]| {
            let product = compute_dot_product(window, atom);
            let offset = product / compute_dot_product(atom, atom);
            let energy = offset * product;
            (offset.abs() > threshold
                && energy > MIN_EXPLAINED_FRACTION * compute_dot_product(window, window))
            .then_some((energy, start, atom.len(), offset))
        };
        let fits = atoms.iter().flat_map(|atom| {
            residual.windows(atom.len()).enumerate().filter_map(|window| fit_atom(window, atom))
        });
        let Some((_, start, length, offset)) = fits.max_by(|a, b| a.0.total_cmp(&b.0)) else {
            break;
        };
        residual[start..start + length].fill(0.0);
        stripes.push((start + RADIUS..start + length - RADIUS, offset));
    }
    stripes
}

impl Sinogram {
    /// Computes, for each slice and detector, the median difference in each part of the scan. It is 0 at
    /// the ends of the detector.
    fn compute_part_medians(&self) -> Vec<[f32; SCAN_PART_COUNT]> {
        let grid = self.grid;
        let compute_medians = |index: usize| {
            let (detector, slice) = (index % grid.width, index / grid.width);
            if !(RADIUS..grid.width - RADIUS).contains(&detector) {
                return [0.0; SCAN_PART_COUNT];
            }
            let compute_difference = |view: usize| {
                let start = grid.linear_index([detector - RADIUS, view, slice]);
                compute_dot_product(&self.values[start..], &KERNEL)
            };
            std::array::from_fn(|part| {
                let views = part * grid.height / SCAN_PART_COUNT
                    ..(part + 1) * grid.height / SCAN_PART_COUNT;
                compute_median(&mut views.map(compute_difference).collect::<Vec<_>>()) as f32
            })
        };
        (0..grid.width * grid.depth).into_par_iter().map(compute_medians).collect()
    }

    /// Removes the weight of the detectors whose offset is an outlier and exceeds `min_offset`, and
    /// interpolates them.
    pub(super) fn remove_outlying_detectors(
        &mut self,
        axis_position: Option<f64>,
        min_offset: f32,
    ) {
        let (width, length, medians) =
            (self.grid.width, self.get_slice_length(), self.compute_part_medians());
        let means: Vec<f32> = medians
            .iter()
            .map(|parts| parts.iter().sum::<f32>() / SCAN_PART_COUNT as f32)
            .collect();
        let scale = estimate_robust_std(&means) as f32;
        let select_common_part = |parts: &[f32; SCAN_PART_COUNT]| {
            let [min, max] =
                [f32::min, f32::max].map(|select| parts.iter().copied().fold(parts[0], select));
            min.max(0.0) + max.min(0.0)
        };
        let differences: Vec<f32> = medians.iter().map(select_common_part).collect();
        // An offset is fitted more precisely than one difference is measured.
        let threshold = (OUTLIER_THRESHOLD * scale / compute_dot_product(&KERNEL, &KERNEL).sqrt())
            .max(min_offset);
        let slices = self.weights.par_chunks_mut(length).zip(differences.par_chunks(width));
        slices.for_each(|(weights, differences)| {
            for (detectors, offset) in find_stripes(differences, threshold) {
                if axis_position.is_none_or(|position| {
                    !has_mirror_image(differences, (&detectors, offset), position, 3.0 * scale)
                }) {
                    weights.chunks_mut(width).for_each(|view| view[detectors.clone()].fill(0.0));
                }
            }
        });
        self.interpolate_missing();
    }

    /// Subtracts the Wiener estimate of each detector's offset. Returns the variance of the offsets, which
    /// is 0 unless the two halves of the scan clearly agree on them.
    pub fn remove_rings(&mut self, axis_position: f64) -> f64 {
        let (grid, length) = (self.grid, self.get_slice_length());
        if grid.height < 2 * SCAN_PART_COUNT || grid.width < 16 {
            return 0.0;
        }
        let medians = self.compute_part_medians();
        let [differences, errors] = [1.0, -1.0].map(|sign| -> Vec<f32> {
            medians.iter().map(|[a, b, c, d]| (a + b + sign * (c + d)) / 4.0).collect()
        });
        let mirror_sum = (2.0 * axis_position).round() as usize;
        let estimate_asymmetric_variance = |values: &[f32]| {
            let pairs = values.chunks(grid.width).flat_map(|row| {
                (0..mirror_sum / 2)
                    .filter_map(|index| Some(row.get(index)? - row.get(mirror_sum - index)?))
            });
            0.5 * estimate_robust_std(&pairs.collect::<Vec<_>>()).powi(2)
        };
        let [total_variance, error_variance] =
            [&differences, &errors].map(|values| estimate_asymmetric_variance(values));
        if total_variance <= (2.0 + 12.0 / (differences.len() as f64).sqrt()) * error_variance {
            return 0.0;
        }
        let variance =
            (total_variance - error_variance) / f64::from(compute_dot_product(&KERNEL, &KERNEL));
        log::debug!("the detectors have offsets of {:.3e}", variance.sqrt());
        let (damping, limit) =
            ((error_variance / variance) as f32, 3.0 * total_variance.sqrt() as f32);
        let step = (KERNEL.iter().map(|tap| tap.abs()).sum::<f32>().powi(2) + damping).recip();
        let slices = self.values.par_chunks_mut(length).zip(differences.par_chunks(grid.width));
        slices.for_each(|(slice, differences)| {
            let mut offsets = vec![0.0; grid.width];
            for _ in 0..DECONVOLUTION_STEP_COUNT {
                let mut residual = compute_differences(&offsets);
                for (value, &difference) in residual.iter_mut().zip(differences) {
                    // A larger difference is an edge of the object.
                    *value = if difference.abs() < limit { difference - *value } else { 0.0 };
                }
                offsets.iter_mut().for_each(|offset| *offset *= 1.0 - step * damping);
                add_scaled(&mut offsets, &compute_differences(&residual), step);
            }
            slice.chunks_mut(grid.width).for_each(|view| add_scaled(view, &offsets, -1.0));
        });
        variance
    }
}
