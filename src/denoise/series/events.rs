//! Finds the signal of single frames, such as flashes, which no low-rank model represents.

use nalgebra::DMatrix;
use pgdl_image::statistics::compute_median;
use rayon::prelude::*;

use super::SeriesAnalysis;
use super::matrix::iter_frames_mut;
use crate::filter::{apply_gaussian_filter, build_gaussian_kernels, compute_dc_gain};
use crate::noise::cells::CellLayout;
use crate::noise::{NoiseDistribution, dct, smoothstep};

/// For each scale: the standard deviations, in voxels, of the Gaussian filters that detect an event
/// and that estimate it. The second is narrower, so that an event keeps its height.
pub const SCALES: [[f64; 2]; 4] = [[0.0, 0.0], [1.0, 0.0], [2.0, 1.0], [4.0, 2.0]];
/// The scales whose events are estimated without smoothing.
pub const FINE_SCALES: &[[f64; 2]] = SCALES.split_at(2).0;
/// An event is kept in part from the first z-score, and entirely from the second. Single voxels
/// are far more numerous than events of other scales, so their z-scores must be higher by 1.
const Z_SCORE_RANGE: [f64; 2] = [3.5, 5.5];
/// The standard deviation, in voxels, of the Gaussian that averages the bias of an event.
const BIAS_FILTER_SIGMA: f64 = 1.0;

#[derive(Clone, Copy)]
struct EventSample {
    voxel: u32,
    /// The fraction of the residual that was subtracted, which is `value`.
    weight: f32,
    value: f32,
}

/// The samples of each frame that belong to an event.
pub struct EventSamples(Vec<Vec<EventSample>>);

fn get_filter_widths(analysis: &SeriesAnalysis, sigma: f64) -> [f64; 3] {
    analysis.slice_layout.spatial_axes().map(|is_spatial| sigma * f64::from(is_spatial))
}

fn blur_frame(frame: &[f32], analysis: &SeriesAnalysis, sigma: f64) -> Vec<f32> {
    if sigma == 0.0 {
        return frame.to_vec();
    }
    apply_gaussian_filter(
        frame,
        analysis.slice_layout.image_grid(),
        get_filter_widths(analysis, sigma),
        [1; 3],
    )
    .0
}

/// Measures the noise of `residual` after a blur of `sigma`, as a median over frames and voxels.
/// The result is at least that for white noise.
fn measure_blurred_noise(residual: &DMatrix<f32>, analysis: &SeriesAnalysis, sigma: f64) -> f32 {
    const NORMAL_MEDIAN_MAGNITUDE: f64 = 0.6745;
    let (voxel_count, frame_count) = residual.shape();
    let frames = residual.as_slice().par_chunks(voxel_count).step_by(frame_count.div_ceil(7));
    let sample_magnitudes = |frame| {
        let voxels = blur_frame(frame, analysis, sigma).into_iter().zip(&analysis.is_excluded);
        let valid_voxels = voxels.filter(|(_, is_excluded)| !**is_excluded);
        valid_voxels.step_by(voxel_count >> 14 | 1).map(|(value, _)| value.abs())
    };
    let mut magnitudes: Vec<f32> = frames.flat_map_iter(sample_magnitudes).collect();
    let kernels = build_gaussian_kernels(
        analysis.slice_layout.image_grid(),
        get_filter_widths(analysis, sigma),
    );
    let energy: f32 =
        kernels.iter().map(|kernel| kernel.iter().map(|x| x * x).sum::<f32>()).product();
    let white_noise = energy.sqrt() / compute_dc_gain(&kernels) as f32;
    white_noise.max((compute_median(&mut magnitudes) / NORMAL_MEDIAN_MAGNITUDE) as f32)
}

