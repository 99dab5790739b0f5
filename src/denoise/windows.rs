//! Denoises the windows of a series separately, such as in different processes.

use std::sync::OnceLock;

use super::Denoiser;
use crate::error::DenoiseError;
use crate::io::Header;
use crate::noise::VarianceModel;
use crate::{Image, Result};

/// The windows into which each series of an image is divided.
#[derive(Clone, Debug, serde::Serialize)]
pub struct WindowLayout {
    /// The index of the series axis in the image's shape.
    pub axis: usize,
    /// The number of frames in each window.
    pub lengths: Vec<usize>,
}

impl Denoiser {
    /// Computes the windows of the image that `header` describes. Returns `None` if its frames are
    /// denoised independently.
    pub fn compute_window_layout(&self, header: &Header) -> Option<WindowLayout> {
        let layout = self.select_series_layout(header);
        let lengths = layout.iter_window_ranges().map(|range| range.len()).collect();
        Some(WindowLayout { axis: layout.axis_index?, lengths })
    }

    /// Estimates the variance model of a series from its `first_window`. Returns it serialized, in
    /// a format that only this version of pgdl can decode.
    pub fn estimate_series_model(&mut self, first_window: &Image) -> Result<Vec<u8>> {
        let session = self.start_session(&first_window.header().without_alpha())?;
        let window = session.iter_windows().next().expect("an image has a frame");
        self.analyze_window(
            &session,
            &window,
            &session.list_frames(first_window.samples(), 0, &window),
        )?;
        Ok(bitcode::encode(&session.variance_models[0].get().copied().flatten()))
    }

    /// Denoises a `window` of one series, other than the first, with the `series_model` from
    /// [`Self::estimate_series_model`].
    pub fn denoise_later_window(&mut self, window: &Image, series_model: &[u8]) -> Result<Image> {
        let model: Option<VarianceModel> =
            bitcode::decode(series_model).map_err(|_| DenoiseError::InvalidExcerptStatistics)?;
        let mut session = self.start_session(&window.header().without_alpha())?;
        session.variance_models[0] = OnceLock::from(model);
        Ok(window.with_samples(self.denoise_next_frames(
            &mut session,
            window.samples(),
            |_| (),
        )?)?)
    }
}
