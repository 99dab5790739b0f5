//! The cluster table of a map of z or t statistics, whose background is zero.

mod classification;
mod clusters;
mod distribution;
mod peak_fit;
mod random_field;

use glam::DVec3;
use pgdl_core::ensure;
use pgdl_image::statistics::is_mask_value_set;

pub use self::classification::ValueStatistics;
use self::clusters::{Cluster, find_clusters};
use self::distribution::StatisticDistribution;
use self::peak_fit::fit_peaks;
use self::random_field::{RandomField, compute_fwhm, estimate_correlation};
use super::geometry::FrameGeometry;
use super::{BackgroundModel, ClusterPeak, Detection, FrameDetections, LocateOptions, MapSummary};
use crate::Result;
use crate::error::AnalysisError;

/// The conventional cluster-forming threshold on a z-score, a one-sided p of about 0.001.
const DEFAULT_THRESHOLD: f64 = 3.1;
/// Gaussians are fitted to at most this many peaks of significant clusters.
const MAX_FITTED_PEAK_COUNT: usize = 2000;

/// Lists the peaks of the clusters of `frame`, a map of t statistics with `dof` degrees of freedom,
/// or else of z-scores.
pub fn list_cluster_peaks(
    frame_index: usize,
    frame: &[f32],
    mask: Option<&[f32]>,
    dof: Option<f64>,
    geometry: &FrameGeometry,
    options: &LocateOptions,
) -> Result<FrameDetections> {
    let grid = geometry.grid;
    let is_in_mask = |index: usize| mask.is_none_or(|mask| is_mask_value_set(mask[index]));
    ensure!(
        (0..frame.len()).any(|index| is_in_mask(index) && frame[index].is_finite()),
        AnalysisError::TooFewValidVoxels { frame_index, voxel_count: 0, min_count: 1 }
    );
    // A value of 0 marks a voxel outside the brain, or below the map's own threshold.
    let values: Vec<f32> = (frame.iter().enumerate())
        .map(
            |(index, &value)| if value.is_normal() && is_in_mask(index) { value } else { f32::NAN },
        )
        .collect();
    let statistics = ValueStatistics::new(frame, grid);
    let is_censored = statistics.as_ref().is_some_and(ValueStatistics::is_censored);
    let applied_threshold = statistics
        .filter(ValueStatistics::is_thresholded)
        .map(|statistics| f64::from((statistics.min_magnitude as f32).next_down()));
    let is_thresholded = applied_threshold.is_some();
    let is_searched: Vec<bool> = (0..frame.len())
        .map(|index| if is_censored { is_in_mask(index) } else { !values[index].is_nan() })
        .collect();

    let (sigma, distribution) = (options.sigma.unwrap_or(1.0), StatisticDistribution::new(dof));
    let standardized: Vec<f32> =
        values.iter().map(|&value| (f64::from(value) / sigma) as f32).collect();
    let correlation = estimate_correlation(&standardized, grid);
    let field = RandomField::new(distribution, &is_searched, grid, correlation);
    let given_threshold = options.threshold.into_iter().chain(applied_threshold).reduce(f64::max);
    let threshold =
        given_threshold.unwrap_or(sigma * distribution.convert_z_score(DEFAULT_THRESHOLD));

    let clusters = find_clusters(&values, threshold, options.min_size.unwrap_or(1), geometry);
    let (mut detections, mut cluster_count) = (Vec::new(), 0);
    let (mut fitted_rows, mut fitted_peak_indices) = (Vec::new(), Vec::new());
    for cluster in &clusters {
        let compute_peak_p = |index: usize| field.compute_peak_p(standardized[index].abs().into());
        let cluster_p = field.compute_cluster_p(cluster.voxel_indices.len(), threshold / sigma);
        // Each of the two tests gets half of the error rate.
        let is_significant = compute_peak_p(cluster.peak_indices[0]).min(cluster_p.unwrap_or(1.0))
            <= options.rate / 2.0;
        if !is_significant && given_threshold.is_none() {
            continue;
        }
        cluster_count += 1;
        let coordinates = &geometry.coordinates;
        let size = cluster.voxel_indices.len() as f64 * coordinates.compute_voxel_volume();
        let centre_of_mass = coordinates
            .map_local_to_world(compute_center_of_mass(cluster, &values, geometry))
            .into();
        for (peak, &index) in (1..).zip(&cluster.peak_indices) {
            if is_significant && fitted_rows.len() < MAX_FITTED_PEAK_COUNT {
                fitted_rows.push(detections.len());
                fitted_peak_indices.push(index);
            }
            let voxels = cluster.voxel_indices.len();
            detections.push(Detection {
                position: coordinates
                    .map_local_to_world(coordinates.map_index_to_local(index))
                    .into(),
                voxel: grid.unravel_index(index).map(|coordinate| coordinate as f64),
                amplitude: values[index].into(),
                score: standardized[index].into(),
                centre_of_mass,
                volume: size,
                fit: None,
                cluster: Some(ClusterPeak {
                    id: cluster_count,
                    peak,
                    voxels,
                    size,
                    peak_p: compute_peak_p(index),
                    cluster_p,
                }),
            });
        }
    }
    if let Some(correlation) = correlation {
        let fits = fit_peaks(standardized, &fitted_peak_indices, correlation, sigma, geometry);
        fitted_rows.into_iter().zip(fits).for_each(|(row, fit)| detections[row].fit = fit);
    }

    let compute_world_fwhm = |axis: usize, correlation: f64| match grid.sizes()[axis] {
        1 => 0.0,
        _ => {
            compute_fwhm(correlation)
                * geometry.voxel_to_local.col(axis).length()
                * geometry.coordinates.unit_length
        }
    };
    let summary = MapSummary {
        dof,
        is_thresholded,
        fwhm: correlation
            .map(|correlation| [0, 1, 2].map(|axis| compute_world_fwhm(axis, correlation[axis]))),
        search_voxels: is_searched.iter().filter(|&&is_searched| is_searched).count(),
        clusters: cluster_count,
        insignificant_clusters: clusters.len() - cluster_count,
    };
    Ok(FrameDetections {
        detections,
        sigma,
        correlation: correlation.unwrap_or_default(),
        threshold,
        background: BackgroundModel::Zero,
        map: Some(summary),
    })
}

/// Computes the center of mass of `cluster` in local coordinates, weighted by `values`.
fn compute_center_of_mass(cluster: &Cluster, values: &[f32], geometry: &FrameGeometry) -> DVec3 {
    let (moment, mass) =
        cluster.voxel_indices.iter().fold((DVec3::ZERO, 0.0), |(moment, mass), &index| {
            let weight = f64::from(values[index]);
            (moment + weight * geometry.coordinates.map_index_to_local(index), mass + weight)
        });
    moment / mass
}