/// Subtracts from each frame of `residual`, which is mostly noise, its significant structures.
/// Returns the samples that were subtracted without smoothing, and so with their noise.
pub fn subtract_events(
    residual: &mut DMatrix<f32>,
    analysis: &SeriesAnalysis,
    scales: &[[f64; 2]],
) -> EventSamples {
    let mut samples = vec![Vec::new(); residual.ncols()];
    // Sparse photons have a sigma factor under 1, but each of them is as large as at higher counts.
    let is_poisson = matches!(analysis.noise.distribution, NoiseDistribution::Poisson { .. });
    let get_response_scale =
        |index: usize| if is_poisson { analysis.sigma_factors[index].min(1.0) } else { 1.0 };
    for &[detection_sigma, estimation_sigma] in scales {
        let is_single_voxel = detection_sigma == 0.0;
        let noise = measure_blurred_noise(residual, analysis, detection_sigma);
        let [low, high] = Z_SCORE_RANGE.map(|z_score| z_score + f64::from(is_single_voxel));
        iter_frames_mut(residual).zip(&mut samples).for_each(|(frame, samples)| {
            let [responses, estimates] =
                [detection_sigma, estimation_sigma].map(|sigma| blur_frame(frame, analysis, sigma));
            for (index, response) in responses.into_iter().enumerate() {
                let z_score = f64::from(response.abs() * get_response_scale(index) / noise);
                if z_score > low && !analysis.is_excluded[index] {
                    let weight = smoothstep(low, high, z_score) as f32;
                    let value = weight * estimates[index];
                    frame[index] -= value;
                    if estimation_sigma == 0.0 {
                        samples.push(EventSample { voxel: index as u32, weight, value });
                    }
                }
            }
        });
    }
    EventSamples(samples)
}

impl EventSamples {
    /// Adds the samples back to `residual`.
    pub fn restore_values(&self, residual: &mut DMatrix<f32>) {
        iter_frames_mut(residual).zip(&self.0).for_each(|(frame, samples)| {
            samples.iter().for_each(|sample| frame[sample.voxel as usize] += sample.value);
        });
    }

    /// Subtracts from `residual` its local mean within the events, which is the part of their height
    /// that shrinkage has left.
    pub fn subtract_bias(&self, residual: &mut DMatrix<f32>, analysis: &SeriesAnalysis) {
        iter_frames_mut(residual).zip(&self.0).for_each(|(frame, samples)| {
            let mut weights = vec![0.0f32; frame.len()];
            for &EventSample { voxel, weight, .. } in samples {
                weights[voxel as usize] = weights[voxel as usize].max(weight);
            }
            let weighted: Vec<f32> =
                frame.iter().zip(&weights).map(|(x, weight)| x * weight).collect();
            let [sums, totals] =
                [&weighted, &weights].map(|x| blur_frame(x, analysis, BIAS_FILTER_SIGMA));
            for (index, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0)
            {
                frame[index] -= weight * sums[index] / totals[index].max(f32::MIN_POSITIVE);
            }
        });
    }
}

/// Subtracts from each frame of `residual` its means over thousands of voxels. They have almost no
/// noise, and hold changes of brightness that are too weak for any other stage.
pub fn subtract_local_means(residual: &mut DMatrix<f32>, analysis: &SeriesAnalysis) {
    let (grid, axes) = (analysis.slice_layout.image_grid(), analysis.slice_layout.spatial_axes());
    let layout = CellLayout::new(grid, axes, if axes == [true; 3] { 4 } else { 12 });
    iter_frames_mut(residual).for_each(|frame| {
        let totals = layout.sum_per_cell(&analysis.is_excluded, |index| frame[index].into());
        let (mut counts, mut sums): (Vec<f32>, Vec<f32>) =
            totals.into_iter().map(|(count, sum)| (count as f32, sum as f32)).unzip();
        for values in [&mut counts, &mut sums] {
            dct::apply_gaussian_filter(values, layout.get_cell_grid(), axes, 2.0);
        }
        let means: Vec<f32> = sums.iter().zip(counts).map(|(sum, n)| sum / n.max(1.0)).collect();
        frame.iter_mut().zip(layout.interpolate_to_voxels(&means)).for_each(|(x, mean)| *x -= mean);
    });
}
