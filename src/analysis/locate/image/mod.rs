//! Detection of spots in an image, whose background and noise are unknown.

mod background;
mod detections;
mod edges;
mod noise_model;
mod null_distribution;
mod preprocessing;
mod regions;
mod scale_space;
mod search;
mod smoothing;
mod variance;

use pgdl_core::ensure;

use self::detections::list_detections;
use self::edges::has_extended_edges;
use self::noise_model::MIN_NOISE_SAMPLE_COUNT;
use self::preprocessing::NormalizedFrame;
use self::search::{BackgroundEstimator, Search, SearchSettings};
use super::geometry::FrameGeometry;
use super::{BackgroundModel, FrameDetections, LocateOptions};
use crate::error::AnalysisError;
use crate::inference::SliceLayout;
use crate::io::Header;
use crate::{DenoiseOptions, Denoiser, Device, Image, Model, Result};

/// With fewer valid voxels, no Gaussian can be fitted.
const MIN_VALID_VOXEL_COUNT: usize = 16;
/// An empty result is inconclusive if fine structure that is unlike noise exceeds white noise by
/// this factor.
const MAX_UNRESOLVED_EXCESS: f64 = 3.0;
/// Limits a given sigma in normalized units, so that its reciprocal square is a normal `f32`.
const SIGMA_LIMITS: [f64; 2] = [1e-4, 1e8];

/// Detects the spots in the frames of one image.
pub struct SpotDetector<'a> {
    device: &'a Device,
    geometry: &'a FrameGeometry,
    options: &'a LocateOptions,
    frame_header: Header,
    /// The background network, once a frame has needed it.
    denoiser: Option<Denoiser>,
    /// Why a frame without detections may still contain spots.
    pub inconclusive_frame: Option<AnalysisError>,
}

impl<'a> SpotDetector<'a> {
    pub fn new(
        device: &'a Device,
        image: &Image,
        geometry: &'a FrameGeometry,
        options: &'a LocateOptions,
    ) -> Self {
        let frame_header = image.header().to_single_frame();
        Self { device, geometry, options, frame_header, denoiser: None, inconclusive_frame: None }
    }

    /// Detects the spots in `values`, the frame at `frame_index`.
    pub fn detect_spots(
        &mut self,
        frame_index: usize,
        values: &[f32],
        mask: Option<&[f32]>,
    ) -> Result<FrameDetections> {
        let geometry = self.geometry;
        let frame = NormalizedFrame::new(values, geometry.grid, mask);
        ensure!(
            frame.valid_count >= MIN_VALID_VOXEL_COUNT,
            AnalysisError::TooFewValidVoxels {
                frame_index,
                voxel_count: frame.valid_count,
                min_count: MIN_VALID_VOXEL_COUNT
            }
        );
        if frame.scale == 0.0 {
            return Ok(FrameDetections::new_empty(0.0));
        }
        let sigma = self
            .options
            .sigma
            .map(|sigma| (sigma / frame.scale).clamp(SIGMA_LIMITS[0], SIGMA_LIMITS[1]));
        let settings = SearchSettings { frame: &frame, geometry, rate: self.options.rate, sigma };
        let start_search = |anatomy: Option<&[f32]>| {
            Search::new(settings, anatomy).map_err(|sample_count| {
                AnalysisError::UnmeasurableNoise {
                    frame_index,
                    sample_count,
                    min_count: MIN_NOISE_SAMPLE_COUNT,
                }
            })
        };
        let mut search = start_search(None)?;
        let has_edges = has_extended_edges(&search.decomposition, search.noise.sigma);
        if !has_edges {
            search.find_components();
        }
        let smooth_excess = search.unresolved_excess;
        let is_masked_by_texture = matches!(search.background, BackgroundEstimator::LowPass(_))
            && search.decomposition.components.is_empty()
            && smooth_excess > MAX_UNRESOLVED_EXCESS;
        if has_edges || is_masked_by_texture {
            let sigma = search.noise.sigma;
            search = start_search(Some(&self.estimate_anatomy(frame.values.clone(), sigma)?))?;
            search.find_components();
            // The network estimates plain anatomy better once the components are subtracted.
            if has_edges && !search.decomposition.components.is_empty() {
                let signals =
                    search.decomposition.corrected.iter().zip(&search.decomposition.residual);
                let values = frame
                    .values
                    .iter()
                    .zip(signals)
                    .map(|(value, (corrected, residual))| value - corrected + residual);
                search = start_search(Some(&self.estimate_anatomy(values.collect(), sigma)?))?;
                search.find_components();
            }
        }
        let detections = list_detections(&search, &frame);
        let excess = search.unresolved_excess.max(smooth_excess);
        if detections.is_empty() && sigma.is_none() && excess > MAX_UNRESOLVED_EXCESS {
            self.inconclusive_frame =
                Some(AnalysisError::UnresolvedStructure { frame_index, excess });
        }
        Ok(FrameDetections {
            detections,
            sigma: self.options.sigma.unwrap_or(search.noise.sigma * frame.scale),
            correlation: search.noise.correlation,
            threshold: search.threshold,
            background: match search.background {
                BackgroundEstimator::Anatomy => BackgroundModel::Anatomy,
                _ => BackgroundModel::Smooth,
            },
            map: None,
        })
    }

    /// Removes the activations, and noise of `sigma`, from `values` with the background network.
    fn estimate_anatomy(&mut self, values: Vec<f32>, sigma: f64) -> Result<Vec<f32>> {
        let dimension_count = SliceLayout::from_header(&self.frame_header).dimension_count();
        let model = Model::get_background_estimator(dimension_count).clone().into();
        let options = DenoiseOptions { model, sigma: Some(sigma), ..Default::default() };
        let denoiser =
            self.denoiser.get_or_insert_with(|| Denoiser::new(self.device, options.clone()));
        denoiser.set_options(options);
        Ok(denoiser
            .denoise(&Image::from_frames(self.frame_header.clone(), values)?)?
            .image
            .into_samples())
    }
}
