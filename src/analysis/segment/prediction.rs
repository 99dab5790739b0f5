//! The per-voxel output of a segmenter.

use glam::DVec3;

use crate::Grid;
use crate::analysis::resample::AxisResampler;
use crate::nn::{BOUNDARY_CHANNEL, FIRST_FLOW_CHANNEL, OBJECT_CHANNEL};

/// The logit of a voxel that is certainly neither in an object nor on a boundary.
pub const EXCLUDED_LOGIT: f32 = -30.0;

pub fn compute_sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// The output of a segmenter.
pub struct Prediction {
    pub grid: Grid,
    /// One image per output channel.
    pub channels: Vec<Vec<f32>>,
}

impl Prediction {
    pub fn object_logits(&self) -> &[f32] {
        &self.channels[OBJECT_CHANNEL]
    }

    pub fn boundary_logits(&self) -> &[f32] {
        &self.channels[BOUNDARY_CHANNEL]
    }

    /// Returns one image per axis, or none if the segmenter does not predict flows.
    pub fn flows(&self) -> &[Vec<f32>] {
        &self.channels[FIRST_FLOW_CHANNEL..]
    }

    pub fn get_flow(&self, index: usize) -> DVec3 {
        [0, 1, 2].map(|axis| self.flows().get(axis).map_or(0.0, |flow| flow[index].into())).into()
    }

    /// Interpolates every channel to `grid`. Flows have no unit, so their values need no scaling.
    pub fn resample_to_grid(&self, grid: Grid) -> Self {
        let resamplers = AxisResampler::from_grids(self.grid, grid);
        let resample_channel =
            |channel: &Vec<f32>| AxisResampler::interpolate_image(&resamplers, channel, self.grid);
        Self { grid, channels: self.channels.iter().map(resample_channel).collect() }
    }

    /// Averages this prediction with `reflected`, the one for the image with every axis reversed.
    pub fn average_with_reflection(&mut self, reflected: &Self) {
        for (index, (channel, other)) in
            self.channels.iter_mut().zip(&reflected.channels).enumerate()
        {
            let sign = if index < FIRST_FLOW_CHANNEL { 1.0 } else { -1.0 };
            let pairs = channel.iter_mut().zip(other.iter().rev());
            pairs.for_each(|(value, other)| *value = 0.5 * (*value + sign * other));
        }
    }

    /// Assigns the voxels where `is_excluded` is true to the background.
    pub fn exclude_voxels(&mut self, is_excluded: &[bool]) {
        for logits in &mut self.channels[..FIRST_FLOW_CHANNEL] {
            let voxels =
                logits.iter_mut().zip(is_excluded).filter(|(_, is_excluded)| **is_excluded);
            voxels.for_each(|(logit, _)| *logit = EXCLUDED_LOGIT);
        }
    }
}
