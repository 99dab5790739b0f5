//! Denoises an image as a stream of frames, so that it need not fit in memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use pgdl_core::{ensure, ensure_memory};
use pgdl_image::statistics::find_min_max;

use super::denoiser::align_noise_map;
use super::series::{SeriesAnalysis, SeriesLayout, Window};
use super::{DenoiseOptions, Denoiser, FrameInput};
use crate::error::DenoiseError;
use crate::inference::SliceLayout;
use crate::io::Header;
use crate::io::buffer::allocate_zeroed;
use crate::noise::{Noise, VarianceModel};
use crate::{Image, Result};

/// The state of an image that is denoised a few frames at a time.
pub struct DenoiseSession {
    header: Header,
    mask: Option<Image>,
    noise_map: Option<Image>,
    series_layout: SeriesLayout,
    /// The variance model of each series, which its first window determines.
    pub(super) variance_models: Vec<OnceLock<Option<VarianceModel>>>,
    /// The frames that were passed in but do not complete a window yet.
    pending_samples: Vec<f32>,
    /// The number of frames returned so far, including alpha frames.
    completed_frame_count: usize,
    joint_frame_count: usize,
    noise_by_frame: BTreeMap<usize, Noise>,
}

impl DenoiseSession {
    /// Returns the number of frames so far that were denoised jointly with others.
    pub fn get_joint_frame_count(&self) -> usize {
        self.joint_frame_count
    }

    /// Returns the noise that was removed from each frame so far.
    pub fn into_noise(self) -> Vec<Noise> {
        self.noise_by_frame.into_values().collect()
    }

    pub(crate) fn iter_windows(&self) -> impl Iterator<Item = Window> + use<> {
        self.series_layout.iter_windows(self.header.frame_count())
    }

    /// Returns frame `frame_index` with its mask and noise map. `samples` holds the frames from
    /// `start_index`.
    pub(crate) fn get_frame<'a>(
        &'a self,
        samples: &'a [f32],
        start_index: usize,
        frame_index: usize,
    ) -> FrameInput<'a> {
        let (header, voxel_count) = (&self.header, self.header.grid().voxel_count());
        // The maps have no alpha frames, each of which follows the color components of a pixel.
        let alpha_period =
            (0..4).find(|&index| header.is_alpha_frame(index)).map(|index| index + 1);
        let map_index = frame_index - alpha_period.map_or(0, |period| frame_index / period);
        let [mask, noise_map] = [&self.mask, &self.noise_map]
            .map(|image| image.as_ref().map(|image| image.get_broadcast_frame(map_index)));
        let values = &samples[(frame_index - start_index) * voxel_count..][..voxel_count];
        FrameInput { values, slice_layout: SliceLayout::from_header(header), mask, noise_map }
    }

    /// Returns the frames of `window`, as [`Self::get_frame`] does.
    pub(crate) fn list_frames<'a>(
        &'a self,
        samples: &'a [f32],
        start_index: usize,
        window: &Window,
    ) -> Vec<FrameInput<'a>> {
        let indices = window.frame_indices.iter();
        indices.map(|&index| self.get_frame(samples, start_index, index)).collect()
    }
}

/// Logs a warning if `sigma` exceeds twice the range of `frame`. A common cause is a sigma in 8-bit
/// gray levels for an image scaled from 0 to 1.
fn warn_if_sigma_exceeds_range(frame: &[f32], sigma: f64) {
    let (min, max) = find_min_max(frame.iter().copied().step_by(frame.len() >> 12 | 1));
    if min < max && sigma > 2.0 * f64::from(max - min) {
        log::warn!(
            "sigma is {sigma}, but values range from {min} to {max}; specify it in image units"
        );
    }
}

/// Appends `samples` to `output`, without a copy if that is empty.
fn append_samples(output: &mut Vec<f32>, mut samples: Vec<f32>) {
    if output.is_empty() { *output = samples } else { output.append(&mut samples) }
}

impl Denoiser {
    /// Starts denoising the image that `header` describes a few frames at a time, so that it need
    /// not fit in memory. Pass the frames to [`Denoiser::denoise_next_frames`].
    pub fn start_session(&self, header: &Header) -> Result<DenoiseSession> {
        self.validate_options()?;
        header.validate_not_indexed()?;
        let (series_layout, voxel_count) =
            (self.select_series_layout(header), header.grid().voxel_count());
        // Per sample: the result, a filled copy of the input, and the masks of invalid voxels.
        ensure_memory(10 * voxel_count * series_layout.count_interleaved_frames(0))?;
        let DenoiseOptions { mask, noise_map, .. } = self.options();
        Ok(DenoiseSession {
            header: header.clone(),
            mask: mask
                .as_ref()
                .map(|mask| mask.align_mask_to(header).map(Cow::into_owned))
                .transpose()?,
            noise_map: noise_map.as_ref().map(|map| align_noise_map(map, header)).transpose()?,
            series_layout,
            variance_models: vec![OnceLock::new(); header.frame_count() / series_layout.length],
            pending_samples: Vec::new(),
            completed_frame_count: 0,
            joint_frame_count: 0,
            noise_by_frame: BTreeMap::new(),
        })
    }

    /// Returns the series of the image that `header` describes, as far as the options allow them.
    pub(super) fn select_series_layout(&self, header: &Header) -> SeriesLayout {
        // A model for raw images, or one that restores or inpaints, does not apply to components.
        let is_white_noise_model = self.options().model.get_capabilities() == Default::default();
        match is_white_noise_model && !self.options().independent_frames {
            true => SeriesLayout::from_header(header),
            false => SeriesLayout::INDEPENDENT,
        }
    }

