//! Draws the labelled samples of a segmenter: simulated scenes and augmented crops of a dataset.

use pgdl_core::ensure;
use pgdl_image::statistics::find_min_max;

use crate::analysis::InputNormalization;
use crate::analysis::resample::AxisResampler;
use crate::error::TrainError;
use crate::instrument::Degradation;
use crate::phantom::{Scenario, Simulator};
use crate::random::SeededRng;
use crate::train::DataConfig;
use crate::train::frame::{ImageRole, TrainingFrame};
use crate::{Device, Grid, Result};

/// The fraction of the simulated scenes that pass through the recipe's degradation. The others
/// have white noise.
const DEGRADED_FRACTION: f64 = 0.2;
/// The factor on sigma for degraded scenes, as correlated noise hides objects at a lower level.
const DEGRADED_SIGMA_FACTOR: f64 = 0.35;
/// If an instrument saturates more voxels than this, it hides the objects there.
const MAX_SATURATED_FRACTION: f64 = 0.3;
/// The largest factor by which a crop is magnified or reduced.
const MAX_ZOOM: f64 = 1.5;

/// One training image, in the network's units.
pub struct LabelledSample {
    pub values: Vec<f32>,
    pub labels: Vec<f32>,
    /// 1 where the loss applies, and 0 elsewhere.
    pub valid_mask: Vec<f32>,
}

pub struct SampleSource {
    data_config: DataConfig,
    /// The probability that a sample is a new scene.
    simulated_fraction: f64,
    /// For white noise and for the recipe's degradation. They run on the CPU, beside each other.
    simulators: [Simulator; 2],
}

impl SampleSource {
    pub fn new(data_config: DataConfig, has_dataset: bool) -> Result<Self> {
        ensure!(has_dataset || data_config.scenario.is_some(), TrainError::MissingData);
        let simulated_fraction =
            if has_dataset { data_config.simulated.unwrap_or(0.0) } else { 1.0 };
        let simulators = [Degradation::default(), data_config.degradation]
            .map(|degradation| Simulator::new(&Device::cpu(), data_config.size, degradation));
        Ok(Self { data_config, simulated_fraction, simulators })
    }

    pub fn draw_sample(
        &mut self,
        frames: &[TrainingFrame],
        rng: &mut SeededRng,
    ) -> Result<LabelledSample> {
        let is_simulated = rng.sample_bernoulli(self.simulated_fraction);
        let mut sample = match self.data_config.scenario.filter(|_| is_simulated) {
            Some(scenario) => self.simulate_sample(scenario, rng)?,
            None => crop_frame(&frames[rng.sample_index(frames.len())], &self.data_config, rng),
        };
        // At inference the whole frame is standardized, and it may hold far brighter objects.
        let mut gain = (0.5 * rng.sample_normal()).exp();
        if rng.sample_bernoulli(if is_simulated { 0.25 } else { 0.1 }) {
            gain *= rng.sample_log_uniform(0.04, 2.0);
        }
        let normalization = InputNormalization { mean: 0.0, standard_deviation: gain.recip() };
        sample.values.iter_mut().for_each(|value| *value = normalization.normalize_value(*value));
        Ok(sample)
    }

    fn simulate_sample(
        &mut self,
        scenario: Scenario,
        rng: &mut SeededRng,
    ) -> Result<LabelledSample> {
        let DataConfig { size, sigma: [min_sigma, max_sigma], degradation, .. } = self.data_config;
        let is_degraded = degradation.has_effect() && rng.sample_bernoulli(DEGRADED_FRACTION);
        let sigma = rng.sample_log_uniform(min_sigma, max_sigma)
            * if is_degraded { DEGRADED_SIGMA_FACTOR } else { 1.0 };
        let scene = scenario.sample_scene(size, rng);
        let simulation =
            self.simulators[usize::from(is_degraded)].simulate(&scene, sigma, rng.sample_seed())?;
        let noisy = simulation.noisy.samples();
        let normalization = InputNormalization::from_values(noisy);
        let (_, max) = find_min_max(noisy.iter().copied());
        let saturated_count = noisy.iter().filter(|&&value| value == max).count();
        let is_overexposed = saturated_count as f64 > MAX_SATURATED_FRACTION * noisy.len() as f64;
        let is_valid = |value: f32| value.is_finite() && !(is_overexposed && value == max);
        Ok(LabelledSample {
            values: noisy.iter().map(|&value| normalization.normalize_value(value)).collect(),
            labels: simulation.labels.into_samples(),
            valid_mask: noisy.iter().map(|&value| is_valid(value).into()).collect(),
        })
    }
}

/// Cuts a randomly zoomed, flipped and transposed crop from `frame`, and varies its intensities.
fn crop_frame(
    frame: &TrainingFrame,
    data_config: &DataConfig,
    rng: &mut SeededRng,
) -> LabelledSample {
    let DataConfig { size, mirror, .. } = *data_config;
    let is_zoomed = rng.sample_bernoulli(0.7);
    let common_step = rng.sample_log_uniform(1.0 / MAX_ZOOM, MAX_ZOOM);
    let resamplers = [0, 1, 2].map(|axis| {
        let (frame_length, crop_length) = (frame.grid.sizes()[axis], size.sizes()[axis]);
        let step = match is_zoomed && crop_length > 1 {
            true => common_step * rng.sample_log_uniform(0.87, 1.15),
            false => 1.0,
        };
        let extent = (step * crop_length as f64).round().min(frame_length as f64) as usize;
        let start = rng.sample_index(frame_length - extent + 1);
        let resampler = AxisResampler::new(start..start + extent, crop_length);
        if mirror && rng.sample_bernoulli(0.5) { resampler.into_reversed() } else { resampler }
    });
    let is_transposed = mirror && size.width == size.height && rng.sample_bernoulli(0.5);
    let [mut values, labels, valid_mask] =
        [ImageRole::Noisy, ImageRole::Labels, ImageRole::ValidMask].map(|role| {
            let image = frame.get_image(role).expect("a segmenter's frames have labels");
            let crop = match role {
                ImageRole::Noisy => {
                    AxisResampler::interpolate_image(&resamplers, image, frame.grid)
                }
                _ => AxisResampler::select_nearest(&resamplers, image, frame.grid),
            };
            if is_transposed { transpose_planes(&crop, size) } else { crop }
        });
    let normalization = InputNormalization { mean: frame.mean, standard_deviation: frame.sigma };
    values.iter_mut().for_each(|value| *value = normalization.normalize_value(*value));
    if rng.sample_bernoulli(0.4) {
        let (min, _) = find_min_max(values.iter().copied());
        let gamma = rng.sample_log_uniform(0.7, 1.4) as f32;
        values.iter_mut().for_each(|value| *value = (*value - min + 0.1).powf(gamma) + min);
    }
    if rng.sample_bernoulli(0.25) {
        let sigma = rng.sample_log_uniform(0.02, 0.4);
        values.iter_mut().for_each(|value| *value += (sigma * rng.sample_normal()) as f32);
    }
    LabelledSample { values, labels, valid_mask }
}

/// Swaps x and y of `values`, whose `grid` is square.
fn transpose_planes(values: &[f32], grid: Grid) -> Vec<f32> {
    grid.iter_positions().map(|[x, y, z]| values[grid.linear_index([y, x, z])]).collect()
}
