//! Joint denoising of the frames of a series, such as diffusion volumes or time points.
//!
//! The frames are stabilized to unit noise. Each stage then subtracts the signal that it finds, and
//! what remains after the last is the noise.

mod analysis;
mod estimation;
mod events;
mod groups;
mod layout;
mod low_rank;
mod matrix;
mod noise_sample;
mod patch_noise;
mod patches;
mod redundancy;

use nalgebra::DMatrix;
use rayon::prelude::*;

pub(crate) use self::analysis::SeriesAnalysis;
use self::events::EventSamples;
pub(crate) use self::layout::{SeriesLayout, Window};
use self::matrix::{TemporalBasis, add_product, iter_frames_mut, multiply_matrices};
use self::patches::compute_noise_edge;
use super::{Denoiser, FrameInput};
use crate::Result;
use crate::error::DenoiseError;
use crate::noise::compute_correlation_volume;

/// This fraction of the noise is kept. Without it, a static series would have no residual variance
/// for statistical tests, apart from a few smooth patterns.
pub(crate) const RETAINED_NOISE_FRACTION: f32 = 0.05;
/// A window of at most this many frames has all its components denoised by the network, because
/// an event in one frame would be too large a part of the mean.
const MAX_SHORT_LENGTH: usize = 4;
/// A component is significant above this multiple of the Marchenko-Pastur edge, which allows for a
/// small error in sigma.
const EDGE_MARGIN: f64 = 1.05;
/// Events are sought in what the components above this variance, in units of the noise's, leave.
const STRONG_COMPONENT_VARIANCE: f64 = 2.0;

fn compute_basis(matrix: &DMatrix<f32>, analysis: &SeriesAnalysis) -> Result<TemporalBasis> {
    TemporalBasis::new(matrix, analysis.count_included_voxels())
        .ok_or(DenoiseError::SeriesOverflow.into())
}

/// Subtracts from `residual` the events that its strong components do not represent.
fn subtract_events(residual: &mut DMatrix<f32>, analysis: &SeriesAnalysis) -> Result<EventSamples> {
    let basis = compute_basis(residual, analysis)?;
    let vectors = basis.vectors.columns(0, basis.count_components_above(STRONG_COMPONENT_VARIANCE));
    let (images, transposed) = (multiply_matrices(residual, vectors), vectors.transpose());
    add_product(residual, -1.0, &images, transposed.as_view());
    let samples = events::subtract_events(residual, analysis, &events::SCALES);
    add_product(residual, 1.0, &images, transposed.as_view());
    Ok(samples)
}

impl Denoiser {
    /// Denoises the `frames` of a window jointly, and returns their samples.
    pub(crate) fn denoise_series(
        &mut self,
        frames: &[FrameInput],
        analysis: &SeriesAnalysis,
        report_progress: &mut dyn FnMut(f64),
    ) -> Result<Vec<f32>> {
        let mut residual = analysis.stabilize_frames(frames)?;
        // Events are withheld from the components, which would spread them over other frames.
        let is_long = frames.len() > MAX_SHORT_LENGTH;
        let event_samples =
            is_long.then(|| subtract_events(&mut residual, analysis)).transpose()?;
        self.subtract_components(&mut residual, analysis, report_progress)?;
        if let Some(event_samples) = event_samples {
            // The patches denoise the events that recur or are wide.
            event_samples.restore_values(&mut residual);
            low_rank::subtract_local_signal(&mut residual, analysis);
            events::subtract_events(&mut residual, analysis, events::FINE_SCALES);
            event_samples.subtract_bias(&mut residual, analysis);
            events::subtract_local_means(&mut residual, analysis);
            residual *= 1.0 - RETAINED_NOISE_FRACTION;
        }
        analysis.restore_frames(frames, &mut residual);
        report_progress(1.0);
        Ok(residual.data.into())
    }

    /// Denoises the images of the mean and of the significant principal components of `residual`
    /// with the network, and subtracts the result.
    fn subtract_components(
        &mut self,
        residual: &mut DMatrix<f32>,
        analysis: &SeriesAnalysis,
        report_progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let (basis, frame_count) = (compute_basis(residual, analysis)?, residual.ncols());
        let voxel_count = analysis.count_included_voxels();
        let edge = compute_noise_edge(
            voxel_count,
            frame_count,
            compute_correlation_volume(analysis.noise.correlation()),
        );
        let component_count = match frame_count {
            ..=MAX_SHORT_LENGTH => frame_count,
            _ => basis.count_components_above(EDGE_MARGIN * edge / voxel_count as f64),
        };
        log::debug!("the network denoises {component_count} of {frame_count} components");
        let vectors = basis.vectors.columns(0, component_count);
        let mut images = multiply_matrices(residual, vectors);
        // The sigma factors would add their own texture to an image, so it is denoised without them.
        let scale_images = |images: &mut DMatrix<f32>, exponent: i32| {
            iter_frames_mut(images).for_each(|image| {
                let voxels = image.iter_mut().zip(&analysis.sigma_factors);
                voxels.for_each(|(value, factor)| *value *= factor.powi(exponent));
            });
        };
        scale_images(&mut images, 1);
        let mut component_analysis = analysis.to_component_analysis();
        component_analysis.reserved_bytes = size_of::<f32>() * (residual.len() + images.len());
        let (layout, step_count) =
            (analysis.slice_layout.without_blending(), component_count as f64 + 1.0);
        let result = images.as_mut_slice().chunks_mut(residual.nrows()).enumerate().try_for_each(
            |(index, image)| {
                let noisy = image.to_vec();
                self.denoise_frame(&noisy, &component_analysis, layout, image, |fraction| {
                    report_progress((index as f64 + fraction) / step_count)
                })
            },
        );
        self.release_large_program(component_analysis.reserved_bytes);
        result?;
        drop(component_analysis);
        scale_images(&mut images, -1);
        if component_count > 1 {
            groups::refine_components(
                &multiply_matrices(residual, vectors),
                &mut images,
                &analysis.is_excluded,
            );
        }
        add_product(residual, -1.0, &images, vectors.transpose().as_view());
        Ok(())
    }
}
