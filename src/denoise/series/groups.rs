//! A non-local Wiener filter across the component images of a series.
//!
//! The network sees one component at a time. Voxels of similar tissue also constrain each other's
//! components, wherever they are, as in NL-Bayes (Lebrun et al. 2013).

use nalgebra::DMatrix;
use pgdl_image::statistics::compute_median;
use rayon::prelude::*;

use super::matrix::center_rows;
use crate::noise::smoothstep;

const MAX_GROUP_SIZE: usize = 384;
/// The largest weight of the filter's estimate, beside the network's.
const MAX_BLEND_WEIGHT: f64 = 0.5;
/// The weight falls to 0 between these multiples of the group's median change. A voxel that changes
/// more is unlike its group, such as in a small lesion.
const OUTLIER_RANGE: [f64; 2] = [1.5, 2.5];

/// Splits `voxels` at the median of their most variable column of `pilot`, recursively.
fn split_into_groups<'a>(pilot: &DMatrix<f32>, voxels: &'a mut [usize]) -> Vec<&'a [usize]> {
    if voxels.len() <= MAX_GROUP_SIZE {
        return vec![voxels];
    }
    let sample: Vec<usize> = voxels.iter().copied().step_by(voxels.len() / 128).collect();
    let column = pilot.column(pilot.select_rows(&sample).row_variance_tr().imax());
    let middle = voxels.len() / 2;
    voxels.select_nth_unstable_by(middle, |&a, &b| column[a].total_cmp(&column[b]));
    let (lower, upper) = voxels.split_at_mut(middle);
    let (mut groups, upper_groups) =
        rayon::join(|| split_into_groups(pilot, lower), || split_into_groups(pilot, upper));
    groups.extend(upper_groups);
    groups
}

/// Computes the change to `pilot` in one group. Both matrices have one column per voxel.
fn compute_group_change(noisy: DMatrix<f32>, pilot: DMatrix<f32>) -> Option<DMatrix<f32>> {
    let [mut noisy_deviations, mut pilot_deviations] = [noisy.clone(), pilot.clone()];
    center_rows(&mut noisy_deviations);
    center_rows(&mut pilot_deviations);
    let (component_count, voxel_count) = pilot.shape();
    let pilot_deviations = pilot_deviations.cast::<f64>();
    let covariance = &pilot_deviations * pilot_deviations.transpose() / voxel_count as f64
        + DMatrix::identity(component_count, component_count);
    let precision = covariance.cholesky()?.inverse();
    // The expected squared errors per voxel. The network's follows from the identity that the
    // correction and the error of an optimal denoiser add up to the noise.
    let filter_error = component_count as f64 - precision.trace();
    let compute_mean_square =
        |matrix: &DMatrix<f32>| f64::from(matrix.norm_squared()) / voxel_count as f64;
    let correction = noisy - pilot;
    let network_error = component_count as f64 - compute_mean_square(&correction);
    let mut change = correction - precision.cast::<f32>() * noisy_deviations;
    let optimal_weight =
        0.5 + 0.5 * (network_error - filter_error) / compute_mean_square(&change).max(1e-9);
    let weight = optimal_weight.clamp(0.0, MAX_BLEND_WEIGHT);
    let norms: Vec<f32> = change.column_iter().map(|column| column.norm()).collect();
    let median_norm = compute_median(&mut norms.clone()).max(f64::MIN_POSITIVE);
    for (mut column, norm) in change.column_iter_mut().zip(norms) {
        let [low, high] = OUTLIER_RANGE;
        column *= (weight * smoothstep(high, low, f64::from(norm) / median_norm)) as f32;
    }
    Some(change)
}

/// Refines `pilot`, the network's estimate for the component images `noisy`, at the voxels that are
/// not `is_excluded`. The noise of `noisy` has unit variance.
pub fn refine_components(noisy: &DMatrix<f32>, pilot: &mut DMatrix<f32>, is_excluded: &[bool]) {
    let mut voxels: Vec<usize> = (0..noisy.nrows()).filter(|&index| !is_excluded[index]).collect();
    // Batches bound the memory of the changes.
    for groups in split_into_groups(pilot, &mut voxels).chunks(256) {
        let compute_change = |&group: &&[usize]| {
            let [noisy, pilot] = [noisy, pilot].map(|images| images.select_rows(group).transpose());
            compute_group_change(noisy, pilot)
        };
        let changes: Vec<_> = groups.par_iter().map(compute_change).collect();
        for (group, change) in groups.iter().zip(changes) {
            for (&voxel, column) in group.iter().zip(change.iter().flat_map(DMatrix::column_iter)) {
                pilot
                    .row_mut(voxel)
                    .iter_mut()
                    .zip(column)
                    .for_each(|(value, delta)| *value += delta);
            }
        }
    }
}