    /// Passes the next `frames`, which must be complete, to `session`. Returns the next denoised
    /// frames, which are held back until they complete a window of a series. Alpha frames are
    /// copied.
    ///
    /// `report_progress` receives the completed fraction of the whole image.
    pub fn denoise_next_frames(
        &mut self,
        session: &mut DenoiseSession,
        mut frames: &[f32],
        mut report_progress: impl FnMut(f64),
    ) -> Result<Vec<f32>> {
        let (frame_grid, frame_count) = (session.header.grid(), session.header.frame_count());
        let voxel_count = frame_grid.voxel_count();
        ensure!(
            frames.len().is_multiple_of(voxel_count),
            DenoiseError::IncompleteFrame { sample_count: frames.len(), frame_grid }
        );
        let passed_count = session.completed_frame_count
            + (session.pending_samples.len() + frames.len()) / voxel_count;
        ensure!(
            passed_count <= frame_count,
            DenoiseError::TooManyFrames { passed_count, frame_count }
        );
        let mut output = Vec::new();
        while !frames.is_empty() {
            let start_index = session.completed_frame_count;
            let length = session.series_layout.count_interleaved_frames(start_index);
            let missing_count = length * voxel_count - session.pending_samples.len();
            let taken = frames
                .split_off(..missing_count.min(frames.len()))
                .expect("the range is within `frames`");
            let mut samples = Cow::Borrowed(taken);
            if taken.len() < length * voxel_count {
                session.pending_samples.reserve_exact(missing_count);
                session.pending_samples.extend_from_slice(taken);
                if taken.len() < missing_count {
                    break;
                }
                samples = Cow::Owned(std::mem::take(&mut session.pending_samples));
            }
            if let (0, Some(sigma)) = (start_index, self.options().sigma) {
                warn_if_sigma_exceeds_range(&samples[..voxel_count], sigma);
            }
            let denoised =
                self.denoise_interleaved_windows(session, &samples, &mut |fraction| {
                    report_progress(
                        (start_index as f64 + fraction * length as f64) / frame_count as f64,
                    )
                })?;
            append_samples(&mut output, denoised);
            session.completed_frame_count += length;
        }
        Ok(output)
    }

    /// Denoises `samples`, which hold the next window of each of the interleaved series.
    fn denoise_interleaved_windows(
        &mut self,
        session: &mut DenoiseSession,
        samples: &[f32],
        report_progress: &mut dyn FnMut(f64),
    ) -> Result<Vec<f32>> {
        let windows = session.series_layout.list_windows(session.completed_frame_count);
        if let [window] = &windows[..] {
            return self.denoise_window(session, samples, window, report_progress);
        }
        let (mut output, voxel_count) =
            (allocate_zeroed(samples.len())?, session.header.grid().voxel_count());
        for (offset, window) in windows.iter().enumerate() {
            let denoised = self.denoise_window(session, samples, window, &mut |fraction| {
                report_progress((offset as f64 + fraction) / windows.len() as f64)
            })?;
            let outputs = output.chunks_mut(voxel_count).skip(offset).step_by(windows.len());
            outputs
                .zip(denoised.chunks(voxel_count))
                .for_each(|(output, frame)| output.copy_from_slice(frame));
        }
        Ok(output)
    }

    /// Denoises `window` of `samples`, jointly if its frames are redundant.
    fn denoise_window(
        &mut self,
        session: &mut DenoiseSession,
        samples: &[f32],
        window: &Window,
        report_progress: &mut dyn FnMut(f64),
    ) -> Result<Vec<f32>> {
        let frames = session.list_frames(samples, session.completed_frame_count, window);
        if session.header.is_alpha_frame(window.frame_indices[0]) {
            return Ok(frames.iter().flat_map(|frame| frame.values).copied().collect());
        }
        let (mut output, mut noise);
        if let Some(analysis) = self.analyze_window(session, window, &frames)? {
            output = self.denoise_series(&frames, &analysis, report_progress)?;
            let describe_frame = |(index, frame): (usize, &FrameInput)| {
                analysis.describe_frame_noise(index, frame.values)
            };
            noise = frames.iter().enumerate().map(describe_frame).collect();
            session.joint_frame_count += frames.len();
        } else {
            let voxel_count = frames[0].values.len();
            (output, noise) = (allocate_zeroed(frames.len() * voxel_count)?, Vec::new());
            for (index, (&frame, output)) in
                frames.iter().zip(output.chunks_mut(voxel_count)).enumerate()
            {
                let analysis = self.analyze_frame(frame, self.get_analysis_options())?;
                self.denoise_frame(
                    frame.values,
                    &analysis,
                    frame.slice_layout,
                    output,
                    |fraction| report_progress((index as f64 + fraction) / frames.len() as f64),
                )?;
                noise.push(analysis.noise);
            }
        }
        session.noise_by_frame.extend(window.frame_indices.iter().copied().zip(noise));
        Ok(output)
    }

    /// Analyzes the `frames` of `window` with the variance model of its series. Returns `None` if
    /// they should be denoised independently.
    pub(crate) fn analyze_window(
        &mut self,
        session: &DenoiseSession,
        window: &Window,
        frames: &[FrameInput],
    ) -> Result<Option<SeriesAnalysis>> {
        let known_model = &session.variance_models[window.series_index];
        let analysis = self.analyze_series(frames, known_model.get().copied().flatten())?;
        known_model.get_or_init(|| analysis.as_ref().map(|analysis| analysis.noise.variance_model));
        Ok(analysis)
    }
}
